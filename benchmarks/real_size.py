"""Five models at the size that people train, in Keras and in plain torch, and data for them.

Nothing here imports Keras or torch before it is called, since each peer picks its own backend.
"""

import numpy as np
from sklearn.datasets import load_digits

#: Keras's default of 0.99 would need thousands of steps. This equals torch's default.
MOMENTUM = 0.9


def data(kind, rows):
    """Return noisy digits: enlarged to images, stretched to sequences, or padded to a table."""
    X, y = load_digits(return_X_y=True)
    chosen = np.arange(rows) % len(X)
    X, y = X[chosen] / 8 - 1, y[chosen]
    if kind == "resnet":
        X = np.kron(X.reshape(-1, 8, 8, 1), np.ones((4, 4, 3)))
    elif kind == "table":
        X = np.pad(X, [(0, 0), (0, 36)])
    else:
        X = X.reshape(-1, 4, 16).repeat(32 if kind == "transformer" else 25, axis=1)
    return (X + np.random.default_rng(0).normal(0, 0.5, X.shape)).astype("float32"), y


def keras_body(kind, x):
    """Return what the last Dense layer is given."""
    from keras import layers

    def activated(x):
        return layers.ReLU()(layers.BatchNormalization(momentum=MOMENTUM)(x))

    if kind == "resnet":
        x = layers.Conv2D(16, 3, padding="same")(x)
        for width, stride in ((16, 1), (32, 2), (64, 2)):
            inner = layers.Conv2D(width, 3, stride, "same")(activated(x))
            inner = layers.Conv2D(width, 3, padding="same")(activated(inner))
            x = inner + (x if stride == 1 else layers.Conv2D(width, 1, stride)(x))
        return layers.GlobalAveragePooling2D()(activated(x))
    if kind == "table":
        for _ in range(3):
            x = layers.Dropout(0.1)(activated(layers.Dense(256)(x)))
        return x
    if kind == "transformer":
        x = layers.Dense(128)(x)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
            x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(256, "relu")(x)))
        return layers.GlobalAveragePooling1D()(x)
    return (layers.GRU if kind == "gru" else layers.LSTM)(64)(x)


def torch_body(kind):
    """Return the same as a list of torch modules, and the width of their output."""
    from torch import nn

    Apply = applying()

    def activated(width):
        return nn.BatchNorm2d(width), nn.ReLU(inplace=True)

    if kind == "resnet":
        # The images stay channels-last, which is the faster layout on a CPU.
        body, before = [Apply(lambda x: x.movedim(-1, 1)), nn.Conv2d(3, 16, 3, padding=1)], 16
        for width, stride in ((16, 1), (32, 2), (64, 2)):
            first = *activated(before), nn.Conv2d(before, width, 3, stride, 1)
            inner = nn.Sequential(*first, *activated(width), nn.Conv2d(width, width, 3, padding=1))
            skip = nn.Identity() if stride == 1 else nn.Conv2d(before, width, 1, stride)
            body.append(Apply(lambda x, inner, skip: inner(x) + skip(x), inner, skip))
            before = width
        return [*body, *activated(64), nn.AdaptiveAvgPool2d(1), nn.Flatten()], 64
    if kind == "table":
        body = []
        for size in (100, 256, 256):
            body += [nn.Linear(size, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1)]
        return body, 256
    if kind == "transformer":
        blocks = [nn.TransformerEncoderLayer(128, 4, 256, 0.0, batch_first=True) for _ in range(2)]
        return [nn.Linear(16, 128), *blocks, Apply(lambda x: x.mean(1))], 128
    recurrent = (nn.GRU if kind == "gru" else nn.LSTM)(16, 64, batch_first=True)
    return [Apply(lambda x, recurrent: recurrent(x)[0][:, -1], recurrent)], 64


def applying():
    """Return a class of torch modules that call a function on their input and their submodules."""
    from torch import nn

    class Apply(nn.Module):
        def __init__(self, function, *modules):
            super().__init__()
            self.function, self.parts = function, nn.ModuleList(modules)

        def forward(self, x):
            return self.function(x, *self.parts)

    return Apply
