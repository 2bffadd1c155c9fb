"""Makes skorch's `save_params` and `load_params` succeed as a whole, or change nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from skorch import NeuralNet

from .._compat.torch import tree_map_only
from .._fit.progress import NetState
from .._utils.files import replacing
from .._utils.types import Params

Stateful = torch.nn.Module | torch.optim.Optimizer


@contextmanager
def drafts(files: Params) -> Iterator[Params]:
    """Yield a draft for each path among the files. They replace those if the block succeeds."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(replacing(f)) if isinstance(f, str | os.PathLike) else f
            for name, f in files.items()
        }


@contextmanager
def loading(net: NeuralNet, state: NetState) -> Iterator[None]:
    """Span `load_params`. If it fails, each part that went through `backed_up` is restored."""
    device, net.device = net.device, net.device or "cpu"  # skorch cannot load to the device None.
    with ExitStack() as state.undo_loading:
        try:
            yield
        except (json.JSONDecodeError, UnicodeDecodeError, EOFError) as error:
            raise ValueError(
                f"One of the files is cut short, damaged, or not from save_params: {error!r}."
            ) from error
        state.undo_loading.pop_all()
    state.undo_loading, net.device = None, device and net.device


def backed_up(part: Stateful, state: NetState) -> Stateful:
    """Return a part. If it is about to be loaded, first copy its state for `loading`."""
    if state.undo_loading is not None:
        backup = tree_map_only(torch.Tensor, _copied, part.state_dict())
        state.undo_loading.callback(part.load_state_dict, backup)
    return part


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if torch.nn.parameter.is_lazy(tensor) else tensor.detach().to("cpu", copy=True)
