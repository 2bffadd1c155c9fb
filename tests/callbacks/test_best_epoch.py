"""Callbacks that keep the best epoch keep that of their own fit, by the right direction."""

import keras
import numpy as np
import pytest
from helpers import On, assert_same_weights, classification, classifier, weights
from marks import both_nets
from sklearn.metrics import f1_score, make_scorer, matthews_corrcoef
from sklearn.model_selection import cross_val_score
from skorch.callbacks import Checkpoint, EarlyStopping, EpochScoring, LRScheduler

X, y = classification(64)


def at_epoch_2(net):
    return len(net.history) == 2


@both_nets
def test_load_best_ignores_what_another_fit_writes_to_its_files(make, tmp_path):
    def net(*others, **params):
        best = Checkpoint(at_epoch_2, dirname=str(tmp_path), load_best=True)
        return make(callbacks=[best, *others], **params)

    def other_fit(*_, **__):
        net(random_state=1).fit(X, y)

    expected = weights(make(max_epochs=2).fit(X, y))
    fitted = net(On("on_epoch_end", other_fit), max_epochs=3).fit(X, y)
    assert_same_weights(fitted, expected)
    assert len(fitted.history) == 2
    assert_same_weights(fitted.partial_fit(X, y), expected)  # No later epoch is any better.


@pytest.mark.slow
def test_parallel_folds_do_not_load_each_others_checkpoint(tmp_path):
    best = Checkpoint(dirname=str(tmp_path), load_best=True)
    net = classifier(callbacks=[best], lr=0.01, max_epochs=15)
    options = {"cv": 6, "scoring": "neg_log_loss", "error_score": "raise"}
    serial, parallel = (cross_val_score(net, X, y, n_jobs=n, **options) for n in (1, 2))
    np.testing.assert_allclose(parallel, serial, atol=1e-4)


F1 = make_scorer(f1_score, average="macro")
BACKWARDS = {
    "accuracy": lambda: [EarlyStopping("val_accuracy")],
    "keras metric": lambda: [EarlyStopping("valid_recall")],
    "scorer": lambda: [EpochScoring(F1, name="f1"), EarlyStopping("f1")],
    "correlation": lambda: [EpochScoring(matthews_corrcoef, name="r"), EarlyStopping("r")],
    "own score": lambda: [EpochScoring(None, name="score"), EarlyStopping("score")],
    "checkpoint": lambda: [EpochScoring("f1_macro"), Checkpoint("f1_macro_best")],
    "plateau": lambda: [LRScheduler("ReduceLROnPlateau", monitor="valid_acc")],
}


@pytest.mark.parametrize("make", BACKWARDS.values(), ids=BACKWARDS)
def test_looking_for_the_lowest_of_a_rising_score_is_refused_before_training(make):
    net = classifier(metrics=[keras.metrics.Recall(name="recall")]).fit(X, y)
    before = weights(net)
    with pytest.raises(ValueError, match=r"should rise. Set (lower_is_better=False|mode='max')"):
        net.set_params(callbacks=make()).fit(X, y)
    assert_same_weights(net, before)


def test_keras_early_stopping_knows_that_a_scorer_rises():
    stop = keras.callbacks.EarlyStopping("f1", patience=9, restore_best_weights=True)
    net = classifier(callbacks=[EpochScoring(F1, name="f1"), stop], lr=0.02, max_epochs=5)
    scores = net.fit(X, y, X_val=X, y_val=y).history[:, "f1"]
    assert F1(net, X, y) == max(scores) > min(scores)
