"""The loss of a Keras model under a Keras or a torch criterion."""

import copy
from collections.abc import Callable
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import keras_objects
from .._compat.torch import has_gradient_hooks, softmax_axis
from .._data import Batch, leaves
from .._data.arrays import broadcastable
from .._fit.accumulation import is_summed, n_rows, torch_divisor
from .._utils.overrides import overrides
from .._utils.types import NestedTensors, Tensors
from . import probe
from .compiling import flat_losses, is_torch_criterion
from .stock import is_stock


def penalty(model: keras.Model) -> torch.Tensor | int:
    """Return the sum of the regularizers and of what the last call gave to `add_loss`."""
    return sum(keras.ops.sum(loss) for loss in model.losses)


def short_crossentropy(
    model: keras.Model, y_pred: torch.Tensor, indices: torch.Tensor, weight: torch.Tensor | None
) -> torch.Tensor | None:
    """Compute Keras's sparse cross-entropy of a softmax in fewer operators; None for other losses.

    Keras divides each row by its sum, which is already 1 after a softmax. It also clips and takes
    the logarithm of all classes before it picks the true one, whereas this picks first.
    """
    is_plain = (
        isinstance(y_pred, torch.Tensor)
        and (y_pred.ndim, y_pred.dtype, indices.dtype) == (2, torch.float32, torch.int64)
        and softmax_axis(y_pred) == 1
        and not has_gradient_hooks(y_pred)
        and not probe.masks(y_pred)
        and not any(overrides(model, name, keras.Model) for name in keras_objects.LOSS_METHODS)
        and is_stock(keras_objects.compiled_loss(model))
    )
    if not is_plain:
        return None
    keras_compat.build_loss(model, indices, y_pred)
    if not _is_default_crossentropy(keras_objects.compiled_loss(model)):
        return None
    epsilon = keras.config.epsilon()
    picked = y_pred.gather(1, indices[:, None])
    logs = torch.nn.functional.hardtanh(picked, epsilon, 1 - epsilon).log()
    loss = -(logs if weight is None else logs * weight[:, None]).mean()
    return loss + added if torch.is_tensor(added := penalty(model)) else loss


def with_classes_apart(criterion: object, y_pred: Any) -> Any:
    """Lay images out class by class, without which the sparse cross-entropy has no gradient.

    Keras moves the axis of classes forward, and torch's kernel wants the result to be contiguous.
    """
    if not any(getattr(each, "ndim", 0) > 3 for each in leaves(y_pred)):
        return y_pred
    names = (
        getattr(each, "__name__", each if isinstance(each, str) else type(each).__name__)
        for each in flat_losses(criterion)
    )
    if not any("sparse" in name.lower() or name in ("ce", "crossentropy") for name in names):
        return y_pred

    def apart(output: torch.Tensor) -> torch.Tensor:
        if output.ndim <= 3:
            return output
        copied = output.movedim(-1, 1).contiguous().movedim(1, -1)
        keras_compat.set_keras_mask(copied, keras_compat.get_keras_mask(output))
        return copied

    return keras.tree.map_structure(apart, y_pred)


def _is_default_crossentropy(compiled: keras.Loss) -> bool:
    """Tell whether a built compiled loss is Keras's sparse cross-entropy without any option."""
    loss = keras_objects.only_loss(compiled)
    if loss is None or not is_stock(loss):
        return False
    function, options = keras_objects.loss_function(loss)
    defaults = {"from_logits": False, "ignore_class": None, "axis": -1, "label_smoothing": 0.0}
    return (
        function is keras.losses.sparse_categorical_crossentropy
        and all(option in defaults.items() for option in options.items())
        and loss.reduction == "sum_over_batch_size"
        and loss.dtype == compiled.dtype == "float32"
    )


def torch_loss(criterion: Any, y_pred: Any, target: Any, weight: torch.Tensor | None) -> Any:
    """Apply a torch criterion, with sample weights if there are any."""
    if probe.masks(y_pred):
        raise ValueError(
            f"The model's output has a mask, which the torch criterion {type(criterion).__name__} "
            "would ignore. Use a Keras loss."
        )
    if weight is None:
        return criterion(y_pred, target)
    reduction = getattr(criterion, "reduction", None)
    if reduction not in ("mean", "sum") or getattr(criterion, "weight", None) is not None:
        raise ValueError(
            f"sample_weight and class_weight need a criterion with reduction='mean' or 'sum' and "
            f"no weight of its own, which {criterion!r} is not. Use a Keras loss."
        )
    unreduced = copy.copy(criterion)
    unreduced.reduction = "none"
    losses = unreduced(y_pred, target)
    weighted = (losses * broadcastable(weight, losses.ndim)).sum()
    if reduction == "sum":
        return weighted
    ignored = getattr(criterion, "ignore_index", None)
    counts_all = ignored is None or target.is_floating_point()
    return weighted / (losses.numel() if counts_all else (target != ignored).sum())


def unreduced_rank(
    model: keras.Model, criterion: object, x: NestedTensors, target: Any
) -> int | None:
    """Return the number of axes that a Keras loss has before it is weighted and averaged."""
    losses = flat_losses(criterion)
    if not losses or is_torch_criterion(criterion):
        return None
    y_pred = probe.trial(model, x)
    if len(losses) > 1 or not isinstance(y_pred, torch.Tensor):
        raise ValueError(
            "sample_weight cannot be applied to a model with several outputs when one of them is "
            "a sequence or an image."
        )
    unreduced = getattr(losses[0], "call", losses[0])
    if isinstance(unreduced, str):
        return y_pred.ndim - 1
    return unreduced(keras.ops.ones_like(target, y_pred.dtype), y_pred).ndim


def counts_rows(criterion: object) -> bool:
    """Tell whether `divisor` is the number of rows for any batch without a mask."""
    for loss in [] if is_torch_criterion(criterion) else flat_losses(criterion):
        is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
        ignores = is_sparse and loss.get_config()["ignore_class"] is not None
        if ignores or getattr(loss, "reduction", None) in ("sum", "mean_with_sample_weight"):
            return False
    return not is_torch_criterion(criterion)


def divisor(criterion: object, batch: Batch, masks: Callable[[], Tensors]) -> float | None:
    """Return what a criterion divides a batch's loss by, up to a constant; None for a sum.

    This weighs the parts of a batch that is split over processes or accumulation steps. `masks`
    returns the masks of the model's outputs.
    """
    losses, target, weight = flat_losses(criterion), batch.target, batch.weight
    if is_summed(losses):
        return None
    if is_torch_criterion(criterion):
        found = torch_divisor(criterion, target)
        return n_rows(batch) if found is None else found
    factors = masks()
    for loss in losses:
        is_sparse = isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
        if is_sparse and (ignored := loss.get_config()["ignore_class"]) is not None:
            factors.append(keras.tree.flatten(target)[0] != ignored)
        if weight is not None and getattr(loss, "reduction", None) == "mean_with_sample_weight":
            factors.append(weight)
    if not factors:
        return n_rows(batch)
    if len(losses) > 1 or len(keras.tree.flatten(target)) > 1:
        raise ValueError(
            "Several processes or gradient_accumulation_steps cannot be exact for several losses "
            "that each average over their own count (masks, ignore_class or "
            "'mean_with_sample_weight')."
        )
    counted = torch.ones((), device=factors[0].device)
    for factor in factors:
        counted = counted * factor.reshape(n_rows(batch), -1)
    return float(counted.sum())
