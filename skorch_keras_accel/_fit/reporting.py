"""Sends each epoch's figures to the accelerator's trackers."""

import warnings

from accelerate import Accelerator
from skorch.history import History

from .._utils.history import Figures, figures
from .worker_link import WorkerLink


def check_trackers(accelerator: Accelerator | None) -> None:
    if accelerator is None or not accelerator.is_main_process:
        return
    if accelerator.log_with and not accelerator.trackers:
        warnings.warn(
            "The accelerator has log_with, but its trackers are not started, so nothing is "
            "logged. Call accelerator.init_trackers(name) before fit.",
            stacklevel=2,
        )


def report_epoch(
    history: History, accelerator: Accelerator | None, worker: WorkerLink | None
) -> None:
    """Send the last epoch to the trackers or, in a worker, to the process that has them."""
    if worker is not None:
        worker.send_history(history)
    elif accelerator is not None:
        track(accelerator, figures(history[-1]))


def track(accelerator: Accelerator | None, epoch: Figures) -> None:
    if accelerator is not None and accelerator.trackers:
        values = {key: value for key, value in epoch.items() if key != "epoch"}
        accelerator.log(values, step=int(epoch["epoch"]))
