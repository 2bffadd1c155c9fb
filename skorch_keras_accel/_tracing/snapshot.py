"""`Snapshot`: tells whether many containers still hold the very same objects."""

import gc
import operator
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from .._compat.python import addresses, container_of


class Snapshot:
    """The objects in some live views, such as the values of dicts, at one moment.

    `is_current` goes through thousands of objects before every prediction, so all its loops run in
    C. It compares addresses, since `==` would take 1 for 1.0 and would call the objects' own code.
    """

    def __init__(self, views: list[Collection[object]]) -> None:
        # Most views, such as those of torch's hooks, are empty and so need only a quick check.
        self._empty_views = [view for view in views if not view]
        self._filled_views = [view for view in views if view]
        self._filled_lengths = list(map(len, self._filled_views))

        # The garbage collector lists the items of many containers faster than iterators do.
        containers = []
        self._iterated_views = []
        for view in self._filled_views:
            container = container_of(view)
            if container is None:
                self._iterated_views.append(view)
            else:
                containers.append(container)
        self._containers = tuple(containers)

        # The objects are kept, so that no later object can be given one of their addresses.
        self._objects = self._current_objects()
        self._addresses = addresses(self._objects)

        self._views = views
        self._items_by_view = list(map(tuple, views))

    def is_current(self) -> bool:
        """Tell whether all views still hold the same objects."""
        if any(self._empty_views):
            return False
        if list(map(len, self._filled_views)) != self._filled_lengths:
            return False
        return addresses(self._current_objects()) == self._addresses

    def changed_positions(self) -> Iterator[int]:
        """Yield the position of each view that has changed."""
        for position, view in enumerate(self._views):
            before = self._items_by_view[position]
            if len(view) != len(before) or not are_same_objects(view, before):
                yield position

    def _current_objects(self) -> tuple[object, ...]:
        objects = gc.get_referents(*self._containers)
        objects.extend(chain.from_iterable(self._iterated_views))
        return tuple(objects)


def are_same_objects(first: Iterable[object], second: Iterable[object]) -> bool:
    """Tell whether two sequences of one length hold the very same objects."""
    return all(map(operator.is_, first, second))
