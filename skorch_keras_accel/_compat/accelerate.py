"""Private API of accelerate."""

import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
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
        is_ours = not PartialState._shared_state
        state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"))
        # All instances share one dict, which a reset would empty. This instance gets a copy.
        state.__dict__ = dict(vars(state))
        if is_ours and not _has_group():
            PartialState._reset_state()
    return state


def default_device() -> torch.device:
    """Return the device that accelerate would choose, without creating its state.

    Creating the state would wait for the other processes of a launcher, and start `nvidia-smi`.
    """
    chosen = PartialState._shared_state.get("device") or os.getenv("ACCELERATE_TORCH_DEVICE")
    if chosen:
        return torch.device(chosen)
    if "torch_xla" in sys.modules:  # XLA's devices are unknown to `torch.accelerator`.
        return process_state().device

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    if launched_processes() == 1:
        return device
    index = get_int_from_env(["LOCAL_RANK"], 0) % torch.accelerator.device_count()
    return torch.device(device.type, index)


@contextmanager
def reporting_skipped_step(accelerator: Accelerator) -> Iterator[None]:
    """In a block, make `accelerator.optimizer_step_was_skipped` true."""
    # That property asks the prepared optimizers, so a stand-in joins them.
    skipped = SimpleNamespace(step_was_skipped=True, state_dict=dict, optimizer=None)
    accelerator._optimizers.append(skipped)
    try:
        yield
    finally:
        accelerator._optimizers[:] = [
            optimizer for optimizer in accelerator._optimizers if optimizer is not skipped
        ]


@contextmanager
def forgetting_prepared(accelerator: Accelerator) -> Iterator[None]:
    """After a block, drop what it has prepared. `free_memory` would drop the user's objects too."""
    models = accelerator._models
    optimizers = accelerator._optimizers
    n_models = len(models)
    n_optimizers = len(optimizers)
    earlier_engine = getattr(accelerator, "deepspeed_engine_wrapped", None)

    accelerator.deepspeed_engine_wrapped = None
    try:
        yield
    finally:
        del models[n_models:]
        del optimizers[n_optimizers:]
        if accelerator.deepspeed_engine_wrapped is not None:
            accelerator.deepspeed_engine_wrapped.engine.destroy()
        accelerator.deepspeed_engine_wrapped = earlier_engine


def is_registered(accelerator: Accelerator, obj: object) -> bool:
    """Tell whether an object was given to `register_for_checkpointing`."""
    return any(registered is obj for registered in accelerator._custom_objects)


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def accelerator_in_backward() -> Accelerator | None:
    """Return the accelerator whose `backward` has led to the current call, if any.

    Only the call stack tells `accelerator.backward(loss)` from `loss.backward()`.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Accelerator.backward.__code__:
            return frame.f_locals["self"]
    return None
