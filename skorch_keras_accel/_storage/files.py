"""Writes plain data (see `plain`) in the safetensors format, to a state file or to bytes.

safetensors holds only a flat dict of tensors. The structure around the tensors is kept as JSON, in
which each tensor is replaced by its name. docs/formats.md has the details.
"""

import json
import os
import zlib
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from .._compat.libc import trim_heap
from .._utils import disk
from .._utils.files import PathLike, replacing
from .versions import check_version

FORMAT_NAME = "skorch_keras_accel"
#: Longer strings, such as the history, are stored as tensors: the metadata has a size limit.
MAX_TEXT_LENGTH = 1_000
#: A file, and the result of `to_bytes`, starts with the length of its JSON, in this many bytes.
HEADER_BYTES = 8

NamedTensors = dict[str, torch.Tensor]


class _DamagedFileError(Exception):
    """A file can be parsed, but its contents have changed since it was written."""


# State files


def write_state(state: dict[str, Any], path: PathLike) -> None:
    """Write plain data to a file, atomically and with a checksum."""
    structure, tensors = _split(state)
    metadata = {
        "format": FORMAT_NAME,
        "version": str(state["version"]),
        "state": structure,
        "checksum": _checksum(structure, tensors),
    }
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(_header(tensors, metadata))
        for name in _in_file_order(tensors):
            file.write(disk.as_bytes(tensors[name]).numpy().data)


def _header(tensors: NamedTensors, metadata: dict[str, str]) -> bytes:
    """Return what precedes the values in a safetensors file.

    That library's `save` would copy all tensors into memory, and its `save_file` makes a temporary
    file of its own, which a killed process would leave.
    """
    entries: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name in _in_file_order(tensors):
        tensor = tensors[name]
        entries[name] = {
            "dtype": _name_of(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes

    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % HEADER_BYTES)  # The values that follow must be aligned.
    return len(text).to_bytes(HEADER_BYTES, "little") + text


def _in_file_order(tensors: NamedTensors) -> list[str]:
    """Return the names of tensors, the widest type first, so that each tensor is aligned."""
    return sorted(tensors, key=lambda name: -tensors[name].itemsize)


@cache
def _name_of(dtype: torch.dtype) -> str:
    """Return what safetensors calls a type, such as "F32"."""
    example = safetensors.torch.save({"example": torch.zeros(1, dtype=dtype, device="cpu")})
    ((_, entry),) = safetensors.deserialize(example)
    return entry["dtype"]


def read_state(path: PathLike, *, to_disk: bool = False) -> dict[str, Any]:
    """Read a file from `write_state`. Raise a `ValueError` if it is damaged or of another kind.

    With `to_disk`, the large tensors of a large file go to files of their own, not into memory.
    """
    try:
        with safe_open(os.fspath(path), "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            _check_format(metadata, path)
            to_disk = to_disk and os.path.getsize(path) > disk.LARGE_MODEL_BYTES
            tensors = {}
            for name in file.keys():  # noqa: SIM118
                tensors[name] = file.get_tensor(name)
                if to_disk and disk.is_large(tensors[name]):
                    tensors[name] = disk.store(tensors[name])
                    trim_heap()

        structure = metadata["state"]
        if "checksum" in metadata and metadata["checksum"] != _checksum(structure, tensors):
            raise _DamagedFileError("its checksum is wrong")
        return _decode(json.loads(structure), tensors)
    except (
        SafetensorError,
        json.JSONDecodeError,
        UnicodeError,
        KeyError,
        _DamagedFileError,
    ) as error:
        raise ValueError(
            f"{path} is not a whole file from save_state: it is cut short, damaged, or of another "
            f"kind ({error})."
        ) from error


def read_entries(path: PathLike, *names: str) -> dict[str, Any]:
    """Read some entries of a state file without reading its tensors. They must hold none."""
    try:
        with safe_open(os.fspath(path), "pt", backend="pread") as file:
            entries = json.loads(file.metadata()["state"])["dict"]
    except (SafetensorError, json.JSONDecodeError, TypeError, KeyError):
        read_state(path)  # This raises the error that says what is wrong with the file.
        return {}
    return {name: _decode(value, tensors={}) for name, value in entries if name in names}


def _check_format(metadata: dict[str, str], path: PathLike) -> None:
    if metadata.get("format") != FORMAT_NAME:
        raise ValueError(
            f"{path} holds tensors, but was not written by save_state. For a file from "
            "save_params, use load_params."
        )
    if not metadata["version"].isdecimal():
        raise _DamagedFileError("its version is no number")
    check_version(int(metadata["version"]))


def _checksum(structure: str, tensors: NamedTensors) -> str:
    checksum = zlib.crc32(structure.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        header = f"{name} {tensor.dtype} {list(tensor.shape)}"
        raw_bytes = disk.as_bytes(tensor).numpy().data
        checksum = zlib.crc32(header.encode(), checksum)
        checksum = zlib.crc32(raw_bytes, checksum)
    return f"{checksum:08x}"


# Messages between processes


def to_bytes(value: object) -> bytes:
    """Encode plain data for another process. Unlike a pickle, the result runs no code when read."""
    structure, tensors = _split(value)
    json_bytes = structure.encode()
    return len(json_bytes).to_bytes(HEADER_BYTES) + json_bytes + safetensors.torch.save(tensors)


def from_bytes(data: bytes) -> Any:
    """Undo `to_bytes`."""
    json_end = HEADER_BYTES + int.from_bytes(data[:HEADER_BYTES])
    structure = json.loads(data[HEADER_BYTES:json_end])
    tensors = safetensors.torch.load(data[json_end:])
    return _decode(structure, tensors)


# The structure as JSON


def _split(value: object) -> tuple[str, NamedTensors]:
    """Return a value's structure as JSON text, and its tensors by the names that the JSON uses."""
    tensors: NamedTensors = {}
    structure = json.dumps(_encode(value, path="", tensors=tensors))
    return structure, tensors


def _encode(value: Any, path: str, tensors: NamedTensors) -> object:
    """Return a value as JSON data, and move its tensors to `tensors`.

    Every JSON object in the result is `{kind: content}`. `path` says where the value is in the
    whole, as in "/parts/module/0".
    """
    if isinstance(value, dict):
        pairs = [[key, _encode(item, f"{path}/{key}", tensors)] for key, item in value.items()]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, str) and len(value) > MAX_TEXT_LENGTH:
        utf8 = torch.from_numpy(np.frombuffer(value.encode(), np.uint8).copy())
        return {"text": _add_tensor(utf8, path, tensors)}
    if isinstance(value, torch.Tensor):
        return {"tensor": _add_tensor(value, path, tensors)}
    return value


def _add_tensor(tensor: torch.Tensor, path: str, tensors: NamedTensors) -> str:
    """Add a tensor under a new name, and return that name."""
    name = path.removeprefix("/")
    while name in tensors:  # The keys 1 and "1" give the same path.
        name += "'"
    tensors[name] = tensor
    return name


def _decode(value: object, tensors: NamedTensors) -> Any:
    match value:
        case {"dict": pairs}:
            return {_decode_key(key): _decode(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_decode(items, tensors))
        case {"tensor": name}:
            return tensors[name]
        case {"text": name}:
            return tensors[name].numpy().tobytes().decode()
        case list():
            return [_decode(item, tensors) for item in value]
    return value


def _decode_key(key: object) -> object:
    """Restore the tuples in a dict's key, which JSON has turned into lists."""
    if isinstance(key, list):
        return tuple(_decode_key(item) for item in key)
    return key
