"""Distinguishes Ctrl-C from a callback that raises `KeyboardInterrupt` to end its fit."""

import dis
import signal
from itertools import pairwise
from types import FrameType, TracebackType


def is_from_signal(error: BaseException) -> bool:
    """Tell whether a signal has caused an error, directly or through code that has handled it."""
    entries = _traceback_entries(error)

    # Python's default handler is written in C, so its error does not come from a `raise`.
    if not _is_at_raise_statement(entries[-1]):
        return True

    frames = [entry.tb_frame for entry in entries]
    if any(_is_signal_handler(frame, caller=caller) for caller, frame in pairwise(frames)):
        return True

    # A callback may have caught the signal's error to clean up, and then raised another.
    earlier = error.__context__
    if not isinstance(earlier, KeyboardInterrupt) or earlier.__traceback__ is None:
        return False
    was_caught_in_this_fit = earlier.__traceback__.tb_frame in frames
    return was_caught_in_this_fit and is_from_signal(earlier)


def _traceback_entries(error: BaseException) -> list[TracebackType]:
    """Return the entries of a traceback, from where the error was caught to where it arose."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_at_raise_statement(entry: TracebackType) -> bool:
    opcode = entry.tb_frame.f_code.co_code[entry.tb_lasti]
    return opcode == dis.opmap["RAISE_VARARGS"]


def _is_signal_handler(frame: FrameType, *, caller: FrameType) -> bool:
    """Tell whether a frame is a signal handler's.

    It is if its function is registered as one, or if it was passed the frame that it interrupted.
    """
    for signal_number in signal.valid_signals():
        handler = signal.getsignal(signal_number)
        if getattr(handler, "__code__", None) is frame.f_code:
            return True

    for value in frame.f_locals.values():
        arguments = value if type(value) is tuple else [value]  # A handler may take `*args`.
        if any(argument is caller for argument in arguments):
            return True
    return False
