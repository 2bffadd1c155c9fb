"""A snapshot notices each change that a comparison of each item by `is` does."""

import struct
from collections import OrderedDict

from skorch_keras_accel._compat.python import addresses, container_of
from skorch_keras_accel._tracing.snapshot import Snapshot

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

#: Several of these are equal, and the array raises if it is compared with `==`.
VALUES = [None, 1, 1.0, True, 0.0, -0.0, "a", [], [], np.zeros(2)]


class Instance:
    pass


class Items(list):
    pass


def test_addresses_are_the_ids():
    assert addresses(tuple(VALUES)) == struct.pack(f"{len(VALUES)}P", *map(id, VALUES))
    assert addresses(()) == b""


def test_plain_containers_are_read_through_the_garbage_collector():
    items, mapping = [1], {"a": 1}
    assert container_of(items) is items
    assert container_of(mapping.values()) is mapping
    for view in (mapping.keys(), OrderedDict(a=1).values(), Items([1])):
        assert container_of(view) is None


def edit(container, key, value):
    """Set an item of a dict or a list, or remove it if `value` is the ellipsis."""
    if isinstance(container, dict):
        if value is ...:
            container.pop(key, None)
        else:
            container[key] = value
    else:
        start = int(key)
        container[start : start + 1] = [] if value is ... else [value]


keys = st.sampled_from(["0", "1", 2])
edits = st.tuples(st.integers(0, 6), keys, st.sampled_from([*VALUES, ...]))


@given(before=st.lists(edits, max_size=20), after=st.lists(edits, max_size=3))
def test_a_snapshot_is_current_until_an_item_is_another_object(before, after):
    instance = Instance()
    mappings = [{}, {}, OrderedDict(), vars(instance)]
    lists = [[], [], Items()]
    containers = [*mappings, *lists]
    views = [*(mapping.keys() for mapping in mappings), *(m.values() for m in mappings), *lists]

    for position, key, value in before:
        edit(containers[position], key, value)
    snapshot = Snapshot(views)
    old_ids = [list(map(id, view)) for view in views]
    assert snapshot.is_current()

    for position, key, value in after:
        edit(containers[position], key, value)
    changed = [i for i, view in enumerate(views) if list(map(id, view)) != old_ids[i]]
    assert list(snapshot.changed_positions()) == changed
    assert not (changed and snapshot.is_current())


def test_an_item_that_moves_to_a_neighbouring_container_is_noticed():
    first, second = [None, None], [None]
    snapshot = Snapshot([first, second])
    second.append(first.pop())
    assert not snapshot.is_current()


def test_a_new_object_cannot_take_the_address_of_a_dropped_one():
    holder = [object()]
    snapshot = Snapshot([holder])
    holder[0] = None
    holder[0] = object()
    assert not snapshot.is_current()
