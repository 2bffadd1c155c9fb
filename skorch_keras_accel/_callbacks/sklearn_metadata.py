"""Which arguments of a fit go to the callbacks of `set_callbacks`, beside X and y."""

import inspect
from dataclasses import replace
from typing import NamedTuple

import sklearn
from skorch import NeuralNet

from .._compat import sklearn_callbacks
from .._fit.arguments import FitCall, without_loop_arguments
from .._utils.types import Params


class HookMetadata(NamedTuple):
    """The `metadata` for the hook at the beginning of a task, and for the one at its end."""

    begin: Params | None
    end: Params | None


def take_metadata(net: NeuralNet, call: FitCall) -> tuple[FitCall, HookMetadata]:
    """Return a call without the arguments that only callbacks request, and the callbacks' share."""
    arguments = without_loop_arguments(call.fit_params)
    given = {name: value for name, value in arguments.items() if value is not None}

    is_routed = sklearn.get_config()["enable_metadata_routing"]
    if not (is_routed and sklearn_callbacks.ROUTES_METADATA):
        weights = {"sample_weight": given["sample_weight"]} if "sample_weight" in given else None
        return call, HookMetadata(begin=weights, end=weights)

    routed = sklearn_callbacks.routed_to_hooks(net, given)
    begin = dict(routed["on_fit_task_begin"])
    end = dict(routed["on_fit_task_end"])

    # Any argument that stays in the call would reach the module.
    requested = begin.keys() | end.keys()
    only_for_callbacks = requested - _taken_by_net(net, requested)
    fit_params = {
        name: value for name, value in call.fit_params.items() if name not in only_for_callbacks
    }
    return replace(call, fit_params=fit_params), HookMetadata(begin=begin, end=end)


def _taken_by_net(net: NeuralNet, names: set[str]) -> set[str]:
    """Return those names that the net has a use for, or has requested for its module."""
    taken = {"groups", *NeuralNet.get_metadata_routing(net).consumes("fit", names)}
    for cls in type(net).__mro__:  # A subclass may pass arguments on as `**fit_params`.
        if "fit" in vars(cls):
            taken.update(inspect.signature(vars(cls)["fit"]).parameters)
    return names & taken
