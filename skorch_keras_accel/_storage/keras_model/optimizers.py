"""Reads the settings of a Keras optimizer, from which a new one without state can be made."""

from typing import Any

import keras
from keras.optimizers import OptimizerMap

from ..._compat import keras_optimizers
from ..._keras import variables
from ..._utils.types import Params
from .references import ByValue


def constructor_arguments(optimizer: keras.Optimizer, model: keras.Model | None) -> Params:
    """Return the arguments that make a like optimizer. They may hold other optimizers."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return {
            "inner_optimizer": optimizer.inner_optimizer,
            "initial_scale": optimizer.initial_scale,
            "dynamic_growth_steps": optimizer.dynamic_growth_steps,
            "name": optimizer.name,
        }
    if keras_optimizers.is_multi(optimizer):
        return {
            "loss_scale_factor": optimizer.loss_scale_factor,
            "name": optimizer.name,
            "optimizer_map": _explicit_map(optimizer, model),
        }

    arguments = keras_optimizers.optimizer_config(optimizer)
    if callable(arguments.get("learning_rate")):  # A schedule, whose class may be a local one.
        arguments["learning_rate"] = ByValue.if_needed(arguments["learning_rate"])
    return arguments


def _explicit_map(multi: keras.optimizers.MultiOptimizer, model: keras.Model | None) -> object:
    """Return the map of a `MultiOptimizer` as an `OptimizerMap`, also if it is a function.

    The optimizers that a function returns could not be copied, so the function's choice for each
    weight is written out.
    """
    given_map = keras_optimizers.optimizer_map(multi)
    if model is None or type(given_map) is OptimizerMap:
        return given_map

    optimizer_by_path: dict[str, Any] = {}
    for variable in variables.learnable(model).values():
        optimizer = keras_optimizers.part_for(multi, variable)
        if optimizer_by_path.get(variable.path, optimizer) is not optimizer:
            raise ValueError(
                f"The MultiOptimizer has different optimizers for two weights with the path "
                f"{variable.path!r}. Give their layers different names."
            )
        optimizer_by_path[variable.path] = optimizer

    default = next(iter(optimizer_by_path.values()))
    return OptimizerMap(default, optimizer_by_path)


def decay_exclusions(optimizer: keras.Optimizer, model: keras.Model | None) -> Params:
    """Describe what `exclude_from_weight_decay` was given, which is in no config.

    Variables are named by their positions in `model`.
    """
    excluded_ids, pattern = keras_optimizers.decay_exclusions(optimizer)
    model_variables = getattr(model, "variables", ())
    positions = [i for i, variable in enumerate(model_variables) if id(variable) in excluded_ids]
    if len(positions) < len(excluded_ids):
        raise ValueError(
            "The optimizer's exclude_from_weight_decay names variables of another model. Exclude "
            "them by name (var_names), or compile the model with this optimizer."
        )
    return {"excluded_positions": positions, "excluded_pattern": pattern}


def apply_decay_exclusions(optimizer: keras.Optimizer, stored: Params, model: keras.Model) -> None:
    """Restore what `decay_exclusions` returned."""
    excluded = [model.variables[position] for position in stored["excluded_positions"]]
    pattern = stored["excluded_pattern"]
    if excluded or pattern:
        patterns = [pattern] if pattern else None
        optimizer.exclude_from_weight_decay(var_list=excluded, var_names=patterns)
