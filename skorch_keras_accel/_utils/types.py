"""Names for the kinds of data that pass through a net."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")

#: One value, or one for each input or output of a model that has several.
Nested: TypeAlias = T | Mapping[str, T] | Sequence[T]
Arrays: TypeAlias = Nested[np.ndarray]
NestedTensors: TypeAlias = Nested[torch.Tensor]
#: Data as the user gives it. Tables and sparse matrices count as array-like.
Data: TypeAlias = ArrayLike | Mapping[str, ArrayLike] | Dataset[Any] | DataLoader[Any]
AnyDataset: TypeAlias = Dataset[Any]
#: The training and the validation dataset.
Split: TypeAlias = tuple[AnyDataset, AnyDataset | None]
Device = str | torch.device
File: TypeAlias = str | os.PathLike[str] | IO[Any]
Tensors = list[torch.Tensor]
#: Keyword arguments, or a net's parameters, by name.
Params = dict[str, Any]
#: A build function or Model subclass, and the arguments that it was called with.
Recipe = tuple[Callable[..., Any], Params]
#: What a step method returns: "loss", "y_pred", and whatever else callbacks are to get.
Step = dict[str, Any]
StepFunction = Callable[..., Step]
