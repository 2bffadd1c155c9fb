"""Private API of Keras: global state, layers, compilation, metrics and variables."""

import collections
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras
import torch
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask as get_keras_mask
from keras.src.backend.common.masking import set_keras_mask as set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope as in_stateless_scope
from keras.src.backend.torch.random import get_device as _get_device
from keras.src.backend.torch.random import torch_seed_generator
from keras.src.models.functional import Functional
from keras.src.saving.serialization_lib import ObjectSharingScope as ObjectSharingScope
from keras.src.saving.serialization_lib import in_safe_mode as in_safe_mode
from keras.src.trainers import trainer
from keras.src.utils.python_utils import is_default as is_default

Variables = list[keras.Variable]
#: A call in a functional model: the operation, its args, its kwargs and its outputs.
Call = tuple[keras.Operation, tuple[Any, ...], dict[str, Any], list[keras.KerasTensor]]

#: Keras 3.16 added distributed training on torch, and a mode for 64-bit types.
HAS_DISTRIBUTION = hasattr(trainer, "BaseTrainer")
HAS_X64_MODE = hasattr(keras.config, "x64_mode")

#: The method of `MultiHeadAttention` that goes from the projected heads to their outputs.
ATTENTION_METHOD = "_compute_attention"

#: The attribute in which `set_model` gives a callback its model.
CALLBACK_MODEL = "_model"

#: The submodule in which a layer lists its weights for torch.
TORCH_PARAMS = "_torch_params"

#: Keras's bookkeeping attributes, which do not affect what a model computes.
BOOKKEEPING = frozenset(
    {
        *("_inbound_nodes", "_outbound_nodes", "_nodes", "_nodes_by_depth", "_operations_by_depth"),
        *("_tracker", "_torch_params", "_auto_config", "_call_signature", "_called"),
        *("_losses", "_loss_ids", "_compile_config", "_compiled_trainable_state"),
        *("_eval_epoch_iterator", "_initial_epoch", "_parent_path"),
    }
)
#: Keras's other objects include its lists, dicts and sets, which refer to their owner's tracker.
OBJECT_BOOKKEEPING = BOOKKEEPING | {"tracker"}
#: These public names count as bookkeeping only on a layer or a model.
LAYER_BOOKKEEPING = BOOKKEEPING | {"build", "quantize", "get_config", "training"}
MODEL_BOOKKEEPING = LAYER_BOOKKEEPING | {
    *("optimizer", "history", "stop_training", "stop_evaluating", "stop_predicting"),
    *("train_function", "test_function", "predict_function"),
    *("ddp_model", "get_metrics_result"),
    *("generate_function", "_functional_layer_ids"),  # These are keras-hub's.
}

#: The attributes in which an initializer or a `SeedGenerator` holds its seed.
SEED_ATTRIBUTES = frozenset({"seed", "_init_seed", "_initial_seed"})

#: Private attributes of Keras's base classes, which their constructors set up.
BASE_ATTRIBUTES = BOOKKEEPING | {
    *vars(torch.nn.Module()),
    *("_layers", "_metrics", "_variables", "_seed_generators", "_path", "_lock"),
    *("_trainable_variables", "_non_trainable_variables", "_input_spec", "_functional"),
    *("_operations", "_inputs", "_outputs"),
    *("_inputs_struct", "_outputs_struct", "_trainable_variables_indices", "_iterations"),
    *("_compile_loss", "_compile_metrics", "_loss_tracker", "_jit_compile", "_run_eagerly"),
}


# Global and thread-local state


@contextmanager
def _thread_state(name: str, value: object) -> Iterator[None]:
    """Set one entry of Keras's thread-local state for the length of a block."""
    before = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, before)


def fresh_names() -> AbstractContextManager[None]:
    """Number the layers made in a block from zero, as a new process would."""
    return _thread_state("object_name_uids", collections.defaultdict(int))


def reserve_names(names: Iterable[str]) -> None:
    """Keep later layers from getting names, such as "dense_1", that `fresh_names` gave out."""
    counts = global_state.get_global_attribute(
        "object_name_uids", default=collections.defaultdict(int), set_to_default=True
    )
    for name in names:
        prefix, _, number = name.rpartition("_")
        if not number.isdigit():
            prefix, number = name, "0"
        counts[prefix] = max(counts[prefix], int(number) + 1)


def own_seed_generator() -> AbstractContextManager[None]:
    """Give a block its own generator for `keras.random` calls without a seed."""
    return _thread_state("global_seed_generator", None)


def own_call_context() -> AbstractContextManager[None]:
    """Give a block a fresh call context.

    After Ctrl-C, Keras may still believe that a call is running, and in training mode.
    """
    return _thread_state("current_call_ctx", None)


def reset_seed_generator() -> None:
    """Drop Keras's global seed generator. Its next use seeds a new one from `random`."""
    global_state.set_global_attribute("global_seed_generator", None)


def generator_being_seeded() -> torch.Generator | None:
    """Return the torch generator that Keras is now seeding from a layer's own `SeedGenerator`.

    The generator is found on the call stack. The result is None outside such a call.
    """
    code = inspect.unwrap(torch_seed_generator).__code__
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is code:
            seed = frame.f_locals["seed"]
            is_global = seed is global_state.get_global_attribute("global_seed_generator")
            if type(seed) is keras.random.SeedGenerator and not is_global:
                return frame.f_locals["generator"]
    return None


@torch.compiler.disable
def seeded_generator(seed: torch.Tensor, device: torch.device) -> torch.Generator:
    """Return the generator that Keras makes of the sum of a seed and its counter."""
    return torch.Generator(device).manual_seed(int(seed) & 0xFFFFFFFF)


def scoped_device() -> str | None:
    """Return the device of the enclosing `keras.device` block, if any."""
    return global_state.get_global_attribute("torch_device")


def current_device() -> str:
    """Return the device on which Keras's operations compute now."""
    return _get_device()


def global_settings() -> list[Any]:
    """Return the settings that Keras's operations consult."""
    config = keras.config
    return [
        config.floatx(),
        config.epsilon(),
        config.image_data_format(),
        config.is_flash_attention_enabled(),
        config.x64_mode() if HAS_X64_MODE else None,
        config.dtype_policy().name,
    ]


def adopt_global_settings(settings: list[Any]) -> None:
    """Apply the result of `global_settings`, such as that of another process."""
    config = keras.config
    floatx, epsilon, image_format, flash_attention, x64_mode, policy = settings

    if HAS_X64_MODE and x64_mode != config.x64_mode():
        config.set_x64_mode(x64_mode)
    config.set_floatx(floatx)
    config.set_epsilon(epsilon)
    config.set_image_data_format(image_format)
    config.set_dtype_policy(policy)
    if flash_attention is False:
        config.disable_flash_attention()


@contextmanager
def own_thread_state() -> Iterator[None]:
    """Restore Keras's thread-local state (`keras.config`, open scopes) after a block."""
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    before = dict(state)

    # Scopes push onto these lists in place, so the block gets copies of them.
    stacks = {name: list(value) for name, value in state.items() if isinstance(value, list)}
    state.update(stacks)
    try:
        yield
    finally:
        state.clear()
        state.update(before)


# Layers and models


def seed_variables(model: keras.Model) -> Variables:
    """Return the seed and the counter of each of the model's seed generators."""
    generators = {}
    for layer in all_layers(model):
        for generator in layer._seed_generators:
            generators[id(generator)] = generator  # Layers may share a generator.
    return [generator.state for generator in generators.values()]


def wiring(function: keras.Function) -> list[Call]:
    """Return each call in a functional model: the operation, its arguments and its outputs."""
    calls = []
    for nodes in function._nodes_by_depth.values():
        for node in nodes:
            calls.append((node.operation, node.arguments.args, node.arguments.kwargs, node.outputs))
    return calls


def plain_wiring(model: keras.Model) -> list[Call]:
    """Return the `wiring` of a Sequential or functional model; empty if `call` may be custom."""
    if type(model) is keras.Sequential and "call" not in vars(model):
        model = model._functional
    if type(model) is Functional and "call" not in vars(model):
        return wiring(model)
    return []


def added_losses(layer: keras.Layer) -> list[torch.Tensor]:
    """Return what a layer and those inside it have given to `add_loss` in this call."""
    return [loss for sublayer in all_layers(layer) for loss in sublayer._losses]


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Return the model and its layers at every depth, each once."""
    return model._flatten_layers()


def direct_layers(model: keras.Model) -> list[keras.Layer]:
    """Like `model.layers`, but quick enough to ask for in every prediction."""
    return model._layers


def submodules(obj: object) -> dict[str, torch.nn.Module]:
    """Return the attributes that torch keeps apart from `__dict__` because they are modules."""
    return getattr(obj, "_modules", {})


def tracked(layer: keras.Layer) -> dict[str, list[Any]]:
    """Return a layer's direct sublayers, variables and seed generators, in Keras's order."""
    return {
        "layers": list(layer._layers),
        "trainable": list(layer._trainable_variables),
        "non_trainable": list(layer._non_trainable_variables),
        "seed_generators": list(layer._seed_generators),
    }


def track(layer: keras.Layer, part: object) -> None:
    """Register a sublayer or seed generator with a layer, as assigning an attribute would."""
    layer._tracker.track(part)


def untracked_setattr(obj: Any, name: str, value: object) -> None:
    """Set an attribute on a built layer, whose locked tracker would refuse new state."""
    tracker = getattr(obj, "_tracker", None)
    was_locked = tracker is not None and tracker.locked
    if was_locked:
        obj._tracker.unlock()
    setattr(obj, name, value)
    if was_locked:
        obj._tracker.lock()


def own_tensor(variable: keras.Variable) -> torch.Tensor | None:
    """Return a variable's tensor, if it has one yet. Unlike `value`, this never makes a new one."""
    return variable._value


def replace_tensors(model: keras.Layer, new_by_id: dict[int, Any]) -> None:
    """Give a model's variables other tensors, which are looked up by the ids of their own."""
    for variable in model.variables:
        variable._value = new_by_id.get(id(variable._value), variable._value)
    # Only torch lists the functional model inside a Sequential, and only Keras the layers in lists.
    modules = {module for layer in all_layers(model) for module in layer.modules()}
    for layer in modules:
        if hasattr(layer, "_torch_params"):
            layer._track_variables()


def set_path(variable: keras.Variable, path: str) -> None:
    """Set the name by which Keras shows a variable, such as "dense/kernel"."""
    variable._path = path


def declared_trainable(model: keras.Model) -> Variables:
    """Return the variables that were created as trainable, frozen since or not."""
    return [variable for layer in all_layers(model) for variable in layer._trainable_variables]


def takes_training(model: keras.Model) -> bool:
    """Tell whether a model's `call` has the parameter `training`."""
    return model._call_has_training_arg


def moments_method(
    layer: keras.layers.BatchNormalization, moments: Callable[..., list[torch.Tensor]]
) -> dict[str, object]:
    """Return, by its name, a method that takes a layer's statistics from `moments`."""

    def mean_and_variance(x: torch.Tensor, mask: torch.Tensor | None) -> list[torch.Tensor]:
        if mask is not None:
            mask = mask[..., None]
        return moments(x, layer._reduction_axes, mask)[:2]

    return {"_moments": mean_and_variance}


# Losses and compilation


def compute_loss(
    model: keras.Model, x: object, y: object, y_pred: object, weight: object, training: bool
) -> torch.Tensor:
    """Call `model.compute_loss`, with `training` only if an override accepts it."""
    return model._compute_loss(x, y, y_pred, maskable(weight, y_pred), training=training)


def build_loss(model: keras.Model, y: object, y_pred: object) -> None:
    """Build the compiled loss, as the first call to `compute_loss` would."""
    if not model._compile_loss.built:
        model._compile_loss.build(y, y_pred)


def maskable(weight: Any, y_pred: object) -> Any:
    """Expand sample weights to the output's mask, which Keras 3.15 multiplies in place."""
    if HAS_DISTRIBUTION or weight is None or not isinstance(y_pred, torch.Tensor):
        return weight
    mask = get_keras_mask(y_pred)
    if getattr(mask, "ndim", 0) != weight.ndim:
        return weight
    return weight * torch.ones_like(mask)


def compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Return the arguments of `keras.Model.compile` that are in force; empty if it was not called.

    A call without a loss or without metrics keeps those of the call before.
    """
    if not getattr(model, "compiled", False):
        return {}

    arguments = {**model._compile_config.config, "optimizer": model.optimizer}
    named = named_in_compile(model)
    if "loss" not in named and model._compile_loss is not None:
        arguments["loss"] = model.loss
        arguments["loss_weights"] = model._compile_loss._user_loss_weights
    if "metrics" not in named and model._compile_metrics is not None:
        arguments["metrics"] = model._compile_metrics._user_metrics
        arguments["weighted_metrics"] = model._compile_metrics._user_weighted_metrics
    return arguments


def named_in_compile(model: keras.Model) -> set[str]:
    """Return which of "loss", "metrics" and "optimizer" the latest call of `compile` was given."""
    config = model._compile_config.config
    named = {name for name in ("loss", "metrics", "optimizer") if config[name] is not None}
    if config["weighted_metrics"] is not None:
        named.add("metrics")
    return named


def mark_compilation(model: keras.Model) -> None:
    """Note that the net knows the latest call of `compile`. The next call drops the mark."""
    model._compile_config.is_known = True


def has_new_compilation(model: keras.Model) -> bool:
    """Tell whether `compile` was called since `mark_compilation`."""
    return model.compiled and not hasattr(model._compile_config, "is_known")


def uncompiled_view(model: keras.Model) -> keras.Model:
    """Return a shallow copy that looks uncompiled, as a loss or optimizer may have no config."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), compiled=False)
    return view


def forget_compilation(model: keras.Model) -> None:
    """Clear the loss and metrics, which `compile` would keep if it is given none."""
    model.loss = None
    model._compile_loss = None
    model._compile_metrics = None


# Metrics


def has_metrics(model: keras.Model) -> bool:
    """Tell whether a model measures anything besides its total loss."""
    # Keras tracks the loss of each of several outputs, but makes those metrics only in a step.
    outputs = getattr(model, "outputs", None) or ()
    if len(outputs) > 1 and getattr(model, "loss", None) is not None:
        return True
    return any(metric is not model._loss_tracker for metric in model.metrics)


def held_metrics(model: keras.Model) -> list[keras.Metric]:
    """Return the metrics that are attributes of a model or of its layers."""
    return [metric for layer in all_layers(model) for metric in getattr(layer, "_metrics", ())]


def built_metrics(model: keras.Model) -> list[keras.Metric]:
    """Return the objects that Keras has made of the compiled metrics in their first update."""
    compiled = getattr(model, "_compile_metrics", None)
    if compiled is None or not compiled.built:
        return []
    groups = [*compiled._flat_metrics, *compiled._flat_weighted_metrics]
    return [metric for group in groups if group for metric in group.metrics]


@contextmanager
def after_building_metrics(model: keras.Model, then: Callable[[], None]) -> Iterator[None]:
    """In a block, call a function once there are `built_metrics`, before any is updated."""
    compiled = getattr(model, "_compile_metrics", None)
    if compiled is None:
        yield
        return

    def build(y_true: object, y_pred: object) -> None:
        type(compiled).build(compiled, y_true, y_pred)
        then()

    vars(compiled)["build"] = build
    try:
        yield
    finally:
        del vars(compiled)["build"]


def should_rise(metric: object) -> bool:
    """Tell whether Keras knows a metric to be better the higher it is."""
    return getattr(metric, "_direction", None) == "up"


def wrapped_function(metric: keras.metrics.MeanMetricWrapper) -> tuple[Any, dict[str, Any]]:
    """Return the function that a metric averages, and the options that it passes."""
    return metric._fn, metric._fn_kwargs


@contextmanager
def metric_arguments(model: keras.Model, choose: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """In a block, update each compiled metric with the pair `choose(metric, y, y_pred)`.

    The model must have a single output. What its mask hides has the weight 0. `choose` may return
    a third value, which tells for each target whether it is present.
    """
    compiled = getattr(model, "_compile_metrics", None)
    if compiled is None:
        yield
        return

    def update_group(group: Any, y_true: object, y_pred: object, weight: object) -> None:
        if not group:
            return
        for metric in group.metrics:
            arguments = choose(metric, y_true, y_pred)
            _update_metric(metric, *arguments, weight=weight)

    def update_state(y_true: object, y_pred: object, sample_weight: object = None) -> None:
        if not compiled.built:
            compiled.build(y_true, y_pred)

        mask = get_keras_mask(y_pred)
        if mask is not None:
            mask = mask.float()
            sample_weight = mask if sample_weight is None else mask * sample_weight

        update_group(compiled._flat_metrics[0], y_true, y_pred, weight=mask)
        update_group(compiled._flat_weighted_metrics[0], y_true, y_pred, weight=sample_weight)

    vars(compiled)["update_state"] = update_state
    try:
        yield
    finally:
        del vars(compiled)["update_state"]


def _update_metric(
    metric: keras.Metric, y_true: Any, y_pred: Any, is_present: Any = None, *, weight: Any
) -> None:
    if is_present is None:
        metric.update_state(y_true, y_pred, sample_weight=weight)
        return

    value_weight = is_present
    if weight is not None:
        new_axes = (1,) * (y_true.ndim - weight.ndim)
        value_weight = is_present * weight.reshape(*weight.shape, *new_axes)

    # Keras's metrics take one weight for each row, so each value becomes a row.
    value_weight = value_weight.flatten()
    metric.update_state(y_true.reshape(-1, 1), y_pred.reshape(-1, 1), sample_weight=value_weight)


# Variables whose values are stored elsewhere


class _Redirected(keras.Variable):
    """A variable backed by `_source`. Keras reads and assigns only through these two members."""

    @property
    def _value(self) -> torch.Tensor:
        return self._source.read()

    def _direct_assign(self, value: torch.Tensor) -> None:
        self._source.write(value)


def redirect(variable: keras.Variable, source: object) -> None:
    """Make a variable use `source.read()` and `source.write(value)`, or undo that with None."""
    if source is None:
        variable.__class__ = vars(variable).pop("_class")
        del variable._source
    else:
        variable._source = source
        variable._class = type(variable)
        variable.__class__ = _Redirected


def source_of(variable: keras.Variable) -> Any:
    """Return the source that `redirect` gave a variable, or None."""
    return vars(variable).get("_source")


# Several processes


@contextmanager
def without_collectives(model: keras.Model) -> Iterator[None]:
    """Keep a model's metrics, `predict` and `evaluate` from communicating with other processes."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (HAS_DISTRIBUTION and has_group):
        yield
        return

    attributes = vars(model)
    earlier_ddp_model = model.ddp_model
    is_outermost = earlier_ddp_model is not False

    attributes["ddp_model"] = False  # Keras would replace None with a DDP wrapper.
    if type(model).get_metrics_result is keras.Model.get_metrics_result:
        attributes["get_metrics_result"] = partial(trainer.BaseTrainer.get_metrics_result, model)
    try:
        yield
    finally:
        attributes["ddp_model"] = earlier_ddp_model
        if is_outermost:  # An enclosing block still needs the method.
            attributes.pop("get_metrics_result", None)


@contextmanager
def without_distribution() -> Iterator[None]:
    """Keep Keras from sharding new variables, which each process needs whole at first."""
    current = distribution()
    with _thread_state("suspended_distribution", current), _thread_state("distribution", None):
        yield


def distribution() -> Any:
    """Return what `set_distribution` was given, also inside `without_distribution`."""
    suspended = global_state.get_global_attribute("suspended_distribution")
    return keras.distribution.distribution() or suspended


def layout_map(model_parallel: keras.distribution.ModelParallel) -> keras.distribution.LayoutMap:
    """Return the rules by which a distribution shards variables."""
    return model_parallel._layout_map
