"""`ResumeCheckpoint`: a fit that survives being killed."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from skorch import NeuralNet
from skorch.callbacks import Callback

from .._callbacks.traits import OwnCallback, Traits
from .._fit.adapter import ModelAdapter
from .._fit.context import FitContext, running_fit
from .._storage import identity
from .._storage.contents import Contents, generators_unmoved
from .._storage.files import read_state, write_state
from .._storage.fingerprint import fingerprint
from .._storage.pickles import ADDED_PARAMETERS
from .._storage.runs import Runs
from .._utils.types import Params

#: Parameters that do not change what a fit computes, or that the key holds in another form.
NOT_IN_KEY = {
    *("max_epochs", "verbose", "warm_start", "random_state"),
    *("device", "accelerator", "num_processes", "distribution"),
}


class ResumeCheckpoint(OwnCallback):
    """Save the training state after each epoch, and go on from it when the same fit runs again.

    The fit then ends as an unbroken one would have, after `max_epochs` epochs in all. Each file
    is named by a hash of the net's settings and data, so any number of nets can share a directory,
    and a changed setting starts a new run. Only a higher `max_epochs` extends an earlier one.

    A fit also starts anew if the net starts from other weights or with other frozen layers, or if a
    dataset gives other rows. To know that, a dataset is read once before training. A net without
    `random_state` resumes only a run that was cut off, so the members of an ensemble differ.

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

    # It goes last, so that it saves what the other callbacks have done in the epoch.
    _order = 1

    def __init__(self, dirname: str | os.PathLike[str]) -> None:
        self.dirname = dirname

    def on_train_begin(self, net: NeuralNet, **kwargs: object) -> None:
        """Load the checkpoint of this fit, if an earlier run has left one.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is being fitted.
        **kwargs
            The hook's other arguments, which are not used.
        """
        fit = _fit_of(net)
        # The first process speaks for all, so other machines need not see its files.
        is_first, from_first = fit.hooks.is_first, fit.strategy.from_first
        key = f"{_settings_key(fit)}-{_start_key(fit)}" if is_first else ""
        if fit.hooks.writes:
            Path(self.dirname).mkdir(parents=True, exist_ok=True)

        group = getattr(fit.strategy, "group", None)
        datasets = fit.datasets
        with generators_unmoved(datasets):
            contents = [Contents(dataset, group) for dataset in datasets]
            self._identity_["data"] = [found.digests for found in contents]
            earlier, path = self._choose_files(fit, key, contents) if is_first else (None, Path())
        self.path_ = Path(self.dirname) / from_first("a checkpoint's name", path.name)
        if fit.hooks.writes:
            for leftover in self.path_.parent.glob(f"{self.path_.name}.*.tmp"):
                leftover.unlink(missing_ok=True)

        state = from_first("a checkpoint", None if earlier is None else read_state(earlier))
        if state is not None:
            before = len(net.history)
            net.load_state_dict(state)
            fit.progress.resumed_epochs = len(net.history) - before
            for name, generator in _generators(net, fit.datasets).items():
                generator.set_state(state.get("generators", {}).get(name, generator.get_state()))

    def _traits(self, assumed: Traits) -> Traits:
        return replace(assumed, affects_result=False)

    def _after_initialize(self, adapter: ModelAdapter) -> None:
        self._initial_weights_ = identity.weight_digests(adapter)

    def _before_fit(self, net: NeuralNet) -> None:
        initial = vars(self).get("_initial_weights_", [])
        self._identity_ = identity.describe_start(_fit_of(net).adapter, initial)

    def _choose_files(
        self, fit: FitContext, key: str, contents: list[Contents]
    ) -> tuple[Path | None, Path]:
        """Return the checkpoint to resume, if any, and the path to write to."""
        net, directory = fit.net, Path(self.dirname)
        has_same_start = any(directory.glob(f"{key}-*.safetensors"))
        has_same_settings = any(directory.glob(f"{key.partition('-')[0]}-*.safetensors"))
        if has_same_settings and not has_same_start and not net.history:
            warnings.warn(
                f"{directory} has a checkpoint for these settings and data, but from other "
                "initial weights, so this fit starts anew. To resume, seed the weights of the "
                "module instance, or pass a class or build function as `module`.",
                stacklevel=2,
            )

        rebuilt = cache(lambda: identity.weight_digests(fit.adapter.rebuild()))

        def is_same_fit(earlier: Params) -> bool:
            pairs = zip(contents, earlier["data"], strict=True)
            has_same_data = all(found.may_equal(digests) for found, digests in pairs)
            return has_same_data and identity.is_same_start(self._identity_, earlier, rebuilt)

        runs = Runs(directory, key, fit.progress.epochs, fit.settings.seed())
        if net.random_state is None:
            return runs.choose_unseeded(is_same_fit, locks=fit.resources)
        return runs.choose_seeded(is_same_fit)

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Replace the checkpoint by the net's current state.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is being fitted.
        **kwargs
            The hook's other arguments, which are not used.
        """
        # An epoch that ends the fit is run again on resuming, and so ends it again.
        if (fit := _fit_of(net)).hooks.writes and not fit.adapter.wants_stop():
            generators = {
                name: each.get_state() for name, each in _generators(net, fit.datasets).items()
            }
            own = {"identity": self._identity_, "generators": generators}
            write_state(net.state_dict() | own, self.path_)

    def on_train_end(self, net: NeuralNet, **kwargs: object) -> None:
        """Note in the checkpoint of an unseeded fit that it has ended, and so is not resumed.

        Parameters
        ----------
        net : skorch.NeuralNet
            The net that is being fitted.
        **kwargs
            The hook's other arguments, which are not used.
        """
        fit = _fit_of(net)
        has_ended = fit.progress.interrupt is None
        if has_ended and net.random_state is None and fit.hooks.writes and self.path_.exists():
            write_state(read_state(self.path_) | {"is_finished": True}, self.path_)


def _fit_of(net: NeuralNet) -> FitContext:
    if (fit := running_fit(net)) is None:
        raise ValueError("ResumeCheckpoint works only in the fit of a net with AccelerateMixin.")
    return fit


def _generators(net: NeuralNet, datasets: list[object]) -> dict[str, torch.Generator]:
    """Return the torch generators that the user has given to a loader or to its sampler."""
    given = net.get_params(deep=False)
    for position, dataset in enumerate(datasets):
        given[f"dataset {position}"] = dataset
    held = {name: getattr(value, "generator", value) for name, value in given.items()}
    return {name: value for name, value in held.items() if isinstance(value, torch.Generator)}


def _settings_key(fit: FitContext) -> str:
    """Hash all that decides the result of a fit. The nesting is part of stored file names."""
    net, simplify = fit.net, _simplifier(fit)
    given = net.get_params(deep=False).items()
    params = {k: v for k, v in given if k not in NOT_IN_KEY and not k.startswith("callbacks")}
    # A file from before a parameter existed keeps its name.
    for name, default in ADDED_PARAMETERS.items():
        if params.get(name, default) is default:
            params.pop(name, None)
    if isinstance(net.module, torch.nn.Module):
        params["module"] = type(net.module)  # The start key has the rest.
    seed = None if net.random_state is None else fit.settings.seed()
    resolved = [fit.precision.name, fit.setup.accumulation, fit.settings.initial_scaler()]
    callbacks = [
        [type(getattr(callback, "callback", callback)), callback.get_params(deep=False)]
        for callback in fit.hooks.having("affects_result").values()
    ]
    # The lists and objects that a callback's code names tend to be its logs.
    hashed = fingerprint(callbacks, simplify, follow_mutable=False)
    try:
        return fingerprint([type(net), params, seed, resolved, hashed, fit.data], simplify)
    except TypeError as error:
        name = next((k for k, v in params.items() if not _is_hashable(v, simplify)), "the data")
        raise TypeError(
            f"ResumeCheckpoint cannot tell this fit from others: in {name}, {error}. Replace it "
            "with plain data, or remove the callback."
        ) from error


def _is_hashable(value: object, simplify: Callable[[object], object]) -> bool:
    try:
        fingerprint(value, simplify)
    except TypeError:
        return False
    return True


def _start_key(fit: FitContext) -> str:
    """Hash where the fit starts from, if the settings do not say."""
    net = fit.net
    start: list[Any] = [net.module] if isinstance(net.module, torch.nn.Module) else []
    if net.history:
        start = [len(net.history), net.state_dict()["parts"]]
    return fingerprint(start, _simplifier(fit))[:12]


def _simplifier(fit: FitContext) -> Callable[[object], object]:
    def simplify(value: object) -> object:
        if value is fit.net:
            return ()
        if isinstance(value, Callback):  # As the owner of a bound method: less what it has learnt.
            return [type(value), value.get_params(deep=False)]
        return fit.adapter.hashable(value)

    return simplify
