"""A copy of a module and its optimizer that has gone through `accelerator.prepare`."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from accelerate import Accelerator

from ..._compat import deepspeed
from ..._compat.accelerate import forgetting_prepared
from ..._compat.torch import uncompiled_name
from ..._fit.accelerator_settings import accelerator_defaults
from ..._fit.accumulation import GradientSync
from ..._utils.modules import ParameterHolder
from ..._utils.types import Params
from ..group import Group
from .elementwise import ELEMENTWISE_OPTIMIZERS
from .zero_groups import Regrouped
from .zero_state import ZeroState, equals_cpu_adam


class _ShardedState(Protocol):
    """Carries an optimizer's state between whole weights and a mode's shards of them."""

    def scatter(self) -> None: ...

    def gather(self) -> None: ...


class PreparedCopy(GradientSync):
    """A prepared module and optimizer, which train in place of the net's own.

    A mode such as DeepSpeed would cut up, cast or rewire the originals for good.

    Attributes
    ----------
    module, optimizer
        What `accelerator.prepare` has made of the copies.
    original_module, original_optimizer
        What was copied. Under DeepSpeed, that is a `Regrouped` form of the net's optimizer.
    keeps_state
        Whether the optimizer's state can pass to and from the original. Where the shards are flat,
        as under ZeRO and FSDP1, that takes one of the `ELEMENTWISE_OPTIMIZERS`.
    """

    loss_factor: float

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        accelerator: Accelerator,
        group: Group,
    ) -> None:
        is_deepspeed = accelerator.distributed_type == "DEEPSPEED"
        self._regrouped = Regrouped(optimizer) if is_deepspeed else None
        if self._regrouped is not None:
            optimizer = self._regrouped.optimizer

        self.original_module = module
        self.original_optimizer = optimizer
        self.accelerator = accelerator
        self.group = group
        self.keeps_state = False
        self._sharded_state: _ShardedState | None = None
        #: Each trained weight that DeepSpeed has cast to half precision, with that cast copy.
        self._cast_weights: list[tuple[torch.Tensor, torch.Tensor]] = []

        with ExitStack() as undo:
            undo.enter_context(forgetting_prepared(accelerator))
            if is_deepspeed:
                undo.enter_context(_complete_deepspeed_config(accelerator, optimizer, group.size))

            # One call copies both, so that the copied optimizer holds the copied parameters. The
            # state is left out, or `prepare` would put the whole of it on each device.
            without_state: dict[int, Any] = {id(optimizer.state): defaultdict(dict)}
            module_copy, optimizer_copy = copy.deepcopy((module, optimizer), without_state)
            self.module, self.optimizer = accelerator.prepare(module_copy, optimizer_copy)
            self._inner_optimizer = _unwrapped(self.optimizer)
            self._inner_optimizer.state.clear()

            if self._regrouped is not None:
                self._regrouped.restore_groups(self.module, self._inner_optimizer)
                copies = dict(zip(module.parameters(), module_copy.parameters(), strict=True))
                self._set_master_weights(copies)
                self._sharded_state = self._zero_state(copies)
            elif accelerator.distributed_type == "FSDP":
                self._sharded_state = self._fsdp_state()
            self._load_optimizer_state()
            self._undo = undo.pop_all()

        # Each loss is already weighted, but accelerate averages over processes and batches.
        self.loss_factor = group.size * accelerator.gradient_accumulation_steps
        self._hyperparameters = _hyperparameters(optimizer)

    def follow_settings(self) -> None:
        """Pass on what a callback has changed in the original optimizer, such as its rate."""
        if self._regrouped is not None:
            self._regrouped.follow_settings()
        previous = self._hyperparameters
        self._hyperparameters = _hyperparameters(self.original_optimizer)

        param_groups = self._inner_optimizer.param_groups
        for param_group, old, new in zip(
            param_groups, previous, self._hyperparameters, strict=True
        ):
            for name, value in new.items():
                if value != old.get(name):
                    param_group[name] = value

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> None:
        self.group.signal("a backward pass")
        if isinstance(self.original_module, ParameterHolder):
            # The model has computed outside the prepared module, which must see a forward pass.
            loss = self.module(loss)
        with torch.autocast(loss.device.type, enabled=False):
            self.accelerator.backward(loss * self.loss_factor)

    def step(self) -> None:
        """Update the prepared weights, and clear their gradients."""
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.accelerator.device.type == "xla":  # XLA has only noted the operations so far.
            sys.modules["torch_xla"].sync()

    def write_back(self) -> None:
        """Give the originals the trained values. All processes must call this."""
        self._write_back_weights()
        self._write_back_optimizer_state()
        if self._regrouped is not None:
            self._regrouped.write_back()

    def close(self) -> None:
        """Make the accelerator forget the copies, and give it its own configuration back."""
        self._undo.close()

    def _set_master_weights(self, copies: dict[Any, Any]) -> None:
        """In half precision, let DeepSpeed start from the original weights, not rounded ones."""
        optimized = set()
        for param_group in self.original_optimizer.param_groups:
            optimized.update(param_group["params"])

        for original, cast in copies.items():
            if original in optimized and original.dtype != cast.dtype:
                self._cast_weights.append((original, cast))
                value = original.detach().to(self.accelerator.device)
                deepspeed.set_master_weight(self.module, cast, value)

    def _zero_state(self, copies: dict[Any, Any]) -> _ShardedState | None:
        original = self.original_optimizer
        inner = self._inner_optimizer
        if self._has_whole_weights():  # Stage 0 shards nothing.
            return None
        if not ZeroState.is_possible(self.module, original=original, inner=inner):
            return None
        return ZeroState(self.module, original=original, inner=inner, copies=copies)

    def _fsdp_state(self) -> _ShardedState | None:
        from .fsdp_state import FSDP1State, FSDP2State  # torch's DTensor is slow to import.

        original = self.original_optimizer
        inner = self._inner_optimizer
        if self.accelerator.is_fsdp2:
            return FSDP2State(original=original, inner=inner)
        if type(original) in ELEMENTWISE_OPTIMIZERS:
            return FSDP1State(original=original, inner=inner, group=self.group)
        return None

    def _has_whole_weights(self) -> bool:
        """Tell whether the mode has left the optimizer's weights whole."""
        return _param_layout(self._inner_optimizer) == _param_layout(self.original_optimizer)

    def _load_optimizer_state(self) -> None:
        """Give the prepared optimizer the state of the original, where that is possible."""
        if self._sharded_state is not None:
            self._sharded_state.scatter()
            self.keeps_state = True
        elif self._has_whole_weights():
            state = copy.deepcopy(self.original_optimizer.state_dict())
            self._inner_optimizer.load_state_dict(state)
            self.keeps_state = True

    def _write_back_weights(self) -> None:
        module = self.original_module
        self.group.signal("gathering the weights")
        trained_state = self.accelerator.get_state_dict(self.module)
        if self.group.rank == 0:  # In some modes, the other processes get no state dict.
            _load_trained_state(module, trained_state)
        for original, cast in self._cast_weights:
            original.detach().copy_(deepspeed.master_weight(self.module, cast))

        self.group.signal("the gathered weights")
        self.group.broadcast([*module.parameters(), *module.buffers()])

    def _write_back_optimizer_state(self) -> None:
        if self._sharded_state is not None:
            self._sharded_state.gather()
            return

        state = {}
        if self.keeps_state:
            state = copy.deepcopy(self._inner_optimizer.state_dict()["state"])
        optimizer = self.original_optimizer
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def _load_trained_state(module: torch.nn.Module, trained_state: Params) -> None:
    """Load a prepared copy's state dict, without entries that a mode adds, such as fp8's scales."""
    trained_by_name = {uncompiled_name(name): value for name, value in trained_state.items()}

    state = module.state_dict()
    for name, own in list(state.items()):
        trained = trained_by_name[uncompiled_name(name)]
        if not _is_only_cast(own=own, trained=trained):
            state[name] = trained
    module.load_state_dict(state)


def _is_only_cast(*, own: object, trained: object) -> bool:
    """Tell whether nothing but a mode's cast has changed a value, as for a frozen weight."""
    if not (isinstance(own, torch.Tensor) and isinstance(trained, torch.Tensor)):
        return False
    return own.dtype != trained.dtype and torch.equal(own.to(trained), trained)


def _unwrapped(optimizer: Any) -> Any:
    """Return the optimizer inside the wrappers of accelerate and DeepSpeed."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def _param_layout(optimizer: torch.optim.Optimizer) -> list[list[object]]:
    """Return the type and shape of the parameters in each group, which sharding changes."""
    layout: list[list[object]] = []
    for param_group in optimizer.param_groups:
        layout.append([(type(param), param.shape) for param in param_group["params"]])
    return layout


def _hyperparameters(optimizer: torch.optim.Optimizer) -> list[Params]:
    """Return a copy of each parameter group, without its parameters."""
    param_groups = [dict(param_group) for param_group in optimizer.param_groups]
    for param_group in param_groups:
        del param_group["params"]
    return param_groups


@contextmanager
def _complete_deepspeed_config(
    accelerator: Accelerator, optimizer: torch.optim.Optimizer, n_processes: int
) -> Iterator[None]:
    """Fill in DeepSpeed's configuration for the length of a block."""
    config: Any = accelerator.deepspeed_plugin.deepspeed_config
    users_config = copy.deepcopy(config)

    # DeepSpeed demands batch sizes, but uses them only to log.
    n_steps = accelerator_defaults(accelerator)["gradient_accumulation_steps"]
    config["gradient_accumulation_steps"] = n_steps
    config["train_micro_batch_size_per_gpu"] = 1
    config["train_batch_size"] = n_steps * n_processes

    if config.get("gradient_clipping", "auto") == "auto":
        config["gradient_clipping"] = 0.0  # With "auto", DeepSpeed would clip at a norm of 1.
    zero_config = config.setdefault("zero_optimization", {})
    zero_config["stage3_gather_16bit_weights_on_model_save"] = True

    # With `offload_optimizer`, accelerate would replace even SGD by DeepSpeed's Adam.
    if type(optimizer) in ELEMENTWISE_OPTIMIZERS and not equals_cpu_adam(optimizer):
        config.setdefault("zero_force_ds_cpu_optimizer", False)

    try:
        yield
    finally:
        config.clear()
        config.update(users_config)
