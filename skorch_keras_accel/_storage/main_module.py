"""Functions and classes from a script or a notebook, which another process lacks.

A pickle names them as `__main__.build`, as usual. Ahead of that it carries their code. Loading
defines the names that the process lacks. Where it has other code under a name, the net gets the
stored code, and the name is left alone.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

from skorch import NeuralNet

from .._utils import code_pickles
from .._utils.introspection import is_called_by
from .._utils.types import Params
from .fingerprint import fingerprint

PYTHON = "{}.{}".format(*sys.version_info)
#: The attribute in which a net that is being loaded finds its `Replacements`.
REPLACEMENTS = "_stored_definitions"

#: The stored function or class, by the id of the one that has taken its name.
Replacements = dict[int, object]

#: What earlier pickles have defined, by name: its code and the object.
_loaded_earlier: dict[str, tuple[bytes, object]] = {}
#: What this process has stored, by the hash of its code. Loading a class that is still alive would
#: overwrite its methods, so it is taken from here.
_dumped_here: dict[bytes, object] = {}


def definitions(
    state: object, model_state: object, data: code_pickles.TrainingData
) -> Params | None:
    """Return the code of each name in `__main__` that a pickle of `state` refers to, if any.

    `model_state` is the part that the fitted model computes with, whose code keeps its data.
    """
    if is_called_by("cloudpickle"):
        return None  # It stores such code by itself, as for the workers of a search.
    names = _names_in(state)
    of_model = _names_in(model_state) if names else {}
    data = replace(data, takes_large=True)
    codes = {}
    for name, obj in names.items():
        with suppress(Exception):  # It still loads wherever the name is defined.
            codes[name] = code_pickles.dumps(obj, None if name in of_model else data)
            _dumped_here[_digest(codes[name])] = obj
    return {"python": PYTHON, "codes": codes} if codes else None


def define(stored: Params) -> Callable[[type], object]:
    """Define the missing names, and return the function that makes an empty net of a class."""
    main = vars(sys.modules["__main__"])
    can_read = stored["python"] == PYTHON
    replacements: Replacements = {}
    for name, code in stored["codes"].items():
        known_code, known = _loaded_earlier.get(name, (None, None))
        is_the_scripts_own = name in main and main[name] is not known
        if is_the_scripts_own:
            if can_read:
                replacements |= _replacement(main[name], code)
        elif name not in main or code != known_code:
            if not can_read:
                raise pickle.UnpicklingError(
                    f"The net needs {name!r} from the script or notebook that stored it, whose "
                    f"code only Python {stored['python']} can read. Define or import it before "
                    "loading."
                )
            main[name] = code_pickles.loads(code)
            _loaded_earlier[name] = code, main[name]
    return partial(_empty_net, replacements)


def _replacement(own: object, code: bytes) -> Replacements:
    """Return the stored definition in place of the script's own, if they differ."""
    stored = _dumped_here.get(_digest(code)) or code_pickles.loads(code)
    is_same = stored is own or _behaviour(stored) == _behaviour(own)
    return {} if is_same else {id(own): stored}


def _behaviour(code: object) -> str:
    """Hash code with the constants that it uses. For a layer, arrays count as well."""
    is_layer = code_pickles.is_model(code)

    def simplify(value: object) -> object:
        return [value.shape] if isinstance(value, code_pickles.LeftOut) else value

    return fingerprint(code, simplify, follow_mutable=is_layer, follow_hidden=False)


def _empty_net(replacements: Replacements, cls: type) -> object:
    stored_class: Any = replacements.get(id(cls), cls)
    net = object.__new__(stored_class)
    vars(net)[REPLACEMENTS] = replacements
    return net


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest()


@dataclass
class Prelude:
    """Stands in a pickle for the function that makes the net, which is the first thing loaded."""

    define: Callable[[Params], object]
    definitions: Params

    def __call__(self, cls: type) -> object:
        return object.__new__(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.define, (self.definitions,)


def _names_in(state: object) -> Params:
    finder = _Finder()
    with suppress(Exception):  # The real pickler may manage, and else reports it.
        finder.dump(state)
    return finder.found


class _Finder(pickle.Pickler):
    """Pickles into nothing, to find the names in `__main__` that an object refers to."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=id), 5, buffer_callback=lambda _: None)
        self.found: Params = {}

    def reducer_override(self, obj: object) -> Any:
        is_code = isinstance(obj, type | FunctionType)
        if isinstance(obj, type | FunctionType) and obj.__module__ == "__main__":
            name = obj.__qualname__.partition(".")[0]
            if "<" not in obj.__qualname__ and hasattr(sys.modules["__main__"], name):
                self.found[name] = getattr(sys.modules["__main__"], name)
        is_skipped = isinstance(obj, NeuralNet) or (is_code and obj is not int)
        return (int, ()) if is_skipped else NotImplemented  # Another net has its own prelude.
