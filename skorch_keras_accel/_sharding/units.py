"""Layers that get at their sharded weights in a better way than gathering them for a whole step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import keras
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

from .._compat import keras as keras_compat
from .._compat.torch import tree_flatten, tree_map_only, tree_unflatten
from .._keras import settings

if TYPE_CHECKING:
    from .weights import Shards, Weight

#: Layers that can compute on their shards. A subclass may do anything, so it gets whole weights.
PRODUCTS = (keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding)


class Unit:
    """The weights of one layer, which are lent to it for each call."""

    def __init__(self, owner: "Shards", layer: Any, weights: list["Weight"]) -> None:
        self.owner, self.layer, self.weights = owner, layer, weights

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.weights[0].lent is not None:
            return function(*args, **kwargs)
        self.owner.announce(self.layer.path)
        leaves, structure = tree_flatten((args, kwargs))

        def on(inputs: list[Any]) -> Any:
            args, kwargs = tree_unflatten(list(map(_masked_like, leaves, inputs)), structure)
            return function(*args, **kwargs)

        return self.run(on, leaves)

    def penalty(self, regularize: Callable[[], Any]) -> Any:
        return self.run(lambda _: regularize(), [])

    def run(self, function: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        raise NotImplementedError

    @contextmanager
    def lending(self, tensors: list[Any]) -> Iterator[None]:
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

        def across(weight: "Weight") -> DTensor:
            before, after = weight.placements[:batch], weight.placements[batch + 1 :]
            local = weight.local([*before, Replicate(), *after])
            return DTensor.from_local(local, mesh, before + after)

        with self.lending(list(map(across, self.weights))):
            output = function(
                tree_map_only(torch.Tensor, lambda x: DTensor.from_local(x, mesh), inputs)
            )
        return tree_map_only(DTensor, DTensor.full_tensor, output)


class FullySharded(Unit):
    """FSDP: torch gathers the weights for the forward pass, and again for the backward pass."""

    def __init__(self, owner: "Shards", layer: Any, weights: list["Weight"]) -> None:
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
            # FSDP learns from the outputs that the backward pass has come, so losses are such too.
            losses = keras_compat.added_losses(self.layer)
            return tree_map_only(torch.Tensor, _unaliased, output), losses

        output = self.holder(inside, inputs)[0]
        self.owner.tidy()
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.register_hook(self.owner.tidy)
        return output

    def penalty(self, regularize: Callable[[], Any]) -> Any:
        # And it learns from the inputs that the pass is over. With none, it would keep the weights.
        zero = torch.zeros((), device=self.weights[0].shard.device, requires_grad=True)
        return self.run(lambda inputs: regularize() + inputs[0], [zero])


class _Holder(torch.nn.Module):
    """Owns a layer's weights as `fully_shard` expects, which a Keras layer does not."""

    def forward(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


def products(owner: "Shards") -> Iterator[tuple[Any, Unit]]:
    """Yield the layers whose weights are cut evenly along an axis other than that of the batch."""
    for layer, weights in _by_layer(owner, keras_compat.all_layers(owner.model), deep=False):
        cuts = [
            (weight.variable.shape[each.dim], owner.mesh.size(dim))
            for weight in weights
            for dim, each in enumerate(weight.placements)
            if each.is_shard() and dim != owner.batch_dim
        ]
        is_plain = type(layer) in PRODUCTS and layer.quantization_mode is None
        if is_plain and cuts and not any(size % count for size, count in cuts):
            yield layer, Product(owner, layer, weights)


def fully_sharded(owner: "Shards") -> Iterator[tuple[Any, Unit]]:
    """Yield each layer with weights. One of Keras's own, such as an LSTM, counts as a whole."""
    root = _Holder()
    for layer, weights in _by_layer(owner, list(settings.visible_layers(owner.model)), deep=True):
        chosen = [each for each in weights if each.variable.ndim]
        if chosen := [each for each in chosen if each.home.dtype == chosen[0].home.dtype]:
            unit = FullySharded(owner, layer, chosen)
            root.add_module(str(id(unit)), unit.holder)
            yield layer, unit
    _shard(root, owner)
    root(lambda: None)  # The first module to be called becomes the root, whose streams all share.


def _by_layer(owner: "Shards", layers: list[Any], deep: bool) -> Iterator[tuple[Any, list[Any]]]:
    """Give each weight to the innermost layer that has it."""
    left = {id(weight.variable): weight for weight in owner.weights}
    for layer in reversed(layers):
        held = layer.variables if deep else keras_compat.tracked(layer)["trainable"]
        if weights := [left.pop(id(each)) for each in held if id(each) in left]:
            yield layer, weights


def _shard(holder: Any, owner: "Shards") -> None:
    fully_shard(holder, mesh=owner.mesh, reshard_after_forward=owner.plan.reshards)
    holder.set_gradient_divide_factor(1.0)  # Each loss is already weighted by its share.
    holder.set_force_sum_reduction_for_comms(True)


def _masked_like(old: Any, new: Any) -> Any:
    if new is not old and (mask := keras_compat.get_keras_mask(old)) is not None:
        keras_compat.set_keras_mask(new, mask)
    return new


def _unaliased(output: torch.Tensor) -> torch.Tensor:
    """An output may be a view of a weight, as a position embedding is, and would be freed too."""
    return _masked_like(output, output.clone())
