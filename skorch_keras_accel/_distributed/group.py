"""The processes of one fit, and the messages and tensors that they exchange."""

import multiprocessing
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import DeviceMesh

from .._compat.accelerate import launched_processes, process_state
from .._compat.torch import group_timeout
from .._storage.files import from_bytes, to_bytes
from .._storage.plain import from_plain, to_plain

#: The topics with which a process leaves a fit. Any other topic means that it is still training.
DONE = "done"
FAILED = "failed"

#: Seconds that a failed process waits for its peers, which may be stuck in a sharded step.
PATIENCE = 30.0

#: How many numbers a signal can carry.
SIGNAL_WIDTH = 3

# Torch never frees a process group, so all fits reuse these. The key is the default process group.
_channels: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_meshes: WeakKeyDictionary[Any, dict[Any, DeviceMesh]] = WeakKeyDictionary()

#: The number of values, the dtype and the device type of an all-reduce that has been started.
StartedSum = tuple[int, torch.dtype, str]


class PeerError(RuntimeError):
    """Another process of the fit has failed, or cannot be reached."""


class _Report(NamedTuple):
    """What one process sends in an exchange of pickles."""

    topic: str
    value: Any
    started_sums: list[StartedSum]


def find_group(accelerator: Accelerator | None, num_processes: int | None) -> "Group | None":
    """Return the group of processes that train a fit together, or None if this one trains alone."""
    n_launched = launched_processes()
    if n_launched == 1 or num_processes == 1:
        return None
    if num_processes not in (None, n_launched):
        raise ValueError(
            f"num_processes={num_processes}, but this script already runs as {n_launched} "
            "processes. Leave it at None to train on all of them, or set it to 1 for each to train "
            "alone."
        )
    if multiprocessing.current_process().name.startswith("LokyProcess"):
        raise ValueError(
            f"n_jobs cannot be combined with training on {n_launched} processes. Remove n_jobs, or "
            "set num_processes=1 on the net."
        )

    state = process_state() if accelerator is None else accelerator
    if state.num_processes != n_launched:
        # On a CPU, accelerate counts one process under DeepSpeed, although all have joined.
        if state.distributed_type == "DEEPSPEED" and dist.is_initialized():
            return Group(writes=dist.get_rank() == 0)
        raise RuntimeError(
            f"This script runs as {n_launched} processes, but accelerate sees "
            f"{state.num_processes}, so each would train alone. Without GPUs, set "
            "ACCELERATE_USE_CPU=true for the launcher."
        )

    if accelerator is not None and accelerator.project_configuration.save_on_each_node:
        return Group(writes=state.is_local_main_process)
    return Group(writes=state.is_main_process)


def pack(value: object) -> bytes:
    """Return plain data as a message for `Group.all_to_all`. Raise a `TypeError` for any other."""
    return to_bytes(to_plain(value))


def _unpack(message: bytes) -> Any:
    return from_plain(from_bytes(message))


class Group:
    """The collective calls of one fit, made so that a failed process leaves no other waiting.

    Before a process waits in a collective call, all processes swap a signal: a few numbers that
    include a hash of the call's topic. A process that leaves the fit sends `DONE` or `FAILED` as
    its topic. So topics that differ raise an error where there would otherwise be a hang.

    Attributes
    ----------
    rank, size
        The number of this process, and how many processes there are.
    writes
        Whether this process writes the checkpoints.
    data_parallel_rank, data_parallel_size
        Which part of each batch this process takes, and how many parts there are.
    repeats_rows
        Whether a process of lower rank takes the same part, as under tensor parallelism.
    is_over
        Whether the processes have left the fit.
    is_lost
        Whether the processes lost contact as they left, which rules out further collective calls.
    channel
        A gloo process group for signals and messages, so that those never queue behind gradients.
    """

    def __init__(self, writes: bool, is_alone: bool = False) -> None:
        self.rank = 0 if is_alone else dist.get_rank()
        self.size = 1 if is_alone else dist.get_world_size()
        self.channel = None if is_alone else _gloo_channel()
        self.writes = writes

        self.data_parallel_rank = self.rank
        self.data_parallel_size = self.size
        self.repeats_rows = False

        self.is_over = False
        self.is_lost = False
        #: The sums that this process has started since the last signal.
        self._started_sums: list[StartedSum] = []

    # Values

    def signal(self, topic: str, *numbers: float) -> list[list[float]]:
        """Send a few numbers and return those of all processes, which must name the same topic."""
        signals = self._swap_signals(topic, numbers)
        topic_hashes = {signal[0] for signal in signals}
        if len(topic_hashes) > 1:
            self._raise_disagreement(self._swap_reports(topic, None))

        self._started_sums = []
        return [signal[1 : 1 + len(numbers)] for signal in signals]

    def all_gather_object(self, topic: str, value: object) -> list[Any]:
        """Send any value and return those of all processes. Pickling is too slow for each batch."""
        reports = self._report(topic, value)
        if any(report.topic != topic for report in reports):
            self._raise_disagreement(reports)
        return [report.value for report in reports]

    def check_same_topic(self, topic: str) -> None:
        """Wait for the other processes, and raise in all unless they name the same topic."""
        self.all_gather_object(topic, None)

    def from_first(self, topic: str, value: Any) -> Any:
        """Return the value of the first process."""
        sent = value if self.rank == 0 else None
        return self.all_gather_object(topic, sent)[0]

    def all_to_all(self, topic: str, messages: Sequence[bytes]) -> list[Any]:
        """Send each process its message from `pack`, and return the value from each process."""
        self.signal(topic)
        if self.size == 1:
            return [_unpack(messages[0])]

        sent_sizes = [len(message) for message in messages]
        sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        with self.as_peer_error():
            sizes = torch.empty(self.size, dtype=torch.int64)
            dist.all_to_all_single(sizes, torch.tensor(sent_sizes), group=self.channel)
            received_sizes = sizes.tolist()

            received = sent.new_empty(sum(received_sizes))
            dist.all_to_all_single(
                received,
                sent,
                output_split_sizes=received_sizes,
                input_split_sizes=sent_sizes,
                group=self.channel,
            )
        return [_unpack(message.numpy().tobytes()) for message in received.split(received_sizes)]

    def all_gather(self, topic: str, value: object) -> list[Any]:
        """Like `all_gather_object`, without pickling: for tensors, arrays and text, also nested."""
        return self.all_to_all(topic, [pack(value)] * self.size)

    def all_max(self, topic: str, numbers: list[int]) -> list[int]:
        """Return the greatest number that any process has in each position of a list."""
        numbers_by_rank = self.all_gather(topic, numbers)
        return np.max(numbers_by_rank, axis=0).tolist()

    # Tensors

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give dense tensors the values that they have in the first process."""
        if self.size == 1:
            return
        with self.as_peer_error():
            for tensor in tensors:
                dense = tensor.detach().to_dense().contiguous()
                dist.broadcast(dense, src=0, group=self.channel if dense.is_cpu else None)
                if not tensor.is_sparse:
                    tensor.detach().copy_(dense)

    def start_sum(self, tensor: torch.Tensor) -> dist.Work:
        """Start an all-reduce that replaces a tensor by its sum over all processes.

        Wait for the result only after a `signal`, which shows that all processes have started the
        same sums.
        """
        self._started_sums.append((tensor.numel(), tensor.dtype, tensor.device.type))
        needs_gloo = tensor.is_cpu and "gloo" not in dist.get_backend()
        return dist.all_reduce(tensor, group=self.channel if needs_gloo else None, async_op=True)

    def all_sum(self, topic: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of a tensor over all processes, as a new tensor."""
        self.signal(f"{tensor.numel()} values of {topic}")
        total = tensor.clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            with self.as_peer_error():
                self.start_sum(total).wait()
            self._started_sums = []
        return total

    # Meshes

    def mesh(self, sizes: dict[str, int], device_type: str) -> DeviceMesh:
        """Arrange the processes along named axes, in process groups that our messages never use."""
        meshes = _meshes.setdefault(dist.group.WORLD, {})
        key = (tuple(sizes.items()), device_type)
        if key not in meshes:
            meshes[key] = _new_mesh(sizes, device_type)
        return meshes[key]

    def share_rows_along(self, mesh: DeviceMesh, axis: str) -> None:
        """Split batches along one mesh axis. Neighbours along any other axis get the same rows."""
        self.data_parallel_rank = mesh.get_local_rank(axis)
        self.data_parallel_size = mesh[axis].size()

        # The first process to take some rows has the coordinate 0 on all other axes.
        coordinates = mesh.get_coordinate() or ()
        self.repeats_rows = sum(coordinates) > self.data_parallel_rank

    # Leaving a fit

    @contextmanager
    def session(self) -> Iterator[None]:
        """Tell the other processes when this one leaves the block, and whether it has failed."""
        try:
            yield
        except BaseException as error:
            if not self.is_over:
                with suppress(PeerError):
                    self._report(FAILED, _describe(error))
            raise
        if not self.is_over:
            _raise_if_any_failed(self._report(DONE, None))

    def regroup(self, error: BaseException | None) -> None:
        """Meet the other processes after the last step, or after an error in this process.

        After an error, the other processes may be blocked in a collective call of a step. So the
        message is sent from a thread, and the group is lost if no answer comes within `PATIENCE`.
        """
        if error is None:
            self.check_same_topic("the end of the epochs")
            return
        if self.is_over:
            return

        def report_error() -> None:
            topic = DONE if isinstance(error, KeyboardInterrupt) else FAILED
            with suppress(RuntimeError, KeyboardInterrupt):
                self.all_gather_object(topic, _describe(error))

        thread = threading.Thread(target=report_error, daemon=True)
        thread.start()
        thread.join(PATIENCE)
        if thread.is_alive():
            self._mark_lost()

    @contextmanager
    def as_peer_error(self) -> Iterator[None]:
        """Turn the failure of a collective call into a `PeerError`, and mark the group as lost."""
        try:
            yield
        except RuntimeError as error:
            self._mark_lost()
            raise PeerError(
                f"Process {self.rank} cannot reach the others: one has ended or is stuck. If they "
                "are only slow, give the Accelerator an InitProcessGroupKwargs(timeout=...)."
            ) from error

    def _mark_lost(self) -> None:
        self.is_over = True
        self.is_lost = True

    # The protocol

    def _swap_signals(self, topic: str, numbers: Sequence[float] = ()) -> list[list[float]]:
        """Return the signal of each process: a hash of its topic, and then its numbers.

        The hash also covers the sums that a process has started, which must be the same everywhere.
        """
        topic_hash = zlib.crc32(f"{topic} {self._started_sums}".encode())
        padding = [0.0] * (SIGNAL_WIDTH - len(numbers))
        signal = [topic_hash, *numbers, *padding]
        if self.size == 1:
            return [signal]

        sent = torch.tensor([signal] * self.size, dtype=torch.float64)
        received = torch.empty_like(sent)
        with self.as_peer_error():
            # Unlike the ring of an all-gather, this takes one round for any number of processes.
            dist.all_to_all_single(received, sent, group=self.channel)
        return received.tolist()

    def _report(self, topic: str, value: object) -> list[_Report]:
        """Return the report of each process, whichever call the other processes are in.

        The signal comes first. A process that is in `signal` sees a topic other than its own, and
        then swaps reports too.
        """
        self._swap_signals(topic)
        return self._swap_reports(topic, value)

    def _swap_reports(self, topic: str, value: object) -> list[_Report]:
        own_report = _Report(topic, value, self._started_sums)
        reports = [own_report] * self.size
        with self.as_peer_error():
            if self.size > 1:
                dist.all_gather_object(reports, own_report, group=self.channel)
            self._join_missed_sums(reports)
        self._started_sums = []
        return reports

    def _join_missed_sums(self, reports: list[_Report]) -> None:
        """Add zeros to the sums that only other processes have started, so that those sums end."""
        all_sums = max((report.started_sums for report in reports), key=len)
        missed_sums = all_sums[len(self._started_sums) :]
        for n_values, dtype, device_type in missed_sums:
            self.start_sum(torch.zeros(n_values, dtype=dtype, device=device_type))

    def _raise_disagreement(self, reports: list[_Report]) -> NoReturn:
        self.is_over = True
        _raise_if_any_failed(reports)

        topics = [report.topic for report in reports]
        if DONE in topics:
            raise KeyboardInterrupt  # A callback has stopped that process by raising the same.
        raise RuntimeError(
            f"The processes are out of step: they have come to {topics}. All must make the same "
            "calls on the same batches. The net shares out the rows itself, so use no "
            "DistributedSampler or prepared loader, and seed what shuffles."
        )


def _raise_if_any_failed(reports: list[_Report]) -> None:
    for rank, report in enumerate(reports):
        if report.topic == FAILED:
            raise PeerError(f"Process {rank} of this fit has failed with {report.value}")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _gloo_channel() -> Any:
    world = dist.group.WORLD
    if world not in _channels:
        _channels[world] = dist.new_group(backend="gloo", timeout=group_timeout())
    return _channels[world]


def _new_mesh(sizes: dict[str, int], device_type: str) -> DeviceMesh:
    ranks = torch.arange(dist.get_world_size()).reshape(tuple(sizes.values()))

    own_groups = []
    for axis, size in enumerate(sizes.values()):
        # Processes whose coordinates differ only on this axis form one process group.
        ranks_of_groups = ranks.movedim(axis, -1).reshape(-1, size).tolist()
        own_group, _ = dist.new_subgroups_by_enumeration(ranks_of_groups, timeout=group_timeout())
        own_groups.append(own_group)
    return DeviceMesh.from_group(own_groups, device_type, ranks, mesh_dim_names=tuple(sizes))
