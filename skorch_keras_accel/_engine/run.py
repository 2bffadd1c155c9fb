"""A run: updates on batches of one shape, with no code of the user's between them."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import compress

import torch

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

    def written(self) -> Tensors:
        """Return the tensors that the step itself changes, such as batch-norm statistics."""
        return list(compress(self.replay.variables, self.replay.program.written))

    def finish(self) -> None:
        """Train on the batches that are left. No value is read back until the last is done."""
        if not self.left:
            return
        replay, count, done = self.replay, len(self.params), len(self.losses)
        losses = []
        try:
            with nullcontext(self.update) if self.fused is None else self.fused.series() as update:
                for inputs in zip(*(each[done:] for each in self.data), strict=True):
                    loss, *rest = replay(*inputs)
                    if self.outputs is not None:
                        self.outputs.append(rest[count:])
                    update(rest[:count])
                    losses.append(loss)
        finally:
            self.losses += torch.stack(losses).flatten().tolist() if losses else []
