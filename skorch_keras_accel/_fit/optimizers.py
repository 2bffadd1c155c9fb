"""Steps torch optimizers, of which some take a closure."""

import functools
import inspect
from collections.abc import Callable, Sequence

import torch

from .methods import Closure


def step_optimizers(optimizers: Sequence[torch.optim.Optimizer], closure: Closure | None) -> None:
    """Step every optimizer on the same gradient, which the first has the closure compute."""
    for position, optimizer in enumerate(optimizers):
        if closure is not None and (position == 0 or needs_closure(optimizer)):
            optimizer.step(closure)  # type: ignore[arg-type]
        else:
            optimizer.step()


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an optimizer's `step` must be given a closure, as that of LBFGS must."""
    return _requires_closure(type(optimizer).step)


@functools.lru_cache(64)
def _requires_closure(step: Callable[..., object]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
