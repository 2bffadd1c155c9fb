"""Private API of Keras's optimizers: their slots, their learning rate and their parts."""

from typing import Any

import keras
import torch

from .keras import BASE_ATTRIBUTES, Variables

#: The attributes in which Adam and RMSprop list their two kinds of state, for `slots`.
MOMENTUMS = "_momentums"
VELOCITIES = "_velocities"


def is_multi(optimizer: object) -> bool:
    """Tell whether an optimizer hands its variables on to several others."""
    return isinstance(optimizer, keras.optimizers.MultiOptimizer)


def optimizer_map(multi: keras.optimizers.MultiOptimizer) -> Any:
    """Return the `OptimizerMap` or the function that a `MultiOptimizer` was given."""
    return multi._optimizer_map


def part_for(multi: keras.optimizers.MultiOptimizer, variable: keras.Variable) -> keras.Optimizer:
    """Return the optimizer within a `MultiOptimizer` that updates a variable."""
    indices = getattr(multi, "_var_to_optimizer_idx", {})
    index = indices.get(multi._var_key(variable))
    return multi._optimizer_map(variable) if index is None else multi.optimizers[index]


def learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """Return the variable, schedule or function behind `optimizer.learning_rate`."""
    return optimizer._learning_rate


def optimizer_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """Return the constructor's arguments, with a schedule as an object and not as a config."""
    rate = optimizer._learning_rate
    if isinstance(rate, keras.Variable):
        return optimizer.get_config()

    # A schedule need not have a `get_config`, so the config is taken from a copy without it.
    view = object.__new__(type(optimizer))
    vars(view).update(vars(optimizer), _learning_rate=None)
    return {**view.get_config(), "learning_rate": rate}


def built_on(optimizer: keras.Optimizer) -> Variables:
    """Return the variables that an optimizer has state for."""
    return list(optimizer._trainable_variables)


def decay_exclusions(optimizer: keras.Optimizer) -> tuple[set[int], str | None]:
    """Return what `exclude_from_weight_decay` was given: ids of variables, and a pattern."""
    variable_ids: set[int] = getattr(optimizer, "_exclude_from_weight_decay", set())
    regex = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    return variable_ids, None if regex is None else regex.pattern


def extend_optimizer(optimizer: keras.Optimizer, variables: Variables) -> None:
    """Build an optimizer again on other variables, and keep the state of those it had."""
    if is_multi(optimizer):
        _extend_multi_optimizer(optimizer, variables)
        return

    old_variables = built_on(optimizer)
    old_attributes = dict(vars(optimizer))
    _unbuild(optimizer)
    optimizer.build(variables)

    for name, old_state in old_attributes.items():
        new_state = getattr(optimizer, name)
        if new_state is old_state or name == "_trainable_variables":
            continue

        # An attribute holds slots by key, or one slot for each variable, or a single value.
        if isinstance(old_state, dict):
            for key, old_slot in old_state.items():
                if key in new_state:
                    _copy_slot(source=old_slot, target=new_state[key])
        elif isinstance(old_state, list) and len(old_state) == len(old_variables):
            old_slots = {
                id(variable): slot for variable, slot in zip(old_variables, old_state, strict=True)
            }
            for variable, new_slot in zip(variables, new_state, strict=False):
                _copy_slot(source=old_slots.get(id(variable)), target=new_slot)
        else:
            _copy_slot(source=old_state, target=new_state)


def _extend_multi_optimizer(multi: keras.optimizers.MultiOptimizer, variables: Variables) -> None:
    for part in multi.optimizers:
        if part.built:
            assigned = [variable for variable in variables if part_for(multi, variable) is part]
            extend_optimizer(part, assigned)
    multi.built = False
    multi.build(variables)


def _unbuild(optimizer: keras.Optimizer) -> None:
    """Make an optimizer forget its variables, except for its step count and its learning rate."""
    for variable in optimizer.variables:
        if variable is not optimizer._iterations and variable is not optimizer._learning_rate:
            optimizer._untrack_variable(variable)
    optimizer.built = False
    optimizer._trainable_variables_indices = {}


def _copy_slot(*, source: object, target: Any) -> None:
    if isinstance(source, keras.Variable):
        target.assign(source)


def slots(optimizer: keras.Optimizer, name: str, variables: Variables) -> list[torch.Tensor]:
    """Return one kind of state, such as `MOMENTUMS`, for each of the variables."""
    state = getattr(optimizer, name)
    return [state[optimizer._get_variable_index(variable)].value for variable in variables]


def slot_owners(optimizer: keras.Optimizer) -> list[tuple[keras.Variable, keras.Variable]]:
    """Return each variable that an optimizer keeps for a weight, with that weight."""
    if is_multi(optimizer):
        return [pair for part in optimizer.optimizers for pair in slot_owners(part)]

    weights = built_on(optimizer)
    pairs: list[tuple[Any, Any]] = []
    for name, state in vars(optimizer).items():
        is_per_weight = isinstance(state, list) and len(state) == len(weights)
        if is_per_weight and name not in BASE_ATTRIBUTES:
            pairs.extend(zip(state, weights, strict=True))
    return [(slot, weight) for slot, weight in pairs if isinstance(slot, keras.Variable)]


def decays(optimizer: keras.Optimizer, variable: keras.Variable) -> bool:
    """Tell whether weight decay applies to a variable."""
    return optimizer._use_weight_decay(variable)


def clip_gradients(optimizer: keras.Optimizer, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Apply an optimizer's `clipnorm`, `global_clipnorm` or `clipvalue`."""
    return optimizer._clip_gradients(gradients)
