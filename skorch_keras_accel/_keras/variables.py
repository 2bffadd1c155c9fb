"""A Keras model's tensors, identified by position.

`model.parameters()` and `model.state_dict()` cannot be used: their keys are auto-numbered, layers
with equal names hide each other's weights, and for some models they are empty.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import keras
import torch
from torch.distributed.tensor import DTensor

from .._compat import keras as keras_compat
from .._utils import cheap_copies


def tensors(model: keras.Model) -> list[torch.Tensor]:
    """Return all state of a model: its variables, then the torch tensors that Keras overlooks."""
    layers = keras_compat.all_layers(model)

    # Stored files identify a tensor by its position in this list, so the order must not change.
    found = [tensor_of(variable) for variable in model.variables]
    for layer in layers:
        if isinstance(layer, keras.layers.TorchModuleWrapper):
            found.extend(layer.module.buffers())
    for layer in layers:
        found.extend(layer.parameters(recurse=False))
        found.extend(layer.buffers(recurse=False))
    return found


def tensor_of(variable: keras.Variable) -> torch.Tensor:
    """Return the tensor that holds a variable. In a step, `value` would gather a sharded one."""
    shard = getattr(keras_compat.source_of(variable), "shard", None)
    return variable.value if shard is None else shard


def may_share_memory(model: keras.Model) -> bool:
    """Tell whether a model's weights may be cheap copies. Those of a torch module may not.

    Some of torch's layers, such as its LSTM, ask for write access to a weight that they only read.
    That ends the sharing, which two threads that predict must not do at once.
    """
    layers = keras_compat.all_layers(model)
    return not any(isinstance(layer, keras.layers.TorchModuleWrapper) for layer in layers)


def learnable(model: keras.Model) -> dict[str, keras.Variable]:
    """Return the variables that train unless frozen, named `layer/variable`.

    A name that is already taken gets the suffix `_1`, `_2` and so on.
    """
    declared_ids = {id(variable) for variable in keras_compat.declared_trainable(model)}
    variables_by_id = {id(variable): variable for variable in model.variables}

    by_name = {}
    n_uses: Counter[str] = Counter()
    for variable in variables_by_id.values():
        if variable.trainable or id(variable) in declared_ids:
            path = variable.path.removeprefix(model.name + "/")
            name = f"{path}_{n_uses[path]}" if n_uses[path] else path
            by_name[name] = variable
            n_uses[path] += 1
    return by_name


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Gather a sharded tensor on the CPU, or return any other tensor as it is.

    All processes must gather a tensor together.
    """
    return tensor.full_tensor().detach().cpu() if isinstance(tensor, DTensor) else tensor


def apply_constraints(variables: Iterable[keras.Variable]) -> None:
    """Apply each variable's constraint, as Keras's optimizers do after an update."""
    for variable in variables:
        if variable.constraint is not None:
            variable.assign(variable.constraint(variable))


def assign(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor], what: str) -> None:
    """Copy all values into the targets, or none if any does not fit. `what` names their owner."""
    problem = _describe_mismatch(targets, values)
    if problem is not None:
        raise ValueError(
            f"The stored state does not fit this {what}: {problem}. Build the net with the "
            "architecture and settings that it had when it was saved."
        )

    with torch.no_grad():
        for target, value in zip(targets, values, strict=True):
            cheap_copies.assign(target, value)


def _describe_mismatch(
    targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]
) -> str | None:
    if len(targets) != len(values):
        return f"it has {len(targets)} variables, but {len(values)} were stored"

    for position, (target, value) in enumerate(zip(targets, values, strict=True)):
        if tuple(target.shape) != tuple(value.shape):
            return f"variable {position} has shape {tuple(target.shape)}, not {tuple(value.shape)}"
    return None


def refresh_copies(model: keras.Model) -> None:
    """Update the copies that `Normalization` layers keep of their variables and compute with."""
    for layer in keras_compat.all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()


def move(variables: Sequence[torch.Tensor], device: torch.device) -> None:
    """Move tensors in place. They are made contiguous too, which fused kernels rely on."""
    for tensor in variables:
        tensor.grad = None
        tensor.data = tensor.data.to(device).contiguous()


class PositionalState:
    """Stands in for a model wherever skorch calls `state_dict` or `load_state_dict`."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def state_dict(self, *, for_sharing: bool = False) -> dict[str, torch.Tensor]:
        """Return the model's values. With `for_sharing`, copies of them can be cheap."""
        shares = for_sharing and may_share_memory(self.model)
        detached = cheap_copies.for_sharing if shares else cheap_copies.for_reading

        state = {}
        for position, tensor in enumerate(tensors(self.model)):
            state[str(position)] = whole(detached(tensor)).cpu()
        return state

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        keys = [str(position) for position in range(len(state))]
        unexpected = set(state) - set(keys)
        if unexpected:
            raise ValueError(
                "These parameters were not saved by a Keras net's save_params: expected the keys "
                f"'0', '1', ..., got {next(iter(unexpected))!r}."
            )

        assign(tensors(self.model), [state[key] for key in keys], what="model")
        refresh_copies(self.model)
