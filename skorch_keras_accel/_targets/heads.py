"""What a classifier's output means, and what its loss takes it to mean."""

from typing import Any, Literal

import keras
import torch

from .._keras.reach import home

Head = Literal["softmax", "sigmoid", "log_softmax", "logits"]

#: Names of autograd nodes, less "Backward0".
BOUNDING = {"Softmax", "Sigmoid", "Hardsigmoid", "Hardtanh", "Clamp", "Exp", "Reciprocal"}
UNBOUNDED = {"Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Convolution", "Embedding", "Linear"}


def detect(y_pred: torch.Tensor) -> Head:
    """Classify an output by its values and the operations that made it.

    The last layer's `activation` would not do: subclassed models have no last layer, and an
    average of several softmax heads has no activation.
    """
    values = y_pred.detach().float()
    slack = 1e-4 if y_pred.dtype in (torch.float32, torch.float64) else 2e-2
    if values.shape[-1] > 1 and ((values.exp().sum(-1) - 1).abs() < slack).all():
        return "log_softmax"
    if (values < 0).any() or (values > 1).any():
        return "logits"
    bounds = _bounds(y_pred.grad_fn, {})
    sums_to_one = values.shape[-1] > 1 and ((values.sum(-1) - 1).abs() < slack).all()
    if bounds == {"Softmax"} or (sums_to_one and "Sigmoid" not in bounds):
        return "softmax"
    return "sigmoid" if bounds and bounds <= BOUNDING else "logits"


def _bounds(node: Any, known: dict[Any, set[str]]) -> set[str]:
    """Return the first bounding or unbounded operation on each path back from a node."""
    if node is None:
        return set()
    name = node.name().partition("Backward")[0]
    if name in BOUNDING | UNBOUNDED:
        return {name}
    if node not in known:
        known[node] = set().union(*(_bounds(parent, known) for parent, _ in node.next_functions))
    return known[node]


def loss_name(loss: Any) -> str:
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def is_categorical(loss: Any) -> bool:
    """Tell whether a loss takes the classes to exclude each other."""
    torch_losses = torch.nn.CrossEntropyLoss | torch.nn.NLLLoss
    return isinstance(loss, torch_losses) or "categorical" in loss_name(loss).lower()


def accepted_heads(loss: Any) -> set[Head] | None:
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
