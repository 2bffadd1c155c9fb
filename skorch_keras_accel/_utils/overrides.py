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
            return all(vars(cls)[name] is not getattr(each, name, None) for each in stock)
    return False


@functools.lru_cache  # Each prediction asks.
def _other_classes(mro: Classes, stock: Classes, after: type | None) -> list[type]:
    later = mro if after is None else mro[mro.index(after) + 1 :]
    return [cls for cls in later if not any(issubclass(each, cls) for each in stock)]
