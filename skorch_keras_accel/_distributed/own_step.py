"""A model's own `train_step` on several processes: gradients are combined as it applies them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._fit.adapter import ModelAdapter
from .._fit.finite import total_norm
from .._fit.setup import FitSetup
from .._utils.types import Step, StepFunction
from .group import Group

Gradients = Sequence[torch.Tensor | None]


def run(setup: FitSetup[ModelAdapter], group: Group, step_fn: StepFunction, rows: Any) -> Step:
    """Make the model's step on this process's rows. Its logs become means over all rows."""
    window, adapter = setup.progress.window, setup.adapter
    assert window is not None
    row_share = window.row_shares[0]
    with adapter.combining_updates(partial(_combine, group, window.share)):
        step = step_fn(rows)
    shares, logs = zip(*group.gather("the logs", [row_share, step["logs"]]), strict=True)
    means = {k: np.average([each[k] for each in logs], 0, shares).tolist() for k in step["logs"]}
    return {**step, "logs": means}


def _combine(
    group: Group, share: float, weights: Sequence[torch.Tensor], own: Gradients
) -> Gradients:
    if not weights:
        return own
    pairs = zip(weights, own, strict=True)
    dense = [torch.zeros_like(weight) if g is None else g.detach() for weight, g in pairs]
    flat = torch.cat([each.to_dense().reshape(-1) for each in dense]) * share
    are_used = group.greatest("the used weights", [int(each is not None) for each in own])
    parts = group.summed("the gradient", flat).split([each.numel() for each in dense])
    found = zip(parts, dense, are_used, strict=True)
    return [part.view(like.shape).to(like.dtype) if used else None for part, like, used in found]


def check_same_weights(adapter: ModelAdapter, group: Group) -> None:
    found = group.signal("the weights", total_norm(adapter.learnable()))
    if not np.allclose(found, found[0], rtol=1e-7, atol=0, equal_nan=True):
        raise ValueError(
            "The model's train_step has left the processes with different weights. It must change "
            "them only through optimizers that are attributes of the model."
        )
