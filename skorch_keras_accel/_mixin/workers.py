"""`num_processes`: a fit that is made by copies of the net in processes of their own."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from accelerate import Accelerator

from .._checks import check_count
from .._compat.accelerate import launched_processes
from .._history import Figures, figures
from .._parallel.launch import launch
from .._runtime import check_accelerator
from ..callbacks.plot import LivePlot
from .reporting import Reporting

#: Seconds that a worker waits for another, unless the accelerator says otherwise.
TIMEOUT = 600.0


class Workers(Reporting):
    """Sends the net out to train, and takes on what comes back."""

    def _starts_workers(self) -> bool:
        count = 1 if self.num_processes is None else self.num_processes
        return check_count("num_processes", count, 1) > 1 and launched_processes() == 1

    def _in_workers(self, method: str, *args: Any) -> Self:
        """Call a training method of the initialized net in each worker."""
        count, device = self.num_processes, self._resolve_device()
        check_accelerator(self.accelerator, device)
        self._check_shareable()
        assert count is not None
        _check_device(self.device, device, count)
        limit = getattr(getattr(self.accelerator, "init_handler", None), "timeout", None)
        log = dict(self.callbacks_).get("print_log")
        # A sink of the user's own is called here, where its list or logger lives.
        sink = None if log is None or self._is_default_log(log) else getattr(log, "sink", None)
        options = sink is not None, self.accelerator is not None
        job = [
            self._process_settings(),
            partial(_train, self, method, args, device.type, *options),
        ]
        timeout = TIMEOUT if limit is None else limit.total_seconds()
        audience = _Audience(self, sink or print)
        self._take_over(launch(job, count, device, timeout, audience), log)
        audience.notify("on_train_end", self.history)
        return self

    def _process_settings(self) -> Callable[[], Any]:
        """Return a function that gives a new process the global settings of this one."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        products = torch.get_float32_matmul_precision()
        return partial(_set_up_torch, torch.get_default_dtype(), deterministic, products)

    def _take_over(self, trained: Any, log: Any) -> None:
        """Become the trained copy, but keep the user's own objects as parameters."""
        params = {name: self.__dict__[name] for name in self._get_param_names()}
        numbers = {
            k: v for k, v in vars(trained).items() if isinstance(v, int | float) and k in params
        }
        inherited = self._inherited
        if isinstance(self.history_, list):  # It may be an object that the user has given.
            self.history_[:], trained.history_ = trained.history_, self.history_
        self.__dict__.update({**vars(trained), **params, **numbers, "_placed_on": None})
        self._inherited, self._has_trained = inherited, True
        if hasattr(log, "sink"):
            dict(self.callbacks_)["print_log"].sink = log.sink


class _Audience:
    """In the calling process: hands what the first worker says to the log, trackers and plots."""

    def __init__(self, net: Workers, sink: Callable[[str], Any]) -> None:
        self.net, self.sink = net, sink
        self.plots = [each for _, each in net.callbacks_ if isinstance(each, LivePlot)]
        self.epochs: list[Figures] = []
        net._check_trackers()
        self.notify("on_train_begin", [])

    def __call__(self, message: str | list[Figures]) -> None:
        if isinstance(message, str):
            self.sink(message)
            return
        self.epochs += message
        self.net._track(message[-1])
        self.notify("on_epoch_end", self.epochs)

    def notify(self, hook: str, history: Any) -> None:
        for plot in self.plots:
            getattr(plot, hook)(SimpleNamespace(history=history))


def _relay_to(send: Callable[[Any], Any]) -> Callable[[list[dict[str, Any]]], None]:
    """Return a function that sends the epochs of a history that it has not sent before."""
    sent = 0

    def relay(history: list[dict[str, Any]]) -> None:
        nonlocal sent
        if not torch.distributed.get_rank():
            send([figures(epoch) for epoch in list(history)[min(sent, len(history) - 1) :]])
        sent = len(history)

    return relay


def _check_device(given: Any, device: torch.device, count: int) -> None:
    if device.type == "cpu":
        return
    if device.type != "cuda" or (given is not None and device.index is not None):
        raise ValueError(
            f"num_processes={count} cannot be combined with the device {device}. Set device to "
            "'cuda' for a GPU each, or to 'cpu'."
        )
    if count > torch.cuda.device_count():
        raise ValueError(
            f"num_processes={count} needs as many GPUs, but there are {torch.cuda.device_count()}. "
            "Lower it, or set device='cpu'."
        )


def _set_up_torch(dtype: torch.dtype, deterministic: bool, products: str) -> None:
    torch.set_default_dtype(dtype)
    torch.use_deterministic_algorithms(deterministic)
    torch.set_float32_matmul_precision(products)


def _train(
    net: Any,
    method: str,
    args: tuple[Any, ...],
    device_type: str,
    relays_log: bool,
    accelerates: bool,
    sink: Callable[[Any], Any],
) -> Any:
    """Train in a worker, and return the net."""
    net.device, inherited = None, net._inherited
    if accelerates:  # For the user's code. The settings stay those of the parent's.
        net.accelerator = Accelerator(cpu=device_type == "cpu")
        net._defaults = lambda: inherited
    if relays_log:
        dict(net.callbacks_)["print_log"].sink = sink
    net._relay = _relay_to(sink)
    getattr(net, method)(*args)
    return net
