"""`num_processes`: fits in workers that the net starts itself, and the ways that those fail."""

import ast
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta

from skorch_keras_accel import AccelerateMixin
from skorch_keras_accel._distributed.workers import forking

import keras
import nbclient
import nbformat
import numpy as np
import psutil
import pytest
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from helpers import On, assert_same_weights, classification, classifier, environment, torch_net
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback

pytestmark = pytest.mark.slow
X, y = classification(49)


def keras_free_net(act, **params):
    """Return a net that calls `act(net, rank)` in each epoch. Its workers load no Keras."""

    class Net(AccelerateMixin, NeuralNetClassifier):
        pass

    class Acts(Callback):
        def on_epoch_end(self, net, **_):
            act(net, int(os.environ.get("RANK", 0)))

    params = {"module__in_features": 6, "module__out_features": 3, "callbacks": [Acts()], **params}
    return torch_net(Net, torch.nn.Linear, **params)


@pytest.fixture(autouse=True)
def _no_worker_is_left():
    yield
    children = [child for child in psutil.Process().children() if child.status() != "zombie"]
    servers = [child for child in children if "server" in " ".join(child.cmdline())]
    assert len(servers) <= 1
    for server in servers:
        assert server.children() == []


def test_a_search_over_a_pipeline_gives_the_scores_of_one_process():
    labels = np.array(list("abc"))[y]

    def search(count):
        pipe = make_pipeline(StandardScaler(), classifier(num_processes=count, max_epochs=4))
        folds = [(np.arange(33), np.arange(33, 49))]
        grid = GridSearchCV(pipe, {"kerasclassifier__lr": [0.01]}, scoring="neg_log_loss", cv=folds)
        return grid.fit(X, labels, kerasclassifier__sample_weight=np.arange(49))

    keras.config.set_epsilon(0.2)  # The workers must get this global setting too.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*sample_weight")
            ours = search(2)
            expected = search(None)
    finally:
        keras.config.set_epsilon(1e-7)
    assert ours.best_score_ == pytest.approx(expected.best_score_, abs=1e-5)

    net = pickle.loads(pickle.dumps(ours.best_estimator_[-1]))
    assert (net.engine_, net.classes_.tolist()) == ("traced", ["a", "b", "c"])
    net.set_params(num_processes=None).partial_fit(X, labels)
    assert_same_weights(net, expected.best_estimator_[-1].partial_fit(X, labels), 1e-5)


def test_the_log_is_live_and_workers_listen_on_loopback_only(tmp_path):
    def act(net, rank):
        net.accelerator.print("hello")
        warnings.warn("careful", stacklevel=1)
        deadline = time.monotonic() + 60
        while len(net.history) == 2 and not (tmp_path / "seen").exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    lines = []
    addresses = set()

    def sink(line):
        lines.append(line)
        children = {child.pid for child in psutil.Process().children(recursive=True)}
        for connection in psutil.net_connections():
            if connection.pid in children and connection.status == "LISTEN":
                addresses.add(connection.laddr.ip)
        (tmp_path / "seen").touch()

    data = np.memmap(tmp_path / "X", "float32", "w+", shape=(50_000, 6))
    data[:], labels = classification(50_000)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    common = {"accelerator": accelerator, "batch_size": 10_000, "max_epochs": 2}
    net = keras_free_net(act, **common, num_processes=2, callbacks__print_log__sink=sink)
    with pytest.warns(UserWarning, match="careful"):
        net.fit(data, labels)
    assert (len(lines), addresses) == (4, {"127.0.0.1"})
    assert net.accelerator is accelerator
    assert dict(net.callbacks_)["print_log"].sink is sink
    assert_same_weights(net, keras_free_net(lambda *_: None, **common).fit(data, labels), 1e-5)


def test_a_notebook_can_fit_its_own_layer_after_an_accelerator_has_trained():
    fit = """
net = KerasClassifier(build, num_processes=2, **params).fit(X, y)
print(abs(net.predict_proba(X) - expected).max() < 1e-5)
"""
    first = """
from skorch_keras_accel import KerasClassifier
import accelerate, helpers, keras

class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x

def build(input_shape, n_outputs):
    return keras.Sequential([keras.Input(input_shape), Twice(), keras.layers.Dense(n_outputs)])

X, y = helpers.classification()
params = dict(batch_size=7, max_epochs=2, random_state=0, accelerator=accelerate.Accelerator())
expected = KerasClassifier(build, **params).fit(X, y).predict_proba(X)
"""
    cells = [nbformat.v4.new_code_cell(cell) for cell in (first, fit)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3").execute(env=environment())
    for cell in notebook.cells[1:]:
        printed = "".join(output.text for output in cell.outputs if output.name == "stdout")
        lines = printed.splitlines()
        assert (len(lines), lines[0].split()[0], lines[-1]) == (5, "epoch", "True")


def test_an_error_comes_back_with_its_traceback_and_costs_no_fitted_net():
    def faulty_line(net, rank):
        if rank == 1:
            raise KeyError("no such thing")

    net = keras_free_net(faulty_line).fit(X, y)
    before = net.predict_proba(X)
    with pytest.raises(KeyError, match="no such thing") as caught:
        net.set_params(num_processes=2).fit(X, y)
    assert "In worker 1" in str(caught.value.__cause__)
    assert "in faulty_line" in str(caught.value.__cause__)
    np.testing.assert_array_equal(net.predict_proba(X), before)


def test_a_later_fit_needs_no_new_server_and_finds_nothing_of_the_first(tmp_path, monkeypatch):
    def act(net, rank):
        import own_module

        own_module.fits += [len(net.history)]
        found = os.getppid(), own_module.VALUE, own_module.fits, torch.is_anomaly_enabled()
        net.history.record("found", repr(found))
        torch.set_anomaly_enabled(True)

    monkeypatch.syspath_prepend(tmp_path)
    found = []
    net = keras_free_net(act, num_processes=2, max_epochs=1)
    for value in ("first", "edited"):
        (tmp_path / "own_module.py").write_text(f"VALUE, fits = {value!r}, []")
        found.append(ast.literal_eval(net.fit(X, y).history[-1, "found"]))
    server = found[0][0]
    assert found == [(server, "first", [1], False), (server, "edited", [1], False)]

    monkeypatch.setattr(forking, "IDLE_SECONDS", 1.0)
    monkeypatch.setenv("ANOTHER_SETTING", "1")
    other = psutil.Process(ast.literal_eval(net.fit(X, y).history[-1, "found"])[0])
    assert not psutil.pid_exists(server)
    assert other.wait(30) == 0


def test_a_killed_worker_gives_an_error():
    def kill_second_worker(net, rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    net = keras_free_net(kill_second_worker, num_processes=2)
    with pytest.raises(RuntimeError, match="Worker 1 was killed by SIGKILL"):
        net.fit(X, y)


def test_a_stuck_worker_gives_an_error():
    accelerator = Accelerator(
        kwargs_handlers=[InitProcessGroupKwargs(timeout=timedelta(seconds=8))]
    )
    net = keras_free_net(
        lambda _, rank: time.sleep(500 * rank), num_processes=2, accelerator=accelerator
    )
    with pytest.raises(TimeoutError, match="Worker 1 has kept the others waiting for 8 seconds"):
        net.fit(X, y)


SPAWNING = """
import multiprocessing

def build():
    return "built"

def send(path):
    from skorch_keras_accel._distributed.workers.job_files import dump
    dump(build, path)

if __name__ == "__main__":
    import pathlib, sys
    path = pathlib.Path(sys.argv[1])
    child = multiprocessing.get_context("spawn").Process(target=send, args=[path])
    child.start()
    child.join()
"""


def test_a_spawned_process_sends_the_functions_of_its_script(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNING)
    subprocess.run([sys.executable, tmp_path / "script.py", tmp_path / "job"], timeout=120)
    assert pickle.loads((tmp_path / "job").read_bytes())() == "built"


SCRIPT = """
import os, time, numpy as np, torch
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback
from skorch_keras_accel import AccelerateMixin

class Net(AccelerateMixin, NeuralNetClassifier):
    pass

class Waits(Callback):
    def on_epoch_end(self, net, **_):
        print(f"{os.getpid()}\\n", end="")
        time.sleep(300)

net = Net(torch.nn.Linear(6, 3), criterion=torch.nn.CrossEntropyLoss, train_split=None,
          callbacks=[Waits()], num_processes=2)
net.fit(np.zeros((8, 6), "float32"), np.arange(8) % 3)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_a_script_without_a_main_guard(how, tmp_path):
    script = tmp_path / "script.py"
    temporary = tmp_path / "temporary"
    script.write_text("import signal\nsignal.signal(2, signal.default_int_handler)\n" + SCRIPT)
    temporary.mkdir()
    with subprocess.Popen(
        [sys.executable, script],
        env=environment(TMPDIR=str(temporary)),
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as parent:
        try:
            workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
            workers.append(workers[0].parent())  # The server, which has forked them.
            parent.send_signal(how)
            assert parent.wait(60) == -how
        finally:
            parent.kill()

    _, remaining = psutil.wait_procs(workers, timeout=10)
    alive = [worker for worker in remaining if worker.status() != "zombie"]
    for worker in alive:
        worker.kill()
    assert alive == []
    assert list(temporary.glob("skorch-workers-*")) == []


@pytest.mark.parametrize("make", [classifier, torch_net])
@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_count_is_refused(make, count):
    with pytest.raises((ValueError, TypeError), match="num_processes"):
        make(num_processes=count).fit(X, y)


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_what_cannot_be_sent_is_refused(make):
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"num_processes=2 sends.*lock"):
        make(num_processes=2, callbacks=[On("on_epoch_end", lambda *_, **__: lock)]).fit(X, y)


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_a_net_that_trained_with_an_accelerator_can_be_moved(make):
    net = make(accelerator=Accelerator()).fit(X, y)
    before = net.predict_proba(X)
    np.testing.assert_allclose(net.set_params(device="cpu").predict_proba(X), before, atol=1e-6)
    with pytest.raises((RuntimeError, AssertionError)):
        net.set_params(device="cuda:99")
    assert (net.device, len(net.history)) == ("cpu", 2)
    np.testing.assert_allclose(net.predict_proba(X), before, atol=1e-6)
