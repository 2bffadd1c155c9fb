"""Details of CPython that tell quickly whether many containers still hold the same objects."""

import ctypes
import gc
from collections.abc import Collection

_DICT_VALUES: type = type({}.values())
#: A tuple keeps the addresses of its items in one array, which follows its header.
_TUPLE_HEADER_BYTES = tuple.__basicsize__
_ADDRESS_BYTES = tuple.__itemsize__


def addresses(objects: tuple[object, ...]) -> bytes:
    """Return the ids of some objects as bytes, without making a Python number of each."""
    return ctypes.string_at(id(objects) + _TUPLE_HEADER_BYTES, len(objects) * _ADDRESS_BYTES)


def container_of(view: Collection[object]) -> object | None:
    """Return a container for which `gc.get_referents` lists all items of a view, or None.

    The items may be listed in another order, and among other objects.
    """
    if type(view) is list or type(view) is set:
        return view
    if type(view) is not _DICT_VALUES:
        return None

    (mapping,) = gc.get_referents(view)
    if type(mapping) is not dict:
        return None
    # In Python 3.13, an instance's `__dict__` may leave it to the instance to list its values.
    lists_values = len(gc.get_referents(mapping)) >= len(mapping) > 0
    return mapping if lists_values else None
