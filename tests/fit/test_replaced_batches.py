"""An overridden step method may pass other rows to `super()`, and may call it more than once."""

from skorch_keras_accel import KerasClassifier, KerasRegressor, KerasTransformer

import keras
import numpy as np
import pytest
import torch
from helpers import (
    QUIET,
    On,
    TorchNet,
    assert_same_weights,
    classification,
    classifier,
    linear_mlp,
    mlp,
    regression,
    torch_net,
    with_scaler,
)
from keras import layers
from skorch.callbacks import Callback, EpochScoring

X, y = classification(32)
WEIGHTS = np.linspace(0.1, 3, len(X))
ENGINES = ["eager", "auto"]


def net_with(methods, base=KerasClassifier, module=mlp, **params):
    """Return a net whose methods are `function(call_super, batch)`."""

    def as_method(name, function):
        return lambda self, batch: function(getattr(base, name).__get__(self), batch)

    cls = type("Net", (base,), {name: as_method(name, each) for name, each in methods.items()})
    return cls(module, **{**QUIET, "max_epochs": 4, **params})


def in_reverse(call_super, batch):
    x, labels = batch
    return call_super((x.flip(0), labels[::-1]))


def in_reverse_with_weights(call_super, batch):
    x, labels = batch
    return call_super((x.flip(0), labels[::-1], batch.weight.flip(0)))


def copied_output(call_super, batch):
    step = in_reverse(call_super, batch)
    return {"loss": step["loss"], "y_pred": step["y_pred"].clone()}


def first_of_two(call_super, batch):
    step = in_reverse(call_super, batch)
    call_super((-batch[0], batch[1]))
    return step


def second_of_two(call_super, batch):
    call_super((-batch[0], batch[1]))
    return in_reverse(call_super, batch)


def in_halves(call_super, batch):
    x, labels = batch
    steps = [call_super((x[rows], labels[rows])) for rows in (slice(4), slice(4, None))]
    return {"loss": steps[0]["loss"], "y_pred": torch.cat([step["y_pred"] for step in steps])}


def without_some(call_super, batch):
    x, labels = batch
    is_kept = x[:, 3] > -0.5
    return call_super((x[is_kept], labels[is_kept.cpu().numpy()]))


def count_rows():
    """Return a metric that tells how many rows it has seen."""

    class Rows(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(keras.ops.ones_like(y_pred[:, 0]))

    return Rows(name="rows")


def assert_scores_of_fixed_model(method, override, rows=slice(None), callbacks=(), **params):
    """Fit at the rate 0, and compare the history with the model's predictions for some rows."""
    prefix = "valid" if method == "validation_step" else "train"
    scoring = EpochScoring("neg_log_loss", name="scored", on_train=prefix == "train")
    net = net_with(
        {method: override},
        lr=0.0,
        metrics=["sparse_categorical_crossentropy", count_rows()],
        callbacks=[scoring, *callbacks],
        **params,
    )
    last_epoch = net.fit(X, y, X_val=X, y_val=y).history[-1]

    losses = -np.log(net.predict_proba(X)[np.arange(len(X)), y])[rows]
    measured = last_epoch[f"{prefix}_sparse_categorical_crossentropy"]
    assert measured == pytest.approx(losses.mean(), rel=1e-5)
    assert last_epoch["scored"] == pytest.approx(-losses.mean(), rel=1e-5)
    assert last_epoch[f"{prefix}_rows"] == len(losses)
    return net


METHODS = ["train_step_single", "train_step", "validation_step"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("method", METHODS)
def test_scores_pair_outputs_with_the_rows_that_were_passed_on(method, engine):
    assert_scores_of_fixed_model(method, in_reverse, engine=engine)
    assert_scores_of_fixed_model(method, without_some, X[:, 3] > -0.5, engine=engine)


@pytest.mark.parametrize("override", [copied_output, first_of_two, second_of_two, in_halves])
@pytest.mark.parametrize("method", METHODS)
def test_scores_count_the_returned_output_once(method, override):
    assert_scores_of_fixed_model(method, override, max_epochs=1)


def test_a_closure_does_not_count_its_rows_again():
    params = {"optimizer": torch.optim.LBFGS, "optimizer__max_iter": 3, "max_epochs": 1}
    net = net_with({"train_step_single": in_reverse}, metrics=[count_rows()], **params)
    assert net.fit(X, y).history[-1, "train_rows"] == len(X)


def test_evaluate_pairs_outputs_with_the_rows_that_were_passed_on():
    net = net_with({"validation_step": in_reverse}, metrics=["accuracy"], lr=0.05).fit(X, y)
    assert net.evaluate(X, y)["accuracy"] == pytest.approx(np.mean(net.predict(X) == y))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "reads_batches"),
    [("train_step_single", False), ("train_step", False), ("validation_step", True)],
)
def test_several_processes_score_the_rows_that_were_passed_on(method, reads_batches):
    callbacks = [On("on_batch_end", lambda net, batch, **_: None)] if reads_batches else []
    params = {"num_processes": 2, "max_epochs": 1, "batch_size": 16, "callbacks": callbacks}
    assert_scores_of_fixed_model(method, without_some, X[:, 3] > -0.5, **params)


def test_metrics_keep_the_mask_of_the_output():
    def tagger(n_outputs):
        embedding = layers.Embedding(5, 4, mask_zero=True)
        tokens = keras.Input((3,), dtype="int64")
        return keras.Model(tokens, layers.Dense(n_outputs, "softmax")(embedding(tokens)))

    tokens = np.random.default_rng(0).integers(0, 5, (32, 3))
    net = net_with({"train_step_single": in_reverse}, module=tagger, lr=0.0, metrics=["accuracy"])
    is_right = net.fit(tokens, tokens % 3).predict(tokens) == tokens % 3
    assert net.history[-1, "train_accuracy"] == pytest.approx(is_right[tokens > 0].mean())


# Sample weights


@pytest.mark.parametrize("method", ["train_step_single", "train_step"])
@pytest.mark.parametrize(
    "override", [in_reverse_with_weights, lambda call_super, batch: call_super(tuple(batch))]
)
def test_sample_weights_stay_with_their_rows(method, override):
    params = {"max_epochs": 2, "optimizer": "sgd", "lr": 0.1}
    net = net_with({method: override}, **params).fit(X, y, sample_weight=WEIGHTS)
    assert_same_weights(net, classifier(**params).fit(X, y, sample_weight=WEIGHTS), atol=1e-6)


@pytest.mark.parametrize("override", [in_reverse, without_some])
def test_other_rows_without_their_weights_are_refused(override):
    with pytest.raises(ValueError, match=r"Pass \(x, y, batch.weight\[rows\]\)"):
        net_with({"train_step_single": override}).fit(X, y, sample_weight=WEIGHTS)


def within_classes(call_super, batch):
    x, labels = batch
    rows = np.arange(len(x))
    rows[labels == 0] = rows[labels == 0][::-1]
    return call_super((x[rows], labels[rows]))


def test_reordered_rows_with_equal_labels_need_their_weights():
    with pytest.raises(ValueError, match="weights cannot be matched"):
        net_with({"train_step_single": within_classes}).fit(X, y, sample_weight=WEIGHTS)


@pytest.mark.parametrize("change", [lambda x: x.flip(0), lambda x: x[:1]])
def test_other_rows_without_labels_need_their_weights(change):
    def autoencoder():
        return keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(X.shape[1])])

    methods = {"train_step_single": lambda call_super, batch: call_super((change(batch[0]), None))}
    net = net_with(methods, base=KerasTransformer, module=autoencoder)
    with pytest.raises(ValueError, match="weights cannot be matched"):
        net.fit(X, sample_weight=WEIGHTS)


def test_sample_weights_stay_with_changed_features():
    params = {"max_epochs": 2, "optimizer": "sgd", "lr": 0.1}
    methods = {"train_step_single": lambda call_super, batch: call_super((-batch[0], batch[1]))}
    net = net_with(methods, **params).fit(X, y, sample_weight=WEIGHTS)
    assert_same_weights(net, classifier(**params).fit(-X, y, sample_weight=WEIGHTS), atol=1e-6)


def with_own_loss(loss_of):
    """Return a net whose step is a backward pass of `loss_of(net, x, labels)`."""

    class Net(KerasClassifier):
        def train_step_single(self, batch):
            loss = loss_of(self, *batch)
            loss.backward()
            return {"loss": loss, "y_pred": None}

    return Net(mlp, **{**QUIET, "max_epochs": 2, "optimizer": "sgd", "lr": 0.1})


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda net, x, labels: net.get_loss(net.infer(x.flip(0)), labels[::-1]),
        lambda net, x, labels: net.get_loss(net.infer(x.flip(0)), labels, X=x.flip(0)),
        lambda net, x, labels: net.get_loss(net.infer(x[:1]), labels[:1]),
    ],
)
def test_get_loss_refuses_weights_for_other_rows(loss_of):
    with_own_loss(loss_of).fit(X, y)
    with pytest.raises(ValueError, match="other rows to get_loss"):
        with_own_loss(loss_of).fit(X, y, sample_weight=WEIGHTS)


def test_get_loss_keeps_the_weights_of_changed_features():
    net = with_own_loss(lambda net, x, labels: net.get_loss(net.infer(-x), labels, X=-x))
    expected = classifier(max_epochs=2, optimizer="sgd", lr=0.1).fit(-X, y, sample_weight=WEIGHTS)
    assert_same_weights(net.fit(X, y, sample_weight=WEIGHTS), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("rows", "message"), [(slice(0), "no rows"), (torch.tensor([0]), "single label")]
)
def test_a_selection_that_is_no_batch_is_explained(rows, message):
    def select(call_super, batch):
        return call_super((batch[0][rows], batch[1][rows]))

    with pytest.raises(ValueError, match=message):
        net_with({"train_step_single": select}).fit(X, y)


# Two updates for a batch


def twice(call_super, batch):
    call_super(batch)
    return call_super(batch)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_call_of_train_step_makes_an_update(engine):
    net = net_with({"train_step": twice}, engine=engine, batch_size=32, max_epochs=8).fit(X, y)
    assert_same_weights(net, classifier(batch_size=32, max_epochs=16).fit(X, y), atol=1e-5)


@pytest.mark.parametrize("has_scaler", [False, True])
def test_each_call_of_train_step_updates_a_torch_module(has_scaler):
    class Twice(TorchNet):
        def train_step(self, batch):
            return twice(super().train_step, batch)

    params = {"accelerator": with_scaler()} if has_scaler else {}
    net = torch_net(Twice, batch_size=32, max_epochs=2, **params).fit(X, y)
    assert_same_weights(net, torch_net(batch_size=32, max_epochs=4).fit(X, y), atol=1e-6)


def test_two_updates_for_a_batch_are_refused_with_accumulation():
    with pytest.raises(ValueError, match=r"more than once.*gradient_accumulation_steps"):
        net_with({"train_step": twice}, gradient_accumulation_steps=2).fit(X, y)


# Gradients for what is passed on


@pytest.mark.parametrize("engine", ENGINES)
def test_the_features_get_their_gradient(engine):
    seen = []

    def with_gradient(call_super, batch):
        x, labels = batch
        step = call_super((x.requires_grad_(), labels))
        seen.append((x, labels))
        return step

    net = net_with({"train_step_single": with_gradient}, engine=engine, lr=0.0).fit(X, y)
    assert net.engine_ == ("eager" if engine == "eager" else "traced")

    x, labels = seen[-1]
    loss = -net.module_(x)[np.arange(len(x)), labels].log().mean()
    torch.testing.assert_close(x.grad, torch.autograd.grad(loss, x)[0])


def test_targets_and_sample_weights_get_their_gradients():
    features, targets = regression(8)
    net = KerasRegressor(linear_mlp, **QUIET).fit(features, targets)
    errors = net.predict(features) - targets

    target = torch.tensor(targets, requires_grad=True)
    weight = torch.ones(8, requires_grad=True)
    net.train_step_single((features, target, weight))
    np.testing.assert_allclose(target.grad, -2 * errors / 8, rtol=1e-4)
    np.testing.assert_allclose(weight.grad, errors**2 / 8, rtol=1e-4)


# Changes in place


def reversing_in_place(batch):
    x, labels = batch
    x.copy_(x.flip(0))
    if labels is not None:
        labels[:] = labels[::-1].copy()
    return batch


class Relabel(Callback):
    def on_batch_begin(self, net, batch, **kwargs):
        batch[1][:] = np.where(batch[1] == "a", "b", "a")


@pytest.mark.parametrize("engine", ENGINES)
def test_labels_that_a_callback_changes_in_place_are_trained_on(engine):
    labels = np.where(y == 0, "a", "b")
    net = classifier(engine=engine, max_epochs=20, callbacks=[Relabel()]).fit(X, labels)
    swapped = np.where(y == 0, "b", "a")
    assert_same_weights(net, classifier(engine="eager", max_epochs=20).fit(X, swapped), 1e-5)
    np.testing.assert_array_equal(labels, np.where(y == 0, "a", "b"))


@pytest.mark.parametrize("method", ["train_step_single", "train_step"])
@pytest.mark.parametrize("base", [KerasClassifier, KerasTransformer])
def test_rows_that_are_reordered_in_place_keep_their_targets(method, base):
    data = (X, y.astype(str)) if base is KerasClassifier else (X,)
    params = {"base": base, "module": linear_mlp}
    reordering = {method: lambda call_super, batch: call_super(reversing_in_place(batch))}
    assert_same_weights(
        net_with(reordering, **params).fit(*data), net_with({}, **params).fit(*data), 1e-6
    )


@pytest.mark.parametrize("as_passed", [lambda batch: batch, tuple])
@pytest.mark.parametrize("method", METHODS)
def test_weighted_rows_that_are_reordered_in_place_are_refused(method, as_passed):
    net = net_with({method: lambda call, batch: call(as_passed(reversing_in_place(batch)))})
    with pytest.raises(ValueError, match="changed in place"):
        net.fit(X, y, WEIGHTS, X_val=X, y_val=y, sample_weight_val=WEIGHTS)


def test_features_that_are_scaled_in_place_keep_their_weights():
    def doubling(call_super, batch):
        batch[0].mul_(2)
        return call_super(batch)

    net = net_with({"train_step_single": doubling}).fit(X, y, WEIGHTS)
    assert_same_weights(net, net_with({}).fit(2 * X, y, WEIGHTS))
