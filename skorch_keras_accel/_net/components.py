"""The model, loss, optimizer and callbacks of a Keras net: building, moving and storing them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import keras
import numpy as np
import torch
from skorch.callbacks import LRScheduler
from skorch.history import History

from .._compat import keras as keras_compat
from .._data.arrays import map_arrays
from .._keras import compiling, offload, probe, settings, storage, variables
from .._keras.blueprint import Recipe
from .._keras.building import build_model
from .._keras.optimizer import KerasOptimizer, unwrapped
from .._random import CPU
from ..callbacks._bridge import KerasCallback
from .feeding import Feeding

#: Parameters that a Keras optimizer takes up in mid-training, as its attributes of that name.
LIVE_OPTIONS = {"beta_1", "beta_2", "epsilon", "rho", "weight_decay"}


class Components(Feeding):
    """skorch's `initialize_*` methods for a Keras model."""

    _recipe: Recipe | None = None
    _masks_output = False
    #: What the model was compiled with before the net's parameters were applied.
    _compiled_with: dict[str, Any]

    # Building

    def initialize_module(self) -> Self:
        """Build the model."""
        shapes = self._targets.shapes()
        if self._like is not None:
            shapes["input_shape"] = map_arrays(lambda array: array.shape[1:], self._like)
        if hasattr(self, "n_features_in_"):
            shapes["n_features_in"] = self.n_features_in_
        self.module_, self._recipe = build_model(self.module, self.get_params_for("module"), shapes)
        return self

    def _initialize_module(self, reason: str | None = None) -> Self:
        with self._current_init_context("module"):
            self.initialize_module()
        model = self.module_
        self._fit_inputs_to(model)
        if self._like is None:
            raise ValueError(
                "The model declares no input shape. Pass data, as in initialize(X, y), or start "
                "the model with keras.Input."
            )
        probe.create_variables(model, self._described_inputs())
        self._compiled_with = keras_compat.compile_arguments(model)
        self._n_learnable = len(variables.learnable(model))
        self._initial_numbers = settings.numbers(model)
        x, y_pred = self._trial()
        self._masks_output = bool(probe.masks(y_pred))
        self._bind_targets(x, y_pred)
        return self

    def _bind_targets(self, x: Any, y_pred: Any) -> None:
        self._targets.bind(self.module_, x, y_pred)

    def initialize_criterion(self) -> Self:
        """Choose the loss and the metrics: the given, else the compiled, else the default."""
        model, compiled = self.module_, self._compiled_with
        criterion = self.criterion if self.criterion is not None else compiled.get("loss")
        if criterion is None:
            criterion = self._targets.default_loss(self._float_dtype)
        own_loss = probe.overrides(model, "compute_loss") or probe.overrides(model, "train_step")
        if criterion is None and not own_loss and getattr(self._targets, "like", None) is not None:
            raise ValueError("There is no loss to compare the output with y. Set criterion.")
        self._adopt_criterion(compiling.make_criterion(criterion, self.get_params_for("criterion")))
        is_torch = compiling.is_torch_criterion(self.criterion_)
        if is_torch and probe.overrides(model, "compute_loss"):
            raise ValueError(
                f"{type(model).__name__} has its own compute_loss, which cannot reach a torch "
                "criterion. Use a Keras loss."
            )
        # `metrics` replaces all that were compiled, the weighted ones too.
        metrics: dict[str, Any] = {
            name: compiled.get(name) for name in ("metrics", "weighted_metrics")
        }
        if self.metrics is not None:
            metrics = {"metrics": self.metrics, "weighted_metrics": None}
        metrics = {name: compiling.make_metrics(each) for name, each in metrics.items()}
        self._targets.adapt_to_metrics(list(metrics.values()))
        compiling.recompile(model, loss=None if is_torch else self.criterion_, **metrics)
        return self

    def _adopt_criterion(self, criterion: Any) -> None:
        if criterion is not None:
            self._targets.adapt(criterion)
        self.criterion_ = criterion

    def initialize_optimizer(self, triggered_directly: Any = None) -> Self:
        """Choose the optimizer: the given, else the compiled, else Keras's Adam."""
        model = self.module_
        if compiling.is_torch_optimizer(self.optimizer):
            args, kwargs = self.get_params_for_optimizer(
                "optimizer", self.get_all_learnable_params()
            )
            rates = [kwargs.pop("learning_rate", None), kwargs.pop("lr"), self.lr]
            if (rate := next((each for each in rates if each is not None), None)) is not None:
                kwargs["lr"] = rate
            self.optimizer_ = self.optimizer(*args, **kwargs)
            compiling.recompile(model, optimizer=None)
            return self
        if any(True for _ in self._other_params()):
            raise ValueError(
                "A Keras optimizer cannot train the parameters of a torch criterion or module. "
                "Use a torch optimizer."
            )
        params = self.get_params_for("optimizer")
        rates = [params.pop("learning_rate", None), params.pop("lr", None), self.lr]
        if (rate := next((each for each in rates if each is not None), None)) is not None:
            params["learning_rate"] = rate
        choices = (self.optimizer, self._compiled_with.get("optimizer"), keras.optimizers.Adam)
        chosen = next(each for each in choices if each is not None)
        optimizer = compiling.make_optimizer(chosen, params, model)
        compiling.recompile(model, optimizer=optimizer, auto_scale_loss=True)
        self.optimizer_ = KerasOptimizer(model)
        return self

    def initialize_history(self) -> Self:
        """Start a new history; that of an earlier fit stays with whoever holds it."""
        if type(self.history_) is History and self.history_:
            self.history_ = None
        return super().initialize_history()

    def _yield_callbacks(self) -> Iterator[tuple[str, Any, bool]]:
        for name, callback, named_by_user in super()._yield_callbacks():
            if isinstance(callback, type) and issubclass(callback, keras.callbacks.Callback):
                callback = callback()
            if isinstance(callback, keras.callbacks.Callback):
                callback = KerasCallback(callback)
            yield name, callback, named_by_user

    def torch_compile(self, module: Any, name: str) -> Any:
        """Leave modules bare: `compile` applies to the traced step."""
        return module

    def get_all_learnable_params(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the weights that train unless frozen, named `layer/variable`."""
        for name, variable in variables.learnable(self.module_).items():
            yield name, variable.value
        yield from self._other_params()

    def _other_params(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name in (*self._modules[1:], *self._criteria):
            part: Any = getattr(self, name + "_", None)
            if compiling.is_torch_criterion(part):
                yield from part.named_parameters()

    def _described_inputs(self) -> Any:
        return probe.describe(self._inputs(self._like))

    def _trial(self) -> tuple[Any, Any]:
        """Return made-up rows and the model's output, which is None if it has only `train_step`."""
        model = self.module_
        x = probe.example(self._described_inputs(), probe.n_rows(model))
        if not probe.overrides(model, "call") and probe.overrides(model, "train_step"):
            return x, None
        return x, probe.trial(model, x)

    # Changes to a fitted net

    def _set_live(self, name: str, value: Any) -> bool:
        prefix, _, option = name.partition("__")
        if prefix == "callbacks" and "__" in option:
            callback, _, key = option.partition("__")
            found = dict(self.callbacks_).get(callback)
            if found is None or isinstance(found, LRScheduler) or isinstance(value, str):
                return False
            found.set_params(**{key: value})
            return True
        option = "lr" if name in ("lr", "optimizer__learning_rate") else option
        is_numeric = isinstance(value, float | int | np.floating | tuple)
        if prefix not in ("lr", "optimizer") or not is_numeric:
            return False
        if not isinstance(self.optimizer_, KerasOptimizer):
            known = option in self.optimizer_.defaults
            for group in self.optimizer_.param_groups if known else ():
                group[option] = value
            return known
        if keras_compat.is_multi(self.optimizer_.inner):
            return False
        rate = keras_compat.learning_rate_source(self.optimizer_.inner)
        if option == "lr" and isinstance(rate, keras.Variable) and 0 <= value < math.inf:
            self.optimizer_.param_groups[0]["lr"] = value
        elif option in LIVE_OPTIONS and hasattr(self.optimizer_.inner, option):
            setattr(self.optimizer_.inner, option, value)
        else:
            return False
        return True

    def _update_components(self) -> bool:
        """Catch up with `set_params`, and with a call to the model's own `compile`."""
        self._follow_variables()
        changed = self._follow_compile() or bool(self._outdated - {"callbacks"})
        if "callbacks" in self._outdated and self._runtime is None:
            self._initialize_callbacks()
        if "criterion" in self._outdated:
            with self._current_init_context("criterion"):
                self.initialize_criterion()
        has_params = "criterion" in self._outdated and any(True for _ in self._other_params())
        if "optimizer" in self._outdated or has_params:
            with self._current_init_context("optimizer"):
                self.initialize_optimizer()
            self._forget_schedules()
        schedulers = [getattr(each, "lr_scheduler_", None) for _, each in self.callbacks_]
        driven = [each.optimizer for each in schedulers if each]
        if self._runtime and any(each is not self.optimizer_ for each in driven):
            raise ValueError(
                "The optimizer was replaced in the middle of a fit, but LRScheduler drives the old "
                "one. Replace it between calls to partial_fit."
            )
        if changed and self._placed_on is not None:
            self._move_to(self._placed_on)
        self._outdated &= {"callbacks"} if self._runtime else set()
        return changed

    def _follow_variables(self) -> None:
        """Train the variables that the model has gained too, as from `enable_lora`."""
        learnable = list(variables.learnable(self.module_).values())
        known, self._n_learnable = self._n_learnable, len(learnable)
        if known != len(learnable) and isinstance(self.optimizer_, KerasOptimizer):
            self.optimizer_.track(learnable)
        elif known != len(learnable):
            self._outdated |= {"optimizer"}

    def _follow_compile(self) -> bool:
        model = self.module_
        if model.optimizer in (None, getattr(self.optimizer_, "optimizer", None)):
            return False
        if model.loss is not None:
            self._adopt_criterion(model.loss)
        self._targets.adapt_to_metrics(keras_compat.compile_arguments(model)["metrics"])
        self.optimizer_ = KerasOptimizer(model)
        self._forget_schedules()
        return True

    # Device and precision

    def _resolve_device(self) -> torch.device:
        scoped = keras_compat.scoped_device() if self.device is None else None
        device = torch.device(scoped) if scoped else super()._resolve_device()
        return CPU if device.type == "cpu" else device  # Keras cannot build on "cpu:0".

    def _move_to(self, device: torch.device) -> None:
        model = self.module_
        if offload.is_offloaded(model):  # Keras's operations fetch each weight as they need it.
            return
        owned = [
            *model.metrics_variables,
            *(v for o in storage.optimizers_of(model) for v in o.variables),
        ]
        variables.move([*variables.tensors(model), *(variable.value for variable in owned)], device)
        super()._move_to(device)

    def _torch_modules(self) -> list[torch.nn.Module]:
        return [each for each in super()._torch_modules() if each is not self.module_]

    def _scaler_settings(self, precision: str) -> dict[str, Any]:
        """Do the loss scaling that Keras would, with a GradScaler."""
        model = self.module_
        if probe.overrides(model, "train_step"):
            return super()._scaler_settings(precision)
        if model.optimizer is not unwrapped(model.optimizer):
            scale, steps = model.optimizer.initial_scale, model.optimizer.dynamic_growth_steps
            return torch.amp.GradScaler("cpu", scale, growth_interval=steps).state_dict()
        return super()._scaler_settings(
            "fp16" if model.dtype_policy.name == "mixed_float16" else precision
        )

    @contextmanager
    def _seeded_weights(self) -> Iterator[None]:
        # Built on the CPU, a seed gives the same weights for every device.
        with super()._seeded_weights(), keras.device("cpu"), keras_compat.own_seed_generator():
            yield
