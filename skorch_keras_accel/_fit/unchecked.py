"""Runs many training steps without reading a value, and checks them together afterwards.

If the check fails, the model goes back to where it was. The caller then makes the same steps one
by one, which stop at the very one that is to blame.
"""

import math
from collections.abc import Callable, Iterable

import torch

from .._utils.seeding import set_torch_state, torch_state
from .savepoint import Savepoint


def run_unchecked(
    make_steps: Callable[[], None],
    *,
    read_losses: Callable[[], Iterable[float]],
    keep: Callable[[], None],
    undo: Callable[[], None],
    savepoint: Savepoint,
    device: torch.device,
) -> bool:
    """Make some steps, and tell whether they have left all values finite.

    Parameters
    ----------
    make_steps : callable
        Makes the steps. If it raises, as on Ctrl-C, those that it has finished still count.
    read_losses : callable
        Returns the losses of the finished steps.
    keep, undo : callable
        One of them is called: to record the steps, or to clean up once the savepoint is restored.
    savepoint : Savepoint
        Holds all that the steps change.
    """
    random_state = torch_state(device)
    error: BaseException | None = None
    try:
        make_steps()
    except BaseException as caught:
        error = caught

    is_finite = all(map(math.isfinite, read_losses())) and not savepoint.is_spoiled()
    if is_finite:
        keep()
    else:
        savepoint.restore()
        set_torch_state(random_state, device)
        undo()

    # An error that follows from values which are not finite would only hide its cause.
    is_interrupt = not isinstance(error, Exception)
    if error is not None and (is_finite or is_interrupt):
        raise error
    return is_finite
