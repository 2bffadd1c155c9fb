"""`CustomStepEngine`: steps through a model's own `train_step` or `test_step`, as a GAN has."""

import keras
import numpy as np
import torch
from skorch.callbacks import LRScheduler
from skorch.callbacks.scoring import ScoringBase

from .._data import Batch
from .._fit.accumulation import n_rows
from .._fit.setup import FitSetup
from .._keras import compiling
from .._keras.adapter import KerasAdapter
from .._keras.optimizer import KerasOptimizer
from .._storage.keras_model import serialization
from .._utils.types import Params, Step
from .eager import EagerEngine, scalars


class CustomStepEngine(EagerEngine):
    """Calls the model's own method for each batch, and collects the logs that it returns."""

    makes_whole_steps = True
    #: Whether each process's logs are of its own rows only.
    is_distributed = False

    def begin_pass(self) -> None:
        super().begin_pass()
        self._logs: list[tuple[int, Params]] = []

    def whole_step(self, batch: Batch, training: bool) -> Step:
        """Call the model's method as Keras's `fit` would. Its logs come back under "logs"."""
        model, targets = self.model, self.setup.adapter.model_state.targets
        data = keras.utils.pack_x_y_sample_weight(batch[0], batch.target, batch.weight)
        # A tracker's result is a running mean, but history wants the loss of this batch.
        for metric in model.metrics:
            if "loss" in metric.name:
                metric.reset_state()
        metrics = targets.serving_metrics(
            self.model,
            converted=False,
            allow_nan=self.net.allow_nan,
            nonlinearity=self.net.predict_nonlinearity,
        )
        with torch.set_grad_enabled(training), metrics, self.stepping():
            logs = scalars(model.train_step(data) if training else model.test_step(data))
        if not (losses := [value for name, value in logs.items() if "loss" in name]):
            raise ValueError(
                f"{type(model).__name__}.{'train' if training else 'test'}_step must return a dict "
                f"with a loss, such as {{'loss': loss}}, but its keys are {list(logs)}."
            )
        loss, batch.measured = torch.tensor(logs.pop("loss", sum(losses))), True
        has_output = not training and self.setup.adapter.has_own("call")
        y_pred = self.setup.net.evaluation_step(batch) if has_output else None  # For scoring.
        return {"loss": loss, "y_pred": y_pred, "logs": logs}

    def after_step(self, batch: Batch, step: Step) -> None:
        if "logs" in step:
            self._logs.append((n_rows(batch), step["logs"]))

    def metrics(self) -> Params:
        """Average the losses over the batches. The other logs are running values already."""
        if not self._logs:
            return super().metrics()
        sizes, logs = zip(*self._logs, strict=True)
        losses = [name for name in logs[-1] if "loss" in name]
        means = {k: float(np.average([each[k] for each in logs], weights=sizes)) for k in losses}
        of_all_rows = super().metrics() if self.is_distributed else {}
        return {name: of_all_rows.get(name, value) for name, value in logs[-1].items()} | means


def check_custom_step(setup: FitSetup[KerasAdapter], overridden: list[str]) -> None:
    """Refuse what needs a say in the update, when the model makes that update itself."""
    net = setup.net
    has_optimizers = len(serialization.optimizers_of(net.module_)) > 1
    chosen = net.lr is not None or net.optimizer is not None or net.get_params_for("optimizer")
    conflicts = {
        "gradient_accumulation_steps": setup.accumulation > 1,
        "mixed_precision='fp16' or a GradScaler": setup.precision.scaler is not None,
        "a torch optimizer": not isinstance(net.optimizer_, KerasOptimizer),
        "a torch criterion": compiling.is_torch_criterion(net.criterion_),
        "lr or optimizer, since it has optimizers of its own": has_optimizers and chosen,
        "an overridden step method of the net": overridden,
    }
    refused = [name for name, applies in conflicts.items() if applies]
    for name, each in net.callbacks_:
        needs_output = isinstance(each, ScoringBase) and each.on_train and each.use_caching
        schedules = has_optimizers and isinstance(each, LRScheduler)
        if setup.hooks.traits(each).uses_gradients or needs_output or schedules:
            refused.append(f"the callback {name}")
    if refused:
        raise ValueError(
            f"{type(net.module_).__name__} has its own train_step, which cannot be combined with "
            f"{' or with '.join(refused)}. Remove that, or override compute_loss instead."
        )
