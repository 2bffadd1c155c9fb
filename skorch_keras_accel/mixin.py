"""`AccelerateMixin`: device placement, mixed precision and accumulation for any skorch net."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import torch
from skorch.utils import params_for

from ._buffers import scratch_buffers
from ._mixin.workers import Workers
from ._random import brief_turn, draw_seed
from .callbacks import EMA, LivePlot, ResumeCheckpoint


class AccelerateMixin(Workers):
    """Train a skorch net through Hugging Face accelerate.

    Put the mixin before the net class. It adds the parameters below to those of the net.

    Parameters
    ----------
    accelerator : accelerate.Accelerator or None, default=None
        Supplies device, precision, loss scaler, accumulation, trackers and `print`. The net never
        changes it, so any number of nets can share one.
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

    _params_to_validate: set[str]

    def __init__(
        self,
        *args: Any,
        accelerator: Any = None,
        device: str | torch.device | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
        num_processes: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        unwrap_after_train: bool = True,
        callbacks__print_log__sink: Callable[[str], Any] | str = "auto",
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
        self.unwrap_after_train = unwrap_after_train

    def fit(self, X: Any, y: Any = None, **fit_params: Any) -> Self:
        """Initialize the net and train it. A fit that fails before any update changes nothing."""
        with self._undone_if_refused():
            return super().fit(X, y, **fit_params)

    def initialize(self) -> Self:
        """Build modules, criteria, optimizers and callbacks."""
        with brief_turn():
            seed = None if self.random_state is None else draw_seed(self.random_state)
            self.__dict__.update(_drawn_seed=seed, _placed_on=None, scaler_=None)
            with self._seeded_weights():
                super().initialize()
            self._placed_on = None
            if seed is None:
                # Drawn last, so that `torch.manual_seed` gives the weights of a plain skorch net.
                self._drawn_seed = draw_seed(None)
        return self

    def partial_fit(self, X: Any, y: Any = None, classes: Any = None, **fit_params: Any) -> Self:
        """Train for `max_epochs` more epochs."""
        self.check_training_readiness()
        with self._undone_if_refused():
            if not self.initialized_:
                self.initialize()
            if self._starts_workers():
                return self._in_workers("_train_on", X, y, classes, fit_params)
            return self._train_on(X, y, classes, fit_params)

    def _train_on(self, X: Any, y: Any, classes: Any, fit_params: dict[str, Any]) -> Self:
        with self._training() as runtime:
            given = {k: v for k, v in fit_params.items() if k not in ("epochs", "_routing_method")}
            runtime.data = (runtime.data or (X, y)), classes, given
            runtime.epochs = self._epochs(fit_params.get("epochs"))
            self._check_same_fit(runtime)
            super().partial_fit(X, y, classes=classes, **fit_params)
        if runtime.interrupt is not None:
            raise runtime.interrupt
        return self

    def get_iterator(self, dataset: Any, training: bool = False) -> Any:
        """Return the batches of a dataset."""
        return self._quiet_loader(super().get_iterator(dataset, training=training), training)

    def forward(self, X: Any, training: bool = False, device: Any = "cpu") -> Any:
        """Return the module's output for all rows of X."""
        with brief_turn() if training else nullcontext():  # The training loader draws numbers too.
            return super().forward(X, training=training, device=device)

    def evaluation_step(self, batch: Any, training: bool = False) -> Any:
        """Return the module's output for one batch. Training mode changes no running statistic."""
        if not training:
            return super().evaluation_step(batch, training=False)
        with brief_turn(), scratch_buffers(self._torch_modules()):
            return super().evaluation_step(batch, training=True)

    def get_params_for(self, prefix: str) -> dict[str, Any]:
        """Return the parameters routed to `prefix`, without the placeholder sink."""
        params = super().get_params_for(prefix)
        if prefix == "callbacks__print_log" and params.get("sink") == "auto":
            del params["sink"]
        return params

    def _get_params_for(self, prefix: str) -> dict[str, Any]:
        # Sifting all attributes as skorch does would take a tenth of a small prediction.
        return params_for(prefix, {k: v for k, v in vars(self).items() if prefix in k})

    def initialize_callbacks(self) -> Self:
        """Build the callbacks, and send the default log to the accelerator."""
        super().initialize_callbacks()
        names = {"print_log", *dict(self.callbacks_), *dict(self._uniquely_named_callbacks())}
        for key in self.get_params_for("callbacks"):
            if key.partition("__")[0] not in names:
                raise ValueError(
                    f"Trying to set a parameter for callback {key.partition('__')[0]} which does "
                    f"not exist. The callbacks are named {sorted(names)}."
                )
        # The others must see the averaged weights; plots and checkpoints, what the others did.
        last = LivePlot | ResumeCheckpoint
        self.callbacks_.sort(key=lambda item: isinstance(item[1], last) - isinstance(item[1], EMA))
        self._forget_schedules()
        log: Any = dict(self.callbacks_).get("print_log")
        if self._is_default_log(log):
            log.sink = getattr(self.accelerator, "print", print)
        return self

    def set_params(self, **params: Any) -> Self:
        """Set parameters as skorch does, and keep each for the next `fit` too."""
        # skorch raises on some of these in a fitted net, and ignores others.
        stored = [key for key in params if key.startswith(("iterator_", "dataset", "callbacks"))]
        stored += [key for key in params if key in self._optimizers]
        with self._undone_if_refused():
            self._params_to_validate = self._params_to_validate | set(stored)
            self.__dict__.update({key: params.pop(key) for key in stored})
            if any(key.startswith("callbacks") for key in stored):
                self._initialize_callbacks()
            rebuilds = self.initialized_ and any(map(self._rebuilds, params))
            with self._seeded_weights() if rebuilds else nullcontext():
                super().set_params(**params)
            live = [key for key in params if self._is_virtual_param(key) and key.count("__") == 1]
            self.__dict__.update({key: params[key] for key in live})
            if self.initialized_ and not rebuilds and set(stored) & set(self._optimizers):
                self._initialize_optimizer()
                self._forget_schedules()
            if rebuilds:
                self._forget_schedules()
                if self._placed_on is not None:
                    self._move_to(self._placed_on)
            if self.initialized_ and "device" in params:
                self._place()
        return self

    def _rebuilds(self, key: str) -> bool:
        return key.partition("__")[0] in (*self._modules, *self._criteria, "compile")

    def _get_param_names(self) -> list[str]:
        return [name for name in super()._get_param_names() if not name.startswith("_")]
