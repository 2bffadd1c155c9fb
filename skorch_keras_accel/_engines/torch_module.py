"""`TorchEngine`: the training step of a torch module."""

from dataclasses import dataclass
from typing import Any

import torch
from skorch.dataset import unpack_data

from .._fit.methods import ForwardMethods
from .._fit.model import FittedModel
from .._fit.plan import FitPlan
from .._fit.precision import Precision
from .._fit.progress import Progress
from .._utils.types import Params, Step
from . import cudnn_rnn
from .base import Engine


@dataclass(eq=False)
class TorchEngine(Engine):
    """skorch's training step, under autocast and with the batch's share of the window."""

    plan: FitPlan
    model: FittedModel
    precision: Precision
    progress: Progress
    methods: ForwardMethods

    def train_step(self, batch: Any, options: Params) -> Step:
        self.methods.set_training(True)
        Xi, yi = unpack_data(batch)
        window = self.progress.window

        with cudnn_rnn.safe_forwards(self._modules_at_risk_of_fp16()):
            with self.precision.autocast():
                y_pred = self.methods.infer(Xi, **options)
                with self.precision.safe_losses():
                    loss = self.methods.get_loss(y_pred, yi, X=Xi, training=True)
            weighted_loss = loss if window is None else loss * window.share
            self.precision.backward(weighted_loss, window)
        return {"loss": loss, "y_pred": y_pred}

    def _modules_at_risk_of_fp16(self) -> list[torch.nn.Module]:
        """Return the modules that autocast would run in fp16, although there is no loss scale."""
        step = self.plan.step
        if step.device.type == "cpu" or step.mixed_precision in ("no", "fp16"):
            return []
        return cudnn_rnn.recurrent_modules(self.model.torch_modules())
