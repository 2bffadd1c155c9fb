"""The arguments of one call of `fit` or `partial_fit`, before and after the net has read them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._utils.types import Params, Split


@dataclass(frozen=True)
class FitCall:
    """The arguments as the user has given them. A worker repeats the call from these.

    Attributes
    ----------
    restart
        Whether the net must first be built anew.
    """

    X: Any
    y: Any
    classes: Any
    fit_params: Params
    restart: bool

    def without_restart(self) -> "FitCall":
        return replace(self, restart=False)


@dataclass(frozen=True)
class FitData:
    """The arguments once they are checked.

    Attributes
    ----------
    X, y, fit_params
        What `fit_loop` and the callbacks get.
    given
        All data of the fit, to tell it from other fits. The nesting is part of the name of a
        checkpoint, so it must not change.
    datasets
        Returns the datasets whose rows a hash of `given` does not cover.
    split
        From a seed to the training and the validation dataset, if the net has split the data
        before `fit_loop`. A resumed fit asks again, with the seed of its earlier run.
    """

    X: Any
    y: Any
    fit_params: Params
    given: object
    datasets: Callable[[], list[object]]
    split: Callable[[int], Split] | None = None


def without_loop_arguments(fit_params: Params) -> Params:
    """Leave out the arguments that are for `fit_loop` itself, and do not change a step."""
    return {
        name: value
        for name, value in fit_params.items()
        if name not in ("epochs", "_routing_method")
    }
