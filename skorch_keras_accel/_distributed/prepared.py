"""`Prepared`: a mode that is left to accelerate, such as DeepSpeed, XLA, fp8 or torch's FSDP."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from .._compat.torch import version_of
from .._fit.accumulation import GradientSync
from .._fit.adapter import ModelAdapter, needs_closure
from .._fit.finite import total_norm
from .._fit.setup import FitSetup
from .._utils.modules import Owner, replaced
from .._utils.seeding import CPU, draw_seed
from .._utils.types import Step, StepFunction
from .data_parallel import DataParallel
from .group import Group
from .prepared_copy import PreparedCopy


class Prepared(DataParallel):
    """Shares out the rows as usual, but accelerate sums the gradients and makes the update.

    A prepared copy of the model trains, and the net gets its weights after each epoch. The net's
    own optimizer never sees a gradient, so its step does nothing.
    """

    is_prepared = True

    def __init__(self, setup: FitSetup[ModelAdapter], group: Group, mode: str) -> None:
        super().__init__(setup, group)
        self.mode, self.module = mode, self.adapter.as_module(mode)
        self.accelerator = setup.net.accelerator or Accelerator()
        self._copy: PreparedCopy | None = None
        self._is_behind = False
        self._check()
        self.adapter.state.placed_on = None

    def move_to(self, device: torch.device) -> None:
        self.adapter.move_to(self._home())

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        try:
            self.adapter.state.placed_on = self._home()
            with super().session(seed):
                yield
        finally:
            self.adapter.state.placed_on = None

    @contextmanager
    def epochs(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.group.regroup(error)  # The others may be stuck in one of accelerate's calls.
            raise
        else:
            self.group.regroup(None)
        finally:
            prepared, self._copy = self._copy, None
            if prepared is not None:
                prepared.close()

    def seed_epoch(self, seed: int, epoch: int) -> None:
        super().seed_epoch(seed, epoch)
        if self.mode == "XLA" and self._stream is not None:
            with self._stream.active():
                set_seed(draw_seed(None))  # Its generator is not among torch's.

    def why_not_traced(self) -> str:
        return f"accelerate's {self.mode} mode makes the update"

    def begin_pass(self, training: bool, is_stock: bool, is_recorded: bool) -> None:
        if self._copy is None:
            self._prepare()
        self._check_unchanged()
        with self._using_copy():
            super().begin_pass(training, is_stock, is_recorded)

    def compute(self, step_fn: StepFunction, batch: Any, ends_window: bool = False) -> Step:
        prepared = self._copy
        assert prepared is not None
        accelerator, window = self.accelerator, self.setup.progress.window
        if self._needs.batches:
            self._check_unchanged()
        prepared.follow_settings()
        waits = window is not None and not window.at_end
        with self._using_copy(), accelerator.no_sync(prepared.module) if waits else nullcontext():
            accelerator.sync_gradients = not waits
            step = super().compute(step_fn, batch, ends_window)
        if ends_window and step["loss"].isfinite():
            prepared.step()
            self._is_behind = True
            if self._needs.running_metrics:  # A callback acts on each batch.
                self._catch_up()
        return step

    def end_pass(self) -> None:
        super().end_pass()
        if self._is_behind:
            self._catch_up()

    def _sync(self, ends_window: bool) -> GradientSync | None:
        return self._copy

    def _home(self) -> torch.device:
        """Return where the net's own model waits. A Keras model takes part in the steps."""
        return self.setup.device if isinstance(self.module, Owner) else CPU

    def _prepare(self) -> None:
        net = self.setup.net
        self.group.signal("preparing the model")
        self._copy = PreparedCopy(self.module, net.optimizer_, self.accelerator, self.group)
        self._criterion, self._marks = net.criterion_, self._marks_of_weights()
        if net.criterion_ in self.adapter.torch_modules():
            self._criterion = copy.deepcopy(net.criterion_).to(self.accelerator.device)
        if len(net.history) > 1 and not self._copy.keeps_state:
            warnings.warn(
                f"In accelerate's {self.mode} mode, the optimizer's state does not pass from one "
                "fit to the next, so it starts anew.",
                stacklevel=2,
            )

    @contextmanager
    def _using_copy(self) -> Iterator[None]:
        assert self._copy is not None
        net, accelerator = self.setup.net, self.accelerator
        with ExitStack() as stack:
            stack.enter_context(replaced(net, criterion_=self._criterion, accelerator=accelerator))
            stack.enter_context(replaced(self.adapter.state, placed_on=accelerator.device))
            stack.enter_context(self.adapter.using_copy(self._copy.module))
            yield

    def _catch_up(self) -> None:
        assert self._copy is not None
        self._copy.write_back()
        self._is_behind, self._marks = False, self._marks_of_weights()

    def _marks_of_weights(self) -> str:
        weights = self.adapter.learnable()
        marks = [(id(each), each.requires_grad, version_of(each)) for each in weights]
        return repr([marks, total_norm(weights), id(self.setup.net.optimizer_)])

    def _check_unchanged(self) -> None:
        if self._marks_of_weights() != self._marks:
            raise ValueError(
                f"A callback has changed, frozen or replaced weights or the optimizer, which "
                f"accelerate's {self.mode} mode cannot take up in mid-fit. Do that between fits."
            )

    def _check(self) -> None:
        accelerator, adapter, net = self.accelerator, self.adapter, self.setup.net
        has_entered = self.mode in (
            accelerator.distributed_type.value,
            accelerator.mixed_precision.upper(),
        )
        if not has_entered or accelerator.num_processes > self.group.size:
            raise NotImplementedError(
                f"accelerate was asked for its {self.mode} mode, but is in "
                f"{accelerator.distributed_type.value} with {accelerator.num_processes} processes. "
                "That mode needs its package and its kind of device, and processes that "
                "torch.distributed has joined. Otherwise do without it."
            )
        plugin, own = accelerator.deepspeed_plugin, set(map(id, self.module.parameters()))
        n_parts = len(adapter.module_names) + len(adapter.optimizer_names)
        conflicts = {
            "several modules or optimizers": n_parts > 2,
            "a criterion that has parameters": not own.issuperset(map(id, adapter.optimized())),
            "an optimizer that needs a closure": needs_closure(net.optimizer_),
            "a mixed_precision other than the accelerator's": (
                self.setup.precision.name != accelerator.mixed_precision
            ),
            "ZeRO stage 3 for a Keras model": (
                isinstance(self.module, Owner) and plugin and plugin.zero_stage == 3
            ),
            **{f"the callback {name}": True for name in self.setup.hooks.having("uses_gradients")},
        }
        for name in (name for name, applies in conflicts.items() if applies):
            raise ValueError(f"accelerate's {self.mode} mode cannot be combined with {name}.")
