"""Searches on a real Dask cluster, whose workers have no Keras backend chosen."""

import json

import pytest
from helpers import run_python

pytestmark = pytest.mark.cluster

SEARCH = """
import json, os, signal, sys, time
from pathlib import Path
from distributed import Client, LocalCluster

folder = Path(sys.argv[1])
# Started first, since importing the package sets KERAS_BACKEND for later child processes.
cluster = LocalCluster(
    n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    local_directory=str(folder / "dask"),
)
with cluster, Client(cluster) as client:
    backends = list(client.run(lambda: os.environ.get("KERAS_BACKEND")).values())
    workers = list(client.run(os.getpid).values())

    from skorch_keras_accel import KerasClassifier
    import joblib, keras
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    def build(input_shape, n_outputs, hidden=8):
        middle = [keras.layers.Dense(hidden, "relu"), keras.layers.Dropout(0.2)]
        return keras.Sequential([keras.Input(input_shape), *middle, keras.layers.Dense(n_outputs)])

    class Crash(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            if epoch == 2 and os.getpid() == workers[0] and (folder / "armed").exists():
                (folder / "armed").unlink()
                os.kill(os.getpid(), signal.SIGKILL)

    def search(X, y):
        net = KerasClassifier(build, batch_size=16, random_state=0, verbose=0, callbacks=[Crash()])
        grid = {"kerasclassifier__lr": [0.01, 0.1], "kerasclassifier__module__hidden": [4, 8]}
        search = GridSearchCV(make_pipeline(StandardScaler(), net), grid, scoring="neg_log_loss")
        results = search.fit(X, y).cv_results_
        return [results[f"split{i}_test_score"].tolist() for i in range(5)]

    X, y = load_iris(return_X_y=True)
    serial = search(X, y)
    with joblib.parallel_config("dask", n_jobs=-1):
        whole = search(X, y)
        used = list(client.run(lambda: "keras" in sys.modules).values())
        (folder / "armed").touch()
        # joblib scatters arrays, whose only copy may die with the worker. It sends lists anew.
        broken = search(X.tolist(), y.tolist())
    killed = not (folder / "armed").exists()
print(json.dumps([backends, used, killed, serial, whole, broken]))
"""


def test_a_search_gives_the_serial_scores_also_if_a_worker_is_killed(tmp_path):
    printed = run_python(SEARCH, tmp_path, OMP_NUM_THREADS="1")
    backends, used, killed, serial, whole, broken = json.loads(printed.splitlines()[-1])
    assert (backends, used, killed) == ([None, None], [True, True], True)
    assert whole == serial
    assert broken == serial
