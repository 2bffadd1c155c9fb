"""Distinguishes Ctrl-C from a callback that raises `KeyboardInterrupt` to end its fit."""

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
    # Python's default handler is written in C, so its error does not come from a `raise`.
    last = entries[-1]
    if last.tb_frame.f_code.co_code[last.tb_lasti] != dis.opmap["RAISE_VARARGS"]:
        return True
    frames = [each.tb_frame for each in entries]
    if any(map(_is_handler, frames[1:], frames)):
        return True
    # A callback may have caught the signal's error to clean up, and then raised another.
    earlier = error.__context__
    is_same_fit = earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame in frames
    return bool(is_same_fit) and isinstance(earlier, KeyboardInterrupt) and is_from_signal(earlier)


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """Tell whether a frame is a signal handler's.

    It is if its function is registered as one, or if it was passed the frame that it interrupted.
    """
    handlers = map(signal.getsignal, signal.valid_signals())
    if any(getattr(each, "__code__", None) is frame.f_code for each in handlers):
        return True
    values = frame.f_locals.values()
    arguments = (item for each in values for item in (each if type(each) is tuple else [each]))
    return any(each is caller for each in arguments)
