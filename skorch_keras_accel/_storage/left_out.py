"""Takes frozen weights out of a training state, and puts them back from the net that loads it.

The state's entry "frozen" has the digest of each weight that its parts lack. Callbacks keep copies
of the weights too, such as those of the best epoch. A copy is found by its bytes, and is replaced
by the name of its weight.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._utils import disk
from .._utils.types import Params
from .fingerprint import plain_fingerprint
from .plain import TAG
from .stored_model import Digests, StoredModel

#: A smaller copy takes about as little room as a reference to its weight.
MIN_COPY_BYTES = 256

Weights = dict[str, torch.Tensor]


# Saving


def part_without(part_name: str, state: Params, frozen: Digests) -> Params:
    """Return the state of a part without the weights that are left out."""
    if not frozen:
        return state
    return {key: value for key, value in state.items() if f"{part_name}/{key}" not in frozen}


def without_copies(plain: Params, stored: StoredModel, frozen: Digests) -> Params:
    """Return plain data with a reference in place of each copy of a weight that is left out."""
    weights = stored.named_weights()
    finder = _CopyFinder({name: weights[name] for name in frozen})
    return _mapped(plain, finder.replace)


class _CopyFinder:
    """Replaces the tensors that have the bytes of one of some weights."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._names_by_size: dict[int, dict[bytes, list[str]]] = {}

    def replace(self, value: object) -> object:
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
            return value
        if value.nbytes < MIN_COPY_BYTES:
            return value

        name = self._weight_with_bytes_of(value)
        if name is None:
            return value
        dtype = str(value.dtype).removeprefix("torch.")
        return {TAG: "frozen", "name": name, "dtype": dtype, "shape": list(value.shape)}

    def _weight_with_bytes_of(self, tensor: torch.Tensor) -> str | None:
        candidates = self._names_by_head(tensor.nbytes).get(_head(tensor), [])
        for name in candidates:
            if torch.equal(disk.as_bytes(tensor), disk.as_bytes(self._weights[name]).cpu()):
                return name
        return None

    def _names_by_head(self, n_bytes: int) -> dict[bytes, list[str]]:
        if n_bytes not in self._names_by_size:
            names: dict[bytes, list[str]] = {}
            for name, weight in self._weights.items():
                if weight.nbytes == n_bytes:
                    names.setdefault(_head(weight), []).append(name)
            self._names_by_size[n_bytes] = names
        return self._names_by_size[n_bytes]


def _head(tensor: torch.Tensor) -> bytes:
    """Return the first bytes of a tensor, which tell most tensors apart."""
    return disk.as_bytes(tensor)[:MIN_COPY_BYTES].to("cpu", copy=True).numpy().tobytes()


# Loading


def completed(state: Params, stored: StoredModel) -> Params:
    """Return a state with the model's own values for the weights that it has left out."""
    frozen = state.get("frozen")
    if not frozen:
        return state
    weights = stored.named_weights()
    _check_weights(weights, frozen)

    parts = dict(state["parts"])
    for name in frozen:
        part_name, _, key = name.partition("/")
        # Loading copies each tensor, for which a GPU may have no room.
        parts[part_name] = {**parts[part_name], key: weights[name].detach().cpu()}
    callbacks = _mapped(state["callbacks"], lambda value: _resolved(value, weights))
    return {**state, "parts": parts, "callbacks": callbacks}


def _check_weights(weights: Weights, frozen: Digests) -> None:
    for name, digest in frozen.items():
        if name not in weights or plain_fingerprint(weights[name]) != digest:
            raise ValueError(
                f"The stored state leaves out frozen weights, and this net's {name!r} differs from "
                "the one that it was saved with. Load it into a new net with the same pretrained "
                "weights. A random frozen layer needs the same random_state if a build function "
                "makes it. If you passed it in a model or backbone, pass the same weights again."
            )


def _resolved(value: Any, weights: Weights) -> object:
    """Return the tensor that a reference stands for, or any other value as it is."""
    if not isinstance(value, dict) or value.get(TAG) != "frozen":
        return value
    raw = disk.as_bytes(weights[value["name"]]).cpu()
    return raw.view(getattr(torch, value["dtype"])).reshape(value["shape"])


def _mapped(value: Any, convert: Callable[[Any], object]) -> Any:
    """Convert each value within plain data, and each container after its items."""
    if isinstance(value, dict):
        value = {key: _mapped(item, convert) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = type(value)(_mapped(item, convert) for item in value)
    return convert(value)
