"""`OutputSpec`: what the flat list of tensors that a recorded step returns consists of."""

from typing import Any, NamedTuple

import keras
import torch

from .._utils.types import Nested, Tensors


class OutputSpec(NamedTuple):
    """Describes what a recorded step returns after its loss: gradients, then the model's output.

    Attributes
    ----------
    trained
        The position among the trained weights that each gradient is for.
    structure
        The nesting of the model's output, or None if it is one tensor.
    """

    trained: list[int]
    structure: object

    @classmethod
    def of(cls, trained: list[int], y_pred: Nested[torch.Tensor]) -> "OutputSpec":
        if not keras.tree.is_nested(y_pred):
            return cls(trained, None)
        return cls(trained, keras.tree.map_structure(lambda _: 0, y_pred))

    def pack(self, tensors: Tensors) -> Any:
        """Nest the tensors of the model's output as the model does."""
        if self.structure is None:
            return tensors[0]
        return keras.tree.pack_sequence_as(self.structure, tensors)
