"""Monitored names in both libraries' spellings, `loss_scoring`, and late schedules."""

import pickle

import keras
import numpy as np
import pytest
import skorch
import torch
from helpers import classification, classifier, regression, regressor, torch_net
from sklearn.metrics import log_loss, mean_squared_error
from skorch.callbacks import EpochScoring, LRScheduler
from skorch.scoring import loss_scoring

X, y = classification(96)


def stopping_epoch(scores, patience):
    best, misses = -np.inf, 0
    for epoch, score in enumerate(scores, 1):
        best, misses = (score, 0) if score > best else (best, misses + 1)
        if misses == patience:
            return epoch


@pytest.mark.parametrize("metrics", [None, ["accuracy"]])
@pytest.mark.parametrize("name", ["val_accuracy", "val_acc", "valid_acc", "valid_accuracy"])
@pytest.mark.parametrize("library", ["keras", "keras with mode", "skorch"])
def test_early_stopping_takes_each_spelling_of_accuracy(library, name, metrics):
    stop = {
        "keras": keras.callbacks.EarlyStopping(name, patience=2),
        "keras with mode": keras.callbacks.EarlyStopping(name, patience=2, mode="max"),
        "skorch": skorch.callbacks.EarlyStopping(name, 2, 0, lower_is_better=False),
    }[library]
    net = classifier(callbacks=[stop], metrics=metrics, max_epochs=40, lr=0.02).fit(X, y)
    scores = net.history[:, "valid_acc"]
    assert 3 < len(scores) == stopping_epoch(scores, 2)
    assert stop.monitor == name


def test_checkpoints_take_the_other_spelling(tmp_path):
    ours = skorch.callbacks.Checkpoint("val_accuracy_best", dirname=tmp_path)
    path = str(tmp_path / "{val_accuracy:.2f}.weights.h5")
    theirs = keras.callbacks.ModelCheckpoint(path, "val_accuracy", 0, True, True)
    history = classifier(callbacks=[ours, theirs], max_epochs=6, lr=0.02).fit(X, y).history
    assert history[:, "event_cp"] == history[:, "valid_acc_best"]
    records = {f"{row['valid_acc']:.2f}.weights.h5" for row in history if row["valid_acc_best"]}
    assert {each.name for each in tmp_path.glob("*.h5")} == records
    assert "val_accuracy" not in history[-1]


def test_a_keras_callback_takes_its_direction_from_a_scoring_callback():
    scoring = EpochScoring("neg_log_loss", name="valid_fit", lower_is_better=False)
    stop = keras.callbacks.EarlyStopping("val_fit", patience=1)
    assert len(classifier(callbacks=[scoring, stop], max_epochs=4).fit(X, y).history) == 4


@pytest.mark.parametrize(
    ("callback", "listed"),
    [
        (keras.callbacks.EarlyStopping("val_auc", mode="max"), "'val_acc', 'val_loss'"),
        (keras.callbacks.ReduceLROnPlateau("val_auc", mode="max"), "'val_acc', 'val_loss'"),
        (skorch.callbacks.EarlyStopping("val_auc"), "'valid_acc'.*'valid_loss'"),
        (skorch.callbacks.Checkpoint("val_auc"), "'valid_loss_best'"),
        (LRScheduler("ReduceLROnPlateau", "val_auc"), "'valid_loss'"),
    ],
)
def test_an_unknown_name_raises_in_the_first_epoch_and_lists_the_known(callback, listed):
    net = classifier(callbacks=[callback])
    with pytest.raises(ValueError, match=f"monitors 'val_auc', but .*{listed}"):
        net.fit(X, y)
    assert len(net.history) == 1


def test_a_monitor_that_is_never_read_may_be_unknown(tmp_path):
    saving = keras.callbacks.ModelCheckpoint(tmp_path / "model.keras")
    net = classifier(callbacks=[saving, LRScheduler("StepLR", "nothing", step_size=1)]).fit(X, y)
    assert "valid_loss" not in net.history[-1]


def crossentropy(y_true, y_pred):
    return keras.losses.sparse_categorical_crossentropy(y_true, y_pred)


@pytest.mark.parametrize(
    ("criterion", "normalize"),
    [
        (None, True),
        ("sparse_categorical_crossentropy", True),
        (crossentropy, True),
        (torch.nn.NLLLoss, True),
        (keras.losses.SparseCategoricalCrossentropy(reduction="sum"), False),
    ],
)
def test_loss_scoring_gives_the_loss_of_the_users_labels(criterion, normalize):
    labels = np.array(list("cab"))[y]
    net = classifier(criterion=criterion, batch_size=20).fit(X, labels)
    for each in (net, pickle.loads(pickle.dumps(net))):
        expected = log_loss(labels, each.predict_proba(X), normalize=normalize)
        assert loss_scoring(each, X, labels) == pytest.approx(expected, rel=1e-4)
    assert net.criterion_ is criterion or criterion in (None, torch.nn.NLLLoss)


def test_loss_scoring_serves_as_a_callback():
    features, target = regression()
    net = regressor(callbacks=[EpochScoring(loss_scoring, name="again")]).fit(features, target)
    np.testing.assert_allclose(net.history[:, "again"], net.history[:, "valid_loss"], rtol=1e-5)
    expected = mean_squared_error(target, net.predict(features))
    assert loss_scoring(net, features, target) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("make", [classifier, torch_net])
@pytest.mark.parametrize("change", ["schedule", "optimizer"])
def test_a_schedule_starts_on_an_optimizer_that_has_had_none(make, change):
    schedule = [LRScheduler("StepLR", step_size=1, gamma=0.5)]
    net = make(lr=0.08, callbacks=None if change == "schedule" else schedule).fit(X, y)
    if change == "schedule":
        net.set_params(callbacks=schedule)
    else:
        net.set_params(optimizer=torch.optim.RMSprop)
    net.partial_fit(X, y).partial_fit(X, y)
    np.testing.assert_allclose(net.history[2:, "event_lr"], [0.08, 0.04, 0.02, 0.01], rtol=1e-6)
