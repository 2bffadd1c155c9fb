"""Finds the optimizers that a Keras model holds. One with its own `train_step` may have any."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import torch

from .._compat import keras as keras_compat
from .._utils.overrides import overrides

OPTIMIZERS = (keras.Optimizer, torch.optim.Optimizer)
CONTAINERS = (list, tuple, dict)

Path = tuple[str, ...]


class HeldOptimizer(NamedTuple):
    """A Keras or a torch optimizer, and where a model holds it.

    Attributes
    ----------
    layer
        The position of its holder among the model's layers, which is 0 for the model itself.
    path
        The name of the attribute, then the keys that lead to the optimizer within that.
    """

    optimizer: Any
    layer: int
    path: Path

    @property
    def is_direct(self) -> bool:
        """Whether this is a Keras optimizer that is itself an attribute of the model."""
        is_attribute = self.layer == 0 and len(self.path) == 1
        return is_attribute and isinstance(self.optimizer, keras.Optimizer)

    @property
    def place(self) -> str:
        """The optimizer's name in stored files, such as "0/optimizers/critic"."""
        return "/".join([str(self.layer), *self.path])


def held_by(model: keras.Layer) -> list[HeldOptimizer]:
    """Return each place where a model has an optimizer, also in lists and dicts.

    Sublayers count if the model has its own `train_step`, which may use a compiled submodel's.
    The direct optimizers come first, by name. Stored files refer to those by their positions.
    """
    layers = [model]
    if isinstance(model, keras.Model) and overrides(model, "train_step", keras.Model):
        all_layers = keras_compat.all_layers(model)
        layers = [layer for layer in all_layers if not isinstance(layer, keras.layers.InputLayer)]

    found = []
    for position, layer in enumerate(layers):
        attributes = vars(layer)
        for name in sorted(attributes.keys() - keras_compat.BASE_ATTRIBUTES):
            for path, optimizer in _optimizers_in(attributes[name], (name,)):
                found.append(HeldOptimizer(optimizer, position, path))
    return sorted(found, key=lambda held: not held.is_direct)


def optimizers_of(model: keras.Layer) -> list[Any]:
    """Return each of the optimizers from `held_by` once."""
    return list(dict.fromkeys(held.optimizer for held in held_by(model)))


def optimizers_in(value: object) -> list[Any]:
    """Return the optimizers in nested lists, tuples and dicts."""
    return [optimizer for _, optimizer in _optimizers_in(value, path=())]


def _optimizers_in(
    value: object, path: Path, enclosing_ids: frozenset[int] = frozenset()
) -> Iterator[tuple[Path, Any]]:
    """Search nested containers. `enclosing_ids` has those around `value`, so that cycles end."""
    if isinstance(value, OPTIMIZERS):
        yield path, value
    elif isinstance(value, CONTAINERS) and id(value) not in enclosing_ids:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for index, (key, item) in enumerate(items):
            if isinstance(item, OPTIMIZERS + CONTAINERS):
                name = key if isinstance(key, str) else str(index)
                yield from _optimizers_in(item, (*path, name), enclosing_ids | {id(value)})
