"""Trial calls of a model on made-up rows, to build it and to learn what it returns."""

from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._data import from_torch, map_arrays
from .._utils.devices import accelerator_type
from .._utils.overrides import overrides
from .._utils.types import Arrays, NestedTensors, Tensors
from .adapting import provisional
from .constants import Fetching


def describe(data: object) -> Any:
    """Replace each array or tensor of a batch by an array with its row shape, dtype and no rows."""

    def empty(array: Any) -> np.ndarray:
        array = from_torch(array)
        return np.zeros((0, *array.shape[1:]), array.dtype)

    return map_arrays(empty, data)


def declared_inputs(model: keras.Model) -> list[keras.KerasTensor]:
    """Return the model's `Input` tensors; a subclassed or input-less model has none."""
    return getattr(model, "inputs", None) or []


def declared_dtypes(model: keras.Model) -> dict[str | int | None, str]:
    """Return the dtype of each declared input, by name and by position.

    A model's only input is also listed under None.
    """
    declared = declared_inputs(model)
    dtypes: dict[Any, str] = {key: x.dtype for i, x in enumerate(declared) for key in (i, x.name)}
    if len(declared) == 1:
        dtypes[None] = declared[0].dtype
    if declared and hasattr(model, "output_names") and isinstance(model.input, dict):
        dtypes |= {key: getattr(each, "dtype", "") for key, each in model.input.items()}
    return dtypes


def describe_declared(model: keras.Model) -> Any:
    """Describe the input that a model declares or was built on; None if that is not known."""

    def no_rows(shape: tuple[int | None, ...], dtype: str) -> np.ndarray:
        return np.zeros([0, *(size or 1 for size in shape[1:])], dtype)

    if not (declared := declared_inputs(model)):
        shape = (model.get_build_config() or {}).get("input_shape")
        if not shape or not all(isinstance(size, int | None) for size in shape):
            return None
        return no_rows(shape, "float32")
    empty = {each.name: no_rows(each.shape, each.dtype) for each in declared}
    return empty if len(empty) > 1 else empty.popitem()[1]


def example(described: Arrays, rows: int) -> Any:
    """Make a batch for the result of `describe`. It holds ones, as zeros might count as padding."""
    device = keras_compat.scoped_device() or "cpu"
    ones = map_arrays(lambda empty: np.ones((rows, *empty.shape[1:]), empty.dtype), described)
    return map_arrays(lambda array: torch.from_numpy(array).to(device), ones)


def n_rows(model: keras.Model, avoid: int = 1) -> int:
    """Choose the size of a trial batch: the model's fixed one, else 2, or 3 if `avoid` is 2.

    `avoid` is a width that the batch axis must not be mistaken for.
    """
    fixed = [each.shape[0] for each in declared_inputs(model) if each.shape and each.shape[0]]
    return fixed[0] if fixed else 2 + (avoid == 2)


def call(model: keras.Model, x: NestedTensors, training: bool, **kwargs: object) -> Any:
    """Call a model, passing `training` only if its `call` accepts that."""
    if keras_compat.takes_training(model):
        kwargs["training"] = training
    return model(x, **kwargs)


def create_variables(model: keras.Model, described: Arrays) -> None:
    """Call a model that has not yet seen data, and so may lack variables."""
    unbuilt = any(not layer.built for layer in keras_compat.all_layers(model))
    if unbuilt and overrides(model, "call", keras.Model):
        with torch.no_grad(), provisional(model):
            call_anywhere(model, example(described, n_rows(model)))


def masks(y_pred: object) -> Tensors:
    """Return the masks of those outputs that have one."""
    found = map(keras_compat.get_keras_mask, keras.tree.flatten(y_pred))
    return [mask for mask in found if mask is not None]


def float_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the floating-point variables of a model, less those that are sharded."""
    unsharded = (each for each in model.variables if keras_compat.source_of(each) is None)
    return [variable for variable in unsharded if variable.value.is_floating_point()]


def trial(model: keras.Model, x: NestedTensors, **kwargs: object) -> Any:
    """Call a model in inference mode, with autograd on, and without changing its variables."""
    mapping = [(each, each.value.detach().requires_grad_()) for each in float_variables(model)]
    with torch.enable_grad(), keras.StatelessScope(mapping):
        return call_anywhere(model, x, **kwargs)


def call_anywhere(model: keras.Model, x: NestedTensors, **kwargs: object) -> Any:
    """Call a model in inference mode: on the accelerator, if it cannot run where it is.

    A model is built on the CPU, where an operator such as flash attention does not exist.
    """
    if (accelerator := accelerator_type()) is None:
        return call(model, x, training=False, **kwargs)
    with Fetching():
        try:
            return call(model, x, training=False, **kwargs)
        except (RuntimeError, ValueError):
            if keras_compat.current_device() != "cpu":
                raise
        with keras.device(accelerator):
            moved = map_arrays(lambda each: each.to(accelerator), x)
            return call(model, moved, training=False, **kwargs)
