"""A torch module may return a mapping with "logits", as every transformers model does.

skorch and torch's losses take only a tensor, so they get the logits. Code of the user's that may
want the rest of the mapping gets all of it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from .._compat.torch import uncompiled

#: The net's methods that are given the module's output, or fetch it from another method.
READERS = (
    "infer",
    "get_loss",
    "train_step",
    "train_step_single",
    "validation_step",
    "evaluation_step",
    "forward_iter",
    "forward",
    "predict_proba",
    "predict",
)
#: Where torch defines its losses and its activations.
TORCH_FUNCTIONS = (
    "torch",
    "torch.nn.functional",
    "torch.nn.modules.activation",
    "torch.nn.modules.loss",
)
#: The losses that skorch's classifiers give probabilities, and what takes logits in their place.
FOR_PROBABILITIES = {torch.nn.NLLLoss: "CrossEntropyLoss", torch.nn.BCELoss: "BCEWithLogitsLoss"}


def has_logits(output: object) -> bool:
    # A tensor is ruled out first, since that check is the quicker one.
    if isinstance(output, torch.Tensor):
        return False
    return isinstance(output, Mapping) and "logits" in output


def logits_of(output: Any) -> Any:
    """Return the logits of a mapping that has some, and any other output as it is."""
    return output["logits"] if has_logits(output) else output


def takes_only_tensors(function: object) -> bool:
    """Tell whether calling a criterion or a nonlinearity runs torch's own code."""
    function = uncompiled(function)
    if isinstance(function, torch.nn.Module):
        function = function.forward
    return getattr(function, "__module__", None) in TORCH_FUNCTIONS


def on_logits(nonlinearity: Callable[[Any], Any], output: object) -> Any:
    return nonlinearity(logits_of(output))


def check_criterion(criterion: object) -> None:
    """Refuse one of torch's criteria that would take logits for probabilities."""
    for cls, instead in FOR_PROBABILITIES.items():
        if isinstance(uncompiled(criterion), cls):
            raise ValueError(
                f"The module returns logits, but the criterion {cls.__name__} is for "
                f"probabilities. Set criterion=torch.nn.{instead}."
            )


@contextmanager
def explaining_errors() -> Iterator[None]:
    """Span the user's code that gets a whole mapping, and may have been written for a tensor."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        error.add_note(
            "A criterion of your own gets the module's whole output. If it needs a tensor, let it "
            "take output['logits']."
        )
        raise


def flat_for_binary(output: Any) -> Any:
    """Give an output the one value per row that a `NeuralNetBinaryClassifier` works with."""
    if isinstance(output, tuple):
        first, *further = output
        return flat_for_binary(first), *further

    if output.ndim > 1 and output.shape[1:] != (1,):
        raise ValueError(
            f"Expected module output to have shape (n,) or (n, 1), got {tuple(output.shape)} "
            "instead"
        )
    return output.reshape(-1)
