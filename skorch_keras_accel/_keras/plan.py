"""The decisions that only the fit of a Keras model has: its sharding and its engine."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from operator import length_hint

import keras
import torch
from accelerate import Accelerator
from skorch.callbacks import LRScheduler
from skorch.callbacks.scoring import ScoringBase
from skorch.utils import params_for

from .._callbacks.traits import NamedCallbacks, given_object, traits_of, uses_cache
from .._compat import keras as keras_compat
from .._compat.torch import missing_compiler
from .._data import Batch
from .._distributed.sharded.plan import ShardingPlan, make_plan, requested_distribution
from .._fit.accelerator_settings import ddp_settings, fsdp_plugin
from .._fit.accumulation import is_summed
from .._fit.optimizers import needs_closure
from .._fit.plan import STEP_METHODS, EnginePlan, FitPlan
from .._tracing.tracer import FEWEST_STEPS, MANY_STEPS
from .._utils.overrides import overrides
from .._utils.types import Params
from . import compiling
from .model import FittedKerasModel
from .model_optimizers import held_by
from .object_graph import is_library
from .optimizer import KerasOptimizer
from .whole_batch_losses import check_divisible

# Sharding


def plan_sharding(
    params: Params, model: FittedKerasModel, callbacks: NamedCallbacks, n_processes: int
) -> ShardingPlan | None:
    """Return how the weights are to be sharded, if they are, or refuse what cannot be."""
    given = requested_distribution(params, n_processes)
    plugin = fsdp_plugin(params["accelerator"]) if n_processes > 1 else None
    if plugin is None:
        sharding = make_plan(given, n_processes)
    else:
        sharding = make_plan(given, n_processes, plugin.reshard_after_forward)
        if sharding is None or sharding.reshards is None:
            raise ValueError(
                f"accelerate is set to its FSDP mode, but the distribution is {given!r}. "
                "Remove one of the two."
            )

    if sharding is not None:
        sharding.layouts(model.module)  # This refuses a key that matches nothing.
        _check_shardable(model, callbacks)
    return sharding


def _check_shardable(model: FittedKerasModel, callbacks: NamedCallbacks) -> None:
    layers = keras_compat.all_layers(model.module)
    has_wrapper = any(isinstance(layer, keras.layers.TorchModuleWrapper) for layer in layers)
    saves_per_batch = any(
        _saves_between_batches(given_object(callback)) for _, callback in callbacks
    )
    conflicts = {
        "a TorchModuleWrapper": has_wrapper,
        "a model that has its own train_step": model.has_own("train_step"),
        "a torch criterion that has parameters": bool(model.torch_params()),
        "an optimizer that needs a closure": needs_closure(model.optimizer),
        "a second optimizer": len(model.optimizers()) > 1,
        "a ModelCheckpoint that saves between batches": saves_per_batch,
    }
    refused = [name for name, applies in conflicts.items() if applies]
    if refused:
        raise ValueError(
            f"A sharded fit cannot be combined with {refused[0]}. Remove that, or train without a "
            "distribution."
        )


def _saves_between_batches(callback: object) -> bool:
    return isinstance(callback, keras.callbacks.ModelCheckpoint) and callback.save_freq != "epoch"


# The engine


def plan_engine(
    plan: FitPlan,
    params: Params,
    model: FittedKerasModel,
    callbacks: NamedCallbacks,
    *,
    batches: Iterable[Batch],
    epochs: int,
    call_options: Params,
    in_search: bool,
) -> FitPlan:
    """Return the plan with its engine decided, for some epochs on the training `batches`.

    This comes after `on_train_begin`, since the batches depend on the seed of a resumed run.
    `call_options` go to the model's `call`. `in_search` tells that the fit is inside `vectorized`.
    """
    check_divisible(plan, model)
    model_trains = model.has_own("train_step")
    model_tests = model.has_own("test_step")
    if model_trains or model_tests:
        _check_own_step(params, call_options)
    if model_trains:
        _check_own_update(plan, params, model, callbacks)

    # A stream of batches has no length. It is taken to be long.
    n_steps: float = epochs * (length_hint(batches) or MANY_STEPS)
    eager_reason = _why_not_traced(plan, params["accelerator"], model)

    required_by = _setting_that_requires_tracing(plan, params)
    compile_options = plan.compile_options
    if eager_reason is None and n_steps < FEWEST_STEPS and _only_asks_for_speed(plan, params):
        required_by = None
        compile_options = None
    if compile_options is not None and not _can_compile(compile_options, plan, required_by):
        compile_options = None

    if required_by:
        n_steps = math.inf
    if eager_reason is None and n_steps < FEWEST_STEPS:
        eager_reason = f"a fit of fewer than {FEWEST_STEPS} steps is over before tracing pays"

    runs_dataset_code = getattr(batches, "batch_size", None) is None
    engine = EnginePlan(
        eager_reason=eager_reason,
        override_reason=_override_reason(plan),
        required_by=required_by,
        compile_options=compile_options,
        is_short=n_steps < MANY_STEPS and not in_search,  # The fits of a search share a recording.
        in_search=in_search,
        has_kernels=not plan.step.is_reference and plan.sharding is None,
        recheck_each_batch=runs_dataset_code or plan.may_change_model_between_batches(),
        single_steps_reason=plan.work_between_batches or _why_optimizer_needs_loop(model),
        model_trains=model_trains,
        model_tests=model_tests,
    )
    return replace(plan, engine=engine)


def _setting_that_requires_tracing(plan: FitPlan, params: Params) -> str | None:
    if plan.compile_options is not None:
        return "compile=True" if params["compile"] else "accelerate's dynamo_backend"
    return "engine='traced'" if params["engine"] == "traced" else None


def _only_asks_for_speed(plan: FitPlan, params: Params) -> bool:
    """Tell whether a net has `compile=True` on a CPU, and no setting that insists on more."""
    is_on_cpu = plan.step.device.type == "cpu"
    return is_on_cpu and plan.compile_options == {} and params["engine"] != "traced"


def _can_compile(options: Params, plan: FitPlan, required_by: str | None) -> bool:
    """Tell whether torch has the compiler that it needs, and warn if it has not."""
    if options.get("backend", "inductor") != "inductor":
        return True
    missing = missing_compiler(plan.step.device)
    if missing:
        warnings.warn(
            f"{required_by} needs {missing}, but torch finds none, so the traced step runs without "
            "being compiled. Install one, or do without compiling.",
            stacklevel=2,
        )
    return not missing


def _override_reason(plan: FitPlan) -> str | None:
    overridden = plan.overridden(*STEP_METHODS)
    return f"{plan.net_name} overrides {overridden[0]}" if overridden else None


def _why_not_traced(
    plan: FitPlan, accelerator: Accelerator | None, model: FittedKerasModel
) -> str | None:
    if plan.step.is_reference:
        return "the net has engine='eager'"
    if model.module.run_eagerly:
        return "the model was compiled with run_eagerly=True"
    if model.has_own("train_step"):
        return f"{type(model.module).__name__} overrides train_step"
    override_reason = _override_reason(plan)
    if override_reason is not None:
        # The user's code then runs around a replay of the model alone, which does not cover these.
        if plan.compile_options is not None:
            return f"{override_reason}, which cannot be compiled with the model"
        if plan.is_distributed:
            return f"{override_reason}, and trains on several processes"
        if plan.step.mixed_precision != "no":
            return f"{override_reason}, and uses mixed precision"
    if accelerator is not None and overrides(accelerator, "backward", Accelerator):
        return "the accelerator overrides backward"

    if plan.prepared_mode is not None:
        return f"accelerate's {plan.prepared_mode} mode makes the update"
    if plan.sharding is not None:
        return "its weights are sharded"
    if plan.is_distributed:
        if plan.step.sync_batchnorm:
            return "it has sync_batchnorm=True"
        if ddp_settings(accelerator).comm_hook.value != "no":
            return "DistributedDataParallel has a comm_hook"
        if is_summed(compiling.flat_losses(model.criterion)):
            return "several processes need the penalties of a summed loss apart"

    if torch.is_autocast_enabled(plan.step.device.type):
        return "fit was called inside torch.autocast"
    return None


def _why_optimizer_needs_loop(model: FittedKerasModel) -> str | None:
    """Say why a chunk cannot step the optimizer. It takes one well-known one, without closure."""
    is_well_known = len(model.optimizers()) == 1 and is_library(model.optimizer)
    if is_well_known and not needs_closure(model.optimizer):
        return None
    return "its optimizer may need a closure"


def _check_own_step(params: Params, call_options: Params) -> None:
    """Refuse what cannot reach a model's own `train_step` or `test_step`."""
    if call_options:
        raise TypeError(
            f"The fit argument {next(iter(call_options))!r} cannot reach a model that has its own "
            "train_step or test_step. Make it an attribute of the model."
        )
    if params.get("ignore_label") is not None:
        raise ValueError(
            "ignore_label cannot be honoured in a model's own train_step or test_step. Override "
            "compute_loss instead."
        )


def _check_own_update(
    plan: FitPlan, params: Params, model: FittedKerasModel, callbacks: NamedCallbacks
) -> None:
    """Refuse what needs a say in the update, when the model makes that update itself."""
    # A submodel's optimizer does not count, since it may be left from the training of a backbone.
    own_optimizers = {held.optimizer for held in held_by(model.module) if held.layer == 0}
    has_optimizers = len(own_optimizers) > 1
    has_chosen_optimizer = (
        params["lr"] is not None
        or params["optimizer"] is not None
        or bool(params_for("optimizer", params))
    )
    conflicts = {
        "a torch optimizer": not isinstance(model.optimizer, KerasOptimizer),
        "a torch criterion": compiling.is_torch_criterion(model.criterion),
        "lr or optimizer, since it has optimizers of its own": has_optimizers
        and has_chosen_optimizer,
        "an overridden step method of the net": bool(plan.overridden(*STEP_METHODS)),
    }
    refused = plan.update_settings + [name for name, applies in conflicts.items() if applies]

    for name, callback in callbacks:
        is_scorer = isinstance(callback, ScoringBase)
        needs_output = (
            is_scorer and callback.on_train and uses_cache(callback, params["use_caching"])
        )
        drives_one_optimizer = has_optimizers and isinstance(callback, LRScheduler)
        if traits_of(callback).uses_gradients or needs_output or drives_one_optimizer:
            refused.append(f"the callback {name}")

    if refused:
        raise ValueError(
            f"{type(model.module).__name__} has its own train_step, which cannot be combined with "
            f"{' or with '.join(refused)}. Remove that, or override compute_loss instead."
        )
