"""`AccelerateMixin`: device placement, mixed precision and accumulation for any skorch net.

The class stores the parameters and keeps skorch's overridable methods. Each method hands its job
to a collaborator; docs/architecture.md has the map.
"""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from sklearn.base import clone
from skorch import NeuralNet
from skorch.history import History
from skorch.utils import params_for
from torch.amp import GradScaler

from ._callbacks.hooks import arrange_callbacks
from ._callbacks.rates import set_rate
from ._callbacks.traits import OwnCallback
from ._compat import optuna
from ._distributed import workers
from ._engines.base import TorchEngine
from ._fit import reporting, update
from ._fit.adapter import ModelAdapter
from ._fit.context import FitContext, running_fit
from ._fit.loop import Pass
from ._fit.precision import Precision
from ._fit.progress import NetState
from ._fit.rollback import rollback
from ._fit.settings import Settings
from ._storage import main_module, params_files, pickles
from ._storage.callbacks import forget_schedules
from ._storage.files import read_state, write_state
from ._storage.state import TrainingState
from ._utils.cloning import clone_together
from ._utils.devices import to_device
from ._utils.files import PathLike
from ._utils.history import batch_rows
from ._utils.modules import DetachingCopies, scratch_buffers
from ._utils.overrides import overrides
from ._utils.seeding import Stream, brief_turn, draw_seed, seed_all, seeded, without_draw
from ._utils.types import AnyDataset, Data, Device, File, Params, Step, StepFunction, T

# A mixin has no base of its own, but type checkers must know that it will meet a net.
if TYPE_CHECKING:
    from skorch import NeuralNet as NetBase
else:
    NetBase = object


class AccelerateMixin(NetBase):
    """Train a skorch net through Hugging Face accelerate.

    Put the mixin before the net class. It adds the parameters below to those of the net.

    Parameters
    ----------
    accelerator : accelerate.Accelerator or None, default=None
        Supplies device, precision, loss scaler, accumulation, compiling, trackers and `print`.
        The net leaves nothing in it, so any number of nets can share one.
    device : str, torch.device or None, default=None
        None leaves placement to accelerate.
    mixed_precision : {"no", "bf16", "fp16"} or None, default=None
        None takes the accelerator's. "fp16" scales the loss with a `GradScaler`.
    gradient_accumulation_steps : int or None, default=None
        Batches per update. None takes the accelerator's.
    num_processes : int or None, default=None
        `fit` starts that many workers, which share each batch, and returns an ordinary fitted net.
        None takes the processes of `accelerate launch` or `torchrun`; 1 trains alone even there.
    random_state : int, numpy.random.RandomState or None, default=None
        Seeds weights, order, split and dropout, and leaves the global generators as they were.
    sync_batchnorm : bool, default=False
        With several processes, batch norm uses the statistics of the whole batch.
    unwrap_after_train : bool, default=True
        False keeps mixed precision for prediction.
    callbacks__print_log__sink : callable or "auto", default="auto"
        "auto" prints through the accelerator, and not at all at `verbose=0`.

    Attributes
    ----------
    scaler_ : torch.amp.GradScaler or None
        The net's own loss scaler.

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

    def __init__(
        self,
        *args: Any,
        accelerator: Accelerator | None = None,
        device: Device | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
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
        self.num_processes = num_processes
        self.random_state = random_state
        self.sync_batchnorm = sync_batchnorm
        self.unwrap_after_train = unwrap_after_train
        self._net_state = NetState()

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
        with self._rollback():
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
        self.check_training_readiness()
        with self._rollback():
            if not self.initialized_:
                self.initialize()
            if workers.are_needed(self.num_processes):
                return self._in_workers(methodcaller("_train_here", X, y, classes, fit_params))
            return self._train_here(X, y, classes, fit_params)

    def _train_here(self, X: Data, y: Data | None, classes: Data | None, params: Params) -> Self:
        with self._fitting() as fit:
            fit.take_arguments((X, y), classes, params)
            return super().partial_fit(X, y, classes=classes, **params)

    def _in_workers(self, train: Callable[[NeuralNet], object]) -> Self:
        workers.fit_in_workers(self._adapter(), methodcaller("_adapter"), train)
        return self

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
        with self._fitting() as fit, fit.running_epochs(epochs) as n_left:
            # Seeded again, since a resumed fit has just taken over the earlier run's seed.
            seed_all(fit.settings.seed(), Stream.SPLIT, device=fit.device)
            return super().fit_loop(X, y, n_left, **fit_params)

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
        if iterator is not None:
            Pass(self._context(), training, prefix, step_fn, fit_params).run(iterator)

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net, and then on each callback.

        Parameters
        ----------
        method_name : str
            The hook, such as "on_epoch_end".
        **cb_kwargs
            Its arguments.
        """
        self._context().notify(method_name, cb_kwargs)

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
        if is_replaced or type(self.history_) is not History:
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
        return loader if training else without_draw(loader, self._is_in_group())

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
        return update.train_step(self._context(), batch, fit_params)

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
            return self._context().engine.train_step(batch, fit_params)
        with self._precision().autocast():
            return super().train_step_single(batch, **fit_params)

    def _step_optimizer(self, step_fn: update.Closure | None) -> None:
        update.step_optimizers([getattr(self, name + "_") for name in self._optimizers], step_fn)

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
            The output. Under mixed precision it is widened to float32.
        """
        precision, fit = self._precision(), running_fit(self)
        infer = super().infer if fit is None else fit.compiled(super().infer)
        with precision.autocast():
            y_pred = infer(to_device(x, self._net_state.placed_on), **fit_params)
        return y_pred if precision.name == "no" else convert_to_fp32(y_pred)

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
        y_true, fit = to_device(y_true, self._net_state.placed_on), running_fit(self)
        with nullcontext() if fit is None else fit.precision.safe_losses():
            return super().get_loss(y_pred, y_true, *args, **kwargs)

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
        with brief_turn() if training else nullcontext():  # The training loader draws numbers too.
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
        with brief_turn(), scratch_buffers(self._adapter().torch_modules()):
            return super().evaluation_step(batch, training=True)

    # Building, and changing parameters

    def initialize(self) -> Self:
        """Build the modules, criteria, optimizers and callbacks, and start a new history.

        Returns
        -------
        self
        """
        state = self._net_state
        with brief_turn():
            state.seed = None if self.random_state is None else draw_seed(self.random_state)
            state.placed_on = self.scaler_ = None
            with Settings(self._adapter()).building():
                super().initialize()
            state.placed_on = None
            if state.seed is None:
                # Drawn last, so that `torch.manual_seed` gives the weights of a plain skorch net.
                state.seed = draw_seed(None)
        for _, callback in self.callbacks_:
            if isinstance(callback, OwnCallback):
                callback._after_initialize(self._adapter())
        return self

    def initialize_callbacks(self) -> Self:
        """Build the callbacks, and send the default log to the accelerator.

        Returns
        -------
        self
        """
        super().initialize_callbacks()
        arrange_callbacks(self, dict(self._uniquely_named_callbacks()))
        self._forget_schedules()
        return self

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
        stored = [key for key in params if key.startswith(("iterator_", "dataset", "callbacks"))]
        stored += [key for key in params if key in self._optimizers]
        with self._rollback():
            self._params_to_validate = self._params_to_validate | set(stored)
            self.__dict__.update({key: params.pop(key) for key in stored})
            if any(key.startswith("callbacks") for key in stored):
                self._initialize_callbacks()
            parts = {*self._modules, *self._criteria, "compile"}
            rebuilds = self.initialized_ and any(key.partition("__")[0] in parts for key in params)
            with Settings(self._adapter()).building() if rebuilds else nullcontext():
                if self.initialized_ and not rebuilds:
                    for name in params.keys() & {"lr", "optimizer__lr"}:
                        set_rate(params[name], self, self._net_state, self.callbacks_)
                super().set_params(**params)
            live = [key for key in params if self._is_virtual_param(key) and key.count("__") == 1]
            self.__dict__.update({key: params[key] for key in live})
            if self.initialized_ and not rebuilds and set(stored) & set(self._optimizers):
                self._initialize_optimizer()
                self._forget_schedules()
            if rebuilds:
                self._forget_schedules()
                if self._net_state.placed_on is not None:
                    self._adapter().move_to(self._net_state.placed_on)
            if self.initialized_ and "device" in params:
                Settings(self._adapter()).place()
                self._adapter().move_training_state()
        return self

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
        return params_for(prefix, {k: v for k, v in self.__dict__.items() if prefix in k})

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
        return TrainingState(self._whole_adapter, running_fit(self) is not None).dump()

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
        ours = TrainingState(self._whole_adapter, running_fit(self) is not None)
        with self._rollback():
            ours.load(state, self._build_for)
        return self

    def _build_for(self, state: Params) -> None:
        if not self.initialized_:
            self.initialize()

    def save_state(self, path: PathLike) -> None:
        """Write the training state to one safetensors file.

        Parameters
        ----------
        path : str or path-like
            An earlier file there is replaced only once the new one is whole.
        """
        write_state(self.state_dict(), path)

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
            If the file is damaged or does not fit the net, which then stays as it was.
        """
        return self.load_state_dict(read_state(path))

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
        """
        history = self.history_
        with self._rollback(), params_files.loading(self, self._net_state):
            super().load_params(*args, **kwargs)
        self._adapter().after_loading()
        if running_fit(self) is None:
            self._net_state.placed_on = None
        if self.history_ is not history:
            self._forget_schedules()

    def _get_module(self, name: str, msg: str) -> params_files.Stateful:
        """Return what `save_params` and `load_params` take the state of."""
        part = self._whole_adapter().part_in_files(name[:-1]) if self.initialized_ else None
        part = super()._get_module(name, msg) if part is None else part
        return params_files.backed_up(part, self._net_state)

    # Copying

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        make, args, state = super().__reduce_ex__(protocol)[:3]
        model_state = pickles.model_part(state)
        data = self._adapter().training_data()
        definitions = main_module.definitions([type(self), state], model_state, data)
        if not definitions:
            return make, args, state
        return main_module.Prelude(self._define_in_main, definitions), (type(self),), state

    @staticmethod
    def _define_in_main(definitions: Params) -> Callable[[type], object]:
        """Pickles call this by name, before they look up anything in `__main__`."""
        return main_module.define(definitions)

    def __getstate__(self) -> Params:
        return pickles.encode(self._whole_adapter(), running_fit(self) is not None)

    def __setstate__(self, state: Params) -> None:
        attributes, self._net_state = pickles.decode(state, self)
        self.__dict__.update(attributes)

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
        for name in vars(self).keys() & {"_metadata_request", "_sklearn_output_config"}:
            setattr(twin, name, clone(vars(self)[name], safe=False))
        twin._net_state.accelerator_defaults = self._net_state.accelerator_defaults
        if isinstance(self.history_, History) and type(self.history_) is not History:
            twin.history_ = copy.copy(self.history_)  # The user has chosen its class.
            list.clear(twin.history_)
        return twin

    def _shared_with_clones(self) -> list[object]:
        """Return the objects among the parameters that a clone must get as they are."""
        return []

    # scikit-learn's HTML view

    def _html_repr(self) -> str:
        return reporting.html_view(self._adapter())

    def _get_fitted_attr_html(self, doc_link: str = "") -> Params:
        return reporting.fitted_rows(self._adapter(), super()._get_fitted_attr_html(doc_link))

    # The collaborators

    def _adapter(self) -> ModelAdapter:
        return self._make_adapter(ModelAdapter, stock=(AccelerateMixin, NeuralNet))

    def _make_adapter(self, cls: Callable[..., T], **further: object) -> T:
        names = self._modules, self._criteria, self._optimizers
        methods = self._set_training, self._step_optimizer, self._zero_grad_optimizer
        return cls(self, self._net_state, *names, *methods, self._rebuilt, **further)

    def _rebuilt(self) -> ModelAdapter:
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self))
        for name in vars(self).keys() & ModelAdapter.RECORDS:
            vars(twin)[name] = copy.copy(vars(self)[name])
        other_seed = Settings(self._adapter()).seed() + 1
        with seeded(other_seed, Stream.WEIGHTS), twin._adapter().building():
            twin._initialize_module()
            twin._initialize_criterion()
        return twin._adapter()

    def _whole_adapter(self) -> Any:
        """Return the adapter for saving or loading, which needs the weights in one piece."""
        if (fit := running_fit(self)) is not None:
            fit.strategy.check_whole()
        return self._adapter()

    def _new_context(self, is_fit: bool) -> FitContext:
        return FitContext(self._adapter(), TorchEngine, is_fit)

    def _fitting(self) -> AbstractContextManager[FitContext]:
        """Return the scope of a new fit, unless a caller has begun one."""
        fit = running_fit(self)
        return self._new_context(is_fit=True).running() if fit is None else nullcontext(fit)

    def _context(self) -> FitContext:
        """Return the running fit, or a context for a single step or hook outside any fit."""
        return running_fit(self) or self._new_context(is_fit=False)

    def _precision(self) -> Precision:
        if (fit := running_fit(self)) is not None:
            return fit.precision
        return Settings(self._adapter()).for_prediction()

    def _is_in_group(self) -> bool:
        return (fit := running_fit(self)) is not None and fit.strategy.is_distributed

    def _rollback(self) -> AbstractContextManager[None]:
        return rollback(self._adapter())

    def _forget_schedules(self) -> None:
        forget_schedules(self, self._net_state, running_fit(self) is not None)
