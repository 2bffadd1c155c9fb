"""The processes of one fit, and the messages and tensors that they exchange."""

import multiprocessing
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import DeviceMesh

from .._compat.accelerate import launched_processes, process_state
from .._compat.torch import group_timeout

#: The topics with which a process leaves a fit. Any other topic means that it is still training.
DONE, FAILED = "done", "failed"

#: Seconds that a failed process waits for the others, which may be stuck in a sharded step.
PATIENCE = 30.0

#: Process groups are reused by all fits, because they are never freed.
_channels: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_meshes: WeakKeyDictionary[Any, dict[Any, DeviceMesh]] = WeakKeyDictionary()


class PeerError(RuntimeError):
    """Another process of the fit has failed, or cannot be reached."""


def find_group(accelerator: Accelerator | None, num_processes: int | None) -> "Group | None":
    """Return the group of processes that train a fit together, or None if this one trains alone."""
    count = launched_processes()
    if count == 1 or num_processes == 1:
        return None
    if num_processes not in (None, count):
        raise ValueError(
            f"num_processes={num_processes}, but this script already runs as {count} processes. "
            "Leave it at None to train on all of them, or set it to 1 for each to train alone."
        )
    if multiprocessing.current_process().name.startswith("LokyProcess"):
        raise ValueError(
            f"n_jobs cannot be combined with training on {count} processes. Remove n_jobs, or "
            "set num_processes=1 on the net."
        )
    state = process_state() if accelerator is None else accelerator
    if state.num_processes != count:
        raise RuntimeError(
            f"This script runs as {count} processes, but accelerate sees {state.num_processes}, "
            "so each would train alone. Without GPUs, set ACCELERATE_USE_CPU=true for the launcher."
        )
    on_each_node = accelerator is not None and accelerator.project_configuration.save_on_each_node
    return Group(state.is_local_main_process if on_each_node else state.is_main_process)


class Group:
    """The collective calls of one fit, made so that a failed process leaves no other waiting.

    Every exchange names a topic, and a process that leaves the fit sends `DONE` or `FAILED` as its
    topic. Topics that differ raise an error where there would otherwise be a hang.

    Attributes
    ----------
    writes
        Whether this process writes the checkpoints.
    place, places
        Which part of each batch this process takes, and how many parts there are.
    echoes
        Whether a process of lower rank takes the same part, as under tensor parallelism.
    is_over
        Whether the processes have left the fit.
    is_lost
        Whether they lost contact in doing so, which rules out further collective calls.
    channel
        A gloo group for Python objects and CPU tensors, or None if the default group has gloo.
    """

    def __init__(self, writes: bool) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.writes = writes
        self.place, self.places, self.echoes = self.rank, self.size, False
        self.is_over = self.is_lost = False
        # NCCL would send Python objects through the GPU, so they get a gloo group.
        world = dist.group.WORLD
        if "gloo" not in dist.get_backend() and world not in _channels:
            _channels[world] = dist.new_group(backend="gloo", timeout=group_timeout())
        self.channel = _channels.get(world)

    def exchange(self, topic: Hashable, value: object = None) -> list[Any]:
        """Send a value and return those of all processes, which must all name the same topic."""
        topics, values = self._gather(topic, value)
        if len(set(topics)) == 1:
            return values
        self.is_over = True
        self._raise_failure(topics, values)
        if DONE in topics:
            raise KeyboardInterrupt  # A callback has stopped that process by raising the same.
        raise RuntimeError(
            f"The processes are out of step: they have come to {topics}. All must make the same "
            "calls on the same batches. The net shares out the rows itself, so use no "
            "DistributedSampler or prepared loader, and seed what shuffles."
        )

    def first(self, topic: Hashable, value: Any) -> Any:
        """Return the value of the first process."""
        return self.exchange(topic, None if self.rank else value)[0]

    @contextmanager
    def session(self) -> Iterator[None]:
        """Tell the others when this process leaves the block, and how."""
        try:
            yield
        except BaseException as error:
            if not self.is_over:
                with suppress(PeerError):
                    self._gather(FAILED, f"{type(error).__name__}: {error}")
            raise
        if not self.is_over:
            self._raise_failure(*self._gather(DONE, None))

    def regroup(self, error: BaseException | None) -> None:
        """Synchronize with the others after the last step, or after an error in this process.

        After an error, the others may be blocked in a collective call of a step. So the message is
        sent from a thread, and the group counts as lost if no answer comes within `PATIENCE`.
        """
        if error is None:
            self.exchange("the end of the epochs")
        elif not self.is_over:
            topic = DONE if isinstance(error, KeyboardInterrupt) else FAILED

            def tell() -> None:
                with suppress(RuntimeError, KeyboardInterrupt):
                    self.exchange(topic, f"{type(error).__name__}: {error}")

            (thread := threading.Thread(target=tell, daemon=True)).start()
            thread.join(PATIENCE)
            if thread.is_alive():
                self.is_over = self.is_lost = True

    def mesh(self, sizes: dict[str, int], device_type: str) -> DeviceMesh:
        """Arrange the processes along named axes, in process groups that `exchange` never uses."""
        known, key = _meshes.setdefault(dist.group.WORLD, {}), (*sizes.items(), device_type)
        if key not in known:
            ranks = torch.arange(self.size).reshape(*sizes.values())
            axes = enumerate(sizes.values())
            lines = (ranks.movedim(axis, -1).reshape(-1, size).tolist() for axis, size in axes)
            own = [dist.new_subgroups_by_enumeration(each, group_timeout())[0] for each in lines]
            known[key] = DeviceMesh.from_group(own, device_type, ranks, mesh_dim_names=tuple(sizes))
        return known[key]

    def share_rows_along(self, mesh: DeviceMesh, axis: str) -> None:
        """Split batches along one mesh axis, so that processes on the others get the same rows."""
        self.place, self.places = mesh.get_local_rank(axis), mesh[axis].size()
        self.echoes = sum(mesh.get_coordinate() or ()) > self.place

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give tensors the values that they have in the first process."""
        with self._as_peer_error():
            for tensor in tensors:
                dense = tensor.detach().to_dense().contiguous()
                dist.broadcast(dense, 0, self.channel if dense.is_cpu else None)
                if not tensor.is_sparse:
                    tensor.detach().copy_(dense)

    def summed(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the sums over all processes, with one transfer for each dtype."""
        sums = list(tensors)
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            chosen = [index for index, tensor in enumerate(tensors) if tensor.dtype == dtype]
            flat = torch.cat([tensors[index].reshape(-1) for index in chosen])
            with self._as_peer_error():
                dist.all_reduce(flat, group=self.channel if flat.is_cpu else None)
            parts = flat.split([tensors[index].numel() for index in chosen])
            for index, part in zip(chosen, parts, strict=True):
                sums[index] = part.view(tensors[index].shape)
        return sums

    def _gather(self, topic: Hashable, value: object) -> tuple[list[Any], list[Any]]:
        found: list[Any] = [None] * self.size
        with self._as_peer_error():
            dist.all_gather_object(found, (topic, value), self.channel)
        return [each[0] for each in found], [each[1] for each in found]

    def _raise_failure(self, topics: list[Any], values: list[Any]) -> None:
        if FAILED in topics:
            rank = topics.index(FAILED)
            raise PeerError(f"Process {rank} of this fit has failed with {values[rank]}")

    @contextmanager
    def _as_peer_error(self) -> Iterator[None]:
        """Turn the failure of a collective call into a `PeerError`, and mark the group as lost."""
        try:
            yield
        except RuntimeError as error:
            self.is_over = self.is_lost = True
            raise PeerError(
                f"Process {self.rank} cannot reach the others: one has ended or is stuck. If they "
                "are only slow, give the Accelerator an InitProcessGroupKwargs(timeout=...)."
            ) from error
