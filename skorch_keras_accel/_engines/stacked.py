"""`StackRequests`: how one fit inside `vectorized` has its steps made by a stack."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from .._fit.plan import FitPlan
from .._tracing.stacking.member import Member, PassResult
from .._tracing.stacking.schedule import SearchTask
from .base import EngineOutcome


@dataclass(eq=False)
class StackRequests:
    """Offers the steps of one fit to the search's stacks, and notes what has come of that.

    Attributes
    ----------
    why_not_interleaved
        Says how the net's callbacks could change the other fits of a search, if they can. That
        takes long to find out, so it is asked only when a stack is in sight.
    was_stacked
        Whether a stack has made any of the fit's steps.
    unstacked_reason
        Why the latest steps that ran alone did so.
    """

    plan: FitPlan
    why_not_interleaved: Callable[[], str | None]
    was_stacked: bool = False
    unstacked_reason: str = "it had too few steps"

    @property
    def is_in_search(self) -> bool:
        return SearchTask.current() is not None

    def outcome(self) -> EngineOutcome:
        if self.was_stacked:
            return EngineOutcome("stacked")
        return EngineOutcome("traced", self.unstacked_reason if self.is_in_search else None)

    def may_offer(self, member: Member) -> bool:
        """Tell whether a member can share a stack. If it cannot, note the reason."""
        reason = self._callbacks_reason or member.fallback_reason()
        if reason is not None:
            self.unstacked_reason = reason
        return reason is None

    def offer(self, member: Member, epoch_length: int) -> list[PassResult]:
        """Let the other fits take their turns, and return what a stack has computed meanwhile.

        `epoch_length` is the number of the net's batches, from which its memory is estimated.
        """
        task = SearchTask.current()
        if task is None:
            return []
        batch_bytes = sum(tensor[0].nbytes for tensor in member.main.chunk.data)
        model_bytes = sum(tensor.nbytes for tensor in member.tensors)
        task.offer(member, epoch_length * batch_bytes + model_bytes)

        if member.results:
            self.was_stacked = True
        self.unstacked_reason = member.reason
        return member.results

    @cached_property
    def _callbacks_reason(self) -> str | None:
        """Why the net's callbacks rule out taking turns with other fits, if they do."""
        for name, traits in self.plan.callbacks.items():
            if traits.shares_files:
                return f"the callback {name} would share its files with other fits"
        return self.why_not_interleaved()
