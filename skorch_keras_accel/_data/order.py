"""Tells whether a dataset's rows come in an order on which a y beside it can rely."""

import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import keras
import numpy as np
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SequentialSampler,
    default_collate,
    default_convert,
)

from .._storage.contents import restoring_generators
from .._utils.epoch_hooks import has_epoch_hooks
from .._utils.seeding import seeded
from .._utils.types import AnyDataset
from .arrays import leaves
from .datasets import as_given, unshuffled
from .reader import FEATURES, TARGETS, Reader


def is_by_index(reader: Reader, dataset: AnyDataset) -> bool:
    """Tell, without reading a row, whether a prediction is sure to follow the rows' indices."""
    source = as_given(dataset)
    is_indexed = _is_indexed_loader(source) or not isinstance(dataset, IterableDataset)
    return is_indexed and not chooses_order(source) and not has_collate_fn(reader, dataset)


def chooses_order(source: Any) -> bool:
    """Tell whether a source has a sampler, or hooks in which it may shuffle between epochs."""
    if _is_indexed_loader(source):
        loader = unshuffled(source)
        has_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
        return has_batch_sampler or type(loader.sampler) is not SequentialSampler
    return has_epoch_hooks(source)


def has_collate_fn(reader: Reader, dataset: AnyDataset) -> bool:
    """Tell whether a function of the user's makes the batches. It may sort the rows of each."""
    source = as_given(dataset)
    if isinstance(source, DataLoader):
        return source.collate_fn not in (default_collate, default_convert)
    return reader.loader_options("iterator_valid").get("collate_fn") is not None


def is_repeatable(reader: Reader, dataset: AnyDataset, n_rows: int) -> bool:
    """Tell whether two passes give their first `n_rows` rows in the same order."""
    source = as_given(dataset)
    if isinstance(source, Sequence) or not isinstance(dataset, IterableDataset):
        return True

    with seeded(0), restoring_generators([source]):
        if _is_indexed_loader(source):
            return _indices(source, n_rows) == _indices(source, n_rows)

        # A PyDataset is read by index, so features that differ have only been augmented.
        column = TARGETS if isinstance(source, keras.utils.PyDataset) else FEATURES
        if reader.first_block(dataset)[column] is None:
            return True
        first_pass = _checksum(reader, dataset, column, n_rows)
        second_pass = _checksum(reader, dataset, column, n_rows)
    return first_pass == second_pass


def _is_indexed_loader(source: Any) -> bool:
    return isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset)


def _indices(source: DataLoader[Any], n_rows: int) -> list[Any]:
    loader = unshuffled(source)
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return [np.asarray(indices).tolist() for indices in islice(sampler, n_rows)]


def _checksum(reader: Reader, dataset: AnyDataset, column: int, n_rows: int) -> int:
    checksum = 0
    n_read = 0
    for block in reader.blocks(dataset):
        for array in leaves(block[column]):
            values = array.astype(str) if array.dtype == object else array
            checksum = zlib.crc32(values.tobytes(), checksum)
        n_read += len(leaves(block)[0])
        if n_read >= n_rows:  # The dataset may be endless.
            break
    return checksum
