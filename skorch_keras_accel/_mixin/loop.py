"""The epochs of a fit: batches, callbacks, history, and the ways that a fit ends."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from skorch import NeuralNet
from skorch.callbacks import LRScheduler, PrintLog
from skorch.history import History

from .._accumulation import Window, n_rows, windows
from .._checks import check_count
from .._interrupts import is_from_signal
from .._random import Stream, own_turn, seed_all, seeded, share_turn
from .._runtime import Runtime, Step
from .updates import DivergenceError, Updates


class Loop(Updates):
    """skorch's loop, with accumulation windows and a watch for divergence."""

    _has_trained = False

    def fit_loop(self, X: Any, y: Any = None, epochs: int | None = None, **fit_params: Any) -> Self:
        """Run the epochs."""
        with self._training() as runtime, self._noting_ctrl_c():
            # Again, since a resumed fit has just taken over the earlier run's seed.
            seed_all(self._seed(), Stream.SPLIT, device=runtime.device)
            runtime.epochs = self._epochs(epochs)
            return super().fit_loop(X, y, runtime.epochs - runtime.resumed_epochs, **fit_params)

    def _epochs(self, given: int | None) -> int:
        """Return how many epochs a fit has, whose `epochs` argument overrides `max_epochs`."""
        return self.max_epochs if given is None else check_count("epochs", given, 0)

    def run_single_epoch(
        self,
        iterator: Iterable[Any] | None,
        training: bool,
        prefix: str,
        step_fn: Callable[..., Step],
        **fit_params: Any,
    ) -> None:
        """Run one pass over the training or validation batches."""
        if iterator is None:
            return
        runtime = self._current_runtime()
        runtime.guard = None  # Callbacks may have changed the modules since the last pass.
        losses = self._run_batches(iterator, training, prefix, step_fn, fit_params)
        self.history.record(prefix + "_batch_count", len(losses))
        if training and not runtime.stopping:
            self._check_epoch(losses)

    def _run_batches(
        self,
        iterator: Iterable[Any],
        training: bool,
        prefix: str,
        step_fn: Callable[..., Step],
        fit_params: dict[str, Any],
    ) -> list[float]:
        """Step through the batches with all hooks, and return their losses."""
        runtime = self._current_runtime()
        own_step = getattr(step_fn, "__func__", None) is Updates.train_step
        losses = []
        size = runtime.accumulation if training else 1
        for window in windows(iterator, size, self._loss_divisor):
            for position, batch in enumerate(window.batches):
                self.notify("on_batch_begin", batch=batch, training=training)
                window.position, runtime.window, symptom = position, window, None
                try:
                    # Another step method may update weights between two forward passes.
                    with nullcontext() if own_step else runtime.autocast(cache_enabled=False):
                        if training:
                            result = self._guarded_step(
                                runtime, step_fn, batch, fit_params, own_step
                            )
                            step, loss, symptom = result
                        else:
                            step = step_fn(batch, **fit_params)
                            loss = step["loss"].item()
                finally:
                    runtime.window = None
                losses.append(loss)
                self._record_batch(prefix, loss, n_rows(batch))
                if training:
                    runtime.n_updates += runtime.updated
                self.notify("on_batch_end", batch=batch, training=training, **step)
                if training and runtime.stopping:
                    break
                if training:
                    self._check_step(runtime, window, symptom)
            if training and runtime.stopping:
                break
        return losses

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net and on each callback."""
        if method_name == "on_epoch_begin" and self._runtime is not None:
            # An epoch's stream depends on its number alone, so a copy trains on like the original.
            self._seed_epoch(len(self.history), self._runtime.device)
        getattr(self, method_name)(self, **cb_kwargs)
        for _, callback in self._callbacks_for(method_name):
            share_turn()
            getattr(callback, method_name)(self, **cb_kwargs)
        share_turn()

    def _callbacks_for(self, method_name: str) -> list[Any]:
        callbacks = self.callbacks_
        if method_name == "on_batch_end":
            if self._runtime is not None and not self._runtime.updated:
                return [each for each in callbacks if not isinstance(each[1], LRScheduler)]
        elif method_name == "on_epoch_end" and self._is_quiet():
            return [each for each in callbacks if not self._is_default_log(each[1])]
        return callbacks

    def _is_quiet(self) -> bool:
        return not self.verbose

    def _is_default_log(self, callback: Any) -> bool:
        sinks = (print, getattr(self.accelerator, "print", print))
        return isinstance(callback, PrintLog) and callback.sink in sinks

    def on_batch_begin(
        self, net: Any, batch: Any = None, training: bool = False, **kwargs: Any
    ) -> None:
        inherited = super().on_batch_begin
        if type(self.history_) is History and inherited.__func__ is NeuralNet.on_batch_begin:
            self._batch_rows().append({})
        else:
            inherited(net, batch=batch, training=training, **kwargs)

    def _batch_rows(self) -> list[dict[str, Any]]:
        """Return `history[-1]["batches"]`, without copying the list of all epochs as that does."""
        return list.__getitem__(self.history_, -1)["batches"]

    def _record_batch(self, prefix: str, loss: float, size: int) -> None:
        history = self.history_
        if type(history) is History:
            row = self._batch_rows()[-1]
            row[prefix + "_loss"], row[prefix + "_batch_size"] = loss, size
        else:
            history.record_batch(prefix + "_loss", loss)
            history.record_batch(prefix + "_batch_size", size)

    def _check_step(self, runtime: Runtime, window: Window, symptom: str | None) -> None:
        needs_our_step = runtime.scaler or runtime.accumulation > 1 or runtime.group
        if needs_our_step and not window.losses:
            raise ValueError(
                f"{type(self).__name__}.train_step steps the optimizers itself, so it cannot be "
                "combined with gradient_accumulation_steps, a GradScaler (mixed_precision='fp16') "
                "or several processes. Override train_step_single instead, or call "
                "super().train_step."
            )
        if symptom is not None:
            raise self._divergence(symptom)

    def _check_epoch(self, losses: list[float]) -> None:
        if not losses:
            raise ValueError(
                f"The training data gave no batches in epoch {len(self.history)}. Check that the "
                "dataset can be iterated again, and that drop_last leaves a full batch."
            )
        if not any(map(math.isfinite, losses)):
            raise self._divergence("No batch had a finite training loss")

    def _training(self) -> AbstractContextManager[Runtime]:
        """Hold the runtime and the seeded generators of a fit, unless a caller already does."""
        return self._new_training() if self._runtime is None else nullcontext(self._runtime)

    @contextmanager
    def _new_training(self) -> Iterator[Runtime]:
        runtime = self._resolve_runtime()
        runtime.foreign_backward = self._has_foreign_backward()
        runtime.scaler = self.scaler_ = self._resolve_scaler(runtime)
        self._zero_grad_optimizer()
        self._runtime = runtime
        try:
            with (
                self._together(runtime),
                seeded(self._seed(), Stream.SPLIT, device=runtime.device),
                torch.enable_grad(),
            ):
                yield runtime
            finite = (p.isfinite().all() for _, p in self.get_all_learnable_params())
            if not runtime.stopping and runtime.interrupt is None and not all(finite):
                raise self._divergence("The weights stopped being finite")
        finally:
            self._zero_grad_optimizer()
            del self._runtime
            self._has_trained = runtime.n_updates > 0

    def _together(self, runtime: Runtime) -> AbstractContextManager[Any]:
        """Span the part of a fit that its processes go through together."""
        return nullcontext()

    @contextmanager
    def _noting_ctrl_c(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as interrupt:
            # skorch swallows it. That suits a callback's request to stop, but Ctrl-C must also
            # end the search or pipeline around this fit.
            if is_from_signal(interrupt):
                self._current_runtime().interrupt = interrupt
            raise

    @contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        """Put the net back as it was if the block fails before the first update.

        Later failures keep what was trained, unless a diverged model would replace a fitted one.
        """
        before, epochs = dict(self.__dict__), list(self.history_ or ())
        callbacks = [(each, dict(vars(each))) for _, each in getattr(self, "callbacks_", ())]
        self._has_trained = False
        try:
            with own_turn():
                yield
        except BaseException as error:
            earlier = before.get("module_", self.__dict__.get("module_"))
            replaced = earlier is not self.__dict__.get("module_")
            if not self._has_trained or (isinstance(error, DivergenceError) and replaced):
                self.__dict__.clear()
                self.__dict__.update(before)
                for callback, attributes in callbacks:
                    vars(callback).update(attributes)
                if isinstance(self.history_, list):
                    self.history_[:] = epochs
            raise
