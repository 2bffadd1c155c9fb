"""`Prepared`: a mode that is left to accelerate, such as DeepSpeed, XLA, fp8 or torch's FSDP."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from ..._compat.torch import version_of
from ..._fit.accumulation import GradientSync
from ..._fit.optimizers import needs_closure
from ..._fit.plan import FitPlan, StepOwner
from ..._utils.devices import CPU
from ..._utils.modules import ParameterHolder, replaced
from ..._utils.seeding import draw_seed
from ..._utils.tensors import total_norm
from ..._utils.types import Params, Step, StepFunction
from ..data_parallel import DataParallel
from ..replica import StandIn
from .prepared_copy import PreparedCopy


@dataclass(eq=False, kw_only=True)
class Prepared(DataParallel):
    """Shares out the rows as usual, but accelerate sums the gradients and makes the update.

    Such a mode cuts up or casts the weights for good. So a prepared copy of the model trains, and
    the net gets its weights after each epoch. The net's own optimizer never sees a gradient, so its
    step does nothing.
    """

    given_accelerator: Accelerator | None
    stand_in: StandIn

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.plan.prepared_mode is not None
        self.mode = self.plan.prepared_mode
        self.module = self.replica.as_module(self.mode)
        self.accelerator = self.given_accelerator or Accelerator()
        self._copy: PreparedCopy | None = None
        #: Whether the copy has made updates that the net's own weights lack.
        self._is_behind = False
        #: A description of the net's own weights, as they were when they last equalled the copy's.
        self._marks = ""
        #: What the net has in place of its own attributes while the copy computes.
        self._stand_ins: Params = {}
        self._epoch = 0
        self._check_mode_is_entered()
        self._check_combinations()
        self.model.placed_on = None

    def move_to(self, device: torch.device) -> None:
        self.model.move_to(self._waiting_device())

    def _waiting_device(self) -> torch.device:
        """Return where the net's own model waits. A Keras model takes part in the steps."""
        return self.plan.step.device if isinstance(self.module, ParameterHolder) else CPU

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        try:
            self.model.placed_on = self._waiting_device()
            with super().session(seed):
                yield
        finally:
            self.model.placed_on = None

    @contextmanager
    def epochs(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.group.regroup(error)  # Other processes may be stuck in a call of accelerate's.
            raise
        else:
            self.group.regroup(None)
        finally:
            prepared = self._copy
            self._copy = None
            if prepared is not None:
                prepared.close()

    def seed_epoch(self, seed: int, epoch: int) -> None:
        super().seed_epoch(seed, epoch)
        self._epoch = epoch
        if self.mode == "XLA" and self._stream is not None:
            with self._stream.active():
                set_seed(draw_seed(None))  # XLA's generator is not among torch's.

    def begin_pass(
        self, plan: FitPlan, owner: StepOwner, *, training: bool, is_replayed: bool
    ) -> None:
        if self._copy is None:
            self._prepare()
        self._check_unchanged()
        with self._using_copy():
            super().begin_pass(plan, owner, training=training, is_replayed=is_replayed)

    def compute(self, step_fn: StepFunction, batch: Any, ends_window: bool = False) -> Step:
        prepared = self._copy
        assert prepared is not None
        if self._pass.needs.whole_batches:  # A callback may have changed the model.
            self._check_unchanged()
        prepared.follow_settings()

        window = self.progress.window
        accumulates = window is not None and not window.at_end
        no_sync = self.accelerator.no_sync(prepared.module) if accumulates else nullcontext()
        with self._using_copy(), no_sync:
            self.accelerator.sync_gradients = not accumulates
            step = super().compute(step_fn, batch, ends_window)

        if ends_window and step["loss"].isfinite():
            prepared.step()
            self._is_behind = True
            if self._pass.needs.running_metrics:  # A callback acts on each batch.
                self._catch_up()
        return step

    def end_pass(self) -> None:
        super().end_pass()
        if self._is_behind:
            self._catch_up()

    def _gradient_sync_for_step(self, ends_window: bool) -> GradientSync | None:
        return self._copy

    # The copy

    def _prepare(self) -> None:
        model = self.model
        self.group.signal("preparing the model")
        self._copy = PreparedCopy(self.module, model.optimizer, self.accelerator, self.group)
        self._marks = self._marks_of_weights()

        self._stand_ins = {"accelerator": self.accelerator}
        if model.criterion in model.torch_modules():
            self._stand_ins["criterion_"] = copy.deepcopy(model.criterion).to(
                self.accelerator.device
            )

        if self._epoch > 0 and not self._copy.keeps_state:
            warnings.warn(
                f"In accelerate's {self.mode} mode, the state of this optimizer does not pass from "
                "one fit to the next, so it starts anew. The state of torch's own SGD, Adam or "
                "AdamW does, unless DeepSpeed offloads it in part or to a disk.",
                stacklevel=2,
            )

    @contextmanager
    def _using_copy(self) -> Iterator[None]:
        assert self._copy is not None
        with (
            self.stand_in(**self._stand_ins),
            replaced(self.model, placed_on=self.accelerator.device),
            self.replica.using_copy(self._copy.module, self.stand_in),
        ):
            yield

    def _catch_up(self) -> None:
        assert self._copy is not None
        self._copy.write_back()
        self._is_behind = False
        self._marks = self._marks_of_weights()

    def _marks_of_weights(self) -> str:
        """Describe the net's own weights and optimizer, so that any change to them shows."""
        weights = self.model.learnable()
        marks = [(id(weight), weight.requires_grad, version_of(weight)) for weight in weights]
        return repr([marks, total_norm(weights), id(self.model.optimizer)])

    # Refusals

    def _check_unchanged(self) -> None:
        if self._marks_of_weights() != self._marks:
            raise ValueError(
                f"A callback has changed, frozen or replaced weights or the optimizer, which "
                f"accelerate's {self.mode} mode cannot take up in mid-fit. Do that between fits."
            )

    def _check_mode_is_entered(self) -> None:
        accelerator = self.accelerator
        entered = (accelerator.distributed_type.value, accelerator.mixed_precision.upper())
        if self.mode not in entered or accelerator.num_processes > self.group.size:
            raise NotImplementedError(
                f"accelerate was asked for its {self.mode} mode, but is in "
                f"{accelerator.distributed_type.value} with {accelerator.num_processes} processes. "
                "That mode needs its package and its kind of device, and processes that "
                "torch.distributed has joined. Otherwise do without it."
            )

    def _check_combinations(self) -> None:
        model = self.model
        module_params = {id(param) for param in self.module.parameters()}
        trains_others = any(id(param) not in module_params for param in model.optimized())
        plugin = self.accelerator.deepspeed_plugin
        is_zero_3 = plugin is not None and plugin.zero_stage == 3
        is_fsdp_1 = self.accelerator.distributed_type == "FSDP" and not self.accelerator.is_fsdp2
        # Without that option, FSDP1 trains new parameters, which the optimizer does not have.
        hides_params = is_fsdp_1 and not self.accelerator.state.fsdp_plugin.use_orig_params
        has_own_precision = self.plan.step.mixed_precision != self.accelerator.mixed_precision
        conflicts = {
            "several modules or optimizers": len(model.parts.modules) + len(model.optimizers()) > 2,
            "a criterion that has parameters": trains_others,
            "an optimizer that needs a closure": needs_closure(model.optimizer),
            "a mixed_precision other than the accelerator's": has_own_precision,
            "ZeRO stage 3 for a Keras model": is_zero_3
            and isinstance(self.module, ParameterHolder),
            "use_orig_params=False. Set it to True, or use fsdp_version=2": hides_params,
        }
        # accelerate makes the update, in which it takes over only the accumulation.
        for name in self.plan.update_settings:
            conflicts[name] = name != "gradient_accumulation_steps"
        for name, traits in self.plan.callbacks.items():
            conflicts[f"the callback {name}"] = traits.uses_gradients

        refused = [name for name, applies in conflicts.items() if applies]
        if refused:
            raise ValueError(f"accelerate's {self.mode} mode cannot be combined with {refused[0]}.")
