"""The estimators for tables in searches, in several processes, in files and in ONNX."""

import pickle

from skorch_keras_accel import vectorized
from skorch_keras_accel.callbacks import ResumeCheckpoint

import keras
import numpy as np
import pytest
import skops.io
from exporting import assert_right_on
from helpers import assert_same_weights
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import Callback
from small_tables import rides, table_classifier, table_regressor

TABLE, FARES = rides()
NEW_TABLE, _ = rides(seed=1)
both = pytest.mark.parametrize(
    ("make", "y"), [(table_regressor, FARES), (table_classifier, FARES > 1)], ids=["fares", "kinds"]
)


@both
def test_the_replay_equals_keras_own_code(make, y):
    net = make(optimizer="sgd", lr=0.2).fit(TABLE, y)
    assert net.engine_ == "traced"
    expected = make(optimizer="sgd", lr=0.2, engine="eager").fit(TABLE, y)
    assert_same_weights(net, expected, atol=1e-5)


@both
@pytest.mark.parametrize(("ema_decay", "n_stacked"), [(None, 8), (0.9, 0)])
def test_a_vectorized_search_equals_a_plain_one(make, y, ema_decay, n_stacked):
    def scores():
        grid = {"lr": [0.01, 0.02], "dropout": [0.1, 0.2]}
        search = GridSearchCV(make(ema_decay=ema_decay, max_epochs=8), grid, cv=2, refit=False)
        return search.fit(TABLE.drop(columns="zone"), y).cv_results_["mean_test_score"]

    with vectorized() as report:
        found = scores()
    assert report.stacked == n_stacked, report
    np.testing.assert_allclose(found, scores(), atol=0.011)


@pytest.mark.cluster
@pytest.mark.parametrize("params", [{}, {"distribution": "fsdp"}], ids=str)
def test_two_processes_equal_one(params):
    net = table_regressor(dropout=0, num_processes=2, **params).fit(TABLE, FARES)
    expected = table_regressor(dropout=0).fit(TABLE, FARES)
    np.testing.assert_allclose(net.predict(NEW_TABLE), expected.predict(NEW_TABLE), atol=1e-3)


def test_accumulation_equals_a_larger_batch():
    net = table_regressor(dropout=0, ema_decay=0.9, batch_size=16, gradient_accumulation_steps=2)
    expected = table_regressor(dropout=0, ema_decay=0.9).fit(TABLE, FARES).predict(NEW_TABLE)
    np.testing.assert_allclose(net.fit(TABLE, FARES).predict(NEW_TABLE), expected, atol=1e-3)


@pytest.mark.parametrize("through_keras", [False, True])
def test_half_precision_does_not_round_the_columns_or_the_targets(through_keras):
    table = TABLE.assign(distance=1e4 + np.log(TABLE["distance"]))
    net = table_regressor(max_epochs=15, mixed_precision=None if through_keras else "bf16")
    keras.config.set_dtype_policy("mixed_bfloat16" if through_keras else "float32")
    try:
        net.fit(table, 1e4 + FARES)
    finally:
        keras.config.set_dtype_policy("float32")
    assert net.score(table, 1e4 + FARES) > 0.9


class Crash(Callback):
    """Fails in the third epoch, if a folder has a file named "crash"."""

    def __init__(self, folder):
        self.folder = folder

    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == 3 and (self.folder / "crash").exists():
            (self.folder / "crash").unlink()
            raise RuntimeError("The power is off.")


@both
def test_a_resumed_fit_equals_an_unbroken_one(make, y, tmp_path):
    (tmp_path / "crash").touch()
    callbacks = [Crash(tmp_path), ResumeCheckpoint(tmp_path / "runs")]
    crashed = make(callbacks=callbacks)
    with pytest.raises(RuntimeError, match="power"):
        crashed.fit(TABLE, y)
    resumed = make(callbacks=callbacks).fit(TABLE, y)
    assert resumed.history[:2, "dur"] == crashed.history[:2, "dur"]  # They were not run again.
    assert_same_weights(resumed, make().fit(TABLE, y))


@both
def test_each_kind_of_copy_predicts_and_trains_on_alike(make, y, tmp_path):
    net = make().fit(TABLE, y)
    net.save_state(tmp_path / "net.safetensors")
    stored = skops.io.dumps(net)
    copies = [
        pickle.loads(pickle.dumps(net)),
        make().load_state(tmp_path / "net.safetensors"),
        skops.io.loads(stored, trusted=skops.io.get_untrusted_types(data=stored)),
    ]
    predicted = net.predict(NEW_TABLE)
    net.partial_fit(TABLE, y, epochs=2)
    for twin in copies:
        np.testing.assert_array_equal(twin.predict(NEW_TABLE), predicted)
        assert_same_weights(twin.partial_fit(TABLE, y, epochs=2), net)


def test_votes_export_to_onnx():
    regressors = [(f"net{seed}", table_regressor(random_state=seed)) for seed in range(2)]
    assert_right_on(VotingRegressor(regressors).fit(TABLE, FARES), TABLE, NEW_TABLE, 1e-5)
    vote = VotingClassifier([("net", table_classifier())], voting="soft").fit(TABLE, FARES > 1)
    assert_right_on(vote, TABLE, NEW_TABLE, 1e-5)


@pytest.mark.parametrize("columns", [["zone"], ["start"], ["distance", "tip"]], ids=str)
def test_a_table_of_one_kind_exports_to_onnx(columns):
    net = table_regressor(max_epochs=2).fit(TABLE[columns], FARES)
    assert_right_on(net, TABLE[columns], NEW_TABLE[columns], 1e-5)
