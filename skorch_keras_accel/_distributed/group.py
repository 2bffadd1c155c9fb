"""The processes of one fit, and the messages and tensors that they exchange."""

import multiprocessing
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import DeviceMesh

from .._compat.accelerate import launched_processes, process_state
from .._compat.torch import group_timeout
from .._storage.files import from_bytes, to_bytes
from .._storage.plain import from_plain, to_plain

#: The topics with which a process leaves a fit. Any other topic means that it is still training.
DONE, FAILED = "done", "failed"

#: Seconds that a failed process waits for the others, which may be stuck in a sharded step.
PATIENCE = 30.0

#: How many numbers a signal can carry.
SIGNAL_WIDTH = 3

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
    # On a CPU, accelerate counts one process under DeepSpeed, although that has joined them all.
    is_miscounted = state.distributed_type == "DEEPSPEED" and state.num_processes != count
    if is_miscounted and dist.is_initialized():
        return Group(dist.get_rank() == 0)
    if state.num_processes != count:
        raise RuntimeError(
            f"This script runs as {count} processes, but accelerate sees {state.num_processes}, "
            "so each would train alone. Without GPUs, set ACCELERATE_USE_CPU=true for the launcher."
        )
    on_each_node = accelerator is not None and accelerator.project_configuration.save_on_each_node
    return Group(state.is_local_main_process if on_each_node else state.is_main_process)


def pack(value: object) -> bytes:
    """Return a value as a message for `Group.deal`. Raise a `TypeError` unless it is plain data."""
    return to_bytes(to_plain(value))


def _unpack(message: bytes) -> Any:
    return from_plain(from_bytes(message))


class Group:
    """The collective calls of one fit, made so that a failed process leaves no other waiting.

    No process waits for a call before all have sent a signal of fixed size that names its topic,
    and a process that leaves the fit sends `DONE` or `FAILED` as its topic. So topics that differ
    raise an error where there would otherwise be a hang.

    Attributes
    ----------
    writes
        Whether this process writes the checkpoints.
    place, places
        Which part of each batch this process takes, and how many parts there are.
    repeats_rows
        Whether a process of lower rank takes the same part, as under tensor parallelism.
    is_over
        Whether the processes have left the fit.
    is_lost
        Whether they lost contact in doing so, which rules out further collective calls.
    channel
        A gloo group for signals and messages, so that they never queue behind gradients.
    """

    def __init__(self, writes: bool, is_alone: bool = False) -> None:
        self.rank, self.size = (0, 1) if is_alone else (dist.get_rank(), dist.get_world_size())
        self.writes = writes
        self.data_parallel_rank, self.data_parallel_size, self.repeats_rows = (
            self.rank,
            self.size,
            False,
        )
        self.is_over = self.is_lost = False
        #: The sums that this process has begun since the last signal.
        self._begun: list[tuple[int, torch.dtype, str]] = []
        if not is_alone and dist.group.WORLD not in _channels:
            _channels[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=group_timeout())
        self.channel = None if is_alone else _channels[dist.group.WORLD]

    def signal(self, topic: str, *numbers: float) -> list[list[float]]:
        """Send a few numbers and return those of all processes, which must name the same topic."""
        rows = self._announce(topic, numbers)
        if any(row[0] != rows[0][0] for row in rows):
            self._raise_disagreement(*self._gather_objects(topic, None))
        self._begun = []
        return [row[1 : 1 + len(numbers)] for row in rows]

    def exchange(self, topic: str, value: object = None) -> list[Any]:
        """Like `signal`, for any value. It is pickled, so this is not for every batch."""
        topics, values = self._gather(topic, value)
        if len(set(topics)) > 1:
            self._raise_disagreement(topics, values)
        return values

    def deal(self, topic: str, messages: Sequence[bytes]) -> list[Any]:
        """Send each process its message from `pack`, and return the value that each has sent."""
        self.signal(topic)
        if self.size == 1:
            return [_unpack(*messages)]
        sent = list(map(len, messages))
        data = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        with self.as_peer_error():
            sizes = torch.empty(self.size, dtype=torch.int64)
            dist.all_to_all_single(sizes, torch.tensor(sent), group=self.channel)
            received = data.new_empty(sum(counts := sizes.tolist()))
            dist.all_to_all_single(received, data, counts, sent, self.channel)
        return [_unpack(each.numpy().tobytes()) for each in received.split(counts)]

    def gather(self, topic: str, value: object) -> list[Any]:
        """Like `exchange`, for tensors, arrays and text in lists and dicts, without pickling."""
        return self.deal(topic, [pack(value)] * self.size)

    def greatest(self, topic: str, numbers: list[int]) -> list[int]:
        """Return the greatest number that any process has in each position of a list."""
        return [max(column) for column in zip(*self.gather(topic, numbers), strict=True)]

    def first(self, topic: str, value: Any) -> Any:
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
        self.data_parallel_rank, self.data_parallel_size = (
            mesh.get_local_rank(axis),
            mesh[axis].size(),
        )
        self.repeats_rows = sum(mesh.get_coordinate() or ()) > self.data_parallel_rank

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give tensors the values that they have in the first process."""
        with self.as_peer_error():
            for tensor in tensors if self.size > 1 else ():
                dense = tensor.detach().to_dense().contiguous()
                dist.broadcast(dense, 0, self.channel if dense.is_cpu else None)
                if not tensor.is_sparse:
                    tensor.detach().copy_(dense)

    def start_sum(self, tensor: torch.Tensor) -> dist.Work:
        """Begin to replace a tensor by its sum over all processes, without waiting for the others.

        Wait for the result only after a `signal`, which shows that all have begun the same sums.
        """
        self._begun.append((tensor.numel(), tensor.dtype, tensor.device.type))
        needs_gloo = tensor.is_cpu and "gloo" not in dist.get_backend()
        return dist.all_reduce(tensor, group=self.channel if needs_gloo else None, async_op=True)

    def summed(self, topic: str, tensor: torch.Tensor) -> torch.Tensor:
        self.signal(f"{tensor.numel()} values of {topic}")
        total = tensor.clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            with self.as_peer_error():
                self.start_sum(total).wait()
            self._begun = []
        return total

    def _announce(self, topic: str, numbers: Sequence[float] = ()) -> list[list[float]]:
        """Send a signal. If the processes have begun different sums, their topics differ too."""
        mark = zlib.crc32(f"{topic} {self._begun}".encode())
        row = [mark, *numbers, *[0.0] * (SIGNAL_WIDTH - len(numbers))]
        if self.size == 1:
            return [row]
        sent = torch.tensor([row] * self.size, dtype=torch.float64)
        with self.as_peer_error():  # Unlike a ring, this takes one round for any number.
            dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.channel)
        return received.tolist()

    def _gather(self, topic: str, value: object) -> tuple[list[Any], list[Any]]:
        self._announce(topic)
        return self._gather_objects(topic, value)

    def _gather_objects(self, topic: str, value: object) -> tuple[list[Any], list[Any]]:
        """Return all topics and values. Join the sums that others have begun, so that those end."""
        found: list[Any] = [(topic, value, self._begun)] * self.size
        with self.as_peer_error():
            if self.size > 1:
                dist.all_gather_object(found, found[0], self.channel)
            topics, values, begun = map(list, zip(*found, strict=True))
            for size, dtype, device in max(begun, key=len)[len(self._begun) :]:
                self.start_sum(torch.zeros(size, dtype=dtype, device=device))
        self._begun = []
        return topics, values

    def _raise_disagreement(self, topics: list[Any], values: list[Any]) -> NoReturn:
        self.is_over = True
        self._raise_failure(topics, values)
        if DONE in topics:
            raise KeyboardInterrupt  # A callback has stopped that process by raising the same.
        raise RuntimeError(
            f"The processes are out of step: they have come to {topics}. All must make the same "
            "calls on the same batches. The net shares out the rows itself, so use no "
            "DistributedSampler or prepared loader, and seed what shuffles."
        )

    def _raise_failure(self, topics: list[Any], values: list[Any]) -> None:
        if FAILED in topics:
            rank = topics.index(FAILED)
            raise PeerError(f"Process {rank} of this fit has failed with {values[rank]}")

    @contextmanager
    def as_peer_error(self) -> Iterator[None]:
        """Turn the failure of a collective call into a `PeerError`, and mark the group as lost."""
        try:
            yield
        except RuntimeError as error:
            self.is_over = self.is_lost = True
            raise PeerError(
                f"Process {self.rank} cannot reach the others: one has ended or is stuck. If they "
                "are only slow, give the Accelerator an InitProcessGroupKwargs(timeout=...)."
            ) from error
