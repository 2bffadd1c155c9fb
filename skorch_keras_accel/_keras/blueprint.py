"""Plans that build a Keras model again, without its values."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import FunctionType
from typing import Any

import cloudpickle
import keras

from .._compat import keras as keras_compat
from . import probe
from .reach import home, walk

#: A build function or Model subclass, and the arguments that it was called with.
Recipe = tuple[Callable[..., Any], dict[str, Any]]
Blueprint = dict[str, Any]


class ByValue:
    """Carries a lambda or local class through `pickle`, which could only name it."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    @classmethod
    def if_needed(cls, obj: Any) -> Any:
        named = obj if isinstance(obj, type | FunctionType) else type(obj)
        module = sys.modules.get(named.__module__)
        path = named.__qualname__.split(".")
        found = reduce(lambda owner, name: getattr(owner, name, None), path, module)
        return obj if found is named else cls(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self.obj),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ByValue":
        return self


def candidates(
    model: Any, recipe: Recipe | None, inputs: Any, freeze: Callable[[Any], Any]
) -> Iterator[Callable[[], Blueprint]]:
    """Yield ways to make a blueprint, best first.

    A config outlives edits to the build function. The build function in turn beats a config that
    needs code stored by value, which only the same version of Python can read.
    """
    if recipe is not None:
        yield partial(_from_config, model, inputs, by_value=False)
        yield lambda: {"builder": recipe[0], "arguments": freeze(recipe[1]), "inputs": inputs}
    yield partial(_from_config, model, inputs, by_value=True)


def build(plan: Blueprint, thaw: Callable[[Any], Any]) -> Any:
    if "builder" in plan:
        model = plan["builder"](**thaw(plan["arguments"]))
    else:
        config, objects = copy.deepcopy(plan["config"]), thaw(plan["objects"])
        model = keras.saving.deserialize_keras_object(config, objects, safe_mode=False)
    if plan["inputs"] is not None:
        probe.create_variables(model, plan["inputs"])
    return model


def _from_config(model: Any, inputs: Any, by_value: bool) -> Blueprint:
    objects = {
        keras.saving.get_registered_name(obj): obj
        for _, obj, _, _ in walk([model], code=False)
        if isinstance(obj, type | FunctionType) and not home(obj).startswith("keras.")
    }
    objects.pop("<lambda>", None)
    layers = {layer.name: layer for layer in keras_compat.all_layers(model)}
    config = keras.saving.serialize_keras_object(keras_compat.uncompiled_view(model))
    config = _cleaned(config, layers, objects, model)
    named = set(_strings(config))
    objects = {name: obj for name, obj in objects.items() if name in named}
    own = set(map(id, model.variables))
    if any(id(obj) in own for _, obj, _, _ in walk(objects.values())):
        raise ValueError("one of its functions refers to the model's own variables")
    stored = {name: ByValue.if_needed(obj) for name, obj in objects.items()}
    if not by_value and any(isinstance(obj, ByValue) for obj in stored.values()):
        raise ValueError("its config holds a lambda or a local class")
    return {"config": config, "objects": stored, "inputs": inputs}


def _cleaned(config: Any, layers: dict[str, Any], objects: dict[str, Any], owner: Any) -> Any:
    """Make a config loadable: no compilation, lambdas by name, no arguments that a class lacks."""
    if isinstance(config, list | tuple):
        items = [_cleaned(item, layers, objects, owner) for item in config]
        return items if isinstance(config, list) else tuple(items)
    if not isinstance(config, dict):
        return config
    if isinstance(config.get("name"), str):
        owner = layers.get(config["name"], owner)
    cleaned: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict) and value.get("class_name") == "__lambda__":
            name = f"lambda {len(objects)}"
            objects[name] = vars(owner).get(key) or vars(owner)["_" + key]
            cleaned[key] = {"class_name": "function", "config": name, "registered_name": name}
        elif key != "compile_config":
            cleaned[key] = _cleaned(value, layers, objects, owner)
    cls = objects.get(cleaned.get("registered_name", ""))
    if isinstance(cls, type) and issubclass(cls, keras.Layer):
        accepted = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
        if not any(each.kind is each.VAR_KEYWORD for each in accepted.values()):
            for key in {"name", "trainable", "dtype"} - accepted.keys():
                cleaned["config"].pop(key, None)
    return cleaned


def _strings(config: Any) -> Iterator[str]:
    if isinstance(config, str):
        yield config
    elif isinstance(config, dict | list | tuple):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _strings(item)
