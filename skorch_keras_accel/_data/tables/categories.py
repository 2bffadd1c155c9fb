"""The categories of a text column, and the codes of its values.

Codes count from 1. Code 0 stands for a value that is missing or was not seen in training.
"""

import re
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np

from .column import TEMPORAL, Column, Kind
from .reading import as_text, factorize

#: A text with this many letters is a word, whose letter case has no meaning. A shorter one may be
#: a code, as the genotypes "Aa" and "aa" are.
FEWEST_LETTERS = 3


def learn(column: Column) -> list[str]:
    """Return the values that a column has or that its dtype declares, in sorted order."""
    names = sorted({*column.texts, *(column.declared or ())})
    by_folded: dict[str, list[str]] = {}
    for name in names:
        by_folded.setdefault(name.casefold(), []).append(name)
    alike = [spellings for spellings in by_folded.values() if len(spellings) > 1]
    if not alike:
        return names

    respelled = [name for spellings in alike for name in spellings]
    if column.declared is None and not case_may_matter(respelled):
        n_rows = dict(zip(column.texts, np.bincount(column.positions), strict=True))
        return sorted(max(spellings, key=n_rows.__getitem__) for spellings in by_folded.values())

    warnings.warn(
        f"The column {column.label!r} has categories that differ only in case, such as "
        f"{alike[0][:4]}. Each gets its own code. If they mean the same, spell them alike.",
        stacklevel=2,
    )
    return names


def case_may_matter(names: list[str]) -> bool:
    """Tell whether texts may be codes, like "Aa" and "aa", and not words, like "Yes" and "yes"."""
    n_letters = [sum(map(str.isalpha, name)) for name in names]
    has_single_letter = min(n_letters) == 1
    are_all_short = max(n_letters) < FEWEST_LETTERS
    has_mixed_case = any(_is_mixed_case(word) for name in names for word in name.split())
    return has_single_letter or are_all_short or has_mixed_case


def _is_mixed_case(word: str) -> bool:
    """Tell whether a word has capitals in unusual places, as "AaBb" has."""
    return word not in (word.lower(), word.upper(), word.title(), word.capitalize())


def codes(column: Column, known: list[str], name: str) -> np.ndarray:
    """Return the code of each row of a column of the table `name`."""
    positions, names = _distinct_names(column, known)
    distinct_codes = _look_up(names, known)
    if names and not distinct_codes.any():
        _check_same_kind(column, names, known, name)
    return column.for_all_rows(distinct_codes[positions], missing=0).astype(np.int64)


def _check_same_kind(column: Column, unseen: list[str], known: list[str], name: str) -> None:
    """Raise if booleans, numbers or dates stand where the categories of the fit were none."""
    kind = column.category_kind or column.kind
    if kind not in (Kind.NUMBERS, *TEMPORAL):
        return
    forms = set(map(_form, unseen))
    if len(unseen) == 1 and forms == {"0"}:
        return  # A reader of files makes a number of one unseen text such as "7".
    if forms.isdisjoint(map(_form, known)):
        raise ValueError(
            f"The column {column.label!r} of {name} has {'booleans' if 'true' in forms else kind}, "
            f"such as {unseen[0]!r}, which match none of its categories in fit, such as "
            f"{known[:4]}. Read or convert it as you did then."
        )


def _form(text: str) -> str:
    """Return what a text shares with its kind: each number becomes "0", and a boolean "true"."""
    if text.casefold() in ("true", "false"):
        return "true"
    return re.sub(r"-?\d+(?:\.\d+)?", "0", text)


def unknown(column: Column, known: list[str]) -> list[str]:
    """Return the values of a column that have no code."""
    _, names = _distinct_names(column, known)
    pairs = zip(names, _look_up(names, known), strict=True)
    return sorted({name for name, code in pairs if name and code == 0})


def _distinct_names(column: Column, known: list[str]) -> tuple[np.ndarray, list[str]]:
    """Return the position of each present value among the distinct ones, and those as text."""
    if column.kind == Kind.OTHER:
        return factorize([as_text(value) for value in column.values])
    if column.kind != Kind.NUMBERS:
        return column.positions, column.texts

    positions, numbers = factorize(column.values.tolist())
    return positions, _spelled_as_known([as_text(number) for number in numbers], known, column)


def _spelled_as_known(numbers: list[str], known: list[str], column: Column) -> list[str]:
    """Give each number the spelling that it had in fit, such as "007".

    A reader of files makes numbers of a column whenever the rows at hand have only digits.
    """
    spellings: dict[str, list[str]] = {}
    for name in known:
        with suppress(ValueError):
            value = int(name) if name.isdecimal() else float(name)
            spellings.setdefault(as_text(value), []).append(name)

    for number in numbers:
        if len(spellings.get(number, ())) > 1:
            raise ValueError(
                f"The column {column.label!r} had text in fit, but now has numbers, and {number} "
                f"may be any of {spellings[number]}. Read the column as text."
            )
    return [spellings.get(number, [number])[0] for number in numbers]


def _look_up(names: list[str], known: list[str]) -> np.ndarray:
    """Return the code of each name. Case is ignored, unless it tells two categories apart."""
    exact_codes = {category: code for code, category in enumerate(known, start=1)}
    n_spellings = Counter(category.casefold() for category in known)
    caseless_codes = {
        category.casefold(): code
        for category, code in exact_codes.items()
        if n_spellings[category.casefold()] == 1
    }

    found = [exact_codes.get(name) or caseless_codes.get(name.casefold(), 0) for name in names]
    return np.array(found, np.int64)
