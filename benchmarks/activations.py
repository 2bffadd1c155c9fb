"""Peak memory of a fit with and without activation checkpointing, alone and under FSDP.

    python benchmarks/activations.py [model ...] [--setups traced eager fsdp] [--ways scope plugin]

Each fit runs in new processes. A figure is the most anonymous and shared memory that any of them
holds, above an idle interpreter's. Beside it is the largest difference between the fitted weights
and those of the fit without checkpointing.

The ways are `keras.RematScope("full")` around the model, and `activation_checkpointing` of
accelerate's FSDP plugin, set as its launcher does. The model "gpt2" needs keras-hub.
"""

import argparse
import os

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
from keras import layers
from peaks import held_megabytes, watched

DEPTH = 8
WIDTH = 64
N_HEADS = 4
N_TOKENS = 128
VOCABULARY = 100
BATCH_SIZE = 96
#: The traced engine records three steps, and replays the fourth.
N_STEPS = 4
WAYS = ["scope", "plugin"]
SETUPS = {
    "traced": {"engine": "traced"},
    "eager": {"engine": "eager"},
    "fsdp": {"distribution": "fsdp", "num_processes": 2},
}


# The models


def blocks():
    """Return a Sequential of blocks with batch norm and dropout."""
    stack = [keras.Input((N_TOKENS,), dtype="int32"), layers.Embedding(VOCABULARY, WIDTH)]
    for _ in range(DEPTH):
        inner = [layers.Dense(4 * WIDTH), layers.BatchNormalization(), layers.Activation("gelu")]
        stack.append(keras.Sequential([*inner, layers.Dense(WIDTH), layers.Dropout(0.1)]))
    return keras.Sequential([*stack, layers.GlobalAveragePooling1D(), layers.Dense(2)])


def transformer():
    """Return a functional transformer whose layers are not grouped into blocks."""
    tokens = keras.Input((N_TOKENS,), dtype="int32")
    x = layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(DEPTH):
        normed = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(N_HEADS, WIDTH // N_HEADS, dropout=0.1)(normed, normed)
        hidden = layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dropout(0.1)(layers.Dense(WIDTH)(hidden))
    return keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))


def gpt2():
    """Return a small keras-hub backbone that is tuned with LoRA."""
    import keras_hub

    backbone = keras_hub.models.GPT2Backbone(VOCABULARY, DEPTH, N_HEADS, WIDTH, 4 * WIDTH)
    backbone.enable_lora(4)
    tokens = keras.Input((N_TOKENS,), dtype="int32")
    x = backbone({"token_ids": tokens, "padding_mask": keras.ops.ones_like(tokens)})
    return keras.Model(tokens, layers.Dense(2)(layers.GlobalAveragePooling1D()(x)))


MODELS = {"blocks": blocks, "transformer": transformer, "gpt2": gpt2}


def build(name, mode):
    with keras.RematScope(mode):
        return MODELS[name]()


# Measuring


def train(name, setup, way):
    """Fit a model, and return its weights as one vector."""
    if way == "plugin":
        os.environ["ACCELERATE_USE_FSDP"] = "true"
        os.environ["FSDP_ACTIVATION_CHECKPOINTING"] = "true"

    X = np.random.default_rng(0).integers(0, VOCABULARY, (BATCH_SIZE, N_TOKENS))
    y = np.arange(BATCH_SIZE) % 2
    net = KerasClassifier(
        build,
        module__name=name,
        module__mode="full" if way == "scope" else None,
        optimizer="sgd",
        lr=0.01,
        batch_size=BATCH_SIZE,
        max_epochs=N_STEPS,
        device="cpu",
        random_state=0,
        verbose=0,
    )
    net.set_params(**SETUPS[setup]).fit(X, y)
    return np.concatenate([weight.ravel() for weight in net.module_.get_weights()])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["blocks", "transformer"])
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()

    idle, _ = watched(held_megabytes)
    print(f"Idle interpreter: {idle:.0f} MB")
    for name in arguments.models:
        for setup in arguments.setups:
            plain_weights, peaks = watched(train, name, setup, None)
            plain_peak = max(peaks) - idle
            print(f"{name}, {setup}: {plain_peak:.0f} MB without checkpointing", flush=True)
            for way in arguments.ways:
                weights, peaks = watched(train, name, setup, way)
                peak = max(peaks) - idle
                difference = np.abs(weights - plain_weights).max()
                print(
                    f"  {way:6} {peak:4.0f} MB ({peak / plain_peak:.2f}), "
                    f"weights within {difference:.0e}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
