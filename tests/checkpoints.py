"""Nets with a `ResumeCheckpoint`, and a record of the epochs that they really run."""

import contextlib

from skorch_keras_accel.callbacks import ResumeCheckpoint

import numpy as np
from skorch.callbacks import Callback

RUN, BUDGET = [], [np.inf]


class Epochs(Callback):
    """Notes the epochs that really run, and ends the program once a budget is spent."""

    def on_epoch_begin(self, net, **kwargs):
        if len(RUN) >= BUDGET[0]:
            raise SystemExit
        RUN.append(len(net.history))


def epochs_run(fit, budget=np.inf):
    RUN.clear()
    BUDGET[0] = budget
    with contextlib.suppress(SystemExit):
        fit()
    BUDGET[0] = np.inf
    return list(RUN)


def resuming(make, directory, extra=(), **params):
    return make(callbacks=[ResumeCheckpoint(directory), Epochs(), *extra], **params)
