"""The user's own layers of which a net's model holds copies, such as a pretrained backbone.

The net remembers them, so that `backbone.trainable = False` on the original also freezes the copy.
"""

from typing import NamedTuple

import keras

from .layer_lists import layers_without_inputs


class Source(NamedTuple):
    """A layer of the user's that has been copied into a model.

    Attributes
    ----------
    position
        The index of the copy in `layers_without_inputs(model)`.
    was_trainable
        The `trainable` of the user's layer when the net last looked.
    """

    layer: keras.Layer
    position: int
    was_trainable: bool


def find(model: keras.Model, original_of: dict[int, keras.Layer]) -> list[Source]:
    """Return the sources of a model, given the user's layer for the id of each copied one."""
    found = []
    for position, layer in enumerate(layers_without_inputs(model)):
        original = original_of.get(id(layer))
        if original is not None:
            found.append(Source(original, position, was_trainable=original.trainable))
    return found


def follow_freezing(sources: list[Source], model: keras.Model) -> list[Source]:
    """Freeze or unfreeze each copy whose original the user has changed. Return updated sources."""
    if all(source.layer.trainable == source.was_trainable for source in sources):
        return sources

    layers = layers_without_inputs(model)
    trainable_before = [layer.trainable for layer in layers]
    for original, position, was_trainable in sources:
        if position >= len(layers) or layers[position].name != original.name:
            continue  # The copy has been replaced.
        copy = layers[position]

        was_set_by_user = original.trainable != was_trainable
        # Setting a layer also sets its sublayers, of which the user may have set some back.
        was_set_by_parent = copy.trainable != trainable_before[position]
        if was_set_by_user or was_set_by_parent:
            copy.trainable = original.trainable

    return [source._replace(was_trainable=source.layer.trainable) for source in sources]
