"""A copy of a module and its optimizer that has gone through `accelerator.prepare`."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from accelerate import Accelerator

from .._compat import deepspeed
from .._compat.accelerate import forgetting_prepared
from .._fit.accelerator_settings import accelerator_defaults
from .._fit.accumulation import GradientSync
from .._utils.modules import Owner
from .._utils.types import Params
from .group import Group
from .zero_state import ZeroState

STEPS = "gradient_accumulation_steps"


class PreparedCopy(GradientSync):
    """Trains in place of the originals, which a mode would cut up, cast or rewire for good.

    Attributes
    ----------
    keeps_state
        Whether the optimizer's state can pass to and from the original. FSDP rules that out, and
        so does an optimizer that `ZeroState` does not know.
    """

    accelerates_by: float

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        accelerator: Accelerator,
        group: Group,
    ) -> None:
        self.original, self.original_optimizer = module, optimizer
        self.accelerator, self.group = accelerator, group
        with ExitStack() as undo:
            undo.enter_context(forgetting_prepared(accelerator))
            undo.enter_context(_with_complete_config(accelerator, group.size))
            module_copy, optimizer_copy = copy.deepcopy((module, optimizer))
            self.module, self.optimizer = accelerator.prepare(module_copy, optimizer_copy)
            copies = dict(zip(module.parameters(), module_copy.parameters(), strict=True))
            self._take_over_precise_weights(copies)
            self._take_over_state(copies)
            self.close = undo.pop_all().close
        # Each loss is already weighted, but accelerate averages over processes and batches.
        self.accelerates_by = group.size * accelerator.gradient_accumulation_steps
        self._settings = _settings(optimizer)

    def _take_over_precise_weights(self, copies: dict[Any, Any]) -> None:
        """In half precision, let DeepSpeed start from the original weights, not rounded ones."""
        self._rounded = []
        if self.accelerator.distributed_type != "DEEPSPEED":
            return
        optimized = {param for group in _params(self.original_optimizer) for param in group}
        for original, cast in copies.items():
            if original in optimized and original.requires_grad and original.dtype != cast.dtype:
                self._rounded.append((original, cast))
                value = original.detach().to(self.accelerator.device)
                deepspeed.set_master_weight(self.module, cast, value)

    def _take_over_state(self, copies: dict[Any, Any]) -> None:
        """Give the prepared optimizer the state of the original, where that is possible."""
        original = self.original_optimizer
        self._inner = self.optimizer
        while hasattr(self._inner, "optimizer"):
            self._inner = self._inner.optimizer
        self._inner.state.clear()
        self._zero_state = None
        self.keeps_state = _outline(self._inner) == _outline(original)
        is_deepspeed = self.accelerator.distributed_type == "DEEPSPEED"
        if self.keeps_state:
            self._inner.load_state_dict(copy.deepcopy(original.state_dict()))
        elif is_deepspeed and ZeroState.is_possible(self.module, original, self._inner):
            self._zero_state = ZeroState(self.module, original, self._inner, copies)
            self._zero_state.scatter()
            self.keeps_state = True

    def follow_settings(self) -> None:
        """Pass on what a callback has changed in the original optimizer, such as its rate."""
        before, self._settings = self._settings, _settings(self.original_optimizer)
        for group, old, new in zip(self._inner.param_groups, before, self._settings, strict=True):
            group.update({key: value for key, value in new.items() if value != old.get(key)})

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> None:
        self.group.signal("a backward pass")
        if isinstance(self.original, Owner):  # The wrapper has yet to see a forward pass.
            loss = self.module(loss)
        with torch.autocast(loss.device.type, enabled=False):
            self.accelerator.backward(loss * self.accelerates_by)

    def step(self) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.accelerator.device.type == "xla":  # It has only noted the operations so far.
            sys.modules["torch_xla"].sync()

    def write_back(self) -> None:
        """Give the originals the trained values. All processes must call this."""
        self.group.signal("gathering the weights")
        state = self.accelerator.get_state_dict(self.module)
        if not self.group.rank:  # In some modes, the others get nothing.
            own = self.original.state_dict()
            # A mode may add entries, such as the scales of fp8, and compiling renames them.
            found = {key.replace("_orig_mod.", ""): value for key, value in state.items()}
            trained = {key: found[key.replace("_orig_mod.", "")] for key in own}
            changed = {
                key: value for key, value in trained.items() if _must_be_copied(own[key], value)
            }
            self.original.load_state_dict(own | changed)
        for original, rounded in self._rounded:
            original.detach().copy_(deepspeed.master_weight(self.module, rounded))
        self.group.signal("the gathered weights")
        self.group.broadcast([*self.original.parameters(), *self.original.buffers()])
        if self._zero_state is not None:
            self._zero_state.gather()
            return
        optimizer = self.original_optimizer
        slots = copy.deepcopy(self._inner.state_dict()["state"]) if self.keeps_state else {}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": slots})


def _must_be_copied(own: object, trained: object) -> bool:
    """Return False for a value that only a mode's cast has changed, such as a frozen weight."""
    if not (isinstance(own, torch.Tensor) and isinstance(trained, torch.Tensor)):
        return True
    return own.dtype == trained.dtype or not torch.equal(own.to(trained), trained)


def _params(optimizer: torch.optim.Optimizer) -> list[list[torch.Tensor]]:
    return [group["params"] for group in optimizer.param_groups]


def _outline(optimizer: torch.optim.Optimizer) -> list[list[object]]:
    return [[(type(param), param.shape) for param in group] for group in _params(optimizer)]


def _settings(optimizer: torch.optim.Optimizer) -> list[Params]:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


@contextmanager
def _with_complete_config(accelerator: Accelerator, n_processes: int) -> Iterator[None]:
    """Complete DeepSpeed's configuration for a block. It wants sizes, but uses them only to log."""
    if accelerator.distributed_type != "DEEPSPEED":
        yield
        return
    config: Any = accelerator.deepspeed_plugin.deepspeed_config
    before, steps = copy.deepcopy(config), accelerator_defaults(accelerator)[STEPS]
    config.update(train_micro_batch_size_per_gpu=1, train_batch_size=steps * n_processes)
    config[STEPS] = steps
    if config.get("gradient_clipping", "auto") == "auto":  # It would clip at a norm of 1, unasked.
        config["gradient_clipping"] = 0.0
    config.setdefault("zero_optimization", {})["stage3_gather_16bit_weights_on_model_save"] = True
    try:
        yield
    finally:
        config.clear()
        config.update(before)
