"""Blueprints: plain descriptions from which a model can be rebuilt, without its weights."""

import copy
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import zip_longest
from types import FunctionType
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._compat.torch import tree_leaves
from ..._keras import probe
from ..._keras.object_graph import home, is_library, map_container, walk
from ..._utils import code_pickles
from ..._utils.introspection import is_installed
from ..._utils.types import Arrays
from . import assets, layer_state, safe_configs
from .from_parts import Assembler, Converter, dissected

#: A build function or Model subclass, and the arguments that it was called with.
Recipe = tuple[Callable[..., Any], dict[str, Any]]
Blueprint = dict[str, Any]


class ByValue:
    """Wraps a function or class that `pickle` cannot find by name, so that its code is stored.

    Examples are lambdas, local classes, and notebook functions that a worker process sends back.
    Unpickling gives the object itself, not the wrapper. For `left_out`, see
    `code_pickles.dumps`.
    """

    def __init__(self, obj: object, left_out: code_pickles.TrainingData | None = None) -> None:
        self.obj = obj
        self.left_out = left_out

    @classmethod
    def if_needed(cls, obj: object) -> object:
        """Return `obj` itself if it, or its class, can be imported by name; else wrap it."""
        named = obj if isinstance(obj, type | FunctionType) else type(obj)
        module = sys.modules.get(named.__module__)
        path = named.__qualname__.split(".")
        found = reduce(lambda owner, name: getattr(owner, name, None), path, module)
        return obj if found is named else cls(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        return code_pickles.loads, (code_pickles.dumps(self.obj, self.left_out),)

    def __getstate__(self) -> None:
        """Refuse a storer that ignores `__reduce__`, as skops does, and so could not load it."""
        raise TypeError(
            f"{self.obj!r} cannot be imported by name, so only pickle can store it. Define it at "
            "the top level of a module."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ByValue":
        return self


def candidates(
    model: keras.Model, recipe: Recipe | None, inputs: Arrays | None, serialize: Converter
) -> Iterator[Callable[[], Blueprint]]:
    """Yield functions that each try to make a blueprint, the preferred one first.

    A Keras config comes first, because it stays valid when the build function is edited. The build
    function comes next, ahead of a config that needs code stored by value, which only the same
    version of Python can read. The last resort is to take custom layers apart.
    """

    def from_recipe() -> Blueprint:
        return {"recipe": serialize(recipe), "policy": model.dtype_policy.name, "inputs": inputs}

    is_recipe_last = False
    if recipe is not None:
        yield partial(_from_config, model, inputs, by_value=False)
        # A function that reads arrays would have to be stored with them, and they may be the data.
        is_recipe_last = _reads_arrays(recipe[0])
        if not is_recipe_last:
            yield from_recipe
    yield partial(_from_config, model, inputs, by_value=True)
    yield partial(_from_config, model, inputs, by_value=True, serialize=serialize)
    if is_recipe_last:
        yield from_recipe


def _reads_arrays(builder: object) -> bool:
    try:
        return code_pickles.reads_arrays(builder)
    except (TypeError, pickle.PicklingError):  # It can be stored by name only.
        return False


def build(plan: Blueprint, deserialize: Converter) -> keras.Model:
    """Build a new model from a blueprint.

    A blueprint with a build function is first built as a trial while the model is stored. That
    build records an outline of the layers, by which later builds detect an edited function.
    """
    if "recipe" in plan:
        builder, arguments = deserialize(plan["recipe"])
        with ExitStack() as undo:
            undo.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
            keras.config.set_dtype_policy(plan["policy"])
            model = builder(**arguments)
    else:
        config, objects = copy.deepcopy(plan["config"]), deserialize(plan["objects"])
        for name in plan["dissected"]:
            objects[name] = Assembler(objects[name], copy.deepcopy(plan["parts"]), deserialize)
        is_safe = safe_configs.is_required()
        if is_safe:
            safe_configs.check(config, objects)
        # The scope lets our classes win over later ones that are registered under their names.
        with keras_compat.ObjectSharingScope(), keras.saving.custom_object_scope(objects):
            model = keras.saving.deserialize_keras_object(config, objects, safe_mode=is_safe)
    assets.restore(model, plan.get("assets", []))
    if plan["inputs"] is not None:
        probe.create_variables(model, plan["inputs"])
    if "recipe" in plan:
        outline = layer_state.outline(model)
        _check_unchanged(plan.setdefault("outline", outline), outline)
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


def _from_config(
    model: keras.Model, inputs: Arrays | None, by_value: bool, serialize: Converter | None = None
) -> Blueprint:
    """Make a blueprint from the model's Keras config and the custom objects that it names.

    `by_value` allows objects that cannot be imported by name. With `serialize`, custom layers are
    taken apart (see `from_parts`) instead of being asked for their config.
    """
    layers = keras_compat.all_layers(model) if serialize else []
    user_layers = [each for each in layers if not (is_library(each) or probe.declared_inputs(each))]
    reached = (obj for _, obj, _ in walk([model], code=False))
    custom = [each for each in reached if isinstance(each, type | FunctionType)]
    custom = [each for each in custom if not home(each).startswith("keras.")]
    with _named_lambdas(custom), dissected(user_layers, serialize or id) as parts:
        objects = {keras.saving.get_registered_name(each): each for each in custom}
        with keras_compat.ObjectSharingScope():
            config = keras.saving.serialize_keras_object(keras_compat.uncompiled_view(model))
    config = _uncompiled(config)
    named = {each for each in tree_leaves(config) if isinstance(each, str)}
    objects = {name: obj for name, obj in objects.items() if name in named}
    variable_ids = set(map(id, model.variables))
    # Installed classes are skipped, since they reach everything through `sys.modules` and the like.
    user_code = [v for v in objects.values() if not (isinstance(v, type) and is_installed(v))]
    if any(id(obj) in variable_ids for _, obj, _ in walk(user_code)):
        raise ValueError("one of its functions refers to the model's own variables")
    kept = {name: ByValue.if_needed(obj) for name, obj in objects.items()}
    if not by_value and any(isinstance(obj, ByValue) for obj in kept.values()):
        raise ValueError("its config holds a lambda or a local class")
    names = sorted({keras.saving.get_registered_name(type(each)) for each in user_layers})
    return {"config": config, "objects": kept, "dissected": names, "parts": parts, "inputs": inputs}


@contextmanager
def _named_lambdas(functions: list[FunctionType | type]) -> Iterator[None]:
    """Make Keras refer to lambdas by name. It would store their code without its globals."""
    with ExitStack() as undo:
        for number, function in enumerate([v for v in functions if v.__name__ == "<lambda>"]):
            undo.callback(setattr, function, "__name__", "<lambda>")
            function.__name__ = f"lambda {number}"
        yield


def _uncompiled(config: object) -> Any:
    """Drop the compile settings of nested models, which do not affect the outer one's training."""
    if isinstance(config, dict):
        return {k: _uncompiled(v) for k, v in config.items() if k != "compile_config"}
    return map_container(_uncompiled, config)
