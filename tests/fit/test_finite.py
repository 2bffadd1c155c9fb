"""No step leaves a weight, a running statistic or optimizer state that is not finite."""

import copy

from skorch_keras_accel import AccelerateMixin, vectorized
from skorch_keras_accel._engines import chunks
from skorch_keras_accel._fit import finite
from skorch_keras_accel.callbacks import EMA

import keras
import numpy as np
import pytest
import torch
from helpers import (
    On,
    assert_same_weights,
    classifier,
    mlp,
    regression,
    regressor,
    weights,
    with_scaler,
)
from joblib import Parallel, delayed
from keras import layers, ops
from skorch import NeuralNetRegressor

X = np.random.default_rng(0).random((80, 3), "float32")
y = X.sum(1, keepdims=True)
#: The batch that holds the bad row. It comes late, so that a traced fit is replaying by then.
BAD = 17
IN_ORDER = {"batch_size": 4, "max_epochs": 1, "iterator_train__shuffle": False, "lr": 0.01}


def with_row(x, target):
    rows, targets = X.copy(), y.copy()
    rows[4 * BAD : 4 * BAD + 4], targets[4 * BAD : 4 * BAD + 4] = x, target
    return rows, targets


def root_of_error(y_true, y_pred):
    return ops.sqrt(ops.mean((y_true - y_pred) ** 2, -1))


def line(**options):
    return lambda: keras.Sequential([keras.Input((3,)), layers.Dense(1, use_bias=False, **options)])


def normalized(make=layers.BatchNormalization):
    return lambda: keras.Sequential(
        [keras.Input((3,)), make(), layers.Dropout(0.1), layers.Dense(1)]
    )


def torch_norm():
    return layers.TorchModuleWrapper(torch.nn.BatchNorm1d(3), output_shape=(None, 3))


HUGE = [[1e20], [0], [0], [0]]
#: The parameters and the data of each way to go wrong.
FAULTS = {
    "gradient": ({"module": line(), "criterion": root_of_error}, with_row(0, 0)),
    "square of the gradient": ({"module": line(), "criterion": "mae"}, with_row(1e25, 0)),
    "constraint": (
        {
            "module": line(kernel_constraint=lambda w: w + 0 * ops.sqrt(50 - ops.abs(w))),
            "optimizer": "sgd",
        },
        with_row(1, 1e6),
    ),
    "loss": ({"module": normalized()}, with_row(1, 1e30)),
    "statistics": ({"module": normalized()}, with_row(HUGE, 0)),
    "torch statistics": ({"module": normalized(torch_norm)}, with_row(HUGE, 0)),
}
PATHS = {
    "runs": {},
    "eager": {"engine": "eager"},
    "callbacks": {"callbacks": [EMA(0.5)]},
    "torch optimizer": {"optimizer": torch.optim.Adam},
    "unfused optimizer": {"optimizer": "nadam"},
}


def tensors_in(state):
    return [each for each in keras.tree.flatten(state) if isinstance(each, torch.Tensor)]


def assert_stops_before_the_bad_batch(make, data, n_good=BAD):
    """The net must be as one that was only ever given the batches before the bad one."""
    net, expected = make().fit(X, y), make().fit(X, y)
    with pytest.raises(ValueError, match="in epoch 2"):
        net.partial_fit(*data)
    expected.partial_fit(X[: 4 * n_good], y[: 4 * n_good])
    found, wanted = (tensors_in(each.state_dict()["parts"]) for each in (net, expected))
    assert all(each.isfinite().all() for each in found)
    torch.testing.assert_close(found, wanted)
    assert np.isfinite(net.partial_fit(X, y).predict(X)).all()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_keras_net_keeps_its_last_finite_state(fault, path):
    params, data = FAULTS[fault]
    params = {**IN_ORDER, **PATHS[path], **params}
    if fault == "constraint" and path == "torch optimizer":
        params["optimizer"] = torch.optim.SGD
    assert_stops_before_the_bad_batch(lambda: regressor(**copy.deepcopy(params)), data)


@pytest.mark.parametrize("fault", ["gradient", "square of the gradient", "statistics"])
def test_a_model_too_large_to_copy_keeps_its_last_finite_state_too(fault, monkeypatch):
    monkeypatch.setattr(chunks, "BYTES_PER_STEP", 0)
    monkeypatch.setattr(finite, "MOST_BYTES", 20)
    params, data = FAULTS[fault]
    assert_stops_before_the_bad_batch(lambda: regressor(**IN_ORDER, **params), data)


def test_a_window_with_a_bad_gradient_is_not_applied():
    params, data = FAULTS["gradient"]
    params = {**IN_ORDER, **params, "gradient_accumulation_steps": 2}
    assert_stops_before_the_bad_batch(lambda: regressor(**params), data, BAD - 1)


def test_a_gradient_that_clipping_makes_finite_is_applied():
    params, data = FAULTS["square of the gradient"]
    nets = [
        regressor(**IN_ORDER, **params, optimizer__clipvalue=1.0, engine=e)
        for e in ("auto", "eager")
    ]
    assert_same_weights(*(net.fit(*data) for net in nets), 1e-5)


@pytest.mark.parametrize("params", [{"optimizer__epsilon": 0.0}, {"optimizer": "sgd", "lr": 1e38}])
def test_settings_that_spoil_a_moderate_gradient_are_caught(params):
    net = regressor(line(), **{**IN_ORDER, **params}).initialize(X, y)
    before = net.module_.get_weights()
    with pytest.raises(ValueError, match="stopped being finite"):
        net.partial_fit(X * [1, 1, 0], 100 * y)
    assert_same_weights(net, before)


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam])
@pytest.mark.parametrize("fault", ["gradient", "square of the gradient", "statistics"])
def test_a_net_in_a_stack_keeps_its_last_finite_state(fault, optimizer):
    params, data = FAULTS[fault]

    def train(net, data):
        try:
            return net.partial_fit(*data).engine_
        except ValueError:
            return "failed"

    nets = [regressor(**IN_ORDER, **params, optimizer=optimizer).fit(X, y) for _ in range(6)]
    with vectorized(progress=False):
        ends = Parallel()(map(delayed(train), nets, [data, *[(X, y)] * 3]))
    assert ends == ["failed", "stacked", "stacked", "stacked"]
    assert_same_weights(nets[0], nets[4].partial_fit(X[: 4 * BAD], y[: 4 * BAD]), 1e-5)
    assert_same_weights(nets[1], nets[5].partial_fit(X, y), 1e-5)


def test_a_models_own_step_is_undone():
    class Own(keras.Sequential):
        def train_step(self, data):
            return super().train_step(data)

    def build():
        return Own([keras.Input((3,)), layers.Dense(1, use_bias=False)])

    assert_stops_before_the_bad_batch(
        lambda: regressor(build, criterion=root_of_error, **IN_ORDER), with_row(0, 0)
    )


def test_an_overflow_that_a_scaler_skips_stays_out_of_the_statistics():
    net = regressor(normalized(), accelerator=with_scaler(), **IN_ORDER)
    net.fit(*with_row([[3e38], [3e38], [0], [0]], 0))
    assert all(np.isfinite(each).all() for each in net.module_.get_weights())


class Net(AccelerateMixin, NeuralNetRegressor):
    pass


class OwnStep(Net):
    def train_step(self, batch):
        step = self.train_step_single(batch)
        self.optimizer_.step()
        self.optimizer_.zero_grad()
        return step


class RootOfError(torch.nn.Module):
    def forward(self, y_pred, y_true):
        return ((y_pred - y_true) ** 2).mean().sqrt()


class Replacing(torch.nn.Linear):
    """Replaces its buffer instead of changing it, and has another that is infinite by design."""

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("floor", torch.tensor(-torch.inf))

    def forward(self, x):
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 * x.square().mean()
        return super().forward(x.clamp(max=1)).maximum(self.floor)


LINE = {"module": lambda: torch.nn.Linear(3, 1, bias=False), "criterion": RootOfError}
TORCH_FAULTS = {
    "gradient": (Net, LINE, with_row(0, 0)),
    "lbfgs": (
        Net,
        {**LINE, "optimizer": torch.optim.LBFGS, "optimizer__max_iter": 2},
        with_row(0, 0),
    ),
    "own step": (OwnStep, LINE, with_row(0, 0)),
    "statistics": (
        Net,
        {"module": lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))},
        with_row(HUGE, 0),
    ),
    "replaced buffer": (Net, {"module": Replacing}, with_row(HUGE, 0)),
}


@pytest.mark.parametrize(("cls", "params", "data"), TORCH_FAULTS.values(), ids=TORCH_FAULTS)
def test_a_torch_net_keeps_its_last_finite_state(cls, params, data):
    options = {"optimizer": torch.optim.Adam, "train_split": None, "random_state": 0, "verbose": 0}
    net, expected = (cls(**{**IN_ORDER, **options, **params}).fit(X, y) for _ in range(2))
    with pytest.raises(ValueError, match="stopped being finite in epoch 2"):
        net.partial_fit(*data)
    expected.partial_fit(X[: 4 * BAD], y[: 4 * BAD])
    torch.testing.assert_close(
        *(tensors_in(each.state_dict()["parts"]) for each in (net, expected))
    )


def test_callbacks_never_see_the_spoiled_weights():
    params, data = FAULTS["gradient"]
    seen = []
    look = On("on_batch_end", lambda net, **_: seen.append(net.module_.get_weights()[0].sum()))
    with pytest.raises(ValueError, match="stopped being finite"):
        regressor(**IN_ORDER, **params, callbacks=[look]).fit(*data)
    assert len(seen) == BAD + 1
    assert seen[-1] == seen[-2]


# Prediction in training mode


@pytest.mark.parametrize(
    "make",
    [
        layers.BatchNormalization,
        torch_norm,
        lambda: layers.SpectralNormalization(layers.Dense(3)),
        lambda: layers.GaussianNoise(0.5, seed=1),
    ],
)
def test_sampling_in_training_mode_changes_no_statistics(make):
    net = regressor(normalized(make)).fit(X, y)
    before, rows = net.predict(X), 5 + X[:16]
    first, second = (net.forward(rows, training=True) for _ in range(2))
    assert not torch.equal(first, second)
    first.sum().backward()
    np.testing.assert_array_equal(net.predict(X), before)


def test_a_seeded_layer_draws_anew_for_each_sample():
    net = regressor(lambda: keras.Sequential([layers.Dropout(0.5, seed=1), layers.Dense(1)])).fit(
        X, y
    )
    assert not torch.equal(*(net.forward(X, training=True) for _ in range(2)))


@pytest.mark.parametrize("name", ["statistics", "replaced buffer"])
def test_a_torch_net_samples_without_changing_its_buffers(name):
    net = Net(**TORCH_FAULTS[name][1], max_epochs=1, verbose=0).fit(X, y)
    before = copy.deepcopy(net.module_.state_dict())
    net.forward(5 + X, training=True).sum().backward()
    torch.testing.assert_close(net.module_.state_dict(), before, atol=0, rtol=0)


# Fits that diverge


def test_a_learning_rate_far_too_high_is_an_error_and_the_weights_stay_finite():
    net = regressor(optimizer="sgd", lr=1e4, max_epochs=9)
    with pytest.raises(ValueError, match=r"in epoch \d.*learning rate"):
        net.fit(*regression())
    assert all(np.isfinite(each).all() for each in weights(net))


def test_a_last_update_that_overflows_is_an_error():
    X, y = regression()
    with pytest.raises(ValueError, match="weights stopped being finite"):
        regressor(optimizer="sgd", lr=1e37, max_epochs=1, batch_size=-1).fit(X, 1e3 * y)


def test_a_nan_that_reaches_the_binary_cross_entropy_is_a_divergence():
    net = classifier(lambda: mlp((3,), 1, head="sigmoid")).fit(X, y[:, 0] > 1)
    net.module_.weights[0].assign(np.full((3, 8), np.nan))
    with pytest.raises(ValueError, match=r"(?i)became nan"):
        net.partial_fit(X, y[:, 0] > 1)
