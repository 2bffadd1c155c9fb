"""Models with fixed initial weights, and Keras's own fit of them."""

import skorch_keras_accel  # noqa: F401  It selects the backend.

import keras
import numpy as np
from keras import layers

X = np.random.default_rng(0).random((80, 3), "float32")
y = X.sum(1)
CLASSES = np.digitize(y, [1.0, 1.6])
#: A net with these parameters makes the updates of `by_keras`.
IN_ORDER = {
    "optimizer": "sgd",
    "lr": 0.05,
    "batch_size": 16,
    "max_epochs": 3,
    "iterator_train__shuffle": False,
    "verbose": 0,
}


def dense(units, activation=None, **options):
    initializer = keras.initializers.GlorotUniform(units)
    return layers.Dense(units, activation, kernel_initializer=initializer, **options)


def linear():
    return keras.Sequential([keras.Input((3,)), dense(1)])


def softmax():
    return keras.Sequential([keras.Input((3,)), dense(3, "softmax")])


def by_keras(model, loss, *data, epochs=3, **options):
    model.compile(keras.optimizers.SGD(0.05), loss)
    model.fit(*data, batch_size=16, epochs=epochs, shuffle=False, verbose=0, **options)
    return model


def output(model, rows):
    return keras.ops.convert_to_numpy(model(rows))


def around(make):
    """Return a build function that has the layers of `make()` before a dense head."""

    def build(input_shape, n_outputs):
        return keras.Sequential([keras.Input(input_shape), *make(), layers.Dense(n_outputs)])

    return build
