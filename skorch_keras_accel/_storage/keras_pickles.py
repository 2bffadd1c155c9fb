"""What only the pickle of a Keras net has: its model, and what it knows of its data."""

from collections.abc import Iterator

import keras
from skorch import NeuralNet
from skorch.callbacks import LRScheduler

from .. import _targets
from .._callbacks import sharing
from .._callbacks.traits import given_object
from .._compat import keras as keras_compat
from .._data import tables
from .._data.inputs import InputSpec
from .._keras import probe
from .._keras.model import FittedKerasModel, Structure
from .._keras.object_graph import map_container
from .._keras.optimizer import KerasOptimizer
from .._utils.code_pickles import TrainingData
from .._utils.introspection import is_called_by
from .._utils.types import Params
from . import equal_weights, pickles
from .keras_model import serialization
from .keras_model.references import ByValue
from .versions import CONVERSIONS_VERSION, FURTHER_OPTIMIZERS_VERSION

#: The fields of `InputSpec` and `FittedKerasModel` that are stored under their own names.
INPUT_FIELDS = (
    "like",
    "column_labels",
    "categories",
    "input_columns",
    "float_dtype",
    "frames",
    "code_tables",
)
MODEL_FIELDS = ("initial_numbers", "masks_output", "is_new")
PARTS = ("module_", "criterion_", "optimizer_")


def encode(
    net: NeuralNet,
    model: FittedKerasModel,
    training_data: TrainingData,
    *,
    accelerator_defaults: Params,
    in_fit: bool,
) -> Params:
    """Return a net's state for a pickle, with plain data in place of its Keras objects."""
    attributes = pickles.attributes_of(net)
    built = {}
    if net.initialized_:
        attributes = {name: value for name, value in attributes.items() if name not in PARTS}
        # A Keras callback is stored without the object that connects it to skorch's loop.
        attributes["callbacks_"] = [
            (name, given_object(callback)) for name, callback in net.callbacks_
        ]
        built = _encode_built(model, given_criterion=net.criterion)

    links = sharing.links_of(vars(net))
    stored = serialization.serialize(attributes)
    stored["_keras"] = {
        "inputs": {name: getattr(model.inputs, name) for name in INPUT_FIELDS},
        "outdated": sorted(model.outdated),
        "built": built,
        "overruled": sorted(model.overruled),
        "links": links,
    }

    # A search's workers must be able to build the model, and so may the process that loads it.
    is_rebuilt = not built or "recipe" in built["module"]["blueprint"]
    needs_data = is_rebuilt or is_called_by("cloudpickle")
    stored = _with_one_wrapper_each(stored, None if needs_data else net.module, training_data)
    callbacks = [callback for _, callback in attributes.get("callbacks_", ())]
    stored = equal_weights.stored_once(stored, callbacks)

    linked = [(obj, None) for obj in sharing.linked_objects(vars(net), links)]
    encoded = pickles.encode(
        net,
        stored,
        model,
        accelerator_defaults=accelerator_defaults,
        in_fit=in_fit,
        replacements=[*_replacements(net), *linked],
    )
    if tables.has_conversions(model.inputs.categories):
        encoded["_format_version"] = CONVERSIONS_VERSION
    if built and "further_optimizers" in built["module"]:
        encoded["_format_version"] = FURTHER_OPTIMIZERS_VERSION
    return encoded


def _encode_built(model: FittedKerasModel, given_criterion: object) -> Params:
    module = model.module
    stored_module, _ = serialization.serialize_model(module, model.recipe, model.inputs.described())

    if model.optimizer is None:
        optimizer = None
    elif isinstance(model.optimizer, KerasOptimizer):
        # A Keras optimizer is stored with its model, but for what schedulers have noted.
        optimizer = model.optimizer.extras()
    else:
        optimizer = model.optimizer.state_dict()

    return {
        "module": stored_module,
        "criterion": model.criterion if module.loss is None else None,
        "optimizer": optimizer,
        "compiled_with": serialization.serialize(model.compiled_with, module),
        "is_given_loss": module.loss is not None and module.loss is given_criterion,
        "targets": _targets.to_plain(model.targets),
        "recipe": serialization.serialize(model.recipe),
        **{name: getattr(model, name) for name in MODEL_FIELDS},
    }


def _with_one_wrapper_each(stored: Params, builder: object, data: TrainingData) -> Params:
    """Store each local function once, so that the parts of a copy share it as the net's do.

    The `builder` is stored without the training data that it refers to.
    """
    wrappers = {id(builder): ByValue(builder, data)}

    def unified(value: object) -> object:
        if isinstance(value, ByValue):
            return wrappers.setdefault(id(value.obj), value)
        return map_container(unified, value)

    return {name: unified(value) for name, value in stored.items()}


def decode(attributes: Params, model: FittedKerasModel) -> Params | None:
    """Put the Keras objects back among a net's decoded attributes, and fill in its new `model`.

    Return the state of a torch optimizer, which the net must build itself.
    """
    stored = attributes.pop("_keras")
    attributes.update(serialization.deserialize(attributes))
    model.inputs = InputSpec(**stored["inputs"])
    model.outdated = frozenset(stored["outdated"])
    model.overruled = frozenset(stored.get("overruled", ()))

    optimizer_state = _decode_built(stored["built"], attributes, model) if stored["built"] else None
    sharing.relink(attributes, stored.get("links", []))
    return optimizer_state


def _decode_built(built: Params, attributes: Params, model: FittedKerasModel) -> Params | None:
    module = serialization.deserialize(built["module"])
    if module.compiled:
        keras_compat.mark_compilation(module)
    model.structure = Structure.of(module)
    model.inputs.dtypes = probe.declared_dtypes(module)
    model.targets = _targets.from_plain(built["targets"])
    model.recipe = serialization.deserialize(built["recipe"])
    model.compiled_with = serialization.deserialize(built["compiled_with"], module)
    vars(model).update({name: built[name] for name in MODEL_FIELDS if name in built})

    criterion = built["criterion"] if module.loss is None else module.loss
    attributes.update(module_=module, criterion_=criterion, optimizer_=None)
    if built.get("is_given_loss"):
        attributes["criterion"] = criterion
    if module.optimizer is None:
        return built["optimizer"]

    attributes["optimizer_"] = KerasOptimizer(module)
    attributes["optimizer_"].load_extras(built["optimizer"] or {})
    return None


def _replacements(net: NeuralNet) -> Iterator[tuple[object, object]]:
    """Yield objects that must not be stored, each with what to store instead."""
    for _, bridge in getattr(net, "callbacks_", ()):
        callback = given_object(bridge)
        if isinstance(callback, LRScheduler):
            yield callback.lr_scheduler_, None  # It is made anew when training begins.
        if isinstance(callback, keras.callbacks.CSVLogger):
            yield callback.csv_file, None
            yield callback.writer, None
    if net.initialized_:
        yield net.module_, None  # A Keras callback holds it during a fit.
