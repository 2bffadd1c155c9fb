"""`Engine`: how the steps of one fit are computed."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from .._utils.types import Params, Step

#: Takes the losses of some batches, and the number of rows that each has.
RecordLosses = Callable[[list[float], int], None]


class EngineOutcome(NamedTuple):
    """What a net reports as `engine_` and `engine_reason_`."""

    name: str
    reason: str | None = None


class Engine:
    """Computes the loss and the gradient of a batch. The loop and `Updater` do all around that.

    `TorchEngine` is for a torch module. For a Keras model, `select.py` makes the engines that the
    plan names.
    """

    @property
    def outcome(self) -> EngineOutcome:
        return EngineOutcome("eager")

    def begin_pass(self) -> None:
        """Get ready for the training or the validation batches of an epoch."""

    def watch_batch(self, batch: Any) -> None:
        """Get ready for code of the user's, which may change the batch in place."""

    def follow_edits(self, batch: Any) -> None:
        """Catch up with what that code has changed in the batch."""

    def before_batch(self) -> None:
        """Catch up with `on_batch_begin`, in which a callback may have changed the model."""

    def train_step(self, batch: Any, options: Params) -> Step:
        """Compute the loss of one batch, and add its gradient to the parameters' `.grad`."""
        raise NotImplementedError

    def eval_step(self, batch: Any, options: Params) -> Step:
        """Compute the loss of one validation batch, for a net that does not leave it to skorch."""
        raise NotImplementedError

    def whole_step(self, batch: Any, training: bool) -> Step:
        """Make a step through the model's own method, which in training includes the update."""
        raise NotImplementedError

    def call_model(self, call: Callable[[], Any], x: Any, options: Params) -> Any:
        """Return what `call` does, which is a Keras net's `infer` on `x` with some `options`."""
        return call()

    def around_user_step(self) -> AbstractContextManager[None]:
        """Return the scope of a step method that the user has written, with its backward pass."""
        return nullcontext()

    def after_step(self, batch: Any, step: Step) -> None:
        """Take a step's result, whoever has computed it. This may happen twice for a batch."""

    def runs_chunks(self, batches: Iterable[Any], training: bool) -> bool:
        """Tell whether the loop should hand these batches to `run_chunks`."""
        return False

    def run_chunks(
        self, batches: Iterable[Any], training: bool, record: RecordLosses
    ) -> Iterable[Any]:
        """Make many steps at once where that is possible, and yield the other batches in turn."""
        raise NotImplementedError

    def metrics(self) -> Params:
        """Return the metrics of the current pass so far."""
        return {}

    def forget_weights(self) -> None:
        """Hold on to no weights until the next pass, since they may be replaced."""


class Engines(NamedTuple):
    """The engines of a fit's training and validation passes. They are usually the same."""

    train: Engine
    valid: Engine
