"""`AccelerateMixin`: device placement, mixed precision and accumulation for any skorch net.

The class stores the parameters and keeps skorch's overridable methods. `_run_fit`, `_new_fit` and
`fit_loop` tell the story of a fit, for a Keras net too. docs/architecture.md has the map.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache, cached_property, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Self, SupportsIndex

import numpy as np
import sklearn
import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from sklearn.base import clone
from sklearn.callback import CallbackSupportMixin
from sklearn.utils import estimator_html_repr
from sklearn.utils.metadata_routing import MetadataRouter, process_routing
from skorch import NeuralNet, NeuralNetBinaryClassifier, NeuralNetClassifier, NeuralNetRegressor
from skorch.callbacks import ParamMapper
from skorch.history import History
from skorch.utils import params_for
from torch.amp import GradScaler

from ._callbacks import states, wrong_place
from ._callbacks.dispatch import CallbackDispatcher, Role, arrange_callbacks
from ._callbacks.fitted_copy import copy_to_predict
from ._callbacks.kept_schedules import keeping_schedules
from ._callbacks.rates import set_rate
from ._callbacks.sklearn_tasks import SklearnTasks, reporting_tasks
from ._callbacks.traits import OwnCallback
from ._compat import optuna, sklearn_callbacks
from ._compat.sklearn import CLONED_ATTRIBUTES
from ._distributed.group import find_group
from ._distributed.replica import Replica
from ._distributed.select import make_strategy
from ._distributed.workers.caller import fit_in_workers, needs_workers
from ._engines.base import Engine, Engines
from ._engines.torch_module import TorchEngine
from ._fit import fixed_epochs, logits, summary
from ._fit.arguments import FitCall, FitData, without_loop_arguments
from ._fit.methods import Closure, ForwardMethods, LoopMethods, method_of
from ._fit.model import FittedModel, Parts
from ._fit.optimizers import step_optimizers
from ._fit.plan import WATCHED_METHODS, FitPlan, plan_fit
from ._fit.precision import Precision
from ._fit.progress import Progress
from ._fit.rollback import rollback
from ._fit.running import RunningFit, Search
from ._fit.settings import Settings
from ._fit.worker_link import WorkerLink
from ._storage import frozen, main_module, params_files, pickles
from ._storage.files import read_state, write_state
from ._storage.identity import FitIdentity
from ._storage.state import dump_state, load_state
from ._storage.stored_model import Digests, StoredModel
from ._utils.checks import check_count
from ._utils.cloning import clone_together
from ._utils.devices import to_device
from ._utils.endless import may_be_endless
from ._utils.files import PathLike
from ._utils.history import batch_rows, history_class
from ._utils.modules import DetachingCopies, replaced, scratch_buffers
from ._utils.overrides import overrides
from ._utils.seeding import Stream, draw_seed, rng_lock, seed_all, seeded, with_own_generator
from ._utils.types import AnyDataset, Data, Device, File, Params, Split, Step, StepFunction

# A mixin has no base of its own, but type checkers must know that it will meet a net.
if TYPE_CHECKING:
    from skorch import NeuralNet as NetBase
else:
    NetBase = object

SKORCH_NETS = (NeuralNetClassifier, NeuralNetBinaryClassifier, NeuralNetRegressor)


class AccelerateMixin(CallbackSupportMixin, NetBase):
    """Train a skorch net through Hugging Face accelerate.

    Put the mixin before the net class. It adds the parameters below to those of the net.

    A module may return a mapping with "logits", as a transformers model does. The net then trains
    and predicts by those. A criterion or a method of your own gets the whole mapping.

    Parameters
    ----------
    accelerator : accelerate.Accelerator or None, default=None
        Supplies device, precision, loss scaler, accumulation, compiling, trackers and `print`. The
        net leaves nothing in it, so any number of nets can share one. None follows `accelerate
        launch` in precision, accumulation, `--dynamo_*` and `--cpu`. `clone` and `deepcopy` keep
        the accelerator. A pickle holds only its settings, so the loaded net has None and trains on
        as the original would.
    device : str, torch.device or None, default=None
        None leaves placement to accelerate. With None or "cuda", the worker processes of loky and
        Dask spread over the GPUs that they see; one with a `CUDA_VISIBLE_DEVICES` of its own takes
        the first. An index, as in "cuda:0", or a launcher keeps them on one GPU. With None, the
        first of these decides: for a Keras net, an enclosing `keras.device` block; the
        accelerator's device; for a Keras net, `KERAS_TORCH_DEVICE`; the device that accelerate
        would choose. To set a device beside an accelerator, give that `device_placement=False`.
        With None and `device_placement=False`, a torch module and its batches stay where they are,
        and a Keras model goes to Keras's default device. A prediction moves only the weights. A
        pickle whose device is absent on loading warns and uses the CPU.
    mixed_precision : {"no", "bf16", "fp16"} or None, default=None
        None takes the accelerator's. "fp16" scales the loss with a `GradScaler`. Gradients are
        unscaled before `on_grad_computed`. An overflow skips the update of every optimizer, and the
        step of a per-batch schedule. A binary cross-entropy of probabilities stays in float32,
        since CUDA's autocast forbids it.
    gradient_accumulation_steps : int or None, default=None
        Batches per update. None takes the accelerator's. The last update of an epoch takes the
        batches that are left. Regularizers count once for each update, and `on_grad_computed` runs
        once.
    steps_per_epoch : int or None, default=None
        An epoch is this many training batches, and the next goes on where it stopped. So the data
        may be endless, and finite data start again when they run out. Each call of `fit` or
        `partial_fit` starts the data anew, but a generator goes on. Validation data are read whole,
        so they must end. None makes an epoch one run through the data. A `PyDataset` that has a
        length gets its epoch hooks once for each run through it, and an endless one for each epoch.

        From a stream, such as an `IterableDataset` or a generator, a Keras net learns the labels,
        the mean of the weights and the statistics of `Normalization` in the first epoch's batches
        (of a generator, in the first 128 MB). A label that comes later raises an error, unless
        `partial_fit` has been given `classes`.
    num_processes : int or None, default=None
        `fit` starts that many workers, which share each batch, and returns an ordinary fitted net.
        None takes the processes of `accelerate launch` or `torchrun`; 1 trains alone even there. On
        a Mac, the workers use the CPU.
    random_state : int, numpy.random.RandomState or None, default=None
        Seeds weights, order, split and dropout, and leaves the global generators as they were. An
        epoch's random numbers depend only on the seed and the epoch's number. None draws from the
        global generators.
    sync_batchnorm : bool, default=False
        With several processes, batch norm uses the statistics of the whole batch. That takes two
        exchanges for each layer and step, and runs eagerly. With False, the processes average their
        moving statistics after every batch.
    unwrap_after_train : bool, default=True
        False keeps mixed precision for prediction.
    callbacks__print_log__sink : callable or "auto", default="auto"
        "auto" prints through the accelerator, and not at all at `verbose=0`.

    Attributes
    ----------
    scaler_ : torch.amp.GradScaler or None
        The net's own loss scaler. It starts from the state of the accelerator's, and stands in for
        Keras's `LossScaleOptimizer`, as under a `mixed_float16` policy.

    Notes
    -----
    With accumulation or several processes, each part of a batch counts by what its loss was divided
    by:

    - A mean counts by its rows, and a sum as 1.
    - torch's cross-entropy with `weight` or `ignore_index` counts by the total weight of its
      labels.
    - A Keras loss with a mask, `ignore_class` or "mean_with_sample_weight" counts by what it has
      counted. A masked output costs one more forward pass.
    - An `add_loss` term, or a `get_loss` or `compute_loss` of your own, is assumed to take the same
      mean as the criterion. If the criterion is a sum, an `add_loss` term is taken for a mean over
      rows.

    Without a loss scaler the optimizer gets a closure, so LBFGS works. Several optimizers step on
    the gradient of one forward pass.

    A module's "logits" need a criterion for logits, which the classifier's default `NLLLoss` is
    not. They are not reshaped, so a language model needs a criterion that moves the vocabulary to
    the second axis.

    Examples
    --------
    >>> from skorch import NeuralNetClassifier
    >>> class Net(AccelerateMixin, NeuralNetClassifier):
    ...     pass
    >>> net = Net(torch.nn.Linear(4, 2), criterion=torch.nn.CrossEntropyLoss,
    ...           mixed_precision="bf16", gradient_accumulation_steps=4)
    """

    scaler_: GradScaler | None = None
    _params_to_validate: set[str]

    #: Whether the model can only be built once the data are known, as a Keras model is.
    _is_built_for_data: ClassVar[bool] = False
    #: The digests that the frozen weights of torch modules had before the net trained them.
    _initial_digests: Digests | None = None
    # These are set for the length of a call: of a fit, of a fit in a worker, of `load_params`.
    _running_fit: RunningFit | None = None
    _sklearn_tasks: SklearnTasks | None = None
    _worker_link: WorkerLink | None = None
    _undo_loading: ExitStack | None = None

    def __init__(
        self,
        *args: Any,
        accelerator: Accelerator | None = None,
        device: Device | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
        steps_per_epoch: int | None = None,
        num_processes: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        sync_batchnorm: bool = False,
        unwrap_after_train: bool = True,
        callbacks__print_log__sink: Callable[[str], object] | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            *args, device=device, callbacks__print_log__sink=callbacks__print_log__sink, **kwargs
        )
        self.accelerator = accelerator
        self.mixed_precision = mixed_precision
        self.gradient_accumulation_steps = gradient_accumulation_steps
        self.steps_per_epoch = steps_per_epoch
        self.num_processes = num_processes
        self.random_state = random_state
        self.sync_batchnorm = sync_batchnorm
        self.unwrap_after_train = unwrap_after_train

    # Fitting

    def fit(self, X: Data, y: Data | None = None, **fit_params: Any) -> Self:
        """Initialize the net, unless `warm_start` is set, and train it for `max_epochs` epochs.

        A fit that fails before its first update leaves the net as it was.

        Parameters
        ----------
        X : array-like, dict of arrays or dataset
            The features, in any form that skorch takes.
        y : array-like or None, default=None
            The targets, unless X is a dataset that has them.
        **fit_params
            Arguments for the module's `forward` and for `train_split`.

        Returns
        -------
        self
        """
        if self._is_built_for_data:
            return self._run_fit(
                FitCall(X, y, classes=None, fit_params=fit_params, restart=not self.warm_start)
            )
        with self._rollback():
            # skorch builds the net and calls `partial_fit`, which goes on to `_run_fit`.
            return super().fit(X, y, **fit_params)

    def partial_fit(
        self, X: Data, y: Data | None = None, classes: Data | None = None, **fit_params: Any
    ) -> Self:
        """Train for `max_epochs` more epochs, from the weights that the net has.

        Parameters
        ----------
        X, y, **fit_params
            As in `fit`.
        classes : array-like or None, default=None
            Accepted for scikit-learn's sake, and passed on to the net class.

        Returns
        -------
        self
        """
        return self._run_fit(FitCall(X, y, classes, fit_params, restart=False))

    def _run_fit(self, call: FitCall) -> Self:
        """Make a fit, for `fit` and `partial_fit` of every kind of net."""
        self.check_training_readiness()
        fixed_epochs.check_call(self.steps_per_epoch, call.fit_params)
        # With the rollback, a call that is refused leaves the net as it was.
        with reporting_tasks(self, call) as call, self._rollback():
            data = self._prepare_fit(call)

            if needs_workers(self.num_processes):
                self._train_in_workers(call)  # Each worker comes back here with a copy of the net.
                return self

            with self._fitting() as fit:
                fit.data = data
                fit.progress.epochs = self._n_epochs(data.fit_params.get("epochs"))
                hashable = fit.identity.stored.hashable
                fit.strategy.check_same_fit(self.get_params(deep=False), data.given, hashable)
                self._before_training(fit)

                if self._is_left_to_later_class("partial_fit"):
                    return super().partial_fit(
                        data.X, data.y, classes=call.classes, **data.fit_params
                    )
                self.notify("on_train_begin", X=data.X, y=data.y)
                with suppress(KeyboardInterrupt):  # This is how a skorch callback stops a fit.
                    self.fit_loop(data.X, data.y, **data.fit_params)
                self.notify("on_train_end", X=data.X, y=data.y)
        return self

    def _is_left_to_later_class(self, method: str) -> bool:
        """Tell whether a class between the mixin and `NeuralNet` has a method of its own."""
        return overrides(self, method, NeuralNet, after=AccelerateMixin)

    def _prepare_fit(self, call: FitCall) -> FitData:
        """Check the arguments of a fit, and build whatever the net lacks for it."""
        if not self.initialized_:
            self.initialize()
        return FitData(
            X=call.X,
            y=call.y,
            fit_params={"_routing_method": "partial_fit", **call.fit_params},  # As in skorch.
            given=((call.X, call.y), call.classes, without_loop_arguments(call.fit_params)),
            datasets=cache(lambda: [self.get_dataset(call.X, call.y)]),
        )

    def _train_in_workers(self, call: FitCall) -> None:
        fit_in_workers(
            self,
            self._settings_in_force(),
            self._model_replica(),
            train=partial(_train_as_worker, call.without_restart(), self._sklearn_tasks),
            model_of=attrgetter("_fitted_model"),
        )

    def _before_training(self, fit: RunningFit) -> None:
        """Do what a model needs done with its training rows before any callback sees it."""

    def _n_epochs(self, given: int | None) -> int:
        """Return the `epochs` argument, which overrides `max_epochs`."""
        return self.max_epochs if given is None else check_count("epochs", given, 0)

    @contextmanager
    def _fitting(self) -> Iterator[RunningFit]:
        """Span a new fit, unless a caller has begun one."""
        if self._running_fit is not None:
            yield self._running_fit
            return
        fit = self._new_fit(is_fit=True)
        self.scaler_ = fit.precision.scaler
        with self._with_running_fit(fit), fit.running(self):
            yield fit

    def _new_fit(self, is_fit: bool) -> RunningFit:
        """Make the plan of a fit, and the objects that carry it out.

        With `is_fit` False, they serve a step or a hook that the user calls outside any fit.
        """
        model = self._fitted_model
        settings = self._settings_in_force()
        group = None
        if is_fit:
            settings.check_for_training()
            group = find_group(self.accelerator, self.num_processes)

        progress = Progress(self.max_epochs)
        search = self._search_task()
        callbacks = CallbackDispatcher(
            of_net=partial(getattr, self, "callbacks_"),
            tasks=self._sklearn_tasks if is_fit else None,
            model=model,
            progress=progress,
            role=Role.of(group, self._worker_link),
            is_silent=search is not None,  # The logs of a search's fits would be interleaved.
            schedules_each_batch=settings.defaults().get("schedules_each_batch", False),
            use_caching=self.use_caching,
        )

        precision = settings.precision(training=is_fit)
        plan = plan_fit(
            self.__dict__,
            settings,
            precision,
            net_name=type(self).__name__,
            overrides=self._overridden(WATCHED_METHODS),
            callbacks=callbacks.traits_by_name(),
            history_class=history_class(self.history_),
            n_processes=1 if group is None else group.size,
            is_fit=is_fit,
        )
        if is_fit:
            plan = self._with_sharding(plan)

        if plan.has_scaler:
            # A further fit goes on with the loss scale that the last one has reached.
            state = plan.initial_scaler if self.scaler_ is None else self.scaler_.state_dict()
            precision = precision.with_scaler(state)

        methods = self._loop_methods(callbacks)
        strategy = make_strategy(
            plan,
            self._model_replica(),
            progress,
            methods,
            group=group,
            accelerator=self.accelerator,
            stand_in=self._with_attributes,
            on_weights_replaced=callbacks.follow_weights,
        )
        settings.place(strategy.move_to)

        return RunningFit(
            plan=plan,
            model=model,
            precision=precision,
            progress=progress,
            strategy=strategy,
            engine=self._plain_engine(plan, precision, progress),
            callbacks=callbacks,
            methods=methods,
            seed=lambda: self._settings_in_force().seed(),
            identity=FitIdentity(
                self._stored_model(), cache(self._digests_with_other_seed), self._frozen_weights()
            ),
            search=search,
            is_fit=is_fit,
        )

    def fit_loop(
        self, X: Data, y: Data | None = None, epochs: int | None = None, **fit_params: Any
    ) -> Self:
        """Run the epochs of a fit, between `on_train_begin` and `on_train_end`.

        Parameters
        ----------
        X, y, **fit_params
            As in `fit`.
        epochs : int or None, default=None
            Overrides `max_epochs`.

        Returns
        -------
        self
        """
        with self._fitting() as fit:
            fit.progress.epochs = self._n_epochs(epochs)
            with fit.running_epochs() as n_epochs:
                if self._is_left_to_later_class("fit_loop"):
                    if fit.plan.steps_per_epoch is not None:
                        raise fixed_epochs.own_loop_error(fit.plan.net_name)
                    self._seed_split(fit)
                    return super().fit_loop(X, y, n_epochs, **fit_params)
                self._run_epochs(fit, X, y, n_epochs, fit_params)
        return self

    def _run_epochs(
        self, fit: RunningFit, X: Data, y: Data | None, n_epochs: int, fit_params: Params
    ) -> None:
        self.check_data(X, y)
        self.check_training_readiness()
        train, valid = self._datasets_of_fit(fit, X, y, fit_params)
        train_batches, valid_batches = self._batches_of_fit(X, train, valid)
        if fit.plan.steps_per_epoch is not None:
            if may_be_endless(train):
                fit.callbacks.check_for_endless_data()
            train_batches = fit.in_fixed_epochs(train_batches)
        options = without_loop_arguments(fit_params)

        fit.revise_plan(self.__dict__, self._overridden(WATCHED_METHODS))
        choose_engines = partial(self._choose_engines, fit, train_batches, options)
        with fit.using_engines(choose_engines), self._around_epochs(fit):
            for _ in range(n_epochs):
                self.notify("on_epoch_begin", dataset_train=train, dataset_valid=valid)
                if self._update_components():  # A callback may have set parameters.
                    fit.choose_engines()
                self.run_single_epoch(
                    train_batches, training=True, prefix="train", step_fn=self.train_step, **options
                )
                self.run_single_epoch(
                    valid_batches,
                    training=False,
                    prefix="valid",
                    step_fn=self.validation_step,
                    **options,
                )
                self.notify("on_epoch_end", dataset_train=train, dataset_valid=valid)
                if fit.progress.stopping:
                    break

    def _datasets_of_fit(
        self, fit: RunningFit, X: Data, y: Data | None, fit_params: Params
    ) -> Split:
        """Return the training and the validation dataset, as skorch's `fit_loop` would."""
        self._seed_split(fit)
        split_params = without_loop_arguments(fit_params)
        if sklearn.get_config()["enable_metadata_routing"]:
            routed = process_routing(self, fit_params.get("_routing_method", "fit"), **split_params)
            split_params = routed.get("splitter", {"split": {}})["split"]
        return self.get_split_datasets(X, y, **split_params)

    def _seed_split(self, fit: RunningFit) -> None:
        # Seeded again, since a resumed fit has just taken over the earlier run's seed.
        seed_all(fit.seed(), Stream.SPLIT, device=fit.plan.step.device)

    def _batches_of_fit(
        self, X: Data, train: AnyDataset, valid: AnyDataset | None
    ) -> tuple[Iterable[Any], Iterable[Any] | None]:
        train_batches = self.get_iterator(train, training=True)
        valid_batches = None if valid is None else self.get_iterator(valid, training=False)
        return train_batches, valid_batches

    def run_single_epoch(
        self,
        iterator: Iterable[Any] | None,
        training: bool,
        prefix: str,
        step_fn: StepFunction,
        **fit_params: Any,
    ) -> None:
        """Run one pass over the training or the validation batches, and record it in `history`.

        Parameters
        ----------
        iterator : iterable of batches or None
            None skips the pass.
        training : bool
            Whether the batches train the net.
        prefix : str
            What the names of the recorded values begin with: "train" or "valid".
        step_fn : callable
            Takes a batch and `fit_params`, and returns a dict with "loss" and "y_pred".
        **fit_params
            Arguments for the module.
        """
        if iterator is None:
            return
        with self._in_any_fit() as fit:
            fit.revise_plan(self.__dict__, self._overridden(WATCHED_METHODS))
            fit.run_pass(
                iterator,
                partial(step_fn, **fit_params),
                training=training,
                prefix=prefix,
                is_nets_step=step_fn == (self.train_step if training else self.validation_step),
            )

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net, and then on each callback.

        Parameters
        ----------
        method_name : str
            The hook, such as "on_epoch_end".
        **cb_kwargs
            Its arguments.
        """
        self._any_fit().notify(self, method_name, cb_kwargs)
        self._share_parts()

    def on_batch_begin(
        self, net: NeuralNet, batch: object = None, training: bool = False, **kwargs: object
    ) -> None:
        """Add a row for a batch to `history`.

        Parameters
        ----------
        net : skorch.NeuralNet
            This net.
        batch : tuple
            The batch that is about to be computed.
        training : bool, default=False
            Whether it is a training batch.
        **kwargs
            Further arguments of the hook.
        """
        is_replaced = overrides(self, "on_batch_begin", NeuralNet, after=AccelerateMixin)
        if is_replaced or history_class(self.history_) is not History:
            super().on_batch_begin(net, batch=batch, training=training, **kwargs)
        else:
            batch_rows(self.history_).append({})

    def get_iterator(self, dataset: AnyDataset, training: bool = False) -> Iterable[Any]:
        """Return the batches of a dataset.

        Parameters
        ----------
        dataset : torch.utils.data.Dataset
            The rows to load.
        training : bool, default=False
            Whether to use `iterator_train` rather than `iterator_valid`.

        Returns
        -------
        iterable of batches
        """
        loader = super().get_iterator(dataset, training=training)
        return loader if training else with_own_generator(loader, self._is_in_group())

    # One batch

    def train_step(self, batch: object, **fit_params: Any) -> Step:
        """Add the gradient of one batch, and update the weights if its window ends here.

        Parameters
        ----------
        batch : tuple
            Features and targets. Outside a fit, it makes an update by itself.
        **fit_params
            Arguments for the module.

        Returns
        -------
        dict
            The batch's "loss", and the module's output as "y_pred".
        """
        fit = self._running_fit
        if fit is not None and fit.progress.window is not None:
            return fit.updater().train_step(batch, fit_params)
        with self._in_any_fit() as fit:
            return fit.train_on_batch(batch, fit_params)

    def train_step_single(self, batch: object, **fit_params: Any) -> Step:
        """Compute the loss of one batch under autocast, and add its gradient to the weights'.

        Parameters
        ----------
        batch : tuple
            Features and targets.
        **fit_params
            Arguments for the module.

        Returns
        -------
        dict
            The batch's "loss", and the module's output as "y_pred".
        """
        if not overrides(self, "train_step_single", NeuralNet, after=AccelerateMixin):
            return self._any_fit().engine.train_step(batch, fit_params)
        with self._precision().autocast():
            return super().train_step_single(batch, **fit_params)

    def _step_optimizer(self, step_fn: Closure | None) -> None:
        step_optimizers([getattr(self, name + "_") for name in self._optimizers], step_fn)

    def infer(self, x: object, **fit_params: Any) -> Any:
        """Run the module on one batch, on its device and in its precision.

        Parameters
        ----------
        x : tensor, array or dict of them
            The features.
        **fit_params
            Arguments for the module.

        Returns
        -------
        tensor or container of tensors
            The output. Under mixed precision it is widened to float32. Of a mapping with "logits"
            these alone are returned, unless code of the user's may want the rest.
        """
        precision = self._precision()
        infer = self._infer_binary if self._is_left_to_binary_infer() else super().infer
        fit = self._running_fit
        if fit is not None and fit.plan.compile_options is not None:
            # With `compile=True` skorch has compiled the modules, as accelerate's `prepare` does.
            is_compiled = self.compile or fit.plan.prepared_mode is not None
            infer = infer if is_compiled else fit.compile(infer)

        with precision.autocast():
            y_pred = infer(to_device(x, self._fitted_model.placed_on), **fit_params)
        if logits.has_logits(y_pred) and not self._may_want_mapping():
            y_pred = self._logits_for_step(y_pred)
        return y_pred if precision.name == "no" else convert_to_fp32(y_pred)

    def _logits_for_step(self, output: Any) -> Any:
        if self._running_fit is not None:
            logits.check_criterion(self._fitted_model.criterion)
        return output["logits"]

    def _is_left_to_binary_infer(self) -> bool:
        if not isinstance(self, NeuralNetBinaryClassifier):
            return False
        return not overrides(self, "infer", NeuralNetBinaryClassifier, after=AccelerateMixin)

    def _infer_binary(self, x: object, **fit_params: Any) -> Any:
        """Stand in for `NeuralNetBinaryClassifier.infer`, which fails on a mapping."""
        output = super(NeuralNetBinaryClassifier, self).infer(x, **fit_params)
        return logits.flat_for_binary(logits.logits_of(output))

    def _may_want_mapping(self) -> bool:
        """Tell whether the module's output reaches any code of the user's."""
        if any(overrides(self, name, AccelerateMixin, *SKORCH_NETS) for name in logits.READERS):
            return True
        functions = list(self._fitted_model.parts.criteria.values())
        if callable(self.predict_nonlinearity):
            functions.append(self.predict_nonlinearity)
        return not all(map(logits.takes_only_tensors, functions))

    def get_loss(self, y_pred: object, y_true: object, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Return the loss of one batch.

        Parameters
        ----------
        y_pred : tensor or container of tensors
            The module's output.
        y_true : tensor, array or container of them
            The targets, which are moved to the net's device.
        *args, **kwargs
            `X` and `training`, as in skorch.

        Returns
        -------
        torch.Tensor
        """
        y_true = to_device(y_true, self._fitted_model.placed_on)
        fit = self._running_fit
        with nullcontext() if fit is None else fit.precision.safe_losses():
            if logits.has_logits(y_pred):
                return self._loss_of_mapping(y_pred, y_true, *args, **kwargs)
            return super().get_loss(y_pred, y_true, *args, **kwargs)

    def _loss_of_mapping(self, y_pred: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        if overrides(self, "get_loss", *SKORCH_NETS, after=AccelerateMixin):
            return super().get_loss(y_pred, *args, **kwargs)
        if logits.takes_only_tensors(self._fitted_model.criterion):
            return super().get_loss(self._logits_for_step(y_pred), *args, **kwargs)
        with logits.explaining_errors():
            return super().get_loss(y_pred, *args, **kwargs)

    # Predicting

    def forward(self, X: Data, training: bool = False, device: Device = "cpu") -> Any:
        """Return the module's output for all rows.

        Parameters
        ----------
        X : array-like, dict of arrays or dataset
            The features.
        training : bool, default=False
            Whether to run in training mode, as for Monte Carlo dropout.
        device : str or torch.device, default="cpu"
            Where to gather the output.

        Returns
        -------
        tensor or tuple of tensors
        """
        with rng_lock() if training else nullcontext():  # The training loader draws numbers too.
            return super().forward(X, training=training, device=device)

    def evaluation_step(self, batch: object, training: bool = False) -> Any:
        """Return the module's output for one batch.

        Parameters
        ----------
        batch : tuple
            Features and targets, of which the targets are not used.
        training : bool, default=False
            Whether to run in training mode. That changes no running statistic.

        Returns
        -------
        tensor or container of tensors
        """
        if not training:
            return super().evaluation_step(batch, training=False)
        with rng_lock(), scratch_buffers(self._fitted_model.torch_modules()):
            return super().evaluation_step(batch, training=True)

    def _get_predict_nonlinearity(self) -> Callable[[Any], Any]:
        nonlinearity = super()._get_predict_nonlinearity()
        given = self.predict_nonlinearity
        is_users = callable(given) and not logits.takes_only_tensors(given)
        if is_users:
            return nonlinearity
        return partial(logits.on_logits, nonlinearity)

    # Building, and changing parameters

    def initialize(self) -> Self:
        """Build the modules, criteria, optimizers and callbacks, and start a new history.

        Returns
        -------
        self
        """
        model = self._fitted_model
        with rng_lock():
            model.seed = None if self.random_state is None else draw_seed(self.random_state)
            model.placed_on = None
            self.scaler_ = None
            with self._building():
                super().initialize()
            model.placed_on = None  # A trial prediction may have placed a part of the new model.
            if model.seed is None:
                # Drawn last, so that `torch.manual_seed` gives the weights of a plain skorch net.
                model.seed = draw_seed(None)

        for _, callback in self.callbacks_:
            if isinstance(callback, OwnCallback):
                callback._after_initialize(self._stored_model().weight_digests)
        return self

    @contextmanager
    def _building(self) -> Iterator[None]:
        """Span the building of the net's modules, and note what their frozen weights are like."""
        if self._is_built_for_data:  # A Keras net trains copies, and so can build its model again.
            with self._settings_in_force().building():
                yield
            return

        # The earlier weights are kept until the end, so that no new one can get their address.
        previous_model = StoredModel(copy.copy(self._fitted_model))
        with self._settings_in_force().building():
            yield
        may_freeze = any(isinstance(callback, ParamMapper) for _, callback in self.callbacks_)
        digests = frozen.initial_digests(
            self._stored_model(), previous_model, self._initial_digests or {}, may_freeze=may_freeze
        )
        if digests:
            self._initial_digests = digests

    def initialize_callbacks(self) -> Self:
        """Build the callbacks, and send the default log to the accelerator.

        Returns
        -------
        self
        """
        wrong_place.check_not_sklearn(self.callbacks)
        super().initialize_callbacks()
        arrange_callbacks(self, dict(self._uniquely_named_callbacks()))
        self._forget_schedules()
        return self

    def set_callbacks(self, *callbacks: object) -> Self:
        """Set callbacks of `sklearn.callback`, such as `ProgressBar` and `ScoringMonitor`.

        Each `fit` or `partial_fit` is a task named "fit", with a task named "epoch" for each epoch.
        A callback that returns True at the end of an epoch stops the fit.

        The hooks get X and y as they were passed to `fit`, with any rows that `train_split` holds
        out. X is None if it has no length. `ScoringMonitor` is refused then, and if there is no y.

        At the end of a task, `fitted_estimator` is a copy of the net that can only predict. It has
        the weights that the fit would end with if it stopped there, so under
        `EarlyStopping(load_best=True)` those of the best epoch so far. It is None for a task that
        has failed or was cut short.

        `ResumeCheckpoint` tells fits apart by each callback other than those two: by its code, and
        by the attributes that it has before `setup`, unless their names end in `_`. A resumed fit
        restores the plain data that the callback has gathered, and calls no hook for the epochs
        that it skips.

        With `num_processes`, the first worker reports the epochs to a copy of each callback, as
        with `n_jobs`. Under a launcher, each process calls the callbacks that it has set. Clones
        share the callbacks, and a pickle has copies of them, unless it is made during a fit.

        Parameters
        ----------
        *callbacks : sklearn.callback.FitCallback
            They replace any earlier ones. Those of skorch and Keras go into `callbacks` instead.

        Returns
        -------
        self
        """
        wrong_place.check_not_skorch(callbacks)
        return super().set_callbacks(*callbacks)

    def get_metadata_routing(self) -> MetadataRouter:
        """Tell scikit-learn which metadata the net, its splitter and its callbacks request.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRouter
        """
        # The version of `CallbackSupportMixin` would leave out skorch's route to the splitter.
        router = super(CallbackSupportMixin, self).get_metadata_routing()
        return sklearn_callbacks.add_routes(self, router)

    def set_params(self, **params: Any) -> Self:
        """Set parameters as skorch does, and keep each for the next `fit` too.

        Parameters
        ----------
        **params
            The new values. If one is refused, none is set.

        Returns
        -------
        self
        """
        # skorch raises on some of these in a fitted net, and ignores others.
        set_directly = {
            name: value
            for name, value in params.items()
            if name.startswith(("iterator_", "dataset", "callbacks")) or name in self._optimizers
        }
        for_skorch = {name: value for name, value in params.items() if name not in set_directly}
        built_from = {*self._modules, *self._criteria, "compile"}
        rebuilds = self.initialized_ and any(
            name.partition("__")[0] in built_from for name in for_skorch
        )
        has_new_optimizer = any(name in self._optimizers for name in set_directly)

        with self._rollback():
            self._params_to_validate = self._params_to_validate | set(set_directly)
            self.__dict__.update(set_directly)
            if any(name.startswith("callbacks") for name in set_directly):
                with keeping_schedules(self, self._fitted_model):
                    self._initialize_callbacks()

            if rebuilds:
                self._set_params_and_rebuild(for_skorch)
            else:
                self._set_params_in_place(for_skorch)
            # skorch only passes on an option such as `optimizer__momentum`, without storing it.
            for name, value in for_skorch.items():
                if self._is_virtual_param(name) and name.count("__") == 1:
                    self.__dict__[name] = value

            if self.initialized_ and has_new_optimizer and not rebuilds:
                self._initialize_optimizer()
                self._forget_schedules()
            if self.initialized_ and "device" in params:
                self._settings_in_force().place()
                self._fitted_model.move_training_state()
        return self

    def _set_params_and_rebuild(self, params: Params) -> None:
        with self._building():
            super().set_params(**params)
        self._forget_schedules()
        model = self._fitted_model
        if model.placed_on is not None:
            model.move_to(model.placed_on)

    def _set_params_in_place(self, params: Params) -> None:
        if self.initialized_:
            for name in params.keys() & {"lr", "optimizer__lr"}:
                set_rate(params[name], self._fitted_model, self.callbacks_)
        super().set_params(**params)

    def _forget_schedules(self) -> None:
        """Leave it to skorch to place each schedule, after a change of history or optimizer."""
        self._fitted_model.callback_states = {}
        if self._running_fit is None:
            states.drop_schedulers(getattr(self, "callbacks_", []))

    def get_params_for(self, prefix: str) -> Params:
        """Return the parameters that are routed to a component.

        Parameters
        ----------
        prefix : str
            The component, such as "optimizer" for `optimizer__momentum`.

        Returns
        -------
        dict
            The values, by their names without the prefix.
        """
        params = super().get_params_for(prefix)
        if prefix == "callbacks__print_log" and params.get("sink") == "auto":
            del params["sink"]
        return params

    def _get_params_for(self, prefix: str) -> Params:
        # Sifting all attributes as skorch does would take a tenth of a small prediction.
        return params_for(
            prefix, {name: value for name, value in self.__dict__.items() if prefix in name}
        )

    def _get_param_names(self) -> list[str]:
        return [name for name in super()._get_param_names() if not name.startswith("_")]

    # Saving and loading

    def state_dict(self) -> Params:
        """Return a copy of all that the next epoch depends on.

        Returns
        -------
        dict
            Weights, optimizer state, history, seed and what the callbacks have learnt, as numbers,
            strings, containers and CPU tensors.
        """
        self.check_is_fitted()
        self._before_storing()
        in_fit = self._running_fit is not None
        return dump_state(
            self, self._stored_model(), seed=self._settings_in_force().seed(), in_fit=in_fit
        )

    def load_state_dict(self, state: Params) -> Self:
        """Take on a training state. The net need not be fitted.

        Parameters
        ----------
        state : dict
            What `state_dict` has returned.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the state does not fit the net, which then stays as it was.
        """
        in_fit = self._running_fit is not None
        with self._rollback():
            self._before_storing()
            load_state(self, self._stored_model(), state, build_for=self._build_for, in_fit=in_fit)
        return self

    def _build_for(self, state: Params) -> None:
        if not self.initialized_:
            self.initialize()

    def _before_storing(self) -> None:
        """Get ready to save or load, which needs the weights in one piece."""
        self._share_parts()
        if self._running_fit is not None:
            self._running_fit.strategy.check_whole()

    def save_state(self, path: PathLike, trainable_only: bool = False) -> None:
        """Write the training state to one safetensors file.

        Parameters
        ----------
        path : str or path-like
            An earlier file there is replaced only once the new one is whole.
        trainable_only : bool, default=False
            Whether to leave out the frozen weights that a new net with the same parameters has too,
            such as the base of a LoRA model. To find them, the module is built once more. Only a
            net with the same frozen weights can load the file. A frozen weight that has trained
            earlier, or that a build function draws without `random_state`, is saved all the same.
            The weights of a model or backbone that you have passed are yours to keep.

        Notes
        -----
        The file holds weights, optimizers, schedules, the loss scaler, callbacks, history, seed,
        labels and feature names. For a Keras model it also holds which weights are frozen, the
        states of recurrent layers, the numbers and arrays of your own layers, any number that has
        changed in one of Keras's, and what you have compiled `module_` with. It cannot hold a loss
        of your own, or a random constant in a closure or in the model's graph. Loading raises
        unless the net has the same.

        A state that a callback saves during a fit resumes that fit at the next epoch, patience
        included. To choose what is stored of your callback, give it `state_dict` and
        `load_state_dict`. Otherwise its data attributes are stored: those that end in an underscore
        for a skorch callback, and those that are not constructor parameters for a Keras callback.

        A replaced file keeps its permissions, and a kill can leave a `<name>.<id>.tmp` behind.
        `save_params`, `LivePlot` and the checkpoint callbacks of skorch and Keras replace their
        files in the same way.

        `trainable_only` takes the memory of a second model while it saves, and warns if much of the
        base stays in the file. A weight that the build function draws from `random_state` is left
        out, so loading needs the same seed. A frozen weight that `load_params`, a callback or batch
        norm has changed is saved. So is that of a torch module which you have frozen by hand after
        `initialize`; freeze it beforehand, or with `Freezer`.
        """
        left_out: Digests = {}
        if trainable_only:
            self.check_is_fitted()
            self._before_storing()
            fit = self._running_fit
            frozen_weights = self._frozen_weights() if fit is None else fit.identity.frozen
            left_out = frozen_weights.unchanged()
            frozen_weights.warn_if_many_are_kept(left_out)
        with replaced(self._fitted_model, left_out=left_out) if left_out else nullcontext():
            state = self.state_dict()
        write_state(state, path)

    def load_state(self, path: PathLike) -> Self:
        """Read a file from `save_state`, which runs no code. The net need not be fitted.

        Parameters
        ----------
        path : str or path-like
            The file.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the file is damaged, does not fit the net, or has left out frozen weights that the
            net does not have. The net then stays as it was.
        """
        return self.load_state_dict(read_state(path, to_disk=self._may_keep_weights_on_disk()))

    def save_params(
        self,
        f_params: File | None = None,
        f_optimizer: File | None = None,
        f_criterion: File | None = None,
        f_history: File | None = None,
        use_safetensors: bool = False,
        **kwargs: File | None,
    ) -> None:
        """Save parts as skorch does, replacing earlier files only once all new ones are whole.

        Parameters
        ----------
        f_params, f_optimizer, f_criterion, f_history : path, open file or None, default=None
            Where to write the module's weights and each other part. None leaves a part out.
        use_safetensors : bool, default=False
            Whether to write safetensors rather than torch's format.
        **kwargs
            Files for further parts, as `f_<name>`.
        """
        named = {"f_params": f_params, "f_optimizer": f_optimizer, "f_criterion": f_criterion}
        with params_files.drafts({**named, "f_history": f_history, **kwargs}) as files:
            super().save_params(**files, use_safetensors=use_safetensors)

    def load_params(self, *args: Any, **kwargs: Any) -> None:
        """Load parts as skorch does. If any file fails, the net stays as it was.

        Parameters
        ----------
        *args, **kwargs
            The files as in `save_params`, or a skorch `Checkpoint` as `checkpoint`.

        Notes
        -----
        A Keras net refuses weights that were trained on other columns, categories, dates or classes
        than it was initialized with. To reuse weights for other data, call `save_weights` and
        `load_weights` of `module_`.
        """
        history = self.history_
        # skorch cannot load to the device None.
        on_cpu = replaced(self, device="cpu") if self.device is None else nullcontext()
        with self._rollback(), on_cpu, params_files.loading() as undo:  # noqa: SIM117
            with replaced(self, _undo_loading=undo):
                super().load_params(*args, **kwargs)

        self._stored_model().after_loading_params()
        if self._running_fit is None:
            self._fitted_model.placed_on = None
        if self.history_ is not history:
            self._forget_schedules()

    def _get_module(self, name: str, msg: str) -> params_files.Stateful:
        """Return what `save_params` and `load_params` take the state of."""
        part = None
        if self.initialized_:
            self._before_storing()
            part = self._stored_model().part_in_files(name.removesuffix("_"))
        if part is None:
            part = super()._get_module(name, msg)
        if self._undo_loading is not None:
            params_files.back_up(part, self._undo_loading)
        return part

    # Copying

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        make, args, state = super().__reduce_ex__(protocol)[:3]
        model_state = pickles.model_part(state)
        training_data = self._stored_model().training_data(self.history_)
        definitions = main_module.definitions([type(self), state], model_state, training_data)
        if not definitions:
            return make, args, state
        return main_module.Prelude(self._define_in_main, definitions), (type(self),), state

    @staticmethod
    def _define_in_main(definitions: Params) -> Callable[[type], object]:
        """Pickles call this by name, before they look up anything in `__main__`."""
        return main_module.define(definitions)

    def __getstate__(self) -> Params:
        self._before_storing()
        return pickles.encode(
            self,
            pickles.attributes_of(self),
            self._fitted_model,
            accelerator_defaults=self._settings_in_force().defaults(),
            in_fit=self._running_fit is not None,
        )

    def __setstate__(self, state: Params) -> None:
        self.__dict__.pop("_fitted_model", None)
        self.__dict__.update(pickles.decode(state, self, self._fitted_model))
        self._share_parts()

    def __copy__(self) -> Self:
        """Return a deep copy, except while scikit-learn makes a hook's `fitted_estimator`.

        scikit-learn makes that with `copy.copy`. It then gets a finished net that can only predict.
        """
        if self._sklearn_tasks is None or not self._sklearn_tasks.offers_fitted_copy:
            return copy.deepcopy(self)
        twin = copy_to_predict(self)
        if self._running_fit is not None:
            twin._finish_training()
            self._running_fit.callbacks.give_best_weights(twin, twin._fitted_model)
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())  # The stored state shares nothing with the net.
        twin.accelerator = self.accelerator
        return twin

    def __sklearn_clone__(self) -> Self:
        params = self.get_params(deep=False)
        callbacks = [value for name, value in params.items() if name.startswith("callbacks")]
        shared = [*optuna.trials_in(callbacks), *self._shared_with_clones()]
        with DetachingCopies():
            twin = type(self)(**clone_together(params, shared))
        for name in vars(self).keys() & CLONED_ATTRIBUTES:
            setattr(twin, name, clone(vars(self)[name], safe=False))
        twin._fitted_model.accelerator_defaults = self._fitted_model.accelerator_defaults
        if isinstance(self.history_, History) and history_class(self.history_) is not History:
            twin.history_ = copy.copy(self.history_)  # The user has chosen its class.
            list.clear(twin.history_)
        return twin.set_callbacks(*sklearn_callbacks.callbacks_in(vars(self)))

    def _shared_with_clones(self) -> list[object]:
        """Return the objects among the parameters that a clone must get as they are."""
        return []

    # scikit-learn's HTML view

    def _html_repr(self) -> str:
        return estimator_html_repr(self) + summary.as_html_line(self._html_facts())

    def _get_fitted_attr_html(self, doc_link: str = "") -> Params:
        return summary.with_facts(super()._get_fitted_attr_html(doc_link), self._html_facts())

    def _html_facts(self) -> summary.Facts:
        return summary.facts_of(self._settings_in_force()) if self.initialized_ else {}

    # The fitted model

    @cached_property
    def _fitted_model(self) -> FittedModel:
        return FittedModel()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name.endswith("_"):
            self._share_parts()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name.endswith("_"):
            self._share_parts()

    def _share_parts(self) -> None:
        """Give the fitted model the objects that attributes such as `module_` now refer to.

        An assignment does this at once. Code that writes to `vars(net)` bypasses `__setattr__`, so
        hooks, fits, predictions and storing do it too.
        """

        def built(names: list[str]) -> Params:
            return {name: getattr(self, name + "_", None) for name in names}

        self._fitted_model.parts = Parts(
            modules=built(self._modules),
            criteria=built(self._criteria),
            optimizers=built(self._optimizers),
        )

    @contextmanager
    def _with_attributes(self, **attributes: object) -> Iterator[None]:
        """In a block, give the net other attributes, such as a prepared copy as its `module_`."""
        try:
            with replaced(self, **attributes):
                self._share_parts()
                yield
        finally:
            self._share_parts()

    # What a new net with the same parameters would be like

    def _frozen_weights(self) -> frozen.FrozenWeights:
        return frozen.FrozenWeights(self._stored_model(), self._digests_of_new_net)

    def _digests_of_new_net(self) -> Digests:
        """Hash the weights that a new net has. Without a numeric seed it has other random ones."""
        has_seed = isinstance(self.random_state, int | np.integer)
        seed = self._settings_in_force().seed()
        if not has_seed:
            seed += 1  # Any other seed shows which weights are random.
        with self._built_again(seed) as new:
            new.adapt(self._stored_model().adaptations())
            return frozen.digests_of_new(new, initial=self._initial_digests or {})

    def _digests_with_other_seed(self) -> list[str]:
        """Hash the weights that the modules have if they are built with another seed."""
        with self._built_again(self._settings_in_force().seed() + 1) as new:
            return new.weight_digests()

    @contextmanager
    def _built_again(self, seed: int) -> Iterator[StoredModel]:
        """Yield the model of a throwaway net, which is built as `initialize` does it."""
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self), _fitted_model=copy.copy(self._fitted_model))
        # The twin prints nothing, and takes no room on the net's device.
        vars(twin).update(_running_fit=None, verbose=0, device=None)

        with self._stored_model().preserved():
            with twin._rollback(), seeded(seed, Stream.WEIGHTS), twin._fitted_model.building():
                twin._initialize_module()
                twin._initialize_criterion()
            yield twin._stored_model()

    # What the parts of a fit are given in place of the net

    def _settings_in_force(self) -> Settings:
        return Settings(
            model=self._fitted_model,
            accelerator=self.accelerator,
            given_device=self.device,
            mixed_precision=self.mixed_precision,
            gradient_accumulation_steps=self.gradient_accumulation_steps,
            num_processes=self.num_processes,
            random_state=self.random_state,
            unwrap_after_train=self.unwrap_after_train,
            in_worker=self._worker_link is not None,
        )

    def _overridden(self, methods: Iterable[str]) -> frozenset[str]:
        """Return those of some methods that the user has replaced."""
        stock = self._stock_classes()
        return frozenset(name for name in methods if overrides(self, name, *stock))

    def _forward_methods(self) -> ForwardMethods:
        return ForwardMethods(
            set_training=self._set_training,
            infer=method_of(self, "infer"),
            get_loss=method_of(self, "get_loss"),
            evaluation_step=method_of(self, "evaluation_step"),
        )

    def _loop_methods(self, callbacks: CallbackDispatcher) -> LoopMethods:
        return LoopMethods(
            history=partial(getattr, self, "history"),
            as_batch=self._as_batch,
            notify=method_of(self, "notify"),
            show_outputs=partial(callbacks.show_outputs, self),
            train_step_single=method_of(self, "train_step_single"),
            validation_step=method_of(self, "validation_step"),
            overrides_step_single=lambda: bool(self._overridden(["train_step_single"])),
            get_train_step_accumulator=method_of(self, "get_train_step_accumulator"),
            get_all_learnable_params=method_of(self, "get_all_learnable_params"),
            step_optimizers=method_of(self, "_step_optimizer"),
            zero_grad=self._zero_grad_optimizer,
        )

    def _any_fit(self) -> RunningFit:
        """Return the running fit, or a new one for a single step or hook outside any fit."""
        return self._running_fit or self._new_fit(is_fit=False)

    def _in_any_fit(self) -> AbstractContextManager[RunningFit]:
        """Like `_any_fit`, for a block in which the net's other methods must find the same one."""
        if self._running_fit is not None:
            return nullcontext(self._running_fit)
        return self._with_running_fit(self._new_fit(is_fit=False))

    @contextmanager
    def _with_running_fit(self, fit: RunningFit) -> Iterator[RunningFit]:
        with replaced(self, _running_fit=fit):
            yield fit

    def _precision(self) -> Precision:
        if self._running_fit is not None:
            return self._running_fit.precision
        return self._settings_in_force().for_prediction()

    def _is_in_group(self) -> bool:
        return self._running_fit is not None and self._running_fit.plan.is_distributed

    def _rollback(self) -> AbstractContextManager[None]:
        self._share_parts()
        return rollback(self, self._fitted_model)

    # What `KerasNet` does differently

    def _stock_classes(self) -> tuple[type, ...]:
        """Return the classes whose methods are ours or skorch's, and so no overrides."""
        return AccelerateMixin, NeuralNet

    def _stored_model(self) -> StoredModel:
        return StoredModel(self._fitted_model)

    def _model_replica(self) -> Replica:
        return Replica(self._fitted_model)

    def _search_task(self) -> Search | None:
        """Return the task of `vectorized` that the calling code runs in, if it matters."""
        return None

    def _may_keep_weights_on_disk(self) -> bool:
        """Tell whether the weights are to be mapped from files, if they are large."""
        return False

    def _with_sharding(self, plan: FitPlan) -> FitPlan:
        return plan

    def _plain_engine(self, plan: FitPlan, precision: Precision, progress: Progress) -> Engine:
        return TorchEngine(plan, self._fitted_model, precision, progress, self._forward_methods())

    def _choose_engines(
        self, fit: RunningFit, train_batches: Iterable[Any], options: Params, plan: FitPlan
    ) -> tuple[FitPlan, Engines]:
        """Return the plan with its engines decided, and those engines."""
        engine = self._plain_engine(plan, fit.precision, fit.progress)
        return plan, Engines(train=engine, valid=engine)

    def _around_epochs(self, fit: RunningFit) -> AbstractContextManager[None]:
        return nullcontext()

    def _finish_training(self) -> None:
        """Do what a model needs done after its last epoch, before `on_train_end`."""

    def _update_components(self) -> bool:
        """Rebuild the parts that are outdated, and tell whether that changes the step."""
        return False

    def _as_batch(self, batch: Any, training: bool) -> Any:
        """Return a batch in the form that the step methods take."""
        return batch


def _train_as_worker(
    call: FitCall, tasks: SklearnTasks | None, net: AccelerateMixin, link: WorkerLink
) -> None:
    # The link stays, since the net is pickled for the calling process with that one's settings.
    net._worker_link = link
    with replaced(net, _sklearn_tasks=tasks):
        net._run_fit(call)
