"""Whether a monitored score should rise or fall."""

from collections.abc import Callable
from typing import NamedTuple

import sklearn.metrics
from sklearn.metrics import get_scorer_names
from skorch.callbacks import Checkpoint, EarlyStopping, LRScheduler
from skorch.callbacks.scoring import ScoringBase

from .._compat import optuna
from .._utils.history import metric_of
from .._utils.introspection import package_of

ACCURACY = ("acc", "accuracy")
#: The names of those metrics of scikit-learn's that should fall end in one of these.
ERROR_SUFFIXES = ("_error", "_loss", "_deviance", "davies_bouldin_score")


class _Minimized(NamedTuple):
    """A score that a callback wants to fall, and the setting that would make it want a rise."""

    score: str
    fix: str


def should_rise(scorer: ScoringBase) -> bool:
    """Tell whether a scorer's score is known to rise. By default, skorch assumes that it falls."""
    scoring = scorer.scoring
    if scorer.lower_is_better is False:
        return True
    if scoring is None:  # The scorer uses the net's own `score`.
        return True
    if isinstance(scoring, str):
        return scoring in get_scorer_names()
    if hasattr(scoring, "__module__") and package_of(scoring) == "sklearn":
        return _sklearn_score_rises(scoring)
    return False


def _sklearn_score_rises(scoring: object) -> bool:
    """Tell whether higher is better for a metric of scikit-learn's, or for a scorer made of one."""
    # A scorer shows its metric and its sign in its `repr` alone.
    description = repr(scoring)
    if "greater_is_better=False" in description:  # The scorer negates an error.
        return True

    metric_in_scorer = description.removeprefix("make_scorer(").split(",")[0]
    name = getattr(scoring, "__name__", metric_in_scorer)
    return hasattr(sklearn.metrics, name) and not name.endswith(ERROR_SUFFIXES)


def check(callbacks: list[object], rising_metrics: Callable[[], list[str]]) -> None:
    """Refuse a skorch or Keras callback that would take the worst epoch for the best."""
    scorers = {
        callback.name_: callback for callback in callbacks if isinstance(callback, ScoringBase)
    }

    def rises(score: str) -> bool:
        if score in scorers:
            return should_rise(scorers[score])
        return metric_of(score) in [*ACCURACY, *rising_metrics()]

    for callback in callbacks:
        minimized = _minimized_by(callback, scorers)
        if minimized is not None and rises(minimized.score):
            raise ValueError(
                f"{type(callback).__name__} takes a lower {minimized.score} for better, but that "
                f"score should rise. Set {minimized.fix}."
            )
        _check_pruning(callback, rises)


def _minimized_by(callback: object, scorers: dict[str, ScoringBase]) -> _Minimized | None:
    """Return the score that one of skorch's callbacks wants to fall, if there is one."""
    monitor = getattr(callback, "monitor", None)
    if not isinstance(monitor, str):
        return None

    if isinstance(callback, EarlyStopping) and callback.lower_is_better:
        return _Minimized(score=monitor, fix="lower_is_better=False")

    if isinstance(callback, LRScheduler) and _reduces_on_plateau(callback):
        minimizes = callback.kwargs.get("mode", "min") == "min"
        return _Minimized(score=monitor, fix="mode='max'") if minimizes else None

    if isinstance(callback, Checkpoint):
        # A checkpoint monitors a flag such as valid_acc_best, which the scorer sets.
        score = monitor.removesuffix("_best")
        if score in scorers and scorers[score].lower_is_better:
            scorer_class = type(scorers[score]).__name__
            return _Minimized(score=score, fix=f"lower_is_better=False on its {scorer_class}")
    return None


def _check_pruning(callback: object, rises: Callable[[str], bool]) -> None:
    """Refuse an Optuna pruning callback whose score improves against its study's direction."""
    for score, study_maximizes in optuna.monitored(callback):
        is_backwards = metric_of(score) == "loss" if study_maximizes else rises(score)
        if is_backwards:
            raise ValueError(
                f"{type(callback).__name__} would prune the trials with the best {score}. "
                "Monitor a score that improves in the study's direction."
            )


def _reduces_on_plateau(callback: LRScheduler) -> bool:
    policy = callback.policy  # This is a class, or the name of one.
    return getattr(policy, "__name__", policy) == "ReduceLROnPlateau"
