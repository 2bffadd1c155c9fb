"""The names that a function's code uses, and what they refer to at this moment."""

import builtins
import dis
import functools
import importlib.util
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

IMPORT = "import "


def closure_of(function: FunctionType) -> dict[str, object]:
    """Return the values of a function's closure variables, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            found[name] = None
    return found


def bindings_of(function: FunctionType) -> dict[str, object]:
    """Return the value of each non-local name in a function, as in `{"np.random.rand": ...}`."""
    closure = closure_of(function)
    names = _nonlocal_names(function.__code__, frozenset(closure))
    return closure | {name: _look_up(name, function, closure) for name in names}


@functools.lru_cache(maxsize=1024)
def mentioned_names(code: CodeType) -> frozenset[str]:
    """Return the globals, attributes and strings in some code: all that it may look up by name."""
    strings = (each for each in code.co_consts if isinstance(each, str))
    return frozenset(code.co_names).union(strings, *map(mentioned_names, _nested_code(code)))


def _look_up(name: str, function: FunctionType, closure: dict[str, object]) -> object:
    """Resolve a name from `_nonlocal_names`. Only the attributes of modules are followed."""
    if name.startswith(IMPORT):
        package = function.__globals__.get("__package__")
        return sys.modules.get(importlib.util.resolve_name(name.removeprefix(IMPORT), package))
    first, *attributes = name.split(".")
    if first in closure:
        value = closure[first]
    else:
        value = function.__globals__.get(first, getattr(builtins, first, None))
    for attribute in attributes:
        if isinstance(value, ModuleType):
            try:
                value = getattr(value, attribute)
            except (AttributeError, ImportError):  # A lazy module may stand for a missing package.
                value = None
    return value


@functools.lru_cache(maxsize=1024)
def _nonlocal_names(code: CodeType, closure: frozenset[str]) -> tuple[str, ...]:
    """Return the globals, closure variables and imports of some code, with their attributes."""
    names: list[str] = []
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    in_chain = False
    for position, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        if operation.endswith("_GLOBAL") or (operation == "LOAD_DEREF" and name in closure):
            # In `super(Mine, self)`, the class is that of `self`, which is reached anyway.
            if not (in_chain and names[-1] == "super"):
                names.append(name)
            in_chain = True
        elif in_chain and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1] += "." + name
        else:
            in_chain = False
            if operation == "IMPORT_NAME":
                level = instructions[position - 2].argval  # The dots of a relative import.
                names.append(IMPORT + "." * level + name)
    for inner in _nested_code(code):
        names += _nonlocal_names(inner, closure)
    return tuple(dict.fromkeys(names))


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    return (each for each in code.co_consts if isinstance(each, CodeType))
