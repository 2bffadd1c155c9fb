"""`evaluate`: a validation pass outside the history, which leaves the net as it was."""

from collections.abc import Iterable

import numpy as np

from .._engines.base import Engine
from .._utils.seeding import seeded
from .._utils.types import Params
from .accumulation import n_rows
from .context import FitContext
from .finite import Savepoint


def evaluate(context: FitContext, engine: Engine, batches: Iterable[object]) -> Params:
    """Return the mean loss and the metrics of some batches."""
    adapter, losses, sizes = context.adapter, [], []
    changing = {id(each): each for each in (*adapter.buffers(), *adapter.metric_totals())}
    saved, context.engine = Savepoint(lambda: changing), engine  # type: ignore[arg-type,return-value]
    with context.in_charge(), seeded(0, device=context.device), adapter.evaluating(context.device):
        try:
            engine.begin_pass()
            for batch in map(adapter.as_batch, batches):
                with context.lone_step(batch), context.precision.autocast():
                    if engine.makes_whole_steps:
                        step = engine.whole_step(batch, False)
                    else:
                        step = context.net.validation_step(batch)
                engine.after_step(batch, step)
                losses.append(step["loss"].item())
                sizes.append(n_rows(batch))
            return {"loss": float(np.average(losses, weights=sizes)), **engine.metrics()}
        finally:
            saved.restore()
