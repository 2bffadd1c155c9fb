"""Steps through a model's own `train_step` and `test_step`, as a VAE or a GAN has them."""

from typing import Any

import keras
import numpy as np
import torch

from .._data.loading import Batch
from .._runtime import Step


def run_own_step(model: Any, batch: Batch, training: bool) -> Step:
    """Call the method as Keras's `fit` would. Its logs come back under "logs"."""
    data = keras.utils.pack_x_y_sample_weight(batch[0], batch.target, batch.weight)
    # A tracker's result is a running mean, but history wants the loss of this batch.
    for metric in model.metrics:
        if "loss" in metric.name:
            metric.reset_state()
    with torch.set_grad_enabled(training):
        logs = model.train_step(data) if training else model.test_step(data)
    logs = scalars(logs)
    losses = [value for name, value in logs.items() if "loss" in name]
    if not losses:
        raise ValueError(
            f"{type(model).__name__}.{'train' if training else 'test'}_step must return a dict "
            f"with a loss, such as {{'loss': loss}}, but its keys are {list(logs)}."
        )
    return {"loss": torch.tensor(logs.pop("loss", sum(losses))), "y_pred": None, "logs": logs}


def summarize(batches: list[tuple[int, dict[str, Any]]]) -> dict[str, Any]:
    """Return an epoch's logs from each batch's size and logs. Only losses are not running."""
    sizes, logs = zip(*batches, strict=True)
    summary = dict(logs[-1])
    for name in summary:
        if "loss" in name:
            summary[name] = float(np.average([each[name] for each in logs], weights=sizes))
    return summary


def scalars(logs: Any) -> dict[str, Any]:
    """Return Keras logs as Python numbers, or lists of them for a per-class metric."""
    flat = {}
    for name, value in (logs or {}).items():
        if isinstance(value, dict):
            flat.update(scalars(value))
        else:
            flat[name] = keras.ops.convert_to_tensor(value).tolist()
    return flat
