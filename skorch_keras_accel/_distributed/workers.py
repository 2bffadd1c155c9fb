"""`num_processes`: a fit that is made by copies of the net in processes of their own."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from skorch import NeuralNet

from .._callbacks.hooks import Hooks, is_default_log
from .._compat.accelerate import launched_processes
from .._fit import reporting
from .._fit.accelerator_settings import check_accelerator
from .._fit.adapter import ModelAdapter
from .._fit.progress import Progress
from .._fit.settings import Settings
from .._utils.checks import check_count
from .._utils.devices import collective_backend
from .._utils.history import Figures, figures
from .._utils.screen import has_screen
from .._utils.seeding import CPU
from .._utils.types import Params
from .launch import launch

#: Seconds that a worker waits for another, unless the accelerator says otherwise.
TIMEOUT = 600.0

AdapterOf = Callable[[NeuralNet], ModelAdapter]
Train = Callable[[NeuralNet], object]
Send = Callable[[str | list[Figures]], object]


def are_needed(num_processes: int | None) -> bool:
    """Tell whether a fit must start its processes itself, since no launcher has."""
    count = check_count("num_processes", 1 if num_processes is None else num_processes, 1)
    return count > 1 and launched_processes() == 1


def fit_in_workers(adapter: ModelAdapter, adapter_of: AdapterOf, train: Train) -> None:
    """Call `train` on a copy of an initialized net in each worker, and take over the first copy."""
    net, settings = adapter.net, Settings(adapter)
    check_accelerator(net.accelerator)
    if mode := settings.prepared_mode():
        raise NotImplementedError(
            f"num_processes cannot be combined with accelerate's {mode} mode, which is set up as a "
            "process starts. Remove it, and start the script with accelerate launch."
        )
    adapter.check_shareable()
    device = _device_of_workers(settings, net.num_processes)
    limit = getattr(getattr(net.accelerator, "init_handler", None), "timeout", None)
    log = dict(net.callbacks_).get("print_log")
    # A sink of the user's own is called here, where its list or logger lives.
    sink = None if is_default_log(log, net.accelerator) else getattr(log, "sink", None)
    options = _for_workers(net.accelerator)
    work = partial(_work, net, adapter_of, train, options, sink is not None, has_screen())
    job = [adapter.process_settings(), work]
    audience = WorkerLogRelay(adapter, sink or print)
    timeout = TIMEOUT if limit is None else limit.total_seconds()
    _take_over(adapter, adapter_of(launch(job, net.num_processes, device, timeout, audience)))
    if log is not None and hasattr(log, "sink"):
        dict(net.callbacks_)["print_log"].sink = log.sink
    audience.notify("on_train_end", net.history)


def _take_over(adapter: ModelAdapter, trained: ModelAdapter) -> None:
    """Make a net like its trained copy, but keep the user's own objects as its parameters."""
    net, attributes = adapter.net, vars(trained.net)
    kept = {*net.get_params(deep=False), *adapter.RECORDS}
    if isinstance(net.history_, list):  # It may be an object that the user has given.
        net.history_[:], attributes["history_"] = attributes["history_"], net.history_
    # A callback may have changed a number, such as `lr`.
    taken = [k for k, v in attributes.items() if k not in kept or isinstance(v, int | float)]
    vars(net).update({name: attributes[name] for name in taken})
    trained.state.accelerator_defaults = adapter.state.accelerator_defaults
    for ours, theirs in zip(adapter.records(), trained.records(), strict=True):
        vars(ours).update(vars(theirs))
    adapter.state.has_trained = True


class WorkerLogRelay:
    """In the calling process, hands what the first worker says to the log, trackers and plots."""

    def __init__(self, adapter: ModelAdapter, sink: Callable[[str], object]) -> None:
        self.accelerator, self.sink = adapter.net.accelerator, sink
        self.plots = Hooks(adapter, Progress(0)).having("stays_with_caller").values()
        self.epochs: list[Figures] = []
        reporting.check_trackers(self.accelerator)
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


def _for_workers(accelerator: Accelerator | None) -> Params | None:
    """Return those arguments of an accelerator that are not among a net's stored defaults."""
    if accelerator is None:
        return None
    handlers = [accelerator.ddp_handler] if accelerator.ddp_handler else None
    return {"project_config": accelerator.project_configuration, "kwargs_handlers": handlers}


def _device_of_workers(settings: Settings, count: int) -> torch.device:
    """Return the kind of device of which each worker gets one."""
    device, given = settings.device(), settings.net.device
    has_backend = collective_backend(device) is not None
    if device == CPU or (not has_backend and settings.chosen_device() is None):
        return CPU  # As on a Mac, whose GPU cannot be shared.
    if not has_backend or (given is not None and torch.device(given).index is not None):
        raise ValueError(
            f"num_processes={count} cannot be combined with the device {device}. Ask for 'cuda' "
            "to have a GPU each, or for the CPU."
        )
    if count > (n_devices := torch.accelerator.device_count()):
        raise ValueError(
            f"num_processes={count} needs as many GPUs, but there are {n_devices}. Lower it, or "
            "set device='cpu'."
        )
    return device


# What runs in a worker


def _work(
    net: NeuralNet,
    adapter_of: AdapterOf,
    train: Train,
    options: Params | None,
    logs: bool,
    is_watched: bool,
    send: Send,
) -> NeuralNet:
    """Train a net, and send its epochs and, with `logs`, its log to the calling process.

    `options` are for an accelerator like the caller's. They are None if there is none. `is_watched`
    tells whether the caller prints to a screen.
    """
    sent = 0

    def relay(history: list[Params]) -> None:
        nonlocal sent
        if not torch.distributed.get_rank():
            send([figures(epoch) for epoch in list(history)[min(sent, len(history) - 1) :]])
        sent = len(history)

    state = adapter_of(net).state
    net.device, state.relay, state.has_screen = None, relay, is_watched
    if options is not None:  # For the user's code. The settings stay those of the caller's.
        net.accelerator = Accelerator(**options)
    if logs:
        dict(net.callbacks_)["print_log"].sink = send
    train(net)
    return net
