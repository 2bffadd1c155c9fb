"""`SharedFiles`: the whole weights of a large model are on disk once for each machine."""

import os
import socket
import warnings
from typing import Any

import torch

from ..._compat.libc import trim_heap
from ..._compat.torch import tree_map_only
from ..._utils import disk
from ..._utils.disk_folder import own_folder
from ..group import Group


class SharedFiles:
    """Lets one process of each machine write a tensor, which all processes there then map.

    All processes must create this object together, and make the same calls.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self._has_checked_room = False
        host = socket.gethostname()
        places = group.all_gather_object("the folders for weights", (host, own_folder()))

        #: The first rank whose files this process can read, which may be its own. Containers can
        #: have the same host name, and machines can have the same network folder.
        self._writer = min(
            rank
            for rank, (other_host, folder) in enumerate(places)
            if other_host == host and os.access(folder, os.R_OK)
        )
        self._all_writers = set(group.all_gather_object("the writers of weights", self._writer))

    def check_room_once(self, tensors: list[torch.Tensor]) -> None:
        """Raise before the first step, rather than after the last, if tensors will not fit."""
        if not self._has_checked_room and self.group.rank in self._all_writers:
            disk.check_room(tensors)
        self._has_checked_room = True

    def store(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy on disk of a tensor that is the same in all processes."""
        written = self._write(tensor) if self.group.rank in self._all_writers else None
        shared = self._map_writers_file(written, like=tensor)
        return tensor.cpu() if shared is None else shared

    def from_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy on disk of the first process's tensor. The others only give its shape."""
        is_first = self.group.rank == 0
        if self._all_writers == {0}:
            written = self._write(tensor) if is_first else None
            shared = self._map_writers_file(written, like=tensor)
            if shared is not None:
                return shared

        received = tensor.detach().clone() if is_first else torch.empty_like(tensor, device="cpu")
        self.group.broadcast([received])
        return self.store(received)

    def state_from_first(self, state: Any) -> Any:
        """Return the first process's state, with its tensors on disk sent one at a time."""
        on_disk = []

        def set_aside(tensor: torch.Tensor) -> object:
            if not disk.is_on_disk(tensor):
                return tensor
            on_disk.append(tensor)
            return torch.empty_like(tensor, device="meta")

        def filled(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_meta:
                return tensor
            return self.from_first(on_disk.pop(0) if self.group.rank == 0 else tensor)

        outline = tree_map_only(torch.Tensor, set_aside, state)
        outline = self.group.from_first("a checkpoint", outline)
        return tree_map_only(torch.Tensor, filled, outline)

    def _write(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Write a tensor. If the disk has filled up, training goes on and may yet find room."""
        try:
            return disk.store(tensor)
        except OSError as error:
            warnings.warn(f"{error.strerror} For now they are in memory.", stacklevel=2)
            return None

    def _map_writers_file(
        self, written: torch.Tensor | None, like: torch.Tensor
    ) -> torch.Tensor | None:
        """Map what this process's writer has written. Return None if it could not write."""
        own_path = None if written is None else disk.path_of(written)
        path = self.group.all_gather_object("a file of weights", own_path)[self._writer]
        shared = None if path is None else disk.mapped(path, like.dtype, like.shape)

        # A writer must keep its file until the other processes have their links to it.
        self.group.signal("a mapped file of weights")
        trim_heap()
        return shared
