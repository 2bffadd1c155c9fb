"""Decides, call by call, whether a step is replayed, recorded or left to run eagerly.

For batches of one shape, the calls of a step usually go like this:

1. The very first call runs eagerly, because Keras builds its losses and metrics in it.
2. The next call is recorded. Only a hash of that recording is kept, as a draft.
3. The next call is recorded too. If it matches the draft, the recording becomes a `Replay`.
4. All later calls are replayed, until the guards notice a change and the recordings start again.

Once a step is replayed, one recording is enough for a further shape, such as a short last batch.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._data import leaves, map_arrays
from .cache import ProgramCache
from .graph import Replay, assemble, signature_of
from .guards import Guards, generator_states
from .reachable import Untraceable
from .recorder import RecordableStep, record
from .recording import Recording

#: Batches of further shapes run eagerly: each shape costs a recording.
MOST_SHAPES = 32
#: Recordings in a row that may be thrown away before their first use.
MOST_WASTED = 4
#: Steps needed to record a shape. A net that finds its program in the cache waits as many steps
#: before it compiles or stacks, which may round differently, so no result depends on earlier fits.
CONFIRMATIONS_NEEDED = 2
#: Recording a step costs about as much as this many replays save, as they skip Keras's layers.
FEWEST_STEPS = 16
#: A step with more operators than this spends little of its time in Keras's layers, but much in a
#: loop such as a `SimpleRNN`'s.
MANY_OPERATORS = 2000
#: Recording a step with `MANY_OPERATORS` pays only after this many steps.
MANY_STEPS = 200


class Variant(NamedTuple):
    """Which computation a call makes, whatever the shapes of its inputs.

    Attributes
    ----------
    kind
        The caller's name for the step, which tells training from validation, for example.
    modes
        The `training` flag of each layer.
    """

    kind: Hashable
    modes: tuple[bool, ...]


class Key(NamedTuple):
    """What two calls must have in common to share a recording.

    Attributes
    ----------
    kind, modes
        As in `Variant`.
    layouts
        The shape, strides and dtype of each input.
    """

    kind: Hashable
    modes: tuple[bool, ...]
    layouts: tuple[Hashable, ...]

    @property
    def variant(self) -> Variant:
        return Variant(self.kind, self.modes)


@dataclass
class _Recordings:
    """All that the tracer has learnt while the model's Python state has stayed the same.

    Attributes
    ----------
    drafts
        The signature of each first recording, which a second one has yet to confirm.
    confirmations
        One for each finished call, or all that are needed if the step is replayed for another
        shape. With `CONFIRMATIONS_NEEDED` of them, there is always a replay.
    mode_switching
        The variants in which the step itself calls `train` or `eval`. They run eagerly, because a
        replay would not switch the layers.
    """

    guards: Guards
    cache: ProgramCache
    replays: dict[Key, Replay] = field(default_factory=dict)
    drafts: dict[Key, bytes] = field(default_factory=dict)
    confirmations: Counter[Key] = field(default_factory=Counter)
    mode_switching: set[Variant] = field(default_factory=set)

    def key(self, kind: Hashable, inputs: Sequence[torch.Tensor]) -> Key:
        layouts = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs])
        return Key(kind, self.guards.modes(), layouts)

    def must_run_eagerly(self, key: Key) -> bool:
        is_new_shape = key not in self.confirmations
        is_one_shape_too_many = is_new_shape and len(self.confirmations) >= MOST_SHAPES
        return is_one_shape_too_many or key.variant in self.mode_switching

    def has_repeated(self, key: Key) -> bool:
        """Tell whether a step has a draft for this shape, or a replay for any shape."""
        return key in self.drafts or any(other.variant == key.variant for other in self.replays)

    def note_call(self, key: Key) -> None:
        """Count a call. It is all that a shape needs if the step is replayed for another one."""
        # The counts decide this and not `replays`, which depends on what was in the cache.
        is_confirmed = any(
            other.variant == key.variant and count >= CONFIRMATIONS_NEEDED
            for other, count in self.confirmations.items()
        )
        self.confirmations[key] += CONFIRMATIONS_NEEDED if is_confirmed else 1

    def has_all_variables_of(self, recording: Recording) -> bool:
        return all(id(variable) in self.cache.positions for variable in recording.variables())


@dataclass(eq=False)
class Tracer:
    """Replays a step once two real calls have given the same recording, without side effects.

    Attributes
    ----------
    roots
        Returns the objects from which the step's code can reach all that it depends on.
    required_by
        The setting that rules out the eager engine, if any. With one, giving up is an error.
    compile_options
        The options of `torch.compile`, or None if replays are not compiled.
    most_operators
        The tracer gives up on a step that has more operators than this.
    in_search
        Whether the net is one of many in a search.
    record, assemble
        The functions that record a step, and that turn the recording into a replay.
    fallback_reason
        Why the tracer has given up, if it has.
    """

    roots: Callable[[], Sequence[object]]
    required_by: str | None = None
    compile_options: dict[str, Any] | None = None
    most_operators: float = math.inf
    in_search: bool = False
    record: Callable[..., Any] = field(default_factory=lambda: record)
    assemble: Callable[..., Replay] = field(default_factory=lambda: assemble)

    def __post_init__(self) -> None:
        self.fallback_reason: str | None = None
        self._recordings: _Recordings | None = None
        # The calls that changed Python state when they were last recorded.
        self._changed_state: set[Key] = set()
        # How many recordings in a row were thrown away before their first use.
        self._n_wasted = 0
        # Whether the model's Python has run, or failed, since the guards were last checked.
        self._needs_check = False
        # Keras builds losses and metrics in the first step, so a recording of that step would be
        # thrown away. It is made only if tracing is required, so that a refusal comes early. In a
        # search, that is not worth a recording for each net.
        self._skip_next = self.required_by is None or self.in_search

    @property
    def guards(self) -> Guards | None:
        return None if self._recordings is None else self._recordings.guards

    def give_up(self, reason: str) -> None:
        """Stop tracing for good. Raise if the user's settings rule out the eager engine."""
        self.fallback_reason = reason
        self._recordings = None
        refuse_if_tracing_is_required(self.required_by, reason)

    def check(self) -> None:
        """Forget the recordings if something that they assume has changed."""
        change = None if self._recordings is None else self._recordings.guards.change()
        if change:
            self._recordings = None
            self._n_wasted += 1
            if self._n_wasted > MOST_WASTED and self.required_by is None:
                self.give_up(f"{change} changes too often for a recording to pay")
        self._needs_check = False

    def ready_replay(self, kind: Hashable, inputs: Sequence[torch.Tensor]) -> Replay | None:
        """Return the replay for a step that has all its confirmations, or else None."""
        if self._needs_check:
            self.check()
        recordings = self._recordings
        if recordings is None:
            return None

        key = recordings.key(kind, inputs)
        if recordings.confirmations[key] < CONFIRMATIONS_NEEDED:
            return None
        self._n_wasted = 0
        return recordings.replays[key]

    def run(self, kind: Hashable, step: RecordableStep, data: object) -> Any:
        """Replay or record `step` on the tensors in `data`. Return its outputs and output spec.

        None means that the step has not run, and that the caller must run it eagerly.
        """
        inputs = leaves(data)
        replay = self.ready_replay(kind, inputs)
        if replay is not None:
            return replay(*inputs), replay.program.output_spec

        if self._skip_next:
            self._skip_next = False
            return None
        recordings = self._current_recordings()
        if recordings is None:
            return None

        self._needs_check = True  # The model's Python may run from here on.
        key = recordings.key(kind, inputs)
        if recordings.must_run_eagerly(key):
            return None

        nesting = repr(map_arrays(lambda _: 0, data))
        cache_key = (key, nesting, repr(self.compile_options))
        replay = recordings.replays.get(key)
        # User code may read state that no guard sees, so it is recorded again to confirm a match.
        if replay is None and not recordings.guards.has_user_code:
            replay = recordings.cache.get(cache_key)
        if replay is None:
            return self._record(recordings, step, inputs, key=key, cache_key=cache_key)

        # The replay is ready before the step has all its confirmations. Uncompiled, it has the bits
        # of the eager step and so can run at once.
        recordings.replays[key] = replay
        recordings.note_call(key)
        self._needs_check = False
        return replay.uncompiled()(*inputs), replay.program.output_spec

    def _current_recordings(self) -> _Recordings | None:
        """Return the recordings for the model as it is now, or None if it cannot be traced."""
        self.check()
        if self._recordings is None and self.fallback_reason is None:
            try:
                guards = Guards(self.roots())
            except Untraceable as reason:
                self.give_up(str(reason))
            else:
                self._recordings = _Recordings(guards, ProgramCache(guards))
        return self._recordings

    def _record(
        self,
        recordings: _Recordings,
        step: RecordableStep,
        inputs: Sequence[torch.Tensor],
        *,
        key: Key,
        cache_key: Hashable,
    ) -> tuple[list[torch.Tensor], Any]:
        """Run the step while recording it, and keep the recording if it can be trusted."""
        generators_before = generator_states()
        outputs, output_spec, recording = self.record(step, inputs, limit=self.most_operators)
        change = recordings.guards.change()
        modes_after = recordings.guards.modes()

        if change:
            self._recordings = None
            # A first call may fill a cache or build a metric. A second change is a counter.
            if key in self._changed_state:
                self.give_up(f"it changes {change} on every step")
            self._changed_state.add(key)
        elif recording.fallback_reason is not None:
            self.give_up(recording.fallback_reason)
        elif generator_states() != generators_before:
            self.give_up("it draws random numbers from NumPy or Python")
        elif not recordings.has_all_variables_of(recording):
            self.give_up("it reads a tensor that is no attribute, closure variable or global")
        elif modes_after != key.modes:
            recordings.mode_switching.add(key.variant)
            if Variant(key.kind, modes_after) in recordings.mode_switching:
                self.give_up("it switches a layer between train and eval on every step")
        else:
            self._keep(recordings, recording, output_spec, key=key, cache_key=cache_key)
        return outputs, output_spec

    def _keep(
        self,
        recordings: _Recordings,
        recording: Recording,
        output_spec: object,
        *,
        key: Key,
        cache_key: Hashable,
    ) -> None:
        """Make a replay of a recording that is confirmed, or else keep its signature as a draft.

        A recording is confirmed by an equal draft, an equal program in the cache, or a replay of
        the same step for another shape.
        """
        signature = signature_of(recording, recordings.cache.positions)
        if key in recordings.drafts and recordings.drafts[key] != signature:
            self.give_up("two steps on batches of one shape ran different computations")
            return

        replay = recordings.cache.get(cache_key, signature)
        if replay is None and recordings.has_repeated(key):
            replay = self.assemble(recording, output_spec, self.compile_options)
            recordings.cache.put(cache_key, replay, signature)

        if replay is None:
            recordings.drafts[key] = signature
        else:
            recordings.replays[key] = replay
            self._changed_state.discard(key)
        recordings.note_call(key)


def refuse_if_tracing_is_required(required_by: str | None, reason: str) -> None:
    """Raise if a setting of the user's rules out the eager steps that `reason` calls for."""
    if required_by is not None:
        raise ValueError(
            f"{required_by} cannot be honoured, because the step cannot be traced: "
            f"{reason}. Leave that setting at its default to run the step eagerly."
        ) from None
