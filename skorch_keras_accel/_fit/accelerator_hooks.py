"""While a net trains, its accelerator's methods and properties answer for it.

The net does not go through `accelerator.prepare`, so the accelerator knows nothing of it unless it
is told. All that is set here is taken back when its block ends.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from accelerate import Accelerator
from skorch import NeuralNet
from torch.amp import GradScaler

from .._compat.accelerate import is_registered, reporting_skipped_step

#: The net's file in the folder of `accelerator.save_state`.
STATE_FILE = "net.safetensors"

#: Fits that share an accelerator may be nested, or take turns, and it calls the hooks of them all.
#: Each thread and each greenlet has its own value: the token of the fit that it is running.
_innermost_fit: ContextVar[object] = ContextVar("innermost_fit")
_NO_SCALER = GradScaler("cpu", enabled=False)


@contextmanager
def in_checkpoints(net: NeuralNet, writes: bool) -> Iterator[None]:
    """In a block, make `accelerator.save_state` and `load_state` include the net."""
    token = object()

    def save(_models: object, _weights: object, folder: str) -> None:
        if _innermost_fit.get(None) is token and writes:
            net.save_state(Path(folder, STATE_FILE))

    def load(_models: object, folder: str) -> None:
        if _innermost_fit.get(None) is not token:
            return
        path = Path(folder, STATE_FILE)
        if path.exists():
            net.load_state(path)
        elif not is_registered(net.accelerator, net):
            message = f"{folder} was saved outside a fit, so it does not restore the net."
            warnings.warn(message, stacklevel=3)

    with ExitStack() as undo:
        if net.accelerator is not None:
            undo.callback(_innermost_fit.reset, _innermost_fit.set(token))
            undo.enter_context(net.accelerator.register_save_state_pre_hook(save))
            undo.enter_context(net.accelerator.register_load_state_pre_hook(load))
        yield


@contextmanager
def in_step(
    accelerator: Accelerator | None, ends_window: bool, *, is_prepared: bool
) -> Iterator[None]:
    """Span a training step, in which the user's code only ever sees unscaled gradients.

    Unless accelerate has prepared the model, the net's own scaler does the scaling. That of the
    accelerator must then not add to it.
    """
    with ExitStack() as undo:
        if accelerator is not None:
            undo.enter_context(_setting(accelerator, "sync_gradients", ends_window))
            if accelerator.scaler is not None and not is_prepared:
                undo.enter_context(_setting(accelerator, "scaler", _NO_SCALER))
        yield


@contextmanager
def after_step(
    accelerator: Accelerator | None, ends_window: bool, *, updated: bool
) -> Iterator[None]:
    """Span the callbacks at the end of a training batch."""
    with ExitStack() as undo:
        if accelerator is not None:
            undo.enter_context(_setting(accelerator, "sync_gradients", ends_window))
            if ends_window and not updated:
                undo.enter_context(reporting_skipped_step(accelerator))
        yield


@contextmanager
def _setting(accelerator: Accelerator, name: str, value: object) -> Iterator[None]:
    before = getattr(accelerator, name)
    setattr(accelerator, name, value)
    try:
        yield
    finally:
        if before is not value:  # Else an outer block, perhaps of another thread, has set it.
            setattr(accelerator, name, before)
