"""Makes skorch's `save_params` and `load_params` succeed as a whole, or change nothing."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .._compat.torch import tree_map_only
from .._utils import disk
from .._utils.files import replacing
from .._utils.types import Params

Stateful = torch.nn.Module | torch.optim.Optimizer


@contextmanager
def drafts(files: Params) -> Iterator[Params]:
    """Yield a draft for each path among the files. They replace those if the block succeeds."""
    with ExitStack() as stack:
        drafted = dict(files)
        for name, file in files.items():
            if isinstance(file, str | os.PathLike):
                drafted[name] = stack.enter_context(replacing(file))
        yield drafted


@contextmanager
def loading() -> Iterator[ExitStack]:
    """Span `load_params`, and yield what `back_up` adds to. If the block fails, that is undone."""
    with ExitStack() as undo:
        try:
            yield undo
        except (json.JSONDecodeError, UnicodeDecodeError, EOFError) as error:
            raise ValueError(
                f"One of the files is cut short, damaged, or not from save_params: {error!r}."
            ) from error
        undo.pop_all()


def back_up(part: Stateful, undo: ExitStack) -> None:
    """Copy the state of a part that is about to be loaded."""
    backup = tree_map_only(torch.Tensor, _copied, part.state_dict())
    undo.callback(part.load_state_dict, backup)


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if torch.nn.parameter.is_lazy(tensor) else disk.cpu_copy(tensor)
