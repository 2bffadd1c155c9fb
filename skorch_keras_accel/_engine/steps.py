"""The training and validation steps of one fit, on either engine."""

from collections.abc import Hashable
from functools import partial
from typing import Any, NamedTuple

import keras
import torch
from accelerate.utils import convert_to_fp32
from torch.autograd.graph import get_gradient_edge

from .._compat import keras as keras_compat
from .._data.arrays import leaves
from .._data.loading import Batch
from .._keras import losses, variables
from .._keras.optimizer import KerasOptimizer
from .._runtime import Runtime, Step
from .graph import Replay
from .run import Run
from .tracer import Tracer


class Outputs(NamedTuple):
    """What a recorded step returns after its loss: gradients, then the model's output."""

    #: The position in `Engine.params` that each gradient is for.
    trained: list[int]
    structure: Any

    @classmethod
    def of(cls, trained: list[int], y_pred: Any) -> "Outputs":
        nested = keras.tree.is_nested(y_pred)
        return cls(trained, keras.tree.map_structure(lambda _: 0, y_pred) if nested else None)

    def pack(self, tensors: list[torch.Tensor]) -> Any:
        if self.structure is None:
            return tensors[0]
        return keras.tree.pack_sequence_as(self.structure, tensors)


class Engine:
    """Runs a net's forward pass, loss and backward pass, through the tracer where it has one."""

    def __init__(self, net: Any, runtime: Runtime, tracer: Tracer | None = None) -> None:
        self.net, self.model, self.runtime, self.tracer = net, net.module_, runtime, tracer
        self.variables: list[Any] = []
        self.params: list[torch.Tensor] = []
        self.has_metrics = False
        #: Whether anything may change the model between two batches.
        self.vigilant = False
        #: Whether any step was made in a stack, or else why none was.
        self.stacked = False
        self.unstacked_because = "it had too few steps"
        self.survey()

    def survey(self) -> None:
        """Find out what there is to train and to measure."""
        guards = None if self.tracer is None else self.tracer.guards
        if guards is not None and guards.change() is None:
            return
        self.variables = list(variables.learnable(self.model).values())
        self.learnable = [param for _, param in self.net.get_all_learnable_params()]
        self.has_metrics = keras_compat.has_metrics(self.model)
        self.refresh()

    @property
    def has_user_code(self) -> bool:
        """Whether the traced step runs code of the user's, which may read anything."""
        guards = None if self.tracer is None else self.tracer.guards
        return guards is not None and guards.has_user_code

    def refresh(self) -> None:
        """Catch up with whatever a callback has frozen or changed."""
        for variable in self.variables:
            # skorch's Freezer tells torch only.
            if variable.trainable != variable.value.requires_grad:
                variable.trainable = variable.value.requires_grad
        self.params = [p for p in self.learnable if p.requires_grad and self.model.trainable]
        if self.tracer is not None:
            self.tracer.check()

    def train(self, batch: Batch, options: dict[str, Any]) -> Step:
        """Add the gradient of a batch to the parameters' `.grad`."""
        runtime, window = self.runtime, self.runtime.window
        share = 1.0 if window is None else window.share
        # Penalties are means over rows even where the loss proper is not.
        extra = 0.0 if window is None else window.row_shares[window.position] - share
        if self.tracer is not None and self.tracer.obstacle is None:
            factors = []
            if share != 1 or extra or runtime.scaler is not None:
                numbers = (share, extra) if extra else (share,)
                factors = [runtime.scale(torch.tensor(n, device=runtime.device)) for n in numbers]
            if (traced := self._traced(batch, True, factors, options)) is not None:
                return traced
        loss, y_pred = self._forward(batch, True, options)
        if self._is_trainable(loss):
            runtime.backward(self._objective(loss, *((share, extra) if extra else (share,))))
        return {"loss": loss.detach(), "y_pred": _for_callbacks(y_pred)}

    def validate(self, batch: Batch, options: dict[str, Any]) -> Step:
        with torch.no_grad():
            if self.tracer is not None and (traced := self._traced(batch, False, [], options)):
                return traced
            loss, y_pred = self._forward(batch, False, options)
        return {"loss": loss, "y_pred": _for_callbacks(y_pred)}

    def runs(self, block: Batch, size: int, wants_outputs: bool) -> list[Run]:
        """Return the training on a block's full batches and its short one, if it is traced."""
        assert self.tracer is not None
        if any(param.grad is not None for param in self.learnable):
            return []
        self.net._set_training(True)
        inputs, runs = leaves([block[0], block.target, block.weight]), []
        count = len(inputs[0]) // size
        full = [each[: count * size].view(count, size, *each.shape[1:]) for each in inputs]
        short = [each[None, count * size :] for each in inputs]
        for data in (full, short):
            if data[0].shape[:2].numel():
                replay = self.tracer.settled(self._kind(block, True, 0), [each[0] for each in data])
                if replay is None:
                    break
                runs.append(self._run(replay, data, wants_outputs))
        return runs

    def _run(self, replay: Replay, data: list[torch.Tensor], wants_outputs: bool) -> Run:
        net, params = self.net, [self.params[position] for position in replay.program.note.trained]
        fused = net.optimizer_.fused(params) if isinstance(net.optimizer_, KerasOptimizer) else None

        def update(gradients: list[torch.Tensor]) -> None:
            if fused is not None:
                with torch.no_grad():
                    return fused(gradients)
            for param, gradient in zip(params, gradients, strict=True):
                param.grad = gradient
            with keras.device(str(self.runtime.device)):  # A stack calls from outside the fit.
                net._step_optimizer(None)
            net._zero_grad_optimizer()

        bare = fused if fused is not None and fused.is_bare() else None
        # A bare update counts its steps afterwards, and in a stack it works on copies of its state.
        if bare is not None and self.has_user_code:
            state = {each.value.data_ptr() for each in net.optimizer_.optimizer.variables}
            bare = bare if state.isdisjoint(each.data_ptr() for each in replay.variables) else None
        return Run(replay, data, params, update, bare, [] if wants_outputs else None)

    def measure(self, batch: Batch, y_pred: Any) -> None:
        """Update the model's metrics, once per batch."""
        if self.has_metrics and not batch.measured:
            with torch.no_grad():
                target, y_pred = self.net._targets.for_metrics(batch.target, y_pred)
                weight = keras_compat.maskable(batch.weight, y_pred)
                with self.net._targets.serving_metrics(self.model, converted=True):
                    self.model.compute_metrics(batch[0], target, y_pred, weight)
            batch.measured = True

    def _forward(self, batch: Batch, training: bool, options: dict[str, Any]) -> tuple[Any, Any]:
        net = self.net
        net._set_training(training)
        with self.runtime.autocast():
            y_pred = net.infer(batch[0], **options)
            loss = net.get_loss(y_pred, batch.target, X=batch[0], training=training)
        self.measure(batch, y_pred)
        return loss, y_pred

    def _is_trainable(self, loss: torch.Tensor) -> bool:
        if self.params and not loss.requires_grad:
            raise ValueError(
                "The loss has no gradient for any trainable weight. Compute it from the model's "
                "output with differentiable Keras or torch operations, not with argmax or NumPy."
            )
        return bool(self.params)

    def _objective(self, loss: Any, share: Any = None, extra: Any = None) -> Any:
        objective = loss if share is None else loss * share
        return objective if extra is None else objective + losses.penalty(self.model) * extra

    def _traced(
        self, batch: Batch, training: bool, factors: list[torch.Tensor], options: dict[str, Any]
    ) -> Step | None:
        assert self.tracer is not None
        step = partial(self._step, batch, training, factors, options)
        data = [batch[0], batch.target, batch.weight, factors]
        self.net._set_training(training)
        with self.runtime.no_autocast():  # A recording has its casts in it already.
            result = self.tracer.run(self._kind(batch, training, len(factors)), step, data)
        if result is None:
            return None
        batch.measured = True
        (loss, *rest), note = result
        for position, gradient in zip(note.trained, rest, strict=False):
            param = self.params[position]
            param.grad = gradient if param.grad is None else param.grad.add_(gradient)
        return {"loss": loss, "y_pred": note.pack(rest[len(note.trained) :])}

    def _kind(self, batch: Batch, training: bool, n_factors: int) -> Hashable:
        return training, self.has_metrics and not batch.measured, batch.weight is None, n_factors

    def _step(
        self, batch: Batch, training: bool, factors: list[torch.Tensor], options: dict[str, Any]
    ) -> tuple[list[torch.Tensor], Outputs]:
        """The step as it is recorded: it returns the gradients instead of storing them."""
        loss, y_pred = self._forward(batch, training, options)
        gradients = {}
        if training and self._is_trainable(loss):
            objective = self._objective(loss, *factors)
            # Given tensors, `grad` would hide the Python of a custom backward from the recorder.
            start, *ends = map(get_gradient_edge, (objective, *self.params))
            with self.runtime.no_autocast():
                seed = torch.ones_like(objective)
                found = torch.autograd.grad([start], ends, [seed], allow_unused=True)
            gradients = {position: each for position, each in enumerate(found) if each is not None}
        y_pred = _for_callbacks(y_pred)
        outputs = [loss, *gradients.values(), *keras.tree.flatten(y_pred)]
        return outputs, Outputs.of(list(gradients), y_pred)


def _for_callbacks(y_pred: Any) -> Any:
    """NumPy, and so every scorer, knows no bfloat16."""
    return convert_to_fp32(keras.tree.map_structure(torch.Tensor.detach, y_pred))
