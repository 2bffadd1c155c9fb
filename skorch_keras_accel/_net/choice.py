"""Which way a fit can take: traced, eager, or through the model's own `train_step`."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from skorch.callbacks import LRScheduler
from skorch.callbacks.scoring import ScoringBase
from skorch.history import History

from .._accumulation import is_summed
from .._compat.torch import missing_compiler
from .._data.loading import Loader
from .._engine.tracer import Tracer
from .._keras import compiling, probe, storage
from .._keras.object_graph import is_library
from .._keras.optimizer import KerasOptimizer
from .._mixin.settings import needs_closure
from .._runtime import Runtime
from ..callbacks._bridge import BATCH_HOOKS, acts_per_batch, implements

#: Recording costs about as much as this many eager steps save.
FEWEST_STEPS = 16
#: A run of batches does not call these.
LOOP_METHODS = (*BATCH_HOOKS, "notify", "get_train_step_accumulator", "_step_optimizer")


def make_tracer(net: Any, overridden: list[str], n_steps: int, options: dict[str, Any]) -> Tracer:
    """Return a tracer, which has given up already if it is known that it should."""
    demand = "engine='traced'" if net.engine == "traced" else None
    compile_options = None
    if net.compile:
        demand, compile_options = "compile=True", _compile_options(net)
    tracer = Tracer(partial(_roots, net, options), demand, compile_options)
    if obstacle := _obstacle(net, overridden):
        tracer.give_up(obstacle)
    elif n_steps < FEWEST_STEPS and demand is None:
        tracer.give_up(f"a fit of fewer than {FEWEST_STEPS} steps is over before tracing pays")
    return tracer


def _compile_options(net: Any) -> dict[str, Any] | None:
    options = net.get_params_for("compile")
    is_default = options.get("backend", "inductor") == "inductor"
    if is_default and (missing := missing_compiler(net._runtime.device)):
        warnings.warn(
            f"compile=True needs {missing}, but torch finds none, so the traced step runs without "
            "being compiled. Install one, or set compile=False.",
            stacklevel=2,
        )
        return None
    return options


def _roots(net: Any, options: dict[str, Any]) -> list[object]:
    """Return the model and its loss, and what the net's own part of a step depends on."""
    runtime, targets = net._runtime, net._targets
    form = {k: v.shape if isinstance(v, np.ndarray) else v for k, v in vars(targets).items()}
    precision = runtime.precision, runtime.autocast_options, runtime.device
    ours = {"targets": (type(targets), form), "precision": precision, "weights": net._engine.params}
    return [net.module_, net.criterion_, options, ours]


def _obstacle(net: Any, overridden: list[str]) -> str | None:
    model, accelerator = net.module_, net.accelerator
    if net.engine == "eager":
        return "the net has engine='eager'"
    if model.run_eagerly:
        return "the model was compiled with run_eagerly=True"
    if probe.overrides(model, "train_step"):
        return f"{type(model).__name__} overrides train_step"
    if overridden:
        return f"{type(net).__name__} overrides {overridden[0]}"
    if accelerator is not None and type(accelerator).backward is not Accelerator.backward:
        return "the accelerator overrides backward"
    if net._runtime.sharded:
        return "its weights are sharded"
    if net._runtime.group is not None and is_summed(compiling.flat_losses(net.criterion_)):
        return "several processes need the penalties of a summed loss apart"
    if torch.is_autocast_enabled(net._runtime.device.type):
        return "fit was called inside torch.autocast"
    return None


def between_batches(net: Any, batches: Any) -> str | None:
    """Name what has to happen between two training batches, and so rules out runs of them."""
    runtime, (optimizer, *others) = net._runtime, net._all_optimizers()
    if net._engine.tracer.obstacle is not None:
        return f"it runs eagerly: {net._engine.tracer.obstacle}"
    for name, callback in net.callbacks_:
        if acts_per_batch(callback):
            return f"the callback {name} acts on every batch"
    for name in net._overridden(LOOP_METHODS):
        return f"{type(net).__name__} overrides {name}"
    if type(batches) is not Loader or batches.batch_size is None:
        return "its batches come from a dataset or a custom iterator"
    if runtime.accumulation > 1 or runtime.scaler is not None:
        return "it uses gradient accumulation or a GradScaler"
    if runtime.group is not None:
        return "it trains on several processes"
    if others or not is_library(optimizer) or needs_closure(optimizer):
        return "its optimizer may need a closure"
    if type(net.history) is not History:
        return f"its history is a {type(net.history).__name__}"
    return "a callback has stopped it" if runtime.stopping else None


def check_own_step(net: Any, runtime: Runtime, overridden: list[str]) -> None:
    """Refuse what needs a say in the update, when the model makes that update itself."""
    has_optimizers = len(storage.optimizers_of(net.module_)) > 1
    chosen = net.lr is not None or net.optimizer is not None or net.get_params_for("optimizer")
    conflicts = {
        "gradient_accumulation_steps": runtime.accumulation > 1,
        "mixed_precision='fp16' or a GradScaler": runtime.scaler is not None,
        "a torch optimizer": not isinstance(net.optimizer_, KerasOptimizer),
        "a torch criterion": compiling.is_torch_criterion(net.criterion_),
        "lr or optimizer, since it has optimizers of its own": has_optimizers and chosen,
        "an overridden step method of the net": overridden,
    }
    refused = [name for name, applies in conflicts.items() if applies]
    for name, callback in net.callbacks_:
        needs_output = (
            isinstance(callback, ScoringBase) and callback.on_train and callback.use_caching
        )
        schedules = has_optimizers and isinstance(callback, LRScheduler)
        if implements(callback, "on_grad_computed") or needs_output or schedules:
            refused.append(f"the callback {name}")
    if refused:
        raise ValueError(
            f"{type(net.module_).__name__} has its own train_step, which cannot be combined with "
            f"{' or with '.join(refused)}. Remove that, or override compute_loss instead."
        )
