"""`ResumeCheckpoint`: a fit that survives being killed."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch
from skorch.callbacks import Callback

from .._state.files import read_state
from .._state.fingerprint import fingerprint
from .plot import LivePlot

#: Parameters that do not change what a fit computes, or that the key holds in another form.
NOT_IN_KEY = {
    *("max_epochs", "verbose", "warm_start", "random_state"),
    *("device", "accelerator", "num_processes", "distribution"),
}


class ResumeCheckpoint(Callback):
    """Save the training state after each epoch, and go on from it when the same fit runs again.

    The fit then ends as an unbroken one would have, after `max_epochs` epochs in all. Each file
    is named by a hash of the net's settings and data, so any number of nets can share a directory,
    and a changed setting starts a new run. Only a higher `max_epochs` extends an earlier one.

    Parameters
    ----------
    dirname : str or path-like
        Where the files go. It is created if need be, and nothing in it is ever cleaned up but
        half-written files.

    Attributes
    ----------
    path_ : pathlib.Path
        The file of the latest fit.
    """

    def __init__(self, dirname: str | os.PathLike[str]) -> None:
        self.dirname = dirname

    def on_train_begin(self, net: Any, **kwargs: Any) -> None:
        runtime, group = net._runtime, net._runtime.group
        # The first process speaks for all, so other machines need not see its files.
        is_first = group is None or group.rank == 0
        keys: Any = (_settings_key(net), _start_key(net)) if is_first else None
        settings, start = keys if group is None else group.first("a checkpoint's name", keys)
        self.path_ = Path(self.dirname) / f"{settings}-{start}-{runtime.epochs}.safetensors"
        if _writes(net):
            self._prepare_directory()
        state = self._earlier_state(net, settings, start) if is_first else None
        state = state if group is None else group.first("a checkpoint", state)
        if state is not None:
            before = len(net.history)
            net.load_state_dict(state)
            runtime.resumed_epochs = len(net.history) - before

    def _prepare_directory(self) -> None:
        directory = self.path_.parent
        directory.mkdir(parents=True, exist_ok=True)
        for leftover in directory.glob(f"{self.path_.name}.*.tmp"):
            leftover.unlink(missing_ok=True)

    def _earlier_state(self, net: Any, settings: str, start: str) -> dict[str, Any] | None:
        directory, runtime = self.path_.parent, net._runtime
        runs = {
            int(p.stem.rpartition("-")[2]): p
            for p in directory.glob(f"{settings}-{start}-*.safetensors")
        }
        if usable := [epochs for epochs in runs if epochs <= runtime.epochs]:
            return read_state(runs[max(usable)])
        if not runs and not net.history and any(directory.glob(f"{settings}-*.safetensors")):
            warnings.warn(
                f"{directory} has a checkpoint for these settings and data, but from other "
                "initial weights, so this fit starts anew. To resume, seed the weights of the "
                "module instance, or pass a class or build function as `module`.",
                stacklevel=2,
            )
        return None

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        # An epoch that ends the fit is run again on resuming, and so ends it again.
        if _writes(net) and not getattr(net.module_, "stop_training", False):
            net.save_state(self.path_)


def _writes(net: Any) -> bool:
    return net._runtime.group is None or net._runtime.group.writes


def _settings_key(net: Any) -> str:
    runtime = net._runtime
    params = {
        name: value
        for name, value in net.get_params(deep=False).items()
        if name not in NOT_IN_KEY and not name.startswith("callbacks")
    }
    if isinstance(net.module, torch.nn.Module):
        params["module"] = type(net.module)  # The start key has the rest.
    seed = None if net.random_state is None else net._seed()
    resolved = [runtime.precision, runtime.accumulation, net._scaler_settings(runtime.precision)]
    callbacks = [
        [type(getattr(callback, "callback", callback)), callback.get_params(deep=False)]
        for _, callback in net.callbacks_
        if not _only_watches(callback)
    ]
    # The lists and objects that a callback's code names tend to be its logs.
    hashed = fingerprint(callbacks, _simplifier(net), follow_mutable=False)
    try:
        return fingerprint(
            [type(net), params, seed, resolved, hashed, runtime.data], _simplifier(net)
        )
    except TypeError as error:
        name = next((k for k, v in params.items() if not _is_hashable(v, net)), "the data")
        raise TypeError(
            f"ResumeCheckpoint cannot tell this fit from others: in {name}, {error}. Replace it "
            "with plain data, or remove the callback."
        ) from error


def _is_hashable(value: Any, net: Any) -> bool:
    try:
        fingerprint(value, _simplifier(net))
    except TypeError:
        return False
    return True


def _start_key(net: Any) -> str:
    """Hash where the fit starts from, if the settings do not say."""
    start: list[Any] = [net.module] if isinstance(net.module, torch.nn.Module) else []
    if net.history:
        start = [len(net.history), net.state_dict()["parts"]]
    return fingerprint(start, _simplifier(net))[:12]


def _only_watches(callback: Any) -> bool:
    is_logger = type(callback).__module__ == "skorch.callbacks.logging"
    return is_logger or isinstance(callback, LivePlot | ResumeCheckpoint)


def _simplifier(net: Any) -> Any:
    def simplify(value: Any) -> Any:
        if value is net:
            return ()
        if isinstance(value, Callback):  # As the owner of a bound method: less what it has learnt.
            return [type(value), value.get_params(deep=False)]
        return net._hashable(value)

    return simplify
