"""The names that a function's code uses, and what they refer to at this moment."""

import builtins
import dis
import functools
import importlib.util
import sys
from types import CodeType, FunctionType, ModuleType

#: Marks a module that a function imports in its body, as in "import numpy".
IMPORT = "import "


def closure_of(function: FunctionType) -> dict[str, object]:
    """Return the values of a function's closure variables, by name."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # The variable has not been assigned yet.
            values[name] = None
    return values


def bindings_of(function: FunctionType) -> dict[str, object]:
    """Return the value of each non-local name in a function, as in `{"np.random.rand": ...}`."""
    closure = closure_of(function)
    names = _nonlocal_names(function.__code__, frozenset(closure))
    return closure | {name: _look_up(name, function, closure) for name in names}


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
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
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
