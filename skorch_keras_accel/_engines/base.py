"""`Engine`: the interface, and the engine of a torch module."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from skorch.dataset import unpack_data

from .._fit.adapter import ModelAdapter
from .._fit.setup import FitSetup
from .._utils.types import Params, Step
from . import cudnn_rnn

#: Takes the losses of some batches, and the number of rows that each has.
RecordLosses = Callable[[list[float], int], None]


class Engine:
    """How the steps of one fit are computed. A new engine gets a line in `select.py`."""

    #: Whether the loop calls `whole_step` instead of the net's step methods.
    makes_whole_steps = False

    @property
    def outcome(self) -> tuple[str, str | None]:
        """What the net reports as `engine_` and `engine_reason_`."""
        return "eager", None

    def train_step(self, batch: Any, options: Params) -> Step:
        """Compute the loss of one batch, and add its gradient to the parameters' `.grad`."""
        raise NotImplementedError

    def eval_step(self, batch: Any, options: Params) -> Step:
        """Compute the loss of one validation batch, for a net that does not leave it to skorch."""
        raise NotImplementedError

    def whole_step(self, batch: Any, training: bool) -> Step:
        """Make a whole step, which in training includes the update."""
        raise NotImplementedError

    def run_chunks(
        self, batches: Iterable[Any], training: bool, record: RecordLosses
    ) -> Iterable[Any]:
        """Make many steps at once where that is possible, and yield the other batches in turn."""
        return batches

    def around_own_step(self) -> AbstractContextManager[None]:
        """Return the scope of a step method that the user has written, with its backward pass."""
        return nullcontext()

    def begin_pass(self) -> None:
        """Called before the training batches of an epoch, and before its validation batches."""

    def before_batch(self) -> None:
        """Called after `on_batch_begin`, in which a callback may have changed the model."""

    def after_step(self, batch: Any, step: Step) -> None:
        """Called with each step's result, whoever has computed it. This may happen twice."""

    def metrics(self) -> Params:
        """Return the metrics of the current pass so far."""
        return {}

    def forget_weights(self) -> None:
        """Hold on to no weights until the next pass, since they may be replaced."""


class Engines(NamedTuple):
    """The engines of a fit's training and validation passes. They are usually the same."""

    train: Engine
    valid: Engine


class TorchEngine(Engine):
    """skorch's training step, under autocast and with the batch's share of the window."""

    def __init__(self, setup: FitSetup[ModelAdapter]) -> None:
        self.setup = setup

    def train_step(self, batch: Any, options: Params) -> Step:
        net, precision, window = self.setup.net, self.setup.precision, self.setup.progress.window
        self.setup.adapter.set_training(True)
        Xi, yi = unpack_data(batch)
        with cudnn_rnn.called_safely(self._computing_in_fp16_unasked()):
            with precision.autocast():
                y_pred = net.infer(Xi, **options)
                with precision.safe_losses():
                    loss = net.get_loss(y_pred, yi, X=Xi, training=True)
            self.setup.backward(loss if window is None else loss * window.share)
        return {"loss": loss, "y_pred": y_pred}

    def _computing_in_fp16_unasked(self) -> list[torch.nn.Module]:
        """Return the modules that autocast would run in fp16, although there is no loss scale."""
        if self.setup.device.type == "cpu" or self.setup.precision.name in ("no", "fp16"):
            return []
        return cudnn_rnn.recurrent_modules(self.setup.adapter.torch_modules())
