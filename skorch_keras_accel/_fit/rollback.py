"""A call that is refused leaves the net as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._utils.seeding import own_turn
from .adapter import ModelAdapter
from .context import DivergenceError


@contextmanager
def rollback(adapter: ModelAdapter) -> Iterator[None]:
    """Put a net, its callbacks and its records back if the block fails before the first update.

    Later failures keep what was trained, unless a diverged model would replace a fitted one. The
    copies are shallow, so the block must replace attributes rather than change them in place.
    """
    net, state = adapter.net, adapter.state
    callbacks = [callback for _, callback in getattr(net, "callbacks_", ())]
    saved = [(each, dict(vars(each))) for each in (net, *adapter.records(), *callbacks)]
    earlier_module, epochs = vars(net).get("module_"), list(net.history_ or ())
    state.has_trained = False
    try:
        with own_turn(), adapter.ignoring_distribution():
            yield
    except BaseException as error:
        is_replaced = earlier_module is not None and earlier_module is not vars(net).get("module_")
        if not state.has_trained or (isinstance(error, DivergenceError) and is_replaced):
            vars(net).clear()
            for each, attributes in saved:
                vars(each).update(attributes)
            if isinstance(net.history_, list):
                net.history_[:] = epochs
        raise
