"""Plain data: values that `torch.load(weights_only=True)` accepts and a state file can hold."""

from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

TAG = "__plain__"


def to_plain(value: object) -> Any:
    """Copy a value into numbers, strings, lists, tuples, dicts and CPU tensors."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, np.ndarray | np.generic):
        return _from_numpy(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Counter):
        return {TAG: "counter", "items": to_plain(dict(value))}
    if isinstance(value, Mapping):
        return {to_plain(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(to_plain, value))
    if isinstance(value, set):
        return {TAG: "set", "items": to_plain(list(value))}
    if isinstance(value, deque):
        return {TAG: "deque", "items": to_plain(list(value)), "maxlen": value.maxlen}
    raise TypeError(f"A {type(value).__name__} cannot be stored in a net's state: {value!r}.")


def _from_numpy(value: np.ndarray | np.generic) -> object:
    """Convert a NumPy number to a Python one, and an array to a tagged dict."""
    if value.dtype.kind in "biuf" and isinstance(value, np.generic):
        return value.item()
    if value.dtype.kind in "OU":
        items = to_plain(value.ravel().tolist())
    else:
        items = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
    dtype = value.dtype.name if value.dtype.kind == "V" else value.dtype.str
    return {TAG: "array", "dtype": dtype, "shape": list(value.shape), "items": items}


def from_plain(value: object) -> Any:
    """Undo `to_plain`, with a copy that shares nothing."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list | tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    value = {key: from_plain(item) for key, item in value.items()}
    match value.get(TAG):
        case "array" if isinstance(value["items"], torch.Tensor):
            flat = np.frombuffer(value["items"].cpu().numpy().tobytes(), value["dtype"])
            return flat.reshape(value["shape"]).copy()
        case "array":
            return np.array(value["items"], value["dtype"]).reshape(value["shape"])
        case "counter":
            return Counter(value["items"])
        case "set":
            return set(value["items"])
        case "deque":
            return deque(value["items"], value["maxlen"])
    return value


def plain_items(items: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the items that are data. The others, such as functions, are settings and left out."""
    kept = {}
    for name, value in items.items():
        with suppress(TypeError):
            kept[name] = to_plain(value)
    return kept
