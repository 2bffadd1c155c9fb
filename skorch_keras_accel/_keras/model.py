"""`FittedKerasModel`: what the fit of a Keras net produces."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import keras
import torch

from .. import _targets
from .._callbacks.directions import ACCURACY
from .._compat import keras as keras_compat
from .._data import Batch, leaves
from .._data.inputs import InputSpec
from .._fit.model import FittedModel
from .._fit.savepoint import Finder
from .._utils.devices import CPU
from .._utils.modules import buffer_holders, buffers_by_place
from .._utils.overrides import overrides
from .._utils.types import Params, Recipe, Tensors
from . import compiling, constants, losses, offload, probe, variables
from .model_optimizers import optimizers_of
from .optimizer import KerasOptimizer, unwrapped
from .quantized import quantized_weights
from .sources import Source


class Structure(NamedTuple):
    """What a model consisted of when the net last looked."""

    layers: list[tuple[keras.Layer, object]]
    learnable: list[keras.Variable]

    @classmethod
    def of(cls, model: keras.Model) -> "Structure":
        return cls(cls._layers_and_activations(model), list(variables.learnable(model).values()))

    def matches(self, model: keras.Model) -> bool:
        """Tell quickly whether a model still has the same layers, with the same activations."""
        return self.layers == self._layers_and_activations(model)

    @staticmethod
    def _layers_and_activations(model: keras.Model) -> list[tuple[keras.Layer, object]]:
        layers = keras_compat.direct_layers(model)
        return [(layer, vars(layer).get("activation")) for layer in layers]


@dataclass(eq=False)
class FittedKerasModel(FittedModel):
    """A Keras model as `module`, with what it was built for. Other parts may be torch modules.

    Attributes
    ----------
    inputs
        What X was like, and how it reaches the model.
    targets
        How y becomes the target of the loss, and back: a `Targets`, once the net has seen data.
    recipe
        The call that made the model, if repeating it is safe.
    compiled_with
        What the model was compiled with before the net's parameters were applied.
    initial_numbers
        The layers' first numeric attributes.
    masks_output
        Whether the model's output carries a Keras mask.
    is_new
        Whether the model has yet to be adapted to its training rows.
    outdated
        What to build again before it is next used; see `changes.py`.
    overruled
        The parameters that a later `module_.compile` has replaced.
    structure, sources
        The model's layers at the last look, and the user's layers of which it has copies. These
        and the fields below are not stored.
    group_options
        For each parameter group of a torch optimizer, the options that it was given of its own.
    uses_other_device
        Whether the model or the loss uses a tensor of the user's that is on another device.
    training
        The `training` argument of the model's next call.
    batch_in_step
        The batch that a step method is working on, whose sample weights `get_loss` needs.
    predictor
        The `Predictor` of the model, once it has predicted since its last fit.
    """

    inputs: InputSpec = field(default_factory=InputSpec)
    targets: Any = None
    recipe: Recipe | None = None
    compiled_with: Params = field(default_factory=dict)
    initial_numbers: list[Params] = field(default_factory=list)
    masks_output: bool = False
    is_new: bool = False
    outdated: frozenset[str] = frozenset()
    overruled: frozenset[str] = frozenset()
    structure: Structure = field(default_factory=lambda: Structure([], []))
    sources: list[Source] = field(default_factory=list)
    group_options: list[set[str]] = field(default_factory=list)
    uses_other_device: bool = False
    training: bool = False
    batch_in_step: Batch | None = None
    predictor: Any = None

    can_shard: ClassVar[bool] = True
    can_be_placed_by_hand: ClassVar[bool] = False

    def has_own(self, method: str) -> bool:
        """Tell whether the model has replaced a method of `keras.Model`."""
        return overrides(self.module, method, keras.Model)

    # Parts and their tensors

    def torch_modules(self) -> list[torch.nn.Module]:
        return [module for module in super().torch_modules() if module is not self.module]

    def torch_params(self) -> list[tuple[str, torch.Tensor]]:
        """Return the parameters of torch criteria and modules, which Keras cannot train."""
        modules = filter(compiling.is_torch_criterion, self.torch_modules())
        return [named for module in modules for named in module.named_parameters()]

    def weights(self) -> Tensors:
        return list(map(variables.tensor_of, self.module.weights))

    def learnable(self) -> Tensors:
        params = list(map(variables.tensor_of, variables.learnable(self.module).values()))
        params += [param for _, param in self.torch_params()]
        if not isinstance(self.optimizer, KerasOptimizer) or len(self.parts.optimizers) > 1:
            # A subclass of the net may have given a torch optimizer tensors that no module has.
            known = {id(param) for param in params}
            params += [param for param in self.optimized() if id(param) not in known]
        return params

    def trained_tensors(self) -> dict[Hashable, torch.Tensor]:
        if isinstance(self.optimizer, KerasOptimizer):
            self.optimizer.prepare()  # So that a savepoint has the initial state too.
        return super().trained_tensors() | {id(slot): slot for slot in self._optimizer_slots()}

    def _optimizer_slots(self) -> Tensors:
        slots: Tensors = []
        for optimizer in optimizers_of(self.module):
            if isinstance(optimizer, keras.Optimizer):
                slots += [variable.value for variable in optimizer.variables]
        return slots

    def torch_optimizers(self) -> list[torch.optim.Optimizer]:
        held = optimizers_of(self.module)
        of_torch = [optimizer for optimizer in held if not isinstance(optimizer, keras.Optimizer)]
        return [*super().torch_optimizers(), *of_torch]

    def buffers(self) -> Tensors:
        learnable = {id(param) for param in self.learnable()}
        others = [
            tensor for tensor in variables.tensors(self.module) if id(tensor) not in learnable
        ]
        return [*others, *super().buffers()]

    def changing_buffers(self) -> Tensors:
        constant = {id(variables.tensor_of(weight)) for weight in quantized_weights(self.module)}
        return [buffer for buffer in self.buffers() if id(buffer) not in constant]

    def buffer_finder(self) -> Finder:
        skipped = {id(variable) for variable in variables.learnable(self.module).values()}
        skipped |= {id(variable) for variable in quantized_weights(self.module)}
        others: dict[Hashable, torch.Tensor] = {
            id(variable): variable.value
            for variable in self.module.variables
            if id(variable) not in skipped
        }
        holders = buffer_holders([*keras_compat.all_layers(self.module), *self.torch_modules()])
        return lambda: others | buffers_by_place(holders)

    def metric_totals(self) -> Tensors:
        return [variable.value for variable in self.module.metrics_variables]

    def is_constrained(self) -> bool:
        return any(variable.constraint is not None for variable in self.module.variables)

    # Device and precision

    def scoped_device(self) -> str | None:
        return keras_compat.scoped_device()

    def default_device(self) -> str | None:
        return os.getenv("KERAS_TORCH_DEVICE")

    def own_device(self) -> str:
        return keras_compat.current_device()

    def move_to(self, device: torch.device) -> None:
        if offload.is_offloaded(self.module):  # Keras's operations fetch each weight they need.
            return
        variables.move([*variables.tensors(self.module), *self._metric_tensors()], device)
        super().move_to(device)
        with keras.device(str(device)):
            variables.refresh_copies(self.module)
        self._move_constants(device)

    def _move_constants(self, device: torch.device) -> None:
        self.uses_other_device = constants.move((self.module, self.criterion), device)

    def _metric_tensors(self) -> Tensors:
        """Return the metrics' variables. The model lists compiled ones only after a step."""
        tensors = self.metric_totals()
        for metric in keras.tree.flatten(self.compiled_metrics()):
            if isinstance(metric, keras.Metric):
                tensors += [variable.value for variable in metric.variables]
        return tensors

    def move_training_state(self) -> None:
        weights = self.weights()
        device = weights[0].device if weights else self.placed_on or CPU
        variables.move([slot for slot in self._optimizer_slots() if slot.device != device], device)
        super().move_training_state()

    def fetching(self) -> AbstractContextManager[object]:
        """Return a scope in which the model and its loss can use tensors on another device."""
        return constants.CopyAcrossDevices() if self.uses_other_device else nullcontext()

    def initial_scaler(self, precision: str, accelerator_scalers: dict[str, Params]) -> Params:
        """Do the loss scaling that Keras would, with a GradScaler."""
        if not self.has_own("train_step"):
            optimizer = self.module.optimizer
            if optimizer is not unwrapped(optimizer):  # It is a `LossScaleOptimizer`.
                scaler = torch.amp.GradScaler(
                    "cpu", optimizer.initial_scale, growth_interval=optimizer.dynamic_growth_steps
                )
                return scaler.state_dict()
            if self.module.dtype_policy.name == "mixed_float16":
                precision = "fp16"
        return super().initial_scaler(precision, accelerator_scalers)

    # Building and training

    @contextmanager
    def building(self) -> Iterator[None]:
        # A model is built on the CPU, so that a seed gives the same weights for every device.
        with keras.device("cpu"), keras_compat.own_seed_generator(), constants.adopting():
            yield

    @contextmanager
    def computing(self, device: torch.device, is_fit: bool) -> Iterator[None]:
        if is_fit:
            self.module.stop_training = False
            self.predictor = None
            self._move_constants(device)  # The user may have replaced one since the last call.
        with (
            keras.device(str(device)),
            keras_compat.own_seed_generator(),
            keras_compat.own_call_context(),
            keras_compat.without_collectives(self.module),  # A strategy does all communicating.
        ):
            yield

    def begin_epoch(self) -> None:
        keras_compat.reset_seed_generator()

    def begin_pass(self, training: bool) -> None:
        self.module.train(training)  # As Keras does, whatever a callback has made of the flags.
        vars(self.module)["stop_evaluating"] = False

    def wants_stop(self, training: bool = True) -> bool:
        return bool(vars(self.module).get("stop_training" if training else "stop_evaluating"))

    def loss_divisor(self, batch: Batch) -> float | None:
        counted = self.targets.counted_mask(batch.target)

        def masks() -> Tensors:
            of_output = probe.masks(probe.trial(self.module, batch[0])) if self.masks_output else []
            return [*of_output, *leaves(counted)]

        return losses.divisor(self.criterion, batch, masks)

    def counts_rows(self) -> bool:
        has_masks = self.masks_output or getattr(self.targets, "ignored", None) is not None
        return not has_masks and losses.counts_rows(self.criterion)

    # What callbacks need

    def module_state(self) -> variables.PositionalState:
        return variables.PositionalState(self.module)

    def own_accuracy(self) -> Callable[..., float] | None:
        is_special = isinstance(self.targets, _targets.Labels) and not self.targets.is_one_per_row()
        return self.targets.accuracy if is_special else None

    def compiled_metrics(self) -> list[object]:
        """Return the `metrics` and the `weighted_metrics` that the model is compiled with."""
        arguments = keras_compat.compile_arguments(self.module)
        return [arguments.get("metrics"), arguments.get("weighted_metrics")]

    def rising_metrics(self) -> list[str]:
        metrics = _targets.metrics.by_name(self.compiled_metrics())
        rising = [name for name, metric in metrics.items() if keras_compat.should_rise(metric)]
        return self.as_logged([*ACCURACY, *rising])

    def as_logged(self, scores: list[str]) -> list[str]:
        """Return the names of scores, also as Keras logs them for each of several outputs."""
        if type(self.targets.output) is dict:
            output_names = list(self.targets.output)
        else:
            output_names = getattr(self.module, "output_names", [])
        return [*scores, *(f"{name}_{score}" for name in output_names for score in scores)]
