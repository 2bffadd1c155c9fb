"""A chunk: several training steps on batches of one shape, made in one tight loop."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import compress

import torch

from ..._keras.fused import FusedUpdate
from ..._utils.types import Tensors
from .graph import Replay


@dataclass(eq=False)
class Chunk:
    """Everything needed to train one net on some batches, alone or in a stack.

    No code of the user's runs between the batches.

    Attributes
    ----------
    replay
        The recorded step, which returns the loss, the gradients and the model's outputs.
    data
        The step's inputs, each with a leading axis of batches.
    params
        The weights that the step returns gradients for.
    update
        Applies those gradients.
    fused
        The same update, if it is only a fused kernel at a constant learning rate; else None.
    outputs
        The model's outputs on each finished batch, or None if no callback needs them.
    losses
        The loss of each finished batch.
    """

    replay: Replay
    data: Tensors
    params: Tensors
    update: Callable[[Tensors], None]
    fused: FusedUpdate | None
    outputs: list[Tensors] | None
    losses: list[float] = field(default_factory=list)

    @property
    def left(self) -> int:
        """The number of batches that have not been trained on yet."""
        return len(self.data[0]) - len(self.losses)

    def written(self) -> Tensors:
        """Return the tensors that the step itself changes, such as batch-norm statistics."""
        return list(compress(self.replay.variables, self.replay.program.written))

    def finish(self) -> None:
        """Train on the batches that are left. No value is read back until the last is done."""
        if not self.left:
            return
        replay, n_params, done = self.replay, len(self.params), len(self.losses)
        losses = []
        try:
            with nullcontext(self.update) if self.fused is None else self.fused.series() as update:
                for inputs in zip(*(each[done:] for each in self.data), strict=True):
                    loss, *rest = replay(*inputs)
                    if self.outputs is not None:
                        self.outputs.append(rest[n_params:])
                    update(rest[:n_params])
                    losses.append(loss)
        finally:
            self.losses += torch.stack(losses).flatten().tolist() if losses else []
