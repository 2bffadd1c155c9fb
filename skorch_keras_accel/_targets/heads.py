"""Finds out whether a classifier returns logits or probabilities, and which its loss expects.

The kind of output is called its head. It is read from the autograd graph, whose nodes are named
here without their suffix "Backward0".
"""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import keras
import torch
from torch.autograd.graph import Node

from .._compat import keras as keras_compat
from .._keras import probe
from .._keras.object_graph import home, is_library
from .._utils.types import NestedTensors

Head = Literal["softmax", "sigmoid", "log_softmax", "logits"]

#: The products that a last layer computes, before its activation.
PRODUCTS = {"Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Convolution", "Embedding", "Linear"}
#: The operations that are a head by themselves.
HEADS: dict[str, Head] = {"Softmax": "softmax", "Sigmoid": "sigmoid", "LogSoftmax": "log_softmax"}
#: Operations that only move values around.
MOVES = {
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Alias"),
    *("T", "Transpose", "Permute", "Select", "Slice", "Cat", "Stack", "Clone", "ToCopy"),
}
LINEAR = MOVES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean"}
#: A hand-written softmax or sigmoid ends in one of these.
SQUASHING = {"Softmax", "Sigmoid", "Hardsigmoid", "Hardtanh", "Clamp", "Exp", "Reciprocal"}
#: The standard deviations of the weights with which a head's range is tried out.
TRIAL_SCALES = (1.0, -1.0, 30.0, -30.0, 1000.0, -1000.0)
#: Logits that cannot get this far from zero, on either side, cannot express certainty.
USEFUL_LOGIT = 2.0
INDEX_LOSSES = torch.nn.CrossEntropyLoss | torch.nn.NLLLoss


class Guess(NamedTuple):
    """What a model's output seems to be.

    `is_unknown` means that it comes from a custom activation, so a loss may overrule the guess.
    `is_confined` means that it is taken for logits although its activation keeps it from going far
    to one side of zero, and `is_narrow` that it goes far to neither.
    """

    head: Head
    is_unknown: bool = False
    is_confined: bool = False
    is_narrow: bool = False

    def is_doubtful(self) -> bool:
        """Tell whether the guess may be wrong. An output of wide range is no probability."""
        return self.is_unknown and (self.is_narrow or self.head != "logits")


def detect(model: keras.Model, x: NestedTensors, y_pred: torch.Tensor) -> Guess:
    """Classify an output by the operations that made it and, if need be, by trying out its range.

    The last layer's `activation` would not do: subclassed models have no last layer, and an
    average of several softmax heads has no activation.
    """
    values = _as_rows(y_pred.detach())
    tolerance = 1e-4 if y_pred.dtype in (torch.float32, torch.float64) else 2e-2
    if _sums_to_one(values.exp(), tolerance) and (values.max(1).values < 0).all():
        return Guess("log_softmax")
    last = _first_operations(y_pred, MOVES)
    for operation, head in HEADS.items():
        if last == {operation}:
            return Guess(head)
    nonlinear = _first_operations(y_pred, LINEAR)
    looks_bounded = bool(((values >= 0) & (values <= 1 + tolerance)).all())
    if nonlinear and nonlinear <= PRODUCTS:
        # A product may also mix probabilities, as in a mixture of experts.
        if not looks_bounded:
            return Guess("logits")
        if _sums_to_one(values, tolerance) and _has_operation(y_pred, "Softmax"):
            return Guess("softmax")
        if all(map(_multiplies_weight, _products(y_pred))):
            return Guess("logits")

    seen = torch.cat([values, *_trials(model, x, y_pred)]).nan_to_num(0.5)
    is_bounded = bool(((seen >= 0) & (seen <= 1 + tolerance)).all())
    sums_to_one = is_bounded and _sums_to_one(values, tolerance) and "Sigmoid" not in nonlinear
    is_known = sums_to_one or (is_bounded and bool(nonlinear) and nonlinear <= SQUASHING)
    is_unknown = not (is_known or _ends_in_keras_layer(model, x))
    if is_bounded:
        return Guess("softmax" if sums_to_one else "sigmoid", is_unknown)
    is_confined = bool(seen.min() > -USEFUL_LOGIT or seen.max() < USEFUL_LOGIT)
    is_narrow = bool(seen.abs().max() < USEFUL_LOGIT)
    return Guess("logits", is_unknown, is_confined, is_narrow)


def _sums_to_one(values: torch.Tensor, tolerance: float) -> bool:
    return values.shape[-1] > 1 and bool(((values.sum(-1) - 1).abs() < tolerance).all())


def _operation_name(node: Node) -> str:
    return node.name().partition("Backward")[0]


def _ancestors(tensor: torch.Tensor, through: set[str] | None = None) -> Iterator[Node]:
    """Yield the autograd nodes behind a tensor, nearest first.

    If `through` is given, the search stops at nodes with other names.
    """
    queue, seen = deque([tensor.grad_fn]), set()
    while queue:
        if (node := queue.popleft()) is not None and node not in seen:
            seen.add(node)
            yield node
            if through is None or _operation_name(node) in through:
                queue += (parent for parent, _ in node.next_functions)


def _first_operations(tensor: torch.Tensor, ignored: set[str]) -> set[str]:
    """Return the name of the first operation not in `ignored` on each path back from a tensor."""
    operations = (node for node in _ancestors(tensor, ignored) if not hasattr(node, "variable"))
    return set(map(_operation_name, operations)) - ignored


def _has_operation(tensor: torch.Tensor, name: str) -> bool:
    return any(_operation_name(node) == name for node in _ancestors(tensor))


def _products(tensor: torch.Tensor) -> Iterator[Node]:
    """Yield the products of which a tensor is a linear combination."""
    return (node for node in _ancestors(tensor, LINEAR) if _operation_name(node) in PRODUCTS)


def _multiplies_weight(product: Node) -> bool:
    """Tell whether a weight is among the operands of a product, which can then take any value."""
    operands = [parent for parent, _ in product.next_functions if parent is not None]
    while operands:
        node = operands.pop()
        if hasattr(node, "variable"):
            return True
        if _operation_name(node) in LINEAR:
            operands += [parent for parent, _ in node.next_functions if parent is not None]
    return False


def _trials(model: keras.Model, x: NestedTensors, y_pred: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the output with small and large random values in the two weights nearest to it."""
    weights = {each.value.data_ptr(): each for each in probe.float_variables(model)}
    leaves = (getattr(node, "variable", None) for node in _ancestors(y_pred))
    nearest = [weights.get(each.data_ptr()) for each in leaves if each is not None]
    nearest = [each for each in nearest if each is not None][:2] or list(weights.values())[-2:]
    for scale in TRIAL_SCALES:
        generator = torch.Generator().manual_seed(0)
        values = [scale * torch.randn(each.shape, generator=generator) for each in nearest]
        with torch.no_grad(), keras.StatelessScope(list(zip(nearest, values, strict=True))):
            output = probe.call_anywhere(model, x)
        yield _as_rows(output)


def _as_rows(output: torch.Tensor) -> torch.Tensor:
    """Return an output with a row for each label that it predicts."""
    return output.float().reshape(-1, output.shape[-1] if output.ndim > 1 else 1)


def _ends_in_keras_layer(model: keras.Model, x: NestedTensors) -> bool:
    """Tell whether the model's output is that of a Keras layer with one of Keras's activations."""
    calls: list[tuple[Any, Any]] = []
    with ExitStack() as hooks:
        for layer in keras_compat.all_layers(model):
            hooks.enter_context(layer.register_forward_hook(lambda m, _, y: calls.append((m, y))))
        y_pred = probe.trial(model, x)
    last = next(layer for layer, output in calls if output is y_pred or layer is model)
    wrappers = keras.Model | keras.layers.Lambda | keras.layers.TorchModuleWrapper
    activation = getattr(last, "activation", keras.activations.linear)
    return is_library(last) and not isinstance(last, wrappers) and is_library(activation)


def loss_name(loss: object) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def is_categorical(loss: object) -> bool:
    """Tell whether a loss takes the classes to exclude each other."""
    return isinstance(loss, INDEX_LOSSES) or "categorical" in loss_name(loss).lower()


def accepted_heads(loss: object) -> set[Head] | None:
    """Return the heads that a loss is right for, or None if that is not known."""
    nn = torch.nn
    raw: set[Head] = {"logits", "log_softmax"}
    if isinstance(loss, nn.CrossEntropyLoss | nn.BCEWithLogitsLoss):
        return raw
    if isinstance(loss, nn.NLLLoss):
        return {"log_softmax", "softmax"}
    if isinstance(loss, nn.BCELoss | nn.MSELoss | nn.L1Loss | str):
        return {"softmax", "sigmoid"}
    function = getattr(loss, "fn", loss)
    if not home(function).startswith("keras.") or "hinge" in loss_name(function).lower():
        return None
    from_logits = isinstance(loss, keras.losses.Loss) and loss.get_config().get("from_logits")
    return raw if from_logits else {"softmax", "sigmoid"}
