"""Turns the `module` parameter into a Keras model that the net shares with nobody else."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple

import keras
import torch

from .._compat import keras as keras_compat
from .._storage.keras_model.blueprint import Recipe
from .._storage.keras_model.serialization import duplicate
from .._utils.types import Params
from . import sources
from .object_graph import walk
from .offload import is_offloaded

#: The `module` parameter: a build function, a Model subclass, or a model.
ModelRecipe = Callable[..., keras.Model]

SHAPE_NAMES = ("input_shape", "n_features_in", "n_outputs", "n_classes", "target_shape")
#: The search for existing weights stops here, since a build function may refer to whole libraries.
MAX_SEARCHED_OBJECTS = 5_000


def named_parameters(builder: object) -> dict[str, inspect.Parameter]:
    """Return the parameters of a build function or Model subclass; none for anything else."""
    if isinstance(builder, keras.Layer) or not callable(builder):
        return {}
    if isinstance(builder, type):
        return dict(list(inspect.signature(builder.__init__).parameters.items())[1:])  # type: ignore[misc]
    return dict(inspect.signature(builder).parameters)


class Built(NamedTuple):
    """A new model, the call that made it if repeating that is safe, and what was copied into it."""

    model: keras.Model
    recipe: Recipe | None
    sources: list[sources.Source]


def build_model(module: Any, given: Params, shapes: Params) -> Built:
    """Return a new model from the `module` parameter.

    `given` holds the `module__` parameters, and `shapes` the sizes found in the data.

    Layers are numbered from zero, unless the builder can reach existing layers, whose names might
    then clash. A model that reuses existing layers or weights is copied, since otherwise one
    cross-validation fold would train the weights of the next.
    """
    if isinstance(module, keras.Model):
        if given:
            raise ValueError(
                f"module__{next(iter(given))} cannot be applied, because module is a model that "
                "is already built. Pass a build function or a Model subclass instead."
            )
        if is_offloaded(module):
            return Built(module, None, [])
        model = duplicate(module)
        return Built(model, None, sources.find(model, _originals(module, model)))
    is_module = isinstance(module, type) and issubclass(module, torch.nn.Module)
    is_other_class = is_module and not issubclass(module, keras.Model)
    if is_other_class or isinstance(module, torch.nn.Module) or not callable(module):
        raise TypeError(
            f"module must be a build function, a keras.Model subclass or a keras.Model, got "
            f"{module!r}. For a torch module, combine AccelerateMixin with a skorch net."
        )
    arguments = _arguments(module, given, shapes)
    own = {k: duplicate(v) if isinstance(v, keras.Layer) else v for k, v in arguments.items()}
    existing = _weights_in_reach(module, {k: v for k, v in own.items() if v is arguments[k]})
    reaches_layers = existing or any(isinstance(value, keras.Layer) for value in own.values())
    with nullcontext() if reaches_layers else keras_compat.fresh_names():
        model = module(**own)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"The build function {_name(module)} returned {model!r}, not a keras.Model. End it "
            "with `return model`."
        )

    original_of = {id(layer): layer for layer in sources.layers_of(model) if id(layer) in existing}
    for name, value in arguments.items():
        if isinstance(value, keras.Layer):
            original_of |= _originals(value, own[name])
    found = sources.find(model, original_of)
    if existing & set(map(id, [*keras_compat.all_layers(model), *model.variables])):
        return Built(duplicate(model), None, found)
    return Built(model, (module, arguments), found)


def _originals(original: keras.Layer, copy: keras.Layer) -> dict[int, keras.Layer]:
    """Return each layer of a model by the id of its copy."""
    pairs = zip(sources.layers_of(original), sources.layers_of(copy), strict=False)
    return {id(twin): layer for layer, twin in pairs}


def _arguments(builder: object, given: Params, shapes: Params) -> Params:
    """Return the `module__` parameters, plus those of the data's sizes that the builder names."""
    parameters = named_parameters(builder)
    arguments = {**{name: shapes[name] for name in shapes.keys() & parameters.keys()}, **given}
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if name not in arguments and parameter.default is parameter.empty and not is_variadic:
            is_shape = name in SHAPE_NAMES
            why = "these data do not define; pass X and y, or " if is_shape else "has no default; "
            why = "is for a data frame; pass one as X, or " if name == "n_categories" else why
            raise TypeError(f"{_name(builder)} needs {name!r}, which {why}set module__{name}.")
    return arguments


def _weights_in_reach(builder: object, arguments: Params) -> set[int]:
    """Return the ids of existing layers and trainable variables that a builder could reuse."""
    reached = [obj for _, obj, _ in islice(walk([builder, arguments]), MAX_SEARCHED_OBJECTS)]
    weights = {id(each) for each in reached if isinstance(each, keras.Variable) and each.trainable}
    return weights | {id(each) for each in reached if isinstance(each, keras.Layer)}


def _name(builder: object) -> str:
    return getattr(builder, "__name__", repr(builder))
