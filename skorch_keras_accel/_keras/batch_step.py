"""Hands a batch to the engine: the loop's own, or what an override passes to `super()` for it."""

from functools import partial
from typing import Any

from .._data import Batch, edits, replacements
from .._data.feeder import Feeder, encoded_target
from .._engines.base import Engine
from .._fit.accumulation import Window
from .._utils.devices import CPU
from .._utils.types import Params, Step
from .batch_loss import batch_of_loop
from .model import FittedKerasModel


def follow_edits(batch: Batch, model: FittedKerasModel) -> None:
    """Encode a batch's labels again if the user's code has changed them in place."""
    device = model.placed_on or CPU
    edits.follow(batch, partial(encoded_target, model.targets, model.inputs, device))


def as_batch(
    given: Any, feeder: Feeder, model: FittedKerasModel, window: Window | None, *, training: bool
) -> Batch:
    """Convert `(x, y)` or `(x, y, sample_weight)`. In a step, it stands for the loop's batch."""
    original = batch_of_loop(window)
    if original is None:
        return feeder.convert_foreign_batch(given, training=training)

    replacements.check_rows(given)

    # An overridden step method may have unpacked the loop's batch, and so dropped its weights.
    is_unpacked = len(given) == 2
    is_class_weight_due = training and not is_unpacked
    converted = feeder.convert_foreign_batch(given, training=is_class_weight_due)
    if is_unpacked:
        unpacked = model.batch_in_step or original
        converted.weight = replacements.inherited_weight(converted, unpacked)
    converted.measured = original.measured
    return converted


def run(
    engine: Engine,
    model: FittedKerasModel,
    window: Window | None,
    batch: Batch,
    options: Params,
    *,
    training: bool,
) -> Step:
    """Make a step. If the batch replaces the loop's, note there which output belongs to it."""
    original = batch_of_loop(window)
    if original is not None:
        follow_edits(original, model)
    if original is None or batch is original:
        return _engine_step(engine, model, batch, options, training=training)

    replacement = original.add_replacement(batch)
    step = _engine_step(engine, model, replacement, options, training=training)
    replacement.y_pred = step["y_pred"]
    return step


def _engine_step(
    engine: Engine, model: FittedKerasModel, batch: Batch, options: Params, *, training: bool
) -> Step:
    """Make a step, in which `get_loss` can find the batch's weights."""
    make_step = engine.train_step if training else engine.eval_step
    outer_batch = model.batch_in_step
    model.batch_in_step = batch
    try:
        return make_step(batch, options)
    finally:
        model.batch_in_step = outer_batch
