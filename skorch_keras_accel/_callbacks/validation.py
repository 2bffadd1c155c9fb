"""Which of a Keras net's callbacks need validation rows.

A callback that monitors a name such as "val_f1" usually does. The exception is a score that another
callback computes on data of its own, and logs under that name.
"""

import dis
from collections.abc import Iterator
from types import CodeType

from skorch.callbacks import Callback

from .._keras.model import FittedKerasModel
from .._targets import metrics
from .._utils.history import metric_of
from .._utils.introspection import is_installed
from .._utils.types import Params
from . import sharing
from .directions import ACCURACY
from .monitors import monitor_of
from .traits import NamedCallbacks, given_object, traits_of

#: A model that overrides one of these methods may report validation scores under any name.
SCORING_METHODS = ("test_step", "compute_metrics", "get_metrics_result")
#: A callback with one of these hooks may compute its score from validation batches.
VALIDATION_HOOKS = ("on_batch_end", "on_test_batch_end", "on_test_end")
#: Code that uses one of these names or strings may read the validation data or any of its scores.
VALIDATION_WORDS = ("dataset_valid", "val", "val_", "valid", "valid_")


def callbacks_needing_validation(
    model: FittedKerasModel, callbacks: dict[str, Callback], net_attributes: Params
) -> list[str]:
    """Return the names of the callbacks that can do nothing without validation rows."""
    names = []
    for name, callback in callbacks.items():
        if not traits_of(callback).needs_validation:
            continue
        monitor = monitor_of(given_object(callback))
        if monitor is None or _may_come_from_validation(monitor.name, model, net_attributes):
            names.append(name)
    return names


def _may_come_from_validation(key: str, model: FittedKerasModel, net_attributes: Params) -> bool:
    """Tell whether a score may need validation rows. If not, a callback logs it by itself."""
    if any(model.has_own(method) for method in SCORING_METHODS):
        return True
    if _is_reported_by_model(key, model):
        return True

    functions = sharing.functions_of_callbacks(net_attributes)
    if not functions:  # No code of the user's could log the score.
        return True
    if any(function.__name__ in VALIDATION_HOOKS for function in functions):
        return True

    words = _strings_in_user_callbacks(net_attributes["callbacks_"])
    for function in functions:
        words.extend(_words_in(function.__code__))
    return any(_suggests_validation(word, model) for word in words)


def _is_reported_by_model(key: str, model: FittedKerasModel) -> bool:
    """Tell whether a validation pass reports a score, of the model or of one of its outputs."""
    scores = ["loss", *ACCURACY, *metrics.by_name(model.compiled_metrics())]
    scores += [metric.name for metric in model.module.metrics]
    return metric_of(key) in model.as_logged(scores)


def _suggests_validation(word: str, model: FittedKerasModel) -> bool:
    """Tell whether a name or a string in a callback suggests that it reads validation results."""
    if word in VALIDATION_WORDS:
        return True
    return word.startswith(("val_", "valid_")) and _is_reported_by_model(word, model)


def _strings_in_user_callbacks(callbacks: NamedCallbacks) -> list[str]:
    """Return the string attributes of the callbacks whose classes the user has written."""
    strings = []
    for _, callback in callbacks:
        given = given_object(callback)
        if not is_installed(type(given)):
            strings += [value for value in vars(given).values() if isinstance(value, str)]
    return strings


def _words_in(code: CodeType) -> Iterator[str]:
    """Yield the names and the strings that some code uses, including in nested functions."""
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        values = argument if isinstance(argument, tuple | frozenset) else [argument]
        for value in values:
            if isinstance(value, CodeType):
                yield from _words_in(value)
            elif isinstance(value, str):
                yield value
