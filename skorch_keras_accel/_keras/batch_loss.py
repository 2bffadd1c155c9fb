"""The loss of one batch, under a Keras or a torch criterion."""

from typing import Any

import torch

from .._compat import keras as keras_compat
from .._data import Batch
from .._fit.accumulation import Window
from .._targets import Labels
from . import compiling, losses
from .model import FittedKerasModel


def batch_of_loop(window: Window | None) -> Batch | None:
    """Return the batch that the running step has been given, if a step is running."""
    return window.batch if window is not None and isinstance(window.batch, Batch) else None


def weight_in_step(model: FittedKerasModel, window: Window | None) -> torch.Tensor | None:
    """Return the sample weights of the batch whose step is running."""
    batch = model.batch_in_step or batch_of_loop(window)
    return None if batch is None else batch.weight


def batch_loss(
    model: FittedKerasModel, batch: Batch, y_pred: Any, *, training: bool, is_reference: bool
) -> Any:
    """Return the weighted loss with the model's penalties.

    With `is_reference`, only Keras's own code computes a Keras loss.
    """
    criterion = model.criterion
    targets = model.targets
    is_torch = compiling.is_torch_criterion(criterion)
    target, y_pred, weight = targets.for_loss(batch.target, y_pred, batch.weight, is_torch)

    if is_torch:
        if getattr(targets, "head", None) == "softmax" and isinstance(criterion, torch.nn.NLLLoss):
            y_pred = (y_pred + torch.finfo(y_pred.dtype).eps).log()  # As skorch does.
        return losses.torch_loss(criterion, y_pred, target, weight) + losses.penalty(model.module)

    if target is None and _is_loss_of_keras(criterion) and not model.has_own("compute_loss"):
        raise ValueError("The loss needs targets, but the data have none. Pass y.")

    if not is_reference and isinstance(targets, Labels):
        short = losses.short_crossentropy(model.module, y_pred, target, weight)
        if short is not None:
            return short
    y_pred = losses.with_classes_first_in_memory(criterion, y_pred)
    return keras_compat.compute_loss(model.module, batch[0], target, y_pred, weight, training)


def _is_loss_of_keras(criterion: object) -> bool:
    """Tell whether a loss is one of Keras's own, all of which compare the output with a target."""
    return isinstance(criterion, str) or getattr(criterion, "__module__", "").startswith("keras.")
