"""Plans that build a Keras model again, without its values."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from itertools import zip_longest
from types import FunctionType
from typing import Any

import cloudpickle
import keras

from .._compat import keras as keras_compat
from .._state.fingerprint import is_installed
from . import probe, settings
from .anatomy import Assembler, dissected
from .object_graph import home, is_library, walk

#: A build function or Model subclass, and the arguments that it was called with.
Recipe = tuple[Callable[..., Any], dict[str, Any]]
Blueprint = dict[str, Any]


class ByValue:
    """Carries through `pickle` a function or class that cannot be found by its name.

    Such are lambdas, local classes, and a notebook's functions on their way back from a worker.
    """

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
        yield lambda: {
            "recipe": freeze(recipe),
            "policy": model.dtype_policy.name,
            "inputs": inputs,
        }
    yield partial(_from_config, model, inputs, by_value=True)
    yield partial(_from_config, model, inputs, by_value=True, freeze=freeze)


def build(plan: Blueprint, thaw: Callable[[Any], Any]) -> Any:
    if "recipe" in plan:
        builder, arguments = thaw(plan["recipe"])
        with _dtype_policy(plan["policy"]):
            model = builder(**arguments)
    else:
        config, objects = copy.deepcopy(plan["config"]), thaw(plan["objects"])
        for name in plan["dissected"]:
            objects[name] = Assembler(objects[name], copy.deepcopy(plan["parts"]), thaw)
        with keras_compat.ObjectSharingScope():
            model = keras.saving.deserialize_keras_object(config, objects, safe_mode=False)
    if plan["inputs"] is not None:
        probe.create_variables(model, plan["inputs"])
    if "recipe" in plan:
        # The first build is the trial when storing; the function may be edited before the next.
        _check_unchanged(
            plan.setdefault("outline", settings.outline(model)), settings.outline(model)
        )
    return model


def _check_unchanged(stored: list[dict[str, str]], built: list[dict[str, str]]) -> None:
    for then, now in zip_longest(stored, built, fillvalue={"class": "nothing"}):
        for key in then.keys() & now.keys():
            if then[key] != now[key]:
                raise ValueError(
                    f"The net's build function has changed since it was stored: a {then['class']} "
                    f"had the {key} {then[key]}, and now has {now[key]}. Restore the function and "
                    "the globals that it uses."
                )


@contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _from_config(
    model: Any, inputs: Any, by_value: bool, freeze: Callable[[Any], Any] | None = None
) -> Blueprint:
    """With `freeze`, custom layers are taken apart instead of being asked for their config."""
    layers = keras_compat.all_layers(model) if freeze else []
    opaque = [each for each in layers if not is_library(each) and not probe.declared_inputs(each)]
    reached = (obj for _, obj, _ in walk([model], code=False))
    custom = [each for each in reached if isinstance(each, type | FunctionType)]
    custom = [each for each in custom if not home(each).startswith("keras.")]
    with _named_lambdas(custom), dissected(opaque, freeze or id) as parts:
        objects = {keras.saving.get_registered_name(each): each for each in custom}
        with keras_compat.ObjectSharingScope():
            config = keras.saving.serialize_keras_object(keras_compat.uncompiled_view(model))
    config = _uncompiled(config)
    named = set(_strings(config))
    objects = {name: obj for name, obj in objects.items() if name in named}
    own = set(map(id, model.variables))
    # An installed class reaches anything in the end, as through `sys.modules`.
    written = [
        each for each in objects.values() if not (isinstance(each, type) and is_installed(each))
    ]
    if any(id(obj) in own for _, obj, _ in walk(written)):
        raise ValueError("one of its functions refers to the model's own variables")
    stored = {name: ByValue.if_needed(obj) for name, obj in objects.items()}
    if not by_value and any(isinstance(obj, ByValue) for obj in stored.values()):
        raise ValueError("its config holds a lambda or a local class")
    names = sorted({keras.saving.get_registered_name(type(each)) for each in opaque})
    return {
        "config": config,
        "objects": stored,
        "dissected": names,
        "parts": parts,
        "inputs": inputs,
    }


@contextmanager
def _named_lambdas(functions: list[Any]) -> Iterator[None]:
    """Make Keras refer to lambdas by name. It would store their code without its globals."""
    lambdas = [each for each in functions if each.__name__ == "<lambda>"]
    try:
        for number, each in enumerate(lambdas):
            each.__name__ = f"lambda {number}"
        yield
    finally:
        for each in lambdas:
            each.__name__ = "<lambda>"


def _uncompiled(config: Any) -> Any:
    """Drop the compilation of nested models, which has no say in the outer model's training."""
    if isinstance(config, list | tuple):
        items = [_uncompiled(item) for item in config]
        return items if isinstance(config, list) else tuple(items)
    if not isinstance(config, dict):
        return config
    return {k: _uncompiled(v) for k, v in config.items() if k != "compile_config"}


def _strings(config: Any) -> Iterator[str]:
    if isinstance(config, str):
        yield config
    elif isinstance(config, dict | list | tuple):
        for item in config.values() if isinstance(config, dict) else config:
            yield from _strings(item)
