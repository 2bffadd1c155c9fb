"""Whether a monitored score should rise or fall."""

from collections.abc import Callable, Iterator

import sklearn.metrics
from sklearn.metrics import get_scorer_names
from skorch import NeuralNet
from skorch.callbacks import Callback, Checkpoint, EarlyStopping, LRScheduler
from skorch.callbacks.scoring import ScoringBase

from .._compat import optuna
from .._utils.history import metric_of
from .._utils.introspection import package_of

ACCURACY = ("acc", "accuracy")


def should_rise(scorer: ScoringBase) -> bool:
    """Tell whether a scorer's score is known to rise. By default, skorch assumes that it falls."""
    scoring = scorer.scoring
    if scorer.lower_is_better is False or scoring is None:  # None is the net's own `score`.
        return True
    if isinstance(scoring, str):
        return scoring in get_scorer_names()
    if not hasattr(scoring, "__module__") or package_of(scoring) != "sklearn":
        return False
    # It is one of scikit-learn's metrics, or a scorer, whose `repr` names the metric in it.
    if "greater_is_better=False" in repr(scoring):
        return True
    name = getattr(scoring, "__name__", repr(scoring).removeprefix("make_scorer(").split(",")[0])
    is_error = name.endswith(("_error", "_loss", "_deviance", "davies_bouldin_score"))
    return hasattr(sklearn.metrics, name) and not is_error


def check(net: NeuralNet, rising_metrics: Callable[[], list[str]]) -> None:
    """Refuse a callback that would take the worst epoch for the best."""
    scorers = {each.name_: each for _, each in net.callbacks_ if isinstance(each, ScoringBase)}

    def rises(monitor: str) -> bool:
        if monitor in scorers:
            return should_rise(scorers[monitor])
        return metric_of(monitor) in [*ACCURACY, *rising_metrics()]

    for callback, monitor, fix in _seeking_minimum(net, scorers):
        if rises(monitor):
            raise ValueError(
                f"{type(callback).__name__} takes a lower {monitor} for better, but that score "
                f"should rise. Set {fix}."
            )
    for _, bridge in net.callbacks_:
        callback = getattr(bridge, "callback", bridge)
        for monitor, maximizes in optuna.monitored(callback):
            is_backwards = metric_of(monitor) == "loss" if maximizes else rises(monitor)
            if is_backwards:
                raise ValueError(
                    f"{type(callback).__name__} would prune the trials with the best {monitor}. "
                    "Monitor a score that improves in the study's direction."
                )


def _seeking_minimum(
    net: NeuralNet, scorers: dict[str, ScoringBase]
) -> Iterator[tuple[Callback, str, str]]:
    """Yield each callback that wants its score to fall, with the score and the fix."""
    for _, callback in net.callbacks_:
        monitor = getattr(callback, "monitor", None)
        if not isinstance(monitor, str):
            continue
        if isinstance(callback, EarlyStopping) and callback.lower_is_better:
            yield callback, monitor, "lower_is_better=False"
        elif isinstance(callback, LRScheduler) and _reduces_on_plateau(callback):
            if callback.kwargs.get("mode", "min") == "min":
                yield callback, monitor, "mode='max'"
        elif isinstance(callback, Checkpoint):
            name = monitor.removesuffix("_best")
            if name in scorers and scorers[name].lower_is_better:
                yield callback, name, f"lower_is_better=False on its {type(scorers[name]).__name__}"


def _reduces_on_plateau(callback: LRScheduler) -> bool:
    return getattr(callback.policy, "__name__", callback.policy) == "ReduceLROnPlateau"
