"""The workloads of `run.py`, each as data, a Keras model and the same model in plain torch.

Nothing here imports Keras or torch before it is called, since each peer picks its own backend.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import real_size
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

#: The rows, batch size and epochs of each workload whose epochs are timed, and not its whole fit.
REAL_SIZE = {
    "resnet": (512, 32, 8),
    "gru": (1024, 64, 8),
    "long-lstm": (1024, 64, 8),
    "table": (8192, 256, 8),
    "transformer": (256, 32, 8),
}


def digits(shape=(64,), rows=None):
    X, y = load_digits(return_X_y=True)
    X = StandardScaler().fit_transform(X).astype("float32").reshape(-1, *shape)
    chosen = np.arange(rows or len(X)) % len(X)
    return X[chosen], y[chosen]


def wide_data():
    X = np.random.default_rng(0).standard_normal((8192, 784), dtype="float32")
    return X, X[:, :10].argmax(1)


def keras_model(kind, input_shape):
    import keras
    from keras import layers

    x = inputs = keras.Input(input_shape)
    if kind in REAL_SIZE:
        x = real_size.keras_body(kind, x)
    elif kind == "cnn":
        x = layers.MaxPooling2D()(layers.Conv2D(16, 3, activation="relu")(x))
        x = layers.Flatten()(layers.Conv2D(32, 2, activation="relu")(x))
    elif kind == "attention":
        x = layers.Dense(32)(x)
        x = layers.Flatten()(layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 8)(x, x)))
    elif kind == "lstm":
        x = layers.LSTM(32)(x)
    else:
        for _ in range(2):
            x = layers.Dense(1024 if kind == "wide" else 64, "relu")(x)
            if kind == "regularized":
                x = layers.Dropout(0.1)(layers.BatchNormalization()(x))
    return keras.Model(inputs, layers.Dense(10, "softmax")(x))


def torch_model(kind, input_shape):
    """Return logits, as a torch user would."""
    from torch import nn

    Apply = real_size.applying()
    if kind in REAL_SIZE:
        body, width = real_size.torch_body(kind)
    elif kind == "cnn":
        first = Apply(lambda x: x.movedim(-1, 1)), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
        body, width = [*first, nn.Conv2d(16, 32, 2), nn.ReLU(), nn.Flatten()], 128
    elif kind == "attention":
        heads = nn.MultiheadAttention(32, 4, batch_first=True)
        block = Apply(lambda x, heads: x + heads(x, x, x, need_weights=False)[0], heads)
        body, width = [nn.Linear(8, 32), block, nn.LayerNorm(32), nn.Flatten()], 256
    elif kind == "lstm":
        last = Apply(lambda x, lstm: lstm(x)[0][:, -1], nn.LSTM(8, 32, batch_first=True))
        body, width = [last], 32
    else:
        body, width = [], 1024 if kind == "wide" else 64
        for size in (input_shape[0], width):
            body += [nn.Linear(size, width), nn.ReLU()]
            body += [nn.BatchNorm1d(width), nn.Dropout(0.1)] if kind == "regularized" else []
    return nn.Sequential(*body, nn.Linear(width, 10))


@dataclass(frozen=True)
class Workload:
    kind: str = "mlp"
    data: Callable = digits
    batch_size: int = 32
    epochs: int = 30
    #: With a validation split, accuracy, and early stopping that is too patient to stop.
    validates: bool = False
    #: If set, `predict_proba` is timed instead of `fit`: this many calls, on this many rows.
    predicts: tuple[int, int] | None = None


WORKLOADS = {
    **{
        kind: Workload(kind, partial(real_size.data, kind, rows), batch_size, epochs)
        for kind, (rows, batch_size, epochs) in REAL_SIZE.items()
    },
    "digits-mlp": Workload(),
    "norm-dropout": Workload("regularized"),
    "validation": Workload(validates=True),
    # 18 epochs are 1,026 steps.
    "cnn": Workload("cnn", partial(digits, (8, 8, 1)), epochs=18),
    "attention": Workload("attention", partial(digits, (8, 8)), epochs=18),
    "lstm": Workload("lstm", partial(digits, (8, 8)), epochs=18),
    "wide-mlp": Workload("wide", wide_data, batch_size=256, epochs=5),
    "predict-one": Workload(batch_size=128, epochs=3, predicts=(500, 1)),
    "predict-many": Workload(batch_size=128, epochs=3, predicts=(1, 100_000)),
    "tiny-fit": Workload(data=partial(digits, rows=100), epochs=1),
}
