"""Losses that relate the rows of a batch are refused where a batch is computed in parts."""

from functools import partial

from skorch_keras_accel import KerasNet

import keras
import numpy as np
import pytest
from helpers import assert_same_weights
from keras import losses

X = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")
Y = (X > 0).astype("float32")


def net(criterion, regularizer=None, **params):
    def build():
        dense = keras.layers.Dense(3, "sigmoid", activity_regularizer=regularizer)
        return keras.Sequential([keras.Input((3,)), dense])

    common = {"optimizer": "sgd", "lr": 1.0, "max_epochs": 1, "random_state": 0, "verbose": 0}
    return KerasNet(build, criterion, **common, **params)


@pytest.mark.parametrize(
    ("criterion", "name"),
    [
        ("dice", "Dice"),
        (losses.Dice, "Dice"),
        (losses.Dice(axis=(0, 1)), "Dice"),
        (losses.Tversky(axis=-2), "Tversky"),
        (partial(losses.tversky, alpha=0.3), "Tversky"),
        (losses.CosineSimilarity(axis=0), "CosineSimilarity"),
        (losses.Circle(), "Circle"),
    ],
)
def test_accumulation_refuses_a_loss_over_the_whole_batch(criterion, name):
    y = Y[:, 0] if name == "Circle" else Y
    with pytest.raises(ValueError, match=f"loss {name} .* gradient_accumulation_steps"):
        net(criterion, batch_size=4, gradient_accumulation_steps=2).fit(X, y)


def test_accumulation_refuses_orthogonal_activities():
    regularizer = keras.regularizers.OrthogonalRegularizer()
    with pytest.raises(ValueError, match="OrthogonalRegularizer"):
        net("mse", regularizer, gradient_accumulation_steps=2).fit(X, Y)


@pytest.mark.parametrize(
    "criterion", [losses.Dice(axis=1), losses.Tversky(axis=(-1,)), "cosine_similarity"]
)
def test_a_loss_within_each_row_accumulates_to_the_whole_batch(criterion):
    in_parts = net(criterion, batch_size=4, gradient_accumulation_steps=2).fit(X, Y)
    assert_same_weights(in_parts, net(criterion, batch_size=8).fit(X, Y), 1e-6)
