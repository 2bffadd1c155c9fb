"""Stores the state of those optimizers of a model that are not Keras ones in its own attributes.

They are in lists or dicts, belong to sublayers, or are torch's. Each is stored under its place.
"""

from collections import Counter
from typing import Any

import keras
import torch

from ..._keras import variables
from ..._keras.model_optimizers import HeldOptimizer, held_by, optimizers_in
from ..._keras.optimizer import load_optimizer_state, optimizer_state
from ..._utils.types import Params
from ..plain import from_plain, to_plain


def states(model: keras.Layer, *, twin: keras.Layer | None = None) -> Params:
    """Return the state of each further optimizer, by its place.

    A `twin` that is to get them lacks the optimizer of a submodel, unless its code compiles that.
    """
    of_twin = None if twin is None else {held.place for held in held_by(twin)}
    found = {}
    for held in _further(model):
        is_compiled = held.path == ("optimizer",)
        if is_compiled and of_twin is not None and held.place not in of_twin:
            continue
        if isinstance(held.optimizer, keras.Optimizer):
            found[held.place] = optimizer_state(held.optimizer, model)
        else:
            found[held.place] = to_plain(held.optimizer.state_dict())
    return found


def load_states(model: keras.Layer, stored: Params) -> None:
    """Give a model's optimizers what `states` has returned."""
    if not stored:
        return
    optimizers = {held.place: held.optimizer for held in held_by(model)}
    for place, state in stored.items():
        optimizer = optimizers.get(place)
        if optimizer is None or isinstance(optimizer, keras.Optimizer) != ("built_on" in state):
            raise ValueError(
                f"The stored model has an optimizer in {place.partition('/')[2]!r}, which this "
                "one lacks. Create it in the model's constructor, build or compile."
            )
        if isinstance(optimizer, keras.Optimizer):
            load_optimizer_state(optimizer, model, state)
        else:
            optimizer.load_state_dict(from_plain(state))


def check_twin(model: keras.Layer, twin: keras.Layer, patches: dict[int, Params]) -> None:
    """Raise a `ValueError` if a rebuilt model's optimizers would not train as the original's."""
    n_places = Counter(held.optimizer for held in held_by(model))
    patched = optimizers_in(patches)
    for held in held_by(model):
        # A patch makes a new optimizer for each place.
        is_split = n_places[held.optimizer] > 1 and held.optimizer in patched
        if is_split and not held.is_direct and getattr(held.optimizer, "built", True):
            raise ValueError(f"its optimizer in {held.path[0]!r} is in another attribute too")

    of_twin = {held.place: held.optimizer for held in held_by(twin)}
    for held in _further(model):
        if isinstance(held.optimizer, keras.Optimizer):
            continue
        # A torch optimizer in a patch would hold copies of the weights, and train those.
        rebuilt = None if held.optimizer in patched else of_twin.get(held.place)
        is_torch = isinstance(rebuilt, torch.optim.Optimizer)
        if not is_torch or _trained_by(rebuilt, twin) != _trained_by(held.optimizer, model):
            raise ValueError(
                f"its torch optimizer in {held.path[0]!r} would not train the new weights. Create "
                "that in the constructor or in build, and not in a list or dict with Keras's"
            )


def _further(model: keras.Layer) -> list[HeldOptimizer]:
    """Return the first place of each optimizer, unless that is a direct one."""
    first_places: dict[Any, HeldOptimizer] = {}
    for held in held_by(model):
        first_places.setdefault(held.optimizer, held)
    return [held for held in first_places.values() if not held.is_direct]


def _trained_by(optimizer: Any, model: keras.Layer) -> list[int | None]:
    """Return the positions of a torch optimizer's parameters among a model's tensors."""
    positions = {id(tensor): position for position, tensor in enumerate(variables.tensors(model))}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [positions.get(id(param)) for param in params]
