"""A run: updates on batches of one shape, with no code of the user's between them."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from .._keras.fused import FusedUpdate, Tensors
from .graph import Replay


@dataclass(eq=False)
class Run:
    """All that it takes to train one net on some batches, alone or in a stack."""

    replay: Replay
    #: The step's inputs, each with a leading axis of batches.
    data: Tensors
    #: The weights that the step returns gradients for, and what applies those.
    params: Tensors
    update: Callable[[Tensors], None]
    #: The update again, if it is a fused one and bare.
    fused: FusedUpdate | None
    #: The model's outputs on each batch that is done; None if nobody wants them.
    outputs: list[Tensors] | None
    losses: list[float] = field(default_factory=list)

    @property
    def left(self) -> int:
        return len(self.data[0]) - len(self.losses)

    def finish(self) -> None:
        """Train on the batches that are left, up to the first whose loss is not finite."""
        if self.left:
            with nullcontext(self.update) if self.fused is None else self.fused.series() as update:
                self._train(update)

    def _train(self, update: Callable[[Tensors], None]) -> None:
        replay, count, done = self.replay, len(self.params), len(self.losses)
        for inputs in zip(*(each[done:] for each in self.data), strict=True):
            loss, *rest = replay(*inputs)
            self.losses.append(loss.item())
            if self.outputs is not None:
                self.outputs.append(rest[count:])
            if not math.isfinite(self.losses[-1]):
                return
            update(rest[:count])
