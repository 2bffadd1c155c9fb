"""`CustomStepEngine`: steps through a model's own `train_step` or `test_step`, as a GAN has."""

import keras
import numpy as np
import torch

from .._data import Batch
from .._fit.accumulation import n_rows
from .._utils.types import Params, Step
from .eager import EagerEngine, scalars


class CustomStepEngine(EagerEngine):
    """Calls the model's own method for each batch, and collects the logs that it returns."""

    def begin_pass(self) -> None:
        super().begin_pass()
        self._logs: list[Params] = []
        self._batch_sizes: list[int] = []

    def whole_step(self, batch: Batch, training: bool) -> Step:
        """Call the model's method as Keras's `fit` would. Its logs come back under "logs"."""
        # A tracker's result is a running mean, but history wants the loss of this batch.
        for metric in self.module.metrics:
            if "loss" in metric.name:
                metric.reset_state()

        method = "train_step" if training else "test_step"
        data = keras.utils.pack_x_y_sample_weight(batch[0], batch.target, batch.weight)
        with (
            torch.set_grad_enabled(training),
            self.metric_argument_scope(converted=False),
            self.stepping(),
        ):
            logs = scalars(getattr(self.module, method)(data))
        batch.measured = True

        losses = [value for name, value in logs.items() if "loss" in name]
        if not losses:
            raise ValueError(
                f"{type(self.module).__name__}.{method} must return a dict with a loss, such as "
                f"{{'loss': loss}}, but its keys are {list(logs)}."
            )
        loss = torch.tensor(logs.pop("loss", sum(losses)))

        y_pred = None
        if not training and self.model.has_own("call"):  # Scoring callbacks need the output.
            y_pred = self.methods.evaluation_step(batch)
        return {"loss": loss, "y_pred": y_pred, "logs": logs}

    def after_step(self, batch: Batch, step: Step) -> None:
        if "logs" in step:
            self._logs.append(step["logs"])
            self._batch_sizes.append(n_rows(batch))

    def metrics(self) -> Params:
        """Average the losses over the batches. The other logs are running values already."""
        if not self._logs:
            return super().metrics()

        # With several processes, a running value in the logs covers one process's rows only.
        of_all_rows = super().metrics() if self.plan.is_distributed else {}
        results: Params = {}
        for name, last_value in self._logs[-1].items():
            if "loss" in name:
                values = [logs[name] for logs in self._logs]
                results[name] = float(np.average(values, weights=self._batch_sizes))
            else:
                results[name] = of_all_rows.get(name, last_value)
        return results
