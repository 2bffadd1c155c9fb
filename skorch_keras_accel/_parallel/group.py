"""The processes of one fit, and what they tell each other."""

import multiprocessing
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._compat.accelerate import launched_processes, process_state

#: Why a process has left a fit. Any other topic means that it is still in it.
DONE, FAILED = "done", "failed"

_channels: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class PeerError(RuntimeError):
    """Another process of the fit has failed, or cannot be reached."""


def find_group(accelerator: Any, num_processes: int | None) -> "Group | None":
    """Return the processes that a fit is to share, or None if it trains alone."""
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
    """Exchanges go by topic, so a process that fails or stops alone leaves none waiting."""

    def __init__(self, writes: bool) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        #: Whether this process writes the checkpoints.
        self.writes = writes
        self.is_over = False
        # NCCL would take Python objects through the GPU.
        world = dist.group.WORLD
        if "gloo" not in dist.get_backend() and world not in _channels:
            _channels[world] = dist.new_group(backend="gloo")
        self.channel = _channels.get(world)

    def exchange(self, topic: Hashable, value: Any = None) -> list[Any]:
        """Return the value of each process. All must have come to the same topic."""
        topics, values = self._gather(topic, value)
        if len(set(topics)) == 1:
            return values
        self.is_over = True
        self._raise_failure(topics, values)
        if DONE in topics:
            raise KeyboardInterrupt  # Which is how a callback has stopped that one.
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

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Give tensors the values that they have in the first process."""
        with self._reaching():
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
            with self._reaching():
                dist.all_reduce(flat, group=self.channel if flat.is_cpu else None)
            parts = flat.split([tensors[index].numel() for index in chosen])
            for index, part in zip(chosen, parts, strict=True):
                sums[index] = part.view(tensors[index].shape)
        return sums

    def _gather(self, topic: Hashable, value: Any) -> tuple[list[Any], list[Any]]:
        found: list[Any] = [None] * self.size
        with self._reaching():
            dist.all_gather_object(found, (topic, value), self.channel)
        return [each[0] for each in found], [each[1] for each in found]

    def _raise_failure(self, topics: list[Any], values: list[Any]) -> None:
        if FAILED in topics:
            rank = topics.index(FAILED)
            raise PeerError(f"Process {rank} of this fit has failed with {values[rank]}")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.is_over = True
            raise PeerError(
                f"Process {self.rank} cannot reach the others: one has ended or is stuck. If they "
                "are only slow, give the Accelerator an InitProcessGroupKwargs(timeout=...)."
            ) from error
