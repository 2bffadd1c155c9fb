"""Decides, call by call, whether a step is replayed, recorded or left to run eagerly."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from .._data.arrays import leaves, map_arrays
from .graph import Replay, assemble, same_computation
from .recorder import Recording, record
from .sharing import Shelf
from .watch import Watch, generator_states

#: Batches of further shapes run eagerly: each shape costs a recording.
MOST_SHAPES = 32
#: Recordings in a row that may be thrown away before their first use.
MOST_WASTED = 4
#: Steps that it takes to record a shape. Whatever would round differently from them waits as
#: long in a net that borrows its program, so that no result depends on earlier fits.
RECORDINGS = 2

#: Returns tensors, and plain data on what they are that holds for every replay.
Step = Callable[[], tuple[Sequence[torch.Tensor], Any]]
#: The kind of a step, then the layout of each input.
Key = tuple[Hashable, ...]


class Tracer:
    """Replays a step once two real runs of it have left the same recording and no other trace."""

    def __init__(
        self,
        roots: Sequence[Any],
        context: Callable[[], Any],
        demand: str | None,
        compile_options: dict[str, Any] | None,
    ) -> None:
        #: Where the step's code starts, and what else two nets must agree on to share it.
        self.roots, self.context = roots, context
        #: The setting that rules out the eager engine, if any.
        self.demand = demand
        self.compile_options = compile_options
        #: Why the tracer has given up, if it has.
        self.obstacle: str | None = None
        self.replays: dict[Key, Replay] = {}
        self.drafts: dict[Hashable, Recording] = {}
        self.uses: Counter[Hashable] = Counter()
        self.watch: Watch | None = None
        self.shelf: Shelf | None = None
        self.unsettled: set[Hashable] = set()
        self.wasted = 0
        #: Keras builds losses and metrics in the first step, so recording it is only a check.
        self.skip_next = demand is None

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

    def settled(self, kind: Hashable, inputs: Sequence[torch.Tensor]) -> Replay | None:
        """Return the replay for a step, once the time for recording it is over."""
        key = _key(kind, inputs)
        if self.uses[key] < RECORDINGS:
            return None
        self.wasted = 0
        return self.replays[key]

    def run(self, kind: Hashable, step: Step, data: Any) -> Any:
        """Return what `step` returns on the tensors in `data`, or None without running it."""
        inputs = leaves(data)
        if (replay := self.settled(kind, inputs)) is not None:
            return replay(*inputs), replay.program.note
        key, skip, self.skip_next = _key(kind, inputs), self.skip_next, False
        if skip or (key not in self.uses and len(self.uses) >= MOST_SHAPES):
            return None
        if key not in self.replays:
            self._prepare()
        if self.shelf is None:
            return None
        label = key, repr(map_arrays(lambda _: 0, data)), repr(self.compile_options)
        self.uses[key] += 1
        if (replay := self.replays.get(key) or self.shelf.take(label)) is None:
            return self._record(key, label, step, inputs)
        self.replays[key] = replay
        return (replay(*inputs), replay.program.note) if self.compile_options is None else None

    def _prepare(self) -> None:
        self.check()
        if self.obstacle is None and self.watch is None:
            self.watch = Watch(self.roots)
            if self.watch.obstacle is not None:
                self.give_up(self.watch.obstacle)
            else:
                self.shelf = Shelf([*self.roots, self.context()])

    def _record(self, key: Key, label: Hashable, step: Step, inputs: Sequence[Any]) -> Any:
        assert self.watch is not None and self.shelf is not None
        generators = generator_states()
        outputs, note, recording = record(step, inputs)
        if change := self.watch.change():
            # A first call may fill a cache or build a metric. A second change is a counter.
            if key in self.unsettled:
                self.give_up(f"it changes {change} on every step")
            self.unsettled.add(key)
            self._forget()
        elif recording.obstacle is not None:
            self.give_up(recording.obstacle)
        elif generator_states() != generators:
            self.give_up("it draws random numbers from NumPy or Python")
        elif (draft := self.drafts.pop(key, None)) is None and not self._is_proven(key[0]):
            self.drafts[key] = recording
        elif draft is None or same_computation(draft, recording):
            self.replays[key] = assemble(recording, note, self.compile_options)
            self.shelf.put(label, self.replays[key])
            self.unsettled.discard(key)
        else:
            self.give_up("two steps on batches of one shape ran different computations")
        return outputs, note

    def _is_proven(self, kind: Hashable) -> bool:
        """Tell whether this code has repeated itself, on batches of any shape."""
        return any(key[0] == kind for key in self.replays)

    def _forget(self) -> None:
        self.replays.clear()
        self.drafts.clear()
        self.uses.clear()
        self.watch = self.shelf = None


def _key(kind: Hashable, inputs: Sequence[torch.Tensor]) -> Key:
    return kind, *[(each.shape, each.stride(), each.dtype) for each in inputs]
