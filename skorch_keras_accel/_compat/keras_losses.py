"""Private API of Keras: the tensors that layers give to `add_loss` during a call."""

import keras
import torch


def own_losses(layer: keras.Layer) -> list[torch.Tensor]:
    """Return the very list that a layer's `add_loss` appends to, and that a new call empties."""
    return layer._losses
