"""Private API of accelerate."""

import os
import sys
import threading

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import get_int_from_env, parse_flag_from_env

_lock = threading.Lock()


def launched_processes() -> int:
    """Return the number of processes that a launcher has started for this script."""
    if _has_group():
        return dist.get_world_size()
    return get_int_from_env(["WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"], 1)


def process_state() -> PartialState:
    """Return accelerate's `PartialState`. Under a launcher, this joins the process group.

    The state is global. If we created it and left it behind, a later `Accelerator(cpu=True)` would
    fail, so it is reset again. A state that others created is never touched.
    """
    with _lock:
        ours = not PartialState._shared_state
        state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"))
        state.__dict__ = dict(vars(state))
        if ours and not _has_group():
            PartialState._reset_state()
    return state


def default_device() -> torch.device:
    """Return the device that accelerate would choose, without waiting for any other process.

    A machine with only a CPU is answered directly, because creating accelerate's state takes as
    long as predicting a row.
    """
    has_only_cpu = not torch.accelerator.is_available() and "torch_xla" not in sys.modules
    has_state = bool(PartialState._shared_state)
    if has_only_cpu and not has_state and "ACCELERATE_TORCH_DEVICE" not in os.environ:
        return torch.device("cpu")
    if has_state or launched_processes() == 1:
        return process_state().device
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    index = get_int_from_env(["LOCAL_RANK"], 0) % torch.accelerator.device_count()
    return torch.device(found.type, index)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()
