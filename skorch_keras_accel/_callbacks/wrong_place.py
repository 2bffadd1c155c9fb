"""Errors for a callback in the wrong place: scikit-learn's and skorch's have one each."""

from collections.abc import Iterable


def check_not_sklearn(callbacks: object) -> None:
    """Refuse a callback of scikit-learn's in the `callbacks` parameter of a net."""
    for item in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
        # An item is a callback, or a pair of a name and a callback.
        callback = item[-1] if isinstance(item, list | tuple) else item
        if _is_for_sklearn(callback) and not _is_for_skorch(callback):
            name = _class_name(callback)
            raise TypeError(
                f"{name} is a scikit-learn callback, but the parameter callbacks is for those of "
                f"skorch and Keras. Write net.set_callbacks({name}(...))."
            )


def check_not_skorch(callbacks: Iterable[object]) -> None:
    """Refuse a callback of skorch's or Keras's, or a list, as an argument of `set_callbacks`."""
    for callback in callbacks:
        if isinstance(callback, list | tuple):
            check_not_skorch(callback)
            raise TypeError(
                "set_callbacks takes each callback as an argument of its own, not in a list. "
                "Write net.set_callbacks(*callbacks)."
            )
        if _is_for_skorch(callback) and not _is_for_sklearn(callback):
            name = _class_name(callback)
            raise TypeError(
                f"{name} is a skorch or Keras callback, but set_callbacks is for those of "
                f"sklearn.callback. Write net.set_params(callbacks=[{name}(...)])."
            )


def _is_for_sklearn(callback: object) -> bool:
    return hasattr(callback, "on_fit_task_end")


def _is_for_skorch(callback: object) -> bool:
    """Tell whether a callback has skorch's hooks. One of Keras's has this hook too."""
    return hasattr(callback, "on_epoch_end")


def _class_name(callback: object) -> str:
    return callback.__name__ if isinstance(callback, type) else type(callback).__name__
