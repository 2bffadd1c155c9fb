"""Tells Ctrl-C from a callback that raises `KeyboardInterrupt` to end its fit."""

import dis
import signal
from types import FrameType, TracebackType


def is_from_signal(error: BaseException) -> bool:
    """Tell whether a signal has caused an error, directly or through code that has handled it."""
    entries: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    # Python's default handler is written in C, and so strikes at some other instruction.
    last = entries[-1]
    if last.tb_frame.f_code.co_code[last.tb_lasti] != dis.opmap["RAISE_VARARGS"]:
        return True
    frames = [each.tb_frame for each in entries]
    if any(map(_is_handler, frames[1:], frames)):
        return True
    # A callback may have caught it to clean up, and raised another.
    earlier = error.__context__
    is_same_fit = earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame in frames
    return bool(is_same_fit) and isinstance(earlier, KeyboardInterrupt) and is_from_signal(earlier)


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """A signal handler is known by its registration, or by being given the frame it interrupts."""
    handlers = map(signal.getsignal, signal.valid_signals())
    if any(getattr(each, "__code__", None) is frame.f_code for each in handlers):
        return True
    values = frame.f_locals.values()
    arguments = (item for each in values for item in (each if type(each) is tuple else [each]))
    return any(each is caller for each in arguments)
