"""The training loop of a Keras net, and its choice of engine."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Self

import keras
import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from skorch.callbacks import LRScheduler
from skorch.callbacks.scoring import ScoringBase

from .._accumulation import n_rows
from .._checks import check_count
from .._compat import keras as keras_compat
from .._data import datasets
from .._data.loading import Batch
from .._engine.own_step import run_own_step, scalars, summarize
from .._engine.steps import Engine
from .._engine.tracer import Tracer
from .._keras import compiling, losses, probe, storage
from .._keras.optimizer import KerasOptimizer, unwrapped
from .._keras.variables import apply_constraints
from .._mixin.updates import Step
from .._runtime import Runtime
from ..callbacks._bridge import BATCH_HOOKS, KerasCallback, adapted, implements, may_change_model
from .storing import Storing

#: A subclass that overrides one of these may run Python that a replay would skip.
STEP_METHODS = ("train_step", "train_step_single", "validation_step", "infer", "get_loss")
#: Recording costs about as much as this many eager steps save.
FEWEST_STEPS = 16


class Stepping(Storing):
    """skorch's step methods for a Keras model."""

    _engine: Engine | None = None
    _training_mode = False

    # One batch

    def _set_training(self, training: bool = True) -> None:
        self.__dict__["_training_mode"] = training  # `module.train()` means nothing to Keras.
        for module in self._torch_modules():
            module.train(training)

    def infer(self, x: Any, **fit_params: Any) -> Any:
        """Run the model on one batch."""
        return probe.call(self.module_, x, self._training_mode, **fit_params)

    def get_loss(self, y_pred: Any, y_true: Any, X: Any = None, training: bool = False) -> Any:
        """Return the loss of one batch, with its sample weights and the model's penalties."""
        model, runtime = self.module_, self._runtime
        window = runtime and runtime.window
        batch = window.batches[window.position] if window else None
        if isinstance(batch, Batch) and y_true is batch[1]:
            y_true = batch.target  # An overridden step has unpacked the user's labels.
        weight = getattr(batch, "weight", None)
        if compiling.is_torch_criterion(self.criterion_):
            if (
                isinstance(self.criterion_, torch.nn.NLLLoss)
                and getattr(self._targets, "head", "") == "softmax"
            ):
                y_pred = (y_pred + torch.finfo(y_pred.dtype).eps).log()  # As skorch does.
            return losses.torch_loss(self.criterion_, y_pred, y_true, weight) + losses.penalty(
                model
            )
        # CUDA's autocast forbids the kernel behind Keras's binary cross-entropy.
        with runtime.no_autocast() if runtime and runtime.device.type == "cuda" else nullcontext():
            return keras_compat.compute_loss(model, X, y_true, y_pred, weight, training)

    def train_step_single(self, batch: Any, **fit_params: Any) -> Step:
        """Compute the loss of one batch, and its gradient."""
        return self._current_engine().train(self._as_batch(batch), fit_params)

    def validation_step(self, batch: Any, **fit_params: Any) -> Step:
        """Compute the loss of one validation batch."""
        return self._current_engine().validate(self._as_batch(batch), fit_params)

    def _step_optimizer(self, step_fn: Any) -> None:
        super()._step_optimizer(step_fn)
        if not isinstance(self.optimizer_, KerasOptimizer):  # Which applies them itself.
            trained = self._current_engine().variables
            with torch.no_grad():
                apply_constraints(each for each in trained if each.value.grad is not None)

    def _own_step(self, batch: Any, training: bool) -> Step:
        batch = self._as_batch(batch)
        self._current_engine().refresh()
        step = run_own_step(self.module_, batch, training)
        batch.measured = True
        if not training and probe.overrides(self.module_, "call"):
            step["y_pred"] = self.evaluation_step(batch)  # For the scoring callbacks.
        return step

    def evaluation_step(self, batch: Any, training: bool = False) -> Any:
        """Return the model's output for one batch."""
        model = self.module_
        x = batch[0] if isinstance(batch, Batch) else self._as_batch(batch[:1])[0]
        with self._evaluating(training):
            own = probe.overrides(model, "predict_step") and not training
            return convert_to_fp32(model.predict_step(x) if own else self.infer(x))

    @contextmanager
    def _evaluating(self, training: bool) -> Iterator[None]:
        runtime = self._current_runtime()
        self._set_training(training)
        with (
            keras.device(str(runtime.device)),
            torch.set_grad_enabled(training),
            runtime.autocast(),
        ):
            yield

    def _current_engine(self) -> Engine:
        return self._engine or Engine(self, self._current_runtime())

    def _as_batch(self, batch: Any) -> Batch:
        """Accept a batch that did not come from `get_iterator`."""
        if isinstance(batch, Batch):
            return batch
        x, y, weight = next(datasets.unpack([batch], None))
        return Batch(self._inputs(x), None) if len(batch) == 1 else self._batch(x, y, weight)

    def _loss_divisor(self, batch: Any) -> float | None:
        batch = self._as_batch(batch)

        def masks() -> list[Any]:
            return (
                [] if not self._masks_output else probe.masks(probe.trial(self.module_, batch[0]))
            )

        return losses.divisor(self.criterion_, batch.target, batch.weight, n_rows(batch), masks)

    # The loop

    def fit_loop(self, X: Any, y: Any = None, epochs: int | None = None, **fit_params: Any) -> Self:
        """Run the epochs."""
        fit_params.pop("_routing_method", None)
        epochs = self.max_epochs if epochs is None else check_count("epochs", epochs, 0)
        with self._training() as runtime, self._noting_ctrl_c():
            self.check_data(X, y)
            split = runtime.split or (lambda _: self.get_split_datasets(X, y))
            train, valid = split(self._seed())
            batches = self.get_iterator(train, training=True)
            valid_batches = None if valid is None else self.get_iterator(valid, training=False)
            steps = self._step_functions(runtime)
            n_steps = epochs * (_length(batches) or FEWEST_STEPS)
            self._start_engine(runtime, n_steps, fit_params, batches)
            try:
                for _ in range(epochs - runtime.resumed_epochs):
                    self.notify("on_epoch_begin", dataset_train=train, dataset_valid=valid)
                    if self._update_components():
                        self._start_engine(runtime, n_steps, fit_params, batches)
                    self.run_single_epoch(batches, True, "train", steps[0], **fit_params)
                    self.run_single_epoch(valid_batches, False, "valid", steps[1], **fit_params)
                    self.notify("on_epoch_end", dataset_train=train, dataset_valid=valid)
                    if runtime.stopping:
                        break
            finally:
                self._stop_engine()
        return self

    def run_single_epoch(
        self, iterator: Any, training: bool, prefix: str, step_fn: Any, **fit_params: Any
    ) -> None:
        """Run one pass over the training or validation batches, and record the metrics."""
        if iterator is None:
            return
        engine = self._current_engine()
        engine.survey()
        if engine.has_metrics:
            self.module_.reset_metrics()
        self._own_logs: list[tuple[int, dict[str, Any]]] = []
        super().run_single_epoch(iterator, training, prefix, step_fn, **fit_params)
        own = self.__dict__.pop("_own_logs")
        for name, value in (summarize(own) if own else self._metric_results()).items():
            self.history.record(f"{prefix}_{name}", value)

    def _metric_results(self) -> dict[str, Any]:
        if not self._current_engine().has_metrics:
            return {}
        results = scalars(self.module_.get_metrics_result())
        return {name: value for name, value in results.items() if name != "loss"}

    def on_batch_end(
        self, net: Any, batch: Any = None, training: bool = False, **kwargs: Any
    ) -> None:
        if "logs" in kwargs:
            self._own_logs.append((n_rows(batch), kwargs["logs"]))
        elif isinstance(batch, Batch):
            self._current_engine().measure(batch, kwargs["y_pred"])  # If the step has not.

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net and on each callback, then see what they have changed."""
        super().notify(method_name, **cb_kwargs)
        engine = self._engine
        if engine is not None and method_name != "on_grad_computed":
            engine.runtime.stopping = engine.model.stop_training
            if engine.vigilant and method_name == "on_batch_begin":
                engine.refresh()

    def _callbacks_for(self, method_name: str) -> list[Any]:
        callbacks = super()._callbacks_for(method_name)
        if method_name in ("on_epoch_end", "on_train_end"):
            return [(name, adapted(callback)) for name, callback in callbacks]
        return callbacks

    def _seed_epoch(self, epoch: int, device: torch.device) -> None:
        super()._seed_epoch(epoch, device)
        keras_compat.reset_seed_generator()

    @contextmanager
    def _new_training(self) -> Iterator[Runtime]:
        with super()._new_training() as runtime, keras.device(str(runtime.device)):
            self.module_.stop_training = False
            try:
                with keras_compat.own_seed_generator(), keras_compat.own_call_context():
                    yield runtime
            finally:
                for _, callback in self.callbacks_:
                    if isinstance(callback, KerasCallback):
                        callback.release()

    # The choice of engine

    def _step_functions(self, runtime: Runtime) -> tuple[Any, Any]:
        model = self.module_
        train, valid = self.train_step, self.validation_step
        if probe.overrides(model, "train_step"):
            self._check_own_step(runtime)
            train = partial(self._own_step, training=True)
        if probe.overrides(model, "test_step"):
            valid = partial(self._own_step, training=False)
        return train, valid

    def _check_own_step(self, runtime: Runtime) -> None:
        """Refuse what needs a say in the update, when the model makes that update itself."""
        callbacks = [callback for _, callback in self.callbacks_]
        own_optimizers = len(storage.optimizers_of(self.module_)) > 1
        sets_optimizer = (
            self.lr is not None or self.optimizer is not None or self.get_params_for("optimizer")
        )
        conflicts = {
            "gradient_accumulation_steps": runtime.accumulation > 1,
            "mixed_precision='fp16' or a GradScaler": runtime.scaler is not None,
            "a torch optimizer": not isinstance(self.optimizer_, KerasOptimizer),
            "a torch criterion": compiling.is_torch_criterion(self.criterion_),
            "lr or optimizer, since it has optimizers of its own": own_optimizers
            and sets_optimizer,
            "an overridden step method of the net": self._overridden(STEP_METHODS),
        }
        for callback in callbacks:
            scores_batches = (
                isinstance(callback, ScoringBase) and callback.on_train and callback.use_caching
            )
            schedules = own_optimizers and isinstance(callback, LRScheduler)
            conflicts[f"the callback {type(callback).__name__}"] = (
                implements(callback, "on_grad_computed") or scores_batches or schedules
            )
        if refused := [name for name, applies in conflicts.items() if applies]:
            raise ValueError(
                f"{type(self.module_).__name__} has its own train_step, which cannot be combined "
                f"with {' or with '.join(refused)}. Remove that, or override compute_loss instead."
            )

    def _overridden(self, methods: Iterable[str]) -> list[str]:
        own = (
            name
            for name in methods
            if name in self.__dict__ or getattr(type(self), name) is not getattr(Stepping, name)
        )
        return list(own)

    def _obstacle(self) -> str | None:
        """Return why the step cannot be traced, as far as that is known before it runs."""
        model = self.module_
        if model.run_eagerly:
            return "the model was compiled with run_eagerly=True"
        if probe.overrides(model, "train_step"):
            return f"{type(model).__name__} overrides train_step"
        if overridden := self._overridden(STEP_METHODS):
            return f"{type(self).__name__} overrides {overridden[0]}"
        if (
            self.accelerator is not None
            and type(self.accelerator).backward is not Accelerator.backward
        ):
            return "the accelerator overrides backward"
        if torch.is_autocast_enabled(self._current_runtime().device.type):
            return "fit was called inside torch.autocast"
        return None

    def _start_engine(
        self, runtime: Runtime, n_steps: int, options: dict[str, Any], batches: Any
    ) -> None:
        if self.compile and self.engine == "eager":
            raise ValueError("compile=True applies to the traced step. Use it with engine='auto'.")
        tracer = Tracer(
            roots=[self.module_, self.criterion_, options],
            demand="engine='traced'"
            if self.engine == "traced"
            else "compile=True"
            if self.compile
            else None,
            compiler=partial(torch.compile, **{"dynamic": False, **self.get_params_for("compile")})
            if self.compile
            else None,
        )
        if self.engine == "eager":
            tracer.give_up("engine='eager'")
        elif obstacle := self._obstacle():
            tracer.give_up(obstacle)
        elif n_steps < FEWEST_STEPS and tracer.demand is None:
            tracer.give_up(f"a fit of fewer than {FEWEST_STEPS} steps is over before tracing pays")
        if isinstance(self.optimizer_, KerasOptimizer):
            self.optimizer_.fuse = self.engine != "eager"
        engine = self._engine = Engine(self, runtime, tracer)
        engine.vigilant = (
            getattr(batches, "batch_size", None) is None  # A dataset's code runs between steps.
            or bool(self._overridden(BATCH_HOOKS))
            or any(may_change_model(callback) for _, callback in self.callbacks_)
        )
        if not engine.params:
            warnings.warn("The model has no trainable weights.", stacklevel=2)

    def _stop_engine(self) -> None:
        engine = self.__dict__.pop("_engine")
        self.__dict__.pop("_own_logs", None)
        self._set_training(False)
        self.engine_reason_ = engine.tracer.obstacle
        self.engine_ = "traced" if self.engine_reason_ is None else "eager"
        optimizer = unwrapped(self.module_.optimizer)
        if optimizer is not None and optimizer.built:
            optimizer.finalize_variable_values(keras_compat.built_on(optimizer))  # For use_ema.


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None
