"""Matches a classifier's loss with its model's output, and with the form of its labels."""

import warnings
from typing import Any, Literal

import keras
import torch

from .._keras.compiling import is_torch_criterion
from . import heads
from .heads import LOGIT_HEADS, Guess, Head

#: How a loss takes a label: as the index of a class, as a row of zeros and ones, or as 0 or 1.
Form = Literal["index", "one_hot", "binary"]

#: The target of an ignored label. It is the default `ignore_index` of torch's losses.
IGNORED = -100


def check_guess_for_default_loss(guess: Guess) -> None:
    """Raise or warn if a loss that is chosen by the guess alone may be the wrong one."""
    _refuse_doubtful(guess)
    if guess.is_bounded_on_a_side:
        warnings.warn(
            "The model's output comes from an activation that keeps it from covering all "
            "probabilities, and is taken for logits. End the model with softmax, sigmoid or no "
            "activation.",
            stacklevel=3,
        )


def head_for_loss(loss: Any, head: Head, guess: Guess) -> Head:
    """Return what a model's output is, given its loss, and raise if the two contradict each other.

    `head` is what the output has been taken for so far, and `guess` tells how surely.
    """
    accepted = heads.accepted_heads(loss)
    if accepted is None:
        _refuse_doubtful(guess)
        return head

    if head not in accepted and guess.is_custom:  # The loss says what a custom activation gives.
        head = "logits" if "logits" in accepted else "sigmoid"
    if head in accepted:
        return head

    if head in LOGIT_HEADS:
        fix = "End the model with softmax or sigmoid, or use a loss with from_logits=True."
    else:
        fix = "Remove the last activation, or use a loss on probabilities (from_logits=False)."
    name = heads.loss_name(loss)
    raise ValueError(f"The loss {name} contradicts the model's {head} output. {fix}")


def _refuse_doubtful(guess: Guess) -> None:
    """Ask what the model's output is, if neither its last activation nor the loss says."""
    if guess.is_doubtful():
        raise ValueError(
            "The model's output may be logits or probabilities, since it comes from an activation "
            "that is not one of Keras's and keeps it in a narrow range. To say which, set "
            "criterion to a cross-entropy with from_logits=True or False, or end the model with "
            "softmax, sigmoid or no activation."
        )


def check_for_one_unit(loss: Any) -> None:
    """Refuse a loss that cannot train a single output unit."""
    if heads.is_categorical(loss):
        raise ValueError(
            f"The loss {heads.loss_name(loss)} needs a unit per class, but the model's output has "
            "one. Use binary cross-entropy, or give the last layer n_outputs units."
        )


def takes_indices(loss: Any, n_classes: int) -> bool:
    """Tell whether a loss takes class indices as opposed to one-hot rows."""
    if isinstance(loss, str | heads.INDEX_LOSSES) or "sparse" in heads.loss_name(loss).lower():
        return True
    if heads.accepted_heads(loss) is not None:
        return False

    # An unknown loss is tried on indices. With more rows than classes, a loss that wants one-hot
    # rows cannot broadcast the indices, and fails.
    n_rows = n_classes + 1
    y_pred = keras.ops.full((n_rows, n_classes), 1 / n_classes)
    indices = torch.zeros(n_rows, dtype=torch.int64, device=y_pred.device)
    try:
        if is_torch_criterion(loss):
            loss(y_pred, indices)
        else:
            loss(indices.to(y_pred.dtype), y_pred)
    except Exception:
        return False
    return True


def check_can_ignore(loss: Any, form: Form, n_label_axes: int, n_units: int) -> None:
    """Refuse a loss that cannot leave out single labels.

    `n_label_axes` counts the axes of y, and `n_units` the model's outputs for one label.
    """
    if is_torch_criterion(loss):
        can_ignore = getattr(loss, "ignore_index", None) == IGNORED
    elif isinstance(loss, str):
        can_ignore = True
    else:
        # Keras applies a mask to the loss's values, so there must be one value for each label.
        labels_shape = (2,) * n_label_axes
        y_pred = keras.ops.full((*labels_shape, n_units), 0.5)
        y_true = keras.ops.zeros(labels_shape if form == "index" else y_pred.shape)
        unreduced_loss = getattr(loss, "call", loss)
        can_ignore = unreduced_loss(y_true, y_pred).shape == labels_shape

    if not can_ignore:
        raise ValueError(
            f"The loss {heads.loss_name(loss)} cannot leave out the ignore_label. Use one that has "
            "a value for each label, such as a cross-entropy."
        )
