"""Nets with a `ResumeCheckpoint`, and a record of the epochs that they really run."""

import contextlib
import threading

from skorch_keras_accel.callbacks import ResumeCheckpoint

import numpy as np
from skorch.callbacks import Callback

# A thread's own values are no settings of a fit.
RUN, BUDGET = [], threading.local()


class Epochs(Callback):
    """Notes the epochs that really run, and ends the program once a budget is spent."""

    def on_epoch_begin(self, net, **kwargs):
        if len(RUN) >= getattr(BUDGET, "epochs", np.inf):
            raise SystemExit
        RUN.append(len(net.history))


def epochs_run(fit, budget=np.inf):
    RUN.clear()
    BUDGET.epochs = budget
    with contextlib.suppress(SystemExit):
        fit()
    del BUDGET.epochs
    return list(RUN)


def resuming(make, directory, extra=(), **params):
    return make(callbacks=[ResumeCheckpoint(directory), Epochs(), *extra], **params)
