"""From X to the model's output, batch by batch."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import keras
import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from skorch.dataset import Dataset
from skorch.utils import to_device
from torch.utils.data import DataLoader

from .._buffers import scratch_buffers
from .._compat import keras as keras_compat
from .._data.loading import Batch, Loader
from .._engine.predictor import Predictor
from .._keras import probe, rowwise
from .._random import brief_turn
from .._runtime import Runtime
from .sharding import Sharding


class Predicting(Sharding):
    """skorch's inference methods for a Keras model."""

    _predictor: Predictor | None = None

    def forward_iter(self, X: Any, training: bool = False, device: Any = "cpu") -> Iterator[Any]:
        """Yield the model's output for each batch of X, in order."""
        self._get_ready()
        if self._is_one_batch(X) and not self._overridden(["get_dataset"]):
            batch = Batch(self._inputs(self._check_X(X, reset=False).copy()), None)
            yield to_device(self.evaluation_step(batch, training=training), device)
            return
        batches = self._prediction_batches(X)
        size = batches.batch_size
        if size is not None and not training and len(batches) > 1:
            batches.batch_size = size * max(1, self._most_rows() // size)
        for batch in batches:
            output = to_device(self.evaluation_step(batch, training=training), device)
            if size is None or batches.batch_size == size:
                yield output
            else:
                yield from (part[0] for part in Batch(output, None).split(size))

    def _get_ready(self) -> None:
        self.check_is_fitted()
        if self._runtime is None:
            self._place()

    def _prediction_batches(self, X: Any) -> Loader:
        dataset = self.get_dataset(X)
        return self._loader(dataset, None, lambda x, *_: Batch(self._inputs(x), None))

    def _is_one_batch(self, X: Any) -> bool:
        """Tell whether a loader, which costs as much as a small model, would just pass X on."""
        return (
            type(X) is np.ndarray
            and X.dtype.kind in "fiu"
            and X.ndim > 1
            and type(self.batch_size) is int
            and len(X) <= self.batch_size
            and self.dataset is Dataset
            and self.iterator_valid is DataLoader
            and not any(name in " ".join(vars(self)) for name in ("dataset__", "iterator_valid__"))
        )

    def _most_rows(self) -> int:
        """Return how many rows one call of the model may take, whatever the batch size."""
        is_chosen = "batch_size" in self.get_params_for("iterator_valid")
        if is_chosen or self._overridden(["infer", "evaluation_step"]):
            return 0
        return rowwise.most_rows(self.module_)

    def evaluation_step(self, batch: Any, training: bool = False) -> Any:
        """Return the model's output for one batch."""
        model = self.module_
        x = batch[0] if isinstance(batch, Batch) else self._as_batch(batch[:1])[0]
        own = probe.overrides(model, "predict_step") and not training

        def forward() -> Any:
            with self._evaluating(training), self._sampling() if training else nullcontext():
                return convert_to_fp32(model.predict_step(x) if own else self.infer(x))

        is_plain = not (training or own or model.training or self._overridden(["infer"]))
        is_wanted = self.engine != "eager" and not model.run_eagerly and self.unwrap_after_train
        predictor, device = self._predictor, self._placed_on
        if is_plain and is_wanted and predictor and predictor.model is model and device:
            return predictor(forward, x, device)
        return forward()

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

    @contextmanager
    def _sampling(self) -> Iterator[None]:
        """Let the model run in training mode, and keep only what its next call must follow on."""
        layers = keras_compat.all_layers(self.module_)
        # A scope of the caller's own already keeps all assignments away from the model.
        scope = None if keras_compat.in_stateless_scope() else keras.StatelessScope()
        with brief_turn(), scratch_buffers(layers), scope or nullcontext():
            yield
        states = [each.states for each in layers if isinstance(each, keras.layers.RNN)]
        kept = [*keras_compat.seed_variables(self.module_), *keras.tree.flatten(states)]
        for variable in kept:
            if scope and (value := scope.get_current_value(variable)) is not None:
                variable.assign(value)

    # A net has its predictor between fits, since scikit-learn lets `predict` set no attribute.

    def _initialize_module(self, reason: str | None = None) -> Self:
        super()._initialize_module(reason)
        self._predictor = Predictor(self.module_)
        return self

    def _unpack(self, state: dict[str, Any]) -> None:
        super()._unpack(state)
        if self.initialized_:
            self._predictor = Predictor(self.module_)

    @contextmanager
    def _new_training(self) -> Iterator[Runtime]:
        self._predictor = None
        try:
            with super()._new_training() as runtime:
                yield runtime
        finally:
            self._predictor = Predictor(self.module_)
