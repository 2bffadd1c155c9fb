"""Divides a model into blocks, the parts whose activations are worth recomputing together.

A checkpoint keeps only its inputs, so larger ones keep less. But in the backward pass one of them
has all its activations at once, and under FSDP all its weights. One around the whole model, or
around its backbone, would therefore save nothing.
"""

from dataclasses import dataclass

import keras

from .._compat import keras as keras_compat
from .object_graph import is_from_keras

#: A block has at most this share of the model's layers, counted at every depth.
LARGEST_SHARE = 1 / 3


@dataclass
class Division:
    """The outer layers of a model.

    Attributes
    ----------
    stacks
        The model, and those layers in it that are too large to be a block, such as a backbone.
    blocks
        The other layers that a stack holds directly, such as a transformer block or a dense layer.
    """

    stacks: list[keras.Layer]
    blocks: list[keras.Layer]


def divide(model: keras.Model) -> Division:
    """Return the stacks and the blocks of a model, each once."""
    most_layers = LARGEST_SHARE * len(keras_compat.all_layers(model))
    stacks = {id(model): model}
    blocks = {}

    unopened = [model]
    while unopened:
        for layer in keras_compat.tracked(unopened.pop())["layers"]:
            if not _is_stack(layer, most_layers):
                blocks[id(layer)] = layer
            elif id(layer) not in stacks:
                stacks[id(layer)] = layer
                unopened.append(layer)
    return Division(stacks=list(stacks.values()), blocks=list(blocks.values()))


def _is_stack(layer: keras.Layer, most_layers: float) -> bool:
    # One of Keras's own, such as an attention layer, computes much between its sublayers.
    if is_from_keras(layer) and not isinstance(layer, keras.Model):
        return False
    n_layers = len(keras_compat.all_layers(layer))
    return n_layers > max(most_layers, 1)
