"""What a Keras net knows of its model, and how the parts of a fit get at that."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import keras
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback, EarlyStopping

from .. import _targets
from .._callbacks.directions import ACCURACY
from .._compat import keras as keras_compat
from .._data import Batch, Batched, Rows, as_dataset, leaves
from .._data.feeder import Feeder
from .._data.inputs import InputSpec
from .._fit.adapter import ModelAdapter
from .._fit.finite import Finder
from .._storage.keras_model import compilation, layer_state, layer_values, serialization
from .._storage.keras_model.blueprint import Recipe
from .._storage.keras_model.params_file import ParamsFile
from .._utils.code_pickles import TrainingData
from .._utils.modules import Owner, buffer_holders, buffers_by_place, replaced
from .._utils.overrides import overrides
from .._utils.seeding import CPU
from .._utils.types import Params, Tensors
from . import adapting, compiling, constants, losses, offload, own_updates, probe, variables
from .object_graph import map_container, walk
from .optimizer import KerasOptimizer, load_optimizer_state, optimizer_state, unwrapped
from .sources import Source


class Structure(NamedTuple):
    """What a model consisted of when the net last looked."""

    layers: list[tuple[keras.Layer, object]]
    learnable: list[keras.Variable]

    @classmethod
    def of(cls, model: keras.Model) -> "Structure":
        return cls(cls._layers_of(model), list(variables.learnable(model).values()))

    def has_layers_of(self, model: keras.Model) -> bool:
        """Tell quickly whether a model still has the same layers, with the same activations."""
        return self.layers == self._layers_of(model)

    @staticmethod
    def _layers_of(model: keras.Model) -> list[tuple[keras.Layer, object]]:
        layers = keras_compat.direct_layers(model)
        return [(layer, vars(layer).get("activation")) for layer in layers]


@dataclass
class ModelState:
    """A rollback restores the fields, so they are replaced and never changed in place.

    Attributes
    ----------
    targets
        How y becomes the target of the loss, and back: a `Targets`, once the net has seen data.
    outdated
        What to build again before it is next used; see `changes`.
    overruled
        The parameters that a later `module_.compile` has replaced.
    recipe
        The call that made the model, if repeating it is safe.
    compiled_with
        What the model was compiled with before the net's parameters were applied.
    initial_numbers
        The layers' first numeric attributes.
    is_new
        Whether the model has yet to be adapted to its training rows.
    training
        The `training` argument of the model's next call. It and the fields below are not stored.
    structure, sources
        The model's layers at the last look, and the user's layers of which it has copies.
    batch
        The batch that `train_step_single` or `validation_step` is working on.
    has_strays
        Whether the model or loss uses a tensor of the user's that is on another device.
    peers
        The group of processes that are now reading the data together, if any.
    predictor
        The `Predictor` of the model, once it has predicted since its last fit.
    """

    inputs: InputSpec = field(default_factory=InputSpec)
    targets: Any = None
    outdated: frozenset[str] = frozenset()
    overruled: frozenset[str] = frozenset()
    recipe: Recipe | None = None
    compiled_with: Params = field(default_factory=dict)
    initial_numbers: list[Params] = field(default_factory=list)
    masks_output: bool = False
    is_new: bool = False
    training: bool = False
    structure: Structure = field(default_factory=lambda: Structure([], []))
    sources: list[Source] = field(default_factory=list)
    batch: Batch | None = None
    has_strays: bool = False
    peers: Any = None
    predictor: Any = None


@dataclass
class KerasAdapter(ModelAdapter):
    """The adapter of a net whose `module_` is a Keras model. Other parts may be torch modules.

    Attributes
    ----------
    task
        What the estimator is for, as a state file names it.
    """

    model_state: ModelState
    feeder: Callable[[], Feeder]
    task: str

    can_shard: ClassVar[bool] = True
    can_be_placed_by_hand: ClassVar[bool] = False

    @property
    def model(self) -> keras.Model:
        return self.net.module_

    def has_own(self, method: str) -> bool:
        """Tell whether the model has replaced a method of `keras.Model`."""
        return overrides(self.model, method, keras.Model)

    def records(self) -> list[object]:
        return [self.state, self.model_state]

    def ignoring_distribution(self) -> AbstractContextManager[object]:
        return keras_compat.without_distribution()

    # Parts and their tensors

    def part(self, name: str) -> Any:
        part = super().part(name)
        return variables.PositionalState(part) if isinstance(part, keras.Model) else part

    def part_in_files(self, name: str) -> Any:
        if name not in self.part_names():
            return None
        part = getattr(self.net, name + "_")
        return ParamsFile(part) if isinstance(part, keras.Model) else self.part(name)

    def torch_modules(self) -> list[torch.nn.Module]:
        return [each for each in super().torch_modules() if each is not self.model]

    def torch_params(self) -> list[tuple[str, torch.Tensor]]:
        """Return the parameters of torch criteria and modules, which Keras cannot train."""
        modules = filter(compiling.is_torch_criterion, self.torch_modules())
        return [named for module in modules for named in module.named_parameters()]

    def weights(self) -> Tensors:
        return [variable.value for variable in self.model.weights]

    def buffers(self) -> Tensors:
        learnable = set(map(id, self.learnable()))
        others = [each for each in variables.tensors(self.model) if id(each) not in learnable]
        return [*others, *super().buffers()]

    def buffer_finder(self) -> Finder:
        learnable = set(map(id, variables.learnable(self.model).values()))
        others: Any = {id(v): v.value for v in self.model.variables if id(v) not in learnable}
        holders = buffer_holders([*keras_compat.all_layers(self.model), *self.torch_modules()])
        return lambda: {**others, **buffers_by_place(holders)}

    def trained_tensors(self) -> dict[Hashable, torch.Tensor]:
        if isinstance(self.net.optimizer_, KerasOptimizer):
            self.net.optimizer_.prepare()  # So that a savepoint has the initial state too.
        return super().trained_tensors() | {id(each): each for each in self._slots()}

    def is_constrained(self) -> bool:
        return any(each.constraint is not None for each in self.model.variables)

    def _slots(self) -> Tensors:
        return [v.value for each in serialization.optimizers_of(self.model) for v in each.variables]

    # Device and precision

    def scoped_device(self) -> str | None:
        return keras_compat.scoped_device()

    def default_device(self) -> str | None:
        return os.getenv("KERAS_TORCH_DEVICE")

    def own_device(self) -> str:
        return keras_compat.current_device()

    def move_to(self, device: torch.device) -> None:
        if offload.is_offloaded(self.model):  # Keras's operations fetch each weight they need.
            return
        variables.move([*variables.tensors(self.model), *self._metric_variables()], device)
        super().move_to(device)
        with keras.device(str(device)):
            variables.refresh_copies(self.model)
        self.move_constants(device)

    def move_constants(self, device: torch.device) -> None:
        roots = self.model, getattr(self.net, "criterion_", None)
        self.model_state.has_strays = constants.move(roots, device)

    def move_training_state(self) -> None:
        device = next((each.device for each in self.weights()), self.state.placed_on or CPU)
        variables.move([each for each in self._slots() if each.device != device], device)
        super().move_training_state()

    def _metric_variables(self) -> Tensors:
        """Return the metrics' variables. The model lists compiled ones only after a step."""
        metrics = keras.tree.flatten(self.compiled_metrics())
        compiled = (v for each in metrics if isinstance(each, keras.Metric) for v in each.variables)
        return [*self.metric_totals(), *(each.value for each in compiled)]

    def fetching(self) -> AbstractContextManager[object]:
        """Return a scope in which the model and its loss can use tensors on another device."""
        return constants.Fetching() if self.model_state.has_strays else nullcontext()

    def initial_scaler(self, precision: str, of_accelerator: dict[str, Params]) -> Params:
        """Do the loss scaling that Keras would, with a GradScaler."""
        model = self.model
        if not self.has_own("train_step"):
            if model.optimizer is not unwrapped(model.optimizer):
                scale, steps = model.optimizer.initial_scale, model.optimizer.dynamic_growth_steps
                return torch.amp.GradScaler("cpu", scale, growth_interval=steps).state_dict()
            precision = "fp16" if model.dtype_policy.name == "mixed_float16" else precision
        return super().initial_scaler(precision, of_accelerator)

    # Training

    @contextmanager
    def building(self) -> Iterator[None]:
        # A model is built on the CPU, so that a seed gives the same weights for every device.
        with keras.device("cpu"), keras_compat.own_seed_generator(), constants.adopting():
            yield

    @contextmanager
    def training(self, device: torch.device) -> Iterator[None]:
        self.model.stop_training, self.model_state.predictor = False, None
        self.move_constants(device)  # The user may have replaced one since the last call.
        with self.evaluating(device):
            yield

    @contextmanager
    def evaluating(self, device: torch.device) -> Iterator[None]:
        with (
            keras.device(str(device)),
            keras_compat.own_seed_generator(),
            keras_compat.own_call_context(),
            keras_compat.without_collectives(self.model),  # A strategy does all communicating.
        ):
            yield

    def begin_epoch(self) -> None:
        keras_compat.reset_seed_generator()

    def begin_pass(self, training: bool) -> None:
        self.model.train(training)  # As Keras does, whatever a callback has made of the flags.
        vars(self.model)["stop_evaluating"] = False

    def as_batch(self, batch: Any, training: bool = False) -> Batch:
        return batch if isinstance(batch, Batch) else self.feeder().adopt(batch, training)

    def loss_divisor(self, batch: Batch) -> float | None:
        def masks() -> Tensors:
            has_masks = self.model_state.masks_output
            return probe.masks(probe.trial(self.model, batch[0])) if has_masks else []

        counted = self.model_state.targets.counted(batch.target)
        return losses.divisor(self.net.criterion_, batch, lambda: [*masks(), *leaves(counted)])

    def counts_rows(self) -> bool:
        state = self.model_state
        has_masks = state.masks_output or getattr(state.targets, "ignored", None) is not None
        return not has_masks and losses.counts_rows(self.net.criterion_)

    def own_accuracy(self) -> Callable[..., float] | None:
        targets = self.model_state.targets
        is_special = isinstance(targets, _targets.Labels) and not targets.is_one_per_row()
        return targets.accuracy if is_special else None

    def compiled_metrics(self) -> list[object]:
        """Return the `metrics` and the `weighted_metrics` that the model is compiled with."""
        arguments = keras_compat.compile_arguments(self.model)
        return [arguments.get("metrics"), arguments.get("weighted_metrics")]

    def rising_metrics(self) -> list[str]:
        metrics = _targets.metrics.by_name(self.compiled_metrics())
        rising = [name for name, metric in metrics.items() if keras_compat.should_rise(metric)]
        return self.as_logged([*ACCURACY, *rising])

    def as_logged(self, scores: list[str]) -> list[str]:
        """Return the names of scores, also as Keras logs them for each of several outputs."""
        output = self.model_state.targets.output
        names = list(output) if type(output) is dict else getattr(self.model, "output_names", [])
        return [*scores, *(f"{name}_{score}" for name in names for score in scores)]

    def wants_stop(self, training: bool = True) -> bool:
        return bool(vars(self.model).get("stop_training" if training else "stop_evaluating"))

    def for_callback(self, callback: Callback) -> Callback:
        if not (isinstance(callback, EarlyStopping) and callback.load_best):
            return callback
        return SimpleNamespace(
            on_epoch_end=lambda net, **kwargs: callback.on_epoch_end(_Positional(net), **kwargs),
            on_train_end=lambda net, **kwargs: callback.on_train_end(_Positional(net), **kwargs),
        )

    # Several processes

    def check_shareable(self) -> None:
        super().check_shareable()
        if self.has_own("get_metrics_result"):
            raise ValueError(
                f"{type(self.model).__name__} has its own get_metrics_result, which cannot be "
                "combined with several processes. Set num_processes=1, or use a keras.Metric."
            )

    def process_settings(self) -> list[Callable[[], object]]:
        distribution = serialization.serialize(keras_compat.distribution())
        adopt = partial(keras_compat.adopt_global_settings, keras_compat.global_settings())
        return [*super().process_settings(), adopt, partial(_set_distribution, distribution)]

    def after_broadcast(self) -> None:
        variables.refresh_copies(self.model)

    @contextmanager
    def own_randomness(self, place: int) -> Iterator[None]:
        # Keras adds the step's number to a layer's seed, so two processes' must be far apart.
        offset = place * 0x9E3779B1 % 2**30
        seeds = [each.value.detach()[:1] for each in keras_compat.seed_variables(self.model)]
        for seed in seeds:
            seed += offset
        try:
            yield
        finally:
            for seed in seeds:
                seed -= offset

    @contextmanager
    def using_moments(self, moments: Callable[..., Tensors]) -> Iterator[None]:
        with ExitStack() as undo:
            for layer in keras_compat.all_layers(self.model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    undo.enter_context(
                        replaced(layer, **keras_compat.moments_method(layer, moments))
                    )
            yield

    def combining_updates(self, combine: own_updates.Combine) -> AbstractContextManager[object]:
        return own_updates.combining(self.model, combine)

    def all_modules(self) -> list[torch.nn.Module]:
        return [*keras_compat.all_layers(self.model), *self.torch_modules()]

    def penalty(self) -> float:
        with torch.no_grad():
            return float(losses.penalty(self.model))

    def metric_totals(self) -> Tensors:
        return [variable.value for variable in self.model.metrics_variables]

    def read_metrics_from(self, totals: Tensors, read: Callable[[], Params]) -> Params:
        if len(own := self.model.metrics_variables) != len(totals):  # It has never had rows.
            return {}
        values = [each.to(self.state.placed_on) for each in totals]
        with keras.StatelessScope(list(zip(own, values, strict=True))):
            return read()

    # A copy that accelerate has prepared

    def as_module(self, mode: str) -> torch.nn.Module:
        if mode != "DEEPSPEED" or isinstance(self.net.optimizer_, KerasOptimizer):
            raise NotImplementedError(
                f"accelerate is set to its {mode} mode. Of such modes a Keras model can take only "
                "DeepSpeed's, with a torch optimizer such as optimizer=torch.optim.Adam."
            )
        return Owner(each.value for each in variables.learnable(self.model).values())

    @contextmanager
    def using_copy(self, prepared: torch.nn.Module) -> Iterator[None]:
        pairs = zip(variables.learnable(self.model).values(), prepared.parameters(), strict=True)
        with ExitStack() as undo:
            for variable, param in pairs:
                source = SimpleNamespace(read=lambda p=param: p, write=param.detach().copy_)
                keras_compat.redirect(variable, source)
                undo.callback(keras_compat.redirect, variable, None)
            yield

    # Storing

    def check_storable(self) -> None:
        offload.refuse(self.net.module, "saved or loaded")

    def layout(self) -> Params:
        layers = {f"layer {i}": kind for i, kind in enumerate(layer_state.kinds(self.model))}
        return {"task": self.task, **layers, **super().layout()}

    def training_data(self) -> TrainingData:
        state = self.model_state
        described = leaves([state.inputs.like, getattr(state.targets, "like", None)])
        row_shapes = tuple(array.shape[1:] for array in described)
        return replace(super().training_data(), row_shapes=row_shapes)

    def settings_of_parts(self) -> object:
        model, state = self.model, self.model_state
        changes = layer_state.changes(model, state.initial_numbers)
        # Until the user compiles the model, the net's parameters say it all.
        compiled = keras_compat.compile_arguments(model) if state.overruled else None
        return [super().settings_of_parts(), changes, compiled]

    def datasets_in(self, arguments: tuple[Any, ...]) -> list[object]:
        train, _y, valid, _groups = arguments
        X_val = valid[0]
        found = [each for each in (train, as_dataset(X_val)) if not isinstance(each, Rows | None)]
        return [each.source if isinstance(each, Batched) else each for each in found]

    def further_state(self) -> Params:
        state = self.model_state
        ours = {
            "like": state.inputs.like,
            "columns": state.inputs.column_labels,
            "categories": state.inputs.categories,
            "frames": state.inputs.frames,
            "code_tables": state.inputs.code_tables,
            "boundaries": adapting.boundaries(self.model),
            "constants": layer_values.constants(self.model),
            "fixed": layer_values.fixed_digest(self.model),
            "loose": layer_values.loose_tensors(self.model),
            "is_new": state.is_new,
            "compiled": compilation.describe(self.model, state.overruled),
            "targets": _targets.to_plain(state.targets),
            "changes": layer_state.changes(self.model, state.initial_numbers),
            "optimizers": [optimizer_state(each, self.model) for each in self._other_optimizers()],
        }
        return {"keras": ours}

    def after_loading(self) -> None:
        self.model_state.is_new = False

    def load_further_state(self, state: Params) -> None:
        self.model_state.is_new = state["keras"].get("is_new", False)
        code_tables = state["keras"].get("code_tables")
        self.model_state.inputs = replace(self.model_state.inputs, code_tables=code_tables)
        adapting.set_boundaries(self.model, state["keras"].get("boundaries", []))
        self._load_layer_values(state["keras"])
        layer_state.apply_changes(self.model, state["keras"]["changes"])
        for each, saved in zip(self._other_optimizers(), state["keras"]["optimizers"], strict=True):
            load_optimizer_state(each, self.model, saved)

    def _load_layer_values(self, stored: Params) -> None:
        if stored.get("fixed") not in (None, layer_values.fixed_digest(self.model)):
            raise ValueError(
                "The stored model had other constants in its graph or in a function's closure, as "
                "if they were random. Use the same random_state, or make them weights of a layer."
            )
        layer_values.set_constants(self.model, stored.get("constants", {}))
        if stored.get("loose"):
            variables.assign(layer_values.loose_tensors(self.model), stored["loose"], "model")

    def _other_optimizers(self) -> list[keras.Optimizer]:
        return [o for o in serialization.optimizers_of(self.model) if o is not self.model.optimizer]

    def describe(self, facts: dict[str, str]) -> dict[str, str]:
        if (policy := self.model.dtype_policy).compute_dtype != policy.variable_dtype:
            facts["Precision"] += f", {policy.name}"
        engine = getattr(self.net, "engine_", "none yet")
        reason = getattr(self.net, "engine_reason_", None)
        return {**facts, "Engine": engine if reason is None else f"{engine}, because {reason}"}

    def hashable(self, value: object) -> object:
        """Serialize a Keras object without its names and addresses, which differ in each run."""
        kinds = keras.Layer | keras.Optimizer | keras.Loss | keras.Metric
        if not isinstance(value, kinds):
            return value
        reached = (n.obj for n in walk([value, getattr(value, "optimizer", None)], code=False))
        names = {obj.name: i for i, obj in enumerate(o for o in reached if isinstance(o, kinds))}
        addresses: dict[int, int] = {}

        def unnamed(item: object) -> object:
            if type(item) is dict and item.get(serialization.TAG) == "model":
                item = {key: each for key, each in item.items() if key not in ("paths", "loose")}
            if type(item) is dict and (address := item.get("shared_object_id")) is not None:
                item = {**item, "shared_object_id": addresses.setdefault(address, len(addresses))}
            return names.get(item, item) if isinstance(item, str) else map_container(unnamed, item)

        return unnamed(serialization.serialize(value))


class _Positional:
    """A net whose `module_.state_dict()` really holds all weights, as `EarlyStopping` assumes."""

    def __init__(self, net: NeuralNet) -> None:
        self.net, self.module_ = net, variables.PositionalState(net.module_)

    def __getattr__(self, name: str) -> object:
        return getattr(self.net, name)


def _set_distribution(serialized: Params | None) -> None:
    if serialized is not None:
        keras.distribution.set_distribution(serialization.deserialize(serialized))
