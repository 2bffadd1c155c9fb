"""`FitPlan`: the decisions of one fit, as plain values.

`plan_fit` makes the plan before any callback runs. For a Keras model, `_keras/plan.py` adds how the
weights are sharded and which engine computes the steps. The loop, the engines and the strategies
read the plan, and never the net's parameters.

For the device, the precision, the accumulation and compiling, a parameter of the net wins. Where it
is None, the accelerator or the launcher decides. `Settings` applies that rule, for predictions too.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from skorch.history import History

from .._callbacks.traits import BATCH_HOOKS, EPOCH_HOOKS, Traits
from .._utils.types import Params
from .activation_checkpointing import plan_checkpointing
from .fixed_epochs import checked_steps
from .optimizers import needs_closure
from .precision import Precision
from .settings import Settings

#: The net's methods that compute a step. An override may run Python that a replay would skip.
STEP_METHODS = ("train_step", "train_step_single", "validation_step", "infer", "get_loss")
#: The net's methods that the loop calls around a step.
BATCH_METHODS = (*BATCH_HOOKS, "notify", "get_train_step_accumulator", "_step_optimizer")
#: The net's methods that the loop calls around an epoch.
EPOCH_METHODS = (*sorted(EPOCH_HOOKS), "run_single_epoch", "get_iterator")
#: A plan notes which of these a user has replaced.
WATCHED_METHODS = (*STEP_METHODS, *BATCH_METHODS, *EPOCH_METHODS, "on_train_end")


@dataclass(frozen=True)
class StepSettings:
    """The net's parameters that change what a step computes, beside its model, loss and optimizer.

    They are part of the key of a recording and of a stack, so two nets share either only if these
    are equal. A new parameter that changes the step becomes a field here, with a hashable value.
    """

    device: torch.device
    mixed_precision: str
    autocast_options: tuple[tuple[str, Any], ...]
    sync_batchnorm: bool
    #: Whether a Keras model runs Keras's own code only, without our kernels and fused updates.
    is_reference: bool
    #: Whether a Keras model's metrics leave out missing targets.
    allow_nan: bool


def step_settings(params: Params, precision: Precision) -> StepSettings:
    """Read the settings of the step from a net's parameters. Only a Keras net has the last two."""
    return StepSettings(
        device=precision.device,
        mixed_precision=precision.name,
        autocast_options=tuple(precision.autocast_options.items()),
        sync_batchnorm=bool(params["sync_batchnorm"]),
        is_reference=params.get("engine") == "eager",
        allow_nan=bool(params.get("allow_nan")),
    )


@dataclass(frozen=True)
class EnginePlan:
    """How the steps of a Keras model are computed. The defaults hold outside the epochs.

    Attributes
    ----------
    eager_reason
        Why the fit does not try to replay a recording of its step, or None if it does.
    override_reason
        Which step method the user has replaced, if any. Its Python then runs in every step.
    required_by
        The setting that rules out eager steps, if any.
    compile_options
        The arguments with which `torch.compile` is applied to a recording, if it is.
    is_short
        Whether the fit is too short for the recording of a very large step to pay.
    in_search
        Whether the fit is inside `vectorized`.
    has_kernels
        Whether Keras's layers use our kernels.
    recheck_each_batch
        Whether any code may change the model between two batches.
    single_steps_reason
        Why replays cannot run many at once in a chunk, or None if they can.
    model_trains, model_tests
        Whether the model's own `train_step` and `test_step` make the steps.
    """

    eager_reason: str | None = None
    override_reason: str | None = None
    required_by: str | None = None
    compile_options: Params | None = None
    is_short: bool = False
    in_search: bool = False
    has_kernels: bool = False
    recheck_each_batch: bool = False
    single_steps_reason: str | None = None
    model_trains: bool = False
    model_tests: bool = False


class StepOwner(Enum):
    """Whose code makes the steps of a pass."""

    #: Our `train_step` or `validation_step`.
    PACKAGE = auto()
    #: The user's override of that method. In validation, an override of `get_loss` counts too.
    SUBCLASS = auto()
    #: The Keras model's own `train_step` or `test_step`.
    MODEL = auto()
    #: Another function, which the caller of `run_single_epoch` has passed.
    CALLER = auto()


class PassNeeds(NamedTuple):
    """What the user's code needs of each batch beyond its loss, for which processes communicate."""

    whole_batches: bool = True
    outputs: bool = True
    running_metrics: bool = True

    @classmethod
    def union(cls, needs_of_ranks: list["PassNeeds"]) -> "PassNeeds":
        return cls(
            whole_batches=any(needs.whole_batches for needs in needs_of_ranks),
            outputs=any(needs.outputs for needs in needs_of_ranks),
            running_metrics=any(needs.running_metrics for needs in needs_of_ranks),
        )


@dataclass(frozen=True)
class FitPlan:
    """Every decision of one fit.

    Callbacks may change parameters, methods or the model. The fit then gets a new plan before its
    next pass, in which the precision, the accumulation, the length of an epoch and the strategy
    stay the same.

    Attributes
    ----------
    net_name
        The name of the net's class, for messages.
    accumulation
        How many batches make one update.
    steps_per_epoch
        How many batches make an epoch, or None if one run through the data does.
    initial_scaler
        The state that a new GradScaler starts from. It is empty if the loss is not scaled.
    compile_options
        The arguments for `torch.compile`, or None if nothing asks for compiling.
    n_processes
        How many processes share each batch.
    prepared_mode
        The mode of accelerate, such as "DEEPSPEED", for which the model goes through `prepare`.
    checkpoints_blocks
        Whether the blocks of a Keras model run again in the backward pass, to save memory.
    overrides
        Those of the `WATCHED_METHODS` that the user has replaced.
    callbacks
        The traits of each callback, by its name.
    sharding
        The `ShardingPlan` of a Keras model whose weights are sharded.
    """

    net_name: str
    step: StepSettings
    accumulation: int
    steps_per_epoch: int | None
    initial_scaler: Params
    compile_options: Params | None
    n_processes: int
    prepared_mode: str | None
    checkpoints_blocks: bool
    overrides: frozenset[str]
    callbacks: dict[str, Traits]
    history_class: type
    sharding: Any = None
    engine: EnginePlan = field(default_factory=EnginePlan)

    @property
    def has_scaler(self) -> bool:
        """Whether the net scales the loss itself. In a prepared mode, accelerate does."""
        return bool(self.initial_scaler) and self.prepared_mode is None

    @property
    def strategy(self) -> Literal["single", "data parallel", "sharded", "prepared"]:
        """How the fit is spread over processes. `_distributed/select.py` makes that strategy."""
        if self.prepared_mode is not None:
            return "prepared"
        if self.n_processes == 1:
            return "single"
        return "data parallel" if self.sharding is None else "sharded"

    @cached_property
    def is_distributed(self) -> bool:
        return self.strategy != "single"

    @cached_property
    def update_settings(self) -> list[str]:
        """The settings in force that only `update.py` honours, as messages name them.

        Every other way to an update reads this list. Chunks and stacks step aside. A `train_step`
        that updates by itself, and a mode in which accelerate does, are refused.
        """
        names = []
        if self.accumulation > 1:
            names.append("gradient_accumulation_steps")
        if self.has_scaler:
            names.append("mixed_precision='fp16' or a GradScaler")
        return names

    def overridden(self, *methods: str) -> list[str]:
        """Return those of some methods that the user has replaced."""
        return [name for name in methods if name in self.overrides]

    def step_owner(self, training: bool) -> StepOwner:
        """Return whose code makes a step when the loop is given the net's own step method."""
        model_makes_step = self.engine.model_trains if training else self.engine.model_tests
        if model_makes_step:
            return StepOwner.MODEL
        methods = ["train_step"] if training else ["validation_step", "get_loss"]
        return StepOwner.SUBCLASS if self.overridden(*methods) else StepOwner.PACKAGE

    # What must happen between two batches

    @cached_property
    def per_batch_callbacks(self) -> list[str]:
        return [name for name, traits in self.callbacks.items() if traits.acts_per_batch]

    @cached_property
    def has_batch_hooks(self) -> bool:
        """Whether the hooks of a batch do more than add a row to history and collect outputs."""
        has_own_history = self.history_class is not History
        return bool(self.per_batch_callbacks or self.overridden(*BATCH_METHODS) or has_own_history)

    @cached_property
    def work_between_batches(self) -> str | None:
        """Why each batch must go through the loop and `update.py`, or None if nothing needs that.

        If it is None, an engine may run many steps in a chunk or a stack, which hand the gradients
        straight to the optimizer.
        """
        if self.per_batch_callbacks:
            return f"the callback {self.per_batch_callbacks[0]} acts on every batch"
        overridden = self.overridden(*BATCH_METHODS)
        if overridden:
            return f"{self.net_name} overrides {overridden[0]}"
        if self.update_settings:
            return f"it uses {self.update_settings[0]}"
        if self.is_distributed:
            return "it trains on several processes"
        if self.history_class is not History:
            return f"its history is a {self.history_class.__name__}"
        return None

    def why_single_steps(self, training: bool) -> str | None:
        """Say why the replays of a pass cannot run many at once, or return None if they can."""
        if self.engine.single_steps_reason is not None:
            return self.engine.single_steps_reason
        if training and self.steps_per_epoch is not None:
            return "it has steps_per_epoch"
        return None

    @cached_property
    def may_defer_checks(self) -> bool:
        """Whether the host need not wait for a GPU after each step, as nothing reads its result."""
        if self.step.device.type == "cpu" or self.is_distributed:
            return False
        if self.history_class is not History:
            return False
        if self.overridden(*BATCH_HOOKS, "notify", "train_step", "_step_optimizer"):
            return False
        # Clipping is the one thing that a callback can do to each batch without reading a value.
        per_batch = [self.callbacks[name] for name in self.per_batch_callbacks]
        return all(traits.uses_gradients and not traits.may_change_model for traits in per_batch)

    def may_change_model_between_batches(self) -> bool:
        has_callback = any(traits.may_change_model for traits in self.callbacks.values())
        return has_callback or bool(self.overridden(*BATCH_METHODS))

    def collects_outputs(self, training: bool) -> bool:
        """Tell whether a callback keeps the model's outputs, to score them after the epoch."""
        return any(traits.collects(training) for traits in self.callbacks.values())

    @cached_property
    def may_join_outputs(self) -> bool:
        """Whether the collected outputs only go to scikit-learn's scorers, which join them."""
        return not any(
            traits.steers_training
            and (traits.collects_train_outputs or traits.collects_valid_outputs)
            for traits in self.callbacks.values()
        )

    def pass_needs(self, training: bool, owner: StepOwner) -> PassNeeds:
        """Return what the callbacks and the overrides need of each batch of a pass."""
        # The strategy cuts a batch up inside our `train_step`, so an override of that gets it
        # whole. It does so around `validation_step`, but never for a model's own `test_step`.
        if training:
            gets_own_rows = owner in (StepOwner.PACKAGE, StepOwner.MODEL)
        else:
            gets_own_rows = owner in (StepOwner.PACKAGE, StepOwner.SUBCLASS)
        if not gets_own_rows or self.overridden(*BATCH_HOOKS, "notify"):
            return PassNeeds(whole_batches=True, outputs=True, running_metrics=True)

        all_traits = self.callbacks.values()
        acts_per_batch = bool(self.per_batch_callbacks)
        reads_outputs = acts_per_batch and any(traits.reads_outputs for traits in all_traits)
        return PassNeeds(
            whole_batches=any(traits.reads_batches for traits in all_traits),
            outputs=reads_outputs or self.collects_outputs(training),
            running_metrics=acts_per_batch,
        )

    # What may happen between two epochs

    def may_change_data(self) -> bool:
        """Tell whether code of the user's runs between epochs, which may edit the data in place."""
        has_callback = any(traits.may_change_data for traits in self.callbacks.values())
        return has_callback or bool(self.overridden(*BATCH_HOOKS, "notify", *EPOCH_METHODS))

    @cached_property
    def only_observes_epochs(self) -> bool:
        """Whether all callbacks and methods that run between two passes only record or stop."""
        if self.overrides - {"on_train_end"} or self.engine.model_tests:
            return False
        return not any(
            traits.steers_training or traits.acts_per_batch for traits in self.callbacks.values()
        )

    def needs_weights_in(self, hook: str) -> bool:
        """Tell whether any code that runs for a hook may need the whole, unsharded weights."""
        has_callback = any(hook in traits.needs_weights_in for traits in self.callbacks.values())
        return has_callback or hook in self.overrides


def plan_fit(
    params: Params,
    settings: Settings,
    precision: Precision,
    *,
    net_name: str,
    overrides: frozenset[str],
    callbacks: dict[str, Traits],
    history_class: type,
    n_processes: int,
    is_fit: bool,
) -> FitPlan:
    """Decide how a net with some parameters trains, or refuse a combination that cannot be.

    `settings` has settled those parameters for which the accelerator has a say. With `is_fit`
    False, the plan is for a step or a hook that the user calls outside any fit. That runs in this
    process alone, without a loss scaler.
    """
    plan = FitPlan(
        net_name=net_name,
        step=step_settings(params, precision),
        accumulation=settings.accumulation(),
        steps_per_epoch=checked_steps(params["steps_per_epoch"]) if is_fit else None,
        initial_scaler=settings.initial_scaler() if is_fit else {},
        compile_options=settings.compile_options(params),
        n_processes=n_processes,
        prepared_mode=settings.prepared_mode() if is_fit else None,
        checkpoints_blocks=is_fit and plan_checkpointing(settings),
        overrides=overrides,
        callbacks=callbacks,
        history_class=history_class,
    )
    if plan.has_scaler:
        _refuse_closures(settings.model.optimizers())
    return plan


def _refuse_closures(optimizers: list[torch.optim.Optimizer]) -> None:
    for optimizer in optimizers:
        if needs_closure(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} needs a closure, which a GradScaler does not "
                "support. Use mixed_precision='no' or 'bf16', or another optimizer."
            )
