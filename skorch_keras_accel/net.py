"""`KerasNet`: any Keras model as a scikit-learn estimator.

`_fit` and `fit_loop` tell the story of one fit. docs/architecture.md maps the collaborators.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from operator import methodcaller
from typing import Any, ClassVar, Self

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import keras
import numpy as np
import torch
from accelerate import Accelerator
from sklearn.base import BaseEstimator
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import Tags
from skorch import NeuralNet
from skorch.callbacks import Callback
from skorch.dataset import Dataset
from skorch.history import History
from skorch.utils import to_device, to_numpy
from torch.utils.data import DataLoader

from ._callbacks import sharing, validation
from ._callbacks.keras_bridge import bridged
from ._compat import keras as keras_compat
from ._compat import skorch as skorch_compat
from ._data import Batch, Loader, Rows, arrays, as_dataset, rounding, scales, split, tables
from ._data.feeder import FEATURES, TARGETS, ClassWeighting, Feeder, Reader
from ._data.inputs import InputSpec, forget_features, takes_any_length
from ._data.scoring import truth_and_prediction
from ._distributed import workers
from ._distributed.sharded.plan import check_distribution
from ._distributed.sharded.strategy import choose_plan
from ._engines.custom_step import CustomStepEngine
from ._engines.eager import EagerEngine
from ._engines.select import select_engines
from ._fit import evaluation, update
from ._fit.context import FitContext, running_fit, shared_reading
from ._fit.settings import Settings
from ._keras import (
    adapting,
    changes,
    compiling,
    components,
    loss,
    offload,
    parameters,
    probe,
    variables,
)
from ._keras.adapter import KerasAdapter, ModelState
from ._keras.building import ModelRecipe
from ._keras.optimizer import KerasOptimizer
from ._storage import keras_state
from ._storage.keras_model import compilation
from ._targets import Labels, Reconstruction, Regression, Targets, Values, metrics
from ._tracing import predictor
from ._tracing.stacking.schedule import SearchTask
from ._utils.files import PathLike
from ._utils.modules import replaced
from ._utils.seeding import CPU, Stream, seeded
from ._utils.types import AnyDataset, Arrays, Data, Device, Nested, Params, Split, Step
from .mixin import AccelerateMixin

# Features, targets and sample weights, as the user has given them.
Given = tuple[Any, Any, Any]


class KerasNet(AccelerateMixin, NeuralNet):
    """A Keras model as a scikit-learn estimator: `AccelerateMixin` on a skorch `NeuralNet`.

    It hands X and y to the model and its loss as they are, and predicts the model's output. For
    the usual tasks see `KerasClassifier`, `KerasRegressor` and `KerasTransformer`.

    Parameters
    ----------
    module : callable, keras.Model subclass or keras.Model
        A function or class is called with the `module__*` parameters, and with `input_shape`,
        `target_shape`, `n_features_in`, `n_outputs`, `n_classes` and `n_categories` where it names
        them. The last asks for a data frame as numbers and codes. A model is copied.
    criterion : str, class, instance, function or None, default=None
        A Keras loss or a torch criterion. None takes the compiled one, else the task's default.
    optimizer : str, class, instance or None, default=None
        A Keras optimizer or a torch optimizer class. None takes the compiled one, else Adam.
    lr : float, Keras schedule or None, default=None
        None leaves the optimizer's own learning rate.
    metrics : list or None, default=None
        Keras metrics for `history`. None takes the compiled ones.
    max_epochs : int, default=10
    batch_size : int, default=128
        -1 takes all rows.
    train_split : "auto", None, float, splitter or callable, default="auto"
        "auto" holds out 20% of the rows if a callback needs validation scores, else none. Of a
        scikit-learn splitter, the last split is used.
    allow_nan : bool, default=False
        Whether X and a numeric y may have NaN, for a model or a loss that handles it.
    callbacks : list or None, default=None
        skorch and Keras callbacks.
    engine : {"auto", "eager", "traced"}, default="auto"
        "eager" runs the model's Python on every batch. "traced" replays a recording of it, or
        raises if that could change the result. "auto" traces where that is safe and pays.
    compile : bool, default=False
        Apply `torch.compile` to the traced step.
    distribution : "fsdp", keras.distribution object, callable or None, default=None
        Shards the weights among the processes of a fit: layer by layer with FSDP, or by the
        layouts of a `ModelParallel`. A function is called in each process, and returns one of
        those. None takes that of `keras.distribution.set_distribution` or the accelerator.
    accelerator, device, mixed_precision, gradient_accumulation_steps, num_processes, \
random_state, sync_batchnorm, unwrap_after_train
        See `AccelerateMixin`.
    iterator_train
        As in `skorch.NeuralNet`, except that training rows are shuffled by default.
    iterator_valid, dataset, predict_nonlinearity, warm_start, verbose, use_caching, \
torch_load_kwargs
        As in `skorch.NeuralNet`.
    **kwargs
        Routed parameters, such as `module__hidden` or `optimizer__weight_decay`.

    Attributes
    ----------
    module_ : keras.Model
        The trained model, compiled with the Keras loss, optimizer and metrics in use.
    history : skorch.history.History
    engine_ : {"eager", "traced", "stacked"}
        The engine that the last training ended on; "stacked" only inside `vectorized`.
    engine_reason_ : str or None
        Why it was eager or, inside `vectorized`, not stacked.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        The columns of X, if it was a table.

    Examples
    --------
    >>> import keras
    >>> def build(input_shape, n_outputs):
    ...     return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])
    >>> net = KerasNet(build, criterion="huber", verbose=0).fit(np.eye(4), np.ones((4, 2)))
    >>> net.predict(np.eye(4)).shape
    (4, 2)
    """

    prefixes_: ClassVar = [*NeuralNet.prefixes_, "module", "criterion", "optimizer"]
    _modules: ClassVar = ["module"]
    _criteria: ClassVar = ["criterion"]
    _optimizers: ClassVar = ["optimizer"]
    # What the estimator is for, as a state file names it.
    _task = "net"

    # scikit-learn wants no fitted attributes on a new instance, so the class has the defaults.
    history_: Any = None
    initialized_ = False
    virtual_params_: ClassVar[Params] = {}
    callbacks_: list[tuple[str, Callback]]
    criterion_ = skorch_compat.BuiltCriterion()
    optimizer_: Any
    engine_: str
    engine_reason_: str | None

    __repr__ = BaseEstimator.__repr__

    def __init__(
        self,
        module: ModelRecipe,
        criterion: object = None,
        *,
        optimizer: object = None,
        lr: float | Callable[..., object] | None = None,
        metrics: Nested[object] | None = None,
        max_epochs: int = 10,
        batch_size: int = 128,
        train_split: str | float | BaseCrossValidator | Callable[..., object] | None = "auto",
        allow_nan: bool = False,
        callbacks: list[object] | str | None = None,
        engine: str = "auto",
        compile: bool = False,
        distribution: object = None,
        accelerator: Accelerator | None = None,
        device: Device | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
        num_processes: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        sync_batchnorm: bool = False,
        unwrap_after_train: bool = True,
        iterator_train: Callable[..., Iterable[Any]] = DataLoader,
        iterator_valid: Callable[..., Iterable[Any]] = DataLoader,
        dataset: Callable[..., AnyDataset] = Dataset,
        predict_nonlinearity: str | Callable[..., object] | None = "auto",
        warm_start: bool = False,
        verbose: int = 1,
        use_caching: bool | str = "auto",
        torch_load_kwargs: Params | None = None,
        callbacks__print_log__sink: Callable[[str], object] | str = "auto",
        **kwargs: Any,
    ) -> None:
        # The base classes store all named parameters but the four that only a Keras net has.
        named = {k: v for k, v in locals().items() if k not in ("self", "kwargs", "__class__")}
        self.metrics, self.engine = named.pop("metrics"), named.pop("engine")
        self.distribution, self.allow_nan = named.pop("distribution"), named.pop("allow_nan")
        super().__init__(named.pop("module"), named.pop("criterion"), **named, **kwargs)
        self._model_state = ModelState()
        self._params_to_validate.discard("callbacks__print_log__sink")
        for name in ("history_", "initialized_", "virtual_params_"):
            if not self.__dict__[name] and not isinstance(self.__dict__[name], list):
                del self.__dict__[name]

    # Fitting

    def fit(
        self,
        X: Data,
        y: Data | None = None,
        sample_weight: Data | None = None,
        *,
        X_val: Data | None = None,
        y_val: Data | None = None,
        sample_weight_val: Data | None = None,
        **fit_params: Any,
    ) -> Self:
        """Build a new model, unless `warm_start` is set, and train it for `max_epochs` epochs.

        A fit that fails before its first update leaves the net as it was.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features. A dataset gives x, (x, y) or (x, y, sample_weight).
        y : array-like, dict of arrays or None, default=None
            The targets.
        sample_weight : array-like of shape (n_samples,) or None, default=None
            Rescaled to a mean of 1 over the training rows. It may also have a value for each
            position of a sequence or an image, or be a dict by the names of the model's outputs.
        X_val, y_val, sample_weight_val : like X, y and sample_weight, default=None
            Validation data, in place of a split.
        **fit_params
            `groups` for the splitter, and keyword arguments for the model's `call`.

        Returns
        -------
        self
        """
        valid = X_val, y_val, sample_weight_val
        return self._fit((X, y, sample_weight), valid, None, not self.warm_start, fit_params)

    def partial_fit(
        self,
        X: Data,
        y: Data | None = None,
        classes: Data | None = None,
        sample_weight: Data | None = None,
        *,
        X_val: Data | None = None,
        y_val: Data | None = None,
        sample_weight_val: Data | None = None,
        **fit_params: Any,
    ) -> Self:
        """Train for `max_epochs` more epochs. The first call builds the model.

        Parameters
        ----------
        X, y, sample_weight, X_val, y_val, sample_weight_val, **fit_params
            As in `fit`.
        classes : array-like or None, default=None
            All labels of a classifier, if the y of the first call may lack some.

        Returns
        -------
        self
        """
        valid = X_val, y_val, sample_weight_val
        return self._fit((X, y, sample_weight), valid, classes, False, fit_params)

    def _fit(
        self, train: Given, valid: Given, classes: Data | None, restart: bool, fit_params: Params
    ) -> Self:
        offload.refuse(self.module, "trained")
        with self._rollback():
            self.check_training_readiness()
            self._validate_params()

            # Check the data, and build whatever is missing or outdated.
            restart = restart or not self.initialized_ or "module" in self._model_state.outdated
            with self._reading_together(train[0]):
                dataset, targets = self._examine(train, classes, restart)
            if restart:
                self.initialize()
            else:
                self._check_classes(classes)
                self._update_components()
            sharing.check_callbacks(
                self.__dict__, [source.layer for source in self._model_state.sources]
            )
            if targets is not None:
                self._check_targets(dataset, targets)
            X, y = train[:2]
            if as_dataset(X) is None:
                self._check_values(X, dataset, restart)
                # Callbacks and splitters get checked arrays, to match the rows of the dataset.
                X, y = getattr(dataset, "X", X), getattr(dataset, "y", y)
            groups = {"groups": fit_params.pop("groups")} if "groups" in fit_params else {}
            parameters.check_fit_params(self._adapter(), fit_params, X)

            # Split now, to refuse a bad split early. A resumed fit asks again with its old seed.
            splits = functools.cache(functools.partial(self._split, dataset, y, valid, groups))
            with self._reading_together(train[0]):
                splits(Settings(self._adapter()).seed())

            if workers.are_needed(self.num_processes):
                if not callable(self.distribution):  # A function needs the workers' process group.
                    choose_plan(self._adapter(), self.num_processes or 1)
                again = methodcaller("_fit", train, valid, classes, False, fit_params | groups)
                sources = self._model_state.sources  # The workers have only copies of these.
                self._in_workers(again)
                self._model_state.sources = sources
                return self

            with self._fitting() as fit:
                fit.split = splits
                fit.take_arguments((dataset, y, valid, groups), None, fit_params)
                rows = splits(fit.settings.seed())[0]
                self._note_trained_codes(rows, is_first=self._model_state.is_new)
                predictor.adapt(
                    self._adapter(), functools.partial(self._feeder().prediction_loader, rows)
                )
                self.notify("on_train_begin", X=X, y=y)
                with suppress(KeyboardInterrupt):  # This is how a skorch callback stops a fit.
                    self.fit_loop(X, y, **fit_params)
                self.notify("on_train_end", X=X, y=y)
        return self

    def fit_loop(
        self, X: Data, y: Data | None = None, epochs: int | None = None, **fit_params: Any
    ) -> Self:
        """Choose an engine, and run the epochs of a fit on it.

        Parameters
        ----------
        X, y
            As in `fit`.
        epochs : int or None, default=None
            Overrides `max_epochs`.
        **fit_params
            Keyword arguments for the model's `call`.

        Returns
        -------
        self
        """
        fit_params.pop("_routing_method", None)
        with self._fitting() as fit, fit.running_epochs(epochs) as n_left:
            self.check_data(X, y)
            seed, search = fit.settings.seed(), SearchTask.current()
            train, valid = fit.split(seed) if fit.split else self.get_split_datasets(X, y)
            with self._reading_together(X):
                batches = self.get_iterator(train, training=True)
                tests = None if valid is None else self.get_iterator(valid, training=False)
            select = functools.partial(select_engines, fit.setup, fit.strategy, batches, fit_params)
            engines = fit.engines = select()
            try:
                for _ in range(n_left):
                    self.notify("on_epoch_begin", dataset_train=train, dataset_valid=valid)
                    if self._update_components():  # A callback may have set parameters.
                        engines = fit.engines = select()
                    self.run_single_epoch(batches, True, "train", self.train_step, **fit_params)
                    self.run_single_epoch(tests, False, "valid", self.validation_step, **fit_params)
                    if search is not None:
                        search.advance(1 / fit.progress.epochs, is_verbose=bool(self.verbose))
                    self.notify("on_epoch_end", dataset_train=train, dataset_valid=valid)
                    if fit.progress.stopping:
                        break
            finally:
                self.engine_, self.engine_reason_ = engines.train.outcome
                if search is not None:
                    search.count(self.engine_, self.engine_reason_)
                fit.engines = None
                fit.forget("engine")
                self._set_training(False)
                if fit.progress.n_updates or fit.progress.resumed_epochs:
                    components.finish_training(self.module_)
        return self

    # Data

    def _examine(self, train: Given, classes: Data | None, is_new: bool) -> tuple[AnyDataset, Any]:
        """Return a dataset and its targets. For a new model, note what they are like."""
        state = self._model_state
        with seeded(0):  # Looking into a dataset may draw random numbers.
            if is_new:
                state.inputs = InputSpec()
                forget_features(self)
            dataset = self._read(*train, is_new=is_new)
            y = self._targets_for_fitting(dataset)
            if is_new:
                state.inputs.like = probe.describe(self._reader().first_block(dataset)[0])
                state.targets = self._learn_targets(y, classes)
                self._note_trained_codes(dataset, is_first=True)
        return dataset, y

    def _note_trained_codes(self, rows: AnyDataset, is_first: bool) -> None:
        """Note which categories of a raw table occur in the training rows."""
        state = self._model_state
        if state.inputs.categories is not None:
            x, y = (self._reader().column(rows, index) for index in (FEATURES, TARGETS))
            state.inputs = state.inputs.trained_on(x, y, is_first)

    def _check_values(self, X: Data, dataset: AnyDataset, is_new: bool) -> None:
        """Refuse training values that would reach the built model with their meaning lost."""
        inputs = self._model_state.inputs
        if not is_new and inputs.categories is not None and not isinstance(X, dict):
            tables.check_known(X, inputs.categories)
        if isinstance(dataset, Rows):
            rounding.check_ids(inputs, self.module_, dataset.X)
            if is_new:
                rounding.check_spread(inputs, dataset.X)

    def _read(
        self, X: Data, y: Data | None, weight: Data | None, is_new: bool = False, suffix: str = ""
    ) -> AnyDataset:
        """Return a dataset of checked data. Errors add `suffix` to the names of arguments."""
        if (dataset := as_dataset(X)) is not None:
            if not self._reader().has_own_targets(dataset, y, weight, suffix):
                self._check_y(None)
            return dataset
        inputs = self._model_state.inputs
        features = inputs.learn(self, X, y) if is_new else self._check_X(X, "X" + suffix)
        inputs.check_frames(y, "y" + suffix)
        targets = self._check_y(y)
        arrays.count_rows(**{"X" + suffix: features, "y" + suffix: targets})
        if weight is not None:
            name = "sample_weight" + suffix
            weight = arrays.check_sample_weights(weight, targets, features, name)
        return self._dataset(features, targets, weight)

    def _check_X(self, X: Data, name: str = "X") -> Any:
        return self._model_state.inputs.check(self, X, name, running_fit(self) is not None)

    def _dataset(self, X: Arrays, y: Arrays | None, weight: np.ndarray | None) -> AnyDataset:
        if self.dataset is Dataset and not self.get_params_for("dataset"):
            return Rows(X, y, weight)
        if weight is not None:
            raise ValueError(
                "sample_weight cannot be combined with a custom `dataset`. Let the dataset give "
                "(x, y, sample_weight)."
            )
        return super().get_dataset(X, y)

    def get_dataset(self, X: Data, y: Data | None = None) -> AnyDataset:
        """Return a torch dataset of checked data.

        Parameters
        ----------
        X, y
            As in `fit`. X must have the features that the model was built for.

        Returns
        -------
        torch.utils.data.Dataset
        """
        if (dataset := as_dataset(X)) is not None:
            return dataset
        return self._dataset(self._check_X(X), None if y is None else self._check_y(y), None)

    def get_split_datasets(self, X: Data, y: Data | None = None, **fit_params: Any) -> Split:
        """Split data as `train_split` says.

        Parameters
        ----------
        X, y
            As in `fit`.
        **fit_params
            Arguments for a splitter, such as `groups`.

        Returns
        -------
        dataset_train : torch.utils.data.Dataset
        dataset_valid : torch.utils.data.Dataset or None
        """
        dataset, targets = self.get_dataset(X, y), self._model_state.targets
        is_labels = isinstance(targets, Labels) and not (
            targets.indicator_dtype or targets.positions
        )
        strata = functools.partial(self._reader().column, dataset, TARGETS) if is_labels else None
        is_needed = bool(self._needing_validation())
        return split.split_dataset(dataset, y, self.train_split, is_needed, strata, fit_params)

    def _split(self, data: AnyDataset, y: Data, valid: Given, groups: Params, seed: int) -> Split:
        """Return the training and the validation dataset of a fit, which may have `X_val`."""
        split.check_validation_data(valid, self.train_split, groups)
        with seeded(seed, Stream.SPLIT):
            if valid[0] is None:
                train, held_out = self.get_split_datasets(data, y, **groups)
                if held_out is None and (names := self._needing_validation()):
                    raise ValueError(
                        f"The callback {names[0]} needs validation scores, but train_split="
                        f"{self.train_split!r} gives none. Use train_split='auto', or pass X_val."
                    )
                as_part = functools.partial(
                    split.as_part, dataset=data, train_split=self.train_split
                )
                return as_part(train), as_part(held_out)
            held_out, targets = self._read(*valid, suffix="_val"), self._model_state.targets
            reproduces_x = isinstance(targets, Reconstruction)
            if (y_val := self._targets_for_fitting(held_out)) is not None:
                targets.check(y_val)
            elif self._reader().first_block(data)[TARGETS] is not None and not reproduces_x:
                raise ValueError("X_val needs y_val, since the net trains on y.")
            if isinstance(data, Rows) and isinstance(held_out, Rows):
                scales.check_same_scale(data.X, held_out.X, "X")
                if isinstance(targets, Values) and not reproduces_x:
                    scales.check_same_scale(data.y, held_out.y, "y")
        return data, held_out

    def _needing_validation(self) -> list[str]:
        """Return the names of the user's callbacks that need validation scores."""
        defaults = dict(self._default_callbacks)
        callbacks = {name: each for name, each in self.callbacks_ if name not in defaults}
        return validation.callbacks_needing(self._adapter(), callbacks)

    def get_iterator(self, dataset: AnyDataset, training: bool = False) -> Loader:
        """Return the batches of a dataset, with encoded targets and rescaled weights.

        Parameters
        ----------
        dataset : torch.utils.data.Dataset
            The rows to load.
        training : bool, default=False
            Whether to use `iterator_train` rather than `iterator_valid`.

        Returns
        -------
        iterable of (x, y)
            x is on the net's device, and y is in the user's own labels.
        """
        fit = running_fit(self)
        is_constant = fit is not None and not fit.hooks.may_change_data()
        loader = self._feeder().loader(dataset, training, is_constant)
        if skorch_compat.is_loss_scoring():
            return Loader(lambda: (Batch(each[0], each.target) for each in loader), loader.count)
        return loader

    # One batch

    def train_step_single(self, batch: object, **fit_params: Any) -> Step:
        """Compute the loss of one batch, and add its gradient to the weights'.

        Parameters
        ----------
        batch : tuple
            A batch from `get_iterator`, or (x, y) or (x, y, sample_weight).
        **fit_params
            Keyword arguments for the model's `call`.

        Returns
        -------
        dict
            The batch's "loss", and the model's output as "y_pred".
        """
        fit = self._context()
        with loss.weighing(fit.setup, batch, training=True) as converted:
            return fit.engine.train_step(converted, fit_params)

    def validation_step(self, batch: object, **fit_params: Any) -> Step:
        """Compute the loss of one validation batch.

        Parameters
        ----------
        batch, **fit_params
            As in `train_step_single`.

        Returns
        -------
        dict
            The batch's "loss", and the model's output as "y_pred".
        """
        fit = self._context()
        with loss.weighing(fit.setup, batch, training=False) as converted:
            return fit.engine.eval_step(converted, fit_params)

    def infer(self, x: Any, **fit_params: Any) -> Any:
        """Run the model on one batch.

        Parameters
        ----------
        x : tensor, or list or dict of tensors
            The features.
        **fit_params
            Keyword arguments for the model's `call`.

        Returns
        -------
        tensor, or list or dict of tensors
        """
        return probe.call(self.module_, x, self._model_state.training, **fit_params)

    def get_loss(self, y_pred: Any, y_true: Any, X: Any = None, training: bool = False) -> Any:
        """Return the loss of one batch, with its sample weights and the model's penalties.

        Parameters
        ----------
        y_pred : tensor, or list or dict of tensors
            The model's output.
        y_true : tensors or arrays
            Arrays are taken for the user's own labels, and are encoded first.
        X : tensor, or list or dict of tensors, default=None
            The features, for a model that has its own `compute_loss`.
        training : bool, default=False
            Whether it is a training batch.

        Returns
        -------
        torch.Tensor
        """
        if any(isinstance(each, np.ndarray) for each in arrays.leaves(y_true)):
            y_true = self._feeder().target(X, y_true)
        fit, state = running_fit(self), self._model_state
        weight = loss.weight_in_step(state, fit.progress.window if fit else None)
        batch = Batch(X, None, y_true, weight)
        return loss.batch_loss(self, state.targets, batch, y_pred, training)

    def _set_training(self, training: bool = True) -> None:
        # Keras's layers go by an argument; torch's flag is for custom code, as in Keras's `fit`.
        self._model_state.training = training
        if self.module_.training != training:
            self.module_.train(training)
        for name in (*self._modules[1:], *self._criteria):
            if isinstance(part := getattr(self, name + "_", None), torch.nn.Module):
                part.train(training)

    def _step_optimizer(self, step_fn: update.Closure | None) -> None:
        super()._step_optimizer(step_fn)
        # A Keras optimizer applies the constraints itself.
        if not isinstance(self.optimizer_, KerasOptimizer) and self._context().guard.is_constrained:
            trained = variables.learnable(self.module_).values()
            with torch.no_grad():
                variables.apply_constraints(v for v in trained if v.value.grad is not None)

    # Predicting

    def predict(self, X: Data) -> Any:
        """Return the model's output for each row, after `predict_nonlinearity`.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.

        Returns
        -------
        ndarray, or list or dict of ndarrays
        """
        nonlinearity = self._get_predict_nonlinearity()
        return to_numpy(nonlinearity(self.forward(X)))

    def predict_proba(self, X: Data) -> Any:
        """Return the same as `predict`, as a skorch `NeuralNet` does.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.

        Returns
        -------
        ndarray, or list or dict of ndarrays
        """
        return KerasNet.predict(self, X)

    def evaluate(self, X: Data, y: Data | None = None, sample_weight: Data | None = None) -> Params:
        """Return the loss and the metrics, as a fit computes them for validation rows.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        dict
            The "loss", and each metric under Keras's name for it.
        """
        adapter = self._ready_to_predict()
        if running_fit(self) is None:
            self._note_model()
            self._update_loss()
        with seeded(0):
            dataset = self._read(X, y, sample_weight)
            if (targets := self._targets_for_fitting(dataset)) is not None:
                self._check_targets(dataset, targets)
            batches = self.get_iterator(dataset, training=False)
        with replaced(self, unwrap_after_train=False):  # Validation is in the precision of a fit.
            context = self._new_context(is_fit=False)
        engine = CustomStepEngine if adapter.has_own("test_step") else EagerEngine
        return evaluation.evaluate(context, engine(context.setup), batches)

    def forward(self, X: Data, training: bool = False, device: Device = "cpu") -> Any:
        """Return the model's raw output for all rows.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.
        training : bool, default=False
            Whether to run in training mode, as for Monte Carlo dropout. That changes no weight
            and no running statistic.
        device : str or torch.device, default="cpu"
            Where to gather the output.

        Returns
        -------
        tensor, or list or dict of tensors
        """
        batches = self.forward_iter(X, training=training, device=device)
        return arrays.map_arrays(lambda *parts: torch.cat(parts), *batches)

    def forward_iter(
        self, X: Data, training: bool = False, device: Device = "cpu"
    ) -> Iterator[Any]:
        """Compute the model's raw output batch by batch, in the order of the rows.

        Parameters
        ----------
        X, training, device
            As in `forward`.

        Yields
        ------
        tensor, or list or dict of tensors
            The output for one batch.
        """
        adapter = self._ready_to_predict()

        def step(batch: Batch) -> Any:
            return to_device(self.evaluation_step(batch, training=training), device)

        if predictor.is_one_batch(adapter, X):
            yield step(self._feeder().features(self._check_X(X).copy()))
        else:
            batches = self._prediction_batches(X)
            if isinstance(batches, Loader):
                yield from predictor.outputs(adapter, batches, step, may_join=not training)
            else:
                yield from map(step, batches)

    def _prediction_batches(self, X: Data) -> Iterable[Any]:
        dataset = self.get_dataset(X)
        if not self._adapter().overridden(["get_iterator"]):
            return self._feeder().prediction_loader(dataset)
        for name in ("shuffle", "drop_last", "sampler"):
            if self.get_params_for("iterator_valid").get(name):
                raise ValueError(
                    f"{type(self).__name__} predicts through its own get_iterator, so "
                    f"iterator_valid__{name} would reorder or drop rows. Remove it."
                )
        return self.get_iterator(dataset, training=False)

    def _truth_and_prediction(self, X: Data, y: Data, weight: Data | None) -> tuple[Any, Any]:
        """Return the checked targets and the predictions that `score` compares."""
        self.check_is_fitted()
        self._model_state.inputs.check_frames(y, "y")
        truth = self._check_y(y)
        return truth_and_prediction(self._reader(), self.predict, X, truth, weight is not None)

    def evaluation_step(self, batch: Any, training: bool = False) -> Any:
        """Return the model's raw output for one batch.

        Parameters
        ----------
        batch : tuple
            The features, and targets that are not used.
        training : bool, default=False
            As in `forward`.

        Returns
        -------
        tensor, or list or dict of tensors
        """
        adapter, fit = self._adapter(), running_fit(self)
        x = (batch if isinstance(batch, Batch) else adapter.as_batch(batch[:1]))[0]
        return predictor.predict(adapter, x, training, fit.precision if fit else None)

    def _ready_to_predict(self) -> KerasAdapter:
        self.check_is_fitted()
        adapter = self._adapter()
        if running_fit(self) is None:
            Settings(adapter).place()
        return adapter

    def _get_predict_nonlinearity(self) -> Callable[[Any], Any]:
        self.check_is_fitted()
        if isinstance(self.predict_nonlinearity, str) and self.predict_nonlinearity == "auto":
            return self._auto_nonlinearity
        return super()._get_predict_nonlinearity()

    def check_is_fitted(
        self, attributes: list[str] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        """Raise skorch's `NotInitializedError` unless the net has a model.

        Parameters
        ----------
        attributes : list of str or None, default=None
            Attributes to look for instead.
        *args, **kwargs
            Passed to scikit-learn's `check_is_fitted`.
        """
        if attributes is not None or "module_" not in self.__dict__:
            super().check_is_fitted(attributes, *args, **kwargs)

    # Building

    def initialize(self, X: Data | None = None, y: Data | None = None) -> Self:
        """Build the model, its loss and its optimizer, without training.

        Parameters
        ----------
        X, y : as in `fit`, default=None
            Data to build the model for. Without them, it is built for the data of the last fit, or
            for the input shape that it declares.

        Returns
        -------
        self
        """
        state = self._model_state
        with self._rollback():
            if X is not None:
                self._examine((X, y, None), None, is_new=True)
            elif state.targets is None:
                state.targets = self._learn_targets(None, None)
            self._validate_params()
            state.outdated = state.overruled = frozenset()
            self.initialized_ = False
            for name in ("engine_", "engine_reason_"):
                self.__dict__.pop(name, None)
            return super().initialize()

    @classmethod
    def from_keras(
        cls,
        model_or_path: keras.Model | PathLike,
        *,
        classes: Data | None = None,
        max_memory: int | str | dict[int | str, int | str] | None = None,
        offload_folder: PathLike | None = None,
        **params: Any,
    ) -> Self:
        """Wrap a trained model or a `.keras` file, to predict at once or to go on training it.

        `partial_fit` fine-tunes the model, with the state of its optimizer unless `optimizer` is
        given. `fit` and each fold of a search start from its weights, with a new optimizer.

        Parameters
        ----------
        model_or_path : keras.Model, str or path-like
            A model is copied. Load a file with custom classes yourself, and pass the model.
        classes : array-like or None, default=None
            For a classifier, the label of each output unit, in the model's order; for a single
            unit, the labels of 0 and 1. None numbers them.
        max_memory : int, str, dict or None, default=None
            How much RAM the weights of a file may take, as bytes or as in "2GB"; or how much of
            each device, as in `{0: "10GB", "cpu": "30GB"}`. The rest stay on disk.
        offload_folder : str, path-like or None, default=None
            Where on disk. None takes the system's temporary directory. With this or `max_memory`
            the net can only predict.
        **params
            Parameters of the net.

        Returns
        -------
        KerasNet
            A fitted net of the class that this is called on.
        """
        model = components.load_trained(model_or_path, max_memory, offload_folder)
        net = cls(model, **params)
        net._model_state.targets = net._trained_targets(classes)
        like = net.initialize()._model_state.inputs.like
        net._model_state.is_new = False
        if isinstance(like, np.ndarray) and like.ndim > 1 and not takes_any_length(net.module_):
            net.n_features_in_ = like.shape[1]
        trained = getattr(model, "optimizer", None)
        if net.optimizer is None and trained is not None and trained.built:
            net.optimizer_.take_over(trained, model)
        return net

    def initialize_module(self) -> Self:
        """Build the model as `module_`.

        Returns
        -------
        self
        """
        self.module_ = components.make_module(self._adapter())
        return self

    def _initialize_module(self, reason: str | None = None) -> Self:
        # Copied so that a rollback can restore the targets of the last fit.
        self._model_state.targets = copy.copy(self._model_state.targets)
        with self._current_init_context("module"):
            self.initialize_module()
        with adapting.provisional(self.module_):
            self._bind_targets(*components.examine_module(self._adapter()))
        return self

    def initialize_criterion(self) -> Self:
        """Choose the loss and the metrics: the given, else the compiled, else the default.

        Returns
        -------
        self
        """
        self.criterion_ = components.make_criterion(self._adapter())
        return self

    def initialize_optimizer(self, triggered_directly: object = None) -> Self:
        """Choose the optimizer: the given, else the compiled, else Keras's Adam.

        Parameters
        ----------
        triggered_directly : object, default=None
            Not used; skorch has deprecated it.

        Returns
        -------
        self
        """
        self.optimizer_ = components.make_optimizer(self._adapter())
        return self

    def initialize_history(self) -> Self:
        """Start a new history. That of an earlier fit stays with whoever holds it.

        Returns
        -------
        self
        """
        if type(self.history_) is History and self.history_:
            self.history_ = None
        return super().initialize_history()

    def _yield_callbacks(self) -> Iterator[tuple[str, Callback, bool]]:
        for name, callback, named_by_user in super()._yield_callbacks():
            yield name, bridged(callback), named_by_user

    def torch_compile(self, module: torch.nn.Module, name: str) -> torch.nn.Module:
        """Leave a module uncompiled, since `compile` applies to the traced step.

        Parameters
        ----------
        module : torch.nn.Module
            A module or criterion of the net.
        name : str
            Its name there.

        Returns
        -------
        torch.nn.Module
            The same module.
        """
        return module

    def get_all_learnable_params(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Go through the weights that train unless they are frozen.

        Yields
        ------
        name : str
            For a weight of the model, "layer/variable".
        parameter : torch.Tensor
        """
        for name, variable in variables.learnable(self.module_).items():
            yield name, variable.value
        yield from self._adapter().torch_params()

    # Changing parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A fitted net predicts as before until it is trained again.

        Then a new `module` or `module__*` starts from new weights, and a new optimizer or
        criterion keeps them. `lr` and an optimizer's numeric settings also keep its state.

        Parameters
        ----------
        **params
            The new values.

        Returns
        -------
        self
        """
        names = self._get_param_names()
        for name in (name for name in params if name not in names and "__" not in name):
            raise parameters.invalid_parameter(self, name, names, self._params_to_validate)
        self._note_model()  # An earlier `module_.compile` must not win over these.
        changes.set_params(self._adapter(), params, running_fit(self) is not None)
        return self

    def _note_model(self) -> None:
        """Take note of what the user has done to `module_` itself. This never raises."""
        # A net that is trimmed for prediction has no optimizer.
        if (
            self.initialized_
            and self.optimizer_ is not None
            and changes.note_model(self._adapter())
        ):
            self._forget_schedules()

    def _follow_layers(self) -> None:
        """Match the targets to the model's output again, if the user has replaced a layer."""
        state = self._model_state
        if not state.structure.has_layers_of(self.module_):
            self._note_model()
        if "layers" not in state.outdated:
            return
        state.targets = copy.copy(state.targets)  # A rollback restores the former.
        self._bind_targets(*components.try_module(self._adapter()))
        has_default_loss = self.criterion is None and state.compiled_with.get("loss") is None
        follow_up = "criterion" if has_default_loss else "compilation"
        state.outdated = (state.outdated - {"layers"}) | {follow_up}

    def _update_loss(self) -> None:
        """Catch up with all changes to the model's output, its loss and its metrics."""
        adapter, state = self._adapter(), self._model_state
        self._follow_layers()
        if "criterion" in state.outdated:
            with self._current_init_context("criterion"):
                self.initialize_criterion()
            if adapter.torch_params():
                state.outdated |= {"optimizer"}
        elif "metrics" in state.outdated:
            compiling.recompile(self.module_, **components.make_metrics(adapter))
        if "compilation" in state.outdated:
            changes.fit_targets_to_compilation(adapter)
        state.outdated -= {"criterion", "metrics", "compilation"}

    def _update_components(self) -> bool:
        """Catch up with `set_params` and with changes to the model. Tell whether steps change."""
        adapter, state, in_fit = self._adapter(), self._model_state, running_fit(self) is not None
        self._note_model()
        has_changed = bool(state.outdated - {"callbacks"})
        if "callbacks" in state.outdated and not in_fit:
            self._initialize_callbacks()
        self._update_loss()

        if optimizer_changes := state.outdated & changes.OPTIMIZER_CHANGES:
            old_optimizer = self.optimizer_
            with self._current_init_context("optimizer"):
                self.initialize_optimizer()
            changes.carry_over(old_optimizer, self.optimizer_, optimizer_changes)
            self._forget_schedules()
        if in_fit:
            changes.check_schedules(self)

        if has_changed and self._net_state.placed_on is not None:
            adapter.move_to(self._net_state.placed_on)
            adapter.move_training_state()
        state.outdated &= {"callbacks"} if in_fit else set()
        return has_changed

    def _validate_params(self) -> None:
        parameters.check_parameters(self, self._get_param_names(), self._params_to_validate)
        check_distribution(self.distribution)
        super()._validate_params()

    def _get_params_callbacks(self, deep: bool = True) -> Params:
        return {}  # skorch lists the default callbacks, which `set_params` would then pin.

    # Copying and storing

    def _shared_with_clones(self) -> list[object]:
        return sharing.kept_by_clones(self)

    def _whole_adapter(self) -> Any:
        if running_fit(self) is None:
            self._note_model()
        return super()._whole_adapter()

    def state_dict(self) -> Params:
        """Return a copy of all that the next epoch depends on.

        Returns
        -------
        dict
            Weights, optimizer state, history, seed and what the callbacks have learnt, as numbers,
            strings, containers and CPU tensors.
        """
        self.check_is_fitted()
        offload.refuse(self.module, "saved or loaded")
        if running_fit(self) is None and "module" not in self._model_state.outdated:
            self._update_components()  # The next epoch would begin with that.
        return super().state_dict()

    def __getstate__(self) -> Params:
        offload.refuse(self.module, "pickled or copied")
        self._note_model()
        return keras_state.encode(self._whole_adapter(), running_fit(self) is not None)

    def __setstate__(self, state: Params) -> None:
        with keras_compat.without_distribution():
            super().__setstate__(state)
            self._model_state, torch_optimizer = keras_state.unpack(self.__dict__)
            if self.initialized_:
                self.callbacks_ = [(name, bridged(each)) for name, each in self.callbacks_]
            is_outdated = self._model_state.outdated & changes.OPTIMIZER_CHANGES
            if torch_optimizer is not None and not is_outdated:
                with seeded(0), keras.device("cpu"), self._current_init_context("optimizer"):
                    self.initialize_optimizer()
                self.optimizer_.load_state_dict(torch_optimizer)

    def _build_for(self, state: Params) -> None:
        keras_state.check_task(state, self._task)
        if running_fit(self) is None:
            keras_state.adopt_data(self._adapter(), state)
            compiled = state["keras"].get("compiled", {})
            with compilation.without_options(
                self, [name for name in compiled if compiled[name]["config"]]
            ):
                self.initialize()
            arguments = compilation.arguments_from(compiled, self.module_)
            if arguments:
                keras.Model.compile(self.module_, **{"optimizer": None, **arguments})
                self._update_components()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = bool(self.allow_nan)
        return tags

    # The collaborators

    def _adapter(self) -> KerasAdapter:
        own = {"model_state": self._model_state, "feeder": self._feeder, "task": self._task}
        return self._make_adapter(KerasAdapter, stock=(KerasNet,), **own)

    def _new_context(self, is_fit: bool) -> FitContext:
        # Inside `vectorized`, the logs of all fits would be interleaved.
        return FitContext(self._adapter(), EagerEngine, is_fit, SearchTask.current() is not None)

    def _reader(self) -> Reader:
        return Reader(self, self._is_in_group(), self._model_state.peers)

    @contextmanager
    def _reading_together(self, X: Data) -> Iterator[None]:
        """Span code that all processes run, so that they can share a pass over a dataset."""
        scope = nullcontext() if as_dataset(X) is None else shared_reading(self)
        with scope as peers, replaced(self._model_state, peers=peers):
            yield

    def _feeder(self) -> Feeder:
        state, device = self._model_state, self._net_state.placed_on or CPU
        return Feeder(self._reader(), state.inputs, state.targets, device, self._class_weighting())

    # What the classifier, the regressor and the transformer override

    def _check_y(self, y: Data | None) -> Any:
        """Return y as checked arrays."""
        return None if y is None else arrays.check_targets(y, "y", self.allow_nan)

    def _require_y(self, y: Data | None) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def _targets_for_fitting(self, dataset: AnyDataset) -> Any:
        """Return as many of a dataset's targets as it takes to know what they are like."""
        return self._reader().first_block(dataset)[TARGETS]

    def _learn_targets(self, y: Any, classes: Data | None) -> Targets:
        """Return the targets of a new model. `y` is None where there are no data."""
        return Values(probe.describe(y), columns=self._model_state.inputs.frames.get("y"))

    def _trained_targets(self, classes: Data | None) -> Targets:
        """Return the targets of a model that `from_keras` is given."""
        if classes is not None:
            raise ValueError(f"classes has no meaning for a {type(self).__name__}.")
        return self._learn_targets(None, None)

    def _bind_targets(self, x: Nested[torch.Tensor], y_pred: Any) -> None:
        """Match the targets to a new model, given its output for some made-up rows."""
        self._model_state.targets.bind(self.module_, x, y_pred)

    def _check_targets(self, dataset: AnyDataset, y: Arrays) -> None:
        """Refuse a dataset, whose targets are like `y`, if the built net cannot train on it."""
        targets = self._model_state.targets
        targets.check(y)
        if self.allow_nan and isinstance(targets, Values):
            self._check_missing_targets(dataset, targets)

    def _check_missing_targets(self, dataset: AnyDataset, targets: Values) -> None:
        given = self._adapter().compiled_metrics()
        if not metrics.described(given):
            return
        y = self._reader().column(dataset, TARGETS)
        if any(np.isnan(array).any() for array in arrays.leaves(y)):
            n_targets = y[0].size if isinstance(targets, Regression) else None
            metrics.check_for_missing_targets(given, n_targets)

    def _check_classes(self, classes: Data | None) -> None:
        """Refuse `classes` in a later `partial_fit` if they are not the net's."""

    def _class_weighting(self) -> ClassWeighting | None:
        """Return what makes the weights of the classes, if the net has any."""
        return None

    def _auto_nonlinearity(self, y_pred: Any) -> Any:
        """Apply what `predict_nonlinearity="auto"` stands for."""
        return y_pred
