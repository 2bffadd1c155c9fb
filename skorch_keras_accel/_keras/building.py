"""From the `module` parameter to a Keras model that belongs to one net alone."""

import inspect
from collections.abc import Callable
from itertools import islice
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .blueprint import Recipe
from .object_graph import walk
from .offload import is_offloaded
from .storage import duplicate

SHAPE_NAMES = ("input_shape", "n_features_in", "n_outputs", "n_classes")
#: How far to search from a build function, which may name whole libraries.
NEAREST_OBJECTS = 5_000


def named_parameters(builder: Any) -> dict[str, inspect.Parameter]:
    """Return the parameters of a build function or Model subclass; none for anything else."""
    if isinstance(builder, keras.Layer) or not callable(builder):
        return {}
    if isinstance(builder, type):
        return dict(list(inspect.signature(builder.__init__).parameters.items())[1:])  # type: ignore[misc]
    return dict(inspect.signature(builder).parameters)


def build_model(
    module: Any, given: dict[str, Any], shapes: dict[str, Any]
) -> tuple[Any, Recipe | None]:
    """Return a new model, and the call that made it if repeating that call is safe."""
    if isinstance(module, keras.Model):
        if given:
            raise ValueError(
                f"module__{next(iter(given))} cannot be applied, because module is a model that "
                "is already built. Pass a build function or a Model subclass instead."
            )
        return module if is_offloaded(module) else duplicate(module), None
    is_module = isinstance(module, type) and issubclass(module, torch.nn.Module)
    is_other_class = is_module and not issubclass(module, keras.Model)
    if is_other_class or isinstance(module, torch.nn.Module) or not callable(module):
        raise TypeError(
            f"module must be a build function, a keras.Model subclass or a keras.Model, got "
            f"{module!r}. For a torch module, combine AccelerateMixin with a skorch net."
        )
    arguments = _arguments(module, given, shapes)
    own = {k: duplicate(v) if isinstance(v, keras.Layer) else v for k, v in arguments.items()}
    outside = _weights_in_reach(module, {k: v for k, v in own.items() if v is arguments[k]})
    if outside or any(isinstance(value, keras.Layer) for value in own.values()):
        model = module(**own)  # Fresh names could clash with those of the existing layers.
    else:
        with keras_compat.fresh_names():
            model = module(**own)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"The build function {_name(module)} returned {model!r}, not a keras.Model. End it "
            "with `return model`."
        )
    if outside & set(map(id, [*keras_compat.all_layers(model), *model.variables])):
        return duplicate(model), None  # Else one fold would train the next one's weights.
    return model, (module, arguments)


def _arguments(builder: Any, given: dict[str, Any], shapes: dict[str, Any]) -> dict[str, Any]:
    parameters = named_parameters(builder)
    arguments = {**{name: shapes[name] for name in shapes.keys() & parameters.keys()}, **given}
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if name not in arguments and parameter.default is parameter.empty and not is_variadic:
            source = (
                "these data do not define; pass X and y, or "
                if name in SHAPE_NAMES
                else "has no default; "
            )
            raise TypeError(f"{_name(builder)} needs {name!r}, which {source}set module__{name}.")
    return arguments


def _weights_in_reach(builder: Callable[..., Any], arguments: dict[str, Any]) -> set[int]:
    """Return the ids of existing layers and trainable variables that a builder could reuse."""
    return {
        id(obj)
        for _, obj, _ in islice(walk([builder, arguments]), NEAREST_OBJECTS)
        if isinstance(obj, keras.Layer) or (isinstance(obj, keras.Variable) and obj.trainable)
    }


def _name(builder: Any) -> str:
    return getattr(builder, "__name__", repr(builder))
