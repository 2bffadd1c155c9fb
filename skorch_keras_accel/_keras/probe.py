"""Trial calls of a model on made-up rows, to build it and to learn what it returns.

A batch is "described" by arrays that have its structure, row shapes and dtypes, but no rows.
"""

from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._data import from_torch, map_arrays
from .._utils.devices import accelerator_type
from .._utils.overrides import overrides
from .._utils.types import Arrays, NestedTensors, Tensors
from . import mlp
from .adapting import with_placeholder_boundaries
from .constants import CopyAcrossDevices
from .kernels import using_lora_kernels

# What a model takes


def describe(data: object) -> Any:
    """Replace each array or tensor of a batch by an array with its row shape, dtype and no rows."""

    def without_rows(array: Any) -> np.ndarray:
        array = from_torch(array)
        return np.zeros((0, *array.shape[1:]), array.dtype)

    return map_arrays(without_rows, data)


def declared_inputs(model: keras.Model) -> list[keras.KerasTensor]:
    """Return the model's `Input` tensors; a subclassed or input-less model has none."""
    return getattr(model, "inputs", None) or []


def declared_dtypes(model: keras.Model) -> dict[str | int | None, str]:
    """Return the dtype of each declared input, by name and by position.

    A model's only input is also listed under None.
    """
    declared = declared_inputs(model)
    dtypes: dict[str | int | None, str] = {}
    for position, tensor in enumerate(declared):
        dtypes[position] = tensor.dtype
        dtypes[tensor.name] = tensor.dtype

    if len(declared) == 1:
        dtypes[None] = declared[0].dtype

    # A functional model may take a dict whose keys are not the names of its inputs.
    if declared and hasattr(model, "output_names") and isinstance(model.input, dict):
        for key, tensor in model.input.items():
            dtypes[key] = getattr(tensor, "dtype", "")
    return dtypes


def describe_declared(model: keras.Model) -> Any:
    """Describe the input that a model declares or was built on; None if that is not known."""
    declared = declared_inputs(model)
    if len(declared) == 1:
        return _describe_shape(declared[0].shape, declared[0].dtype)
    if declared:
        return {tensor.name: _describe_shape(tensor.shape, tensor.dtype) for tensor in declared}

    build_config = model.get_build_config() or {}
    shape = build_config.get("input_shape")
    if not shape or not all(isinstance(size, int | None) for size in shape):
        return None
    return _describe_shape(shape, "float32")


def _describe_shape(shape: tuple[int | None, ...], dtype: str) -> np.ndarray:
    row_shape = [size or 1 for size in shape[1:]]  # An axis of any length gets the length 1.
    return np.zeros([0, *row_shape], dtype)


# Made-up batches


def example(described: Arrays, rows: int) -> Any:
    """Make a batch for the result of `describe`. It holds ones, as zeros might count as padding."""
    device = keras_compat.scoped_device() or "cpu"

    def ones_like(empty: np.ndarray) -> torch.Tensor:
        ones = np.ones((rows, *empty.shape[1:]), empty.dtype)
        return torch.from_numpy(ones).to(device)

    return map_arrays(ones_like, described)


def n_rows(model: keras.Model, avoid: int = 1) -> int:
    """Choose the size of a trial batch: the model's fixed one, else 2, or 3 if `avoid` is 2.

    `avoid` is a width that the batch axis must not be mistaken for.
    """
    for tensor in declared_inputs(model):
        if tensor.shape and tensor.shape[0]:
            return tensor.shape[0]
    return 3 if avoid == 2 else 2


# Calls


def call(model: keras.Model, x: NestedTensors, training: bool, **kwargs: object) -> Any:
    """Call a model, passing `training` only if its `call` accepts that."""
    if keras_compat.takes_training(model):
        kwargs["training"] = training
    return model(x, **kwargs)


def call_bypassing_keras(
    model: keras.Model, x: NestedTensors, training: bool, **kwargs: object
) -> Any:
    """Like `call`, but bypass Keras's `__call__` if the model is a plain multilayer perceptron."""
    layers = None if kwargs else mlp.bypassable_layers(model, x)
    if layers is None:
        return call(model, x, training, **kwargs)
    return mlp.run(model, layers, x, training=training)


def call_anywhere(model: keras.Model, x: NestedTensors, **kwargs: object) -> Any:
    """Call a model in inference mode: on the accelerator, if it cannot run where it is.

    A model is built on the CPU, where an operator such as flash attention does not exist.
    """
    accelerator = accelerator_type()
    if accelerator is None:
        return call_bypassing_keras(model, x, training=False, **kwargs)

    with CopyAcrossDevices():
        try:
            return call(model, x, training=False, **kwargs)
        except (RuntimeError, ValueError):
            if keras_compat.current_device() != "cpu":
                raise

        with keras.device(accelerator):
            moved = map_arrays(lambda tensor: tensor.to(accelerator), x)
            return call(model, moved, training=False, **kwargs)


def create_variables(model: keras.Model, described: Arrays) -> None:
    """Call a model that has not yet seen data, and so may lack variables."""
    is_built = all(layer.built for layer in keras_compat.all_layers(model))
    if not is_built and overrides(model, "call", keras.Model):
        with torch.no_grad(), with_placeholder_boundaries(model):
            call_anywhere(model, example(described, n_rows(model)))


def trial(model: keras.Model, x: NestedTensors, **kwargs: object) -> Any:
    """Call a model in inference mode, with autograd on, and without changing its variables."""
    stand_ins = [
        (variable, variable.value.detach().requires_grad_()) for variable in float_variables(model)
    ]
    with torch.enable_grad(), keras.StatelessScope(stand_ins), using_lora_kernels(model):
        return call_anywhere(model, x, **kwargs)


def float_variables(model: keras.Model) -> list[keras.Variable]:
    """Return the floating-point variables of a model, less those that are sharded."""
    return [
        variable
        for variable in model.variables
        if keras_compat.source_of(variable) is None and variable.value.is_floating_point()
    ]


def masks(y_pred: object) -> Tensors:
    """Return the masks of those outputs that have one."""
    found = [keras_compat.get_keras_mask(output) for output in keras.tree.flatten(y_pred)]
    return [mask for mask in found if mask is not None]
