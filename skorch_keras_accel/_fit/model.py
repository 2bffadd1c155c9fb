"""`FittedModel`: what a fit produces. It knows nothing of the net that owns it."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch.nn.parameter import is_lazy

from .._compat.torch import tree_leaves, uncompiled
from .._utils import disk
from .._utils.modules import buffer_holders, buffers_by_place
from .._utils.types import Device, Params, Tensors
from .accumulation import is_summed, n_rows, torch_divisor
from .savepoint import Finder


@dataclass(frozen=True)
class Parts:
    """A net's modules, criteria and optimizers, by the names under which skorch registers them.

    These are the objects behind attributes such as `module_`. One that is not built yet is None.
    """

    modules: Params = field(default_factory=dict)
    criteria: Params = field(default_factory=dict)
    optimizers: Params = field(default_factory=dict)

    def by_name(self) -> Params:
        return self.modules | self.criteria | self.optimizers


@dataclass(eq=False)
class FittedModel:
    """The torch modules of a net, with their criteria, their optimizers and their device.

    `FittedKerasModel` is the form for a Keras model. A rollback restores the fields from a shallow
    copy, so they are replaced and never changed in place.

    Attributes
    ----------
    parts
        The net replaces them whenever an attribute such as `module_` is assigned.
    seed
        The seed that was drawn when the net was initialized. A numeric `random_state` wins over it.
    placed_on
        The device that the modules are known to be on.
    accelerator_defaults
        The settings of an accelerator that the net has left behind in a pickle.
    callback_states
        The states that callbacks get back after `on_train_begin`, which resets them.
    n_updates
        Counts the updates of finished fits, so that a rollback can tell whether a call has trained.
    left_out
        While a state is made without some frozen weights, the digests of those by their names.
    """

    parts: Parts = field(default_factory=Parts)
    seed: int | None = None
    placed_on: torch.device | None = None
    accelerator_defaults: Params = field(default_factory=dict)
    callback_states: dict[str, Params] = field(default_factory=dict)
    n_updates: int = 0
    left_out: dict[str, str] = field(default_factory=dict)

    #: Whether the package shards this kind of model itself, rather than through accelerate.
    can_shard: ClassVar[bool] = False
    #: Whether the user may move this kind of model, under `Accelerator(device_placement=False)`.
    can_be_placed_by_hand: ClassVar[bool] = True

    # Parts and their tensors

    @property
    def module(self) -> Any:
        return self.parts.modules.get("module")

    @property
    def criterion(self) -> Any:
        return self.parts.criteria.get("criterion")

    @property
    def optimizer(self) -> Any:
        return self.parts.optimizers.get("optimizer")

    def optimizers(self) -> list[Any]:
        return list(self.parts.optimizers.values())

    def torch_modules(self) -> list[torch.nn.Module]:
        """Return the modules and criteria that are plain torch modules."""
        candidates = [*self.parts.modules.values(), *self.parts.criteria.values()]
        return [part for part in candidates if isinstance(part, torch.nn.Module)]

    def weights(self) -> Tensors:
        """Return the tensors that count for the size of the model."""
        return [param for param in self.learnable() if not is_lazy(param)]

    def is_on_disk(self) -> bool:
        """Tell whether weights are mapped from files, as those of a large sharded model are."""
        return any(map(disk.is_on_disk, self.weights()))

    def learnable(self) -> Tensors:
        """Return the parameters that train unless they are frozen, each once."""
        of_modules = [param for module in self.torch_modules() for param in module.parameters()]
        # A subclass of the net may have given an optimizer tensors that no module has.
        return list(dict.fromkeys([*of_modules, *self.optimized()]))

    def optimized(self) -> Tensors:
        """Return the parameters that the optimizers have, each once."""
        params: Tensors = []
        for optimizer in self.optimizers():
            if optimizer is not None:  # A net that is trimmed for prediction has none.
                for group in optimizer.param_groups:
                    params += group["params"]
        return list(dict.fromkeys(params))

    def torch_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimizers whose `state` must follow the weights."""
        return [
            optimizer
            for optimizer in self.optimizers()
            if isinstance(optimizer, torch.optim.Optimizer)
        ]

    def trained_tensors(self) -> dict[Hashable, torch.Tensor]:
        """Return the tensors that an update changes, beside a torch optimizer's own state."""
        trained = [param for param in self.optimized() if param.requires_grad]
        return {id(param): param for param in trained if not is_lazy(param)}

    def buffers(self) -> Tensors:
        """Return the state that is not learnt from gradients, such as batch-norm statistics."""
        return [buffer for module in self.torch_modules() for buffer in module.buffers()]

    def changing_buffers(self) -> Tensors:
        """Return the buffers that a step may change."""
        return self.buffers()

    def buffer_finder(self) -> Finder:
        """Return a quick function that finds the changing buffers, even if a step replaces one."""
        return partial(buffers_by_place, buffer_holders(self.torch_modules()))

    def metric_totals(self) -> Tensors:
        """Return the sums that the model's own metrics keep over an epoch."""
        return []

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
        for module in self.torch_modules():
            first_param = next(module.parameters(), None)
            if first_param is not None:
                return first_param.device
        return None

    def move_to(self, device: torch.device) -> None:
        """Move what a prediction needs."""
        for module in self.torch_modules():
            module.to(device)

    def move_training_state(self) -> None:
        """Move what only training needs, such as the optimizers' state, to the weights' device."""
        for optimizer in self.torch_optimizers():
            if _has_state_elsewhere(optimizer):
                # Loading a state puts each of its tensors on the device of its parameter.
                optimizer.load_state_dict(optimizer.state_dict())

    def initial_scaler(self, precision: str, accelerator_scalers: dict[str, Params]) -> Params:
        """Return the state that a new GradScaler starts from. It is empty if none is needed."""
        if precision in accelerator_scalers:
            return accelerator_scalers[precision]
        return torch.amp.GradScaler("cpu").state_dict() if precision == "fp16" else {}

    # Building and training

    def building(self) -> AbstractContextManager[object]:
        """Return the scope in which new modules are built."""
        return nullcontext()

    def computing(self, device: torch.device, is_fit: bool) -> AbstractContextManager[object]:
        """Return the scope of a whole fit, or of the steps of `evaluate`."""
        return nullcontext()

    def begin_epoch(self) -> None:
        """Reset the model's own generators, once the global ones are seeded for an epoch."""

    def begin_pass(self, training: bool) -> None:
        """Reset the model's own flags for the training or the validation batches of an epoch."""

    def wants_stop(self, training: bool = True) -> bool:
        """Tell whether a callback has told the model to stop training, or to stop validating."""
        return False

    def loss_divisor(self, batch: Any) -> float | None:
        """Return what the loss of a batch is divided by, or None if it is a sum."""
        criteria = [uncompiled(criterion) for criterion in self.parts.criteria.values()]
        if is_summed(criteria):
            return None
        divisor = torch_divisor(criteria[0], batch[1]) if len(criteria) == 1 else None
        return n_rows(batch) if divisor is None else divisor

    def counts_rows(self) -> bool:
        """Tell whether `loss_divisor` is sure to be the number of rows."""
        return False

    # What callbacks need

    def module_state(self) -> Any:
        """Return an object whose `state_dict` holds all weights of the main module."""
        return self.module

    def own_accuracy(self) -> Callable[..., float] | None:
        """Return what replaces scikit-learn's accuracy, if that does not apply to the labels."""
        return None

    def rising_metrics(self) -> list[str]:
        """Return the names of the model's own metrics that are better the higher they are."""
        return []


def _has_state_elsewhere(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an optimizer has state on another device than the weight that it is for."""
    for param, state in optimizer.state.items():
        for value in tree_leaves(state):
            if isinstance(value, torch.Tensor) and value.device != param.device:
                return True
    return False
