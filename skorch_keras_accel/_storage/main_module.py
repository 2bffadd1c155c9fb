"""Stores the functions and classes of a script or a notebook, which another process lacks.

A pickle names them as `__main__.build`, as usual. Ahead of the net it carries their code, in a
`Prelude`. Loading defines the names that the process lacks. Where the process has other code under
a name, the net gets the stored code, and the name is left alone.

cloudpickle's way, the code in place of the name, would be simpler. But only the version of Python
that wrote such a pickle could load it, and a script that loads its own net would get copies of its
classes, and could not fit again with an edited build function.
"""

import dataclasses
import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from skorch import NeuralNet

from .._utils import code_pickles
from .._utils.introspection import is_called_by
from .._utils.types import Params
from .fingerprint import fingerprint

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
#: The attribute in which a net that is being loaded finds its `Replacements`.
REPLACEMENTS = "_stored_definitions"

#: The stored function or class, by the id of the one that has taken its name.
Replacements = dict[int, object]


class _Definition(NamedTuple):
    """A function or class that loading has added to `__main__`, and the code that it came from."""

    obj: object
    code: bytes


#: What earlier pickles have added to `__main__`, by name. A later pickle may replace these.
_loaded_earlier: dict[str, _Definition] = {}
#: What this process has stored, by the hash of its code. cloudpickle overwrites the methods of a
#: class that is still alive when it loads that class, so such a class is taken from here.
_dumped_here: dict[bytes, object] = {}


# Storing


def definitions(
    state: object, model_state: object, data: code_pickles.TrainingData
) -> Params | None:
    """Return the code of each name in `__main__` that a pickle of `state` refers to, if any.

    `model_state` is the part of `state` that the fitted model computes with. Its code is stored
    with all the globals that it reads. Other code is stored without those that may be `data`.
    """
    if is_called_by("cloudpickle"):
        return None  # cloudpickle stores such code by itself, as for the workers of a search.

    objects = _objects_from_main(state)
    if not objects:
        return None
    objects_of_model = _objects_from_main(model_state)
    data = dataclasses.replace(data, includes_large_arrays=True)

    codes = {}
    for name, obj in objects.items():
        left_out = None if name in objects_of_model else data
        # If the code cannot be stored, the pickle still loads wherever the name is defined.
        with suppress(Exception):
            codes[name] = code_pickles.dumps(obj, left_out)
            _dumped_here[_digest(codes[name])] = obj

    if not codes:
        return None
    return {"python": PYTHON_VERSION, "codes": codes}


@dataclasses.dataclass
class Prelude:
    """Takes the place of the function that creates the net, which a pickle loads first.

    It is stored as the call `define(definitions)`. So that call runs before the pickle looks up
    any name in `__main__`, and its result creates the net.
    """

    define: Callable[[Params], object]
    definitions: Params

    def __call__(self, cls: type) -> object:
        """Create an empty net. `pickle` accepts only a callable in this place."""
        return object.__new__(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.define, (self.definitions,)


def _objects_from_main(state: object) -> Params:
    """Return the top-level objects of `__main__` that a pickle of `state` would name."""
    finder = _MainFinder()
    with suppress(Exception):  # The real pickler may succeed, and otherwise reports the error.
        finder.dump(state)
    return finder.found


class _MainFinder(pickle.Pickler):
    """Pickles an object without keeping the bytes, to find what it refers to in `__main__`."""

    #: A reduction that ends the search at an object, by pickling it as `int()`.
    SKIP = (int, ())

    def __init__(self) -> None:
        # With protocol 5 and a callback for buffers, the data of arrays are not copied.
        super().__init__(code_pickles.NullFile(), protocol=5, buffer_callback=lambda _: None)
        self.found: Params = {}

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, NeuralNet):  # Another net has its own prelude.
            return self.SKIP
        # `int` itself must be pickled as usual, because `SKIP` names it.
        if isinstance(obj, type | FunctionType) and obj is not int:
            self._record(obj)
            return self.SKIP
        return NotImplemented

    def _record(self, code: type | FunctionType) -> None:
        # The name of a lambda has "<lambda>" in it, and that of a local definition "<locals>".
        if code.__module__ != "__main__" or "<" in code.__qualname__:
            return
        main = sys.modules["__main__"]
        top_level_name = code.__qualname__.partition(".")[0]
        if hasattr(main, top_level_name):
            self.found[top_level_name] = getattr(main, top_level_name)


# Loading


def define(stored: Params) -> Callable[[type], object]:
    """Add the missing names of some `definitions` to `__main__`.

    Return the function that creates an empty net of a class.
    """
    main = vars(sys.modules["__main__"])
    can_read_code = stored["python"] == PYTHON_VERSION

    replacements: Replacements = {}
    for name, code in stored["codes"].items():
        present = main.get(name)
        earlier = _loaded_earlier.get(name)
        if earlier is not None and present is earlier.obj:
            if code == earlier.code:  # An earlier pickle has defined the same.
                continue
        elif present is not None:  # The script has its own definition, which keeps the name.
            if can_read_code:
                replacements |= _replacement_for(present, code)
            continue

        if not can_read_code:
            raise pickle.UnpicklingError(
                f"The net needs {name!r} from the script or notebook that stored it, whose "
                f"code only Python {stored['python']} can read. Define or import it before "
                "loading."
            )
        main[name] = code_pickles.loads(code)
        _loaded_earlier[name] = _Definition(main[name], code)

    return partial(_empty_net, replacements)


def _replacement_for(present: object, code: bytes) -> Replacements:
    """Map the script's own definition to the stored one, unless the two behave alike."""
    stored = _dumped_here.get(_digest(code))
    if stored is None:
        stored = code_pickles.loads(code)

    if stored is present or _behaviour_hash(stored) == _behaviour_hash(present):
        return {}
    return {id(present): stored}


def _behaviour_hash(definition: object) -> str:
    """Hash a function or class with the constants that it uses. For a layer, arrays count too."""

    def simplify(value: object) -> object:
        return [value.shape] if isinstance(value, code_pickles.LeftOut) else value

    is_layer = code_pickles.is_model(definition)
    return fingerprint(definition, simplify, follow_mutable=is_layer, follow_hidden=False)


def _empty_net(replacements: Replacements, cls: type) -> object:
    stored_class: Any = replacements.get(id(cls), cls)
    net = object.__new__(stored_class)
    vars(net)[REPLACEMENTS] = replacements
    return net


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code).digest()
