"""The loss of a Keras model under a Keras or a torch criterion."""

import copy
from collections.abc import Callable
from typing import Any

import keras
import torch
from torch import Tensor

from .._compat import keras as keras_compat
from .._compat import keras_objects
from .._compat.torch import has_gradient_hooks, softmax_axis
from .._data import Batch, leaves
from .._data.arrays import broadcastable
from .._fit.accumulation import is_summed, n_rows, torch_divisor
from .._utils.overrides import overrides
from .._utils.types import NestedTensors, Tensors
from . import probe
from .compiling import flat_losses, is_any_crossentropy, is_torch_criterion
from .stock import is_stock

CROSSENTROPY_DEFAULTS = {
    "from_logits": False,
    "ignore_class": None,
    "axis": -1,
    "label_smoothing": 0.0,
}


def penalty(model: keras.Model) -> Tensor | int:
    """Return the sum of the regularizers and of what the last call gave to `add_loss`, or 0."""
    return sum(keras.ops.sum(loss) for loss in model.losses)


def added_loss(model: keras.Model) -> Tensor:
    """Return the part of `penalty` that depends on the rows, such as activity regularizers."""
    terms = [keras.ops.sum(loss) for loss in keras_compat.added_losses(model)]
    return sum(terms[1:], start=terms[0]).detach() if terms else keras.ops.zeros(())


# The sparse cross-entropy


def short_crossentropy(
    model: keras.Model, y_pred: Tensor, indices: Tensor, weight: Tensor | None
) -> Tensor | None:
    """Compute Keras's sparse cross-entropy of a softmax in fewer operators; None for other losses.

    Keras divides each row by its sum, which is already 1 after a softmax. It also clips and takes
    the logarithm of all classes before it picks the true one, whereas this function picks first.
    """
    if not _is_plain_softmax(y_pred) or indices.dtype != torch.int64:
        return None
    if any(overrides(model, name, keras.Model) for name in keras_objects.LOSS_METHODS):
        return None
    compiled_loss = keras_objects.compiled_loss(model)
    if not is_stock(compiled_loss):
        return None
    keras_compat.build_loss(model, indices, y_pred)
    if not _is_default_crossentropy(compiled_loss):
        return None

    epsilon = keras.config.epsilon()
    of_true_class = y_pred.gather(1, indices[:, None])
    clipped = torch.nn.functional.hardtanh(of_true_class, epsilon, 1 - epsilon)
    log_likelihoods = clipped.log()
    if weight is not None:
        log_likelihoods = log_likelihoods * weight[:, None]
    loss = -log_likelihoods.mean()

    model_penalty = penalty(model)
    return loss + model_penalty if torch.is_tensor(model_penalty) else loss


def _is_plain_softmax(y_pred: object) -> bool:
    """Tell whether an output is a float32 matrix straight from a softmax, with no hook or mask."""
    return (
        isinstance(y_pred, Tensor)
        and y_pred.ndim == 2
        and y_pred.dtype == torch.float32
        and softmax_axis(y_pred) == 1
        and not has_gradient_hooks(y_pred)
        and not probe.masks(y_pred)
    )


def _is_default_crossentropy(compiled_loss: keras.Loss) -> bool:
    """Tell whether a built compiled loss is Keras's sparse cross-entropy without any option."""
    loss = keras_objects.only_loss(compiled_loss)
    if loss is None or not is_stock(loss):
        return False

    function, options = keras_objects.loss_function(loss)
    return (
        function is keras.losses.sparse_categorical_crossentropy
        and all(option in CROSSENTROPY_DEFAULTS.items() for option in options.items())
        and loss.reduction == "sum_over_batch_size"
        and loss.dtype == "float32"
        and compiled_loss.dtype == "float32"
    )


def with_classes_first_in_memory(criterion: object, y_pred: Any) -> Any:
    """Lay image outputs out class by class, without which the sparse cross-entropy has no gradient.

    Keras moves the axis of classes forward, and torch's kernel wants the result to be contiguous.
    The shapes and the values stay as they are.
    """
    has_images = any(getattr(output, "ndim", 0) > 3 for output in leaves(y_pred))
    if has_images and any(_may_be_sparse(loss) for loss in flat_losses(criterion)):
        return keras.tree.map_structure(_permuted_in_memory, y_pred)
    return y_pred


def _may_be_sparse(loss: object) -> bool:
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
    return is_any_crossentropy(name) or "sparse" in name.lower()


def _permuted_in_memory(output: Tensor) -> Tensor:
    if output.ndim <= 3:
        return output
    copied = output.movedim(-1, 1).contiguous().movedim(1, -1)
    keras_compat.set_keras_mask(copied, keras_compat.get_keras_mask(output))
    return copied


# Sample weights


def torch_loss(criterion: Any, y_pred: Any, target: Any, weight: Tensor | None) -> Any:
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
    weighted_sum = (losses * broadcastable(weight, losses.ndim)).sum()
    if reduction == "sum":
        return weighted_sum

    # Torch's mean leaves out the class indices that equal `ignore_index`.
    ignore_index = getattr(criterion, "ignore_index", None)
    if ignore_index is None or target.is_floating_point():
        return weighted_sum / losses.numel()
    return weighted_sum / (target != ignore_index).sum()


def unreduced_rank(
    model: keras.Model, criterion: object, x: NestedTensors, target: Any
) -> int | None:
    """Return the number of axes that a Keras loss has before it is weighted and averaged.

    The result is None if the criterion is no Keras loss.
    """
    losses = flat_losses(criterion)
    if not losses or is_torch_criterion(criterion):
        return None

    y_pred = probe.trial(model, x)
    if len(losses) > 1 or not isinstance(y_pred, Tensor):
        raise ValueError(
            "sample_weight cannot be applied to a model with several outputs when one of them is "
            "a sequence or an image."
        )

    loss = losses[0]
    if is_any_crossentropy(loss):  # Each cross-entropy reduces the axis of classes.
        return y_pred.ndim - 1
    unreduced = getattr(loss, "call", loss)  # A Loss object reduces only after its `call`.
    y_true = keras.ops.ones_like(target, y_pred.dtype)
    return unreduced(y_true, y_pred).ndim


# What a loss is averaged over


def counts_rows(criterion: object) -> bool:
    """Tell whether `divisor` is the number of rows for any batch without a mask."""
    if is_torch_criterion(criterion):
        return False

    for loss in flat_losses(criterion):
        if _ignored_class(loss) is not None:
            return False
        if getattr(loss, "reduction", None) in ("sum", "mean_with_sample_weight"):
            return False
    return True


def divisor(criterion: object, batch: Batch, masks: Callable[[], Tensors]) -> float | None:
    """Return what a criterion divides a batch's loss by, up to a constant; None for a sum.

    The divisor weighs the parts of a batch that is split over processes or accumulation steps.
    `masks` returns the masks of the model's outputs.
    """
    losses = flat_losses(criterion)
    if is_summed(losses):
        return None
    if is_torch_criterion(criterion):
        count = torch_divisor(criterion, batch.target)
        return n_rows(batch) if count is None else count

    # A position counts with the product of these factors.
    factors = masks()
    for loss in losses:
        ignored_class = _ignored_class(loss)
        if ignored_class is not None:
            factors.append(keras.tree.flatten(batch.target)[0] != ignored_class)
        divides_by_weights = getattr(loss, "reduction", None) == "mean_with_sample_weight"
        if divides_by_weights and batch.weight is not None:
            factors.append(batch.weight)
    if not factors:
        return n_rows(batch)

    if len(losses) > 1 or len(keras.tree.flatten(batch.target)) > 1:
        raise ValueError(
            "Several processes or gradient_accumulation_steps cannot be exact for several losses "
            "that each average over their own count (masks, ignore_class or "
            "'mean_with_sample_weight')."
        )
    product = torch.ones((), device=factors[0].device)
    for factor in factors:
        product = product * factor.reshape(n_rows(batch), -1)
    return float(product.sum())


def _ignored_class(loss: object) -> int | None:
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        return loss.get_config()["ignore_class"]
    return None
