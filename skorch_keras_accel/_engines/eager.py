"""`EagerEngine`: runs a Keras model's Python on every batch. It is the reference for the others."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import keras
import torch
from accelerate.utils import convert_to_fp32

from .._compat import keras as keras_compat
from .._data import Batch
from .._fit.setup import FitSetup
from .._keras import losses, variables
from .._keras.adapter import KerasAdapter
from .._keras.kernels import using_kernels
from .._keras.remat import ExactRemat
from .._keras.substitutes import Substitute, substituted
from .._utils.devices import download
from .._utils.types import Nested, Params, Step, Tensors
from . import cudnn_rnn
from .base import Engine


class EagerEngine(Engine):
    """The forward pass, loss, metrics and backward pass of a Keras net.

    Attributes
    ----------
    reason : str or None
        Why the fit is not traced.
    recheck_each_batch : bool
        Whether any code may change the model between two batches.
    has_kernels : bool
        Whether Keras's layers use our kernels.
    """

    def __init__(
        self,
        setup: FitSetup[KerasAdapter],
        recheck_each_batch: bool = False,
        has_kernels: bool = False,
    ) -> None:
        self.setup, self.net, self.model = setup, setup.net, setup.adapter.model
        self.reason: str | None = None
        self.recheck_each_batch, self.has_kernels = recheck_each_batch, has_kernels
        self.survey()

    @property
    def outcome(self) -> tuple[str, str | None]:
        return "eager", self.reason

    def survey(self) -> None:
        """Find out what there is to train and to measure."""
        self.variables = list(variables.learnable(self.model).values())
        self.has_metrics = keras_compat.has_metrics(self.model)
        self.remat = ExactRemat(self.model)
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
        return self.setup.adapter.learnable()

    @cached_property
    def params(self) -> Tensors:
        """The weights that are not frozen."""
        return [each for each in self.learnable if each.requires_grad and self.model.trainable]

    def forget_weights(self) -> None:
        for name in ("learnable", "params"):
            vars(self).pop(name, None)

    def begin_pass(self) -> None:
        self.survey()
        self.reset_metrics()

    def around_own_step(self) -> AbstractContextManager[None]:
        return self.remat.step()

    def before_batch(self) -> None:
        if self.recheck_each_batch:
            self.follow_freezing()

    def train_step(self, batch: Batch, options: Params) -> Step:
        with self.stepping():
            loss, y_pred = self.forward(batch, True, options)
            if self.is_trainable(loss):
                self.setup.backward(self.objective(loss, *self.factors()))
        return {"loss": loss.detach(), "y_pred": for_callbacks(y_pred)}

    def eval_step(self, batch: Batch, options: Params) -> Step:
        with torch.no_grad(), self.stepping():
            loss, y_pred = self.forward(batch, False, options)
        return {"loss": loss, "y_pred": for_callbacks(y_pred)}

    def after_step(self, batch: Batch, step: Step) -> None:
        if self.has_metrics and not batch.measured:  # The user has written the step.
            with self.stepping():
                self._measure(batch, step.get("y_pred"))

    def reset_metrics(self) -> None:
        if self.has_metrics:
            self.model.reset_metrics()

    def metrics(self) -> Params:
        results = scalars(self.model.get_metrics_result()) if self.has_metrics else {}
        return {name: value for name, value in results.items() if name != "loss"}

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Span a step, with its backward pass."""
        with ExitStack() as scopes:
            if self.has_kernels:
                scopes.enter_context(using_kernels(self.model))
            if self.setup.device.type != "cpu":
                scopes.enter_context(_with_safe_recurrence(self.model))
            scopes.enter_context(self.remat.step())
            scopes.enter_context(self.setup.adapter.fetching())
            scopes.enter_context(self.setup.precision.safe_losses())
            yield

    def forward(self, batch: Batch, training: bool, options: Params) -> tuple[torch.Tensor, Any]:
        """Return the loss and the model's output, and update the metrics."""
        self.setup.adapter.set_training(training)
        with self.setup.precision.autocast():
            y_pred = self.net.infer(batch[0], **options)
            loss = self.net.get_loss(y_pred, batch.target, X=batch[0], training=training)
        self._measure(batch, y_pred)
        return loss, y_pred

    def factors(self) -> tuple[float, ...]:
        """Return the batch's share of its window and, if its penalties' differs, by how much.

        Penalties are means over rows, even where the loss proper is a mean over unmasked positions.
        """
        if (window := self.setup.progress.window) is None:
            return (1.0,)
        extra = window.row_shares[window.position] - window.share
        return (window.share, extra) if extra else (window.share,)

    def objective(self, loss: torch.Tensor, *factors: float | torch.Tensor) -> torch.Tensor:
        """Return what to differentiate, given none, one or both of the `factors`."""
        objective = loss * factors[0] if factors else loss
        return objective + losses.penalty(self.model) * factors[1] if factors[1:] else objective

    def is_trainable(self, loss: torch.Tensor) -> bool:
        if self.params and not loss.requires_grad:
            raise ValueError(
                "The loss has no gradient for any trainable weight. Compute it from the model's "
                "output with differentiable Keras or torch operations, not with argmax or NumPy."
            )
        return bool(self.params)

    def _measure(self, batch: Batch, y_pred: Any) -> None:
        """Update the model's metrics, once per batch."""
        if self.has_metrics and not batch.measured:
            targets = self.setup.adapter.model_state.targets
            with (
                torch.no_grad(),
                targets.serving_metrics(
                    self.model,
                    converted=True,
                    allow_nan=self.net.allow_nan,
                    nonlinearity=self.net.predict_nonlinearity,
                ),
            ):
                target, y_pred, weight = targets.for_metrics(batch.target, y_pred, batch.weight)
                weight = keras_compat.maskable(weight, y_pred)
                self.model.compute_metrics(batch[0], target, y_pred, weight)
            batch.measured = True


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
    return convert_to_fp32(keras.tree.map_structure(torch.Tensor.detach, y_pred))


def scalars(logs: Params | None) -> Params:
    """Return Keras logs as Python numbers, or lists of them for a per-class metric."""
    flat = _flattened(logs or {})
    return dict(zip(flat, (each.tolist() for each in download(list(flat.values()))), strict=True))


def _flattened(logs: Params) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    for name, value in logs.items():
        is_nested = isinstance(value, dict)
        flat.update(_flattened(value) if is_nested else {name: keras.ops.convert_to_tensor(value)})
    return flat
