"""The head of a classifier is the kind of its output: logits, or some form of probabilities.

This module finds out which head a model has, and which heads a loss is right for.
"""

from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import keras
import torch
from torch import nn

from .._compat import keras as keras_compat
from .._compat.torch import memory_id
from .._keras import probe
from .._keras.object_graph import home, is_library
from .._utils.types import NestedTensors
from . import autograd_graph
from .autograd_graph import LINEAR, MOVES, PRODUCTS

Head = Literal["softmax", "sigmoid", "log_softmax", "logits"]

#: The log of a softmax serves as logits, since its own softmax gives the same probabilities.
LOGIT_HEADS: frozenset[Head] = frozenset({"logits", "log_softmax"})
PROBABILITY_HEADS: frozenset[Head] = frozenset({"softmax", "sigmoid"})
#: The operations that are a head by themselves.
HEAD_OPERATIONS: dict[str, Head] = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "LogSoftmax": "log_softmax",
}
#: A hand-written softmax or sigmoid ends in one of these operations.
SQUASHING = {"Softmax", "Sigmoid", "Hardsigmoid", "Hardtanh", "Clamp", "Exp", "Reciprocal"}
#: The factors on the random weights with which the range of an output is tried out.
TRIAL_SCALES = (1.0, -1.0, 30.0, -30.0, 1000.0, -1000.0)
#: Logits that cannot get this far from zero, on either side, cannot express certainty.
USEFUL_LOGIT = 2.0
#: torch's losses that take the index of a class.
INDEX_LOSSES = nn.CrossEntropyLoss | nn.NLLLoss


class Guess(NamedTuple):
    """What a model's output seems to be."""

    head: Head
    #: Whether the output comes from a custom activation, so that a loss may overrule the guess.
    is_custom: bool = False
    #: Whether the output is taken for logits, but stays near zero on at least one side.
    is_bounded_on_a_side: bool = False
    #: Whether the output is taken for logits, but stays near zero on both sides.
    is_bounded_on_both_sides: bool = False

    def is_doubtful(self) -> bool:
        """Tell whether the guess may be wrong. An output of wide range is no probability."""
        return self.is_custom and (self.is_bounded_on_both_sides or self.head != "logits")


#: Stands for a head that is settled, whichever it is.
NO_DOUBT = Guess("logits")


def detect(model: keras.Model, x: NestedTensors, y_pred: torch.Tensor) -> Guess:
    """Classify an output by the operations that made it and, if need be, by trying out its range.

    The last layer's `activation` would not do: subclassed models have no last layer, and an
    average of several softmax heads has no activation.
    """
    tolerance = 1e-4 if y_pred.dtype in (torch.float32, torch.float64) else 2e-2
    head = _evident_head(y_pred, tolerance)
    if head is not None:
        return Guess(head)
    return _guess_from_range(model, x, y_pred, tolerance)


def _evident_head(y_pred: torch.Tensor, tolerance: float) -> Head | None:
    """Return the head if an output's values and operations show it, and else None."""
    last = autograd_graph.last_operations(y_pred, skipping=MOVES)
    for operation, head in HEAD_OPERATIONS.items():
        if last == {operation}:
            return head

    rows = _as_rows(y_pred.detach())
    if _sums_to_one(rows.exp(), tolerance) and (rows < 0).all():
        return "log_softmax"

    nonlinear = autograd_graph.last_operations(y_pred, skipping=LINEAR)
    ends_in_products = bool(nonlinear) and nonlinear <= PRODUCTS
    if not ends_in_products:
        return None

    # A product usually gives logits, but it may also mix probabilities, as in a mixture of experts.
    if not _is_between_0_and_1(rows, tolerance):
        return "logits"
    if _sums_to_one(rows, tolerance) and autograd_graph.has_operation(y_pred, "Softmax"):
        return "softmax"
    if autograd_graph.all_products_have_weights(y_pred):
        return "logits"  # A product with a weight can take any value.
    return None


def _guess_from_range(
    model: keras.Model, x: NestedTensors, y_pred: torch.Tensor, tolerance: float
) -> Guess:
    """Take an output for probabilities if no weights move it out of the range from 0 to 1."""
    rows = _as_rows(y_pred.detach())
    trials = _outputs_with_random_weights(model, x, y_pred)
    seen = torch.cat([rows, *trials]).nan_to_num(0.5)

    if not _is_between_0_and_1(seen, tolerance):
        return Guess(
            "logits",
            is_custom=not _ends_in_keras_layer(model, x),
            is_bounded_on_a_side=bool(seen.min() > -USEFUL_LOGIT or seen.max() < USEFUL_LOGIT),
            is_bounded_on_both_sides=bool(seen.abs().max() < USEFUL_LOGIT),
        )

    nonlinear = autograd_graph.last_operations(y_pred, skipping=LINEAR)
    if _sums_to_one(rows, tolerance) and "Sigmoid" not in nonlinear:
        return Guess("softmax")
    if nonlinear and nonlinear <= SQUASHING:
        return Guess("sigmoid")
    return Guess("sigmoid", is_custom=not _ends_in_keras_layer(model, x))


def _as_rows(output: torch.Tensor) -> torch.Tensor:
    """Return an output with a row for each label that it predicts."""
    n_units = output.shape[-1] if output.ndim > 1 else 1
    return output.float().reshape(-1, n_units)


def _sums_to_one(rows: torch.Tensor, tolerance: float) -> bool:
    return rows.shape[-1] > 1 and bool(((rows.sum(-1) - 1).abs() < tolerance).all())


def _is_between_0_and_1(rows: torch.Tensor, tolerance: float) -> bool:
    return bool(((rows >= 0) & (rows <= 1 + tolerance)).all())


def _outputs_with_random_weights(
    model: keras.Model, x: NestedTensors, y_pred: torch.Tensor
) -> list[torch.Tensor]:
    """Run the model with small and with large random values in its last two variables."""
    variables = _last_two_variables(model, y_pred)
    outputs = []
    for scale in TRIAL_SCALES:
        generator = torch.Generator().manual_seed(0)
        replacements = [
            (variable, scale * torch.randn(variable.shape, generator=generator))
            for variable in variables
        ]
        with torch.no_grad(), keras.StatelessScope(replacements):
            output = probe.call_anywhere(model, x)
        outputs.append(_as_rows(output))
    return outputs


def _last_two_variables(model: keras.Model, y_pred: torch.Tensor) -> list[keras.Variable]:
    """Return the two variables nearest to an output, which are usually a kernel and its bias."""
    by_address = {_address(variable.value): variable for variable in probe.float_variables(model)}
    addresses = [_address(weight) for weight in autograd_graph.weights_behind(y_pred)]
    nearest = [by_address[address] for address in addresses if address in by_address]
    if nearest:
        return nearest[:2]
    return list(by_address.values())[-2:]


def _address(tensor: torch.Tensor) -> tuple[int, int]:
    return memory_id(tensor), int(tensor.storage_offset())


def _ends_in_keras_layer(model: keras.Model, x: NestedTensors) -> bool:
    """Tell whether the model's output is that of a Keras layer with one of Keras's activations."""
    calls: list[tuple[keras.Layer, Any]] = []

    def record_call(layer: keras.Layer, inputs: object, output: object) -> None:
        calls.append((layer, output))

    with ExitStack() as hooks:
        for layer in keras_compat.all_layers(model):
            hooks.enter_context(layer.register_forward_hook(record_call))
        y_pred = probe.trial(model, x)

    last = next(layer for layer, output in calls if output is y_pred or layer is model)
    if isinstance(last, keras.Model | keras.layers.Lambda | keras.layers.TorchModuleWrapper):
        return False  # These classes are Keras's, but they run the user's code.
    activation = getattr(last, "activation", keras.activations.linear)
    return is_library(last) and is_library(activation)


def accepted_heads(loss: object) -> frozenset[Head] | None:
    """Return the heads that a loss is right for, or None if that is not known."""
    if isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss):
        return LOGIT_HEADS
    if isinstance(loss, nn.NLLLoss):
        return frozenset({"log_softmax", "softmax"})
    if isinstance(loss, nn.BCELoss | nn.MSELoss | nn.L1Loss | str):
        return PROBABILITY_HEADS

    function = getattr(loss, "fn", loss)
    if not home(function).startswith("keras.") or "hinge" in loss_name(function).lower():
        return None
    if isinstance(loss, keras.losses.Loss) and loss.get_config().get("from_logits"):
        return LOGIT_HEADS
    return PROBABILITY_HEADS


def is_categorical(loss: object) -> bool:
    """Tell whether a loss takes the classes to exclude each other."""
    return isinstance(loss, INDEX_LOSSES) or "categorical" in loss_name(loss).lower()


def loss_name(loss: object) -> str:
    """Return the name of a loss that is given as a string, a function or an object."""
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)
