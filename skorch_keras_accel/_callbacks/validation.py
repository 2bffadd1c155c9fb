"""Which of a Keras net's callbacks need validation rows."""

import dis
from collections.abc import Iterator
from types import CodeType

from skorch.callbacks import Callback

from .._keras.adapter import KerasAdapter
from .._targets import metrics
from .._utils.history import metric_of
from .._utils.introspection import is_installed
from . import sharing
from .directions import ACCURACY
from .monitors import monitor_of
from .traits import traits_of

#: With one of these of its own, a model may report validation scores under any name.
SCORING_METHODS = ("test_step", "compute_metrics", "get_metrics_result")
#: A callback with one of these hooks may compute its score from validation batches.
VALIDATION_HOOKS = ("on_batch_end", "on_test_batch_end", "on_test_end")


def callbacks_needing(adapter: KerasAdapter, callbacks: dict[str, Callback]) -> list[str]:
    """Return the names of the callbacks that can do nothing without validation rows."""
    names = []
    for name, callback in callbacks.items():
        if traits_of(callback).needs_validation:
            monitor = monitor_of(getattr(callback, "callback", callback))
            if monitor is None or not _is_callbacks_own(monitor[1], adapter):
                names.append(name)
    return names


def _is_callbacks_own(key: str, adapter: KerasAdapter) -> bool:
    """Tell whether a key such as "val_f1" can only be one that a callback logs by itself."""
    if any(map(adapter.has_own, SCORING_METHODS)) or _is_models(key, adapter):
        return False
    functions = sharing.functions_of_callbacks(vars(adapter.net))
    if not functions or any(function.__name__ in VALIDATION_HOOKS for function in functions):
        return False

    words = [word for function in functions for word in _words_in(function.__code__)]
    for _, bridge in adapter.net.callbacks_:
        callback = getattr(bridge, "callback", bridge)
        if not is_installed(type(callback)):
            words += [value for value in vars(callback).values() if isinstance(value, str)]
    return not any(_stands_for_validation(word, adapter) for word in words)


def _is_models(key: str, adapter: KerasAdapter) -> bool:
    """Tell whether a validation pass reports a score, of the model or of one of its outputs."""
    scores = ["loss", *ACCURACY, *metrics.by_name(adapter.compiled_metrics())]
    scores += [metric.name for metric in adapter.model.metrics]
    return metric_of(key) in adapter.as_logged(scores)


def _stands_for_validation(word: str, adapter: KerasAdapter) -> bool:
    """Tell whether a name or a string in a callback suggests that it reads validation results."""
    if word in ("dataset_valid", "val", "val_", "valid", "valid_"):
        return True
    return word.startswith(("val_", "valid_")) and _is_models(word, adapter)


def _words_in(code: CodeType) -> Iterator[str]:
    """Yield the names and the strings that some code uses."""
    for instruction in dis.get_instructions(code):
        used = instruction.argval
        for value in used if isinstance(used, tuple | frozenset) else [used]:
            if isinstance(value, CodeType):
                yield from _words_in(value)
            elif isinstance(value, str):
                yield value
