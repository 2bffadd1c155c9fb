"""State files: safetensors, with the structure as JSON in its metadata."""

import json
import os
import zlib
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from .._utils.files import PathLike, replacing
from .versions import check_version

FORMAT_NAME = "skorch_keras_accel"
#: Longer strings, such as the history, are stored as bytes: the metadata has a size limit.
LONGEST_TEXT = 1_000


class _Damaged(Exception):
    """A file can be parsed, but its contents have changed since it was written."""


def write_state(state: dict[str, Any], path: PathLike) -> None:
    """Write plain data to a file, atomically and with a checksum."""
    tensors: dict[str, torch.Tensor] = {}
    structure = json.dumps(_encode(state, "", tensors))
    metadata = {"format": FORMAT_NAME, "version": str(state["version"]), "state": structure}
    metadata["checksum"] = _checksum(structure, tensors)
    # safetensors's `save_file` makes its own temporary file, which a killed process would leave.
    with replacing(path) as draft:
        draft.write_bytes(save(tensors, metadata))


def read_state(path: PathLike) -> dict[str, Any]:
    """Read a file from `write_state`. Raise a `ValueError` if it is damaged or of another kind."""
    try:
        with safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT_NAME:
                raise ValueError(
                    f"{path} holds tensors, but was not written by save_state. For a file from "
                    "save_params, use load_params."
                )
            if not metadata["version"].isdecimal():
                raise _Damaged("its version is no number")
            check_version(int(metadata["version"]))
            # Copied, because Windows cannot replace a file while a tensor maps it.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if metadata.get("checksum") not in (None, _checksum(metadata["state"], tensors)):
            raise _Damaged("its checksum is wrong")
        return _decode(json.loads(metadata["state"]), tensors)
    except (SafetensorError, json.JSONDecodeError, UnicodeError, KeyError, _Damaged) as error:
        raise ValueError(
            f"{path} is not a whole file from save_state: it is cut short, damaged, or of another "
            f"kind ({error})."
        ) from error


def read_entries(path: PathLike, *names: str) -> dict[str, Any]:
    """Read those entries of a state file that hold no tensors, without reading the rest."""
    try:
        with safe_open(os.fspath(path), "pt") as file:
            items = json.loads(file.metadata()["state"])["dict"]
    except (SafetensorError, json.JSONDecodeError, TypeError, KeyError):
        items = []
        read_state(path)  # It says what is wrong with the file.
    return {name: _decode(value, {}) for name, value in items if name in names}


def to_bytes(value: object) -> bytes:
    """Encode plain data for another process. Reading that runs no code, unlike a pickle."""
    tensors: dict[str, torch.Tensor] = {}
    structure = json.dumps(_encode(value, "", tensors)).encode()
    return len(structure).to_bytes(8) + structure + save(tensors)


def from_bytes(data: bytes) -> Any:
    end = 8 + int.from_bytes(data[:8])
    return _decode(json.loads(data[8:end]), load(data[end:]))


def _checksum(structure: str, tensors: dict[str, torch.Tensor]) -> str:
    total = zlib.crc32(structure.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _encode(value: Any, name: str, tensors: dict[str, torch.Tensor]) -> object:
    """Return a value as JSON data, and move its tensors to `tensors`, under their paths.

    Every JSON object in the result is `{kind: content}`.
    """
    if isinstance(value, dict):
        return {"dict": [[key, _encode(v, f"{name}/{key}", tensors)] for key, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    is_text = isinstance(value, str) and len(value) > LONGEST_TEXT
    if is_text:
        value = torch.from_numpy(np.frombuffer(value.encode(), np.uint8).copy())
    if not isinstance(value, torch.Tensor):
        return value
    while (key := name[1:]) in tensors:
        name += "'"
    tensors[key] = value
    return {"text" if is_text else "tensor": key}


def _decode(value: object, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case {"dict": items}:
            # JSON has made lists of the keys that were tuples.
            return {tuple(k) if isinstance(k, list) else k: _decode(v, tensors) for k, v in items}
        case {"tuple": items}:
            return tuple(_decode(items, tensors))
        case {"tensor": key}:
            return tensors[key]
        case {"text": key}:
            return tensors[key].numpy().tobytes().decode()
        case list():
            return [_decode(item, tensors) for item in value]
    return value
