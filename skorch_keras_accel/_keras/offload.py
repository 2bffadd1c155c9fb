"""Loads a model that is too large for memory, with its weights spread over GPUs, RAM and disk.

A weight on disk is a tensor backed by a memory-mapped file, so any code that reads it gets its
values. Forward hooks only hand the pages back to the operating system. accelerate's own hooks are
not used, because they leave meta tensors between calls, which Keras reads as uninitialised memory.

The files are not those of `_utils/disk.py`. Those are mapped copy-on-write, so dropping their pages
after each layer would undo any write to a weight. They also hold only large tensors, and a model
may exceed `max_memory` by many small ones.
"""

import json
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import keras
import torch
from accelerate import infer_auto_device_map
from accelerate.utils import convert_file_size_to_int
from torch.utils.weak import WeakIdKeyDictionary

from .._compat.libc import trim_heap
from .._utils.disk_folder import own_folder
from .._utils.files import PathLike
from . import archives, compiling, variables
from .layer_lists import visible_layers

#: The size of a file of weights. Each mapping holds a file descriptor, so many weights share one.
MAPPING_BYTES = 2**30
#: A weight starts at a multiple of this many bytes, as torch's own tensors do.
ALIGNMENT = 64

#: The index of a GPU, "cpu" or "disk".
Place = int | str
#: How many bytes of weights each place may hold.
Budget = dict[Place, int]

_offloaded: weakref.WeakSet[keras.Model] = weakref.WeakSet()


def is_offloaded(model: object) -> bool:
    """Tell whether a model has come from `load`."""
    return isinstance(model, keras.Model) and model in _offloaded


def refuse(model: object, action: str) -> None:
    """Raise if the model is offloaded. `action` completes the sentence "it cannot be ..."."""
    if is_offloaded(model):
        raise ValueError(
            f"An offloaded net can only predict: it cannot be {action}, which would take all its "
            "weights into memory. Call from_keras without max_memory and offload_folder for that."
        )


def load(path: PathLike, max_memory: object, folder: PathLike | None) -> keras.Model:
    """Load a `.keras` file or directory, one weight at a time.

    All weights first go to files in `folder`. As many as `max_memory` allows then move to memory.
    """
    budget = _parse_max_memory(max_memory)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            "max_memory and offload_folder need the path of a .keras file, since a model is "
            "already in memory. Save it first."
        )
    if folder is None:
        folder = own_folder()
    Path(folder).mkdir(parents=True, exist_ok=True)

    disk = _DiskStore(folder)
    # From an archive, Keras would read all weights at once.
    with archives.unpacked(path, folder=folder) as directory:
        config = json.loads(Path(directory, "config.json").read_bytes())
        with disk:
            model = keras.saving.load_model(directory, compile=False)

    # A classifier reads the meaning of the model's output from its loss.
    compile_config = config.get("compile_config") or {}
    if compile_config.get("loss") is not None:
        loss = keras.saving.deserialize_keras_object(compile_config["loss"])
        compiling.recompile(model, loss=loss)

    for tensor, place in _choose_places(model, budget):
        if place != "disk":
            tensor.data = tensor.data.to(place, copy=True)
            disk.release_pages()

    for layer in visible_layers(model):
        layer.register_forward_hook(disk.release_pages)
    _offloaded.add(model)
    return model


def _parse_max_memory(max_memory: object) -> Budget | None:
    if max_memory is None:
        return None

    sizes = max_memory if isinstance(max_memory, dict) else {"cpu": max_memory}
    devices = ["cpu", *range(torch.accelerator.device_count())]
    budget: Budget = {"cpu": 0}
    try:
        if not sizes or any(device not in devices for device in sizes):
            raise ValueError(f"its keys must be among {devices}")
        for device, size in sizes.items():
            budget[device] = convert_file_size_to_int(size)
    except (ValueError, AttributeError) as error:
        raise ValueError(
            "max_memory must be a number of bytes, a size such as '2GB', or a dict of those by "
            f"device, as in {{0: '10GB', 'cpu': '30GB'}}. Got {max_memory!r}: {error}"
        ) from error
    return budget


def _choose_places(model: keras.Model, budget: Budget | None) -> list[tuple[torch.Tensor, Place]]:
    """Have accelerate choose a place for each tensor, in the order of the layers."""
    tensors_by_id = {id(tensor): tensor for tensor in variables.tensors(model)}
    tensors = list(tensors_by_id.values())

    # accelerate places modules, so it is shown one module for each tensor, without the values.
    holders = torch.nn.ModuleList()
    for tensor in tensors:
        holder = torch.nn.Module()
        on_meta = torch.empty_like(tensor, device="meta")
        holder.value = torch.nn.Parameter(on_meta, requires_grad=False)
        holders.append(holder)
    device_map = infer_auto_device_map(holders, max_memory=budget, clean_result=False)

    place_of_all = device_map.get("")  # The empty name stands for the whole list.
    return [
        (tensor, device_map.get(str(index), place_of_all)) for index, tensor in enumerate(tensors)
    ]


class _DiskStore(torch.overrides.TorchFunctionMode):
    """Memory-mapped files for weights. In a `with` block, each parameter moves there on first use.

    The files are deleted together with this object, which the model's hooks keep alive.
    """

    def __init__(self, folder: PathLike | None) -> None:
        super().__init__()
        self.folder = folder
        self.stored_parameters = WeakIdKeyDictionary()
        self.mappings: list[mmap.mmap] = []
        self.file: Any = None  # Weights are appended to this file, which has the last mapping.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        parameter = args[0] if args else None
        if not isinstance(parameter, torch.nn.Parameter) or not parameter.is_cpu:
            return func(*args, **kwargs)

        if parameter not in self.stored_parameters and parameter.numel():
            self.stored_parameters[parameter] = True
            parameter.data = self._store(parameter.detach())

        try:
            return func(*args, **kwargs)
        finally:
            self.release_pages()
            # Keras calls these functions once for each weight, so the heap is trimmed that often.
            if func is torch.Tensor.copy_ or func is torch.Tensor.to:
                trim_heap()

    def release_pages(self, *hook_arguments: object) -> None:
        """Let the system drop the mapped pages from memory. This also serves as a forward hook."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapping in self.mappings:
                mapping.madvise(mmap.MADV_DONTNEED)

    def _store(self, tensor: torch.Tensor) -> torch.Tensor:
        """Append a tensor to a file, and return a tensor that maps that part of the file.

        The values are written to the file and not through the mapping, where a full disk would kill
        the process instead of raising an error.
        """
        offset = self._seek_room_for(tensor.nbytes)
        self.file.write(tensor.reshape(-1).view(torch.uint8).numpy())
        self.file.flush()

        mapping = self.mappings[-1]
        mapped = torch.frombuffer(mapping, dtype=tensor.dtype, count=tensor.numel(), offset=offset)
        return mapped.view(tensor.shape)

    def _seek_room_for(self, n_bytes: int) -> int:
        """Go to the next aligned offset, in a new file if this one is too full, and return it."""
        if self.file is not None:
            padding = -self.file.tell() % ALIGNMENT
            offset = self.file.seek(padding, os.SEEK_CUR)
            if offset + n_bytes <= len(self.mappings[-1]):
                return offset

        self.file = tempfile.NamedTemporaryFile(dir=self.folder, prefix="weights-")  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.file.truncate(max(MAPPING_BYTES, n_bytes))
        self.mappings.append(mmap.mmap(self.file.fileno(), 0))
        return 0
