"""What only a Keras net stores: its model, and what it knows of its data."""

from collections.abc import Iterator

import keras
from skorch.callbacks import LRScheduler

from .. import _targets
from .._callbacks import sharing
from .._compat import keras as keras_compat
from .._data.inputs import FEATURES, InputSpec, forget_features
from .._keras import probe
from .._keras.adapter import KerasAdapter, ModelState, Structure
from .._keras.object_graph import map_container
from .._keras.optimizer import KerasOptimizer
from .._utils.code_pickles import TrainingData
from .._utils.introspection import is_called_by
from .._utils.types import Params
from . import pickles
from .keras_model import serialization
from .keras_model.blueprint import ByValue
from .plain import from_plain

#: The fields of `InputSpec` and `ModelState` that are stored under their own names.
INPUT_FIELDS = (
    *("like", "column_labels", "categories", "input_columns", "float_dtype"),
    *("frames", "code_tables"),
)
MODEL_FIELDS = ("initial_numbers", "masks_output", "is_new")
PARTS = ("module_", "criterion_", "optimizer_")


def encode(adapter: KerasAdapter, in_fit: bool) -> Params:
    """Return a net's state for a pickle, with plain data in place of its Keras objects."""
    net, state, built = adapter.net, adapter.model_state, {}
    attributes = pickles.attributes_of(adapter)
    if net.initialized_:
        # A Keras callback is stored without the object that connects it to skorch's loop.
        attributes["callbacks_"] = [(k, getattr(c, "callback", c)) for k, c in net.callbacks_]
        model, optimizer = net.module_, net.optimizer_
        attributes = {name: value for name, value in attributes.items() if name not in PARTS}
        is_torch = optimizer is not None and not isinstance(optimizer, KerasOptimizer)
        module, _ = serialization.serialize_model(model, state.recipe, state.inputs.described())
        built = {
            "module": module,
            "criterion": None if model.loss is not None else net.criterion_,
            # A Keras optimizer is stored with its model, but for what schedulers have noted.
            "optimizer": optimizer.state_dict() if is_torch else optimizer and optimizer.extras(),
            "compiled_with": serialization.serialize(state.compiled_with, model),
            "is_given_loss": model.loss is not None and model.loss is net.criterion,
            "targets": _targets.to_plain(state.targets),
            "recipe": serialization.serialize(state.recipe),
            **{name: getattr(state, name) for name in MODEL_FIELDS},
        }
    inputs = {name: getattr(state.inputs, name) for name in INPUT_FIELDS}
    ours: Params = {"inputs": inputs, "outdated": sorted(state.outdated), "built": built}
    links = sharing.links_of(vars(net))
    ours |= {"overruled": sorted(state.overruled), "links": links}
    stored = {**serialization.serialize(attributes), "_keras": ours}

    # A search's workers must be able to build the model, and so may the process that loads it.
    is_rebuilt = not built or "recipe" in built["module"]["blueprint"]
    needs_data = is_rebuilt or is_called_by("cloudpickle")
    stored = _with_one_wrapper_each(
        stored, None if needs_data else net.module, adapter.training_data()
    )
    linked = [(obj, None) for obj in sharing.linked_objects(vars(net), links)]
    return pickles.encode(adapter, in_fit, stored, [*_substitutes(adapter), *linked])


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


def unpack(attributes: Params) -> tuple[ModelState, Params | None]:
    """Put the Keras objects back among a net's decoded attributes.

    Return its record, and the state of a torch optimizer, which the net must build itself.
    """
    ours = attributes.pop("_keras")
    attributes.update(serialization.deserialize(attributes))
    state = ModelState(InputSpec(**ours["inputs"]), outdated=frozenset(ours["outdated"]))
    state.overruled = frozenset(ours.get("overruled", ()))
    torch_optimizer = _unpack_built(ours["built"], attributes, state) if ours["built"] else None
    sharing.relink(attributes, ours.get("links", []))
    return state, torch_optimizer


def _unpack_built(built: Params, attributes: Params, state: ModelState) -> Params | None:
    model = serialization.deserialize(built["module"])
    if model.compiled:
        keras_compat.mark_compilation(model)
    state.structure = Structure.of(model)
    state.inputs.dtypes = probe.declared_dtypes(model)
    state.targets = _targets.from_plain(built["targets"])
    state.recipe = serialization.deserialize(built["recipe"])
    state.compiled_with = serialization.deserialize(built["compiled_with"], model)
    vars(state).update({name: built[name] for name in MODEL_FIELDS if name in built})
    criterion = built["criterion"] if model.loss is None else model.loss
    optimizer = None if model.optimizer is None else KerasOptimizer(model)
    attributes.update(module_=model, criterion_=criterion, optimizer_=optimizer)
    if built.get("is_given_loss"):
        attributes["criterion"] = criterion
    if optimizer is not None:
        optimizer.load_extras(built["optimizer"] or {})
    return built["optimizer"] if optimizer is None else None


def check_task(state: Params, task: str) -> None:
    if (stored := state["layout"].get("task", "torch module")) != task:
        raise ValueError(f"The stored state is that of a {stored}, but this is a {task}.")


def adopt_data(adapter: KerasAdapter, state: Params) -> None:
    """Prepare a net to be built for the data that a training state has seen."""
    stored, ours = from_plain({**state["keras"], **state["attributes"]}), adapter.model_state
    ours.inputs = InputSpec(
        like=stored["like"],
        column_labels=stored.get("columns"),
        categories=stored.get("categories"),
        frames=stored.get("frames", {}),
    )
    ours.targets = _targets.from_plain(stored["targets"])
    ours.targets.keep_on_next_bind()
    forget_features(adapter.net)
    vars(adapter.net).update({name: stored[name] for name in FEATURES if name in stored})


def _substitutes(adapter: KerasAdapter) -> Iterator[tuple[object, object]]:
    """Yield objects that must not be stored, each with what to store instead."""
    for _, callback in getattr(adapter.net, "callbacks_", ()):
        if isinstance(callback, LRScheduler):
            yield callback.lr_scheduler_, None  # It is made anew when training begins.
        if isinstance(logger := getattr(callback, "callback", None), keras.callbacks.CSVLogger):
            yield from ((logger.csv_file, None), (logger.writer, None))
    if adapter.net.initialized_:
        yield adapter.model, None  # A Keras callback holds it during a fit.
