"""Which of a Keras net's callbacks need validation rows."""

import dis
from types import FunctionType

from skorch.callbacks import Callback

from .._step import traits_of
from .._step.monitors import monitor_of
from .._targets import metrics
from .._utils.history import metric_of
from . import sharing
from .adapter import KerasAdapter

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
    return bool(functions) and not any(_reads_validation(each, adapter) for each in functions)


def _is_models(key: str, adapter: KerasAdapter) -> bool:
    """Tell whether a validation pass reports a score, of the model or of one of its outputs."""
    model = adapter.model
    scores = {"loss", "acc", "accuracy", *metrics.by_name(adapter.compiled_metrics())}
    scores |= {metric.name for metric in model.metrics}
    outputs = adapter.model_state.targets.output
    output_names = [
        *getattr(model, "output_names", ()),
        *(outputs if type(outputs) is dict else ()),
    ]
    of_outputs = {f"{output}_{score}" for output in output_names for score in scores}
    return metric_of(key) in scores | of_outputs


def _reads_validation(function: FunctionType, adapter: KerasAdapter) -> bool:
    if function.__name__ in VALIDATION_HOOKS:
        return True
    for instruction in dis.get_instructions(function):
        word = str(instruction.argval)
        is_score = word.startswith(("val_", "valid_")) and _is_models(word, adapter)
        if is_score or "dataset_valid" in word:
            return True
    return False
