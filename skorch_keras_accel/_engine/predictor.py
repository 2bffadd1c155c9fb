"""The forward pass of a net that keeps being asked for predictions."""

import threading
from collections.abc import Callable
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._data.arrays import leaves
from .steps import Outputs
from .tracer import Tracer

#: Recording costs about as much as this many eager calls save.
FEWEST_CALLS = 16


class Predictor:
    """Replays a model's forward pass once that pays. A replay equals the call bit for bit."""

    def __init__(self, model: Any) -> None:
        self.model, self.calls = model, 0
        self.tracer = Tracer(lambda: [model])
        self.lock = threading.Lock()

    def __call__(self, forward: Callable[[], Any], x: Any, device: torch.device) -> Any:
        """Return what `forward` does, which calls the model on `x`."""
        self.calls += 1
        tracer = self.tracer
        worthwhile = self.calls > FEWEST_CALLS and tracer.obstacle is None and not _in_scope(device)
        if not worthwhile or not self.lock.acquire(blocking=False):  # Other threads need not wait.
            return forward()
        try:
            tracer.check()
            names = tuple(sorted(x)) if isinstance(x, dict) else type(x).__name__
            kind = "predict", device, names
            if (replay := tracer.settled(kind, leaves(x))) is None:
                found = tracer.run(kind, lambda: _flattened(forward()), x)
                if found is not None and keras_compat.added_losses(self.model):
                    tracer.give_up("a replay would leave `model.losses` behind")
        finally:
            self.lock.release()
        if replay is not None:
            found = replay(*leaves(x)), replay.program.note
        return forward() if found is None else found[1].pack(found[0])


def _in_scope(device: torch.device) -> bool:
    """Tell whether the caller has changed what a call does, in a way that a replay would miss."""
    return (
        torch.is_autocast_enabled(device.type)
        or torch.is_inference_mode_enabled()
        or keras_compat.in_stateless_scope()
    )


def _flattened(output: Any) -> tuple[list[torch.Tensor], Outputs]:
    return keras.tree.flatten(output), Outputs.of([], output)
