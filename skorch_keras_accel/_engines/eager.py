"""`EagerEngine`: runs a Keras model's Python on every batch. It is the reference for the others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import torch
from accelerate.utils import convert_to_fp32

from .._compat import keras as keras_compat
from .._data import Batch, Replacement, edits, replacements
from .._fit.methods import ForwardMethods
from .._fit.plan import FitPlan
from .._fit.precision import Precision
from .._fit.progress import Progress
from .._keras import batch_step, losses, variables
from .._keras.kernels import using_kernels, using_lora_kernels
from .._keras.model import FittedKerasModel
from .._keras.remat import ExactRemat
from .._keras.substitutes import Substitute, substituted
from .._utils.devices import download
from .._utils.types import Nested, Params, Step, Tensors
from . import cudnn_rnn
from .base import Engine, EngineOutcome


@dataclass(eq=False)
class EagerEngine(Engine):
    """The forward pass, loss, metrics and backward pass of a Keras model.

    A traced fit records this engine's `forward` and `objective`, so a change to those reaches
    every engine.

    Attributes
    ----------
    nonlinearity
        The net's `predict_nonlinearity`, through which the metrics of some regressors see outputs.
    """

    plan: FitPlan
    model: FittedKerasModel
    precision: Precision
    progress: Progress
    methods: ForwardMethods
    nonlinearity: object

    def __post_init__(self) -> None:
        self.module = self.model.module
        self.survey()

    @property
    def outcome(self) -> EngineOutcome:
        return EngineOutcome("eager", self.plan.engine.eager_reason)

    # What there is to train and to measure

    def survey(self) -> None:
        """Look at the model again, which a callback may have changed."""
        self.variables = list(variables.learnable(self.module).values())
        self.has_metrics = keras_compat.has_metrics(self.module)
        self.remat = ExactRemat(self.module, self.plan)
        self.forget_weights()
        self.follow_freezing()

    def follow_freezing(self) -> None:
        """Catch up with callbacks. skorch's `Freezer` tells torch only, and not Keras."""
        for variable in self.variables:
            if variable.trainable != variable.value.requires_grad:
                variable.trainable = variable.value.requires_grad
        vars(self).pop("params", None)

    @cached_property
    def learnable(self) -> Tensors:
        return self.model.learnable()

    @cached_property
    def params(self) -> Tensors:
        """The weights that are not frozen."""
        if not self.module.trainable:
            return []
        return [param for param in self.learnable if param.requires_grad]

    def forget_weights(self) -> None:
        vars(self).pop("learnable", None)
        vars(self).pop("params", None)

    def begin_pass(self) -> None:
        self.survey()
        self.reset_metrics()

    def watch_batch(self, batch: object) -> None:
        if isinstance(batch, Batch):
            edits.watch(batch)

    def follow_edits(self, batch: object) -> None:
        if isinstance(batch, Batch):
            batch_step.follow_edits(batch, self.model)

    def before_batch(self) -> None:
        if self.plan.engine.recheck_each_batch:
            self.follow_freezing()

    # Steps

    def train_step(self, batch: Batch, options: Params) -> Step:
        with self.stepping():
            loss, y_pred = self.forward(batch, options, training=True)
            if self.is_trainable(loss):
                factors = self.loss_factors()
                objective = loss if factors == [1] else self.objective(loss, factors)
                self.precision.backward(objective, self.progress.window)
        return {"loss": loss.detach(), "y_pred": for_callbacks(y_pred)}

    def eval_step(self, batch: Batch, options: Params) -> Step:
        with torch.no_grad(), self.stepping():
            loss, y_pred = self.forward(batch, options, training=False)
        return {"loss": loss, "y_pred": for_callbacks(y_pred)}

    @contextmanager
    def around_user_step(self) -> Iterator[None]:
        with self._using_lora_kernels(), self.remat.step():
            yield

    def _using_kernels(self) -> AbstractContextManager[None]:
        return using_kernels(self.module)

    def _using_lora_kernels(self) -> AbstractContextManager[None]:
        return nullcontext() if self.plan.step.is_reference else using_lora_kernels(self.module)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Span a step, with its backward pass."""
        is_on_cpu = self.plan.step.device.type == "cpu"
        with (
            self._using_kernels() if self.plan.engine.has_kernels else self._using_lora_kernels(),
            nullcontext() if is_on_cpu else _with_safe_recurrence(self.module),
            self.remat.step(),
            self.model.fetching(),
            self.precision.safe_losses(),
        ):
            yield

    def forward(self, batch: Batch, options: Params, training: bool) -> tuple[torch.Tensor, Any]:
        """Return the loss and the model's output, and update the metrics."""
        x = batch[0]
        self.methods.set_training(training)
        with self.precision.autocast():
            y_pred = self.methods.infer(x, **options)
            loss = self.methods.get_loss(y_pred, batch.target, X=x, training=training)
        if isinstance(batch, Replacement):
            batch.output = y_pred
        if self.has_metrics and not batch.measured:  # An optimizer's closure may repeat a batch.
            self._update_metrics(batch, y_pred)
            batch.measured = True
        return loss, y_pred

    def loss_factors(self) -> list[float]:
        """Return the batch's share of its window and, if its penalties' share differs, the gap.

        Penalties are means over rows, even where the loss proper is a mean over unmasked positions.
        """
        window = self.progress.window
        if window is None:
            return [1.0]
        penalty_correction = window.row_share - window.share
        return [window.share, penalty_correction] if penalty_correction else [window.share]

    def objective(self, loss: torch.Tensor, factors: list[float] | Tensors) -> torch.Tensor:
        """Return what to differentiate, given none, the first or both of the `loss_factors`."""
        if not factors:
            return loss
        objective = loss * factors[0]
        if len(factors) > 1:
            objective = objective + losses.penalty(self.module) * factors[1]
        return objective

    def is_trainable(self, loss: torch.Tensor) -> bool:
        if self.params and not loss.requires_grad:
            raise ValueError(
                "The loss has no gradient for any trainable weight. Compute it from the model's "
                "output with differentiable Keras or torch operations, not with argmax or NumPy."
            )
        return bool(self.params)

    # Metrics

    def reset_metrics(self) -> None:
        if self.has_metrics:
            self.module.reset_metrics()

    def after_step(self, batch: Batch, step: Step) -> None:
        """Measure the output of a step that the user has written, against the rows it is for."""
        y_pred = step.get("y_pred")
        source = None
        if isinstance(batch, Batch) and batch.replacements:
            source = replacements.settle(batch, y_pred)
        if not self.has_metrics or batch.measured:
            return

        if source is not None and source.output is not None:
            y_pred = source.output
        with self.stepping():
            self._update_metrics(source or batch, y_pred)
        batch.measured = True

    def metrics(self) -> Params:
        results = scalars(self.module.get_metrics_result()) if self.has_metrics else {}
        return {name: value for name, value in results.items() if name != "loss"}

    def metric_argument_scope(self, converted: bool) -> AbstractContextManager[None]:
        """Return a scope in which each compiled metric gets the arguments that it is defined on."""
        return self.model.targets.metric_argument_scope(
            self.module,
            converted=converted,
            allow_nan=self.plan.step.allow_nan,
            nonlinearity=self.nonlinearity,
        )

    def _update_metrics(self, batch: Batch, y_pred: Any) -> None:
        targets = self.model.targets
        with torch.no_grad(), self.metric_argument_scope(converted=True):
            target, y_pred, weight = targets.for_metrics(batch.target, y_pred, batch.weight)
            weight = keras_compat.maskable(weight, y_pred)
            self.module.compute_metrics(batch[0], target, y_pred, weight)


def _with_safe_recurrence(model: keras.Model) -> AbstractContextManager[None]:
    """In a block, run the layers that may reach cuDNN through `cudnn_rnn.call_safely`."""
    substitutes = []
    for layer in keras_compat.all_layers(model):
        is_recurrent = isinstance(layer, keras.layers.RNN | keras.layers.Bidirectional)
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            is_recurrent = bool(cudnn_rnn.recurrent_modules([layer]))
        if is_recurrent:
            substitutes.append(Substitute(layer, "call", _call_with_safe_recurrence))
    return substituted(substitutes)


def _call_with_safe_recurrence(layer: keras.Layer, /, *args: object, **kwargs: object) -> object:
    return cudnn_rnn.call_safely(type(layer).call, layer, *args, **kwargs)


def for_callbacks(y_pred: Nested[torch.Tensor]) -> Nested[torch.Tensor]:
    """Detach an output and widen it to float32, since NumPy and so every scorer lacks bfloat16."""
    if isinstance(y_pred, torch.Tensor) and y_pred.dtype == torch.float32:
        return y_pred.detach()
    return convert_to_fp32(keras.tree.map_structure(torch.Tensor.detach, y_pred))


def scalars(logs: Params | None) -> Params:
    """Return Keras logs as Python numbers, or lists of them for a per-class metric."""
    flat = _flattened(logs or {})
    on_host = download(list(flat.values()))
    return {name: tensor.tolist() for name, tensor in zip(flat, on_host, strict=True)}


def _flattened(logs: Params) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    for name, value in logs.items():
        if isinstance(value, dict):
            flat.update(_flattened(value))
        else:
            flat[name] = keras.ops.convert_to_tensor(value)
    return flat
