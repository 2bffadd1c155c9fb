"""Optuna's pruning callbacks, which hold a trial. Optuna itself is never imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: The attribute in which the callbacks keep the name that they monitor.
MONITOR = "_monitor"
#: We set this attribute on a trial that has come out of a pickle.
IS_COPY = "_is_unpickled"


def trials_of(callback: object) -> list[Any]:
    """Return the trials and studies among a callback's attributes."""
    values = getattr(callback, "__dict__", {}).values()
    packages = ("optuna.trial.", "optuna.study.")
    return [value for value in values if str(type(value).__module__).startswith(packages)]


def monitored(callback: object) -> Iterator[tuple[str, bool]]:
    """Yield the score that a pruning callback reports, and whether its study maximizes."""
    name = getattr(callback, MONITOR, None)
    if not isinstance(name, str):
        return

    for trial in trials_of(callback):
        study = getattr(trial, "study", None)
        directions: Any = getattr(study, "directions", ())
        if len(directions) == 1:
            yield name, directions[0].name == "MAXIMIZE"


def trials_in(value: Any) -> list[Any]:
    """Return the trials of a callback, or of all callbacks in nested lists and tuples."""
    if type(value) in (list, tuple):
        return [trial for item in value for trial in trials_in(item)]
    return trials_of(value)


def mark_copies(value: Any) -> None:
    """Note that the trials in an unpickled parameter are no longer those of the user's study."""
    for trial in trials_in(value):
        setattr(trial, IS_COPY, True)


@contextmanager
def reporting(callback: object) -> Iterator[None]:
    """Wrap a hook in which a callback may report to a trial and prune it.

    A report that the user's study would never see is refused, and `TrialPruned` gets some advice.
    """
    for trial in trials_of(callback):
        is_in_memory = type(getattr(trial, "storage", None)).__name__ == "InMemoryStorage"
        if is_in_memory and hasattr(trial, IS_COPY):
            raise ValueError(
                f"{type(callback).__name__} would report to a copy of its study, since the net "
                "was pickled, as for n_jobs or num_processes. Give the study a storage that "
                "processes can share, such as 'sqlite:///study.db'."
            )

    try:
        yield
    except Exception as error:
        if type(error).__name__ == "TrialPruned":
            error.add_note("In cross-validation, set error_score='raise' to let Optuna see this.")
        raise
