"""`ModelAdapter`: how the parts of a fit get at a net's modules, criteria and optimizers."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from skorch import NeuralNet
from skorch.callbacks import Callback
from torch.nn.parameter import is_lazy

from .._compat.torch import tree_leaves
from .._utils.code_pickles import TrainingData
from .._utils.history import rows_of_first_epoch
from .._utils.modules import buffer_holders, buffers_by_place, replaced
from .._utils.overrides import overrides
from .._utils.torch_settings import adopt_torch_settings, torch_settings
from .._utils.types import Device, Params, Tensors
from .accumulation import is_summed, n_rows, torch_divisor
from .finite import Finder
from .progress import NetState


@dataclass
class ModelAdapter:
    """A view of a net that trains torch modules. `KerasAdapter` is the one for a Keras model.

    It holds nothing of its own, so the net makes one whenever it needs one. This is the only
    object to which the net hands its private state and skorch's private methods.

    Attributes
    ----------
    module_names, criterion_names, optimizer_names
        The names under which skorch has registered the net's parts, such as "module".
    rebuild
        Returns the adapter of a throwaway net, whose modules were built again with another seed.
    stock
        The classes whose methods are ours or skorch's, and so no overrides.
    RECORDS
        The attributes in which a net keeps its `records`.
    """

    net: NeuralNet
    state: NetState
    module_names: list[str]
    criterion_names: list[str]
    optimizer_names: list[str]
    set_training: Callable[[bool], None]
    step_optimizers: Callable[[Callable[[], torch.Tensor] | None], None]
    zero_grad: Callable[[], None]
    rebuild: Callable[[], "ModelAdapter"]
    stock: tuple[type, ...] = field(kw_only=True)

    can_shard: ClassVar[bool] = False
    can_be_placed_by_hand: ClassVar[bool] = True
    RECORDS: ClassVar = ("_net_state", "_model_state")

    def overridden(self, methods: Iterable[str]) -> list[str]:
        """Return those of the net's methods that the user has replaced."""
        return [name for name in methods if overrides(self.net, name, *self.stock)]

    def records(self) -> list[object]:
        """Return the private records of the net, which a rollback restores."""
        return [self.state]

    def ignoring_distribution(self) -> AbstractContextManager[object]:
        """Return a scope in which no global setting shards the weights that are created."""
        return nullcontext()

    # Parts and their tensors

    def part_names(self) -> list[str]:
        return [*self.module_names, *self.criterion_names, *self.optimizer_names]

    def part(self, name: str) -> Any:
        """Return the object whose `state_dict` stands for a part. It is empty if there is none."""
        part = getattr(self.net, name + "_")
        return _uncompiled(part) if hasattr(part, "state_dict") else torch.nn.Module()

    def part_in_files(self, name: str) -> Any:
        """Return what stands for a part in skorch's files, or None if that is the part itself."""
        return None

    def torch_modules(self) -> list[torch.nn.Module]:
        names = self.module_names + self.criterion_names
        parts = (getattr(self.net, name + "_", None) for name in names)
        return [part for part in parts if isinstance(part, torch.nn.Module)]

    def optimizers(self) -> list[Any]:
        return [getattr(self.net, name + "_", None) for name in self.optimizer_names]

    def learnable(self) -> Tensors:
        return [param for _, param in self.net.get_all_learnable_params()]

    def weights(self) -> Tensors:
        """Return the tensors that count for the size of the model."""
        return [each for each in self.learnable() if not is_lazy(each)]

    def buffers(self) -> Tensors:
        """Return the state that is not learnt from gradients, such as batch-norm statistics."""
        return [buffer for module in self.torch_modules() for buffer in module.buffers()]

    def buffer_finder(self) -> Finder:
        """Return a quick function that finds the buffers, even after a step has replaced one."""
        return partial(buffers_by_place, buffer_holders(self.torch_modules()))

    def optimized(self) -> Tensors:
        """Return the parameters that the optimizers have, each once."""
        groups = (group for each in self.optimizers() for group in each.param_groups)
        return list({param: None for group in groups for param in group["params"]})

    def trained_tensors(self) -> dict[Hashable, torch.Tensor]:
        """Return the tensors that an update changes, beside a torch optimizer's own state."""
        return {id(p): p for p in self.optimized() if p.requires_grad and not is_lazy(p)}

    def is_constrained(self) -> bool:
        """Tell whether code other than the optimizers changes the weights in an update."""
        return False

    # Device and precision

    def scoped_device(self) -> str | None:
        """Return the device that a block around the caller asks for, if any."""
        return None

    def default_device(self) -> str | None:
        """Return the device that the environment names for this kind of model, if any."""
        return None

    def own_device(self) -> Device | None:
        """Return where the model is if accelerate places nothing."""
        weights = (each for module in self.torch_modules() for each in module.parameters())
        return next((each.device for each in weights), None)

    def move_to(self, device: torch.device) -> None:
        """Move what a prediction needs."""
        for module in self.torch_modules():
            module.to(device)

    def move_training_state(self) -> None:
        """Move what only training needs, such as the optimizers' state, to the weights' device."""
        for optimizer in self.optimizers():
            if isinstance(optimizer, torch.optim.Optimizer) and _is_left_behind(optimizer):
                optimizer.load_state_dict(optimizer.state_dict())  # Follows the parameters.

    def initial_scaler(self, precision: str, of_accelerator: dict[str, Params]) -> Params:
        """Return the state that a new GradScaler starts from. It is empty if none is needed."""
        fallback = torch.amp.GradScaler("cpu").state_dict() if precision == "fp16" else {}
        return of_accelerator.get(precision, fallback)

    # Training

    def building(self) -> AbstractContextManager[object]:
        """Return the scope in which new modules are built."""
        return nullcontext()

    def training(self, device: torch.device) -> AbstractContextManager[object]:
        """Return the scope in which a fit runs."""
        return nullcontext()

    def evaluating(self, device: torch.device) -> AbstractContextManager[object]:
        """Return the scope of validation steps outside a fit."""
        return nullcontext()

    def begin_epoch(self) -> None:
        """Called once the global generators have been seeded for an epoch."""

    def begin_pass(self, training: bool) -> None:
        """Called before the training batches of an epoch, and before its validation batches."""

    def as_batch(self, batch: Any, training: bool = False) -> Any:
        """Return a batch in the form that the net's step methods take."""
        return batch

    def loss_divisor(self, batch: Any) -> float | None:
        """Return what the loss of a batch is divided by, or None if it is a sum."""
        criteria = [_uncompiled(getattr(self.net, name + "_")) for name in self.criterion_names]
        if is_summed(criteria):
            return None
        divisor = torch_divisor(criteria[0], batch[1]) if len(criteria) == 1 else None
        return n_rows(batch) if divisor is None else divisor

    def counts_rows(self) -> bool:
        """Tell whether `loss_divisor` is sure to be the number of rows."""
        return False

    def own_accuracy(self) -> Callable[..., float] | None:
        """Return what replaces scikit-learn's accuracy, if that does not apply to the labels."""
        return None

    def rising_metrics(self) -> list[str]:
        """Return the names of the model's own metrics that are better the higher they are."""
        return []

    def wants_stop(self, training: bool = True) -> bool:
        """Tell whether a callback has told the model to stop training, or to stop validating."""
        return False

    def for_callback(self, callback: Callback) -> Callback:
        """Return a callback as it should be called at the end of an epoch or a fit."""
        return callback

    # Several processes

    def check_shareable(self) -> None:
        """Refuse a model that cannot train on several processes."""
        if any(map(is_lazy, [*self.learnable(), *self.buffers()])):
            raise ValueError(
                "A lazy module cannot train on several processes, as each would draw its own "
                "weights. Give it its sizes."
            )

    def process_settings(self) -> list[Callable[[], object]]:
        """Return functions that give a new process the global settings of this one."""
        return [partial(adopt_torch_settings, torch_settings())]

    def after_broadcast(self) -> None:
        """Called when the tensors have been overwritten with those of the first process."""

    def own_randomness(self, place: int) -> AbstractContextManager[object]:
        """Return a scope in which seeded layers draw differently for each part of a batch."""
        return nullcontext()

    def using_moments(self, moments: Callable[..., Tensors]) -> AbstractContextManager[object]:
        """Return a scope in which batch norms that are not torch's take their statistics so."""
        return nullcontext()

    def combining_updates(self, combine: Callable[..., Any]) -> AbstractContextManager[object]:
        """Return a scope in which the gradients of the model's own updates go through `combine`."""
        return nullcontext()

    def all_modules(self) -> list[torch.nn.Module]:
        """Return the modules that hold all torch layers, also those inside a Keras model."""
        return self.torch_modules()

    def penalty(self) -> float:
        """Return the part of the last step's loss that is not a sum over its rows."""
        return 0.0

    def metric_totals(self) -> Tensors:
        """Return the sums that the model's metrics keep over an epoch."""
        return []

    def read_metrics_from(self, totals: Tensors, read: Callable[[], Params]) -> Params:
        """Call `read` as if the model's metrics had other sums."""
        return read()

    # A copy that accelerate has prepared

    def as_module(self, mode: str) -> torch.nn.Module:
        """Return one torch module that has all trained weights, for a mode of accelerate."""
        return self.net.module_

    def using_copy(self, prepared: torch.nn.Module) -> AbstractContextManager[object]:
        """Return a scope in which the net computes with a prepared copy of `as_module`."""
        return replaced(self.net, module_=prepared)

    # Storing

    def check_storable(self) -> None:
        """Raise if the training state cannot be saved or loaded."""

    def layout(self) -> Params:
        """Return what must be the same in a net that takes this one's state, beside shapes."""
        optimizers = (getattr(each, "inner", each) for each in self.optimizers())
        modules = [m for m in map(self.part, self.module_names) if isinstance(m, torch.nn.Module)]
        leaves = (m for each in modules for m in each.modules() if not list(m.children()))
        kinds = (type(each).__name__.removeprefix("Lazy") for each in leaves)
        return {
            "parts": sorted(self.part_names()),
            "optimizers": [type(each).__name__ for each in optimizers],
            **{f"torch module {index}": kind for index, kind in enumerate(kinds)},
        }

    def training_data(self) -> TrainingData:
        """Describe the data of the last fit, so that a pickle can leave them out."""
        return TrainingData(rows_of_first_epoch(self.net.history))

    def settings_of_parts(self) -> object:
        """Return what the user may have changed in the built parts, beside values of tensors."""
        layers = [layer for module in self.torch_modules() for layer in module.modules()]
        numbers = [
            {k: v for k, v in vars(layer).items() if type(v) in (int, float)} for layer in layers
        ]
        return [self.layout(), numbers, [param.requires_grad for param in self.learnable()]]

    def datasets_in(self, arguments: tuple[Any, ...]) -> list[object]:
        """Return the datasets that a fit reads, given the data that it was called with."""
        return [self.net.get_dataset(*arguments)]

    def further_state(self) -> Params:
        """Return the entries of the training state that only this kind of model has."""
        return {}

    def after_loading(self) -> None:
        """Called when `load_params` has replaced parts of the net."""

    def load_further_state(self, state: Params) -> None:
        """Take on the entries from `further_state`."""

    def describe(self, facts: dict[str, str]) -> dict[str, str]:
        """Add what only this kind of model has to the facts that a notebook shows."""
        return facts

    def hashable(self, value: object) -> object:
        """Return what stands for a value in a hash of the net's settings or data."""
        return value


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an optimizer's `step` must be given a closure, as that of LBFGS must."""
    return _requires_closure(type(optimizer).step)


@functools.lru_cache(64)
def _requires_closure(step: Callable[..., object]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _is_left_behind(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an optimizer has state on another device than the weight that it is for."""
    found = ((p, each) for p, state in optimizer.state.items() for each in tree_leaves(state))
    return any(isinstance(each, torch.Tensor) and each.device != p.device for p, each in found)


def _uncompiled(part: object) -> object:
    return getattr(part, "_orig_mod", part)
