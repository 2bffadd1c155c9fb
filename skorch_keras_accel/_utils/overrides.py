"""The one test of whether a user has replaced a method."""

import functools

Classes = tuple[type, ...]


def overrides(obj: object, name: str, *stock: type, after: type | None = None) -> bool:
    """Tell whether an object or one of its classes has another method than the `stock` classes.

    Methods are compared by identity, so it does not matter in which module they are defined.
    With `after`, only the classes that follow it in the method resolution order count.
    """
    if after is None and name in getattr(obj, "__dict__", ()):
        return True

    for cls in _other_classes(type(obj).__mro__, stock, after):
        if name in vars(cls):
            method = vars(cls)[name]
            return all(method is not getattr(stock_class, name, None) for stock_class in stock)
    return False


@functools.lru_cache  # Every prediction checks for overrides, so this must be quick.
def _other_classes(mro: Classes, stock: Classes, after: type | None) -> list[type]:
    """Return the classes in `mro` that are neither stock classes nor their bases."""
    candidates = mro if after is None else mro[mro.index(after) + 1 :]
    return [cls for cls in candidates if not _is_base_of_any(cls, stock)]


def _is_base_of_any(base: type, classes: Classes) -> bool:
    return any(issubclass(cls, base) for cls in classes)
