"""Fits with and without activation checkpointing, and the memory that their tensors take.

Run as a script with a directory, into which each process pickles what came of every sharded case.
"""

import gc
import os
import pickle
import sys
import weakref
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import skorch_keras_accel  # noqa: F401 - It chooses the backend of Keras.

import keras
import numpy as np
import torch
from helpers import OLD_KERAS, classifier, weights
from keras import layers, ops
from launched import RANK, outcome
from sharded import Awkward, model_parallel
from skorch.callbacks import Callback
from torch.utils._python_dispatch import TorchDispatchMode

#: What `accelerate launch --use_fsdp --fsdp_activation_checkpointing true` sets.
LAUNCHER = {"ACCELERATE_USE_FSDP": "true", "FSDP_ACTIVATION_CHECKPOINTING": "true"}
WAYS = (None, "scope", "plugin")
#: A cycle in its `tree_flatten` leaves the inputs of each checkpoint to the garbage collector.
IS_OLD_TORCH = torch.__version__ < "2.12"


class Storages(TorchDispatchMode):
    """Adds up, after each operator, the bytes of all storages that operators have returned."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()
        self.peak = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.numel() > 100:
            if IS_OLD_TORCH:
                gc.collect()
            self.alive.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


class Peak(Callback):
    """Records the most bytes that tensors took at one time in the last step."""

    def on_batch_begin(self, net, **_):
        if len(net.history) == net.max_epochs:
            gc.freeze()  # A collection then visits only the objects of this step.
            self.storages = Storages().__enter__()

    def on_batch_end(self, net, **_):
        if len(net.history) == net.max_epochs:
            self.storages.__exit__(None, None, None)
            gc.unfreeze()
            net.history.record("peak", self.storages.peak)
            del self.storages  # It cannot be pickled.


def headed(*stack):
    return keras.Sequential([keras.Input((6,)), *stack, layers.Dense(3)])


def block(width=8):
    inner = [layers.Dense(4 * width), layers.BatchNormalization(), layers.Activation("gelu")]
    return keras.Sequential([*inner, layers.Dropout(0.2, seed=1), layers.Dense(width)])


def blocks():
    """A backbone of blocks, in a model of its own."""
    return headed(keras.Sequential([block() for _ in range(4)]))


def transformer():
    """A functional model whose layers are not grouped."""
    inputs = keras.Input((6,))
    x = layers.Dense(4)(layers.Reshape((6, 1))(inputs))
    for _ in range(3):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 2, dropout=0.2)(normed, normed)
        x = x + layers.Dense(4)(layers.Dense(8, "gelu")(x))
    return keras.Model(inputs, layers.Dense(3)(layers.Flatten()(x)))


def wide():
    """Its weights take far more memory than the activations of a few rows."""
    return headed(keras.Sequential([layers.Dense(128, "tanh") for _ in range(12)]))


def adapted():
    """A frozen block, a block with LoRA, and one with LoRA on an int8 base."""
    parts = [[layers.Dense(16, "gelu"), layers.Dropout(0.2), layers.Dense(8)] for _ in range(3)]
    model = headed(*map(keras.Sequential, parts))
    model.layers[0].trainable = False
    parts[2][0].quantize("int8")
    for first, _, last in parts[1:]:
        first.enable_lora(2)
        last.trainable = False
    return model


class Shift(layers.Layer):
    """It saves no tensor, so it has its gradient before its block runs again."""

    def build(self, shape):
        self.shift = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return x + self.shift


class Shifted(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(6, "tanh", kernel_regularizer="l2")
        self.shift = Shift()

    def call(self, x):
        shifted = self.shift(self.dense(x))
        ops.tanh(x)  # The second run goes on as far as the last tensor that is saved.
        return shifted


def shifted():
    shared = Shifted()
    inputs = keras.Input((6,))
    x = Shifted()(layers.Dense(6)(inputs))
    x = shared(layers.Dense(6)(shared(x)))
    return keras.Model(inputs, layers.Dense(3)(x))


class Penalized(layers.Layer):
    """Attention that needs its mask, and adds a loss."""

    def __init__(self):
        super().__init__()
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, 2)

    def build(self, shape):
        self.attention.build(shape, shape)
        self.scale = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        attended = self.scale * self.attention(x, x)
        self.add_loss(ops.mean(attended**2))
        return x + attended


def masked():
    """The negative values of a row are padding."""
    inputs = keras.Input((6,))
    x = layers.Masking()(layers.Reshape((6, 1))(ops.relu(inputs)))
    x = Penalized()(layers.Dense(4)(x))
    x = layers.GRU(3)(Penalized()(x))
    return keras.Model(inputs, layers.Dense(3)(x))


def rows(n_rows):
    X = np.random.default_rng(0).normal(size=(n_rows, 6)).astype("float32")
    return X, np.arange(n_rows) % 3


def in_scope(make, mode):
    with keras.RematScope(mode):
        return make()


def fit(make, way, n_rows=8, max_epochs=2, **params):
    """Fit for one step an epoch, with a way of checkpointing or None."""
    net = classifier(
        partial(in_scope, make, "full" if way == "scope" else None),
        optimizer="sgd",
        lr=0.1,
        batch_size=n_rows,
        max_epochs=max_epochs,
        **params,
    )
    with mock.patch.dict(os.environ, LAUNCHER) if way == "plugin" else nullcontext():
        return net.fit(*rows(n_rows))


MESH = partial(model_parallel, {".*kernel": (None, "model")})
fit_measured = partial(fit, max_epochs=1, callbacks=[Peak()])
#: For each sharded case, its fit and the ways in which that is made.
SHARDED = {
    "blocks": (partial(fit_measured, blocks, n_rows=512, sync_batchnorm=True), WAYS),
    "wide": (partial(fit_measured, wide), (None, "scope")),
    "lora": (partial(fit, adapted), (None, "plugin")),
    "masked": (partial(fit, masked), ("scope", "plugin")),
    "shifted": (partial(fit, shifted), ("plugin",)),
    "awkward": (partial(fit, Awkward), ("scope",)),
    "mesh": (partial(fit, shifted), () if OLD_KERAS else ("scope",)),
}


def summary(name, way):
    make_fit, _ = SHARDED[name]
    net = make_fit(way, distribution=MESH if name == "mesh" else "fsdp")
    return {"weights": weights(net), "peak": net.history[-1].get("peak")}


def main(folder):
    found = {}
    for name, (_, ways) in SHARDED.items():
        for way in ways:
            found[name, way] = outcome(partial(summary, name, way))
    (folder / f"{RANK}.pkl").write_bytes(pickle.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
