"""`FitSetup`: what an engine or a strategy is given to work with."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from skorch import NeuralNet

from .._callbacks.hooks import Hooks
from .adapter import ModelAdapter
from .precision import Precision
from .progress import Progress

Adapter = TypeVar("Adapter", bound=ModelAdapter, covariant=True)


@dataclass(frozen=True)
class FitSetup(Generic[Adapter]):
    """The settings of one fit, which stay as they are, and the record of its progress.

    Attributes
    ----------
    accumulation
        How many batches make one update.
    """

    adapter: Adapter
    precision: Precision
    accumulation: int
    hooks: Hooks
    progress: Progress

    @property
    def net(self) -> NeuralNet:
        return self.adapter.net

    @property
    def device(self) -> torch.device:
        return self.precision.device

    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradient of a loss that is already weighted by its share."""
        window = self.progress.window
        if window is None or window.sync is None:
            self.precision.backward(loss)
        else:
            window.sync.backward(loss, self.precision.backward)
