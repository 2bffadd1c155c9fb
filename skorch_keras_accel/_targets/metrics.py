"""What Keras's classification metrics expect. They compute nonsense on anything else."""

from typing import Any

import keras

from .._keras.reach import is_library

#: Keras picks the right variant of these from the shapes.
ADAPTIVE = ("accuracy", "acc", "crossentropy", "ce")


def _resolved(metrics: Any) -> list[Any]:
    flat = [each for each in keras.tree.flatten(metrics) if each is not None]
    return [each if each in ADAPTIVE else keras.metrics.get(each) for each in flat]


def _name(metric: Any) -> str:
    return getattr(metric, "__name__", type(metric).__name__)


def label_form(metrics: Any) -> str | None:
    """Return "index" or "one_hot" if the metrics need labels in that form."""
    known = [each for each in _resolved(metrics) if is_library(each) and each not in ADAPTIVE]
    known = [each for each in known if type(each) is not keras.metrics.MeanMetricWrapper]
    sparse = [
        _name(m)
        for m in known
        if "sparse" in _name(m).lower() or getattr(m, "sparse_y_true", False)
    ]
    dense = [_name(each) for each in known if _name(each) not in sparse]
    if sparse and dense:
        raise ValueError(
            f"The metric {sparse[0]} takes class indices and {dense[0]} takes one-hot rows. Use "
            "metrics of one kind, or skorch's EpochScoring for the others."
        )
    return "index" if sparse else "one_hot" if dense else None


def take_probabilities(metrics: Any) -> bool:
    """Tell whether the metrics are all Keras's own, and none was set up for logits."""
    for metric in _resolved(metrics):
        if not is_library(metric) or type(metric) is keras.metrics.MeanMetricWrapper:
            return False
        config = metric.get_config() if isinstance(metric, keras.Metric) else {}
        thresholds = keras.tree.flatten([config.get("threshold"), config.get("thresholds")])
        if config.get("from_logits") or 0 in thresholds or "hinge" in _name(metric).lower():
            return False
    return True
