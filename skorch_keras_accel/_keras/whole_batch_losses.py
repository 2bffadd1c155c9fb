"""Keras's losses that relate the rows of a batch, and so cannot be computed on parts of it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import keras

from .._compat import keras as keras_compat
from .._compat import keras_objects
from .._data import leaves
from .._fit.plan import FitPlan
from .compiling import flat_losses
from .model import FittedKerasModel

#: The losses that divide one sum by another, with the axes that they sum over by default.
DEFAULT_AXES: dict[Any, int | None] = {
    keras.losses.dice: None,
    keras.losses.tversky: None,
    keras.losses.cosine_similarity: -1,
}
CLASSES = (
    keras.losses.Circle,
    keras.losses.CosineSimilarity,
    keras.losses.Dice,
    keras.losses.Tversky,
)


def check_divisible(plan: FitPlan, model: FittedKerasModel) -> None:
    """Refuse a loss that needs a whole batch, if the plan computes on parts of one."""
    if _n_row_groups(plan) > 1:
        setting = "several processes"
    elif plan.accumulation > 1:
        setting = "gradient_accumulation_steps"
    else:
        return

    conflict = next(_conflicts(model), None)
    if conflict is not None:
        subject, remedy = conflict
        raise ValueError(
            f"{subject} relates the rows of a batch to each other, so {setting} would give another "
            f"update than the whole batch does. {remedy}, or train in one process without "
            "gradient_accumulation_steps."
        )


def _n_row_groups(plan: FitPlan) -> int:
    """Return into how many parts the processes cut a batch."""
    if plan.sharding is None:
        return plan.n_processes
    return plan.sharding.mesh[plan.sharding.batch_axis]


def _conflicts(model: FittedKerasModel) -> Iterator[tuple[str, str]]:
    """Yield the name of each term of the loss that relates rows, with a remedy."""
    outputs = leaves(model.targets.output)
    n_axes = max((output.ndim for output in outputs), default=0)

    for loss in flat_losses(model.criterion):
        function, options = _function_and_options(loss)
        if function is keras.losses.circle:
            yield "The loss Circle", "Use another loss"
        for known, default_axes in DEFAULT_AXES.items():
            axes = options.get("axis", default_axes)
            if function is known and _includes_rows(axes, n_axes):
                name = known.__name__.title().replace("_", "")
                remedy = f"Use keras.losses.{name} with an axis that leaves out the rows"
                yield f"The loss {name} with axis={axes}", remedy

    for layer in keras_compat.all_layers(model.module):
        if isinstance(layer.activity_regularizer, keras.regularizers.OrthogonalRegularizer):
            yield f"The OrthogonalRegularizer on the activity of {layer.name}", "Remove it"


def _function_and_options(loss: Any) -> tuple[Any, dict[str, Any]]:
    """Return what a loss computes. A subclass with a `call` of its own may compute anything."""
    if isinstance(loss, partial):
        return loss.func, loss.keywords
    for cls in CLASSES:
        if isinstance(loss, cls) and type(loss).call is cls.call:
            return keras_objects.loss_function(loss)
    return loss, {}


def _includes_rows(axes: Any, n_axes: int) -> bool:
    if axes is None:
        return True
    return any(axis in (0, -n_axes) for axis in keras.tree.flatten(axes))
