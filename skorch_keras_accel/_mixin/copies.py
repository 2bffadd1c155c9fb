"""Copying, cloning and pickling a net."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import torch
from skorch.callbacks import EpochScoring
from skorch.history import History
from skorch.utils import get_map_location

from .._copying import DetachingCopies
from .._random import CPU
from .._runtime import make_scaler
from .._state import FORMAT_VERSION, check_version
from .settings import Settings

#: Attributes that describe this process or a running fit.
TRANSIENT = (
    "_runtime",
    "_engine",
    "_own_logs",
    "_weighed",
    "_input_dtypes",
    "_placed_on",
    "_defaults",
    "forward_iter",
    "_plan",
    "_predictor",
    "_relay",
)


class Copies(Settings):
    """Stored state: on the CPU, versioned, without accelerator and training data."""

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in self.__dict__.items() if key not in TRANSIENT}
        if self.accelerator is not None:
            state["_inherited"] = self._defaults()
        if state.get("scaler_") is not None:
            state["scaler_"] = state["scaler_"].state_dict()
        state["accelerator"] = None
        state["_format_version"] = FORMAT_VERSION
        # One deep copy keeps every tie, such as an optimizer's to its weights, and leaves
        # functions and classes to the caller's pickler. Its memo holds our substitutions.
        memo = {id(old): new for old, new in self._substitutes()}
        packed = self._pack(state)
        with DetachingCopies():
            return copy.deepcopy(packed, memo)

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = {"num_processes": None, **state}
        check_version(state.pop("_format_version"))
        if state.get("scaler_") is not None:
            state["scaler_"] = make_scaler(CPU, state["scaler_"])
        wants_cuda = str(state["device"]).startswith("cuda")
        if wants_cuda and get_map_location(state["device"]) == CPU:
            state["device"] = "cpu"
        self._unpack(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        twin.accelerator = self.accelerator
        return twin

    def __sklearn_clone__(self) -> Self:
        with DetachingCopies():
            twin = super().__sklearn_clone__()
        if self._inherited:
            twin._inherited = self._inherited
        return self._with_like_history(twin)

    def _with_like_history(self, twin: Self) -> Self:
        """Give a clone an empty history of the class that the user has chosen, if they have."""
        if isinstance(self.history_, History) and type(self.history_) is not History:
            twin.history_ = copy.copy(self.history_)
            list.clear(twin.history_)
        return twin

    def _pack(self, state: dict[str, Any]) -> dict[str, Any]:
        """Put attributes into their stored form."""
        # A torch optimizer pickles three attributes and forgets the rest, which LBFGS needs.
        state["_optimizer_attributes"] = {
            name: {
                key: value
                for key, value in vars(optimizer).items()
                if key != "step" and not key.endswith("_hooks")
            }
            for name, optimizer in state.items()
            if isinstance(optimizer, torch.optim.Optimizer)
        }
        return state

    def _unpack(self, state: dict[str, Any]) -> None:
        """Set attributes from their stored form."""
        for name, attributes in state.pop("_optimizer_attributes").items():
            vars(state[name]).update(attributes)
        self.__dict__.update(state)

    def _substitutes(self) -> Iterator[tuple[Any, Any]]:
        """Yield objects that must not be stored, each with what to store instead."""
        if self.accelerator is not None:
            yield self.accelerator, None
        for _, callback in getattr(self, "callbacks_", ()):
            sink = getattr(callback, "sink", None)
            if self.accelerator is not None and getattr(sink, "__self__", None) is self.accelerator:
                yield sink, print
            if isinstance(callback, EpochScoring):
                yield callback.y_trues_, []
                yield callback.y_preds_, []
        for tensor in self._owned_tensors():
            if tensor.device != CPU:
                moved = tensor.detach().cpu()
                if isinstance(tensor, torch.nn.Parameter):
                    moved = torch.nn.Parameter(moved, tensor.requires_grad)
                yield tensor, moved

    def _owned_tensors(self) -> Iterator[torch.Tensor]:
        if self.initialized_:
            for module in self._torch_modules():
                yield from module.parameters()
                yield from module.buffers()
            for optimizer in self._all_optimizers():
                yield from _tensors_in(getattr(optimizer, "state", None))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
