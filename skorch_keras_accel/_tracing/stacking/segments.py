"""Cuts a pass of a stack into segments, in each of which neighbouring nets make the same steps.

The folds of a search usually have equally many full batches and differ in the short one. Then the
first segment has all nets, and there is one more for each size of the short batch.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from .member import StackableChunk


class Cursor(NamedTuple):
    """Where one net stands in a pass.

    Attributes
    ----------
    index_of_chunk, stackable
        The index of its current chunk, and that chunk.
    first_row
        How many rows its earlier steps have taken.
    """

    index_of_chunk: int
    stackable: StackableChunk
    first_row: int


class Segment(NamedTuple):
    """Some steps in a row that some neighbouring nets make together.

    Attributes
    ----------
    nets
        The nets' indices in the stack.
    cursors
        Where each of those nets stands at the start.
    """

    nets: range
    n_steps: int
    cursors: list[Cursor]


def segments_of(chunks_of_nets: Sequence[list[StackableChunk]]) -> Iterator[Segment]:
    """Yield the segments of a pass, in an order in which each net makes its steps in turn."""
    # Between two of these step numbers, no net goes on to another chunk.
    boundaries = {0}
    for chunks in chunks_of_nets:
        boundaries.update(accumulate(stackable.chunk.n_steps for stackable in chunks))

    for start, stop in pairwise(sorted(boundaries)):
        cursors = [_cursor_at(start, chunks) for chunks in chunks_of_nets]
        first_net = 0
        for _, neighbours in groupby(cursors, _key):
            group = list(neighbours)
            nets = range(first_net, first_net + len(group))
            first_net = nets.stop

            unfinished = [cursor for cursor in group if cursor is not None]
            if unfinished:
                yield Segment(nets, n_steps=stop - start, cursors=unfinished)


def _cursor_at(step: int, chunks: list[StackableChunk]) -> Cursor | None:
    """Return where a net stands after some steps, or None if it has finished the pass."""
    first_row = 0
    for index, stackable in enumerate(chunks):
        chunk = stackable.chunk
        if step < chunk.n_steps:
            return Cursor(index, stackable, first_row + step * chunk.batch_size)
        step -= chunk.n_steps
        first_row += chunk.n_steps * chunk.batch_size
    return None


def _key(cursor: Cursor | None) -> Hashable:
    return None if cursor is None else cursor.stackable.key
