"""`Support`: an entry in a table of the steps that can be exported, and how a step finds its entry.

Classes match exactly, since a subclass may compute anything. An option that an entry does not list
must have its default, so that one which a later scikit-learn adds is refused rather than ignored.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

#: Options that only steer `fit` or the use of memory, in each supported class that has them.
FITTING_OPTIONS = "copy copy_X max_iter n_jobs random_state tol verbose warm_start"


class Support:
    """A function that adds a step to a graph, and the options for which it is right.

    Parameters
    ----------
    convert
        The function.
    any_value
        The names of the options that may have any value, with spaces between them.
    **some_values
        The options that may have only certain values besides their default.
    """

    def __init__(
        self, convert: Callable[..., Any], any_value: str = "", **some_values: Collection[Any]
    ) -> None:
        self.convert = convert
        self.any_value = {*FITTING_OPTIONS.split(), *any_value.split()}
        self.some_values = some_values

    def check_options(self, step: Any) -> None:
        """Raise if the step has an option that `convert` would not follow."""
        for name, parameter in inspect.signature(type(step)).parameters.items():
            if name in self.any_value:
                continue
            value = getattr(step, name)
            choices = [parameter.default, *self.some_values.get(name, ())]
            if not any(_is_same(value, choice) for choice in choices):
                distinct = dict.fromkeys(_shown(choice) for choice in choices)
                advice = " or ".join(distinct)
                raise ValueError(f"{name}={_shown(value)} is not supported. Use {advice}.")


def _is_same(value: object, choice: object) -> bool:
    # An option may hold an array, whose `==` gives no single answer.
    return value is choice or (isinstance(value, str | int | float) and value == choice)


def _shown(value: object) -> str:
    return getattr(value, "__name__", repr(value))


def find_converter(table: Mapping[type, Support], step: Any) -> Callable[..., Any]:
    """Return the function that converts a step, or raise to say why there is none."""
    if type(step) in table:
        support = table[type(step)]
        support.check_options(step)
        return support.convert

    bases = [base.__name__ for base in type(step).__mro__ if base in table]
    if bases:
        raise ValueError(
            f"it is a subclass of {bases[0]}, and may compute something else. Use {bases[0]} "
            "itself."
        )
    raise ValueError(
        "the class is not supported in this place. Replace it with one that the manual lists "
        "under 'Shipping a model', or run this step outside the graph."
    )
