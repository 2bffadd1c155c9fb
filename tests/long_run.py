"""A training run with every kind of state, for the tests that kill and resume it."""

from skorch_keras_accel.callbacks import EMA, ResumeCheckpoint

import torch
from accelerate import Accelerator
from accelerate.utils import GradScalerKwargs
from helpers import classification, classifier, torch_net
from skorch.callbacks import EarlyStopping, LRScheduler
from skorch.dataset import ValidSplit

X, y = classification(96)
#: Wrong labels, so that the validation loss turns and early stopping ends the run.
y[::3] = (y[::3] + 1) % 3


class Normed(torch.nn.Sequential):
    def __init__(self):
        nn = torch.nn
        super().__init__(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def make(kind, dirname=None, extra=(), **params):
    callbacks = [
        LRScheduler(
            torch.optim.lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=999, step_every="batch"
        ),
        EarlyStopping(patience=25, load_best=True),
        EMA(0.8),
        *extra,
        *([ResumeCheckpoint(dirname)] if dirname else []),
    ]
    # The scale grows so often that overflows keep coming.
    scaling = GradScalerKwargs(init_scale=2.0**17, growth_interval=7)
    params = {
        "callbacks": callbacks,
        "max_epochs": 150,
        "gradient_accumulation_steps": 2,
        "accelerator": Accelerator(mixed_precision="fp16", kwargs_handlers=[scaling], cpu=True),
        **params,
    }
    if kind == "keras":
        return classifier(module__norm=True, module__dropout=0.2, metrics=["acc"], **params)
    split = ValidSplit(0.25)
    shuffled = {"iterator_train__shuffle": True, "iterator_train__drop_last": True}
    return torch_net(
        module=Normed, optimizer=torch.optim.Adam, train_split=split, **shuffled, **params
    )
