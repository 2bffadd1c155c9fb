"""The loss of one batch, under a Keras or a torch criterion."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from skorch import NeuralNet

from .._compat import keras as keras_compat
from .._data import Batch
from .._fit.accumulation import Window
from .._fit.setup import FitSetup
from .._targets import Labels, Targets
from . import compiling, losses
from .adapter import KerasAdapter, ModelState


@contextmanager
def weighing(setup: FitSetup[KerasAdapter], given: Any, training: bool) -> Iterator[Batch]:
    """Yield a batch in the form that an engine takes, and let `get_loss` find its weights."""
    state, window = setup.adapter.model_state, setup.progress.window
    is_unpacked = window is not None and not isinstance(given, Batch) and len(given) == 2
    batch = setup.adapter.as_batch(given, training and not is_unpacked)
    if is_unpacked:  # An overridden step method has dropped the weights of the loop's batch.
        batch.weight = weight_in_step(state, window)
    outer, state.batch = state.batch, batch
    try:
        yield batch
    finally:
        state.batch = outer


def weight_in_step(state: ModelState, window: Window | None) -> torch.Tensor | None:
    """Return the sample weights of the batch whose step is running."""
    if state.batch is not None:
        return state.batch.weight
    return window.batches[window.position].weight if window else None


def batch_loss(net: NeuralNet, targets: Targets, batch: Batch, y_pred: Any, training: bool) -> Any:
    """Return the weighted loss with the model's penalties."""
    model, criterion = net.module_, net.criterion_
    x, is_torch = batch[0], compiling.is_torch_criterion(criterion)
    target, y_pred, weight = targets.for_loss(batch.target, y_pred, batch.weight, is_torch)
    if is_torch:
        if getattr(targets, "head", None) == "softmax" and isinstance(criterion, torch.nn.NLLLoss):
            y_pred = (y_pred + torch.finfo(y_pred.dtype).eps).log()  # As skorch does.
        return losses.torch_loss(criterion, y_pred, target, weight) + losses.penalty(model)
    if net.engine != "eager" and isinstance(targets, Labels):
        short = losses.short_crossentropy(model, y_pred, target, weight)
        if short is not None:
            return short
    y_pred = losses.with_classes_apart(criterion, y_pred)
    return keras_compat.compute_loss(model, x, target, y_pred, weight, training)
