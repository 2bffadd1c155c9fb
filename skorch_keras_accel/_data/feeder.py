"""From any dataset to batches: `Reader` reads its rows as arrays, and `Feeder` converts those."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet
from torch.utils.data import DataLoader, IterableDataset

from .._keras import losses, probe
from .._targets import Targets
from .._utils.checks import check_count
from .._utils.seeding import CPU, without_draw
from .._utils.types import AnyDataset, Arrays, Params
from . import (
    Batch,
    Batched,
    BatchSharder,
    Block,
    Loader,
    Rows,
    arrays,
    datasets,
    leaves,
    loading,
    map_arrays,
    rounding,
    samplers,
    to_tensor,
)
from .inputs import InputSpec
from .resident import Resident

#: The options of `iterator_train` and `iterator_valid` that whole-batch loading covers.
FAST_OPTIONS = {"iterator", "batch_size", "shuffle", "drop_last"}
#: The parts of a block.
FEATURES, TARGETS, WEIGHTS = 0, 1, 2


class Reader:
    """Wherever a method takes `training`, None reads all rows in order, as for a prediction.

    `peers` is a group of processes that all make the same calls, and so can share the reading.
    """

    def __init__(self, net: NeuralNet, in_group: bool, peers: Any) -> None:
        self.net, self.in_group, self.peers = net, in_group, peers

    def first_block(self, dataset: AnyDataset) -> Block:
        if isinstance(dataset, Rows):
            return dataset.block(np.arange(1))
        for block in self._blocks(dataset, None)():
            return block
        raise ValueError("The dataset has no rows.")

    def has_own_targets(self, dataset: AnyDataset, y: object, weight: object, suffix: str) -> bool:
        """Tell whether a dataset gives targets. Refuse any that are passed beside it."""
        if weight is not None:
            raise ValueError(
                f"sample_weight{suffix} cannot be matched to the rows of a dataset. Let the "
                "dataset give (x, y, sample_weight)."
            )
        has_targets = self.first_block(dataset)[TARGETS] is not None
        if y is not None and not has_targets:
            raise ValueError(f"y{suffix} cannot be matched to a dataset. Let it give (x, y).")
        return has_targets

    def column(self, dataset: AnyDataset, index: int) -> Any:
        """Return all `FEATURES`, `TARGETS` or `WEIGHTS` of a dataset; None if it has none."""
        below, rows = datasets.resolve(dataset)
        if isinstance(below, Rows):
            column = (below.X, below.y, below.weight)[index]
            return column if rows is None else datasets.take(column, rows)
        if self.first_block(dataset)[index] is None:
            return None
        peers = self.peers
        own = None if peers is None else datasets.part_of(dataset, peers.rank, peers.size)
        found = [each[index] for each in self._blocks(dataset if own is None else own, None)()]
        if own is not None:
            found = list(chain.from_iterable(peers.exchange("a column of the data", found)))
        return map_arrays(_concatenated, *found)

    def blocks(self, dataset: AnyDataset) -> Iterator[Block]:
        """Yield all batches of a dataset as arrays, in the order of a prediction."""
        return self._blocks(dataset, None)()

    def loader(
        self,
        dataset: Any,
        training: bool | None,
        convert: Callable[..., Batch],
        width: int = 0,
        device: torch.device = CPU,
        is_constant: bool = False,
    ) -> Loader:
        """Return the batches that `convert` makes of features, targets and sample weights.

        `width` is the number of values in a row of the model's output, and so of an encoded target.
        `device` is where a fit trains on them. Arrays that are known to be constant may stay there.
        """
        below, rows = datasets.resolve(dataset)
        options = self._options(dataset, training)
        size, drop_last = options["batch_size"], options.get("drop_last", False)

        def count() -> int:
            whole = len(dataset) / (1 if isinstance(dataset, Batched) else size)
            return math.floor(whole) if drop_last else math.ceil(whole)

        def checked(x: Arrays, *rest: Arrays | None) -> Batch:
            for array in leaves(x):
                arrays.check_finite(array, "X", self.net.allow_nan)
            return convert(x, *rest)

        is_plain = options["iterator"] is DataLoader and options.keys() <= FAST_OPTIONS
        if not (is_plain and isinstance(below, Rows)):
            read = self._blocks(dataset, training)

            def converted(sharder: BatchSharder | None = None) -> Iterator[Batch]:
                return starmap(checked, read(sharder))

            return Loader(converted, count, None, converted)
        on_device = device != CPU
        per_block = loading.batches_per_block(below, size, width, on_device)
        order = loading.Order(
            len(dataset), size, options.get("shuffle", False), drop_last, per_block
        )
        if on_device and is_constant and len(dataset):
            resident = Resident(below, rows, order, convert, device)
            if resident.fits():
                return Loader(resident.blocks, count, size)
        blocks = partial(loading.blocks, below, rows, order, on_device)
        parts = partial(loading.own_batches, below, rows, order, convert)
        return Loader(lambda: starmap(convert, blocks()), count, size, parts)

    def _options(self, dataset: Any, training: bool | None) -> Params:
        net, name = self.net, "iterator_train" if training else "iterator_valid"
        iterator = getattr(net, name)
        options = {"iterator": iterator, "batch_size": net.batch_size, **net.get_params_for(name)}
        if options["batch_size"] == -1:
            options["batch_size"] = 1 if isinstance(dataset, Batched) else max(1, len(dataset))
        check_count(name + "__batch_size", options["batch_size"], 1)
        if training is None:
            left_out = ("shuffle", "drop_last", "sampler")
            return {key: value for key, value in options.items() if key not in left_out}
        is_stream = isinstance(dataset, IterableDataset) and not isinstance(dataset, Batched)
        is_loader = isinstance(iterator, type) and issubclass(iterator, DataLoader)
        if training and is_loader and not is_stream and "sampler" not in options:
            options.setdefault("shuffle", True)
        return samplers.for_part(options, dataset)

    def _blocks(self, dataset: AnyDataset, training: bool | None) -> Callable[..., Iterator[Block]]:
        """Return a function of an optional dealer, which yields a dataset's batches as arrays."""
        options = self._options(dataset, training)
        iterator = options.pop("iterator")
        if not isinstance(dataset, Batched):
            loader = iterator(dataset, **options)
            loader = loader if training else without_draw(loader, self.in_group)
            return lambda sharder=None: datasets.unpack(
                sharder.read(loader) if sharder else loader, dataset
            )
        if unused := options.keys() - {"batch_size", "shuffle"}:
            raise ValueError(
                f"The iterator option {unused.pop()!r} cannot be applied to a PyDataset or a "
                "DataLoader, which makes its own batches."
            )
        epoch = partial(dataset.epoch, options.get("shuffle", False), training is not None)
        return lambda sharder=None: datasets.unpack(epoch(sharder), dataset)


def _concatenated(*parts: np.ndarray) -> np.ndarray:
    if len({each.shape[1:] for each in parts}) > 1:
        raise ValueError(
            "The labels or weights in the dataset's batches have different lengths. Pad all "
            "batches to one length."
        )
    return np.concatenate(parts)


#: From the labels and sample weights of all training rows to a function that weighs labels.
ClassWeighting = Callable[[np.ndarray, np.ndarray | None], Callable[[np.ndarray], np.ndarray]]


@dataclass
class Feeder:
    """Makes batches of tensors for one built model, with encoded targets and rescaled weights."""

    reader: Reader
    inputs: InputSpec
    targets: Targets
    device: torch.device
    class_weighting: ClassWeighting | None

    def loader(self, dataset: AnyDataset, training: bool, is_constant: bool) -> Loader:
        """Return the batches of a dataset, with weights that have a mean of 1 over all its rows."""
        weights, labels, by_class = self.reader.column(dataset, WEIGHTS), None, None
        for array in leaves(weights):
            arrays.check_weights(array, array.shape)
        if training and self.class_weighting is not None:
            by_class = self.class_weighting(labels := self.reader.column(dataset, TARGETS), weights)
        width = self.targets.output_width()

        def load(convert: Callable[..., Batch]) -> Loader:
            return self.reader.loader(dataset, training, convert, width, self.device, is_constant)

        if weights is None and by_class is None:
            return load(self.batch)

        def combined(y: Any, weight: Any) -> Any:
            if by_class is None:
                return weight
            found = by_class(y)
            return found if weight is None else found * arrays.broadcastable(weight, found.ndim)

        def mean_of(array: np.ndarray) -> float:
            mean = np.nanmean(array, dtype=float)
            if not mean:
                rows = "training" if training else "validation"
                raise ValueError(
                    f"The weights of the {rows} rows are all zero. Make some positive."
                )
            return mean

        means = map_arrays(mean_of, combined(labels, weights))

        def weighted(x: Arrays, y: Any, weight: Any) -> Batch:
            rescaled = map_arrays(
                lambda w, mean: np.nan_to_num(w / mean), combined(y, weight), means
            )
            return self.batch(x, y, rescaled)

        return load(weighted)

    def prediction_loader(self, dataset: AnyDataset) -> Loader:
        return self.reader.loader(dataset, None, lambda x, *_: self.features(x))

    def features(self, x: Arrays) -> Batch:
        return Batch(self._inputs(x), None)

    def _inputs(self, x: Arrays) -> Any:
        rounding.check_ids(self.inputs, self.reader.net.module_, x)
        return self.inputs.to_tensors(x, self.device)

    def target(self, x: Arrays | None, y: Arrays | None) -> Any:
        """Return what the loss compares the output with, given y in the user's own labels."""
        return self._tensors(self.targets.encode(x, y))

    def batch(self, x: Arrays, y: Arrays | None, weight: Any) -> Batch:
        if y is None and self.targets.needs_y:
            # The rows are to be predicted. As in skorch, zeros stand for the missing y.
            return Batch(self._inputs(x), np.zeros((len(leaves(x)[0]), 1), np.float32))
        inputs, target = self._inputs(x), self.target(x, y)
        if isinstance(weight, dict):
            weight = self.targets.weights_by_output(weight)
        if isinstance(weight, np.ndarray) and (weight.ndim > 1 or self.targets.has_inner_axes()):
            # Keras would line the weights up with the last axis of a sequence's loss.
            net = self.reader.net
            few = map_arrays(lambda tensor: tensor[: probe.n_rows(net.module_)], [inputs, target])
            rank = losses.unreduced_rank(net.module_, net.criterion_, *few)
            if rank is not None and weight.ndim > max(rank, 1):
                raise ValueError(
                    f"The weights have {weight.ndim} axes, but the loss has {rank} before it is "
                    "averaged. Give one weight for each row, or y a last axis of size 1."
                )
            weight = arrays.broadcastable(weight, rank or 1)
        return Batch(inputs, y, target, self._tensors(weight, as_float=True))

    def adopt(self, batch: Any, training: bool) -> Batch:
        """Convert a batch that has not come from `loader`, such as a tuple of arrays."""
        if training and self.class_weighting is not None:
            raise ValueError(
                "class_weight is rescaled over all training rows, so it cannot be applied to a "
                "batch that does not come from the net's get_iterator. Take the batches from "
                "there, or give each as (x, y, sample_weight) and set class_weight=None."
            )
        x, y, weight = next(datasets.unpack([batch], None))
        return self.features(x) if len(batch) == 1 else self.batch(x, y, weight)

    def _tensors(self, data: Arrays | None, as_float: bool = False) -> Any:
        dtype = self.inputs.float_dtype
        return map_arrays(lambda array: to_tensor(array, dtype, self.device, as_float), data)
