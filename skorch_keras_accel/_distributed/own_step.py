"""A model's own `train_step` on several processes: gradients are combined as it applies them."""

from functools import partial
from typing import Any

import numpy as np

from .._fit.model import FittedModel
from .._fit.progress import Progress
from .._utils.tensors import total_norm
from .._utils.types import Step, StepFunction
from .buckets import sum_in_one_bucket
from .group import Group
from .replica import Replica


def run(
    replica: Replica, progress: Progress, group: Group, step_fn: StepFunction, rows: Any
) -> Step:
    """Make the model's step on this process's rows. Its logs become means over all rows."""
    window = progress.window
    assert window is not None
    with replica.combining_updates(partial(sum_in_one_bucket, group, window.share)):
        step = step_fn(rows)

    reports = group.all_gather("the logs", [window.row_share, step["logs"]])
    row_shares = [row_share for row_share, _ in reports]
    means = {}
    for name in step["logs"]:
        values = [logs[name] for _, logs in reports]
        means[name] = np.average(values, axis=0, weights=row_shares).tolist()
    return {**step, "logs": means}


def check_same_weights(model: FittedModel, group: Group) -> None:
    norms = group.signal("the weights", total_norm(model.learnable()))
    if not np.allclose(norms, norms[0], rtol=1e-7, atol=0, equal_nan=True):
        raise ValueError(
            "The model's train_step has left the processes with different weights. It must change "
            "them only through optimizers that are attributes of the model."
        )
