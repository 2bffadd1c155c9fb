"""`num_processes`: a fit that is made by copies of the net in processes of their own."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from skorch import NeuralNet
from skorch.callbacks import Callback
from skorch.history import History

from ..._callbacks.dispatch import is_default_log
from ..._callbacks.traits import traits_of
from ..._compat.accelerate import launched_processes
from ..._fit import reporting
from ..._fit.accelerator_settings import check_accelerator
from ..._fit.model import FittedModel
from ..._fit.settings import Settings
from ..._fit.worker_link import WorkerLink
from ..._storage.pickles import attributes_of
from ..._utils.checks import check_count
from ..._utils.devices import CPU, collective_backend
from ..._utils.history import Figures, figures
from ..._utils.screen import has_screen
from ..._utils.types import Params
from ..replica import Replica
from .launch import launch

#: Seconds that a worker waits for another, unless the accelerator says otherwise.
TIMEOUT = 600.0

#: Trains the copy of the net in a worker.
Train = Callable[[NeuralNet, WorkerLink], object]
#: Sends a line of the log, or the figures of some epochs, to the calling process.
Send = Callable[[str | list[Figures]], object]


def needs_workers(num_processes: int | None) -> bool:
    """Tell whether a fit must start its processes itself, since no launcher has."""
    count = check_count("num_processes", 1 if num_processes is None else num_processes, 1)
    return count > 1 and launched_processes() == 1


def fit_in_workers(
    net: NeuralNet,
    settings: Settings,
    replica: Replica,
    *,
    train: Train,
    model_of: Callable[[NeuralNet], FittedModel],
) -> None:
    """Call `train` on a copy of an initialized net in each worker, and take over the first copy."""
    accelerator = net.accelerator
    check_accelerator(accelerator)
    mode = settings.prepared_mode()
    if mode is not None:
        raise NotImplementedError(
            f"num_processes cannot be combined with accelerate's {mode} mode, which is set up as a "
            "process starts. Remove it, and start the script with accelerate launch."
        )
    replica.check_shareable()
    device = _device_of_workers(settings, net.num_processes)

    # A sink of the user's own is called here, where its list or its logger lives.
    log = dict(net.callbacks_).get("print_log")
    own_sink = None if is_default_log(log, accelerator) else getattr(log, "sink", None)
    plots = [callback for _, callback in net.callbacks_ if traits_of(callback).stays_with_caller]
    relay = WorkerLogRelay(accelerator, plots, sink=own_sink or print)

    job = _Job(
        copy=net,
        train=train,
        accelerator_options=_accelerator_options(accelerator),
        sends_log=own_sink is not None,
        caller_has_screen=has_screen(),
    )
    trained = launch(
        job,
        replica.process_settings(),
        count=net.num_processes,
        device=device,
        timeout=_timeout(accelerator),
        sink=relay,
        weights_on_disk=replica.model.is_on_disk(),
    )

    _take_over_attributes(net, trained)
    _take_over_model(model_of(net), model_of(trained))
    if log is not None and hasattr(log, "sink"):
        dict(net.callbacks_)["print_log"].sink = log.sink
    relay.notify("on_train_end", net.history)


def _timeout(accelerator: Accelerator | None) -> float:
    limit = getattr(getattr(accelerator, "init_handler", None), "timeout", None)
    return TIMEOUT if limit is None else limit.total_seconds()


def _take_over_attributes(net: NeuralNet, trained: NeuralNet) -> None:
    """Make a net like its trained copy, but keep the user's own objects as its parameters."""
    attributes = attributes_of(trained)
    if isinstance(net.history_, list):  # It may be an object that the user has given.
        net.history_[:] = attributes.pop("history_")

    parameters = net.get_params(deep=False)
    for name, value in attributes.items():
        # A callback may have changed a number among the parameters, such as `lr`.
        if name not in parameters or isinstance(value, int | float):
            vars(net)[name] = value


def _take_over_model(model: FittedModel, trained: FittedModel) -> None:
    trained.accelerator_defaults = model.accelerator_defaults
    trained.n_updates = model.n_updates + 1  # A pickle does not carry the count.
    vars(model).update(vars(trained))


class WorkerLogRelay:
    """In the calling process, hands what the first worker says to the log, trackers and plots."""

    def __init__(
        self, accelerator: Accelerator | None, plots: list[Callback], sink: Callable[[str], object]
    ) -> None:
        self.accelerator = accelerator
        self.plots = plots
        self.sink = sink
        self.epochs: list[Figures] = []
        reporting.check_trackers(accelerator)
        self.notify("on_train_begin", [])

    def __call__(self, message: str | list[Figures]) -> None:
        if isinstance(message, str):
            self.sink(message)
            return
        self.epochs += message
        reporting.track(self.accelerator, message[-1])
        self.notify("on_epoch_end", self.epochs)

    def notify(self, hook: str, history: list[Figures]) -> None:
        for plot in self.plots:
            getattr(plot, hook)(SimpleNamespace(history=history))


def _accelerator_options(accelerator: Accelerator | None) -> Params | None:
    """Return those arguments of an accelerator that are not among a net's stored defaults."""
    if accelerator is None:
        return None
    handlers = [accelerator.ddp_handler] if accelerator.ddp_handler else None
    return {"project_config": accelerator.project_configuration, "kwargs_handlers": handlers}


def _device_of_workers(settings: Settings, count: int) -> torch.device:
    """Return the kind of device of which each worker gets one."""
    device = settings.device()
    has_backend = collective_backend(device) is not None
    if device == CPU or (not has_backend and settings.chosen_device() is None):
        return CPU  # As on a Mac, whose GPU cannot be shared.

    given = settings.given_device
    names_one_device = given is not None and torch.device(given).index is not None
    if not has_backend or names_one_device:
        raise ValueError(
            f"num_processes={count} cannot be combined with the device {device}. Ask for 'cuda' "
            "to have a GPU each, or for the CPU."
        )

    n_devices = torch.accelerator.device_count()
    if count > n_devices:
        raise ValueError(
            f"num_processes={count} needs as many GPUs, but there are {n_devices}. Lower it, or "
            "set device='cpu'."
        )
    return device


@dataclass
class _Job:
    """What is pickled for each worker, and called there.

    Attributes
    ----------
    copy
        The net, of which the pickle gives each worker its own copy.
    accelerator_options
        The arguments for an accelerator like the caller's, or None if the caller has none.
    sends_log
        Whether the log goes to a sink in the calling process.
    """

    copy: NeuralNet
    train: Train
    accelerator_options: Params | None
    sends_log: bool
    caller_has_screen: bool

    def __call__(self, send: Send) -> NeuralNet:
        net = self.copy
        n_sent = 0

        def send_history(history: History) -> None:
            nonlocal n_sent
            if torch.distributed.get_rank() == 0:
                # The first message has the earlier epochs too. A callback may have removed some.
                new_epochs = list(history)[min(n_sent, len(history) - 1) :]
                send([figures(epoch) for epoch in new_epochs])
            n_sent = len(history)

        net.device = None
        if self.accelerator_options is not None:
            # This accelerator is for the user's code. The settings stay those of the caller's.
            net.accelerator = Accelerator(**self.accelerator_options)
        if self.sends_log:
            dict(net.callbacks_)["print_log"].sink = send
        self.train(net, WorkerLink(send_history, has_screen=self.caller_has_screen))
        return net
