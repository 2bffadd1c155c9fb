"""Turns the `module` parameter into a Keras model that the net shares with nobody else.

A builder is a build function or a Model subclass.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import keras
import torch

from .._compat import keras as keras_compat
from .._storage.keras_model.serialization import duplicate
from .._utils import old_spellings
from .._utils.seeding import GeneratorStates
from .._utils.types import Params, Recipe
from . import sources
from .existing_objects import ExistingObjects
from .layer_lists import layers_without_inputs
from .new_variables import WatchingVariables
from .offload import is_offloaded
from .torch_copies import copied_modules, unshare_torch_state

#: The `module` parameter: a build function, a Model subclass, or a model.
ModelRecipe = Callable[..., keras.Model]

SHAPE_NAMES = ("input_shape", "n_features_in", "n_outputs", "n_classes", "target_shape")


class BuiltModel(NamedTuple):
    """A new model, and where it came from.

    Attributes
    ----------
    recipe
        The builder and its arguments, or None if calling that again would not give a fresh model.
    sources
        The user's layers of which the model holds copies.
    """

    model: keras.Model
    recipe: Recipe | None
    sources: list[sources.Source]


def build_model(module: Any, given: Params, shapes: Params) -> BuiltModel:
    """Return a new model from the `module` parameter.

    `given` holds the `module__` parameters, and `shapes` the sizes found in the data.
    """
    if isinstance(module, keras.Model):
        return _copy_model(module, given)

    if not _is_builder(module):
        raise TypeError(
            f"module must be a build function, a keras.Model subclass or a keras.Model, got "
            f"{module!r}. For a torch module, combine AccelerateMixin with a skorch net."
        )
    arguments = _builder_arguments(module, given=given, shapes=shapes)
    try:
        with WatchingVariables():
            return _call_builder(module, arguments)
    except (AttributeError, KeyError, TypeError) as error:
        for name in _old_arguments_behind(error, module, arguments):
            error.add_note(old_spellings.BUILDER_ARGUMENTS[name])
        raise


def named_parameters(builder: object) -> dict[str, inspect.Parameter]:
    """Return the parameters of a build function or Model subclass; none for anything else."""
    if isinstance(builder, keras.Layer) or not callable(builder):
        return {}
    if isinstance(builder, type):
        constructor = inspect.signature(builder.__init__)  # type: ignore[misc]
        after_self = list(constructor.parameters.items())[1:]
        return dict(after_self)
    return dict(inspect.signature(builder).parameters)


def _copy_model(original: keras.Model, given: Params) -> BuiltModel:
    if given:
        raise ValueError(
            f"module__{next(iter(given))} cannot be applied, because module is a model that "
            "is already built. Pass a build function or a Model subclass instead."
        )
    if is_offloaded(original):  # A copy would not fit into memory, and nothing trains this model.
        return BuiltModel(original, recipe=None, sources=[])

    model = duplicate(original)
    original_of = _originals_by_copy(original=original, copy=model)
    return BuiltModel(model, recipe=None, sources=sources.find(model, original_of))


def _is_builder(module: object) -> bool:
    if isinstance(module, type) and issubclass(module, torch.nn.Module):
        return issubclass(module, keras.Model)
    return callable(module) and not isinstance(module, torch.nn.Module)


def _builder_arguments(builder: object, *, given: Params, shapes: Params) -> Params:
    """Return the `module__` parameters, plus those of the data's sizes that the builder names."""
    parameters = named_parameters(builder)
    arguments = {name: size for name, size in shapes.items() if name in parameters}
    arguments.update(given)

    missing = []
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and name not in arguments:
            missing.append(name)
    if missing:
        raise TypeError("\n".join(_missing_argument_message(builder, name) for name in missing))
    return arguments


def _missing_argument_message(builder: object, name: str) -> str:
    needs = f"{_name_of(builder)} needs {name!r}"
    if name == "n_categories":
        return f"{needs}, which is for a data frame; pass one as X, or set module__{name}."
    if name in SHAPE_NAMES:
        return f"{needs}, which these data do not define; pass X and y, or set module__{name}."
    if name in old_spellings.BUILDER_ARGUMENTS:
        return f"{needs}, which the net does not pass. {old_spellings.BUILDER_ARGUMENTS[name]}"
    return f"{needs}, which has no default; set module__{name}."


def _old_arguments_behind(error: Exception, builder: object, arguments: Params) -> list[str]:
    """Return the arguments of other wrappers that a failed builder may have counted on.

    The builder may have looked for one in its `**kwargs`, or have used its default of None.
    """
    parameters = named_parameters(builder)
    names = []
    for name in old_spellings.BUILDER_ARGUMENTS:
        was_looked_up = isinstance(error, KeyError) and error.args == (name,)
        was_none = name in parameters and parameters[name].default is None
        if name not in arguments and (was_looked_up or was_none):
            names.append(name)
    return names


def _call_builder(builder: ModelRecipe, arguments: Params) -> BuiltModel:
    """Build a model that shares no layer or weight with the user's objects.

    With shared weights, one cross-validation fold would train the weights of the next.
    """
    # A layer or a torch module among the arguments is copied beforehand. The builder may reach
    # further ones, as through a global, and only the finished model shows whether it has used them.
    given_layers = {
        name: value for name, value in arguments.items() if isinstance(value, keras.Layer)
    }
    other_arguments = {name: value for name, value in arguments.items() if name not in given_layers}
    existing = ExistingObjects.reached_by(builder, other_arguments)
    # New layers are numbered from zero, unless their names might clash with those of existing ones.
    names_may_clash = bool(existing.keras_parts or given_layers)

    def build(*, fresh_names: bool) -> tuple[keras.Model, Params]:
        copies = {name: duplicate(layer) for name, layer in given_layers.items()}
        with keras_compat.fresh_names() if fresh_names else nullcontext():
            model = builder(**(arguments | copies | copied_modules(arguments)))
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"The build function {_name_of(builder)} returned {model!r}, not a keras.Model. "
                "End it with `return model`."
            )
        return model, copies

    generators = GeneratorStates(devices=())
    model, copied_layers = build(fresh_names=not names_may_clash)

    # The builder may have stored a new layer outside the model, in a cache or for the user to look
    # at. Build again: a layer that is reused is a cache, and must be copied.
    stored = _newly_stored(builder, other_arguments, model, existing)
    if stored is not None:
        keras_compat.reserve_names(layer.name for layer in stored.layers())
        existing |= stored
        # If a fresh name clashes with a cached layer's, the layers are named as in later fits.
        for fresh_names in (not names_may_clash, False):
            generators.restore()
            with suppress(Exception):  # If both builds fail, the first model is copied.
                model, copied_layers = build(fresh_names=fresh_names)
                break

    # An existing layer is its own original here, and its copy below will have the same position.
    original_of = {
        id(layer): layer
        for layer in layers_without_inputs(model)
        if id(layer) in existing.keras_parts
    }
    for name, copy in copied_layers.items():
        original_of |= _originals_by_copy(original=arguments[name], copy=copy)
    model_sources = sources.find(model, original_of)

    recipe: Recipe | None = (builder, arguments)
    if existing.shares_layers_with(model):
        wrapped_modules = existing.modules_in(model)
        model = duplicate(model)
        recipe = None
        for state in wrapped_modules:
            state.restore()
    unshare_torch_state(model, existing)
    return BuiltModel(model, recipe=recipe, sources=model_sources)


def _newly_stored(
    builder: ModelRecipe, arguments: Params, model: keras.Model, existing: ExistingObjects
) -> ExistingObjects | None:
    """Return what a builder can reach now, if it has stored a part of the model that it made."""
    if existing.shares_layers_with(model):  # The whole model is copied anyway.
        return None
    reached = ExistingObjects.reached_by(builder, arguments, follow_weakrefs=False)
    return reached if reached.has_part_of(model, apart_from=existing) else None


def _originals_by_copy(*, original: keras.Layer, copy: keras.Layer) -> dict[int, keras.Layer]:
    """Return each layer of a model by the id of its copy."""
    pairs = zip(layers_without_inputs(original), layers_without_inputs(copy), strict=False)
    return {id(copied_layer): layer for layer, copied_layer in pairs}


def _name_of(builder: object) -> str:
    return getattr(builder, "__name__", repr(builder))
