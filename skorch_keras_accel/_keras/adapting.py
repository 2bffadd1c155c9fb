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

#: By the id of a layer, its input in each call of it that one batch causes.
LayerInputs = dict[int, list[np.ndarray]]


def unadapted(model: keras.Model) -> list[keras.Layer]:
    """Return the layers that have yet to learn their statistics or boundaries from data."""
    return [layer for layer in keras_compat.all_layers(model) if _needs_adapting(layer)]


def _needs_adapting(layer: keras.Layer) -> bool:
    if isinstance(layer, Discretization):
        return layer.bin_boundaries is None
    if not isinstance(layer, Normalization) or not hasattr(layer, "adapt_mean"):
        return False
    if layer.invert:  # The layer needs the statistics of the targets, which never reach it.
        return False
    if not layer.trainable:  # The frozen layers after this one were trained on its present output.
        return False

    # A new layer has the mean 0 and the variance 1.
    mean = layer.adapt_mean.value
    variance = layer.adapt_variance.value
    return mean.numel() > 0 and not mean.any() and bool((variance == 1).all())


@contextmanager
def with_placeholder_boundaries(model: keras.Model) -> Iterator[None]:
    """Let a model be called in a block, although a `Discretization` has no boundaries yet."""
    with ExitStack() as undo:
        for layer in _discretizations(model):
            if layer.bin_boundaries is None:
                made_up = list(range(layer.num_bins - 1))
                undo.enter_context(replaced(layer, bin_boundaries=made_up))
        yield


def boundaries(model: keras.Model) -> list[list[float] | None]:
    """Return what each `Discretization` has learnt. Keras keeps that in no variable."""
    learnt: list[list[float] | None] = []
    for layer in _discretizations(model):
        if layer.bin_boundaries is None:
            learnt.append(None)
        else:
            learnt.append([float(boundary) for boundary in layer.bin_boundaries])
    return learnt


def set_boundaries(model: keras.Model, values: list[list[float] | None]) -> None:
    """Give a model's `Discretization` layers the result of `boundaries`."""
    for layer, bin_boundaries in zip(_discretizations(model), values, strict=False):
        layer.bin_boundaries = bin_boundaries


def _discretizations(model: keras.Model) -> list[Discretization]:
    return [layer for layer in keras_compat.all_layers(model) if isinstance(layer, Discretization)]


def adapt(model: keras.Model, call: Callable[[Any], object], batches: Iterable[Any]) -> None:
    """Adapt the layers that need it, given a function that runs the model on one of the batches.

    One pass over the batches serves all layers. But adapting a layer changes the input of those
    after it, so these are adapted again in a further pass. The first batch shows which they are.
    """
    layers = unadapted(model)
    first_batch = next(iter(batches))
    capture_inputs = partial(_capture_inputs, model, call)

    max_passes = len(layers)  # Each pass settles at least the first of the remaining layers.
    for _ in range(max_passes):
        inputs_before = capture_inputs(layers, first_batch)

        summaries = [_summary_for(layer) for layer in layers]
        for batch in batches:
            inputs = capture_inputs(layers, batch)
            for summary in summaries:
                for values in inputs[id(summary.layer)]:
                    summary.update(values)

        for summary in summaries:
            if inputs_before[id(summary.layer)]:  # The model may never call the layer.
                summary.assign_to_layer()

        inputs_after = capture_inputs(layers, first_batch)
        layers = [
            layer
            for layer in layers
            if not _are_equal(inputs_before[id(layer)], inputs_after[id(layer)])
        ]
        if not layers:
            break


def _capture_inputs(
    model: keras.Model, call: Callable[[Any], object], layers: list[keras.Layer], batch: Any
) -> LayerInputs:
    """Run the model on a batch without changing it, and return what reaches some of its layers."""
    inputs: LayerInputs = {id(layer): [] for layer in layers}
    with (
        ExitStack() as hooks,
        with_placeholder_boundaries(model),
        torch.no_grad(),
        keras.StatelessScope(),
    ):
        for layer in layers:
            hook = partial(_append_input, inputs[id(layer)])
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        call(batch)
    return inputs


def _append_input(
    captured: list[np.ndarray], layer: keras.Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    """Keep the values that reach a layer. Values that a mask hides count as missing."""
    inputs = args[0] if args else kwargs["inputs"]
    values = from_torch(inputs).astype(np.float64)
    mask = keras_compat.get_keras_mask(inputs)
    if mask is not None:
        values[~from_torch(mask).astype(bool)] = np.nan
    captured.append(values)


def _are_equal(before: list[np.ndarray], after: list[np.ndarray]) -> bool:
    pairs = zip(before, after, strict=False)
    return all(np.array_equal(old, new, equal_nan=True) for old, new in pairs)


class _RunningMoments:
    """The mean and the variance of what reaches a `Normalization`, without missing values."""

    def __init__(self, layer: Normalization) -> None:
        shape = tuple(layer.adapt_mean.shape)
        self.layer = layer
        self.count = np.zeros(shape)
        self.mean = np.zeros(shape)
        self.squared_deviations = np.zeros(shape)

    def update(self, values: np.ndarray) -> None:
        # The layer has statistics for each position on `layer.axis`. All other axes become rows.
        kept_axes = sorted(axis % values.ndim for axis in self.layer.axis)
        last_axes = range(-len(kept_axes), 0)
        rows = np.moveaxis(values, kept_axes, last_axes).reshape(-1, *self.mean.shape)

        # This is Welford's update, for many rows at once.
        self.count += np.count_nonzero(~np.isnan(rows), axis=0)
        from_old_mean = rows - self.mean
        self.mean += np.nansum(from_old_mean, axis=0) / np.maximum(self.count, 1)
        self.squared_deviations += np.nansum(from_old_mean * (rows - self.mean), axis=0)

    def assign_to_layer(self) -> None:
        variance = self.squared_deviations / np.maximum(self.count, 1)
        # A constant column gets the scale 1, or any other value in it would become huge. What is
        # left of its variance comes from rounding.
        is_constant = np.sqrt(variance) <= CONSTANT_BELOW * abs(self.mean)

        self.layer.adapt_mean.assign(self.mean)
        self.layer.adapt_variance.assign(np.where(is_constant, 1, variance))
        self.layer.finalize_state()


class _RunningQuantiles:
    """Keras's running summary of what reaches a `Discretization`, without missing values."""

    def __init__(self, layer: Discretization) -> None:
        self.layer = layer
        self.pending: list[np.ndarray] = []
        self.n_pending = 0
        layer.reset_state()

    def update(self, values: np.ndarray) -> None:
        # Summaries of small batches would lose precision, so the values are gathered into blocks.
        self.pending.append(values[~np.isnan(values)])
        self.n_pending += values.size
        if self.n_pending >= BLOCK_VALUES:
            self._flush()

    def assign_to_layer(self) -> None:
        self._flush()
        self.layer.finalize_state()

    def _flush(self) -> None:
        if any(values.size for values in self.pending):
            self.layer.update_state(np.concatenate(self.pending))
        self.pending = []
        self.n_pending = 0


def _summary_for(layer: keras.Layer) -> _RunningMoments | _RunningQuantiles:
    return _RunningMoments(layer) if isinstance(layer, Normalization) else _RunningQuantiles(layer)
