"""What a recording takes for granted, and so must be checked whenever the user's code calls it."""

from collections.abc import Hashable
from typing import Any

import torch

from .._compat import keras as keras_compat
from .._compat import scopes
from .._compat.torch import is_transforming
from .._data import map_arrays
from .._keras.object_graph import home
from .._utils.introspection import THIS_PACKAGE
from .._utils.types import Params, Tensors


def why_not_replayable(inputs: list[Any], device: torch.device) -> str | None:
    """Say what is special about a call's inputs or its scope, if no recording covers that."""
    if not _are_plain_tensors(inputs):
        return "it calls the model on something other than plain, distinct tensors"
    if torch.is_autocast_enabled(device.type):
        return "it calls the model under autocast"
    if _in_special_scope():
        return "it calls the model in a scope that changes how torch or Keras computes"
    return None


def scope_changes_prediction(device: torch.device) -> bool:
    """Tell whether the caller has changed what a prediction does, in a way that a replay misses.

    This runs before every prediction, so it asks less than `why_not_replayable`. Several of the
    scopes named there matter only to a backward pass.
    """
    in_torch_scope = torch.is_autocast_enabled(device.type) or torch.is_inference_mode_enabled()
    return in_torch_scope or keras_compat.in_stateless_scope()


def nesting_and_devices(data: object, inputs: Tensors) -> Hashable:
    """Describe what a tracer's key leaves out: the nesting of some data, and the devices."""
    nesting = None if isinstance(data, torch.Tensor) else repr(map_arrays(lambda _: 0, data))
    return nesting, keras_compat.current_device(), *[tensor.device for tensor in inputs]


def are_same_options(first: Params, second: Params) -> bool:
    """Tell whether two sets of arguments for a model's `call` hold the very same objects."""
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


def are_any_among(inputs: Tensors, variables: Tensors) -> bool:
    """Tell whether an input is also the model's, whose uses a recording would then mix up."""
    return not set(map(id, inputs)).isdisjoint(map(id, variables))


def has_attributes(tensor: torch.Tensor) -> bool:
    """Tell whether something, such as a Keras mask, is attached to a tensor."""
    return any(value is not None for value in vars(tensor).values())


def _are_plain_tensors(values: list[Any]) -> bool:
    for value in values:
        if type(value) is not torch.Tensor or value.layout is not torch.strided:
            return False
        if value.is_nested or has_attributes(value):
            return False
    # A recording could not tell which of two places it has read one tensor from.
    return len(set(map(id, values))) == len(values)


def _in_special_scope() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_inference_mode_enabled()
        or torch.is_anomaly_enabled()
        or is_transforming()
        or scopes.has_dispatch_mode()
        or scopes.has_saved_tensors_hooks()
        or scopes.in_keras_scope()
        or not all(map(_is_our_own, scopes.function_modes()))
    )


def _is_our_own(mode: object) -> bool:
    return home(mode).partition(".")[0] == THIS_PACKAGE
