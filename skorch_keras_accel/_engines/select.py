"""Makes the engines that the plan of a Keras net names."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from .._fit.methods import LoopMethods
from .._fit.plan import FitPlan
from .._keras.optimizer import KerasOptimizer
from .._targets import WideRegression
from .._tracing.forward import assemble_forward, record_forward
from .._tracing.tracer import MANY_OPERATORS, Tracer
from .._utils.types import Params
from .base import Engine, Engines
from .chunks import ChunkRunner
from .custom_step import CustomStepEngine
from .eager import EagerEngine
from .forward_replay import ForwardReplayEngine
from .step_replay import StepReplayEngine
from .traced import TracedEngine


def make_engines(
    plan: FitPlan,
    make_engine: Callable[[type[EagerEngine]], EagerEngine],
    loop_methods: LoopMethods,
    options: Params,
    why_not_interleaved: Callable[[], str | None],
) -> Engines:
    """Return the engines for training and validation.

    `make_engine` makes an eager engine of some class. `options` go to the model's `call`.
    """
    eager = make_engine(EagerEngine)
    if not eager.params:
        warnings.warn("The model has no trainable weights.", stacklevel=2)
    if isinstance(eager.model.optimizer, KerasOptimizer):
        eager.model.optimizer.fuse = not plan.step.is_reference

    tracer = Tracer(
        roots=partial(_recording_roots, eager, options),
        required_by=plan.engine.required_by,
        compile_options=plan.engine.compile_options,
    )
    if plan.engine.is_short:
        tracer.most_operators = MANY_OPERATORS

    usual: Engine = eager
    if plan.engine.eager_reason is not None:
        tracer.give_up(plan.engine.eager_reason)  # It raises if the user has ruled out eager steps.
    else:
        chunks = ChunkRunner(plan, eager.model, eager.progress, loop_methods, why_not_interleaved)
        traced = TracedEngine(eager, tracer, chunks)
        has_override = plan.engine.override_reason is not None
        usual = _engine_for_overrides(make_engine, traced, options) if has_override else traced

    if not (plan.engine.model_trains or plan.engine.model_tests):
        return Engines(train=usual, valid=usual)
    custom = make_engine(CustomStepEngine)
    return Engines(
        train=custom if plan.engine.model_trains else usual,
        valid=custom if plan.engine.model_tests else usual,
    )


def _engine_for_overrides(
    make_engine: Callable[[type[EagerEngine]], EagerEngine], traced: TracedEngine, options: Params
) -> Engine:
    """Return the engine that replays as much of a step as the net's own methods leave to us."""
    plan = traced.eager.plan
    has_whole_steps = not plan.overridden("infer", "get_loss")
    engine = make_engine(StepReplayEngine if has_whole_steps else ForwardReplayEngine)
    assert isinstance(engine, ForwardReplayEngine)

    roots = [engine.module, options, {"settings": dict(vars(plan.step))}]
    forward_tracer = replace(
        traced.tracer, roots=lambda: roots, record=record_forward, assemble=assemble_forward
    )
    engine.replay_calls_with(forward_tracer, options)

    if isinstance(engine, StepReplayEngine):
        traced.tracer.required_by = None  # Replays of the forward pass will do.
        engine.replay_steps_with(traced)
    return engine


def _recording_roots(eager: EagerEngine, options: Params) -> list[object]:
    """Return all that a recording depends on. Nets share one only if these are alike."""
    targets = eager.model.targets
    # The values of labels do not reach the step, so the folds of a search may differ in them.
    target_form = {
        name: value.shape if isinstance(value, np.ndarray) else value
        for name, value in vars(targets).items()
    }
    further_roots: Params = {
        "settings": dict(vars(eager.plan.step)),
        "checkpoints": eager.plan.checkpoints_blocks,
        "targets": (type(targets), target_form),
        "weights": eager.params,
    }
    if isinstance(targets, WideRegression):
        further_roots["mapping"] = eager.nonlinearity  # The metrics use it.
    return [eager.module, eager.model.criterion, options, further_roots]
