"""The key that names the files of a `ResumeCheckpoint`: two hashes that identify a fit.

What is hashed, in which order and in which nesting, is a stored format. If any of that changes, the
checkpoints that users have are no longer found.
"""

from functools import partial

import torch
from skorch import NeuralNet
from skorch.callbacks import Callback

from .._callbacks.traits import given_object
from .._fit.arguments import FitData
from .._fit.running import RunningFit
from .._utils.types import Params
from .fingerprint import Simplify, fingerprint
from .named_values import UsersCode
from .parameters import added_parameters

#: Parameters that do not change what a fit computes, or that the key holds in another form.
NOT_IN_KEY = {
    "max_epochs",
    "verbose",
    "warm_start",
    "random_state",
    "device",
    "accelerator",
    "num_processes",
    "distribution",
}
START_HASH_LENGTH = 12


def checkpoint_key(net: NeuralNet, fit: RunningFit, data: FitData) -> str:
    """Return `<settings>-<start>`: a hash of a fit's settings and data, and one of its start.

    What the code in those settings names beyond that is noted in `fit.identity.named_values`.
    """
    simplify = partial(_simplified, net=net, fit=fit)
    code = UsersCode(simplify)
    callbacks_code = UsersCode(simplify)
    callbacks_hash = _callbacks_hash(net, fit, callbacks_code.noting)
    settings = _settings_hash(net, fit, data, callbacks_hash, code.noting)
    start = _start_hash(net, code.noting)

    # The start of a fit is hashed as callbacks are, and may hold a loss that the user has compiled.
    fingerprint(
        fit.identity.stored.settings_of_parts(), callbacks_code.noting, follow_mutable=False
    )
    fit.identity.named_values.find(code=code, callbacks_code=callbacks_code)
    return f"{settings}-{start}"


def _settings_hash(
    net: NeuralNet, fit: RunningFit, data: FitData, callbacks_hash: str, simplify: Simplify
) -> str:
    """Hash all that decides the result of a fit, other than the state that it starts from."""
    params = _hashed_params(net)
    seed = None if net.random_state is None else fit.seed()
    plan = [fit.plan.step.mixed_precision, fit.plan.accumulation, fit.plan.initial_scaler]

    try:
        return fingerprint([type(net), params, seed, plan, callbacks_hash, data.given], simplify)
    except TypeError as error:
        culprit = _unhashable_param(params, simplify) or "the data"
        raise TypeError(
            f"ResumeCheckpoint cannot tell this fit from others: in {culprit}, {error}. Replace it "
            "with plain data, or remove the callback."
        ) from error


def _hashed_params(net: NeuralNet) -> Params:
    params = {
        name: value
        for name, value in net.get_params(deep=False).items()
        if name not in NOT_IN_KEY and not name.startswith("callbacks")
    }

    # A newer parameter is left out while it has its default, so that older files keep their names.
    for name, default in added_parameters(type(net)).items():
        value = params.get(name, default)
        if type(value) is type(default) and value == default:
            params.pop(name, None)

    # The hash of the start covers the rest of a module instance.
    if isinstance(net.module, torch.nn.Module):
        params["module"] = type(net.module)
    return params


def _callbacks_hash(net: NeuralNet, fit: RunningFit, simplify: Simplify) -> str:
    callbacks = [
        [type(given_object(callback)), callback.get_params(deep=False)]
        for _, callback in fit.callbacks.named()
        if fit.callbacks.traits(callback).affects_result
    ]
    # The lists and objects that a callback's code names may be its logs: see named_values.py.
    return fingerprint(callbacks, simplify, follow_mutable=False)


def _unhashable_param(params: Params, simplify: Simplify) -> str | None:
    """Return the name of the first parameter that cannot be hashed, if there is one."""
    for name, value in params.items():
        try:
            fingerprint(value, simplify)
        except TypeError:
            return name
    return None


def _start_hash(net: NeuralNet, simplify: Simplify) -> str:
    """Hash the state that a fit starts from, as far as its settings do not decide that."""
    start: list[object]
    if net.history:
        start = [len(net.history), net.state_dict()["parts"]]
    elif isinstance(net.module, torch.nn.Module):
        start = [net.module]
    else:
        start = []
    return fingerprint(start, simplify)[:START_HASH_LENGTH]


def _simplified(value: object, *, net: NeuralNet, fit: RunningFit) -> object:
    """Return what to hash in place of an object within the settings."""
    if value is net:
        return ()
    # A callback is met here as the owner of a bound method. What it has learnt is no setting.
    if isinstance(value, Callback):
        return [type(value), value.get_params(deep=False)]
    return fit.identity.stored.hashable(value)
