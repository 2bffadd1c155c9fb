"""Gives a layer its sharded weights for one call, instead of gathering them for a whole step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

from ..._compat import keras as keras_compat
from ..._compat.torch import (
    call_after_backward,
    is_in_backward,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)
from ..._keras.layer_lists import visible_layers
from ..._utils.types import T
from .weights import ShardedWeight, Shards

#: Layers that can compute on their shards. A subclass may do anything, so it gets whole weights.
TENSOR_PARALLEL_LAYERS = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding)


class Unit(ABC):
    """The sharded weights of one layer, which are lent to the layer for each of its calls."""

    def __init__(self, shards: Shards, layer: keras.Layer, weights: list[ShardedWeight]) -> None:
        self.shards = shards
        self.layer = layer
        self.weights = weights

    def install(self) -> None:
        """Have the layer's calls and regularizers go through this unit, until `Shards.gather`."""
        self.shards.wrap_forward(self.layer, self.call)
        for weight in self.weights:
            variable = weight.variable
            if variable.regularizer is not None:
                regularize = partial(variable.regularizer, variable)
                self.shards.wrap_regularizer(variable, partial(self.penalty, regularize))

    def call(self, forward: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Call the layer's `forward` with the weights lent, unless an outer call has lent them."""
        if self.weights[0].lent is not None:
            return forward(*args, **kwargs)
        self.shards.announce(self.layer.path)
        given_inputs, structure = tree_flatten((args, kwargs))

        def forward_on(inputs: list[Any]) -> Any:
            # `run` may hand over other tensor objects, which lack the masks that Keras has set.
            pairs = zip(inputs, given_inputs, strict=True)
            masked_inputs = [_with_mask(new, source=given) for new, given in pairs]
            new_args, new_kwargs = tree_unflatten(masked_inputs, structure)
            return forward(*new_args, **new_kwargs)

        return self.run(forward_on, given_inputs)

    def penalty(self, regularize: Callable[[], Any]) -> Any:
        """Compute a regularizer's penalty with the weights lent."""
        return self.run(lambda _: regularize(), inputs=[])

    @abstractmethod
    def run(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        """Return `function(inputs)`, computed while the weights are lent to the layer."""

    @contextmanager
    def lending(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """Make the layer's variables read as `tensors` inside the block."""
        try:
            for weight, tensor in zip(self.weights, tensors, strict=True):
                weight.lent = tensor
            yield
        finally:
            for weight in self.weights:
                weight.lent = None


class TensorParallelUnit(Unit):
    """Tensor parallelism: each process multiplies by its shard, and the results are joined."""

    def run(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        # Processes along the batch axis have different rows, so they compute apart.
        plan = self.shards.plan
        model_axes = tuple(axis for axis in plan.mesh if axis != plan.batch_axis)
        model_mesh = self.shards.mesh[model_axes]
        batch_dim = self.shards.batch_dim

        def on_model_mesh(weight: ShardedWeight) -> DTensor:
            placements = list(weight.placements)
            placements[batch_dim] = Replicate()
            local = weight.local(placements)
            model_placements = placements[:batch_dim] + placements[batch_dim + 1 :]
            return DTensor.from_local(local, model_mesh, model_placements)

        def replicated(tensor: torch.Tensor) -> DTensor:
            return DTensor.from_local(tensor, model_mesh)

        with self.lending([on_model_mesh(weight) for weight in self.weights]):
            output = function(tree_map_only(torch.Tensor, replicated, inputs))
        return tree_map_only(DTensor, DTensor.full_tensor, output)


class FSDPUnit(Unit):
    """FSDP: torch gathers the weights for the forward pass, and again for the backward pass."""

    def __init__(self, shards: Shards, layer: keras.Layer, weights: list[ShardedWeight]) -> None:
        super().__init__(shards, layer, weights)
        self.holder: Any = _WeightHolder()  # `fully_shard` gives it further methods.
        for position, weight in enumerate(weights):
            self.holder.register_parameter(str(position), weight.home)

        _fully_shard(self.holder, shards)
        for weight, shard in zip(weights, self.holder.parameters(), strict=True):
            weight.move_out(shard)

    def run(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        def while_gathered(inputs: list[Any]) -> Any:
            with self.lending(list(self.holder.parameters())):
                output = function(inputs)
            # FSDP hooks the outputs to detect the backward pass, so added losses are outputs too.
            losses = keras_compat.added_losses(self.layer)
            return tree_map_only(torch.Tensor, _unaliased, output), losses

        if is_in_backward():
            # A checkpoint repeats this call. If the layer has had its gradient already, FSDP would
            # keep what it gathers now, and the next step would compute with those old weights.
            call_after_backward(self.holder.reshard)
        output, _ = self.holder(while_gathered, inputs)

        # FSDP frees gathered weights in the forward pass, and again in the backward pass.
        self.shards.trim_memory()
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(lambda _: self.shards.trim_memory())
        return output

    def penalty(self, regularize: Callable[[], Any]) -> Any:
        """Compute a regularizer's penalty, with a dummy input.

        FSDP hooks the inputs to detect the end of the backward pass. Without any input, FSDP would
        keep the gathered weights.
        """
        zero = torch.zeros((), device=self.weights[0].shard.device, requires_grad=True)
        return self.run(lambda inputs: regularize() + inputs[0], inputs=[zero])


class _WeightHolder(torch.nn.Module):
    """Owns a layer's weights as `fully_shard` expects, which a Keras layer does not."""

    def forward(self, function: Callable[..., Any], *args: object) -> Any:
        return function(*args)


def tensor_parallel_units(shards: Shards) -> list[Unit]:
    """Return a tensor-parallel unit for each layer that can compute on its shards."""
    layers = keras_compat.all_layers(shards.model)
    units: list[Unit] = []
    for layer, weights in _weights_by_layer(shards, layers, include_sublayers=False):
        is_plain = type(layer) in TENSOR_PARALLEL_LAYERS and layer.quantization_mode is None
        if is_plain and _are_split_evenly(weights, shards):
            units.append(TensorParallelUnit(shards, layer, weights))
    return units


def fsdp_units(shards: Shards) -> list[Unit]:
    """Shard each layer's weights with FSDP. A built-in layer, such as an LSTM, is one unit."""
    layers = list(visible_layers(shards.model))
    root = _WeightHolder()
    units: list[Unit] = []
    for layer, weights in _weights_by_layer(shards, layers, include_sublayers=True):
        # FSDP takes no scalars, and only weights of one dtype in a module.
        non_scalars = [weight for weight in weights if weight.variable.ndim > 0]
        if not non_scalars:
            continue
        dtype = non_scalars[0].home.dtype
        same_dtype = [weight for weight in non_scalars if weight.home.dtype == dtype]

        unit = FSDPUnit(shards, layer, same_dtype)
        root.add_module(str(len(units)), unit.holder)
        units.append(unit)

    # The first module to be called becomes FSDP's root, whose streams all other modules share.
    _fully_shard(root, shards)
    root(lambda: None)
    return units


def _weights_by_layer(
    shards: Shards, layers: list[keras.Layer], *, include_sublayers: bool
) -> Iterator[tuple[keras.Layer, list[ShardedWeight]]]:
    """Yield layers with their weights. Each weight goes to the innermost layer that has it."""
    unclaimed = {id(weight.variable): weight for weight in shards.weights}
    for layer in reversed(layers):
        held = layer.variables if include_sublayers else keras_compat.tracked(layer)["trainable"]
        weights = []
        for variable in held:
            if id(variable) in unclaimed:
                weights.append(unclaimed.pop(id(variable)))
        if weights:
            yield layer, weights


def _are_split_evenly(weights: list[ShardedWeight], shards: Shards) -> bool:
    """Tell whether axes other than the batch axis split any weight, and only into equal parts."""
    is_any_split = False
    for weight in weights:
        for mesh_dim, placement in enumerate(weight.placements):
            if mesh_dim == shards.batch_dim or not placement.is_shard():
                continue
            if weight.variable.shape[placement.dim] % shards.mesh.size(mesh_dim) != 0:
                return False
            is_any_split = True
    return is_any_split


def _fully_shard(holder: Any, shards: Shards) -> None:
    """Apply `fully_shard` to a holder, so that gradients are summed instead of averaged."""
    fully_shard(holder, mesh=shards.mesh, reshard_after_forward=shards.plan.reshards)
    holder.set_gradient_divide_factor(1.0)  # Each loss is already weighted by its share.
    holder.set_force_sum_reduction_for_comms(True)


def _with_mask(value: T, *, source: object) -> T:
    """Return `value`, with the Keras mask of `source` if that has one."""
    if value is not source:
        mask = keras_compat.get_keras_mask(source)
        if mask is not None:
            keras_compat.set_keras_mask(value, mask)
    return value


def _unaliased(output: torch.Tensor) -> torch.Tensor:
    """Copy an output, because it may be a view of a weight that FSDP is about to free.

    The output of a position embedding is such a view.
    """
    return _with_mask(output.clone(), source=output)
