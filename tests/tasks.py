"""Data and models for tasks beyond one label or vector per row of clean numbers."""

from functools import partial

from skorch_keras_accel import KerasRegressor

import keras
import numpy as np
import pandas as pd
from helpers import QUIET, classification, classifier, regression, regressor
from keras import layers, ops
from sklearn.model_selection import TimeSeriesSplit

rng = np.random.default_rng(0)
X, y = classification(96)
VALUES = regression(96)[1]

TABLE = pd.DataFrame(
    {
        "size": X[:, 0],
        "colour": np.where(rng.random(96) < 0.1, None, np.array(["red", "green", "blue"])[y]),
        "is_new": X[:, 1] > 0,
        "shop": pd.Categorical(rng.choice([10, 20], 96)),
    }
)


def embedded(input_shape, n_categories, n_outputs):
    numeric = keras.Input(input_shape["numeric"], name="numeric")
    codes = keras.Input(input_shape["categorical"], name="categorical", dtype="int32")
    parts = [layers.Embedding(n, 2)(codes[:, i]) for i, n in enumerate(n_categories)]
    joined = layers.concatenate([layers.Normalization()(numeric), *parts])
    return keras.Model({"numeric": numeric, "categorical": codes}, layers.Dense(n_outputs)(joined))


def binned(input_shape, n_outputs):
    bins = layers.Discretization(num_bins=4), layers.Embedding(4, 2), layers.Flatten()
    return keras.Sequential([keras.Input(input_shape), *bins, layers.Dense(n_outputs)])


TOKENS = rng.integers(1, 7, (96, 5)) * (np.arange(5) < rng.integers(1, 6, (96, 1)))
TAGS = np.array(["pad", "noun", "verb", "noun", "other", "verb", "other"])[TOKENS]
STEP_WEIGHTS = rng.uniform(0, 2, TOKENS.shape)


def tagger(input_shape, n_outputs, mask=False, head="softmax"):
    table = layers.Embedding(7, 4, mask_zero=mask)
    return keras.Sequential([keras.Input(input_shape), table, layers.Dense(n_outputs, head)])


IMAGES = rng.normal(size=(96, 4, 4, 3)).astype("float32")
PIXELS = IMAGES.argmax(-1) * 5


def segmenter(input_shape, n_outputs, head="softmax"):
    conv = layers.Conv2D(n_outputs, 3, padding="same", activation=head)
    return keras.Sequential([keras.Input(input_shape), conv])


FUTURE = (X * np.arange(1, 7)).reshape(96, 3, 2)


def forecaster(input_shape, target_shape):
    head = layers.Dense(int(np.prod(target_shape))), layers.Reshape(target_shape)
    return keras.Sequential([keras.Input(input_shape), *head])


GAPS = np.where(rng.random((96, 2)) < 0.2, np.nan, X[:, :2])


class Filling(layers.Layer):
    def call(self, x):
        return ops.nan_to_num(x)


def filling(input_shape, n_outputs):
    front = keras.Input(input_shape), layers.Normalization(), Filling()
    return keras.Sequential([*front, layers.Dense(n_outputs)])


def masked_error(y_true, y_pred):
    return ops.mean(ops.where(ops.isnan(y_true), 0, y_pred - ops.nan_to_num(y_true)) ** 2, -1)


def pinball(y_true, y_pred):
    error, levels = y_true - y_pred, ops.array([0.1, 0.5, 0.9])
    return ops.mean(ops.maximum(levels * error, (levels - 1) * error), -1)


def median(output):
    return output[:, 1]


def three(input_shape):
    return keras.Sequential([keras.Input(input_shape), layers.Dense(3)])


def quantiles(criterion=pinball, **params):
    return KerasRegressor(three, criterion, **{**QUIET, "predict_nonlinearity": median, **params})


#: For each task: what makes a net, X, y and the sample weights.
TASKS = {
    "table": (partial(classifier, embedded), TABLE, y, None),
    "bins": (partial(classifier, binned), X, y, None),
    "tags": (
        partial(classifier, tagger, ignore_label="pad", metrics=["acc"]),
        TOKENS,
        TAGS,
        STEP_WEIGHTS,
    ),
    "pixels": (partial(classifier, segmenter, class_weight="balanced"), IMAGES, PIXELS, None),
    "forecast": (partial(regressor, forecaster), X, FUTURE, STEP_WEIGHTS[:, :3]),
    "gaps": (
        partial(regressor, filling, criterion=masked_error, allow_nan=True),
        GAPS[::-1],
        GAPS,
        None,
    ),
    "quantiles": (partial(quantiles, metrics=["mae"]), X, VALUES, STEP_WEIGHTS[:, 0]),
    "last rows": (partial(classifier, train_split=TimeSeriesSplit(3)), X, y, None),
}


def fitted(name, **params):
    """Return a task's net after a fit with validation."""
    make, *data = TASKS[name]
    split = {} if name == "last rows" else {"train_split": 0.25}
    return make(**{"optimizer": "sgd", "lr": 0.05, "max_epochs": 3, **split, **params}).fit(*data)
