"""Replays a Keras model's forward pass, once a net keeps being asked for predictions."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._data import leaves
from .._keras.model import FittedKerasModel
from .._utils.types import Tensors
from .conditions import scope_changes_prediction
from .output_spec import OutputSpec
from .tracer import MANY_OPERATORS, MANY_STEPS, Tracer

#: Recording costs about as much as this many eager calls save.
FEWEST_CALLS = 16


def predictor_of(model: FittedKerasModel) -> "Predictor":
    if model.predictor is None or model.predictor.module is not model.module:
        model.predictor = Predictor(model.module)
    return model.predictor


class Predictor:
    """Replays a model's forward pass once that pays. A replay equals the call bit for bit."""

    def __init__(self, module: keras.Model) -> None:
        self.module = module
        self.n_calls = 0
        self.tracer = Tracer(lambda: [module], most_operators=MANY_OPERATORS)
        self.lock = threading.Lock()

    def __call__(self, forward: Callable[[], Any], x: Any, device: torch.device) -> Any:
        """Return what `forward` does, which calls the model on `x`."""
        tracer = self.tracer
        self._count_call()
        may_replay = self.n_calls > FEWEST_CALLS and tracer.fallback_reason is None
        if not may_replay or scope_changes_prediction(device):
            return forward()
        if not self.lock.acquire(blocking=False):  # Other threads need not wait.
            return forward()

        kind = _kind_of_call(x, device)
        result = None
        try:
            tracer.check()
            replay = tracer.ready_replay(kind, leaves(x))
            if replay is None:
                result = tracer.run(kind, lambda: _flattened(forward()), x)
                if result is not None and keras_compat.added_losses(self.module):
                    tracer.give_up("a replay would leave `model.losses` behind")
        finally:
            self.lock.release()

        if replay is not None:
            return replay.program.output_spec.pack(replay(*leaves(x)))
        if result is None:
            return forward()
        outputs, spec = result
        return spec.pack(outputs)

    def may_have_replay_of(self, module: keras.Model) -> bool:
        return module is self.module and self.tracer.guards is not None

    def replay_if_ready(self, x: torch.Tensor, device: torch.device) -> Any:
        """Return the model's output for `x` if a replay can compute it now, and else None."""
        if scope_changes_prediction(device) or not self.lock.acquire(blocking=False):
            return None
        try:
            self.tracer.check()
            replay = self.tracer.ready_replay(_kind_of_call(x, device), [x])
        finally:
            self.lock.release()

        if replay is None:
            return None
        self._count_call()
        return replay.program.output_spec.pack(replay(x))

    def _count_call(self) -> None:
        self.n_calls += 1
        if self.n_calls == MANY_STEPS:  # By now even a large recording pays.
            self.tracer.most_operators = math.inf
            self.tracer.fallback_reason = None


def _kind_of_call(x: Any, device: torch.device) -> Hashable:
    input_names = tuple(sorted(x)) if isinstance(x, dict) else type(x).__name__
    return "predict", device, input_names


def _flattened(output: Any) -> tuple[Tensors, OutputSpec]:
    return keras.tree.flatten(output), OutputSpec.of([], output)
