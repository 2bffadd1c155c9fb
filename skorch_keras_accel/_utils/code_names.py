"""The names that a function's code uses, and what they refer to at this moment."""

import builtins
import dis
import functools
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

#: Marks a module that a function imports in its body, as in "import numpy".
IMPORT = "import "


class GlobalUse(NamedTuple):
    """One use of a global. `is_size_only` holds for `X.shape`, `X.ndim` and `len(X)`."""

    value: object
    is_size_only: bool


class _Load(NamedTuple):
    """An instruction that loads a global or a closure variable."""

    name: str
    is_global: bool
    is_size_only: bool


def closure_of(function: FunctionType) -> dict[str, object]:
    """Return the values of a function's closure variables, by name. An unassigned one is None."""
    return dict.fromkeys(function.__code__.co_freevars) | _assigned_closure(function)


def _assigned_closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has not been assigned yet.
            values[name] = cell.cell_contents
    return values


def variables_of(function: FunctionType) -> dict[str, object]:
    """Like `bindings_of`, but follow no attributes, as in `{"np": ...}`."""
    closure = closure_of(function)
    variables = dict(closure)
    for name in _nonlocal_names(function.__code__, frozenset(closure)):
        variable = name if name.startswith(IMPORT) else name.partition(".")[0]
        variables[variable] = _look_up(variable, function, closure)
    return variables


def dotted_names(function: FunctionType) -> tuple[str, ...]:
    """Return each non-local name in a function with the attributes read from it, as in "X.max"."""
    return _nonlocal_names(function.__code__, frozenset(function.__code__.co_freevars))


def bindings_of(function: FunctionType) -> dict[str, object]:
    """Return the value of each non-local name in a function, as in `{"np.random.rand": ...}`."""
    closure = closure_of(function)
    names = _nonlocal_names(function.__code__, frozenset(closure))
    return closure | {name: _look_up(name, function, closure) for name in names}


def values_read_by(function: FunctionType) -> list[object]:
    """Return the values of a function's closure variables, then that of a global for each read.

    This list is in the hashes that name checkpoints, so its order and its repeats must not change.
    """
    names = [load.name for load in _loads_in(function.__code__) if load.is_global]
    in_globals = [function.__globals__.get(name) for name in names]
    return [*_assigned_closure(function).values(), *in_globals]


def uses_of_globals(function: FunctionType) -> Iterator[GlobalUse]:
    """Yield each use of a global or a closure variable in a function and those nested in it."""
    closure = _assigned_closure(function)
    for load in _loads_in(function.__code__):
        scope = function.__globals__ if load.is_global else closure
        if load.name in scope:
            yield GlobalUse(scope[load.name], is_size_only=load.is_size_only)


@functools.lru_cache(maxsize=1024)
def mentioned_names(code: CodeType) -> frozenset[str]:
    """Return the globals, attributes and strings in some code: all that it may look up by name."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, CodeType):
            names.update(mentioned_names(constant))
    return frozenset(names)


def _look_up(name: str, function: FunctionType, closure: dict[str, object]) -> object:
    """Resolve a name from `_nonlocal_names`. Only the attributes of modules are followed."""
    if name.startswith(IMPORT):
        package = function.__globals__.get("__package__")
        module_name = importlib.util.resolve_name(name.removeprefix(IMPORT), package)
        return sys.modules.get(module_name)

    variable, *attributes = name.split(".")
    if variable in closure:
        value = closure[variable]
    elif variable in function.__globals__:
        value = function.__globals__[variable]
    else:
        value = getattr(builtins, variable, None)

    for attribute in attributes:
        if isinstance(value, ModuleType):
            try:
                value = getattr(value, attribute)
            except (AttributeError, ImportError):  # A lazy module may stand for a missing package.
                value = None
    return value


@functools.lru_cache(maxsize=1024)
def _nonlocal_names(code: CodeType, closure_names: frozenset[str]) -> tuple[str, ...]:
    """Return the globals, closure variables and imports of some code, each once.

    A name comes with the attributes that the code reads from it, as in "np.random.rand".
    """
    instructions = _instructions(code)
    names: list[str] = []
    follows_name = False  # Whether the previous instruction loaded `names[-1]`.
    for position, instruction in enumerate(instructions):
        operation = instruction.opname
        name = instruction.argval
        loads_closure = operation == "LOAD_DEREF" and name in closure_names
        if operation.endswith("_GLOBAL") or loads_closure:
            # In `super(Mine, self)`, the class is that of `self`, which is reached anyway.
            is_argument_of_super = follows_name and names[-1] == "super"
            if not is_argument_of_super:
                names.append(name)
            follows_name = True
        elif follows_name and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1] += "." + name
        else:
            follows_name = False
            if operation == "IMPORT_NAME":
                # Python loads the number of dots of a relative import two instructions earlier.
                n_dots = instructions[position - 2].argval
                names.append(IMPORT + "." * n_dots + name)

    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # A nested function, lambda or comprehension.
            names.extend(_nonlocal_names(constant, closure_names))
    return tuple(dict.fromkeys(names))


def _loads_in(code: CodeType) -> Iterator[_Load]:
    """Yield each load of a global or of a cell, in some code and then in the code nested in it."""
    steps = _instructions(code)
    # Code neither starts nor ends with a load.
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            asks_shape = after.opname == "LOAD_ATTR" and after.argval in ("shape", "ndim")
            asks_length = before.argval == "len" and after.opname in ("PRECALL", "CALL")
            is_global = step.opname == "LOAD_GLOBAL"
            yield _Load(step.argval, is_global=is_global, is_size_only=asks_shape or asks_length)

    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loads_in(constant)


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
