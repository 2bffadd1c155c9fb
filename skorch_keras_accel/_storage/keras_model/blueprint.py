"""Blueprints: plain descriptions from which a model can be rebuilt, without its weights.

A blueprint is a dict of one of two forms:

- "recipe" has the build function and its arguments, "policy" the dtype policy to call it under,
  and "outline" the layers that it made.
- "config" has the Keras config, and "objects" the user's functions and classes that it names.
  "dissected" names the classes whose layers were taken apart, and "parts" describes those layers.

In both, "inputs" describes a batch that makes the model create its variables, and "assets" may have
the files of its layers. "adaptations", if present, has the LoRA and the quantization that the model
lacks after it has been built.
"""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest
from types import FunctionType
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._compat.torch import tree_leaves
from ..._keras import probe, torch_copies
from ..._keras.existing_objects import ExistingObjects
from ..._keras.object_graph import is_from_keras, is_library, map_container, walk
from ..._utils import code_pickles
from ..._utils.introspection import is_installed
from ..._utils.types import Arrays, Recipe
from . import adaptations, assets, layer_state, safe_configs
from .adaptations import Adaptation
from .from_parts import Assembler, Converter, dissected
from .references import ByValue

Blueprint = dict[str, Any]


# Making a blueprint


def blueprint_makers(
    model: keras.Model, recipe: Recipe | None, inputs: Arrays | None, serialize: Converter
) -> Iterator[Callable[[], Blueprint]]:
    """Yield functions that each try to make a blueprint, the preferred one first."""
    makers = list(_plain_makers(model, recipe, inputs, serialize))
    described = adaptations.describe(model)

    # Taking custom layers apart may show their sublayers' LoRA too. That form comes first, because
    # it is in the hashes that name existing checkpoints.
    if not described or (recipe is None and _custom_layers(model)):
        yield from makers
    if described:
        for make_blueprint in makers:
            yield partial(_with_adaptations, make_blueprint, described)


def _with_adaptations(
    make_blueprint: Callable[[], Blueprint], described: list[Adaptation]
) -> Blueprint:
    return {**make_blueprint(), "adaptations": described}


def _plain_makers(
    model: keras.Model, recipe: Recipe | None, inputs: Arrays | None, serialize: Converter
) -> Iterator[Callable[[], Blueprint]]:
    """Yield the makers of blueprints that have no adaptations.

    A Keras config comes first, because it stays valid when the build function is edited. The build
    function comes next, ahead of a config that needs code stored by value, which only the same
    version of Python can read. After those, custom layers are taken apart.
    """
    from_config = partial(_config_blueprint, model, inputs, serialize)
    with_code_by_value = [
        partial(from_config, allow_by_value=True, dissect=False),
        partial(from_config, allow_by_value=True, dissect=True),
    ]
    if recipe is None:
        yield from with_code_by_value
        return

    yield partial(from_config, allow_by_value=False, dissect=False)

    builder, _ = recipe
    from_recipe = partial(_recipe_blueprint, model, recipe, inputs, serialize)
    if _reads_arrays(builder):
        # The arrays would have to be stored with the function, and they may be the training data.
        yield from with_code_by_value
        yield from_recipe
    else:
        yield from_recipe
        yield from with_code_by_value


def _reads_arrays(builder: object) -> bool:
    try:
        return code_pickles.reads_arrays(builder)
    except (TypeError, pickle.PicklingError):  # The builder can be stored by name only.
        return False


def _recipe_blueprint(
    model: keras.Model, recipe: Recipe, inputs: Arrays | None, serialize: Converter
) -> Blueprint:
    return {"recipe": serialize(recipe), "policy": model.dtype_policy.name, "inputs": inputs}


def _config_blueprint(
    model: keras.Model,
    inputs: Arrays | None,
    serialize: Converter,
    *,
    allow_by_value: bool,
    dissect: bool,
) -> Blueprint:
    """Make a blueprint from the model's Keras config and the custom objects that it names.

    `allow_by_value` allows objects that cannot be imported by name. With `dissect`, custom layers
    are taken apart (see `from_parts`) instead of being asked for their config.
    """
    dissected_layers = _custom_layers(model) if dissect else []
    custom_code = _custom_code(model)
    with _named_lambdas(custom_code), dissected(dissected_layers, serialize) as parts:
        code_by_name = {keras.saving.get_registered_name(code): code for code in custom_code}
        with keras_compat.ObjectSharingScope():
            config = keras.saving.serialize_keras_object(keras_compat.uncompiled_view(model))
    config = _without_compile_configs(config)

    strings_in_config = {leaf for leaf in tree_leaves(config) if isinstance(leaf, str)}
    used_code = {name: code for name, code in code_by_name.items() if name in strings_in_config}
    if _refers_to_variables(list(used_code.values()), model):
        raise ValueError("one of its functions refers to the model's own variables")

    objects = {name: ByValue.if_needed(code) for name, code in used_code.items()}
    if not allow_by_value and any(isinstance(obj, ByValue) for obj in objects.values()):
        raise ValueError("its config holds a lambda or a local class")

    class_names = {keras.saving.get_registered_name(type(layer)) for layer in dissected_layers}
    return {
        "config": config,
        "objects": objects,
        "dissected": sorted(class_names),
        "parts": parts,
        "inputs": inputs,
    }


def _custom_layers(model: keras.Model) -> list[keras.Layer]:
    """Return the layers of the user's own classes, except functional models."""
    return [
        layer
        for layer in keras_compat.all_layers(model)
        if not is_library(layer) and not probe.declared_inputs(layer)
    ]


def _custom_code(model: keras.Model) -> list[FunctionType | type]:
    """Return the functions and classes that a model holds and that are not Keras's."""
    return [
        node.obj
        for node in walk([model], code=False)
        if isinstance(node.obj, type | FunctionType) and not is_from_keras(node.obj)
    ]


def _refers_to_variables(custom_code: list[FunctionType | type], model: keras.Model) -> bool:
    """Tell whether any of the code reaches a variable of the model, as through a closure."""
    # Installed classes are skipped, since they reach everything through `sys.modules` and the like.
    roots = [code for code in custom_code if not (isinstance(code, type) and is_installed(code))]
    variable_ids = {id(variable) for variable in model.variables}
    return any(id(node.obj) in variable_ids for node in walk(roots))


@contextmanager
def _named_lambdas(custom_code: list[FunctionType | type]) -> Iterator[None]:
    """Name each lambda for a block. Keras would otherwise store its code without its globals."""
    lambdas = [code for code in custom_code if code.__name__ == "<lambda>"]
    try:
        for number, function in enumerate(lambdas):
            function.__name__ = f"lambda {number}"
        yield
    finally:
        for function in lambdas:
            function.__name__ = "<lambda>"


def _without_compile_configs(config: object) -> Any:
    """Drop the compile settings of nested models, which do not affect the outer one's training."""
    if isinstance(config, dict):
        return {
            key: _without_compile_configs(value)
            for key, value in config.items()
            if key != "compile_config"
        }
    return map_container(_without_compile_configs, config)


# Building from a blueprint


def build_from_blueprint(
    blueprint: Blueprint, deserialize: Converter
) -> tuple[keras.Model, Blueprint]:
    """Return a new model, and a copy of the blueprint that is completed by what the build showed.

    Each blueprint is first built as a trial, while its model is stored, and the completed one is
    kept. That lacks the adaptations that were not needed. For a build function, it has an outline
    of the layers, by which later builds detect an edit.
    """
    completed = dict(blueprint)
    has_recipe = "recipe" in blueprint
    if has_recipe:
        model = _build_from_recipe(blueprint, deserialize)
    else:
        model = _build_from_config(blueprint, deserialize)

    assets.restore(model, blueprint.get("assets", []))
    if blueprint["inputs"] is not None:
        probe.create_variables(model, blueprint["inputs"])

    if "adaptations" in blueprint:
        completed["adaptations"] = _adapt(model, blueprint["adaptations"])
        if not completed["adaptations"]:
            del completed["adaptations"]

    if has_recipe:
        outline = layer_state.outline(model)
        completed.setdefault("outline", outline)
        _check_same_layers(stored=completed["outline"], built=outline)
    return model, completed


def _adapt(model: keras.Model, described: list[Adaptation]) -> list[Adaptation]:
    """Give a model those adaptations that it lacks, and return them."""
    if safe_configs.is_required():
        safe_configs.check(described, objects={})
    return adaptations.apply(model, described)


def _build_from_recipe(blueprint: Blueprint, deserialize: Converter) -> keras.Model:
    builder, arguments = deserialize(blueprint["recipe"])
    callers_policy = keras.config.dtype_policy()
    try:
        keras.config.set_dtype_policy(blueprint["policy"])
        # The model must not train a torch module that a loaded net has as a parameter.
        existing = ExistingObjects.reached_by(builder, arguments)
        model = builder(**(arguments | torch_copies.copied_modules(arguments)))
        kept = ExistingObjects.reached_by(builder, arguments, follow_weakrefs=False)
        torch_copies.unshare_torch_state(model, existing | kept)
        return model
    finally:
        keras.config.set_dtype_policy(callers_policy)


def _build_from_config(blueprint: Blueprint, deserialize: Converter) -> keras.Model:
    config = copy.deepcopy(blueprint["config"])
    objects = deserialize(blueprint["objects"])
    for name in blueprint["dissected"]:
        objects[name] = Assembler(objects[name], copy.deepcopy(blueprint["parts"]), deserialize)

    safe_mode = safe_configs.is_required()
    if safe_mode:
        safe_configs.check(config, objects)

    # In a custom object scope, the stored classes win over later ones registered under their names.
    with keras_compat.ObjectSharingScope(), keras.saving.custom_object_scope(objects):
        return keras.saving.deserialize_keras_object(config, objects, safe_mode=safe_mode)


def _check_same_layers(*, stored: layer_state.Outline, built: layer_state.Outline) -> None:
    for stored_layer, built_layer in zip_longest(stored, built, fillvalue={"class": "nothing"}):
        for setting in stored_layer.keys() & built_layer.keys():
            if stored_layer[setting] != built_layer[setting]:
                raise ValueError(
                    "The net's build function has changed since it was stored: a "
                    f"{stored_layer['class']} had the {setting} {stored_layer[setting]}, and now "
                    f"has {built_layer[setting]}. Restore the function and the globals that it "
                    "uses."
                )
