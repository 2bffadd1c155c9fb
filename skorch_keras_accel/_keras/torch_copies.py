"""Gives a new Keras model its own copies of the user's torch modules and tensors.

The user's Keras layers are copied with the whole model. For a torch module, Keras would do that
with a pickle, which takes several times its memory and fails for a local class.
"""

import copy
from functools import partial
from itertools import islice
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat.torch import call_hooks
from .._utils import disk
from .._utils.cheap_copies import cheap_copy, is_large_block
from .._utils.introspection import package_of
from .._utils.preserving import is_ordinary
from .._utils.types import Params
from . import variables
from .existing_objects import ExistingObjects, ModuleState, is_torch_module, wrappers_in
from .object_graph import Contents, Node, walk

#: The check of a finished model stops here, since the code of a layer may refer to large data.
MAX_CHECKED_OBJECTS = 200_000
#: These methods of a layer have run by the time that its torch modules are copied.
BUILDING_METHODS = ("__init__", "build")


def copied_modules(arguments: Params) -> Params:
    """Return a copy of each torch module among a builder's arguments."""
    memo: dict[int, Any] = {}
    modules = {name: value for name, value in arguments.items() if is_torch_module(value)}
    return {name: _copy_module(module, memo) for name, module in modules.items()}


def unshare_torch_state(model: keras.Model, existing: ExistingObjects) -> None:
    """Give a new model its own copies of the existing torch modules and tensors in it."""
    shared_modules = existing.modules_in(model)
    shared_tensors = [
        tensor for tensor in existing.tensors_in(model) if id(tensor) in existing.arrays
    ]
    shared_params = [tensor for tensor in shared_tensors if isinstance(tensor, torch.nn.Parameter)]
    if shared_modules or shared_tensors:
        _copy_or_keep_frozen(model, shared_modules, shared_params)

    for tensor in existing.tensors_in(model):
        if id(tensor) not in existing.arrays:
            _give_own_memory(tensor, existing)


def _copy_or_keep_frozen(
    model: keras.Model, modules: list[ModuleState], params: list[torch.nn.Parameter]
) -> None:
    """Put copies into a model. If that fails, it may keep originals that no fit can change."""
    is_constant = all(map(_is_constant, modules)) and not any(p.requires_grad for p in params)
    wrapped = [(wrapper, wrapper.module) for wrapper in wrappers_in(model)]
    tensors = variables.tensors(model)
    memo: dict[int, Any] = {}  # With one memo, weights that are tied stay so.
    try:
        _replace_by_copies(model, params, memo)
        _check_unreachable(model, [*(state.module for state in modules), *params])
    except ValueError:
        if not is_constant:
            raise
        for wrapper, module in wrapped:
            keras_compat.untracked_setattr(wrapper, "module", module)
        originals = {id(memo[id(tensor)]): tensor for tensor in tensors if id(tensor) in memo}
        keras_compat.replace_tensors(model, originals)
        return

    for state in modules:
        state.restore()


def _is_constant(state: ModuleState) -> bool:
    """Tell whether the user has frozen a module, and it has no buffer that may be a statistic."""
    trains = any(was_trained or param.requires_grad for param, was_trained, _ in state.parameters)
    has_statistics = any(buffer.is_floating_point() for buffer, _ in state.buffers.values())
    return not trains and not has_statistics


def _give_own_memory(weight: torch.Tensor, existing: ExistingObjects) -> None:
    """Copy a weight that shares memory with the user's tensor or array."""
    if weight.requires_grad or not disk.is_large(weight):
        weight.data = weight.detach().clone()
        return

    # A large frozen weight is copied only if that takes no memory until it is written to.
    for source in existing.arrays.values():
        is_alike = is_ordinary(source) and source.dtype == weight.dtype
        if is_alike and is_large_block(source) and source.is_set_to(weight):
            weight.data = weight.new_empty(0)  # Memory that has a view cannot be shared lazily.
            weight.data = cheap_copy(source)
            return


def _replace_by_copies(
    model: keras.Model, params: list[torch.nn.Parameter], memo: dict[int, Any]
) -> None:
    """Copy a model's torch modules, and some parameters that its variables have taken over."""
    for wrapper in wrappers_in(model):
        keras_compat.untracked_setattr(wrapper, "module", _copy_module(wrapper.module, memo))
    copy.deepcopy(params, memo)
    keras_compat.replace_tensors(model, memo)


def _copy_module(module: torch.nn.Module, memo: dict[int, Any]) -> torch.nn.Module:
    """Copy a module. Its large frozen weights take memory only once they are written to."""
    memo |= {id(hook): hook for hook in _outside_hooks(module)}
    for part in module.modules():
        # `deepcopy` refuses a tensor that is computed from parameters, as by `weight_norm`.
        for value in vars(part).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        if isinstance(part, torch.nn.RNNBase):  # See `variables.may_share_memory`.
            continue
        for param in part.parameters(recurse=False):
            is_plain = type(param) is torch.nn.Parameter and not vars(param)
            if is_plain and not param.requires_grad and id(param) not in memo:
                memo[id(param)] = torch.nn.Parameter(cheap_copy(param), requires_grad=False)
        for buffer in filter(is_large_block, part.buffers(recurse=False)):
            if type(buffer) is torch.Tensor and not vars(buffer) and id(buffer) not in memo:
                memo[id(buffer)] = cheap_copy(buffer)

    try:
        return copy.deepcopy(module, memo)
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(
            f"The torch module {type(module).__name__} cannot be copied: {error}\nWithout a copy, "
            "each fit would train on from the last. Create the module inside the build function."
        ) from error


def _outside_hooks(module: torch.nn.Module) -> list[object]:
    """Return the hooks that report to an object of the user's, which a copy must report to too."""
    attribute_ids = {id(value) for part in module.modules() for value in vars(part).values()}

    def belongs_to_module(obj: object) -> bool:
        if isinstance(obj, partial):
            return any(map(belongs_to_module, [obj.func, *obj.args, *obj.keywords.values()]))
        owner = getattr(obj, "__self__", obj)
        if owner is None or isinstance(owner, str | int | float):
            return False
        is_torchs = isinstance(owner, torch.nn.Module) or package_of(type(owner)) == "torch"
        return is_torchs or id(owner) in attribute_ids

    hooks = [hook for part in module.modules() for hook in call_hooks(part)]
    return [hook for hook in hooks if not belongs_to_module(hook)]


def _check_unreachable(model: keras.Model, originals: list[object]) -> None:
    """Refuse a model that would train a copy, but may still compute with the original."""
    shared_ids = {id(original) for original in originals}

    def after_building(node: Node) -> Contents:
        if not isinstance(node.obj, type):
            return node.contents
        return [(name, value) for name, value in node.contents if name not in BUILDING_METHODS]

    for node in islice(walk([model], follow=after_building), MAX_CHECKED_OBJECTS):
        if id(node.obj) in shared_ids:
            raise ValueError(
                f"The model uses your own {type(node.obj).__name__} in {node.label}, where it "
                "cannot be replaced by a copy, so each fit would train on from the last. Pass a "
                "torch module as a module__ parameter, or create it inside the build function."
            )
