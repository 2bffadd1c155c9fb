"""Finds which entries of an object some code reads, as `args.lr` or `CFG["train"]["lr"]`."""

import dis
from collections.abc import Iterator
from types import CodeType

#: The attributes and keys that code reads in a row. The value at the end may be used in any way.
EntryPath = tuple[str, ...]

LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
#: These instructions only hand a variable on to a nested function.
CELL_OPERATIONS = ("LOAD_CLOSURE", "MAKE_CELL")


def entry_paths(code: CodeType, name: str) -> Iterator[EntryPath]:
    """Yield a path for each use of a name. An empty path means that all of the value may count."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for position, step in enumerate(steps):
        is_use = isinstance(step.argval, str) and step.argval == name
        if is_use and step.opname not in CELL_OPERATIONS:
            yield _path_at(steps, position + 1) if step.opname in LOADS else ()

    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from entry_paths(constant, name)


def _path_at(steps: list[dis.Instruction], position: int) -> EntryPath:
    if position + 1 >= len(steps):
        return ()
    step = steps[position]
    following = steps[position + 1]
    if step.argval == "get" and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        # The key and the default must be constants, so the call is the next other instruction.
        others = (later for later in steps[position + 1 :] if later.opname != "LOAD_CONST")
        has_constant_key = _is_text(following) and next(others).opname in ("PRECALL", "CALL")
        return (following.argval,) if has_constant_key else ()
    if step.opname == "LOAD_ATTR":
        return (step.argval, *_path_at(steps, position + 1))
    if _is_text(step) and (following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"):
        return (step.argval, *_path_at(steps, position + 2))
    return ()


def _is_text(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and isinstance(step.argval, str)
