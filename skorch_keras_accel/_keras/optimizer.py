"""A model's Keras optimizer, presented as the torch optimizer that skorch expects."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import compress
from typing import Any

import keras
import torch

from .._compat import keras_optimizers
from .._compat.keras import Variables
from .._compat.torch import is_copy_on_write
from .._utils.cheap_copies import for_sharing
from .._utils.types import Params, Tensors
from . import variables as variables_
from .disk_weights import writing_like
from .fused import FusedUpdate
from .param_group import KerasParamGroup
from .shared_weights import sharing_equal_values

#: How values of the parameter groups are stored: a dict per group for a `MultiOptimizer`, and
#: just the one dict for any other optimizer.
StoredByGroup = dict[str, Any] | list[dict[str, Any]]


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer inside a `LossScaleOptimizer`, whose job the net's GradScaler does."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def ensure_built(optimizer: keras.Optimizer, model: keras.Model, needed: Variables) -> None:
    """Give the optimizer state for the `needed` variables, also if it was built without them.

    That happens when a layer is made trainable after the first step.
    """
    inner = unwrapped(optimizer)
    built_ids = {id(variable) for variable in keras_optimizers.built_on(inner)}
    wanted_ids = built_ids | {id(variable) for variable in needed}
    if wanted_ids == built_ids:
        return

    # The variables are taken in the model's order, and a shared one only once.
    variables_by_id = {id(variable): variable for variable in model.variables}
    wanted = [variable for variable in variables_by_id.values() if id(variable) in wanted_ids]
    with writing_like(model):
        if inner.built:
            keras_optimizers.extend_optimizer(inner, wanted)
        else:
            optimizer.build(wanted)


def optimizer_state(optimizer: keras.Optimizer, model: keras.Model) -> dict[str, Any]:
    """Return an optimizer's values, and the positions of the variables that it was built on."""
    positions = {id(variable): position for position, variable in enumerate(model.variables)}
    built_on = [
        positions[id(variable)] for variable in keras_optimizers.built_on(unwrapped(optimizer))
    ]
    values = [variables_.whole(variable.value.detach()).cpu() for variable in optimizer.variables]
    return {"built_on": built_on, "values": values}


def load_optimizer_state(optimizer: keras.Optimizer, model: keras.Model, state: Params) -> None:
    """Build an optimizer on the variables that an `optimizer_state` names, and load its values."""
    variables = model.variables
    if max(state["built_on"], default=-1) >= len(variables):
        raise ValueError("The stored optimizer belongs to a model with more variables.")

    built_on = [variables[position] for position in state["built_on"]]
    inner = unwrapped(optimizer)
    if keras_optimizers.built_on(inner):
        with writing_like(model):
            keras_optimizers.extend_optimizer(inner, built_on)
    else:
        ensure_built(optimizer, model, built_on)

    targets = [variable.value for variable in optimizer.variables]
    variables_.assign(targets, state["values"], "optimizer")


class KerasOptimizer(torch.optim.Optimizer):
    """A torch optimizer that steps `model.optimizer` on the `.grad` of the model's variables.

    The base constructor is not called, because it would wrap `step` in profiler hooks that cost as
    much as the update.

    Attributes
    ----------
    optimizer
        The model's Keras optimizer.
    inner
        The optimizer that makes the updates: `optimizer`, or the one that it wraps to scale losses.
    fuse
        Whether `step` may use a `FusedUpdate` instead of Keras's own `apply`.
    variables, params
        The variables that are updated whenever they have a gradient, and their tensors.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model
        self.optimizer = model.optimizer
        self.inner = unwrapped(self.optimizer)
        self.param_groups: list[Any] = []
        self.state = {}  # type: ignore[assignment]
        self.fuse = False
        self.track(list(variables_.learnable(model).values()))

    def track(self, variables: Variables) -> None:
        """Set the variables to update whenever they have a gradient."""
        self.variables = variables
        self._drop_removed_variables()
        self.params = [variable.value for variable in variables]
        self._regroup_params()
        self._had_gradient: list[bool] = []
        self._fused: FusedUpdate | None = None

    def _drop_removed_variables(self) -> None:
        """Forget the state of weights that the model no longer has."""
        built_on = keras_optimizers.built_on(self.inner)
        if not built_on:
            return
        present_ids = {id(variable) for variable in self.model.variables}
        kept = [variable for variable in built_on if id(variable) in present_ids]
        if len(kept) < len(built_on):
            keras_optimizers.extend_optimizer(self.inner, kept)

    def _regroup_params(self) -> None:
        """Fill `param_groups`. Existing groups are reused, since schedulers add entries to them."""
        old_groups = {group.optimizer: group for group in self.param_groups}
        groups = []
        for optimizer, params in self._params_by_optimizer().items():
            if optimizer in old_groups:
                group = old_groups[optimizer]
                group["params"] = params
            else:
                group = KerasParamGroup(optimizer, params)
            groups.append(group)

        self.param_groups = groups
        self.defaults = {key: groups[0][key] for key in groups[0].forwarded}

    def _params_by_optimizer(self) -> dict[keras.Optimizer, Tensors]:
        """Return the parameters of each group. Each optimizer in a `MultiOptimizer` is a group."""
        if not keras_optimizers.is_multi(self.inner):
            return {self.inner: self.params}

        trainable = [variable for variable in self.variables if variable.trainable]
        ensure_built(self.optimizer, self.model, trainable)
        params_by_part: dict[keras.Optimizer, Tensors] = {}
        for part in self.inner.optimizers:
            params_by_part[part] = []
        for variable in self.variables:
            part = keras_optimizers.part_for(self.inner, variable)
            if part in params_by_part:
                params_by_part[part].append(variable.value)
        return params_by_part

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        update = self.prepare()
        if update is None:
            return loss

        gradients = [param.grad for param in update.params]
        with torch.no_grad():
            if self.fuse and update.applies():
                update(gradients)
            else:
                _apply_in_keras(self.inner, gradients, update.variables)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for param in self.params:
            param.grad = None

    def prepare(self) -> FusedUpdate | None:
        """Build the state for the weights that have a gradient, and return their update, if any."""
        has_gradient = [param.grad is not None for param in self.params]
        if not any(has_gradient):
            return None

        if self._last_update() is None or has_gradient != self._had_gradient:
            variables = list(compress(self.variables, has_gradient))
            ensure_built(self.optimizer, self.model, variables)
            self._fused = FusedUpdate(self.inner, variables)
            self._had_gradient = has_gradient
        return self._fused

    def is_bounded(self) -> bool:
        """Tell whether `step` is sure to turn a moderate gradient into a finite update."""
        update = self.prepare()
        return update is None or update.is_bounded()

    def fused(self, params: Tensors) -> FusedUpdate | None:
        """Return the fused update that `step` would use for exactly these parameters, if any."""
        update = self._last_update()
        if not self.fuse or update is None:
            return None
        if [id(param) for param in update.params] != [id(param) for param in params]:
            return None
        return update if update.applies() else None

    def _last_update(self) -> FusedUpdate | None:
        """Return the last update, unless its weights have since moved to another device."""
        update = self._fused
        if update is None or update.device != update.params[0].device:
            return None
        return update

    def state_dict(self) -> dict[str, Any]:
        settings = [_float_settings(group.optimizer) for group in self.param_groups]
        return {
            **optimizer_state(self.optimizer, self.model),
            "group": self.extras(),
            "settings": self._to_stored(settings),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_optimizer_state(self.optimizer, self.model, state_dict)
        for group, settings in self._with_groups(state_dict["settings"]):
            for name, value in settings.items():
                if hasattr(group.optimizer, name):
                    setattr(group.optimizer, name, value)
        self.load_extras(state_dict["group"])
        self._fused = None

    def take_over(self, other: keras.Optimizer, model: keras.Model) -> None:
        """Copy the state of another optimizer, built on `model`, but keep our learning rate.

        `model` has the same architecture as ours. No values are copied if the optimizers have
        different numbers of variables, as when only one of them has momentum.
        """
        other = unwrapped(other)
        positions = optimizer_state(other, model)["built_on"]
        variables = self.model.variables
        needed = [variables[position] for position in positions]
        sources = list(map(for_sharing, _tensors_except_learning_rate(other)))
        with sharing_equal_values() if any(map(is_copy_on_write, sources)) else nullcontext():
            ensure_built(self.optimizer, self.model, needed)

        targets = _tensors_except_learning_rate(self.inner)
        if len(targets) == len(sources):
            variables_.assign(targets, sources, "optimizer")

    def extras(self) -> Any:
        """Return the entries that schedulers have added to the parameter groups."""
        return self._to_stored([group.extras() for group in self.param_groups])

    def load_extras(self, extras: StoredByGroup) -> None:
        """Put the entries that `extras()` returned back into the parameter groups."""
        for group, entries in self._with_groups(extras):
            group.load_extras(entries)

    def _to_stored(self, by_group: list[dict[str, Any]]) -> StoredByGroup:
        return by_group if keras_optimizers.is_multi(self.inner) else by_group[0]

    def _with_groups(
        self, stored: StoredByGroup
    ) -> Iterable[tuple[KerasParamGroup, dict[str, Any]]]:
        """Pair each parameter group with its stored dict."""
        by_group = stored if isinstance(stored, list) else [stored]
        return zip(self.param_groups, by_group, strict=False)

    def __repr__(self) -> str:
        rates = ", ".join(f"lr={group['lr']:g}" for group in self.param_groups)
        return f"KerasOptimizer({type(self.inner).__name__}, {rates})"


def _apply_in_keras(optimizer: keras.Optimizer, gradients: list[Any], variables: Variables) -> None:
    """Update the variables with Keras's own `apply`.

    The optimizers in a `MultiOptimizer` are called one by one, because its own `apply` needs a
    gradient for every variable.
    """
    if keras_optimizers.is_multi(optimizer):
        owners = [keras_optimizers.part_for(optimizer, variable) for variable in variables]
        for part in dict.fromkeys(owners):
            is_owned = [owner is part for owner in owners]
            part_gradients = list(compress(gradients, is_owned))
            part_variables = list(compress(variables, is_owned))
            _apply_in_keras(part, part_gradients, part_variables)
        optimizer.iterations.assign_add(1)
        return

    # `apply` divides the gradients by this factor, though the loss was never multiplied by it.
    factor = optimizer.loss_scale_factor
    if factor:
        gradients = [gradient * factor for gradient in gradients]
    optimizer.apply(gradients, variables)


def _float_settings(optimizer: keras.Optimizer) -> dict[str, float]:
    """Return the public float attributes, such as `momentum`, which a callback may have changed."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if type(value) is float and not name.startswith("_")
    }


def _tensors_except_learning_rate(optimizer: keras.Optimizer) -> Tensors:
    learning_rate = keras_optimizers.learning_rate_source(optimizer)
    return [variable.value for variable in optimizer.variables if variable is not learning_rate]
