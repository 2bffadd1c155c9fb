"""The names of the columns of data frames, by which later data are matched to those of a fit."""

from typing import Any

from .arrays import named_arrays

#: The column names of each frame in some data, by its place there, such as "y" or "X['table']".
ColumnNames = dict[str, list[str]]


def column_names(data: Any) -> list[str] | None:
    """Return the names of a data frame's columns as text, or None for any other data."""
    if not hasattr(data, "columns"):
        return None
    # The `columns` of a pyarrow table are the values.
    labels = data.column_names if hasattr(type(data), "column_names") else data.columns
    return [str(label) for label in labels]


def frames_in(data: object, name: str) -> ColumnNames:
    """Return the column names of a data frame, or of each frame in a dict."""
    names = column_names(data)
    if names is not None:
        return {name: names}

    frames: ColumnNames = {}
    for key, part in (named_arrays(data) or {}).items():
        frames |= frames_in(part, f"{name}[{key!r}]")
    return frames


def check_spelling(known: list[str], given: list[str], name: str) -> None:
    """Raise if a frame lacks a column of the fit, but has it in another case or with spaces."""
    new = {label.strip().casefold(): label for label in set(given) - set(known)}
    if not new:
        return
    given_labels = set(given)
    for label in known:
        respelled = new.get(label.strip().casefold())
        if respelled is not None and label not in given_labels:
            raise ValueError(
                f"{name} has the column {respelled!r}, which was {label!r} in fit. The names "
                "differ in letter case or in surrounding spaces. Rename the columns as in fit."
            )


def check_names(known: list[str], given: list[str], name: str) -> None:
    """Raise unless a frame has the columns that it had in fit, in their order."""
    if given == known:
        return
    check_spelling(known, given, name)
    if sorted(given) == sorted(known):
        raise ValueError(
            f"The columns of {name} must be in the same order as they were in fit: "
            f"[{', '.join(known)}]. Reorder them."
        )

    unseen = [label for label in given if label not in known]
    missing = [label for label in known if label not in given]
    raise ValueError(
        f"{name} has other columns than it had in fit. New: {unseen}. Missing: {missing}. Give it "
        "the same columns in the same order, or pass an array."
    )
