"""A model's optimizers keep their state, wherever the model holds them."""

import copy
import json
import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, regression, regressor
from keras import layers
from keras.optimizers import Adam

X, y = regression(32)


class TwoSteps(keras.Model):
    """Updates each of its two parts with an optimizer of its own."""

    def __init__(self, where, **kwargs):
        super().__init__(**kwargs)
        self.where = where
        self.first = keras.Sequential([keras.Input((6,)), layers.Dense(4)])
        self.last = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
        if where == "attributes":
            self.of_first, self.of_last = Adam(0.05), Adam(0.02)
        elif where == "dict":
            self.held = {"first": Adam(0.05), "last": Adam(0.02)}
        elif where == "nested list":
            self.held = [[Adam(0.05)], (Adam(0.02),)]
        elif where == "submodels":
            self.first.compile(Adam(0.05))
            self.last.compile(Adam(0.02))
        elif where == "torch":
            self.make_torch_optimizers()

    def make_torch_optimizers(self):
        self.held = [
            torch.optim.Adam([weight.value for weight in part.weights], 0.05)
            for part in (self.first, self.last)
        ]

    def both_optimizers(self):
        if self.where == "attributes":
            return self.of_first, self.of_last
        if self.where == "submodels":
            return self.first.optimizer, self.last.optimizer
        if not hasattr(self, "held"):
            self.make_torch_optimizers()
        return keras.tree.flatten(self.held)

    def call(self, x):
        return self.last(self.first(x))

    def train_step(self, data):
        self.zero_grad()
        loss = ((self(data[0]).flatten() - data[1].flatten()) ** 2).mean()
        loss.backward()
        for part, optimizer in zip((self.first, self.last), self.both_optimizers(), strict=True):
            if isinstance(optimizer, torch.optim.Optimizer):
                optimizer.step()
                continue
            with torch.no_grad():
                optimizer.apply([weight.value.grad for weight in part.weights], part.weights)
        return {"loss": loss.detach()}


def two_steps(where, **params):
    return regressor(TwoSteps, module__where=where, train_split=None, **params)


@pytest.mark.parametrize("where", ["dict", "nested list", "submodels", "torch"])
def test_a_stored_net_trains_on_as_the_original(where, tmp_path):
    net = two_steps(where).fit(X, y)
    net.save_state(tmp_path / "state")
    copies = [
        two_steps(where).load_state(tmp_path / "state"),
        pickle.loads(pickle.dumps(net)),
        copy.deepcopy(net),
    ]
    net.partial_fit(X, y)
    for other in copies:
        assert_same_weights(other.partial_fit(X, y), net)


def test_only_a_model_with_further_optimizers_needs_format_4():
    for where, state_version, pickle_version in [("attributes", 1, 2), ("dict", 4, 4)]:
        net = two_steps(where).fit(X, y)
        assert net.state_dict()["version"] == state_version
        assert net.__getstate__()["_format_version"] == pickle_version


@pytest.mark.parametrize("where", ["dict", "torch"])
def test_a_format_4_state_trains_on_as_the_net_that_wrote_it(where):
    directory = Path(__file__).parents[1] / "format_v4"
    expected = json.loads((directory / "expected.json").read_text())[where]
    net = two_steps(where).load_state(directory / f"{where}.safetensors")
    np.testing.assert_allclose(net.partial_fit(X, y).predict(X[:4]), expected, atol=1e-4)


def test_a_state_that_lacks_the_further_optimizers_still_loads():
    net = two_steps("dict").fit(X, y)
    state = net.state_dict() | {"version": 1}
    del state["keras"]["further_optimizers"]
    assert_same_weights(two_steps("dict").load_state_dict(state), net)


def test_a_torch_optimizer_that_a_new_model_lacks_is_refused():
    net = two_steps("first step").fit(X, y)
    with pytest.raises(ValueError, match="torch optimizer in 'held'"):
        pickle.dumps(net)
    with pytest.raises(ValueError, match="optimizer in 'held/0', which this one lacks"):
        two_steps("first step").load_state_dict(net.state_dict())


@pytest.mark.parametrize("where", ["dict", "torch"])
def test_a_rate_that_would_not_reach_the_optimizers_is_refused(where):
    with pytest.raises(ValueError, match="optimizers of its own"):
        two_steps(where, lr=0.1).fit(X, y)
