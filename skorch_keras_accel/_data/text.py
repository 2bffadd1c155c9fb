"""Raw text, for a keras-hub task that carries its own preprocessor.

Such a model is called with tokens, and only its own `fit` and `predict` run the preprocessor. A net
runs it once over all rows, and goes on with the tokens as if the user had passed them.
"""

import warnings
from itertools import islice
from typing import Any

import keras
import numpy as np

from . import arrays
from .datasets import Block

#: How many rows are preprocessed again, to see whether they give the same tokens.
N_REPEATED_ROWS = 32


def is_text(X: Any) -> bool:
    """Tell whether X is a string, or a list or a column that has strings."""
    if isinstance(X, np.ndarray):
        if X.dtype.kind not in "OUT" or X.ndim != 1:
            return False
    elif isinstance(X, str):
        return True
    elif not isinstance(X, list | tuple):
        X = arrays.from_column(X)
        if getattr(X, "ndim", None) != 1:
            return False
    return any(isinstance(row, str) for row in islice(X, arrays.MOST_ROWS_LOOKED_AT))


def check_text(X: Any, name: str) -> np.ndarray:
    """Return something that `is_text` as an array with one string for each row."""
    if isinstance(X, str):
        raise ValueError(f"{name} is one string. Pass a list with a string for each row.")

    rows = list(arrays.from_column(X))
    for position, row in enumerate(rows):
        if not isinstance(row, str):
            raise ValueError(
                f"{name} is text, but its row {position} is {row!r}. Drop that row, or give it a "
                "string."
            )
    return np.array([str(row) for row in rows], dtype=object)


def warn_of_unused_preprocessor(model: keras.Model) -> None:
    """Warn of a task whose own `fit` would convert images or sound before it calls the model."""
    preprocessor = _preprocessor_of(model)
    converters = [getattr(preprocessor, f"{kind}_converter", None) for kind in ("image", "audio")]
    if any(converter is not None for converter in converters):
        warnings.warn(
            f"{type(model).__name__} has a preprocessor, which a net applies to text only. Apply "
            "it to X yourself, and set the task's preprocessor to None.",
            stacklevel=2,
        )


def features(model: keras.Model, X: Any, name: str) -> Any:
    """Return the inputs of a model for some text."""
    _require_preprocessor(model, name)
    tokens, _, _ = _preprocessed(model, check_text(X, name))
    return tokens


def examples(model: keras.Model, X: Any, y: Any, weight: Any, suffix: str) -> Block:
    """Return the inputs, the targets and the sample weights that a model trains on for some text.

    The preprocessor of a language model makes the targets, and weights that leave out the padding.
    Errors add `suffix` to the names of arguments.
    """
    _require_preprocessor(model, "X" + suffix)
    texts = check_text(X, "X" + suffix)
    tokens, own_y, own_weight = _preprocessed(model, texts)
    _check_repeatable(model, texts, tokens)
    if own_y is None:
        return tokens, y, weight

    if y is not None:
        raise ValueError(
            f"{type(model).__name__} makes its targets from the text. Leave out y{suffix}, and use "
            "KerasNet."
        )
    if own_weight is None:
        return tokens, own_y, weight

    own_weight = own_weight.astype(np.float32)
    if weight is not None:
        row_weight = arrays.check_weights(weight, texts.shape, "sample_weight" + suffix)
        own_weight = own_weight * arrays.broadcastable(row_weight, own_weight.ndim)
    return tokens, own_y, own_weight


def has_preprocessor(model: keras.Model) -> bool:
    return _preprocessor_of(model) is not None


def _preprocessor_of(model: keras.Model) -> Any:
    is_task = hasattr(model, "preprocess_samples")
    return getattr(model, "preprocessor", None) if is_task else None


def _require_preprocessor(model: keras.Model, name: str) -> None:
    if not has_preprocessor(model):
        raise arrays.strings_error(name)


def _preprocessed(model: keras.Model, texts: np.ndarray) -> Block:
    with keras.device("cpu"):
        packed = model.preprocess_samples(texts.tolist())
    parts = keras.utils.unpack_x_y_sample_weight(packed)
    tokens, y, weight = arrays.map_arrays(arrays.from_torch, parts)
    return tokens, y, weight


def _check_repeatable(model: keras.Model, texts: np.ndarray, tokens: Any) -> None:
    """Refuse a preprocessor that draws at random, since all epochs would get its first draw."""
    again, _, _ = _preprocessed(model, texts[:N_REPEATED_ROWS])
    for first, second in zip(arrays.leaves(tokens), arrays.leaves(again), strict=True):
        if not np.array_equal(first[:N_REPEATED_ROWS], second):
            raise ValueError(
                f"The preprocessor of {type(model).__name__} gives other tokens each time, but a "
                "net would run it once for all epochs. Pass a keras.utils.PyDataset that calls it "
                "on each batch."
            )
