"""Training by runs of batches where nothing acts between them: faster alone, and stackable."""

import math
from collections.abc import Iterable
from typing import Any

from .._accumulation import n_rows
from .._data.loading import Batch
from .._engine.run import Run
from .._engine.stack import Member
from .._finite import MOST_BYTES
from .._random import set_torch_state, share_turn, torch_state
from .._savepoint import Savepoint
from .._vectorized.schedule import Fit
from ..callbacks._bridge import collects_outputs, keeps_files
from . import choice
from .stepping import Stepping

#: Copying and checking this much state takes about as long as a run saves on each step.
BYTES_PER_STEP = 2**19


class Running(Stepping):
    """Takes the batches of an epoch past the hooks that would do nothing."""

    def _run_batches(
        self,
        iterator: Any,
        training: bool,
        prefix: str,
        step_fn: Any,
        fit_params: dict[str, Any],
    ) -> list[float]:
        one_by_one = super()._run_batches

        def ordinary(batches: Iterable[Batch]) -> list[float]:
            return one_by_one(batches, training, prefix, step_fn, fit_params)

        if not training or step_fn != self.train_step:
            return ordinary(iterator)
        engine, losses = self._current_engine(), []
        if reason := choice.between_batches(self, iterator):
            engine.unstacked_because = reason
            return ordinary(iterator)
        collectors = [each for _, each in self.callbacks_ if collects_outputs(each)]
        size = iterator.batch_size
        for block in iterator.blocks():
            while n_rows(block) and not engine.runtime.stopping:
                share_turn()
                runs = engine.runs(block, size, bool(collectors))
                if not runs:  # The step has yet to be recorded.
                    losses += ordinary([block.rows(0, size)])
                    block = block.rows(size, None)
                elif self._train_runs(runs, prefix, len(iterator)):
                    losses += [loss for run in runs for loss in run.losses]
                    if collectors:
                        self._show_outputs(runs, block.split(size), collectors)
                    block = block.rows(size * sum(len(run.losses) for run in runs), None)
                else:
                    losses += ordinary(block.split(size))
                    break
        return losses

    def _train_runs(self, runs: list[Run], prefix: str, n_batches: int) -> bool:
        """Train without checking each step. Return False, with nothing changed, if that fails.

        The batches then go through the ordinary steps, which stop at the very one that is to blame.
        """
        runtime, fit = self._current_runtime(), Fit.current()
        member = None if fit is None else self._member(runs)
        tensors = self._trained_tensors()
        tensors.update((id(each), each) for run in runs for each in run.written())
        budget = min(MOST_BYTES, BYTES_PER_STEP * sum(run.left for run in runs))
        if member is None and sum(each.nbytes for each in tensors.values()) > budget:
            return False
        saved = Savepoint(lambda: tensors, self._all_optimizers())
        random_state = torch_state(runtime.device)
        error: BaseException | None = None
        try:
            if fit is not None and member is not None:
                self._offer(member, fit, n_batches)
            for run in runs:
                run.finish()
        except BaseException as caught:
            error = caught
        losses = [loss for run in runs for loss in run.losses]
        is_finite = math.isfinite(sum(losses)) and not saved.is_spoiled()
        if is_finite:
            loss_key, size_key = prefix + "_loss", prefix + "_batch_size"
            for run in runs:
                size = run.data[0].shape[1]
                self._batch_rows().extend({loss_key: each, size_key: size} for each in run.losses)
            runtime.n_updates += len(losses)
        else:
            saved.restore()
            set_torch_state(random_state, runtime.device)
            self._zero_grad_optimizer()
        # An error that follows from values which are not finite would only hide its cause.
        if error is not None and (is_finite or not isinstance(error, Exception)):
            raise error
        return is_finite

    def _member(self, runs: list[Run]) -> Member | None:
        """Return the runs as a candidate for a stack, or None if they are better off alone."""
        engine = self._current_engine()
        member = Member(runs, engine.runtime.device)
        writers = (name for name, each in self.callbacks_ if keeps_files(each))
        clashes = (f"the callback {name} would share its files with other fits" for name in writers)
        if reason := next(clashes, None) or member.obstacle():
            engine.unstacked_because = reason
            return None
        return member

    def _offer(self, member: Member, fit: Fit, n_batches: int) -> None:
        """Wait for the other fits of a search, and train with those that are like this one."""
        engine, runs = self._current_engine(), member.runs
        data = n_batches * sum(each[0].nbytes for each in runs[0].data)
        fit.offer(member, data + sum(each.nbytes for each in runs[0].replay.variables))
        set_torch_state(member.random_state, member.device)
        engine.stacked |= member.stacked
        engine.unstacked_because = member.reason
        if member.error is not None:
            raise member.error

    def _show_outputs(
        self, runs: list[Run], batches: Iterable[Batch], collectors: list[Any]
    ) -> None:
        outputs = [run.replay.program.note.pack(each) for run in runs for each in run.outputs or ()]
        for y_pred, batch in zip(outputs, batches, strict=False):
            for callback in collectors:
                callback.on_batch_end(self, batch=batch, training=True, y_pred=y_pred)

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        super().on_epoch_end(net, **kwargs)
        if (fit := Fit.current()) is not None:
            fit.advance(1 / max(self._current_runtime().epochs, 1))

    def _stop_engine(self) -> None:
        engine = self._current_engine()
        super()._stop_engine()
        if (fit := Fit.current()) is None:
            return
        if self.engine_reason_ is not None:
            fit.count(f"it runs eagerly: {self.engine_reason_}")
        elif engine.stacked:
            self.engine_ = "stacked"
            fit.count(None)
        else:
            self.engine_reason_ = engine.unstacked_because
            fit.count(self.engine_reason_)

    def _is_quiet(self) -> bool:
        return super()._is_quiet() or Fit.current() is not None  # Logs would be interleaved.
