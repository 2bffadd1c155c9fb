"""Private API of torch's autograd engine."""

from collections.abc import Callable

import torch


def is_in_backward() -> bool:
    """Tell whether this thread runs a backward pass, as it does when a checkpoint recomputes."""
    return torch._C._current_graph_task_id() != -1


def call_after_backward(function: Callable[[], None]) -> None:
    """Have the backward pass that is in progress call a function as it ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)
