"""The steps and the training loop of a Keras net."""

import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, Self

import keras
import numpy as np
import torch

from .._accumulation import n_rows
from .._buffers import buffer_holders, buffers_by_place
from .._compat import keras as keras_compat
from .._data import datasets
from .._data.arrays import leaves
from .._data.loading import Batch, Loader
from .._engine.own_step import run_own_step, scalars, summarize
from .._engine.steps import Engine
from .._keras import compiling, losses, probe, storage
from .._keras.optimizer import KerasOptimizer, unwrapped
from .._keras.variables import apply_constraints
from .._runtime import Runtime, Step
from .._savepoint import Finder
from .._targets import Labels
from ..callbacks._bridge import KerasCallback, adapted, may_change_model
from . import choice
from .storing import Storing

#: A subclass that overrides one of these may run Python that a replay would skip.
STEP_METHODS = ("train_step", "train_step_single", "validation_step", "infer", "get_loss")


class Stepping(Storing):
    """skorch's step methods for a Keras model."""

    _engine: Engine | None = None
    _training_mode = False
    #: The batch that `train_step_single` or `validation_step` is working on.
    _weighed: Batch | None = None

    # One batch

    def _set_training(self, training: bool = True) -> None:
        # Keras's layers go by an argument; torch's flag is for custom code, as in Keras's `fit`.
        self.__dict__["_training_mode"] = training
        if self.module_.training != training:
            self.module_.train(training)
        for module in self._torch_modules():
            module.train(training)

    def infer(self, x: Any, **fit_params: Any) -> Any:
        """Run the model on one batch."""
        return probe.call(self.module_, x, self._training_mode, **fit_params)

    def get_loss(self, y_pred: Any, y_true: Any, X: Any = None, training: bool = False) -> Any:
        """Return the loss of one batch, with its sample weights and the model's penalties."""
        model, runtime = self.module_, self._runtime
        weight = self._weight_in_step()
        if any(isinstance(each, np.ndarray) for each in leaves(y_true)):
            y_true = self._tensors(self._targets.encode(X, y_true))  # The user's own labels.
        if compiling.is_torch_criterion(self.criterion_):
            has_softmax = getattr(self._targets, "head", None) == "softmax"
            if has_softmax and isinstance(self.criterion_, torch.nn.NLLLoss):
                y_pred = (y_pred + torch.finfo(y_pred.dtype).eps).log()  # As skorch does.
            loss = losses.torch_loss(self.criterion_, y_pred, y_true, weight)
            return loss + losses.penalty(model)
        if self.engine != "eager" and isinstance(self._targets, Labels):
            short = losses.short_crossentropy(model, y_pred, y_true, weight)
            if short is not None:
                return short
        # CUDA's autocast forbids the kernel behind Keras's binary cross-entropy.
        with runtime.no_autocast() if runtime and runtime.device.type == "cuda" else nullcontext():
            return keras_compat.compute_loss(model, X, y_true, y_pred, weight, training)

    def train_step_single(self, batch: Any, **fit_params: Any) -> Step:
        """Compute the loss of one batch, and its gradient."""
        with self._weighing(batch, training=True) as batch:
            return self._current_engine().train(batch, fit_params)

    def validation_step(self, batch: Any, **fit_params: Any) -> Step:
        """Compute the loss of one validation batch."""
        with self._weighing(batch, training=False) as batch:
            return self._current_engine().validate(batch, fit_params)

    def _step_outside_loop(self, batch: Any, fit_params: dict[str, Any]) -> Step:
        return super()._step_outside_loop(self._as_batch(batch, training=True), fit_params)

    @contextmanager
    def _weighing(self, batch: Any, training: bool) -> Iterator[Batch]:
        """Yield a batch in the form that the engine takes, and show `get_loss` its weights."""
        in_step = self._runtime is not None and self._runtime.window is not None
        if in_step and not isinstance(batch, Batch) and len(batch) == 2:
            # An overridden step method has unpacked the loop's batch, which has the weights.
            batch = self._as_batch(batch)
            batch.weight = self._weight_in_step()
        outer, batch = self._weighed, self._as_batch(batch, training)
        self.__dict__["_weighed"] = batch
        try:
            yield batch
        finally:
            del self.__dict__["_weighed"]
            if outer is not None:
                self.__dict__["_weighed"] = outer

    def _weight_in_step(self) -> torch.Tensor | None:
        """Return the sample weights of the batch whose step is running."""
        if self._weighed is not None:
            return self._weighed.weight
        window = self._runtime and self._runtime.window
        return window.batches[window.position].weight if window else None

    def _step_optimizer(self, step_fn: Any) -> None:
        super()._step_optimizer(step_fn)
        if not isinstance(self.optimizer_, KerasOptimizer):  # Which applies them itself.
            trained = self._current_engine().variables
            with torch.no_grad():
                apply_constraints(each for each in trained if each.value.grad is not None)

    def _buffer_finder(self) -> Finder:
        model = self.module_
        learnable = {id(each) for each in self._current_engine().variables}
        others: dict[Hashable, torch.Tensor] = {
            id(each): each.value for each in model.variables if id(each) not in learnable
        }
        holders = buffer_holders([*keras_compat.all_layers(model), *self._torch_modules()])
        return lambda: {**others, **buffers_by_place(holders)}

    def _trained_tensors(self) -> dict[Hashable, torch.Tensor]:
        if isinstance(self.optimizer_, KerasOptimizer):
            self.optimizer_.prepare()  # So that a savepoint has the initial state too.
        slots = (v for each in storage.optimizers_of(self.module_) for v in each.variables)
        return {**super()._trained_tensors(), **{id(each): each.value for each in slots}}

    def _is_constrained(self) -> bool:
        return any(each.constraint is not None for each in self._current_engine().variables)

    def _own_step(self, batch: Any, training: bool) -> Step:
        with self._targets.serving_metrics(self.module_, converted=False):
            step = run_own_step(self.module_, batch, training)
        batch.measured = True
        if not training and probe.overrides(self.module_, "call"):
            step["y_pred"] = self.evaluation_step(batch)  # For the scoring callbacks.
        return step

    def _current_engine(self) -> Engine:
        return self._engine or Engine(self, self._current_runtime())

    def _as_batch(self, batch: Any, training: bool = False) -> Batch:
        """Accept a batch that did not come from `get_iterator`."""
        if isinstance(batch, Batch):
            return batch
        if training and self._has_class_weight():
            raise ValueError(
                "class_weight is rescaled over all training rows, so it cannot be applied to a "
                "batch that does not come from the net's get_iterator. Take the batches from "
                "there, or give each as (x, y, sample_weight) and set class_weight=None."
            )
        x, y, weight = next(datasets.unpack([batch], None))
        return Batch(self._inputs(x), None) if len(batch) == 1 else self._batch(x, y, weight)

    def _loss_divisor(self, batch: Any) -> float | None:
        def masks() -> list[Any]:
            return probe.masks(probe.trial(self.module_, batch[0]) if self._masks_output else None)

        return losses.divisor(self.criterion_, batch.target, batch.weight, n_rows(batch), masks)

    # The loop

    def fit_loop(self, X: Any, y: Any = None, epochs: int | None = None, **fit_params: Any) -> Self:
        """Run the epochs."""
        fit_params.pop("_routing_method", None)
        with self._training() as runtime, self._noting_ctrl_c():
            epochs = runtime.epochs = self._epochs(epochs)
            self.check_data(X, y)
            split = runtime.split or (lambda _: self.get_split_datasets(X, y))
            train, valid = split(self._seed())
            batches = self.get_iterator(train, training=True)
            valid_batches = None if valid is None else self.get_iterator(valid, training=False)
            steps = self._step_functions(runtime)
            n_steps = epochs * (_length(batches) or choice.FEWEST_STEPS)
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
        listeners = [each for _, each in self._callbacks_for("on_test_begin")]
        listeners = [each for each in listeners if isinstance(each, KerasCallback) and not training]
        self.module_.train(training)  # As Keras does, whatever a callback has made of the flags.
        for callback in listeners:
            callback.on_test_begin(self)
        engine.survey()
        if engine.has_metrics:
            self.module_.reset_metrics()
        self._own_logs: list[tuple[int, dict[str, Any]]] = []
        convert = partial(self._as_batch, training=training)
        batches: Iterable[Batch] = iterator if type(iterator) is Loader else map(convert, iterator)
        if listeners:
            batches = takewhile(lambda _: not engine.model.stop_evaluating, batches)
        super().run_single_epoch(batches, training, prefix, step_fn, **fit_params)
        results = self._epoch_results()
        for name, value in results.items():
            self.history.record(f"{prefix}_{name}", value)
        if not training:
            self._end_test(listeners, results)

    def _end_test(self, listeners: list[KerasCallback], results: dict[str, Any]) -> None:
        for callback in listeners:
            callback.on_test_end(results)

    def _epoch_results(self) -> dict[str, Any]:
        own = self.__dict__.pop("_own_logs")
        return summarize(own) if own else self._metric_results()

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
        else:
            self._current_engine().measure(batch, kwargs["y_pred"])  # If the step has not.

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net and on each callback, then see what they have changed."""
        super().notify(method_name, **cb_kwargs)
        engine = self._engine
        if engine is not None and method_name != "on_grad_computed":
            engine.runtime.stopping = engine.model.stop_training
            if method_name == "on_batch_begin" and (engine.vigilant or engine.has_user_code):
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

    # The engine

    def _step_functions(self, runtime: Runtime) -> tuple[Any, Any]:
        model = self.module_
        train, valid = self.train_step, self.validation_step
        if probe.overrides(model, "train_step"):
            choice.check_own_step(self, runtime, self._overridden(STEP_METHODS))
            train = partial(self._own_step, training=True)
        if probe.overrides(model, "test_step"):
            valid = partial(self._own_step, training=False)
        return train, valid

    def _overridden(self, methods: Iterable[str]) -> list[str]:
        cls = type(self)
        ours = next(each for each in cls.__mro__ if each.__module__.startswith(f"{__package__}."))
        return [
            name
            for name in methods
            if name in self.__dict__ or getattr(cls, name) is not getattr(ours, name)
        ]

    def _start_engine(
        self, runtime: Runtime, n_steps: int, options: dict[str, Any], batches: Any
    ) -> None:
        tracer = choice.make_tracer(self, self._overridden(STEP_METHODS), n_steps, options)
        if isinstance(self.optimizer_, KerasOptimizer):
            self.optimizer_.fuse = self.engine != "eager"
        engine = self._engine = Engine(self, runtime, tracer)
        engine.vigilant = (
            getattr(batches, "batch_size", None) is None  # A dataset's code runs between steps.
            or bool(self._overridden(choice.LOOP_METHODS))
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
        if optimizer is not None and (engine.runtime.n_updates or engine.runtime.resumed_epochs):
            trained = keras_compat.built_on(optimizer)
            if trained:
                optimizer.finalize_variable_values(trained)  # For use_ema.


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None
