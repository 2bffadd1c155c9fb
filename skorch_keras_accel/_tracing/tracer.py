"""Decides, call by call, whether a step is replayed, recorded or left to run eagerly."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._data import leaves, map_arrays
from .cache import ProgramCache
from .graph import Replay, assemble, signature_of
from .guards import Guards, Untraceable, generator_states
from .recorder import Recording, Step, record

#: Batches of further shapes run eagerly: each shape costs a recording.
MOST_SHAPES = 32
#: Recordings in a row that may be thrown away before their first use.
MOST_WASTED = 4
#: Steps needed to record a shape. A net that finds its program in the cache waits as many steps
#: before it compiles or stacks, which may round differently, so no result depends on earlier fits.
RECORDINGS = 2
#: Recording a step costs about as much as this many replays save, as they skip Keras's layers.
FEWEST_STEPS = 16
#: A step with more operators than `MANY_OPERATORS` spends little of its time in Keras's layers, but
#: much in a loop such as a `SimpleRNN`'s. Recording that pays only after `MANY_STEPS`.
MANY_OPERATORS, MANY_STEPS = 2000, 200


class Key(NamedTuple):
    """What two calls must have in common to share a recording.

    Attributes
    ----------
    kind
        The caller's name for the step, which tells training from validation, for example.
    modes
        The `training` flag of each layer.
    layouts
        The shape, strides and dtype of each input.
    """

    kind: Hashable
    modes: tuple[bool, ...]
    layouts: tuple[Hashable, ...]


@dataclass
class _Recordings:
    """All that the tracer has learnt while the model's Python state has stayed the same.

    Attributes
    ----------
    drafts
        The signature of each first recording, which a second one has yet to confirm.
    uses
        How many calls have finished. After `RECORDINGS` of them, there is always a replay.
    switching
        The kinds and modes in which the step itself calls `train` or `eval`. They run eagerly,
        because a replay would not switch the layers.
    """

    guards: Guards
    cache: ProgramCache
    replays: dict[Key, Replay] = field(default_factory=dict)
    drafts: dict[Key, bytes] = field(default_factory=dict)
    uses: Counter[Key] = field(default_factory=Counter)
    switching: set[Hashable] = field(default_factory=set)

    def key(self, kind: Hashable, inputs: Sequence[torch.Tensor]) -> Key:
        layouts = tuple([(each.shape, each.stride(), each.dtype) for each in inputs])
        return Key(kind, self.guards.modes(), layouts)


@dataclass(eq=False)
class Tracer:
    """Replays a step once two real calls have given the same recording, without side effects.

    Attributes
    ----------
    roots
        Returns the objects from which the step's code can reach all that it depends on.
    required_by
        The setting that rules out the eager engine, if any. With one, giving up is an error.
    most_operators
        The tracer gives up on a step that has more.
    fallback_reason
        Why the tracer has given up, if it has.
    _unsettled
        The steps that changed Python state when they were last recorded.
    _wasted
        How many recordings in a row were thrown away before their first use.
    _needs_check
        Whether a step has run, or failed, since the guards were last checked.
    _skip_next
        Whether to leave the next step unrecorded. Keras builds losses and metrics in the first
        step, so recording that one is useful only to check a demand early.
    """

    roots: Callable[[], Sequence[object]]
    required_by: str | None = None
    compile_options: dict[str, Any] | None = None
    most_operators: float = math.inf

    def __post_init__(self) -> None:
        self.fallback_reason: str | None = None
        self._known: _Recordings | None = None
        self._unsettled: set[Key] = set()
        self._wasted = 0
        self._needs_check = False
        self._skip_next = self.required_by is None

    @property
    def guards(self) -> Guards | None:
        return None if self._known is None else self._known.guards

    def give_up(self, reason: str) -> None:
        """Stop tracing for good. Raise if the user's settings rule out the eager engine."""
        self.fallback_reason, self._known = reason, None
        if self.required_by is not None:
            raise ValueError(
                f"{self.required_by} cannot be honoured, because the step cannot be traced: "
                f"{reason}. Leave that setting at its default to run the step eagerly."
            ) from None

    def check(self) -> None:
        """Forget the recordings if something that they assume has changed."""
        if self._known is not None and (change := self._known.guards.change()):
            self._known = None
            self._wasted += 1
            if self._wasted > MOST_WASTED and self.required_by is None:
                self.give_up(f"{change} changes too often for a recording to pay")
        self._needs_check = False

    def settled(self, kind: Hashable, inputs: Sequence[torch.Tensor]) -> Replay | None:
        """Return the replay for a step that has been called `RECORDINGS` times, or else None."""
        if self._needs_check:
            self.check()
        known = self._known
        if known is None or known.uses[key := known.key(kind, inputs)] < RECORDINGS:
            return None
        self._wasted = 0
        return known.replays[key]

    def run(self, kind: Hashable, step: Step, data: object) -> Any:
        """Replay or record `step` on the tensors in `data`, and return its outputs and note.

        None means that the step has not run, and that the caller must run it eagerly.
        """
        inputs = leaves(data)
        if (replay := self.settled(kind, inputs)) is not None:
            return replay(*inputs), replay.program.output_spec
        skip, self._skip_next = self._skip_next, False
        if skip or (known := self._up_to_date()) is None:
            return None
        self._needs_check = True  # The model's Python may run from here on.
        key = known.key(kind, inputs)
        if key[:2] in known.switching or (key not in known.uses and len(known.uses) >= MOST_SHAPES):
            return None
        cache_key = key, repr(map_arrays(lambda _: 0, data)), repr(self.compile_options)
        replay = known.replays.get(key)
        # User code may read state that no guard sees, so it is recorded again to confirm a match.
        if replay is None and not known.guards.has_user_code:
            replay = known.cache.get(cache_key)
        if replay is None:
            return self._record(known, key, cache_key, step, inputs)
        known.replays[key] = replay
        known.uses[key] += 1
        if self.compile_options is not None:
            return None
        self._needs_check = False
        return replay(*inputs), replay.program.output_spec

    def _up_to_date(self) -> _Recordings | None:
        """Return the recordings for the model as it is now, or None if it cannot be traced."""
        self.check()
        if self._known is None and self.fallback_reason is None:
            try:
                guards = Guards(self.roots())
            except Untraceable as reason:
                self.give_up(str(reason))
            else:
                self._known = _Recordings(guards, ProgramCache(guards))
        return self._known

    def _record(
        self, known: _Recordings, key: Key, cache_key: Hashable, step: Step, inputs: Sequence[Any]
    ) -> tuple[list[torch.Tensor], Any]:
        """Run the step while recording it, and keep the recording if it can be trusted."""
        generators = generator_states()
        outputs, output_spec, recording = record(step, inputs, limit=self.most_operators)
        if change := known.guards.change():
            self._known = None
            # A first call may fill a cache or build a metric. A second change is a counter.
            if key in self._unsettled:
                self.give_up(f"it changes {change} on every step")
            self._unsettled.add(key)
        elif recording.fallback_reason is not None:
            self.give_up(recording.fallback_reason)
        elif generator_states() != generators:
            self.give_up("it draws random numbers from NumPy or Python")
        elif any(id(each) not in known.cache.positions for each in recording.variables()):
            self.give_up("it reads a tensor that is no attribute, closure variable or global")
        elif (modes := known.guards.modes()) != key.modes:
            known.switching.add(key[:2])
            if (key.kind, modes) in known.switching:
                self.give_up("it switches a layer between train and eval on every step")
        else:
            self._keep(known, key, cache_key, recording, output_spec)
        return outputs, output_spec

    def _keep(
        self,
        known: _Recordings,
        key: Key,
        cache_key: Hashable,
        recording: Recording,
        output_spec: object,
    ) -> None:
        """Make a replay of a recording that is confirmed, or else keep its signature as a draft.

        It is confirmed by an equal draft, an equal program in the cache, or a replay of the same
        step for another shape.
        """
        signature = signature_of(recording, known.cache.positions)
        if known.drafts.get(key, signature) != signature:
            return self.give_up("two steps on batches of one shape ran different computations")
        replay = known.cache.get(cache_key, signature)
        has_repeated = key in known.drafts or any(each[:2] == key[:2] for each in known.replays)
        if replay is None and has_repeated:
            replay = assemble(recording, output_spec, self.compile_options)
            known.cache.put(cache_key, replay, signature)
        if replay is None:
            known.drafts[key] = signature
        else:
            known.replays[key] = replay
            self._unsettled.discard(key)
        known.uses[key] += 1
