"""Exact gradient accumulation: each batch counts by its share of the whole window's loss."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from skorch.dataset import get_len
from torch.nn import CrossEntropyLoss, NLLLoss

#: What the loss of a batch is divided by, or None if the loss is a sum.
Divisor = Callable[[Any], float | None]


class GradientSync:
    """What a strategy does around the backward pass of a step. This base class does nothing."""

    #: What a loss is multiplied by, if the backward pass goes through `accelerator.backward`.
    loss_factor: float | None = None

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> None:
        """Make a backward pass, which `run` does for a single process."""
        run(loss)

    def ready(self, param: torch.Tensor) -> None:
        """Called by a step that has no backward pass, when a parameter's gradient is complete."""


@dataclass(slots=True)
class Window:
    """The batches whose gradients are accumulated for one update.

    Attributes
    ----------
    shares
        The factor for each batch's loss.
    row_shares
        Each batch's share of the rows, which is the factor for terms that are means over rows.
    sync
        What a strategy does around the backward pass.
    needs_python
        Whether the strategy watches the model's Python in this step, so that no replay will do.
    needs_added_loss, added_loss
        Whether the strategy needs the sum of what the step gives to Keras's `add_loss`; and that
        sum, if a replay has computed it, which leaves nothing in the model.
    position
        The index of the batch in progress.
    losses
        The loss of each batch that has had its step.
    """

    batches: Sequence[Any]
    shares: Sequence[float] = (1.0,)
    row_shares: Sequence[float] = (1.0,)
    sync: GradientSync | None = None
    needs_python: bool = False
    needs_added_loss: bool = False
    added_loss: torch.Tensor | None = None
    position: int = 0
    losses: list[torch.Tensor] = field(default_factory=list)

    @property
    def batch(self) -> Any:
        return self.batches[self.position]

    @property
    def at_end(self) -> bool:
        return self.position == len(self.batches) - 1

    @property
    def share(self) -> float:
        return self.shares[self.position]

    @property
    def row_share(self) -> float:
        return self.row_shares[self.position]

    def loss(self) -> torch.Tensor:
        """Return the loss that one big batch would have had."""
        if len(self.losses) == 1:
            return self.losses[0]
        total = torch.zeros(())
        for loss, share in zip(self.losses, self.shares, strict=True):
            if share:  # A batch with nothing to count has a loss of NaN.
                total = total + loss.detach() * share
        return total


def n_rows(batch: object) -> int:
    """Return the number of rows in a batch."""
    if type(batch) not in (tuple, list):
        # A process's part of a batch knows the size of the whole.
        known = getattr(batch, "n_rows", None)
        if type(known) is int:
            return known
    x = batch[0] if isinstance(batch, tuple | list) else batch
    return x.shape[0] if isinstance(x, torch.Tensor) else get_len(x)


def is_keras_batch(batch: Any) -> bool:
    """Tell whether a batch is a Keras net's, without importing Keras as `isinstance` would need."""
    return hasattr(batch, "measured")


def rows_of_output(batch: Any) -> Any:
    """Return the rows that a step's output is for. A Keras net's override may have changed them."""
    return getattr(batch, "rows_of_output", None) or batch


def windows(batches: Iterable[Any], size: int, divisor: Divisor) -> Iterator[Window]:
    """Group batches into windows of `size`; the last may be shorter."""
    batches = iter(batches)
    while group := list(islice(batches, size)):
        if len(group) == 1:
            yield Window(group)
        else:
            shares = _shares([divisor(batch) for batch in group])
            row_shares = _shares([n_rows(batch) for batch in group])
            yield Window(group, shares=shares, row_shares=row_shares)


def _shares(divisors: list[Any]) -> list[float]:
    """Return each divisor's share of their total, or all ones if the loss is a sum."""
    if None in divisors:
        return [1.0] * len(divisors)
    total = sum(divisors) or 1
    return [divisor / total for divisor in divisors]


def is_summed(losses: Iterable[object]) -> bool:
    """Tell whether the losses have `reduction="sum"`. Raise if only some of them do."""
    kinds = {getattr(loss, "reduction", None) == "sum" for loss in losses}
    if len(kinds) > 1:
        raise ValueError(
            "Several processes or gradient_accumulation_steps cannot be exact when some losses "
            "have reduction='sum' and others average. Give them all the same reduction."
        )
    return kinds == {True}


def torch_divisor(criterion: object, y: object) -> float | None:
    """Return what an averaging torch criterion divides by, or None if that is the row count."""
    if not isinstance(y, torch.Tensor) or getattr(criterion, "reduction", None) != "mean":
        return None
    if not isinstance(criterion, CrossEntropyLoss | NLLLoss) or y.is_floating_point():
        return y.numel()
    counted = y[y != criterion.ignore_index]
    if criterion.weight is None:
        return counted.numel()
    return float(criterion.weight[counted.to(criterion.weight.device)].sum())
