"""A chunk: several steps on batches of one shape, made in one tight loop."""

from collections.abc import Callable, Generator, Hashable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import compress

import torch

from .._keras.fused import FusedUpdate
from .._utils.types import Tensors
from .compiled import can_compile_update, compiled_steps
from .graph import Replay


@dataclass(eq=False)
class Chunk:
    """Everything needed to train or validate one net on some batches, alone or in a stack.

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
        A function that applies those gradients, or None in validation.
    fused
        The same update, if it is only fused kernels at a constant learning rate; else None.
    outputs
        The model's outputs on each finished batch, or None if no callback needs them.
    settings
        The `StepSettings` of the fit's plan. Chunks share a stack only if these are equal.
    losses
        The loss of each finished batch.
    """

    replay: Replay
    data: Tensors
    params: Tensors
    update: Callable[[Tensors], None] | None
    fused: FusedUpdate | None
    outputs: list[Tensors] | None
    settings: Hashable = None
    losses: list[float] = field(default_factory=list)

    @property
    def is_training(self) -> bool:
        return self.update is not None

    @property
    def n_steps(self) -> int:
        return self.data[0].shape[0]

    @property
    def batch_size(self) -> int:
        return self.data[0].shape[1]

    def written(self) -> Tensors:
        """Return the tensors that the step itself changes, such as batch-norm statistics."""
        return list(compress(self.replay.variables, self.replay.program.written))

    def run(self, tick: Callable[[torch.Tensor], None] | None = None) -> None:
        """Make the steps, and call `tick` with the loss of each.

        The losses are read only at the end, so that no step waits for the device.
        """
        if self.fused is not None and can_compile_update(self.replay, self.fused):
            wants_outputs = self.outputs is not None
            steps = compiled_steps(self.replay, self.fused, self.data, wants_outputs=wants_outputs)
        else:
            steps = self._replayed_steps()

        losses = []
        try:
            with closing(steps):
                for loss, *outputs in steps:
                    losses.append(loss)
                    if tick is not None:
                        tick(loss)
                    if self.outputs is not None:
                        self.outputs.append(outputs)
        finally:
            if losses:
                self.losses += torch.stack(losses).flatten().tolist()

    def _replayed_steps(self) -> Generator[Tensors, None, None]:
        """Replay and update for each batch, and yield its loss and the model's outputs."""
        gradient_positions = slice(1, 1 + len(self.params))
        updating = nullcontext(self.update) if self.fused is None else self.fused.series()
        with updating as update:
            for inputs in zip(*self.data, strict=True):
                results = self.replay(*inputs)
                if update is not None:
                    update(results[gradient_positions])
                del results[gradient_positions]  # This frees the gradients before the next step.
                yield results
