"""Replays a step and its update as one CUDA graph, which spares the launch of each kernel."""

from collections.abc import Callable

import torch
from torch import fx

from .._compat.keras import seeded_generator
from .._compat.torch import foreach_copy_
from .._utils.types import Tensors

#: This code has not run on a GPU, so only `make test-gpu` and `make bench` switch it on.
ENABLED = False


def applies(graph: fx.Graph, device: torch.device) -> bool:
    """Tell whether a recorded step can be captured: all of it must be work for the one GPU."""
    if not (ENABLED and can_capture(device)):
        return False
    for node in graph.nodes:
        is_elsewhere = node.meta.get("device", device) != device
        if is_elsewhere or node.target is seeded_generator:
            return False
    return True


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Return a function that launches the kernels of `work`. They do not run now."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            work()
    return graph.replay


class GraphedStep:
    """Stands in for a step that changes the same tensors on each call, on inputs of one shape."""

    def __init__(self, step: Callable[..., Tensors]) -> None:
        self.step = step
        self.launch: Callable[[], None] | None = None

    def __call__(self, *inputs: torch.Tensor) -> Tensors:
        if self.launch is not None:
            foreach_copy_(self.inputs, inputs)
            self.launch()
            return [each.clone() for each in self.results]
        results = self.step(*inputs)  # A plain call lets CUDA's libraries set themselves up.
        self.inputs: Tensors = [each.clone() for each in inputs]
        self.results: Tensors = [torch.empty_like(each) for each in results]
        self.launch = capture(self._work, inputs[0].device)
        return results

    def _work(self) -> None:
        foreach_copy_(self.results, self.step(*self.inputs))
