"""A Keras model's tensors, identified by position.

`model.parameters()` and `model.state_dict()` cannot be used: their keys are auto-numbered, layers
with equal names hide each other's weights, and for some models they are empty.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import torch
from torch.distributed.tensor import DTensor

from .._compat import keras as keras_compat


def tensors(model: keras.Model) -> list[torch.Tensor]:
    """Return all state of a model: its variables, then the torch tensors that Keras overlooks."""
    layers = keras_compat.all_layers(model)
    wrapped = [layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
    buffers = [buffer for layer in wrapped for buffer in layer.module.buffers()]
    for layer in layers:
        buffers += [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
    return [variable.value for variable in model.variables] + buffers


def learnable(model: keras.Model) -> dict[str, keras.Variable]:
    """Return the variables that train unless frozen, named `layer/variable`."""
    declared = {id(variable) for variable in keras_compat.declared_trainable(model)}
    found: dict[str, Any] = {}
    repeats: Counter[str] = Counter()
    for variable in {id(variable): variable for variable in model.variables}.values():
        if variable.trainable or id(variable) in declared:
            name = variable.path.removeprefix(model.name + "/")
            found[f"{name}_{repeats[name]}" if repeats[name] else name] = variable
            repeats[name] += 1
    return found


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a sharded tensor on the CPU, which all processes must do together; pass others on."""
    return tensor.full_tensor().detach().cpu() if isinstance(tensor, DTensor) else tensor


def apply_constraints(variables: Iterable[keras.Variable]) -> None:
    for variable in variables:
        if variable.constraint is not None:
            variable.assign(variable.constraint(variable))


def assign(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor], what: str) -> None:
    """Copy all values into the targets, or none if any does not fit. `what` names their owner."""
    if problem := _mismatch(targets, values):
        raise ValueError(
            f"The stored state does not fit this {what}: {problem}. Build the net with the "
            "architecture and settings that it had when it was saved."
        )
    with torch.no_grad():
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


def refresh_copies(model: keras.Model) -> None:
    """Update the copies that `Normalization` layers keep of their variables and compute with."""
    for layer in keras_compat.all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


def _mismatch(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> str | None:
    if len(targets) != len(values):
        return f"it has {len(targets)} variables, but {len(values)} were stored"
    for position, (target, value) in enumerate(zip(targets, values, strict=True)):
        if tuple(target.shape) != tuple(value.shape):
            return f"variable {position} has shape {tuple(target.shape)}, not {tuple(value.shape)}"
    return None


def move(variables: Sequence[torch.Tensor], device: torch.device) -> None:
    """Move tensors in place. They are made contiguous too, which fused kernels rely on."""
    for tensor in variables:
        tensor.grad = None
        tensor.data = tensor.data.to(device).contiguous()


class PositionalState:
    """Stands in for a model wherever skorch calls `state_dict` or `load_state_dict`."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {str(i): whole(each.detach()).cpu() for i, each in enumerate(tensors(self.model))}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        keys = [str(position) for position in range(len(state))]
        if set(keys) != set(state):
            raise ValueError(
                "These parameters were not saved by a Keras net's save_params: expected the keys "
                f"'0', '1', ..., got {next(iter(set(state) - set(keys)))!r}."
            )
        assign(tensors(self.model), [state[key] for key in keys], "model")
        refresh_copies(self.model)
