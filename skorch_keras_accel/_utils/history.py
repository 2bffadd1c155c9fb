"""The history of a Keras net, and the losses and scores in any history."""

import json
import re
from numbers import Real
from typing import Any, SupportsIndex

from skorch.history import History

from . import old_spellings

#: One epoch's losses, scores and duration by name, with its number under "epoch".
Figures = dict[str, float]


class AdvisingHistory(History):
    """skorch's `History`, whose errors give advice if it is read like Keras's dict of scores."""

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str | dict):  # A loop over what was a dict's keys now gives epochs.
            raise self._not_a_dict(index)
        try:
            return super().__getitem__(index)
        except KeyError as error:
            # The index may be in skorch's form, with Keras's name for the score.
            is_column = len(index) == 2 and isinstance(index[1], str)
            key = old_spellings.history_key(index[1], self._scores()) if is_column else None
            if key is not None and key != index[1]:
                error.add_note(old_spellings.did_you_mean(key))
            raise

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str):  # A list would silently answer that it has no such score.
            raise self._not_a_dict(item)
        return super().__contains__(item)

    def __getattr__(self, name: str) -> Any:
        advice = old_spellings.HISTORY_ATTRIBUTES.get(name, "")
        raise AttributeError(f"'History' object has no attribute {name!r}. {advice}".rstrip())

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Be stored as skorch's class, since a pickle may refer only to public ones."""
        return History, (), vars(self) or None, iter(self)

    def _scores(self) -> list[str]:
        last_epoch: dict[str, Any] = list.__getitem__(self, -1) if self else {}
        return list(figures(last_epoch))

    def _not_a_dict(self, name: object) -> TypeError:
        advice = old_spellings.for_history_lookup(name, self._scores())
        return TypeError(f"The history is a list of epochs, not a dict of scores. {advice}")


def history_class(history: object) -> type:
    """Return the class of a history. Ours counts as skorch's, since it records in the same way."""
    cls = type(history)
    return History if cls is AdvisingHistory else cls


def restore_advice(history: object) -> None:
    """Undo `AdvisingHistory.__reduce_ex__`, in place, since a callback may hold the history too."""
    if type(history) is History:
        history.__class__ = AdvisingHistory


def is_bookkeeping(key: str) -> bool:
    """Tell whether an entry of an epoch is skorch's own, and no measurement."""
    suffixes = ("_best", "_batch_count", "_batch_size")
    return key == "batches" or key.startswith("event_") or key.endswith(suffixes)


def keras_name(key: str) -> str:
    """Return Keras's name for an entry of an epoch, such as val_loss for valid_loss."""
    if key.startswith("valid_"):
        return "val_" + key.removeprefix("valid_")
    return key.removeprefix("train_")


def figures(epoch: dict[str, Any]) -> Figures:
    """Return the measurements in one epoch of a history."""
    return {
        key: float(value)
        for key, value in epoch.items()
        if isinstance(value, Real) and not is_bookkeeping(key)
    }


def batch_rows(history: list[Any]) -> list[dict[str, Any]]:
    """Return `history[-1]["batches"]`, without copying the list of all epochs as skorch does."""
    return list.__getitem__(history, -1)["batches"]


def rows_of_first_epoch(history: list[dict[str, Any]] | None) -> int:
    """Return how many rows the first epoch has trained and validated on, or 0 if there was none."""
    if not (isinstance(history, list) and history):
        return 0
    batches = list.__getitem__(history, 0).get("batches", ())
    return sum(row.get("train_batch_size", 0) + row.get("valid_batch_size", 0) for row in batches)


def metric_of(key: str) -> str:
    """Return what an entry of an epoch measures, such as "auc" for val_auc or valid_auc_best."""
    return re.sub(r"^(train|valid|val)_|_best$", "", key)


def history_as_json(history: Any) -> str:
    """Return a history as JSON, with any arrays and tensors in it as lists."""
    return json.dumps(history.to_list(), default=_as_list)


def _as_list(value: object) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"The history holds a {type(value).__name__}, which JSON cannot store.")
    return value.tolist()
