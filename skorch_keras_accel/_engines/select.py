"""Makes the engines that the plan of a Keras net names."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

from .._fit.methods import LoopMethods
from .._fit.plan import FitPlan
from .._keras.optimizer import KerasOptimizer
from .._targets import WideRegression
from .._tracing.forward import assemble_forward, record_forward
from .._tracing.tracer import MANY_OPERATORS, Tracer, refuse_if_tracing_is_required
from .._utils.types import Params
from .base import Engine, Engines
from .chunks import ChunkRunner
from .custom_step import CustomStepEngine
from .eager import EagerEngine
from .forward_replay import ForwardReplayEngine
from .traced import TracedEngine


def make_engines(
    plan: FitPlan,
    make_engine: Callable[[Callable[..., EagerEngine]], EagerEngine],
    loop_methods: LoopMethods,
    options: Params,
    why_not_interleaved: Callable[[], str | None],
) -> Engines:
    """Return the engines for training and validation.

    `make_engine` calls a constructor with the arguments of `EagerEngine`. `options` go to the
    model's `call`.
    """
    eager = make_engine(EagerEngine)
    if not eager.params:
        warnings.warn("The model has no trainable weights.", stacklevel=2)
    if isinstance(eager.model.optimizer, KerasOptimizer):
        eager.model.optimizer.fuse = not plan.step.is_reference

    usual: Engine = eager
    if plan.engine.eager_reason is not None:
        refuse_if_tracing_is_required(plan.engine.required_by, plan.engine.eager_reason)
    elif plan.engine.override_reason is not None:
        tracer = _forward_tracer(eager, options)
        usual = make_engine(partial(ForwardReplayEngine, tracer=tracer, options=options))
    else:
        chunks = ChunkRunner(plan, eager.model, eager.progress, loop_methods, why_not_interleaved)
        usual = TracedEngine(eager, _step_tracer(eager, options), chunks)

    if not (plan.engine.model_trains or plan.engine.model_tests):
        return Engines(train=usual, valid=usual)
    custom = make_engine(CustomStepEngine)
    return Engines(
        train=custom if plan.engine.model_trains else usual,
        valid=custom if plan.engine.model_tests else usual,
    )


def _step_tracer(eager: EagerEngine, options: Params) -> Tracer:
    """Return a tracer of whole steps, with their loss, metrics and backward pass."""
    return Tracer(
        roots=partial(_recording_roots, eager, options),
        required_by=eager.plan.engine.required_by,
        compile_options=eager.plan.engine.compile_options,
        most_operators=_most_operators(eager.plan),
        in_search=eager.plan.engine.in_search,
    )


def _forward_tracer(eager: EagerEngine, options: Params) -> Tracer:
    """Return a tracer of the model's call alone."""
    roots = [eager.module, options, {"settings": dict(vars(eager.plan.step))}]
    return Tracer(
        roots=lambda: roots,
        required_by=eager.plan.engine.required_by,
        most_operators=_most_operators(eager.plan),
        record=record_forward,
        assemble=assemble_forward,
    )


def _most_operators(plan: FitPlan) -> float:
    return MANY_OPERATORS if plan.engine.is_short else math.inf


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
