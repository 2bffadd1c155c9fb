"""What skorch's `EarlyStopping` sees of a Keras model, so that its snapshots are cheap copies."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from .._utils.cheap_copies import cheap_copy

State = dict[str, torch.Tensor]


class CheaplyCopied:
    """Wraps a `PositionalState`. A `deepcopy` of its `state_dict` holds cheap copies."""

    def __init__(self, module_state: Any) -> None:
        self._module_state = module_state

    def state_dict(self) -> State:
        return _StateDict(self._module_state.state_dict(for_sharing=True))

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self._module_state.load_state_dict(state)


class _StateDict(State):
    """Its copies and pickles are ordinary dicts, so whatever keeps one has only plain data."""

    def __deepcopy__(self, memo: dict[int, object]) -> State:
        return {name: cheap_copy(tensor) for name, tensor in self.items()}

    def __reduce__(self) -> Any:
        return OrderedDict(self).__reduce__()
