"""The one test of whether a user has replaced a method."""


def overrides(obj: object, name: str, *stock: type, after: type | None = None) -> bool:
    """Tell whether an object or one of its classes has another method than the `stock` classes.

    Methods are compared by identity, so it does not matter in which module they are defined.
    With `after`, only the classes that follow it in the method resolution order count.
    """
    classes = type(obj).__mro__
    if after is not None:
        classes = classes[classes.index(after) + 1 :]
    elif name in getattr(obj, "__dict__", ()):
        return True
    for cls in classes:
        if name in vars(cls) and not any(issubclass(each, cls) for each in stock):
            return all(vars(cls)[name] is not getattr(each, name, None) for each in stock)
    return False
