"""Each task works wherever a plain one does."""

import pickle

from skorch_keras_accel import vectorized

import keras
import numpy as np
import pytest
from helpers import assert_same_weights
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from tasks import TASKS, fitted

pytestmark = pytest.mark.parametrize("name", TASKS)


def test_it_is_traced_with_the_result_of_keras(name):
    stopping = [keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True)]
    net, eager = (fitted(name, engine=each, callbacks=stopping) for each in ("traced", "eager"))
    assert_same_weights(net, eager, 1e-5)
    for key in net.history[-1].keys() - {"dur", "batches"}:
        assert net.history[:, key] == pytest.approx(eager.history[:, key], abs=1e-5), key


def test_it_accumulates_to_the_large_batch(name):
    net = fitted(name, batch_size=4, gradient_accumulation_steps=3)
    assert_same_weights(net, fitted(name, batch_size=12), 1e-5)


def test_it_is_stacked_in_a_pipeline(name):
    make, X, y, _ = TASKS[name]
    pipe = make_pipeline(FunctionTransformer(), make(optimizer="sgd", lr=0.05, max_epochs=3))
    with vectorized(progress=False) as report:
        scores = cross_val_score(pipe, X, y, cv=KFold(3), error_score="raise")
    assert report.stacked == 3 or name == "bins"  # Each fold has its own boundaries.
    np.testing.assert_allclose(scores, cross_val_score(pipe, X, y, cv=KFold(3)), atol=1e-4)


def test_it_predicts_and_trains_on_from_a_pickle_and_a_state_file(name, tmp_path):
    net, data = fitted(name), TASKS[name][1:]
    net.save_state(tmp_path / "net")
    twins = pickle.loads(pickle.dumps(net)), clone(net).load_state(tmp_path / "net")
    expected = net.predict(data[0])
    net.partial_fit(*data[:2], sample_weight=data[2])
    for twin in twins:
        np.testing.assert_array_equal(twin.predict(data[0]), expected)
        assert_same_weights(twin.partial_fit(*data[:2], sample_weight=data[2]), net)


def test_evaluate_gives_the_history_of_the_same_rows(name):
    make, X, y, weight = TASKS[name]
    valid = {
        "X_val": X[:30],
        "y_val": y[:30],
        "sample_weight_val": weight[:30] if weight is not None else None,
    }
    net = make(train_split="auto").fit(X, y, weight, **valid)
    found = net.evaluate(*valid.values())
    assert found == pytest.approx({key: net.history[-1, "valid_" + key] for key in found}, abs=1e-6)
    assert len(found) == 1 + len(net.metrics or ())
