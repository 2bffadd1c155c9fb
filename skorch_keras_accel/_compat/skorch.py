"""Private API of skorch, and stand-ins that let its `loss_scoring` work on a Keras net.

That function takes the criterion and the labels for torch's. It reads `criterion_.reduction`, which
a Keras loss spells differently or lacks, and `y.size(0)`, which a NumPy array cannot answer. Only
`loss_scoring` gets the stand-ins, so all other code keeps the real objects.
"""

import sys
import traceback
from types import SimpleNamespace
from typing import Any

from skorch.scoring import loss_scoring


class BuiltCriterion:
    """The descriptor behind `criterion_` of a Keras net, which gives `loss_scoring` a stand-in."""

    def __get__(self, net: object, owner: type) -> Any:
        if net is None or "criterion_" not in vars(net):
            raise AttributeError(f"{owner.__name__!r} object has no attribute 'criterion_'")
        criterion = vars(net)["criterion_"]

        # No variable may hold this frame: the cycle would keep each caller's batch alive.
        if sys._getframe(1).f_code is not loss_scoring.__code__:
            return criterion
        is_sum = getattr(criterion, "reduction", None) == "sum"
        return SimpleNamespace(reduction="sum" if is_sum else "mean")

    def __set__(self, net: object, criterion: object) -> None:
        vars(net)["criterion_"] = criterion

    def __delete__(self, net: object) -> None:
        del vars(net)["criterion_"]


def forbid_training(net: object) -> None:
    """Have a net refuse to train, as after `trim_for_prediction`, but keep all its parts."""
    vars(net)["_trimmed_for_prediction"] = True


def has_cached_predictions(net: object) -> bool:
    """Tell whether a scoring callback answers a net's predictions with outputs that it has kept."""
    return getattr(vars(net).get("forward_iter"), "__name__", None) == "cached_forward_iter"


def is_loss_scoring() -> bool:
    """Tell whether the current call comes from `loss_scoring`."""
    frames = traceback.walk_stack(sys._getframe(1))
    return any(frame.f_code is loss_scoring.__code__ for frame, _ in frames)
