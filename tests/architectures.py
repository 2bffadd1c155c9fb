"""Layers and models that several test files build their nets from."""

import skorch_keras_accel  # noqa: F401

import keras
import torch
from keras import layers, ops


def around(make_layer):
    def build(input_shape, n_outputs):
        middle = [layers.Dense(8, "tanh"), make_layer()]
        return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(n_outputs)])

    return build


FLAT = {
    "dense": lambda: layers.Dense(8, "gelu", kernel_regularizer="l2"),
    "prelu": layers.PReLU,
    "batch norm": layers.BatchNormalization,
    "layer norm": layers.LayerNormalization,
    "unit norm": layers.UnitNormalization,
    "dropout": lambda: layers.Dropout(0.3),
    "activity": lambda: layers.ActivityRegularization(l2=0.01),
    "lambda": lambda: layers.Lambda(lambda x: 1 / (2 + ops.cos(x)) - ops.flip(x, 1)),
}


class SelfAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.1)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=True)


SEQUENCE = {
    "conv": lambda: layers.Conv1D(4, 2, padding="causal", activation="relu"),
    "separable": lambda: layers.SeparableConv1D(4, 3, padding="same"),
    "pool": lambda: layers.MaxPooling1D(2, 1, padding="same"),
    "lstm": lambda: layers.LSTM(4, return_sequences=True),
    "gru": lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    "rnn": lambda: layers.SimpleRNN(4, return_sequences=True, dropout=0.2),
    "attention": SelfAttention,
    "group norm": lambda: layers.GroupNormalization(1),
}
#: Traced, but not stacked.
SEEDED = {
    "seeded dropout": lambda: layers.Dropout(0.3, seed=1),
    "noise": lambda: layers.GaussianNoise(0.3),
    "spatial dropout": lambda: layers.SpatialDropout1D(0.3),
}


def stack(sequence, flat):
    def build(input_shape, n_outputs):
        front = [keras.Input(input_shape), layers.Reshape((3, 2))]
        middle = [*((SEQUENCE | SEEDED)[name]() for name in sequence), layers.Flatten()]
        return keras.Sequential(
            [*front, *middle, *(FLAT[k]() for k in flat), layers.Dense(n_outputs)]
        )

    return build


def as_layer(function):
    return lambda: layers.Lambda(function, output_shape=lambda shape: shape)


def step(model, optimizer, loss, part):
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        optimizer.apply(
            [each.value.grad for each in part.trainable_weights], part.trainable_weights
        )


class GAN(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((6,)), layers.Dense(6)])
        self.critic = keras.Sequential([keras.Input((6,)), layers.Dense(1)])
        self.seeds = keras.random.SeedGenerator(1)

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def call(self, noise):
        return self.generator(noise)

    def train_step(self, real):
        noise = keras.random.normal(real.shape, seed=self.seeds)
        d_loss = ops.mean(ops.softplus(self.critic(self(noise))) + ops.softplus(-self.critic(real)))
        step(self, self.d_optimizer, d_loss, self.critic)
        g_loss = ops.mean(ops.softplus(-self.critic(self(noise))))
        step(self, self.g_optimizer, g_loss, self.generator)
        return {"d_loss": d_loss, "g_loss": g_loss}


def gan():
    keras.utils.set_random_seed(0)
    model = GAN()
    model.compile(keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.02))
    return model
