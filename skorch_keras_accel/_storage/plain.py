"""Plain data: values that `torch.load(weights_only=True)` accepts and a state file can hold."""

from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from .._utils import disk

#: A NumPy array, a counter, a set or a deque becomes a dict that names its kind under this key.
TAG = "__plain__"


def to_plain(value: object) -> Any:
    """Copy a value into numbers, strings, lists, tuples, dicts and CPU tensors."""
    if isinstance(value, torch.Tensor):
        if disk.is_on_disk(value):
            return disk.store(value)
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, np.ndarray | np.generic):
        return _numpy_to_plain(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Counter):
        return {TAG: "counter", "items": to_plain(dict(value))}
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(to_plain, value))
    if isinstance(value, tuple):
        return tuple(map(to_plain, value))
    if isinstance(value, set):
        return {TAG: "set", "items": to_plain(list(value))}
    if isinstance(value, deque):
        return {TAG: "deque", "items": to_plain(list(value)), "maxlen": value.maxlen}
    raise TypeError(f"A {type(value).__name__} cannot be stored in a net's state: {value!r}.")


def from_plain(value: object) -> Any:
    """Undo `to_plain`, with a copy that shares nothing."""
    if isinstance(value, torch.Tensor):
        return disk.copy(value)
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value

    entries = {key: from_plain(item) for key, item in value.items()}
    match entries.get(TAG):
        case "array":
            return _array_from_plain(entries)
        case "counter":
            return Counter(entries["items"])
        case "set":
            return set(entries["items"])
        case "deque":
            return deque(entries["items"], entries["maxlen"])
    return entries


def plain_items(items: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the items that are data. Other items, such as functions, are settings and dropped."""
    kept = {}
    for name, value in items.items():
        with suppress(TypeError):
            kept[name] = to_plain(value)
    return kept


def _numpy_to_plain(value: np.ndarray | np.generic) -> object:
    """Convert a NumPy number to a Python one, and an array to a tagged dict."""
    kind = value.dtype.kind
    if isinstance(value, np.generic) and kind in "biuf":
        return value.item()

    # Objects and strings are listed. Any other array becomes a tensor of its bytes.
    if kind in "OU":
        items = to_plain(value.ravel().tolist())
    else:
        items = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())

    # A dtype that another package adds, such as bfloat16, is known only by its name.
    dtype = value.dtype.name if kind == "V" else value.dtype.str
    return {TAG: "array", "dtype": dtype, "shape": list(value.shape), "items": items}


def _array_from_plain(entries: dict[str, Any]) -> np.ndarray:
    items = entries["items"]
    if isinstance(items, torch.Tensor):
        flat = np.frombuffer(items.cpu().numpy().tobytes(), entries["dtype"])
        return flat.reshape(entries["shape"]).copy()
    return np.array(items, entries["dtype"]).reshape(entries["shape"])
