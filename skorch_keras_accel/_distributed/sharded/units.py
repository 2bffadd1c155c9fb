"""Gives a layer its sharded weights for one call, instead of gathering them for a whole step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

from ..._compat import keras as keras_compat
from ..._compat.torch import tree_flatten, tree_map_only, tree_unflatten
from ..._storage.keras_model import layer_state
from ..._utils.types import T
from .weights import Shards, Weight

#: Layers that can compute on their shards. A subclass may do anything, so it gets whole weights.
PRODUCTS = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding)
LayerWeights = tuple[keras.Layer, list[Weight]]


class Unit:
    """The weights of one layer, which are lent to it for each call."""

    def __init__(self, owner: Shards, layer: keras.Layer, weights: list[Weight]) -> None:
        self.owner, self.layer, self.weights = owner, layer, weights

    def install(self) -> None:
        """Have the layer's calls and regularizers go through this unit, until `Shards.gather`."""
        self.owner.wrap_forward(self.layer, self.call)
        for variable in (each.variable for each in self.weights):
            if (regularizer := variable.regularizer) is not None:
                inside = partial(self.penalty, partial(regularizer, variable))
                self.owner.wrap_regularizer(variable, inside)

    def call(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Call the layer's `forward` with the weights lent, unless an outer call has lent them."""
        if self.weights[0].lent is not None:
            return function(*args, **kwargs)
        self.owner.announce(self.layer.path)
        leaves, structure = tree_flatten((args, kwargs))

        def with_inputs(inputs: list[Any]) -> Any:
            args, kwargs = tree_unflatten(list(map(_with_mask_of, leaves, inputs)), structure)
            return function(*args, **kwargs)

        return self.run(with_inputs, leaves)

    def penalty(self, regularize: Callable[[], Any]) -> Any:
        """Compute a regularizer's penalty with the weights lent."""
        return self.run(lambda _: regularize(), [])

    def run(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        """Return `function(inputs)`, computed while the weights are lent to the layer."""
        raise NotImplementedError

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


class Product(Unit):
    """Tensor parallelism: each process multiplies by its shard, and the results are joined."""

    def run(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        batch, plan = self.owner.batch_dim, self.owner.plan
        mesh = self.owner.mesh[tuple(axis for axis in plan.mesh if axis != plan.batch_axis)]

        def without_batch_axis(weight: Weight) -> DTensor:
            before, after = weight.placements[:batch], weight.placements[batch + 1 :]
            local = weight.local([*before, Replicate(), *after])
            return DTensor.from_local(local, mesh, before + after)

        with self.lending(list(map(without_batch_axis, self.weights))):
            replicated = tree_map_only(torch.Tensor, lambda x: DTensor.from_local(x, mesh), inputs)
            output = function(replicated)
        return tree_map_only(DTensor, DTensor.full_tensor, output)


class FullySharded(Unit):
    """FSDP: torch gathers the weights for the forward pass, and again for the backward pass."""

    def __init__(self, owner: Shards, layer: keras.Layer, weights: list[Weight]) -> None:
        super().__init__(owner, layer, weights)
        self.holder = _Holder()
        for position, weight in enumerate(weights):
            self.holder.register_parameter(str(position), weight.home)
        _shard(self.holder, owner)
        for weight, shard in zip(weights, self.holder.parameters(), strict=True):
            weight.move_out(shard)

    def run(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        def inside(inputs: list[Any]) -> Any:
            with self.lending(list(self.holder.parameters())):
                output = function(inputs)
            # FSDP hooks the outputs to detect the backward pass, so added losses are outputs too.
            losses = keras_compat.added_losses(self.layer)
            return tree_map_only(torch.Tensor, _unaliased, output), losses

        output = self.holder(inside, inputs)[0]
        self.owner.tidy()
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(self.owner.tidy)
        return output

    def penalty(self, regularize: Callable[[], Any]) -> Any:
        """Compute a regularizer's penalty, with a dummy input.

        FSDP hooks the inputs to detect the end of the backward pass. Without any, it would keep the
        gathered weights.
        """
        zero = torch.zeros((), device=self.weights[0].shard.device, requires_grad=True)
        return self.run(lambda inputs: regularize() + inputs[0], [zero])


class _Holder(torch.nn.Module):
    """Owns a layer's weights as `fully_shard` expects, which a Keras layer does not."""

    def forward(self, function: Callable[..., Any], *args: object) -> Any:
        return function(*args)


def products(owner: Shards) -> Iterator[Unit]:
    """Yield a unit for each plain layer whose weights are split evenly, off the batch axis."""
    for layer, weights in _by_layer(owner, keras_compat.all_layers(owner.model), deep=False):
        cuts = [
            (weight.variable.shape[each.dim], owner.mesh.size(dim))
            for weight in weights
            for dim, each in enumerate(weight.placements)
            if each.is_shard() and dim != owner.batch_dim
        ]
        is_plain = type(layer) in PRODUCTS and layer.quantization_mode is None
        if is_plain and cuts and not any(size % count for size, count in cuts):
            yield Product(owner, layer, weights)


def fully_sharded(owner: Shards) -> Iterator[Unit]:
    """Yield a unit for each layer with weights. A built-in one, such as an LSTM, is one unit."""
    root = _Holder()
    layers = list(layer_state.visible_layers(owner.model))
    for layer, weights in _by_layer(owner, layers, deep=True):
        chosen = [each for each in weights if each.variable.ndim]
        if chosen := [each for each in chosen if each.home.dtype == chosen[0].home.dtype]:
            unit = FullySharded(owner, layer, chosen)
            root.add_module(str(id(unit)), unit.holder)
            yield unit
    _shard(root, owner)
    root(lambda: None)  # The first module to be called becomes the root, whose streams all share.


def _by_layer(owner: Shards, layers: list[keras.Layer], deep: bool) -> Iterator[LayerWeights]:
    """Give each weight to the innermost layer that has it."""
    left = {id(weight.variable): weight for weight in owner.weights}
    for layer in reversed(layers):
        held = layer.variables if deep else keras_compat.tracked(layer)["trainable"]
        if weights := [left.pop(id(each)) for each in held if id(each) in left]:
            yield layer, weights


def _shard(holder: Any, owner: Shards) -> None:
    """Apply `fully_shard` to a holder, so that gradients are summed instead of averaged."""
    fully_shard(holder, mesh=owner.mesh, reshard_after_forward=owner.plan.reshards)
    holder.set_gradient_divide_factor(1.0)  # Each loss is already weighted by its share.
    holder.set_force_sum_reduction_for_comms(True)


def _with_mask_of(old: object, new: T) -> T:
    """Return `new`, with the Keras mask of `old` if that has one."""
    if new is not old and (mask := keras_compat.get_keras_mask(old)) is not None:
        keras_compat.set_keras_mask(new, mask)
    return new


def _unaliased(output: torch.Tensor) -> torch.Tensor:
    """Copy an output, because it may be a view of a weight that FSDP is about to free.

    The output of a position embedding is such a view.
    """
    return _with_mask_of(output, output.clone())
