"""Searches, in parallel processes and from a notebook kernel."""

import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import keras
import nbclient
import nbformat
import numpy as np
import pytest
from accelerate import Accelerator
from helpers import (
    assert_same_weights,
    classification,
    classifier,
    environment,
    mlp,
    torch_net,
    weights,
)
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

X, y = classification(60)


@pytest.mark.parametrize("make", [classifier, torch_net])
@pytest.mark.parametrize("with_accelerator", [False, True])
@pytest.mark.slow
def test_one_and_two_jobs_give_the_same_scores(make, with_accelerator):
    options = {"mixed_precision": "bf16", "gradient_accumulation_steps": 2}
    net = make(accelerator=Accelerator(**options) if with_accelerator else None, max_epochs=4)
    pipe = make_pipeline(StandardScaler(), net.set_params(module__dropout=0.1))
    grid = {"mixed_precision": [None, "no", "fp16"], "module__hidden": [4, 8], "lr": [0.01, 0.05]}
    grid = {f"{pipe.steps[-1][0]}__{name}": values for name, values in grid.items()}
    searches = [GridSearchCV(pipe, grid, scoring="neg_log_loss", cv=2, n_jobs=n) for n in (1, 2)]
    serial, parallel = (each.fit(X, y).cv_results_["mean_test_score"] for each in searches)
    np.testing.assert_array_equal(serial, parallel)
    assert len(set(serial)) == (12 if with_accelerator else 8)
    restored = pickle.loads(pickle.dumps(searches[1]))
    np.testing.assert_array_equal(restored.predict_proba(X), searches[0].predict_proba(X))


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_threads_give_the_serial_scores(make):
    net = make(module__dropout=0.2, max_epochs=10)
    serial = cross_val_score(net, X, y, scoring="neg_log_loss")
    with joblib.parallel_config("threading"):
        threaded = cross_val_score(net, X, y, scoring="neg_log_loss", n_jobs=3)
    np.testing.assert_array_equal(threaded, serial)


@pytest.mark.slow
def test_a_notebook_can_search_with_two_jobs():
    cells = [
        "from skorch_keras_accel import KerasClassifier\nimport keras, pickle, helpers",
        """
class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x

def build(input_shape, n_outputs):
    layers = [Twice(), keras.layers.Lambda(lambda x: keras.ops.tanh(x))]
    return keras.Sequential([keras.Input(input_shape), *layers, keras.layers.Dense(n_outputs)])
""",
        """
from sklearn.model_selection import cross_validate
X, y = helpers.classification()
for module in (build, build((6,), 3)):
    net = KerasClassifier(module, batch_size=4, random_state=0, verbose=0)
    options = dict(cv=2, scoring="neg_log_loss", return_estimator=True, error_score="raise")
    serial, parallel = (cross_validate(net, X, y, n_jobs=n, **options) for n in (1, 2))
    returned = pickle.loads(pickle.dumps(parallel["estimator"][0]))
    print(
        abs(serial["test_score"] - parallel["test_score"]).max() < 1e-6,
        abs(returned.predict_proba(X) - serial["estimator"][0].predict_proba(X)).max() < 1e-6,
        returned.engine_,
    )
""",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    client = nbclient.NotebookClient(notebook, timeout=300, kernel_name="python3")
    client.execute(env=environment())
    printed = "".join(each.text for each in notebook.cells[-1].outputs if each.name == "stdout")
    assert printed == "True True traced\n" * 2


SHARED = keras.Sequential([keras.Input((6,)), keras.layers.Dense(64, "relu")])


def on_a_global_backbone(n_outputs):
    return keras.Sequential([keras.Input((6,)), SHARED, keras.layers.Dense(n_outputs)])


def on_a_given_backbone(n_outputs, backbone):
    return keras.Sequential([keras.Input((6,)), backbone, keras.layers.Dense(n_outputs)])


@pytest.mark.parametrize("kind", ["instance", "returned", "global", "argument"])
def test_no_fold_learns_from_another(kind):
    model = mlp((6,), 2, hidden=64)
    params = {
        "instance": {"module": model},
        "returned": {"module": lambda: model},
        "global": {"module": on_a_global_backbone},
        "argument": {"module": on_a_given_backbone, "module__backbone": SHARED},
    }[kind]
    X, noise = 3 * np.random.default_rng(0).normal(size=(120, 6)), np.arange(120) % 2
    before = weights(model) + weights(SHARED)
    net = classifier(**params, max_epochs=100, batch_size=60, lr=0.02)
    assert net.fit(X, noise).score(X, noise) > 0.9
    assert cross_val_score(net, X, noise, cv=3).mean() < 0.65
    assert_same_weights(weights(model) + weights(SHARED), before)


def test_a_diverging_candidate_fails_alone():
    net = classifier(module__head=None, optimizer="sgd", optimizer__weight_decay=1.0)
    search = GridSearchCV(net, {"lr": [1e30, 0.1]}, cv=2)
    with (
        pytest.warns(UserWarning, match="non-finite"),
        pytest.warns(FitFailedWarning, match="epoch 1"),
    ):
        search.fit(X, y)
    assert search.best_params_ == {"lr": 0.1}


@pytest.mark.slow
def test_the_demo_finds_a_good_model_on_the_traced_engine():
    script = Path(__file__).parents[2] / "examples" / "digits_search.py"
    run = subprocess.run(
        [sys.executable, script],
        env=environment(OMP_NUM_THREADS="1"),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    printed = dict(line.split(": ", 1) for line in run.stdout.splitlines())
    assert float(printed["test accuracy"]) > 0.95
    assert printed["engine"] == "traced"
