"""Tells `accelerator.backward(loss)` from `loss.backward()`, which only the call stack can do."""

import traceback

from accelerate import Accelerator


def accelerator_in_backward() -> Accelerator | None:
    """Return the accelerator whose `backward` has led to the current call, if any."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Accelerator.backward.__code__:
            return frame.f_locals["self"]
    return None
