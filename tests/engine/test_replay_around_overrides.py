"""A net's own step methods run around replays, and whatever they do gives the eager result."""

from collections import Counter
from functools import partial

from skorch_keras_accel import KerasClassifier
from skorch_keras_accel._keras.kernels import dense
from skorch_keras_accel._tracing.graph import Replay

import keras
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, classification, mlp
from keras import layers
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

X, y = classification(32)
#: Of the 16 training steps, the first runs eagerly and the next two are recorded.
PARAMS = {"max_epochs": 4, "batch_size": 8, "optimizer": "sgd", "lr": 0.1}
N_REPLAYED = 13


@pytest.fixture
def replays(monkeypatch):
    """Count the replays of forward passes and of whole steps."""
    counts = Counter()
    call = Replay.__call__

    def counted(self, *args, **kwargs):
        counts["forward" if self.program.uses_autograd else "step"] += 1
        return call(self, *args, **kwargs)

    monkeypatch.setattr(Replay, "__call__", counted)
    return counts


def fit_like_eager(methods, module=mlp, data=(X, y), atol=2e-6, **params):
    """Fit a subclass on both engines, check that they agree, and return the one free to trace."""
    cls = type("Net", (KerasClassifier,), methods)
    params = {**PARAMS, "random_state": 0, "verbose": 0, **params}
    net = cls(module, **params).fit(*data)
    reference = cls(module, **{**params, "engine": "eager"}).fit(*data)

    assert_same_weights(net, reference, atol)
    for key in reference.history[-1].keys() - {"batches", "dur"}:
        np.testing.assert_allclose(net.history[:, key], reference.history[:, key], atol=10 * atol)
    return net


def with_term(term):
    """Return a `get_loss` that adds `term(net, y_pred, X)` to the usual loss."""

    def get_loss(self, y_pred, y_true, X=None, training=False):
        loss = KerasClassifier.get_loss(self, y_pred, y_true, X, training)
        return loss + 0.1 * term(self, y_pred, X) if training else loss

    return {"get_loss": get_loss}


def n_steps(net):
    return sum(len(epoch["batches"]) for epoch in net.history)


def around(*middle):
    """Return a build function for some layers, given as functions, between two Dense layers."""

    def build(input_shape, n_outputs):
        x = inputs = keras.Input(input_shape)
        x = layers.Dense(8, "tanh")(x)
        for make_layer in middle:
            x = make_layer()(x)
        return keras.Model(inputs, layers.Dense(n_outputs, "softmax")(x))

    return build


def applying(function):
    """Return a layer class that calls a function on its input."""

    class Applying(layers.Layer):
        def call(self, x):
            return function(x)

        def compute_output_shape(self, shape):
            return shape

    return Applying


# What `get_loss` may do


def confidence(net, y_pred, X):
    return y_pred.square().sum(1).mean()


def second_call(net, y_pred, X):
    return (net.infer(X + torch.randn_like(X)) - y_pred).square().mean()


def direct_call(net, y_pred, X):
    return (net.module_(X, training=True) - y_pred).square().mean()


def call_without_gradients(net, y_pred, X):
    with torch.no_grad():
        teacher = net.infer(X)
    assert not teacher.requires_grad
    return (teacher - y_pred).square().mean()


def logits(net, y_pred, X):
    return y_pred._keras_logits.square().mean()


def gradient_penalty(net, y_pred, X):
    x = X.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(net.infer(x)[:, 0].sum(), x, create_graph=True)
    return gradient.square().sum()


def second_derivative(net, y_pred, X):
    kernel = net.module_.trainable_weights[0].value
    (gradient,) = torch.autograd.grad(y_pred.square().sum(), kernel, create_graph=True)
    return gradient.square().sum()


def early_backward(net, y_pred, X):
    y_pred[:, 0].mean().backward(retain_graph=True)
    return 0


def hook_on_output(net, y_pred, X):
    y_pred.register_hook(lambda gradient: 2 * gradient)
    return 0


def earlier_output(net, y_pred, X):
    earlier = getattr(net, "earlier", y_pred.detach())
    net.earlier = y_pred.detach()
    return (earlier * y_pred).sum()


def checkpointed_call(net, y_pred, X):
    return checkpoint(net.infer, X, use_reentrant=False).square().mean()


def counted_call(net, y_pred, X):
    with FlopCounterMode(display=False) as counter:
        net.infer(X)
    return counter.get_total_flops() * 1e-4 * y_pred[:, 0].mean()


def stateless_call(net, y_pred, X):
    zeros = [(weight, torch.zeros(weight.shape)) for weight in net.module_.trainable_weights]
    with keras.StatelessScope(zeros):
        return (net.infer(X) * y_pred).square().sum()


@pytest.mark.parametrize(
    "term",
    [
        *(confidence, second_call, direct_call, call_without_gradients, logits, gradient_penalty),
        *(second_derivative, early_backward, hook_on_output, earlier_output),
    ],
)
def test_get_loss_may_use_the_output_and_the_model_freely(term, replays):
    net = fit_like_eager(with_term(term), module__dropout=0.2, module__norm=True, atol=2e-5)
    assert net.engine_ == "traced"
    assert net.engine_reason_ == "Net overrides get_loss; the model's call inside it is replayed"
    assert replays["forward"] >= N_REPLAYED


@pytest.mark.parametrize("term", [checkpointed_call, counted_call, stateless_call])
def test_a_call_in_a_special_scope_is_left_to_the_model(term, replays):
    fit_like_eager(with_term(term))
    assert N_REPLAYED <= replays["forward"] < 16


def test_a_change_to_the_model_counts_in_the_same_step(replays):
    def term(net, y_pred, X):
        if n_steps(net) == 8:
            net.module_.get_layer("hidden").activation = keras.activations.relu
        return net.infer(X).square().mean()

    assert fit_like_eager(with_term(term)).engine_ == "traced"
    assert replays["forward"] >= 24


def test_a_model_that_changes_in_every_step_is_reported_as_eager():
    def term(net, y_pred, X):
        net.module_.get_layer("drop").rate = n_steps(net) / 50
        return 0

    net = fit_like_eager(with_term(term), module__dropout=0.1)
    assert net.engine_ == "eager"
    assert "drop.rate changes too often" in net.engine_reason_


# What the model may do


def test_the_losses_of_the_layers_are_those_of_the_latest_call(replays):
    def term(net, y_pred, X):
        (of_activity,) = net.module_.losses
        net.module_.layers[1].add_loss(of_activity)  # The next call must drop this.
        return 3 * of_activity

    fit_like_eager(with_term(term), around(partial(layers.ActivityRegularization, l2=0.1)))
    assert replays["forward"] >= N_REPLAYED


def test_the_mask_of_the_output_reaches_the_loss(replays):
    def tagger(n_outputs):
        embedding = layers.Embedding(5, 4, mask_zero=True)
        tokens = keras.Input((3,), dtype="int64")
        return keras.Model(tokens, layers.Dense(n_outputs, "softmax")(embedding(tokens)))

    def term(net, y_pred, X):
        return y_pred[y_pred._keras_mask].square().mean()

    tokens = np.random.default_rng(0).integers(0, 5, (32, 3))
    fit_like_eager(with_term(term), tagger, (tokens, tokens % 3))
    assert replays["forward"] >= N_REPLAYED


def without_gradient(x):
    with torch.no_grad():
        scale = x.view(x.shape).abs()
    return x * scale


SEQUENCE = partial(layers.Reshape, (2, 4))
REPLAYED_MODELS = {
    "stop_gradient": [applying(lambda x: x * keras.ops.stop_gradient(x))],
    "data": [applying(lambda x: x * x.data)],
    "no_grad": [applying(without_gradient)],
    "hardtanh at its bounds": [applying(lambda x: keras.ops.hard_tanh(x / x.detach()) * x)],
    "gru": [SEQUENCE, partial(layers.GRU, 3)],
    "lstm": [SEQUENCE, partial(layers.LSTM, 3)],
    "convolution": [SEQUENCE, partial(layers.Conv1D, 3, 1), layers.MaxPooling1D, layers.Flatten],
    "layer norm": [layers.LayerNormalization],
}


@pytest.mark.parametrize("name", REPLAYED_MODELS)
def test_a_replay_has_the_gradient_of_the_model(name, replays):
    fit_like_eager(with_term(confidence), around(*REPLAYED_MODELS[name]), atol=2e-5)
    assert replays["forward"] >= N_REPLAYED


def test_the_kernel_for_large_products_keeps_its_gradient(replays, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("The kernel needs oneDNN.")
    monkeypatch.setattr(dense, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(dense, "FEWEST_ROWS", 0)
    monkeypatch.setattr(dense, "FEWEST_PRODUCTS", 0)
    fit_like_eager(with_term(confidence), module__hidden=11)
    assert replays["forward"] >= N_REPLAYED


@keras.ops.custom_gradient
def reversed_gradient(x):
    return x * 1, lambda *_, upstream: -upstream


def with_hook(x):
    x = x * 1
    if x.requires_grad:
        x.register_hook(torch.neg)
    return x


def clipped_unnoticed(x):
    x.data.clamp_(-0.5, 0.5)
    return x


def with_inner_gradient(x):
    if not x.requires_grad:
        return x
    return torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (reversed_gradient, "backward function"),
        (with_hook, "autograd itself"),
        (clipped_unnoticed, "through its `data`"),
        (with_inner_gradient, "autograd itself"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), "run again"),
    ],
)
def test_a_model_that_works_with_autograd_itself_runs_eagerly(function, reason, replays):
    net = fit_like_eager(with_term(confidence), around(applying(function)))
    assert (net.engine_, replays) == ("eager", {})
    assert reason in net.engine_reason_


def test_a_layer_may_keep_its_activations_for_the_loss():
    class Keeping(layers.Layer):
        def call(self, x):
            self.kept = x
            return x

    def term(net, y_pred, X):
        return net.module_.layers[2].kept.square().mean()

    assert fit_like_eager(with_term(term), around(Keeping)).engine_ == "eager"


# What `train_step_single` may do


def noisy(self, batch):
    x, labels = batch
    step = KerasClassifier.train_step_single(self, (x + 0.1 * torch.randn_like(x), labels))
    torch.nn.utils.clip_grad_norm_(self.module_.parameters(), 0.3)
    return step


def twice(self, batch):
    noisy(self, batch)
    return KerasClassifier.train_step_single(self, batch)


@pytest.mark.parametrize("method", [noisy, twice])
def test_the_call_behind_super_is_replayed(method, replays):
    net = fit_like_eager({"train_step_single": method}, metrics=["acc"], module__dropout=0.2)
    assert net.engine_ == "traced"
    assert net.engine_reason_.endswith("the model's call inside it is replayed")
    assert replays["forward"] >= N_REPLAYED


def adversarial(self, batch):
    x = batch[0].requires_grad_()
    KerasClassifier.train_step_single(self, batch)
    return KerasClassifier.train_step_single(self, (x.detach() + 0.1 * x.grad, batch[1]))


def with_other_loss_at_times(self, batch):
    if n_steps(self) % 2:
        return KerasClassifier.train_step_single(self, batch)
    self.get_loss = lambda y_pred, *args, **kwargs: y_pred.square().mean()
    try:
        return KerasClassifier.train_step_single(self, batch)
    finally:
        del self.get_loss


def freezing_for_a_while(self, batch):
    self.module_.get_layer("hidden").trainable = not 6 <= n_steps(self) <= 10
    return KerasClassifier.train_step_single(self, batch)


def as_in_skorch(self, batch):
    self._set_training(True)
    y_pred = self.infer(batch[0])
    loss = self.get_loss(y_pred, batch[1], X=batch[0], training=True)
    loss.backward()
    return {"loss": loss, "y_pred": y_pred}


@pytest.mark.parametrize(
    "method", [adversarial, with_other_loss_at_times, freezing_for_a_while, as_in_skorch]
)
def test_a_step_may_do_more_than_call_super(method, replays):
    assert fit_like_eager({"train_step_single": method}).engine_ == "traced"
    assert replays["forward"] > 0


def test_accumulation_weighs_a_replayed_step(replays):
    fit_like_eager({"train_step_single": noisy}, gradient_accumulation_steps=3)
    assert replays["forward"] > 8


def test_the_losses_of_the_layers_can_be_read_after_super(replays):
    def reading(self, batch):
        step = KerasClassifier.train_step_single(self, batch)
        return {**step, "loss": self.module_.losses[0].detach()}

    build = around(partial(layers.ActivityRegularization, l2=0.1))
    fit_like_eager({"train_step_single": reading}, build)
    assert replays["forward"] > 8


def under_autocast(self, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return KerasClassifier.train_step_single(self, batch)


def without_infer(self, batch):
    y_pred = self.module_(batch[0])
    loss = self.get_loss(y_pred, batch[1])
    loss.backward()
    return {"loss": loss, "y_pred": y_pred}


@pytest.mark.parametrize(
    ("method", "reason"), [(under_autocast, "under autocast"), (without_infer, "do not call infer")]
)
def test_a_fit_without_any_replay_says_so(method, reason, replays):
    net = fit_like_eager({"train_step_single": method}, atol=1e-2)
    assert (net.engine_, replays) == ("eager", {})
    assert net.engine_reason_.endswith(reason)

    with pytest.raises(ValueError, match=f"engine='traced' cannot be honoured.*{reason}"):
        net.set_params(engine="traced").fit(X, y)


def test_a_fit_that_ends_before_its_first_replay_says_so(replays):
    def of_its_own(x):  # No earlier fit can have left a recording of this model.
        return x * 1.25

    build = around(applying(of_its_own))
    net = fit_like_eager(
        {"train_step_single": noisy}, build, engine="traced", max_epochs=1, batch_size=16
    )
    assert (net.engine_, replays) == ("eager", {})
    assert net.engine_reason_.endswith("often enough to be replayed")


def test_a_hook_that_comes_and_goes_in_each_step_is_reported_as_eager(replays):
    def with_activations(self, batch):
        seen = []
        layer = self.module_.get_layer("hidden")
        with layer.register_forward_hook(lambda layer, args, output: seen.append(output)):
            step = KerasClassifier.train_step_single(self, batch)
        assert len(seen) == 1
        return step

    net = fit_like_eager({"train_step_single": with_activations})
    assert (net.engine_, replays) == ("eager", {})


# Settings


@pytest.mark.parametrize("methods", [with_term(confidence), {"train_step_single": noisy}])
def test_tracing_can_be_required_but_compiling_cannot(methods, replays):
    validation = {"train_split": 0.25, "metrics": ["acc"]}
    net = fit_like_eager(methods, engine="traced", **validation)
    assert net.engine_ == "traced"
    assert replays.total() >= 10

    with pytest.raises(ValueError, match=r"compile=True cannot be honoured.*Net overrides"):
        net.set_params(compile=True).fit(X, y)
