"""Private API of accelerate."""

import threading

import torch
from accelerate import PartialState

_lock = threading.Lock()


def default_device() -> torch.device:
    """Return the device that accelerate would choose.

    A `PartialState` that we create and leave behind would make a later `Accelerator(cpu=True)`
    fail, so it is removed again. One that others created is never touched.
    """
    with _lock:
        ours = not PartialState._shared_state
        device = PartialState().device
        if ours and not torch.distributed.is_initialized():
            PartialState._reset_state()
    return device
