"""`Hooks`: which callbacks are called for an event, in which process and in which form."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stdout,
)
from dataclasses import dataclass

from accelerate import Accelerator
from skorch import NeuralNet
from skorch.callbacks import Callback, Checkpoint, LRScheduler, PrintLog, ProgressBar

from .._fit.adapter import ModelAdapter
from .._fit.progress import Progress
from .._utils.screen import has_screen
from .._utils.seeding import share_turn
from .._utils.types import Params
from . import best_checkpoint
from .accuracy import with_quick_accuracy
from .monitors import monitoring
from .traits import BATCH_HOOKS, EPOCH_HOOKS, OwnCallback, Traits, traits_of
from .whole_files import with_whole_files

#: From a callback and its name to what is called in its place.
Wrapper = Callable[[str, Callback], Callback]


@dataclass
class Hooks:
    """The callbacks of one fit.

    Parameters
    ----------
    is_first, writes : bool
        Whether this process is the one that logs, and one that writes checkpoints.
    is_silent : bool
        Whether to leave out the default log, whatever the net's `verbose` says.
    schedules_each_batch : bool
        Whether a schedule also steps after a batch that has made no update.
    """

    adapter: ModelAdapter
    progress: Progress
    is_first: bool = True
    writes: bool = True
    is_silent: bool = False
    schedules_each_batch: bool = False

    def __post_init__(self) -> None:
        self.net = self.adapter.net
        self._traits: dict[int, tuple[Callback, Traits]] = {}

    def traits(self, callback: Callback) -> Traits:
        if id(callback) not in self._traits:
            self._traits[id(callback)] = callback, traits_of(callback)
        return self._traits[id(callback)][1]

    def having(self, trait: str) -> dict[str, Callback]:
        """Return the callbacks that have a trait, by name."""
        return {name: c for name, c in self.net.callbacks_ if getattr(self.traits(c), trait)}

    def own(self) -> list[OwnCallback]:
        return [each for _, each in self.net.callbacks_ if isinstance(each, OwnCallback)]

    def need_weights(self, hook: str) -> bool:
        """Tell whether any code that runs for an event may need the whole weights."""
        needs = (hook in self.traits(each).needs_weights_in for _, each in self.net.callbacks_)
        return any(needs) or bool(self.adapter.overridden([hook]))

    def may_change_data(self) -> bool:
        """Tell whether code of the user's runs between epochs, which may edit the data in place."""
        methods = *BATCH_HOOKS, *EPOCH_HOOKS, "notify", "run_single_epoch", "get_iterator"
        is_edited = bool(self.having("may_change_data"))
        return is_edited or bool(self.adapter.overridden(methods))

    def wants_bar(self) -> bool:
        """Tell whether the default log goes to a screen, and no callback draws a bar there."""
        net = self.net
        if self.is_silent or not (net.verbose and self.is_first):
            return False
        callbacks = [each for _, each in net.callbacks_]
        has_log = any(is_default_log(each, net.accelerator) for each in callbacks)
        has_bar = any(isinstance(each, ProgressBar) for each in callbacks)
        return has_log and not has_bar and (self.adapter.state.has_screen or has_screen())

    def notify(self, hook: str, kwargs: Params, wrap: Wrapper | None = None) -> None:
        """Call a hook on the net, then on each callback, or on what `wrap` makes of it."""
        net = self.net
        getattr(net, hook)(net, **kwargs)
        for name, callback in self._receivers(hook):
            share_turn()
            is_best_loaded = hook not in BATCH_HOOKS and best_checkpoint.loads_best(callback)
            if is_best_loaded and hook == "on_train_end":
                best_checkpoint.restore(callback, net)
                continue

            names = monitoring(callback, net) if hook == "on_epoch_end" else nullcontext()
            called = callback
            if hook in ("on_epoch_end", "on_train_end"):
                called = with_quick_accuracy(with_whole_files(callback), self.adapter)
                called = self.adapter.for_callback(called)
            with self._muting(called), names:
                getattr(wrap(name, called) if wrap else called, hook)(net, **kwargs)
            if is_best_loaded and hook == "on_epoch_end":
                best_checkpoint.keep_if_saved(callback, net)
        share_turn()

    def loading_best(self) -> list[Checkpoint]:
        return [each for _, each in self.net.callbacks_ if best_checkpoint.loads_best(each)]

    def notify_test(self, hook: str, *args: Params) -> None:
        """Call `on_test_begin` or `on_test_end`, which only Keras's callbacks have."""
        for _, callback in self._receivers(hook):
            if self.traits(callback).has_test_hooks:
                with self._muting(callback):
                    getattr(callback, hook)(*args)

    def _muting(self, callback: Callback) -> AbstractContextManager[object]:
        is_muted = not self.is_first and isinstance(callback, OwnCallback)
        is_muted = is_muted and self.traits(callback).is_muted
        return redirect_stdout(io.StringIO()) if is_muted else nullcontext()

    def _receivers(self, hook: str) -> list[tuple[str, Callback]]:
        found = self.net.callbacks_
        if hook == "on_batch_end" and not (self.progress.updated or self.schedules_each_batch):
            found = [each for each in found if not isinstance(each[1], LRScheduler)]
        elif hook == "on_epoch_end" and (self.is_silent or not self.net.verbose):
            found = [each for each in found if not is_default_log(each[1], self.net.accelerator)]
        if self.is_first and self.adapter.state.relay is None:
            return found
        return [each for each in found if self._runs_here(self.traits(each[1]))]

    def _runs_here(self, traits: Traits) -> bool:
        if traits.stays_with_caller and self.adapter.state.relay is not None:
            return False
        return self.is_first or not (traits.only_logs or (traits.only_writes and not self.writes))

    @contextmanager
    def muted(self) -> Iterator[None]:
        """In all processes but the first, let callbacks decide without printing or saving."""
        with ExitStack() as undo:
            for _, callback in () if self.is_first else self.net.callbacks_:
                attributes = vars(callback)
                saves = isinstance(callback, Checkpoint) and not self.writes
                for name in [*(attributes.keys() & {"sink"}), *(["save_model"] if saves else [])]:
                    if name in attributes:
                        undo.callback(attributes.__setitem__, name, attributes[name])
                    else:
                        undo.callback(attributes.pop, name)
                    attributes[name] = id  # It takes one argument, does nothing and pickles.
            yield


def arrange_callbacks(net: NeuralNet, further_names: Iterable[str]) -> None:
    """Check, sort and connect the callbacks that skorch has just built for a net."""
    names = {"print_log", *dict(net.callbacks_), *further_names}
    for name in {key.partition("__")[0] for key in net.get_params_for("callbacks")} - names:
        raise ValueError(
            f"Trying to set a parameter for callback {name} which does not exist. The callbacks "
            f"are named {sorted(names)}."
        )
    net.callbacks_.sort(key=lambda item: item[1]._order if isinstance(item[1], OwnCallback) else 0)
    if is_default_log(log := dict(net.callbacks_).get("print_log"), net.accelerator):
        vars(log)["sink"] = getattr(net.accelerator, "print", print)


def is_default_log(callback: Callback | None, accelerator: Accelerator | None) -> bool:
    """Tell whether a callback is skorch's table of epochs, printing to the screen."""
    sinks = (print, getattr(accelerator, "print", print))
    return isinstance(callback, PrintLog) and callback.sink in sinks
