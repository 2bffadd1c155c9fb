"""The one place that chooses the engine of a Keras net."""

import math
import warnings
from collections.abc import Iterable
from functools import partial
from operator import length_hint

import numpy as np
import torch
from accelerate import Accelerator

from .._compat.torch import missing_compiler
from .._data import Batch
from .._distributed.base import Strategy
from .._fit.accumulation import is_summed
from .._fit.settings import Settings
from .._fit.setup import FitSetup
from .._keras import compiling
from .._keras.adapter import KerasAdapter
from .._keras.optimizer import KerasOptimizer
from .._targets import WideRegression
from .._tracing.stacking.schedule import SearchTask
from .._tracing.tracer import FEWEST_STEPS, MANY_OPERATORS, MANY_STEPS, Tracer
from .._utils.overrides import overrides
from .._utils.types import Params
from .base import Engine, Engines
from .chunks import LOOP_METHODS, ChunkRunner
from .custom_step import CustomStepEngine, check_custom_step
from .eager import EagerEngine
from .traced import TracedEngine

#: A subclass of the net that overrides one of these may run Python that a replay would skip.
STEP_METHODS = ("train_step", "train_step_single", "validation_step", "infer", "get_loss")


def select_engines(
    setup: FitSetup[KerasAdapter], strategy: Strategy, batches: Iterable[Batch], options: Params
) -> Engines:
    """Return the engines for a fit on some training batches. `options` go to the model's `call`."""
    net, adapter = setup.net, setup.adapter
    trains_itself, tests_itself = adapter.has_own("train_step"), adapter.has_own("test_step")
    if options and (trains_itself or tests_itself):
        raise TypeError(
            f"The fit argument {next(iter(options))!r} cannot reach a model that has its own "
            "train_step or test_step. Make it an attribute of the model."
        )
    if (trains_itself or tests_itself) and getattr(net, "ignore_label", None) is not None:
        raise ValueError(
            "ignore_label cannot be honoured in a model's own train_step or test_step. Override "
            "compute_loss instead."
        )
    if trains_itself:
        check_custom_step(setup, adapter.overridden(STEP_METHODS))
    if isinstance(net.optimizer_, KerasOptimizer):
        net.optimizer_.fuse = net.engine != "eager"
    recheck_each_batch = (
        getattr(batches, "batch_size", None) is None  # A dataset's code runs between steps.
        or bool(adapter.overridden(LOOP_METHODS) or setup.hooks.having("may_change_model"))
    )
    has_kernels = net.engine != "eager" and not strategy.is_sharded
    eager = EagerEngine(setup, recheck_each_batch, has_kernels)
    if not eager.params:
        warnings.warn("The model has no trainable weights.", stacklevel=2)

    required_by = "engine='traced'" if net.engine == "traced" else None
    if (compiling_options := Settings(adapter).compile_options()) is not None:
        required_by = "compile=True" if net.compile else "accelerate's dynamo_backend"
        compiling_options = _if_possible(compiling_options, required_by, setup.device)
    tracer = Tracer(partial(_roots, eager, options), required_by, compiling_options)
    # A stream of batches has no length.
    n_steps = (
        math.inf if required_by else setup.progress.epochs * (length_hint(batches) or MANY_STEPS)
    )
    if (
        n_steps < MANY_STEPS and SearchTask.current() is None
    ):  # The fits of a search share one recording.
        tracer.most_operators = MANY_OPERATORS
    usual: Engine = TracedEngine(eager, tracer, ChunkRunner(setup, strategy.is_distributed))
    if reason := _why_not_traced(setup, strategy) or _too_short(n_steps):
        tracer.give_up(reason)  # It raises if the user has ruled out the eager engine.
        usual, eager.reason = eager, reason
    if not (trains_itself or tests_itself):
        return Engines(usual, usual)
    custom = CustomStepEngine(setup, recheck_each_batch, has_kernels)
    custom.is_distributed = strategy.is_distributed
    custom.reason = eager.reason
    return Engines(custom if trains_itself else usual, custom if tests_itself else usual)


def _why_not_traced(setup: FitSetup[KerasAdapter], strategy: Strategy) -> str | None:
    net, model = setup.net, setup.adapter.model
    if net.engine == "eager":
        return "the net has engine='eager'"
    if model.run_eagerly:
        return "the model was compiled with run_eagerly=True"
    if setup.adapter.has_own("train_step"):
        return f"{type(model).__name__} overrides train_step"
    for name in setup.adapter.overridden(STEP_METHODS):
        return f"{type(net).__name__} overrides {name}"
    if net.accelerator is not None and overrides(net.accelerator, "backward", Accelerator):
        return "the accelerator overrides backward"
    if reason := strategy.why_not_traced():
        return reason
    if strategy.is_distributed and is_summed(compiling.flat_losses(net.criterion_)):
        return "several processes need the penalties of a summed loss apart"
    if torch.is_autocast_enabled(setup.device.type):
        return "fit was called inside torch.autocast"
    return None


def _too_short(n_steps: float) -> str | None:
    if n_steps >= FEWEST_STEPS:
        return None
    return f"a fit of fewer than {FEWEST_STEPS} steps is over before tracing pays"


def _if_possible(options: Params, required_by: str, device: torch.device) -> Params | None:
    """Return the options for compiling, or None with a warning if there is no compiler."""
    is_default = options.get("backend", "inductor") == "inductor"
    if is_default and (missing := missing_compiler(device)):
        warnings.warn(
            f"{required_by} needs {missing}, but torch finds none, so the traced step runs without "
            "being compiled. Install one, or do without compiling.",
            stacklevel=2,
        )
        return None
    return options


def _roots(eager: EagerEngine, options: Params) -> list[object]:
    """Return the model and its loss, and what the net's own part of a step depends on."""
    precision, targets = eager.setup.precision, eager.setup.adapter.model_state.targets
    form = {k: v.shape if isinstance(v, np.ndarray) else v for k, v in vars(targets).items()}
    numerics = precision.name, precision.autocast_options, precision.device
    ours = {"targets": (type(targets), form), "precision": numerics, "weights": eager.params}
    if isinstance(targets, WideRegression):
        ours["mapping"] = eager.net.predict_nonlinearity  # The metrics use it.
    return [eager.model, eager.net.criterion_, options, ours]
