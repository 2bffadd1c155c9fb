"""Adapts `Normalization` and `Discretization` layers to what reaches them from the training rows.

Keras's own `adapt` needs all data in memory, or else TensorFlow.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
import torch
from keras.layers import Discretization, Normalization

from .._compat import keras as keras_compat
from .._data import from_torch
from .._data.loading import BLOCK_VALUES
from .._utils.modules import replaced

#: A column is constant if its standard deviation is below this share of its mean.
CONSTANT_BELOW = 1e-10


def unadapted(model: keras.Model) -> list[keras.Layer]:
    return [layer for layer in keras_compat.all_layers(model) if _lacks_values(layer)]


def _lacks_values(layer: keras.Layer) -> bool:
    if isinstance(layer, Discretization):
        return layer.bin_boundaries is None
    # An inverting layer has the statistics of the targets, which never reach it.
    if not isinstance(layer, Normalization) or layer.invert or not hasattr(layer, "adapt_mean"):
        return False
    if not layer.trainable:  # The frozen layers after it were trained on its present output.
        return False
    mean, variance = layer.adapt_mean.value, layer.adapt_variance.value
    return mean.numel() > 0 and not (mean.any() or (variance != 1).any())


@contextmanager
def provisional(model: keras.Model) -> Iterator[None]:
    """Let a model be called in a block, although a `Discretization` has no boundaries yet."""
    with ExitStack() as undo:
        for layer in keras_compat.all_layers(model):
            if isinstance(layer, Discretization) and layer.bin_boundaries is None:
                undo.enter_context(replaced(layer, bin_boundaries=[*range(layer.num_bins - 1)]))
        yield


def boundaries(model: keras.Model) -> list[list[float] | None]:
    """Return what each `Discretization` has learnt. Keras keeps that in no variable."""
    found = (layer.bin_boundaries for layer in _discretizations(model))
    return [None if each is None else list(map(float, each)) for each in found]


def set_boundaries(model: keras.Model, values: list[list[float] | None]) -> None:
    for layer, each in zip(_discretizations(model), values, strict=False):
        layer.bin_boundaries = each


def _discretizations(model: keras.Model) -> list[Discretization]:
    return [each for each in keras_compat.all_layers(model) if isinstance(each, Discretization)]


def adapt(model: keras.Model, call: Callable[[Any], object], batches: Iterable[Any]) -> None:
    """Adapt the layers that need it, given a function that runs the model on one of the batches.

    One pass serves all. A layer whose input has changed by that, because it comes after another, is
    adapted again.
    """
    layers, first = unadapted(model), next(iter(batches))

    def inputs_of(chosen: list[keras.Layer], batch: Any) -> dict[int, list[np.ndarray]]:
        seen: dict[int, list[np.ndarray]] = {id(each): [] for each in chosen}
        with ExitStack() as hooks, provisional(model), torch.no_grad(), keras.StatelessScope():
            for layer in chosen:
                note = partial(_note, seen[id(layer)])
                hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
            call(batch)
        return seen

    for _ in range(len(layers)):
        before, learners = inputs_of(layers, first), list(map(_learner, layers))
        for seen in map(partial(inputs_of, layers), batches):
            for learner in learners:
                for values in seen[id(learner.layer)]:
                    learner.update(values)
        for learner in (each for each in learners if before[id(each.layer)]):
            learner.finish()
        after = inputs_of(layers, first)
        layers = [each for each in layers if not _are_close(before[id(each)], after[id(each)])]
        if not layers:
            break


def _note(seen: list[np.ndarray], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Keep the values that reach a layer. Those that a mask hides count as missing."""
    inputs = args[0] if args else kwargs["inputs"]
    values = from_torch(inputs).astype(np.float64)
    mask = keras_compat.get_keras_mask(inputs)
    if mask is not None:
        values[~from_torch(mask).astype(bool)] = np.nan
    seen.append(values)


def _are_close(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return all(map(partial(np.array_equal, equal_nan=True), first, second))


class _Moments:
    """The mean and the variance of what reaches a `Normalization`, without missing values."""

    def __init__(self, layer: Normalization) -> None:
        self.layer = layer
        self.count, self.mean, self.squares = np.zeros((3, *layer.adapt_mean.shape))

    def update(self, values: np.ndarray) -> None:
        kept = sorted(axis % values.ndim for axis in self.layer.axis)
        rows = np.moveaxis(values, kept, range(-len(kept), 0)).reshape(-1, *self.mean.shape)
        self.count = self.count + np.count_nonzero(~np.isnan(rows), 0)
        # Welford's update, for many rows at once.
        mean = self.mean + np.nansum(rows - self.mean, 0) / np.maximum(self.count, 1)
        self.squares = self.squares + np.nansum((rows - self.mean) * (rows - mean), 0)
        self.mean = mean

    def finish(self) -> None:
        self.layer.adapt_mean.assign(self.mean)
        variance = self.squares / np.maximum(self.count, 1)
        # A constant column gets the scale 1, or any other value in it would become huge. What is
        # left of its variance comes from rounding.
        is_constant = np.sqrt(variance) <= CONSTANT_BELOW * abs(self.mean)
        self.layer.adapt_variance.assign(np.where(is_constant, 1, variance))
        self.layer.finalize_state()


class _Quantiles:
    """Keras's running summary of what reaches a `Discretization`, without missing values."""

    def __init__(self, layer: Discretization) -> None:
        self.layer, self.waiting, self.count = layer, [np.empty(0)], 0
        layer.reset_state()

    def update(self, values: np.ndarray) -> None:
        self.waiting.append(values[~np.isnan(values)])
        self.count += values.size
        if self.count >= BLOCK_VALUES:  # Summaries of small batches would lose precision.
            self._summarize()

    def finish(self) -> None:
        self._summarize()
        self.layer.finalize_state()

    def _summarize(self) -> None:
        if (values := np.concatenate(self.waiting)).size:
            self.layer.update_state(values)
        self.waiting, self.count = [np.empty(0)], 0


def _learner(layer: keras.Layer) -> _Moments | _Quantiles:
    return _Moments(layer) if isinstance(layer, Normalization) else _Quantiles(layer)
