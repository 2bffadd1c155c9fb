"""`evaluate`: a validation pass outside the history, which leaves the net as it was."""

from collections.abc import Iterable

import numpy as np

from .._utils.seeding import seeded
from .._utils.types import Params
from .accumulation import n_rows
from .running import RunningFit
from .savepoint import Savepoint


def evaluate(fit: RunningFit, batches: Iterable[object], model_makes_steps: bool) -> Params:
    """Return the mean loss and the metrics of some batches.

    `model_makes_steps` tells that a Keras model's own `test_step` replaces `validation_step`.
    """
    model = fit.model
    engine = fit.engine
    device = fit.plan.step.device
    changing = [*model.changing_buffers(), *model.metric_totals()]
    savepoint = Savepoint(lambda: {id(tensor): tensor for tensor in changing})

    losses = []
    sizes = []
    with seeded(0, device=device), model.computing(device, is_fit=False):
        try:
            engine.begin_pass()
            for given in batches:
                batch = fit.methods.as_batch(given, training=False)
                with fit.own_window(batch), fit.precision.autocast():
                    if model_makes_steps:
                        step = engine.whole_step(batch, training=False)
                    else:
                        step = fit.methods.validation_step(batch)
                engine.after_step(batch, step)
                losses.append(step["loss"].item())
                sizes.append(n_rows(batch))
            return {"loss": float(np.average(losses, weights=sizes)), **engine.metrics()}
        finally:
            savepoint.restore()
