"""Loads a model that is too large for memory, with its weights spread over GPUs, RAM and disk.

A weight on disk is a tensor backed by a memory-mapped file, so any code that reads it gets its
values. Forward hooks only hand the pages back to the operating system. accelerate's own hooks are
not used, because they leave meta tensors between calls, which Keras reads as uninitialised memory.
"""

import json
import mmap
import os
import tempfile
import weakref
import zipfile
from pathlib import Path
from typing import Any

import keras
import torch
from accelerate import infer_auto_device_map
from accelerate.utils import convert_file_size_to_int
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.libc import trim_heap
from .._storage.keras_model import layer_state
from .._utils.files import PathLike
from . import compiling, variables

#: Each mapping holds a file descriptor, so many weights share one.
MAPPING_BYTES = 2**30
ALIGNMENT = 64  # In bytes, the same as for torch's own tensors.
#: The index of a GPU, "cpu" or "disk".
Device = int | str
Budget = dict[Device, int]

_offloaded: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def is_offloaded(model: object) -> bool:
    return isinstance(model, keras.Model) and model in _offloaded


def refuse(model: object, action: str) -> None:
    """Raise if the model is offloaded. `action` completes the sentence "it cannot be ..."."""
    if is_offloaded(model):
        raise ValueError(
            f"An offloaded net can only predict: it cannot be {action}, which would take all its "
            "weights into memory. Call from_keras without max_memory and offload_folder for that."
        )


def load(path: PathLike, max_memory: object, folder: PathLike | None) -> keras.Model:
    """Load a `.keras` file or directory, one weight at a time."""
    budget = _budget(max_memory)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            "max_memory and offload_folder need the path of a .keras file, since a model is "
            "already in memory. Save it first."
        )
    if folder is not None:
        Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as unpacked:
        if not Path(path).is_dir():  # From an archive, Keras would read all weights at once.
            with open(path, "rb") as file:
                if not zipfile.is_zipfile(file):
                    raise ValueError(f"{path} is not a whole .keras file. Save it in that format.")
                zipfile.ZipFile(file).extractall(unpacked)
            path = unpacked
        compiled = json.loads(Path(path, "config.json").read_bytes()).get("compile_config") or {}
        with _Disk(folder) as disk:
            model = keras.saving.load_model(path, compile=False)
    if compiled.get("loss") is not None:  # A classifier reads its output's meaning from the loss.
        compiling.recompile(model, loss=keras.saving.deserialize_keras_object(compiled["loss"]))

    for tensor, place in _places(model, budget):
        if place != "disk":
            tensor.data = tensor.data.to(place, copy=True)
            disk.release()
    for layer in layer_state.visible_layers(model):
        layer.register_forward_hook(disk.release)
    _offloaded.add(model)
    return model


def _budget(max_memory: object) -> Budget | None:
    """Return `max_memory` as a number of bytes for each device."""
    if max_memory is None:
        return None
    budget = dict(max_memory) if isinstance(max_memory, dict) else {"cpu": max_memory}
    devices = ["cpu", *range(torch.accelerator.device_count())]
    try:
        if not budget or any(device not in devices for device in budget):
            raise ValueError(f"its keys must be among {devices}")
        return {"cpu": 0, **{key: convert_file_size_to_int(size) for key, size in budget.items()}}
    except (ValueError, AttributeError) as error:
        raise ValueError(
            "max_memory must be a number of bytes, a size such as '2GB', or a dict of those by "
            f"device, as in {{0: '10GB', 'cpu': '30GB'}}. Got {max_memory!r}: {error}"
        ) from error


def _places(model: keras.Model, budget: Budget | None) -> list[tuple[torch.Tensor, Device]]:
    """Have accelerate choose a place for each tensor, in the order of the layers."""
    tensors = list({id(each): each for each in variables.tensors(model)}.values())
    stand_in = torch.nn.ModuleList(torch.nn.Module() for _ in tensors)
    for holder, tensor in zip(stand_in, tensors, strict=True):
        holder.value = torch.nn.Parameter(torch.empty_like(tensor, device="meta"), False)
    found = infer_auto_device_map(stand_in, budget, clean_result=False)
    return [(each, found.get(str(index), found.get(""))) for index, each in enumerate(tensors)]


class _Disk(torch.overrides.TorchFunctionMode):
    """Moves each new parameter into a file, as soon as it is first used."""

    def __init__(self, folder: PathLike | None) -> None:
        super().__init__()
        self.folder, self.seen = folder, WeakIdKeyDictionary()
        self.mappings: list[mmap.mmap] = []
        self.file: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = args[0] if args else None
        if not isinstance(first, torch.nn.Parameter) or not first.is_cpu:
            return func(*args, **kwargs or {})
        if first not in self.seen and first.numel():
            self.seen[first] = True
            first.data = self.store(first.detach())
        try:
            return func(*args, **kwargs or {})
        finally:
            self.release()
            if func is torch.Tensor.copy_ or func is torch.Tensor.to:  # These run once per weight.
                trim_heap()

    def store(self, tensor: torch.Tensor) -> torch.Tensor:
        """Append a tensor to the current file, and return a tensor that maps that part of it.

        The values are written to the file and not through the mapping, where a full disk would kill
        the process instead of raising an error.
        """
        start = self.file and self.file.seek(-self.file.tell() % ALIGNMENT, os.SEEK_CUR)
        if start is None or start + tensor.nbytes > len(self.mappings[-1]):
            self.file = tempfile.NamedTemporaryFile(dir=self.folder, prefix="weights-")  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            self.file.truncate(max(MAPPING_BYTES, tensor.nbytes))
            self.mappings.append(mmap.mmap(self.file.fileno(), 0))
            start = 0
        self.file.write(tensor.reshape(-1).view(torch.uint8).numpy())
        self.file.flush()
        mapping = self.mappings[-1]
        mapped = torch.frombuffer(mapping, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        return mapped.view(tensor.shape)

    def release(self, *_: object) -> None:
        """Let the system drop the mapped pages from memory. Also serves as a forward hook."""
        for mapping in self.mappings if hasattr(mmap, "MADV_DONTNEED") else ():
            mapping.madvise(mmap.MADV_DONTNEED)
