"""`KerasNet`: any Keras model as a scikit-learn estimator.

It trains through `AccelerateMixin._run_fit`. What it adds to that is in `_prepare_fit`, which
builds the model for the data, and in `_choose_engines`. docs/architecture.md has the map.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial
from operator import attrgetter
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
from skorch.utils import to_device
from torch.utils.data import DataLoader

from ._callbacks import sharing, validation
from ._callbacks.kept_schedules import keeping_schedules
from ._callbacks.keras_bridge import bridged
from ._compat import keras as keras_compat
from ._compat import skorch as skorch_compat
from ._data import (
    Batch,
    Loader,
    Rows,
    arrays,
    as_dataset,
    fit_checks,
    replacements,
    rounding,
    scoring,
    split,
    streams,
    text,
)
from ._data.feeder import ClassWeighting, Feeder
from ._data.inputs import InputSpec, forget_features, takes_any_length, takes_categories
from ._data.maker import DatasetMaker, FitArguments, Given, sort_arguments, users_datasets
from ._data.reader import FEATURES, TARGETS, Reader
from ._distributed.group import Group, find_group
from ._distributed.keras_replica import KerasReplica
from ._distributed.sharded.plan import check_distribution, may_shard
from ._distributed.workers.caller import needs_workers
from ._engines.base import Engines
from ._engines.custom_step import CustomStepEngine
from ._engines.eager import EagerEngine
from ._engines.select import make_engines
from ._fit import evaluation
from ._fit.arguments import FitCall, FitData, without_loop_arguments
from ._fit.methods import Closure
from ._fit.plan import FitPlan
from ._fit.precision import Precision
from ._fit.progress import Progress
from ._fit.running import RunningFit
from ._fit.summary import Facts
from ._keras import (
    adapting,
    batch_step,
    changes,
    compiling,
    components,
    derived_params,
    disk_weights,
    offload,
    parameters,
    prediction,
    probe,
    sources,
    variables,
)
from ._keras.batch_loss import batch_loss, batch_of_loop, weight_in_step
from ._keras.building import ModelRecipe
from ._keras.model import FittedKerasModel
from ._keras.optimizer import KerasOptimizer
from ._keras.plan import plan_engine, plan_sharding
from ._keras.porting import (
    explains_keras_arguments,
    explains_missing_module,
    explains_old_attributes,
)
from ._keras.rebuilding import Rebuilder
from ._storage import keras_pickles
from ._storage.keras_model import compilation
from ._storage.stored_keras_model import StoredKerasModel
from ._targets import Labels, Targets, Values
from ._tracing import predictor
from ._tracing.stacking.schedule import SearchTask
from ._utils import disk
from ._utils.devices import CPU, resolved
from ._utils.files import PathLike
from ._utils.history import AdvisingHistory, history_class, restore_advice
from ._utils.modules import replaced
from ._utils.overrides import overrides
from ._utils.seeding import Stream, seeded
from ._utils.types import AnyDataset, Arrays, Data, Device, Nested, Params, Split, Step
from .mixin import AccelerateMixin

_prediction_methods = attrgetter(*prediction.METHODS)


@explains_old_attributes
class KerasNet(AccelerateMixin, NeuralNet):
    """A Keras model as a scikit-learn estimator: `AccelerateMixin` on a skorch `NeuralNet`.

    It hands X and y to the model and its loss as they are, and predicts the model's output. For
    the usual tasks see `KerasClassifier`, `KerasRegressor` and `KerasTransformer`.

    Parameters
    ----------
    module : callable, keras.Model subclass or keras.Model
        A function or class is called with the `module__*` parameters, and with `input_shape`,
        `target_shape`, `n_features_in`, `n_outputs`, `n_classes` and `n_categories` where it names
        them. The last asks for a raw table as numbers and codes. A model is copied.
    criterion : str, class, instance, function or None, default=None
        A Keras loss by name, class, instance or function, or a torch criterion as a class or
        instance. None takes the compiled one, else the task's default. The model's penalties and
        constraints hold with torch's criteria and optimizers too.
    optimizer : str, class, instance or None, default=None
        A Keras optimizer by name, class or instance, or a torch optimizer class. None takes the
        compiled one, else Adam. For different settings on different weights, use Keras's
        `MultiOptimizer`, or `optimizer__param_groups` with a torch optimizer and names such as
        "hidden/kernel".
    lr : float, Keras schedule or None, default=None
        None leaves the optimizer's own learning rate. Give this or `optimizer__learning_rate`, not
        both.
    metrics : list or None, default=None
        Keras metrics for `history`. None takes the compiled ones.
    max_epochs : int, default=10
    batch_size : int, default=128
        -1 takes all rows.
    train_split : "auto", None, float, splitter or callable, default="auto"
        "auto" holds out 20% of the rows if a callback needs validation scores, else none. Of a
        scikit-learn splitter, the last split is used. A fraction holds out a seeded sample, which
        is stratified for classes. A skorch splitter works too. An `iterator_train__sampler` numbers
        the rows of X, and any validation row that it draws is skipped.
    allow_nan : bool or "X", default=False
        Whether X and a numeric y may have NaN, for a model or a loss that handles it. "X" allows it
        in the features alone. The hidden values of a masked array count as NaN. With NaN in y, a
        Keras metric that cannot leave it out is refused.
    callbacks : list or None, default=None
        skorch and Keras callbacks.
    engine : {"auto", "eager", "traced"}, default="auto"
        "eager" runs the model's Python on every batch. "traced" replays a recording of it, or
        raises if that could change the result. "auto" traces where that is safe and pays. Keras's
        `jit_compile` and `steps_per_execution` have no effect.
    compile : bool, default=False
        Apply `torch.compile` to the traced step. As with "traced", `fit` raises if the step cannot
        be recorded. `compile__*` options go to `torch.compile`; a small step on a CPU is fastest
        without any.
    distribution : "fsdp", keras.distribution object, callable or None, default=None
        Shards the weights among the processes of a fit: layer by layer with FSDP, or by the layouts
        of a `ModelParallel`. A function is called in each process, and returns one of those. None
        takes that of `keras.distribution.set_distribution` or the accelerator. Pass the object
        itself only under a launcher, or if it names its devices. Keras's `DataParallel` means
        ordinary data-parallel training.
    accelerator, device, mixed_precision, gradient_accumulation_steps, steps_per_epoch, \
num_processes, random_state, sync_batchnorm, unwrap_after_train
        See `AccelerateMixin`.
    iterator_train
        As in `skorch.NeuralNet`, except that training rows are shuffled by default.
    dataset : callable, default=skorch.dataset.Dataset
        Is called with X, y and the `dataset__*` parameters, and returns a dataset. For a
        prediction, y is None. Features reach it as checked arrays. File names, a frame that has
        them, or one column of ids reach it as they are, so that it can read the rows when they are
        needed. It must then give one row for each name, in their order, and y unchanged unless y
        names the targets. To check the order, a prediction calls it twice.
    verbose : int, default=1
        Print a line for each epoch. In a terminal or a notebook, an epoch of over two seconds also
        shows a bar with the mean loss of the last 50 batches. 0 is silent.
    iterator_valid, predict_nonlinearity, warm_start, use_caching, torch_load_kwargs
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
    categories_ : dict
        For a raw table, the values of each text or categorical column.

    Notes
    -----
    Importing a Keras estimator selects the torch backend, even if `KERAS_BACKEND` names another.
    Importing only the mixin does not.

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
    _is_built_for_data = True
    #: The processes that are now reading the data together, if any.
    _reading_peers: Group | None = None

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

    @explains_missing_module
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
        allow_nan: bool | str = False,
        callbacks: list[object] | str | None = None,
        engine: str = "auto",
        compile: bool = False,
        distribution: object = None,
        accelerator: Accelerator | None = None,
        device: Device | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
        steps_per_epoch: int | None = None,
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
        named = dict(locals())
        for name in ("self", "kwargs", "__class__", "module", "criterion"):
            del named[name]
        for name in ("metrics", "engine", "distribution", "allow_nan"):
            setattr(self, name, named.pop(name))
        super().__init__(module, criterion, **named, **kwargs)
        self._params_to_validate.discard("callbacks__print_log__sink")

        # skorch has set these to empty values, unless the user has passed one, such as a history.
        for name in ("history_", "initialized_", "virtual_params_"):
            value = self.__dict__[name]
            if not value and not isinstance(value, list):
                del self.__dict__[name]

    @property
    def categories_(self) -> dict[str | int, list[str]]:
        """The values of each text or categorical column, as text, in the order of codes from 1.

        The columns of an array are named by their positions.

        Notes
        -----
        Each `fit` learns the categories from the values, and from those that a column's dtype
        declares. `partial_fit` refuses an unknown category, so declare all of them in the first
        call.

        Code 0 means missing, blank or unknown. A code that no training row has had would meet
        untrained weights, so the model gets the code of the category with the most average targets
        instead.

        Spaces around a value do not count, and a value that is known only in another letter case
        gets that code. In `fit`, words such as "Male" and "male" become one category, with the most
        frequent spelling. Values that may be codes stay apart, with a warning: single letters,
        two-letter values with no longer word beside them, mixed case such as "AaBb", and the values
        of a categorical dtype.

        If a text column later comes as numbers, 2134 is taken for "02134", unless several
        categories have that value. A column that later comes as booleans, dates or several numbers
        is refused if no category has that form.
        """
        found = self._fitted_model.inputs.categories_by_column(self) if self.initialized_ else None
        if found is None:
            raise AttributeError(
                f"This {type(self).__name__} has no categories_, since it has not been fitted on "
                "a raw table."
            )
        return found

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
            The features. A dataset gives x, (x, y) or (x, y, sample_weight). A keras-hub task
            that has a preprocessor also takes a list of strings. File names need `dataset`.
        y : array-like, dict of arrays or None, default=None
            The targets. If a dataset has its own, y is not needed and must agree with them. If not,
            y and sample_weight are matched to its rows by position, so it must not shuffle.
        sample_weight : array-like of shape (n_samples,) or None, default=None
            Rescaled to a mean of 1 over the training rows. It may also have a value for each
            position of a sequence or an image, or be a dict by the names of the model's outputs.
            Each entry of a dict is rescaled by itself, and so are the weights of the validation
            rows.
        X_val, y_val, sample_weight_val : like X, y and sample_weight, default=None
            Validation data, in place of a split.
        **fit_params
            `groups` for the splitter, and keyword arguments for the model's `call`.

        Returns
        -------
        self

        Notes
        -----
        In a dict, a 1-D array becomes a column. A build function that treats `input_shape` as a
        dict gets a shape for each column of a frame. Sparse and memory-mapped arrays are read about
        500,000 values at a time.

        Without `steps_per_epoch`, a dataset must be readable more than once. If it gives the labels
        or the weights itself, finding the classes or the mean of the weights takes a pass. Its
        values are checked as they are read, so a NaN may be found only after some updates.

        A float32 input rounds values beyond 2**24. That is refused if the model uses them as ids,
        or if it moves the training values of a column by over 0.1% of their range. Pass ids beyond
        2**53 in a dict, not in a frame that also has float columns.

        `X_val` and `y_val` are refused as untransformed if most columns spread over five times the
        training range, lie twenty such ranges away, or are a hundred times too small. If the
        training rows are standardized or reach from 0 to 1, one such column is enough, or that only
        the validation values are round numbers. A dataset is not checked.

        A step that makes the loss, a weight, a running statistic or the optimizer's state infinite
        or NaN is undone, and its loss is recorded as NaN. `fit` then raises, unless a loss scaler
        has skipped the step or a callback such as `TerminateOnNaN` stops the fit first. A callback
        that raises `KeyboardInterrupt`, as skorch's `EarlyStopping` does, ends only its own fit.
        """
        return super().fit(
            X,
            y,
            sample_weight=sample_weight,
            X_val=X_val,
            y_val=y_val,
            sample_weight_val=sample_weight_val,
            **fit_params,
        )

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

        Notes
        -----
        Pass `epochs` to train for another number of epochs than `max_epochs`. An `LRScheduler` goes
        on where it stood.

        The optimizer keeps its state, and gains some for weights that you unfreeze or add. Changing
        `trainable` on a backbone that you have passed changes the net's copy too. If the build
        function has frozen that copy, unfreeze it through `module_`.

        `module_.compile` replaces the optimizer, and also the loss and the metrics if you pass
        them. A later `set_params` replaces only what it names. A new `fit` starts from the
        parameters.
        """
        return super().partial_fit(
            X,
            y,
            classes,
            sample_weight=sample_weight,
            X_val=X_val,
            y_val=y_val,
            sample_weight_val=sample_weight_val,
            **fit_params,
        )

    def _is_left_to_later_class(self, method: str) -> bool:
        return False  # Such a class would call skorch's version, which ignores X_val.

    def _prepare_fit(self, call: FitCall) -> FitData:
        """Check the data, build whatever is missing or outdated, and split off validation rows."""
        offload.refuse(self.module, "trained")
        self._validate_params()
        is_new = call.restart or not self.initialized_ or "module" in self._fitted_model.outdated
        arguments = sort_arguments(self._as_stream(call, is_new=is_new), call.y, call.fit_params)
        train = arguments.train

        with self._reading_together(train.X):
            dataset, targets = self._examine(train, call.classes, is_new=is_new)
        if is_new:
            self.initialize()
            # Only the model that has now been built can tokenize text.
            if text.is_text(train.X) and text.has_preprocessor(self.module_):
                dataset, targets = self._examine(train, call.classes, is_new=False)
        else:
            self._check_classes(call.classes)
            self._update_components()

        given_layers = [source.layer for source in self._fitted_model.sources]
        sharing.check_callbacks(self.__dict__, given_layers)
        self._check_training_data(train.X, dataset, targets, is_new=is_new)
        return self._fit_data(arguments, dataset)

    def _as_stream(self, call: FitCall, is_new: bool) -> Data:
        """Return X, as a dataset if it is endless data that only `steps_per_epoch` can take."""
        if self.steps_per_epoch is None:
            return call.X
        streams.check_validation_ends(call.fit_params["X_val"], X=call.X)
        return streams.for_training(
            call.X,
            self.steps_per_epoch,
            random_state=self.random_state,
            n_past_epochs=0 if is_new else len(self.history),
            has_workers=needs_workers(self.num_processes),
        )

    def _check_training_data(
        self, X: Data, dataset: AnyDataset, targets: Any, is_new: bool
    ) -> None:
        """Refuse features and targets that do not go with the built model."""
        model = self._fitted_model
        if targets is not None:
            self._check_targets(self._reader().rows_to_inspect(dataset), targets)
        if is_new:
            rounding.check_target_spread(model.inputs, model.targets, dataset, targets)
        if self._dataset_maker().has_features(X):
            fit_checks.check_values(X, dataset, model.inputs, self.module_, is_new=is_new)

    def _fit_data(self, arguments: FitArguments, dataset: AnyDataset) -> FitData:
        """Return what the epochs need, with the validation rows split off."""
        train, valid, groups, fit_params = arguments
        maker = self._dataset_maker()
        X, y = maker.for_callbacks(train, dataset)
        parameters.check_fit_params(
            fit_params,
            X,
            module=self.module_,
            net_params=self._get_param_names(),
            takes_any=bool(self._overridden(["infer", "train_step", "train_step_single"])),
        )

        # The split is made now, so that a bad one is refused before a callback has done anything.
        split_for_seed = cache(partial(self._split, dataset, y, valid, groups))
        with self._reading_together(train.X):
            kept, held_out = split_for_seed(self._settings_in_force().seed())
        fit_checks.check_scorers_get_y(self.callbacks_, self.use_caching, kept, held_out)

        X_val = held_out if maker.has_names(valid.X) else valid.X
        return FitData(
            X=X,
            y=y,
            fit_params=fit_params,
            given=((dataset, y, tuple(valid), groups), None, without_loop_arguments(fit_params)),
            datasets=partial(users_datasets, dataset, X_val=X_val),
            split=split_for_seed,
        )

    def _train_in_workers(self, call: FitCall) -> None:
        model = self._fitted_model
        if not callable(self.distribution):  # A function needs the workers' process group.
            # What cannot be sharded is refused before any worker has started.
            plan_sharding(self.__dict__, model, self.callbacks_, self.num_processes or 1)
        if self._may_keep_weights_on_disk() and disk.is_large_model(model.weights()):
            # The model is in memory if it was fitted without sharding, or has been unpickled.
            disk_weights.move_to_disk(disk_weights.all_tensors(self.module_))
        own_sources = model.sources  # The workers have only copies of the user's layers.
        super()._train_in_workers(call)
        model.sources = own_sources

    def _with_sharding(self, plan: FitPlan) -> FitPlan:
        model = self._fitted_model
        if plan.prepared_mode is None:
            sharding = plan_sharding(self.__dict__, model, self.callbacks_, plan.n_processes)
            plan = replace(plan, sharding=sharding) if plan.is_distributed else plan
        if plan.sharding is None:
            self._read_weights_into_memory()
        return plan

    def _read_weights_into_memory(self) -> None:
        """Take the weights off the disk, where an earlier, sharded fit may have left them."""
        if self._fitted_model.is_on_disk():
            disk_weights.move_to_memory(disk_weights.all_tensors(self.module_))

    def _may_keep_weights_on_disk(self) -> bool:
        return may_shard(self.__dict__)

    def _before_training(self, fit: RunningFit) -> None:
        """Let a new model learn its statistics and bin boundaries from the training rows alone."""
        assert fit.data is not None and fit.data.split is not None
        model = self._fitted_model
        train, _ = fit.data.split(fit.seed())
        train = self._reader().rows_to_inspect(train)
        self._note_trained_codes(train, is_first=model.is_new)
        if model.is_new:
            self.adapt_module(train)
        model.is_new = False

    def adapt_module(self, dataset: AnyDataset) -> None:
        """Let a new model learn its scaling from the training rows, before its first step.

        This adapts `Normalization` and `Discretization` layers. Override it to set other variables
        from the data, such as a layer of your own or the scale of the target.

        Parameters
        ----------
        dataset : torch.utils.data.Dataset
            The training rows, without the validation rows. `get_iterator` gives their batches.

        Notes
        -----
        A layer sees what reaches it from the training rows, without NaN and masked steps. A
        constant column gets the scale 1. That takes one pass over the data, and one more for a
        layer that comes after another.

        A layer that already has values is left alone, and so is a `Normalization` that is frozen or
        has `invert=True`. A model from `from_keras` or `load_params` is not adapted when you train
        it further.
        """
        if adapting.unadapted(self.module_):
            self._set_training(False)
            load_batches = partial(self._feeder().prediction_loader, dataset)
            components.adapt_layers(self._fitted_model, load_batches)

    def _datasets_of_fit(
        self, fit: RunningFit, X: Data, y: Data | None, fit_params: Params
    ) -> Split:
        if fit.data is None or fit.data.split is None:  # The user has called `fit_loop` directly.
            return self.get_split_datasets(X, y)
        return fit.data.split(fit.seed())

    def _batches_of_fit(
        self, X: Data, train: AnyDataset, valid: AnyDataset | None
    ) -> tuple[Iterable[Any], Iterable[Any] | None]:
        with self._reading_together(X):
            return super()._batches_of_fit(X, train, valid)

    @contextmanager
    def _around_epochs(self, fit: RunningFit) -> Iterator[None]:
        """Note how the epochs have run, and finish the model, also after an early stop."""
        try:
            yield
        finally:
            assert fit.engines is not None
            self.engine_, self.engine_reason_ = fit.engines.train.outcome
            if fit.search is not None:
                fit.search.count(self.engine_, self.engine_reason_)
            self._set_training(False)
            has_trained = fit.progress.n_updates or fit.progress.resumed_epochs
            if has_trained and not fit.progress.weights_are_lost:
                self._finish_training()

    def _finish_training(self) -> None:
        components.finish_training(self.module_)

    def _choose_engines(
        self, fit: RunningFit, train_batches: Iterable[Any], options: Params, plan: FitPlan
    ) -> tuple[FitPlan, Engines]:
        # A callback may have set `compile` since the plan was made.
        plan = replace(
            plan, compile_options=self._settings_in_force().compile_options(self.__dict__)
        )
        plan = plan_engine(
            plan,
            self.__dict__,
            self._fitted_model,
            self.callbacks_,
            batches=train_batches,
            epochs=fit.progress.epochs,
            call_options=options,
            in_search=fit.search is not None,
        )
        engines = make_engines(
            plan,
            make_engine=partial(self._plain_engine, plan, fit.precision, fit.progress),
            loop_methods=fit.methods,
            options=options,
            why_not_interleaved=lambda: sharing.why_not_interleaved(self.__dict__),
        )
        return plan, engines

    def _plain_engine(
        self,
        plan: FitPlan,
        precision: Precision,
        progress: Progress,
        cls: Callable[..., EagerEngine] = EagerEngine,
    ) -> EagerEngine:
        return cls(
            plan=plan,
            model=self._fitted_model,
            precision=precision,
            progress=progress,
            methods=self._forward_methods(),
            nonlinearity=self.predict_nonlinearity,
        )

    # Data

    def _examine(self, train: Given, classes: Data | None, is_new: bool) -> tuple[AnyDataset, Any]:
        """Return a dataset and its targets. For a new model, note what they are like."""
        model = self._fitted_model
        # Looking into a dataset, or tokenizing text, may draw random numbers.
        is_array = type(train.X) is np.ndarray and not text.is_text(train.X)
        with nullcontext() if is_array and self.dataset is Dataset else seeded(0):
            if is_new:
                model.inputs = InputSpec()
                forget_features(self)
            dataset = self._dataset_maker().with_targets(train, is_new=is_new)
            rows = self._reader().rows_to_inspect(dataset)
            y = self._targets_for_fitting(rows)
            if is_new:
                model.inputs.like = probe.describe(self._reader().first_block(dataset)[FEATURES])
                model.targets = self._learn_targets(y, classes)
                self._note_trained_codes(rows, is_first=True)
        return dataset, y

    def _note_trained_codes(self, rows: AnyDataset, is_first: bool) -> None:
        """Note which categories of a raw table occur in the training rows."""
        model = self._fitted_model
        if model.inputs.categories is not None:
            x = self._reader().column(rows, FEATURES)
            y = self._reader().column(rows, TARGETS)
            model.inputs = model.inputs.with_trained_codes(x, y, is_first=is_first)

    def _dataset_maker(self) -> DatasetMaker:
        model = self._fitted_model
        return DatasetMaker(
            model=model,
            reader=self._reader(),
            recipe=self.dataset,
            options=self.get_params_for("dataset"),
            call_recipe=super().get_dataset,
            learn_X=partial(model.inputs.learn, self),
            check_X=self._check_X,
            check_y=self._check_y,
            takes_raw_tables=partial(takes_categories, self),
        )

    def _check_X(self, X: Data, name: str = "X") -> Any:
        return self._fitted_model.inputs.check(self, X, name, in_fit=self._running_fit is not None)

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
        return self._dataset_maker().for_get_dataset(X, y)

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
        dataset = self.get_dataset(X, y)
        targets = self._fitted_model.targets
        is_labels = isinstance(targets, Labels)
        is_stratified = is_labels and not targets.indicator_dtype and not targets.positions
        strata = partial(self._reader().column, dataset, TARGETS) if is_stratified else None
        is_needed = bool(self._needing_validation())
        return split.split_dataset(dataset, y, self.train_split, is_needed, strata, fit_params)

    def _split(self, data: AnyDataset, y: Data, valid: Given, groups: Params, seed: int) -> Split:
        """Return the training and the validation dataset of a fit, which may have `X_val`."""
        split.check_validation_data(valid, self.train_split, groups)
        if valid.X is None and not groups and self._trains_on_all_rows(data):
            return data, None  # Seeding would take longer than all else here.

        with seeded(seed, Stream.SPLIT):
            if valid.X is not None:
                return data, self._dataset_of_X_val(valid, train=data, y=y)

            train, held_out = self.get_split_datasets(data, y, **groups)
            in_need = self._needing_validation() if held_out is None else []
            if in_need:
                raise ValueError(
                    f"The callback {in_need[0]} needs validation scores, but train_split="
                    f"{self.train_split!r} gives none. Use train_split='auto', or pass X_val."
                )
            as_part = partial(split.as_part, dataset=data, train_split=self.train_split)
            return as_part(train), as_part(held_out)

    def _dataset_of_X_val(self, valid: Given, train: AnyDataset, y: Data) -> AnyDataset:
        """Return the rows that the user has passed for validation, after checking them."""
        maker = self._dataset_maker()
        if valid.y is None and y is not None and maker.has_names(valid.X):
            raise ValueError("X_val needs y_val, since the net trains on y.")

        dataset = maker.with_targets(valid, suffix="_val")
        fit_checks.check_validation_rows(
            dataset,
            self._targets_for_fitting(dataset),
            train=train,
            targets=self._fitted_model.targets,
            reader=self._reader(),
        )
        return dataset

    def _trains_on_all_rows(self, data: AnyDataset) -> bool:
        """Tell whether `get_split_datasets` is sure to hold out no rows, and none are needed."""
        if type(data) is not Rows or self._overridden(["get_split_datasets", "get_dataset"]):
            return False
        return self.train_split in ("auto", None, False) and not self._needing_validation()

    def _needing_validation(self) -> list[str]:
        """Return the names of the user's callbacks that need validation scores."""
        defaults = dict(self._default_callbacks)
        callbacks = {name: callback for name, callback in self.callbacks_ if name not in defaults}
        return validation.callbacks_needing_validation(self._fitted_model, callbacks, self.__dict__)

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
        fit = self._running_fit
        is_constant = fit is not None and not fit.plan.may_change_data()
        known = self._reader().rows_to_inspect(dataset) if training else dataset
        loader = self._feeder().loader(dataset, known, training=training, is_constant=is_constant)
        if skorch_compat.is_loss_scoring():  # That function needs y as a tensor.
            return Loader(lambda: (Batch(batch[0], batch.target) for batch in loader), loader.count)
        return loader

    def _reader(self) -> Reader:
        return Reader(
            loader_options=self._loader_options,
            allow_nan=bool(self.allow_nan),
            in_group=self._is_in_group(),
            peers=self._reading_peers,
            steps_per_epoch=self.steps_per_epoch,
        )

    def _loader_options(self, name: str) -> Params:
        iterator = getattr(self, name)
        return {"iterator": iterator, "batch_size": self.batch_size, **self.get_params_for(name)}

    def _feeder(self) -> Feeder:
        model = self._fitted_model
        return Feeder(
            reader=self._reader(),
            module=model.module,
            criterion=model.criterion,
            inputs=model.inputs,
            targets=model.targets,
            device=model.placed_on or CPU,
            class_weighting=self._class_weighting(),
        )

    @contextmanager
    def _reading_together(self, X: Data) -> Iterator[None]:
        """Span code that all processes run, so that they can share a pass over a dataset."""
        if as_dataset(X) is None:
            yield
        elif self._running_fit is not None:
            with replaced(self, _reading_peers=self._running_fit.strategy.group):
                yield
        else:
            group = find_group(self.accelerator, self.num_processes)
            session = nullcontext() if group is None else group.session()
            with session, replaced(self, _reading_peers=group):
                yield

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

        Notes
        -----
        These rules hold for an override of `validation_step` and `train_step` too.

        - Metrics and scoring callbacks take the "y_pred" that you return, with the labels that you
          passed for it. One that you have computed yourself is for the rows of `batch`. If you pass
          `batch` itself to `super()`, compiled metrics take that call; so they do with the first
          call of `super().train_step` on several processes.
        - Weights stay with the rows while you change only the values of x, or only the labels.
          Otherwise pass `batch.weight[rows]` as a third item. That form excludes `class_weight`, so
          give `fit` the `sample_weight` from scikit-learn's `compute_sample_weight` instead.
        - Pass at least one row.
        - After `x.requires_grad_()`, the call of `super()` leaves a gradient in `x.grad`.
        - For a loss of your own, call `loss.backward()` or `self.accelerator.backward(loss)`. The
          gradients that you then see are unscaled and combined, so you may clip them. `get_loss`
          applies the weights of `batch`, so it refuses reordered or dropped rows of a weighted fit.
        - Each call of `super().train_step` makes an update.
        """
        return self._step_on(batch, fit_params, training=True)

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
        return self._step_on(batch, fit_params, training=False)

    def _step_on(self, given: Any, options: Params, training: bool) -> Step:
        """Have the engine make a step on the loop's batch, or on what an override passes for it."""
        fit = self._any_fit()
        batch = self._as_batch(given, training=training)
        return batch_step.run(
            fit.engine, self._fitted_model, fit.progress.window, batch, options, training=training
        )

    def _as_batch(self, batch: Any, training: bool) -> Batch:
        if isinstance(batch, Batch):
            return batch
        fit = self._running_fit
        window = None if fit is None else fit.progress.window
        feeder = self._feeder()
        return batch_step.as_batch(batch, feeder, self._fitted_model, window, training=training)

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

        Notes
        -----
        In a step method this call may be replayed, while a call of `module_` never is. You can
        treat the output like the model's own: read its mask or `module_.losses`, register hooks,
        take second derivatives, or call `backward` twice.
        """
        call_model = probe.call if self.engine == "eager" else probe.call_bypassing_keras
        call = partial(call_model, self.module_, x, self._fitted_model.training, **fit_params)
        fit = self._running_fit
        return call() if fit is None else fit.engine.call_model(call, x, fit_params)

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
        if any(isinstance(leaf, np.ndarray) for leaf in arrays.leaves(y_true)):
            y_true = self._feeder().target(X, y_true)
        model = self._fitted_model
        fit = self._running_fit
        window = None if fit is None else fit.progress.window
        original = batch_of_loop(window)
        if original is not None and model.batch_in_step is None:  # A subclass's own step calls.
            batch_step.follow_edits(original, model)
            replacements.check_weights_apply(original, X, y_true)
        weight = weight_in_step(model, window)
        batch = Batch(X, None, target=y_true, weight=weight)
        return batch_loss(
            model, batch, y_pred, training=training, is_reference=self.engine == "eager"
        )

    def _set_training(self, training: bool = True) -> None:
        # Keras's layers go by an argument; torch's flag is for custom code, as in Keras's `fit`.
        self._fitted_model.training = training
        if self.module_.training != training:
            self.module_.train(training)
        for module in self._fitted_model.torch_modules():
            module.train(training)

    def _step_optimizer(self, step_fn: Closure | None) -> None:
        super()._step_optimizer(step_fn)
        if isinstance(self.optimizer_, KerasOptimizer):  # It applies the constraints itself.
            return
        if self._any_fit().updater().guard.is_constrained:
            learnable = variables.learnable(self.module_).values()
            updated = [variable for variable in learnable if variable.value.grad is not None]
            with torch.no_grad():
                variables.apply_constraints(updated)

    # Predicting

    @explains_keras_arguments
    def predict(self, X: Data) -> Any:
        """Return the model's output for each row, after `predict_nonlinearity`.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.

        Returns
        -------
        ndarray, or list or dict of ndarrays

        Notes
        -----
        A `DataLoader` with `shuffle=True` is predicted in the order of its dataset.
        """
        nonlinearity = self._get_predict_nonlinearity()
        return arrays.to_numpy(nonlinearity(self.forward(X)))

    @explains_keras_arguments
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

    @explains_keras_arguments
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
        self._ready_to_predict()
        if self._running_fit is None:
            self._note_model()
            self._rebuilder().update_loss()

        with seeded(0):
            dataset = self._dataset_maker().with_targets(Given(X, y, sample_weight))
            targets = self._targets_for_fitting(dataset)
            if targets is not None:
                self._check_targets(dataset, targets)
            batches = self.get_iterator(dataset, training=False)

        with replaced(self, unwrap_after_train=False):  # Validation is in the precision of a fit.
            fit = self._new_fit(is_fit=False)
        model_makes_steps = self._fitted_model.has_own("test_step")
        if model_makes_steps:
            fit.engine = self._plain_engine(fit.plan, fit.precision, fit.progress, CustomStepEngine)
        with self._with_running_fit(fit):
            return evaluation.evaluate(fit, batches, model_makes_steps=model_makes_steps)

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
        output = None if training else self._replayed_output(X)
        if output is not None:
            return arrays.map_arrays(lambda part: part.to(device), output)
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
        self._ready_to_predict()

        def step(batch: Batch) -> Any:
            return to_device(self.evaluation_step(batch, training=training), device)

        if self._is_one_batch(X) and not self._overridden(["get_dataset", "get_iterator"]):
            yield step(self._feeder().features(self._check_X(X).copy()))
            return
        batches = self._prediction_batches(X)
        if isinstance(batches, Loader) and not training and self._may_join_batches():
            yield from prediction.joined_outputs(self.module_, batches, step)
        else:
            yield from map(step, batches)

    def _replayed_output(self, X: Any) -> Any:
        """Return the output for a small array of floats if a replay is ready, and else None.

        The way through `forward_iter` gives the same, but takes longer than a small model does.
        """
        self.check_is_fitted()
        model = self._fitted_model
        if self._running_fit is not None or not prediction.may_have_replay(self.__dict__, model, X):
            return None
        # This asks the same as `_overridden`, in a fraction of the time.
        has_stock_methods = _prediction_methods(type(self)) == _STOCK_PREDICTION_METHODS
        if not (has_stock_methods and self.__dict__.keys().isdisjoint(prediction.METHODS)):
            return None

        device = model.placed_on
        if device != self._settings_in_force().device():
            return None
        x = model.inputs.plain_tensor(self, X, device)
        return None if x is None else predictor.predictor_of(model).replay_if_ready(x, device)

    def _is_one_batch(self, X: Any) -> bool:
        return prediction.is_one_batch(self.__dict__, X)

    def _may_join_batches(self) -> bool:
        has_chosen_size = "batch_size" in self.get_params_for("iterator_valid")
        return not has_chosen_size and not self._overridden(["infer", "evaluation_step"])

    def _prediction_batches(self, X: Data) -> Iterable[Any]:
        dataset = self.get_dataset(X)
        if not self._overridden(["get_iterator"]):
            return self._feeder().prediction_loader(dataset)
        prediction.check_keeps_rows(self.get_params_for("iterator_valid"), type(self).__name__)
        return self.get_iterator(dataset, training=False)

    def _truth_and_prediction(self, X: Data, y: Data | None, weight: Data | None) -> scoring.Scored:
        """Return the checked targets, the predictions and the weights that `score` compares."""
        self.check_is_fitted()
        is_cached = skorch_compat.has_cached_predictions(self)
        return scoring.pair(self._dataset_maker(), self.predict, Given(X, y, weight), is_cached)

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
        if not isinstance(batch, Batch):
            batch = self._as_batch(batch[:1], training=False)
        model = self._fitted_model
        is_plain_call = self._running_fit is None and not overrides(self, "infer", KerasNet)
        return prediction.batch_output(
            model,
            batch[0],
            infer=self.infer,
            set_training=self._set_training,
            get_precision=self._precision,
            training=training,
            is_reference=self.engine == "eager",
            may_replay_infer=is_plain_call and prediction.may_replay(self.__dict__, model),
        )

    def _ready_to_predict(self) -> None:
        self.check_is_fitted()
        if self._running_fit is None:
            self._share_parts()
            self._settings_in_force().place()

    def _get_predict_nonlinearity(self) -> Callable[[Any], Any]:
        self.check_is_fitted()
        if isinstance(self.predict_nonlinearity, str) and self.predict_nonlinearity == "auto":
            return self._auto_nonlinearity
        # The mixin would pick the logits from a model's outputs, but a Keras net predicts them all.
        return super(AccelerateMixin, self)._get_predict_nonlinearity()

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
        model = self._fitted_model
        with self._rollback():
            if X is not None:
                self._examine(Given(X, y, weight=None), classes=None, is_new=True)
            elif model.targets is None:
                model.targets = self._learn_targets(None, None)
            self._validate_params()

            model.outdated = frozenset()
            model.overruled = frozenset()
            self.initialized_ = False
            self.__dict__.pop("engine_", None)
            self.__dict__.pop("engine_reason_", None)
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
            unit, the labels of 0 and 1. None numbers them. Several sigmoid units are then taken as
            multilabel.
        max_memory : int, str, dict or None, default=None
            How much RAM the weights of a file may take, as bytes or as in "2GB"; or how much of
            each device, as in `{0: "10GB", "cpu": "30GB"}`. The rest stay on disk. accelerate's
            `infer_auto_device_map` chooses which. All computing is on the net's one `device`.
            Loading reads one weight at a time, and needs about three times the largest one beside
            this. Activations are extra.
        offload_folder : str, path-like or None, default=None
            Where on disk. None takes a temporary directory that is not in RAM. With this or
            `max_memory` the net can only predict. The folder needs room for the weights, and while
            loading for the unpacked file too. The files go when the net does.
        **params
            Parameters of the net.

        Returns
        -------
        KerasNet
            A fitted net of the class that this is called on.
        """
        module = components.load_trained(model_or_path, max_memory, offload_folder)
        net = cls(module, **params)
        model = net._fitted_model
        model.targets = net._trained_targets(classes)
        net.initialize()
        model.is_new = False

        like = model.inputs.like
        if isinstance(like, np.ndarray) and like.ndim > 1 and not takes_any_length(net.module_):
            net.n_features_in_ = like.shape[1]
        trained_optimizer = getattr(module, "optimizer", None)
        if net.optimizer is None and trained_optimizer is not None and trained_optimizer.built:
            net.optimizer_.take_over(trained_optimizer, module)
        return net

    def initialize_module(self) -> Self:
        """Build the model as `module_`.

        Returns
        -------
        self
        """
        self.module_ = components.make_module(
            self._fitted_model,
            self.module,
            self.get_params_for("module"),
            n_features=getattr(self, "n_features_in_", None),
            feature_names=getattr(self, "feature_names_in_", None),
        )
        return self

    def _initialize_module(self, reason: str | None = None) -> Self:
        model = self._fitted_model
        model.targets = copy.copy(model.targets)  # A rollback restores those of the last fit.
        with disk_weights.building(to_disk=self._may_keep_weights_on_disk()):
            with self._current_init_context("module"):
                self.initialize_module()
            with adapting.with_placeholder_boundaries(self.module_):
                components.examine_module(model, list(getattr(self, "feature_names_in_", ())))
                x, y_pred = components.try_module(model)
                self._bind_targets(x, y_pred)
        return self

    def initialize_criterion(self) -> Self:
        """Choose the loss and the metrics: the given, else the compiled, else the default.

        Returns
        -------
        self
        """
        self.criterion_ = components.make_criterion(
            self._fitted_model,
            self.criterion,
            self.get_params_for("criterion"),
            given_metrics=self.metrics,
        )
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
        model = self._fitted_model
        given = components.in_force(model, "optimizer", self.optimizer)
        if compiling.is_torch_optimizer(given):
            named_params = self.get_all_learnable_params()
            args, options = self.get_params_for_optimizer("optimizer", named_params)
            self.optimizer_ = components.make_torch_optimizer(model, given, args, options, self.lr)
        else:
            options = self.get_params_for("optimizer")
            self.optimizer_ = components.make_keras_optimizer(model, given, options, self.lr)
        return self

    def initialize_history(self) -> Self:
        """Start a new history. That of an earlier fit stays with whoever holds it.

        Returns
        -------
        self
        """
        if self.history_ is None or (history_class(self.history_) is History and self.history_):
            self.history_ = AdvisingHistory()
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
        yield from self._fitted_model.torch_params()

    # Changing parameters

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A fitted net predicts as before until it is trained again.

        Then a new `module` or `module__*` starts from new weights, and a new optimizer or
        criterion keeps them. `lr` and an optimizer's numeric settings also keep its state.

        A subclass may override `get_params_for` to pass a parameter of its own, such as `width`, to
        the module, the criterion or the optimizer. Setting `width` then counts as setting
        `module__width`, provided that the values which it passes on can be compared with `==`.
        The callbacks are likewise made anew if `get_default_callbacks` gives other ones.

        Parameters
        ----------
        **params
            The new values. If one is refused, none is set.

        Returns
        -------
        self
        """
        names = self._get_param_names()
        parameters.check_new_parameters(self, params, names, self._params_to_validate)

        model = self._fitted_model
        self._note_model()  # An earlier `module_.compile` must not win over these.
        if self.initialized_ and params.get("device") is not None:
            model.move_to(resolved(params["device"]))
            model.move_training_state()
            model.placed_on = None

        with self._rollback() if self.initialized_ else nullcontext():
            changed = self._store_params(params)
            for name in changes.in_order(changed):
                changes.note_parameter(
                    model,
                    name,
                    changed[name],
                    callbacks=self.callbacks_ if self.initialized_ else None,
                    in_fit=self._running_fit is not None,
                )
        return self

    def _store_params(self, params: Params) -> dict[str, changes.Change]:
        """Store parameters, and return their changes with those that a subclass derives."""
        derived = None
        if self.initialized_ and self._overridden(derived_params.METHODS):
            derived = derived_params.DerivedParams(self.get_params_for, self.get_default_callbacks)
        changed = {
            name: changes.Change(before=self.__dict__.get(name, changes.UNSET), value=value)
            for name, value in params.items()
        }
        self.__dict__.update(params)
        return changed if derived is None else derived.changes() | changed

    def _note_model(self) -> None:
        """Take note of what the user has done to `module_` itself. This never raises."""
        # A net that is trimmed for prediction has no optimizer.
        if not self.initialized_ or self.optimizer_ is None:
            return
        self._share_parts()
        model = self._fitted_model
        model.sources = sources.follow_freezing(model.sources, self.module_)
        new_parts = changes.note_compile(model, list(self.__dict__))
        for name, part in new_parts.items():
            setattr(self, name, part)
        changes.note_structure(model)
        if "optimizer_" in new_parts:
            self._forget_schedules()

    def _follow_layers(self) -> None:
        """Match the targets to the model's output again, if the user has replaced a layer."""
        model = self._fitted_model
        if not model.structure.matches(self.module_):
            self._note_model()
        if model.outdated:
            self._rebuilder().update_targets()

    def _rebuilder(self) -> Rebuilder:
        return Rebuilder(
            model=self._fitted_model,
            criterion=self.criterion,
            metrics=self.metrics,
            bind_targets=self._bind_targets,
            initialize=self._initialize_part,
        )

    def _initialize_part(self, name: str) -> None:
        with self._current_init_context(name):
            getattr(self, f"initialize_{name}")()

    def _update_components(self) -> bool:
        """Catch up with `set_params` and with changes to the model. Tell whether steps change."""
        model = self._fitted_model
        in_fit = self._running_fit is not None
        self._note_model()
        has_changed = bool(model.outdated - {"callbacks"})
        if "callbacks" in model.outdated and not in_fit:
            with keeping_schedules(self, model):
                self._initialize_callbacks()
        if has_changed:
            rebuilder = self._rebuilder()
            rebuilder.update_loss()
            if rebuilder.update_optimizer():
                self._forget_schedules()
        if in_fit:
            changes.check_schedules(self.optimizer_, self.callbacks_)

        if has_changed and model.placed_on is not None:
            model.move_to(model.placed_on)
            model.move_training_state()
        # In a fit, new callbacks stay outdated, since they have missed `on_train_begin`.
        still_outdated = {"callbacks"} if in_fit else set()
        model.outdated &= still_outdated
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

    def _before_storing(self) -> None:
        if self._running_fit is None:
            self._note_model()
        super()._before_storing()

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
        if self._running_fit is None and "module" not in self._fitted_model.outdated:
            self._update_components()  # The next epoch would begin with that.
        return super().state_dict()

    def _build_for(self, state: Params) -> None:
        """Build the model for the data that a training state has seen, and compile it alike."""
        offload.refuse(self.module, "saved or loaded")
        stored = self._stored_model()
        stored.check_task(state)
        if self._running_fit is not None:
            return

        features = stored.adopt_data(state)
        forget_features(self)
        self.__dict__.update(features)

        compiled = state["keras"].get("compiled", {})
        configured = [name for name in compiled if compiled[name]["config"]]
        with compilation.without_options(self.__dict__, configured):
            self.initialize()
        # The user may have enabled LoRA on `module_`, or quantized it, after it was built.
        adaptations = state["keras"].get("adaptations", [])
        if stored.has_same_layer_kinds(state) and stored.adapt(adaptations):
            self._update_components()

        arguments = compilation.arguments_from(compiled, self.module_)
        if arguments:
            keras.Model.compile(self.module_, **{"optimizer": None, **arguments})
            self._update_components()

    def __getstate__(self) -> Params:
        offload.refuse(self.module, "pickled or copied")
        self._note_model()
        if self._running_fit is not None:
            self._running_fit.strategy.check_whole()
        return keras_pickles.encode(
            self,
            self._fitted_model,
            self._stored_model().training_data(self.history_),
            accelerator_defaults=self._settings_in_force().defaults(),
            in_fit=self._running_fit is not None,
        )

    def __setstate__(self, state: Params) -> None:
        with keras_compat.without_distribution():
            super().__setstate__(state)
            restore_advice(self.history_)
            model = self._fitted_model
            optimizer_state = keras_pickles.decode(self.__dict__, model)
            self._share_parts()
            if self.initialized_:
                self.callbacks_ = [(name, bridged(callback)) for name, callback in self.callbacks_]

            # A torch optimizer is built anew, so that it holds the weights of the new model.
            if optimizer_state is not None and not model.outdated & changes.OPTIMIZER_CHANGES:
                with seeded(0), keras.device("cpu"):
                    self._initialize_part("optimizer")
                self.optimizer_.load_state_dict(optimizer_state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = bool(self.allow_nan)
        return tags

    def _html_facts(self) -> Facts:
        facts = super()._html_facts()
        if not facts:
            return facts
        policy = self.module_.dtype_policy
        if policy.compute_dtype != policy.variable_dtype:
            facts["Precision"] += f", {policy.name}"
        engine = getattr(self, "engine_", "none yet")
        reason = getattr(self, "engine_reason_", None)
        facts["Engine"] = engine if reason is None else f"{engine}, because {reason}"
        return facts

    # The Keras forms of the mixin's collaborators

    @cached_property
    def _fitted_model(self) -> FittedKerasModel:
        return FittedKerasModel()

    def _stored_model(self) -> StoredKerasModel:
        return StoredKerasModel(
            self._fitted_model,
            self._task,
            feature_names=getattr(self, "feature_names_in_", ()),
            in_fit=self._running_fit is not None,
        )

    def _model_replica(self) -> KerasReplica:
        return KerasReplica(self._fitted_model)

    def _search_task(self) -> SearchTask | None:
        return SearchTask.current()

    def _stock_classes(self) -> tuple[type, ...]:
        return (KerasNet,)

    @contextmanager
    def _rollback(self) -> Iterator[None]:
        # Keras's global distribution would shard the weights that are created in the block.
        with super()._rollback(), keras_compat.without_distribution():
            yield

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
        return Values(probe.describe(y), columns=self._fitted_model.inputs.frames.get("y"))

    def _trained_targets(self, classes: Data | None) -> Targets:
        """Return the targets of a model that `from_keras` is given."""
        if classes is not None:
            raise ValueError(f"classes has no meaning for a {type(self).__name__}.")
        return self._learn_targets(None, None)

    def _bind_targets(self, x: Nested[torch.Tensor], y_pred: Any) -> None:
        """Match the targets to a new model, given its output for some made-up rows."""
        self._fitted_model.targets.bind(self.module_, x, y_pred)

    def _check_targets(self, dataset: AnyDataset, y: Arrays) -> None:
        """Refuse a dataset, whose targets are like `y`, if the built net cannot train on it."""
        targets = self._fitted_model.targets
        targets.check(y)
        may_miss_targets = bool(self.allow_nan) and self.allow_nan != "X"
        if may_miss_targets and isinstance(targets, Values):
            compiled_metrics = self._fitted_model.compiled_metrics()
            fit_checks.check_missing_targets(dataset, compiled_metrics, targets, self._reader())

    def _check_classes(self, classes: Data | None) -> None:
        """Refuse `classes` in a later `partial_fit` if they are not the net's."""

    def _class_weighting(self) -> ClassWeighting | None:
        """Return what makes the weights of the classes, if the net has any."""
        return None

    def _auto_nonlinearity(self, y_pred: Any) -> Any:
        """Apply what `predict_nonlinearity="auto"` stands for."""
        return y_pred


_STOCK_PREDICTION_METHODS = _prediction_methods(KerasNet)
