"""`Feeder`: converts the arrays that a `Reader` yields to batches of tensors for one model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import torch

from .._keras import losses, probe
from .._targets import Labels, Targets
from .._utils.types import AnyDataset, Arrays
from . import arrays, datasets, rounding
from .arrays import leaves, map_arrays
from .inputs import InputSpec
from .loading import Batch, Loader, to_tensor
from .reader import TARGETS, WEIGHTS, Convert, Purpose, Reader
from .replacements import with_gradients

#: Returns the class weight of each of some labels.
WeighLabels = Callable[[np.ndarray], np.ndarray]
#: Makes a `WeighLabels` from the labels and sample weights of all training rows.
ClassWeighting = Callable[[np.ndarray, np.ndarray | None], WeighLabels]


@dataclass
class Feeder:
    """Makes batches of tensors for one built model, with encoded targets and rescaled weights."""

    reader: Reader
    module: Any
    criterion: Any
    inputs: InputSpec
    targets: Targets
    device: torch.device
    class_weighting: ClassWeighting | None

    # Whole datasets

    def loader(
        self,
        dataset: AnyDataset,
        rows_for_weight_mean: AnyDataset,
        training: bool,
        is_constant: bool,
    ) -> Loader:
        """Return the batches of a dataset, with weights that are rescaled to a mean of 1.

        `rows_for_weight_mean` is the dataset itself, or its start if it may be endless.
        """
        convert = self._converter(rows_for_weight_mean, training=training)
        if rows_for_weight_mean is not dataset:
            convert = partial(self._check_and_convert, convert)
        return self.reader.loader(
            dataset,
            Purpose.TRAIN if training else Purpose.VALID,
            convert,
            output_width=self.targets.output_width(),
            device=self.device,
            is_constant=is_constant,
        )

    def prediction_loader(self, dataset: AnyDataset) -> Loader:
        """Return batches of the features of all rows, in order."""
        return self.reader.loader(dataset, Purpose.PREDICT, lambda x, y, weight: self.features(x))

    def _converter(self, dataset: AnyDataset, training: bool) -> Convert:
        """Return a function like `batch` that also applies class weights and rescales weights."""
        all_weights = self.reader.column(dataset, WEIGHTS)
        for array in leaves(all_weights):
            arrays.check_weights(array, array.shape)

        all_labels = None
        weigh_labels = None
        if training and self.class_weighting is not None:
            all_labels = self.reader.column(dataset, TARGETS)
            weigh_labels = self.class_weighting(all_labels, all_weights)
        if all_weights is None and weigh_labels is None:
            return self.batch

        all_combined = _combined_weights(weigh_labels, all_labels, all_weights)
        means = map_arrays(partial(_mean_weight, training=training), all_combined)

        def weighted_batch(x: Arrays, y: Any, weight: Any) -> Batch:
            combined = _combined_weights(weigh_labels, y, weight)
            return self.batch(x, y, map_arrays(_rescaled, combined, means))

        return weighted_batch

    def _check_and_convert(self, convert: Convert, x: Arrays, y: Any, weight: Any) -> Batch:
        """Convert rows that could not be checked in advance. Encoding refuses an unknown label."""
        for array in leaves(weight):
            arrays.check_weights(array, array.shape)
        if isinstance(self.targets, Labels) and self.targets.indicator_dtype is not None:
            self.targets.check(y)
        return convert(x, y, weight)

    # Single batches

    def features(self, x: Arrays) -> Batch:
        """Return a batch that has features only."""
        return Batch(self._inputs(x), None)

    def target(self, x: Arrays | None, y: Arrays | None) -> Any:
        """Return what the loss compares the output with, given y in the user's own labels."""
        return encoded_target(self.targets, self.inputs, self.device, x, y)

    def batch(self, x: Arrays, y: Arrays | None, weight: Any) -> Batch:
        """Return a batch with all that the loss needs. The weights are not rescaled."""
        inputs = self._inputs(x)
        if y is None and self.targets.needs_y:
            # The rows are to be predicted. As in skorch, zeros stand for the missing y.
            n_rows = len(leaves(x)[0])
            return Batch(inputs, np.zeros((n_rows, 1), np.float32))

        target = self.target(x, y)
        if isinstance(weight, dict):
            weight = self.targets.weights_by_output(weight)
        if isinstance(weight, np.ndarray) and (weight.ndim > 1 or self.targets.has_inner_axes()):
            weight = self._aligned_with_loss(weight, inputs=inputs, target=target)
        return Batch(inputs, y, target, self._weight_tensors(weight))

    def convert_foreign_batch(self, batch: Any, training: bool) -> Batch:
        """Convert a batch that has not come from `loader`, such as a tuple of arrays."""
        if training and self.class_weighting is not None:
            raise ValueError(
                "class_weight is rescaled over all training rows, so it cannot be applied to a "
                "batch that does not come from the net's get_iterator. Take the batches from "
                "there, or give each as (x, y, sample_weight) and set class_weight=None."
            )

        x, y, weight = next(datasets.unpack([batch], dataset=None))
        converted = self.features(x) if len(batch) == 1 else self.batch(x, y, weight)

        given = [*batch, None, None] if isinstance(batch, tuple | list) else [batch, None, None]
        return Batch(
            with_gradients(converted[0], given[0], "x"),
            converted[1],
            target=with_gradients(converted.target, given[1], "y"),
            weight=with_gradients(converted.weight, given[2], "sample_weight"),
        )

    def _aligned_with_loss(self, weight: np.ndarray, inputs: Any, target: Any) -> np.ndarray:
        """Give weights as many axes as the loss has before it is averaged.

        Keras would otherwise line the weights up with the last axis of a sequence's loss.
        """
        rank = self._rank_of_loss(inputs, target)
        if rank is not None and weight.ndim > max(rank, 1):
            raise ValueError(
                f"The weights have {weight.ndim} axes, but the loss has {rank} before it is "
                "averaged. Give one weight for each row, or y a last axis of size 1."
            )
        return arrays.broadcastable(weight, rank or 1)

    def _rank_of_loss(self, inputs: Any, target: Any) -> int | None:
        """Return the number of axes of the loss before it is averaged; None for a torch loss."""
        # The cross-entropy reduces the axis of classes. To find that out by a call would cost a
        # language model a second forward pass for each batch.
        output = self.targets.output
        is_crossentropy = type(self.criterion) is keras.losses.SparseCategoricalCrossentropy
        if is_crossentropy and isinstance(output, np.ndarray):
            return output.ndim - 1

        n_rows = probe.n_rows(self.module)
        few_inputs, few_targets = map_arrays(lambda tensor: tensor[:n_rows], [inputs, target])
        return losses.unreduced_rank(self.module, self.criterion, few_inputs, few_targets)

    def _inputs(self, x: Arrays) -> Any:
        rounding.check_ids(self.inputs, self.module, x)
        return self.inputs.to_tensors(x, self.device)

    def _weight_tensors(self, weights: Arrays | None) -> Any:
        dtype = self.inputs.float_dtype
        return map_arrays(
            lambda array: to_tensor(array, dtype, self.device, as_float=True), weights
        )


def encoded_target(
    targets: Targets, inputs: InputSpec, device: torch.device, x: Arrays | None, y: Arrays | None
) -> Any:
    """Return the tensors that the loss gets for y."""
    as_tensor = partial(to_tensor, float_dtype=inputs.float_dtype, device=device)
    return map_arrays(as_tensor, targets.encode(x, y))


def _combined_weights(weigh_labels: WeighLabels | None, y: Any, sample_weight: Any) -> Any:
    """Return the product of class weights and sample weights, of which either may be missing."""
    if weigh_labels is None:
        return sample_weight

    class_weight = weigh_labels(y)
    if sample_weight is None:
        return class_weight
    return class_weight * arrays.broadcastable(sample_weight, class_weight.ndim)


def _mean_weight(weights: np.ndarray, training: bool) -> float:
    mean = np.nanmean(weights, dtype=float)
    if mean == 0:
        part = "training" if training else "validation"
        raise ValueError(f"The weights of the {part} rows are all zero. Make some positive.")
    return mean


def _rescaled(weights: np.ndarray, mean: float) -> np.ndarray:
    return np.nan_to_num(weights / mean)
