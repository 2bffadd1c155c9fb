"""A model's Keras optimizer, presented as the torch optimizer that skorch expects."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._compat.keras import Variables
from .._utils.types import Params
from . import variables as variables_
from .fused import FusedUpdate

ByGroup = dict[str, Any] | list[dict[str, Any]]


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """Return the optimizer inside a `LossScaleOptimizer`, whose job the net's GradScaler does."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def ensure_built(optimizer: keras.Optimizer, model: keras.Model, needed: Variables) -> None:
    """Give the optimizer state for the `needed` variables, also if it was built without them.

    That happens when a layer is made trainable after the first step.
    """
    inner = unwrapped(optimizer)
    known = {id(variable) for variable in keras_compat.built_on(inner)}
    wanted = known | {id(variable) for variable in needed}
    if wanted != known:
        chosen = list({id(v): v for v in model.variables if id(v) in wanted}.values())
        if inner.built:
            keras_compat.extend_optimizer(inner, chosen)
        else:
            optimizer.build(chosen)


def optimizer_state(optimizer: keras.Optimizer, model: keras.Model) -> dict[str, Any]:
    """Return an optimizer's values, and the positions of the variables that it was built on."""
    positions = {id(variable): position for position, variable in enumerate(model.variables)}
    built_on = [positions[id(each)] for each in keras_compat.built_on(unwrapped(optimizer))]
    values = [variables_.whole(each.value.detach()).cpu() for each in optimizer.variables]
    return {"built_on": built_on, "values": values}


def load_optimizer_state(optimizer: keras.Optimizer, model: keras.Model, state: Params) -> None:
    variables = model.variables
    if max(state["built_on"], default=-1) >= len(variables):
        raise ValueError("The stored optimizer belongs to a model with more variables.")
    chosen = [variables[position] for position in state["built_on"]]
    if keras_compat.built_on(unwrapped(optimizer)):
        keras_compat.extend_optimizer(unwrapped(optimizer), chosen)
    else:
        ensure_built(optimizer, model, chosen)
    targets = [variable.value for variable in optimizer.variables]
    variables_.assign(targets, state["values"], "optimizer")


def _apply(optimizer: keras.Optimizer, gradients: list[Any], variables: Variables) -> None:
    """Update the variables with Keras's own `apply`.

    The optimizers in a `MultiOptimizer` are called one by one, because its own `apply` needs a
    gradient for every variable.
    """
    if keras_compat.is_multi(optimizer):
        parts = [keras_compat.part_for(optimizer, each) for each in variables]
        for part in dict.fromkeys(parts):
            chosen = [each is part for each in parts]
            _apply(part, list(compress(gradients, chosen)), list(compress(variables, chosen)))
        optimizer.iterations.assign_add(1)
        return
    if factor := optimizer.loss_scale_factor:  # `apply` divides by it.
        gradients = [gradient * factor for gradient in gradients]
    optimizer.apply(gradients, variables)


class _Group(dict[str, Any]):
    """A torch parameter group whose hyperparameters live in a Keras optimizer."""

    def __init__(self, optimizer: keras.Optimizer, params: list[torch.Tensor]) -> None:
        self.optimizer = optimizer
        self.forwarded = ["lr", *(["betas"] if hasattr(optimizer, "beta_2") else [])]
        self.forwarded += [key for key in ("momentum", "weight_decay") if hasattr(optimizer, key)]
        super().__init__(dict.fromkeys(self.forwarded), params=params)

    def __getitem__(self, key: str) -> Any:
        """Read a hyperparameter from the Keras optimizer.

        Keras rounds the learning rate to float32. The unrounded value that was last set is returned
        while it still matches, since schedulers multiply it repeatedly and errors would add up.
        """
        if key == "lr":
            rate, given = float(self.optimizer.learning_rate), super().__getitem__(key)
            return given if given is not None and np.float32(given) == np.float32(rate) else rate
        if key == "betas" and key in self.forwarded:
            return self.optimizer.beta_1, self.optimizer.beta_2
        return getattr(self.optimizer, key) if key in self.forwarded else super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            if not isinstance(keras_compat.learning_rate_source(self.optimizer), keras.Variable):
                raise ValueError(
                    "The optimizer's learning rate follows a Keras schedule, so it cannot also be "
                    "set. Remove the schedule or the callback that sets it."
                )
            self.optimizer.learning_rate = float(value)
        elif key == "betas" and key in self.forwarded:
            self.optimizer.beta_1, self.optimizer.beta_2 = value
        elif key in self.forwarded:
            if key == "momentum" and value and not self.optimizer.momentum:
                raise ValueError(
                    "A Keras optimizer without momentum cannot be given some later. Set "
                    "optimizer__momentum, or cycle_momentum=False on the scheduler."
                )
            setattr(self.optimizer, key, value)
        super().__setitem__(key, value)

    def get(self, key: str, default: object = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def extras(self) -> dict[str, Any]:
        """Return the entries that schedulers have added to this group, such as `initial_lr`."""
        noted = {key: value for key, value in self.items() if key not in self.forwarded}
        return {**noted, "params": None, "lr": self["lr"]}


class KerasOptimizer(torch.optim.Optimizer):
    """Steps `model.optimizer` on the `.grad` of the model's variables.

    The base constructor is not called, because it would wrap `step` in profiler hooks that cost as
    much as the update.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model, self.optimizer = model, model.optimizer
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
        by_part: dict[Any, list[torch.Tensor]] = {self.inner: self.params}
        if keras_compat.is_multi(self.inner):  # Each of its optimizers is a parameter group.
            ensure_built(self.optimizer, self.model, [each for each in variables if each.trainable])
            by_part = {part: [] for part in self.inner.optimizers}
            for variable in variables:
                by_part.get(keras_compat.part_for(self.inner, variable), []).append(variable.value)
        known = {group.optimizer: group for group in self.param_groups}
        self.param_groups = [known.get(part) or _Group(part, []) for part in by_part]
        for group, params in zip(self.param_groups, by_part.values(), strict=True):
            group["params"] = params
        self.defaults = {key: self.param_groups[0][key] for key in self.param_groups[0].forwarded}
        self._active: list[bool] = []
        self._fused: FusedUpdate | None = None

    def _drop_removed_variables(self) -> None:
        """Forget the state of weights that the model no longer has."""
        built_on = keras_compat.built_on(self.inner)
        present = set(map(id, self.model.variables)) if built_on else set()
        kept = [variable for variable in built_on if id(variable) in present]
        if len(kept) < len(built_on):
            keras_compat.extend_optimizer(self.inner, kept)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        if (update := self.prepare()) is None:
            return loss
        gradients = [param.grad for param in update.params]
        with torch.no_grad():
            if self.fuse and update.applies():
                update(gradients)
            else:
                _apply(self.inner, gradients, update.variables)
        return loss

    def prepare(self) -> FusedUpdate | None:
        """Build the state for the weights that have a gradient, and return their update."""
        active = [param.grad is not None for param in self.params]
        if not any(active):
            return None
        if self._current() is None or active != self._active:
            variables = list(compress(self.variables, active))
            ensure_built(self.optimizer, self.model, variables)
            self._active, self._fused = active, FusedUpdate(self.inner, variables)
        return self._fused

    def is_bounded(self) -> bool:
        """Tell whether `step` is sure to turn a moderate gradient into a finite update."""
        return (update := self.prepare()) is None or update.is_bounded()

    def fused(self, params: list[torch.Tensor]) -> FusedUpdate | None:
        """Return the fused update that `step` would use for exactly these parameters, if any."""
        fused = self._current()
        if not self.fuse or fused is None or list(map(id, fused.params)) != list(map(id, params)):
            return None
        return fused if fused.applies() else None

    def _current(self) -> FusedUpdate | None:
        """Return the last update, unless its weights have since moved to another device."""
        fused = self._fused
        return fused if fused is not None and fused.device == fused.params[0].device else None

    def zero_grad(self, set_to_none: bool = True) -> None:
        for param in self.params:
            param.grad = None

    def state_dict(self) -> dict[str, Any]:
        parts = (vars(group.optimizer).items() for group in self.param_groups)
        settings = [{k: v for k, v in each if type(v) is float and k[0] != "_"} for each in parts]
        state = optimizer_state(self.optimizer, self.model)
        return {**state, "group": self.extras(), "settings": self._stored(settings)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        load_optimizer_state(self.optimizer, self.model, state_dict)
        for group, settings in self._by_group(state_dict["settings"]):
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
        other, state = unwrapped(other), optimizer_state(unwrapped(other), model)
        needed = [self.model.variables[position] for position in state["built_on"]]
        ensure_built(self.optimizer, self.model, needed)
        ours, theirs = (
            [v.value for v in each.variables if v is not keras_compat.learning_rate_source(each)]
            for each in (self.inner, other)
        )
        if len(ours) == len(theirs):
            variables_.assign(ours, theirs, "optimizer")

    def extras(self) -> Any:
        """Return the entries that schedulers have added to the parameter groups."""
        return self._stored([group.extras() for group in self.param_groups])

    def load_extras(self, extras: ByGroup) -> None:
        for group, noted in self._by_group(extras):
            group.update(noted, params=group["params"])

    def _stored(self, by_group: list[dict[str, Any]]) -> ByGroup:
        """Return the stored form: a dict per group for a `MultiOptimizer`, else the only dict."""
        return by_group if keras_compat.is_multi(self.inner) else by_group[0]

    def _by_group(self, stored: ByGroup) -> Iterable[tuple[_Group, dict[str, Any]]]:
        """Pair each parameter group with its dict from `_stored`."""
        dicts = stored if isinstance(stored, list) else [stored]
        return zip(self.param_groups, dicts, strict=False)

    def __repr__(self) -> str:
        rates = ", ".join(f"lr={group['lr']:g}" for group in self.param_groups)
        return f"KerasOptimizer({type(self.inner).__name__}, {rates})"
