"""Private API of accelerate."""

import threading

import torch
from accelerate import PartialState

_lock = threading.Lock()


def peek_process() -> tuple[torch.device, int]:
    """Return the device that accelerate would choose, and the number of processes.

    A `PartialState` that we create and leave behind would make a later `Accelerator(cpu=True)`
    fail, so it is removed again. One that others created is never touched.
    """
    with _lock:
        ours = not PartialState._shared_state
        state = PartialState()
        device, count = state.device, state.num_processes
        if ours and not torch.distributed.is_initialized():
            PartialState._reset_state()
    return device, count
