"""Decides, call by call, whether a step is replayed, recorded or left to run eagerly."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .graph import Replay, assemble, same_computation
from .recorder import Recording, record
from .watch import Watch, generator_states

#: Batches of further shapes run eagerly: each shape costs two recordings.
MOST_SHAPES = 32
#: Recordings in a row that may be thrown away before their first use.
MOST_WASTED = 4

#: Returns tensors, and a note on what they are that holds for every replay.
Step = Callable[[], tuple[Sequence[torch.Tensor], Any]]


class Tracer:
    """Replays a step once two real runs of it have left the same recording and no other trace."""

    def __init__(
        self, roots: Sequence[Any], demand: str | None, compiler: Callable[[Any], Any] | None
    ) -> None:
        self.roots, self.compiler = roots, compiler
        #: The setting that rules out the eager engine, if any.
        self.demand = demand
        #: Why the tracer has given up, if it has.
        self.obstacle: str | None = None
        self.replays: dict[Hashable, tuple[Replay, Any]] = {}
        self.drafts: dict[Hashable, Recording] = {}
        self.watch: Watch | None = None
        self.unsettled: set[Hashable] = set()
        self.wasted = 0

    def give_up(self, reason: str) -> None:
        self.obstacle = reason
        self._forget()
        if self.demand is not None:
            raise ValueError(
                f"{self.demand} cannot be honoured, because the step cannot be traced: {reason}. "
                "Leave engine and compile at their defaults to run it eagerly."
            )

    def check(self) -> None:
        """Forget the recordings if something that they assume has changed."""
        if self.obstacle is None and self.watch is not None and (change := self.watch.change()):
            self._forget()
            self.wasted += 1
            if self.wasted > MOST_WASTED and self.demand is None:
                self.give_up(f"{change} changes too often for a recording to pay")

    def run(self, kind: Hashable, step: Step, inputs: Sequence[torch.Tensor]) -> Any:
        """Return what `step` returns on the tensors `inputs`, or None without running it."""
        if self.obstacle is not None:
            return None
        key = kind, *[(each.shape, each.stride(), each.dtype) for each in inputs]
        if (known := self.replays.get(key)) is not None:
            self.wasted = 0
            replay, note = known
            return replay(*inputs), note
        if key not in self.drafts and len(self.drafts) + len(self.replays) >= MOST_SHAPES:
            return None
        self.check()
        watch = self.watch = self.watch or Watch(self.roots)
        if watch.obstacle is not None:
            self.give_up(watch.obstacle)
        if self.obstacle is not None:
            return None

        generators = generator_states()
        outputs, note, recording = record(step, inputs)
        if change := watch.change():
            # A first call may fill a cache or build a metric. A second change is a counter.
            if key in self.unsettled:
                self.give_up(f"it changes {change} on every step")
            self.unsettled.add(key)
            self._forget()
        elif recording.obstacle is not None:
            self.give_up(recording.obstacle)
        elif generator_states() != generators:
            self.give_up("it draws random numbers from NumPy or Python")
        elif (draft := self.drafts.pop(key, None)) is None:
            self.drafts[key] = recording
        elif same_computation(draft, recording):
            self.replays[key] = assemble(recording, self.compiler), note
            self.unsettled.discard(key)
        else:
            self.give_up("two steps on batches of one shape ran different computations")
        return outputs, note

    def _forget(self) -> None:
        self.replays.clear()
        self.drafts.clear()
        self.watch = None
