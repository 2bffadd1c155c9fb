"""`Targets`: what a net asks of its y, whether that holds labels or numbers."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
import torch

from .._data import leaves
from .._utils.types import NestedTensors

#: The target, the model's output and the sample weights of a batch.
LossArguments = tuple[Any, Any, Any]


class Targets:
    """Converts the user's y into the target of the loss, and the model's output back.

    Subclasses are dataclasses of plain data, because they are stored with the net. The methods
    come in the order in which a first fit needs them.
    """

    #: Arrays with no rows that are shaped like the model's output, in the subclasses whose output
    #: may be more than a table.
    output: Any = None
    #: Whether rows without a y can only be predicted, and not trained on.
    needs_y = False

    # Building the model

    def shapes(self) -> dict[str, Any]:
        """Return the sizes that a build function may ask for, such as `n_outputs`."""
        raise NotImplementedError

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        """Record what a new model returns for `x`, and raise if that cannot match the targets."""
        raise NotImplementedError

    def keep_on_next_bind(self) -> None:
        """Make the next `bind` keep what is known, as its model is about to get stored weights."""

    def output_width(self) -> int:
        """Return the number of values in one row of the model's output."""
        return sum(math.prod(output.shape[1:]) for output in leaves(self.output))

    def has_inner_axes(self) -> bool:
        """Tell whether a loss may have more values than one for each row."""
        return any(output.ndim > 2 for output in leaves(self.output))

    # Choosing the loss and the metrics

    def default_loss(self, dtype: str) -> keras.Loss | None:
        """Return the loss to use when the user has set none, if there is one."""
        return None

    def adapt(self, criterion: object) -> None:
        """Choose the form of target that a criterion needs, and raise if it does not fit."""

    def adapt_to_metrics(self, given: object) -> None:
        """Choose the form of target that the metrics need, and raise if they do not fit."""

    # Reading y

    def check(self, y: np.ndarray) -> None:
        """Raise for targets that the model was not built for."""

    def encode(self, x: Any, y: Any) -> Any:
        """Return the arrays that the loss compares the output with."""
        raise NotImplementedError

    def weights_by_output(self, weights: dict[str, np.ndarray]) -> Any:
        """Take sample weights by the names of outputs, and nest them like the model's output."""
        if len(weights) > 1:
            raise ValueError(
                f"sample_weight has the keys {list(weights)}, but the model has one output. Pass "
                "one array."
            )
        return next(iter(weights.values()))

    # Running a batch

    def counted_mask(self, target: Any) -> torch.Tensor | None:
        """Return which rows or positions of a target count, or None if all do."""
        return None

    def for_loss(self, target: Any, y_pred: Any, weight: Any, is_torch: bool) -> LossArguments:
        """Return target, output and sample weights as a Keras or a torch loss takes them."""
        return target, y_pred, weight

    def for_metrics(self, target: Any, y_pred: Any, weight: Any) -> LossArguments:
        """Convert the arguments of the loss into the form that the metrics have in common."""
        return target, y_pred, weight

    def metric_argument_scope(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        """Within this block, give each compiled metric the arguments that it is defined on.

        `converted` tells whether the caller has already passed them through `for_metrics`.
        """
        return nullcontext()
