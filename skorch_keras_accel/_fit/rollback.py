"""A call that is refused leaves the net as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

from skorch import NeuralNet

from .._utils.seeding import rng_lock_for_fit
from .divergence import DivergenceError
from .model import FittedModel


@contextmanager
def rollback(net: NeuralNet, model: FittedModel) -> Iterator[None]:
    """Put a net, its model and its callbacks back if the block fails before the first update.

    Later failures keep what was trained, unless a diverged model would replace a fitted one. The
    copies are shallow, so the block must replace attributes rather than change them in place.
    """
    callbacks = [callback for _, callback in getattr(net, "callbacks_", ())]
    saved = [(owner, dict(vars(owner))) for owner in (net, model, *callbacks)]
    earlier_epochs = list(net.history_ or ())
    earlier_module = model.module
    earlier_updates = model.n_updates

    try:
        with rng_lock_for_fit():
            yield
    except BaseException as error:
        has_trained = model.n_updates > earlier_updates
        has_replaced_module = earlier_module is not None and earlier_module is not model.module
        would_lose_model = isinstance(error, DivergenceError) and has_replaced_module
        if would_lose_model or not has_trained:
            vars(net).clear()
            for owner, attributes in saved:
                vars(owner).update(attributes)
            if isinstance(net.history_, list):
                net.history_[:] = earlier_epochs
        raise
