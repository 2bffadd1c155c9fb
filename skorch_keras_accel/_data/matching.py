"""`Matcher`: matches the y and the sample weights of a call to the rows of a dataset."""

from collections.abc import Callable, Sized
from dataclasses import dataclass
from numbers import Real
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

from .._utils.types import AnyDataset, Arrays
from . import arrays, own_targets
from .arrays import leaves, map_arrays
from .datasets import Batched, Block, UnlabelledBatches, loader_like
from .extended import (
    AddedColumns,
    ExtendedPyDataset,
    ExtendedRows,
    ExtendedStream,
    FirstPass,
    NamedRows,
    UnlabelledStream,
)
from .names import OpenedNames
from .own_targets import Relation
from .reader import FEATURES, TARGETS, WEIGHTS, Reader

OWN_TARGETS_ADVICE = "let the dataset give (x, y) or (x, y, sample_weight)"


@dataclass
class Matcher:
    """Gives a dataset the targets and the weights that the user has passed beside it.

    The returned dataset yields x, y and the weight, so its users need not look at y again. A
    `Reader` reads placeholder targets as None.

    Attributes
    ----------
    check_y
        Returns y as checked arrays. It raises for None if the net needs targets.
    suffix
        What errors add to the names of arguments, such as "_val".
    """

    reader: Reader
    check_y: Callable[[Any], Any]
    suffix: str = ""

    def match(self, dataset: AnyDataset, y: Any, weight: Any) -> AnyDataset:
        """Return a dataset with y and the weights. If it has targets, y must agree with them."""
        first_block = self._first_block(dataset)
        if first_block[TARGETS] is None:
            return self._extend(dataset, first_block, self.check_y(y), weight, keeps_targets=False)
        if y is None:
            return self._extend(dataset, first_block, None, weight, keeps_targets=True)

        relation = own_targets.compare(self.reader, dataset, first_block, y, is_made_of_y=False)
        if relation is Relation.PLACEHOLDERS:
            return self._extend(dataset, first_block, self.check_y(y), weight, keeps_targets=False)
        if relation not in (Relation.EQUAL, Relation.REORDERED):
            raise ValueError(
                f"The dataset X{self.suffix} gives targets of its own, and y{self.suffix} differs "
                f"from them in its values, order or length. Leave out y{self.suffix}, or let the "
                "dataset give only x."
            )
        if relation is Relation.REORDERED and weight is not None:
            raise ValueError(
                f"X{self.suffix} gives its rows in another order than y{self.suffix}, so "
                f"sample_weight{self.suffix} cannot be matched to them. Turn its shuffling off."
            )
        return self._extend(dataset, first_block, None, weight, keeps_targets=True)

    def match_names(self, opened: OpenedNames, weight: Any) -> AnyDataset:
        """Do as `match` for the dataset that the net's `dataset` has made of names and y."""
        dataset = opened.dataset
        y = opened.y
        if y is None:
            self.check_y(None)
        first_block = self._first_block(dataset)
        if y is not None and own_targets.yields_y_unchanged(self.reader, dataset, y):
            added = self._added_columns(first_block, self.check_y(y), weight, keeps_targets=True)
            return NamedRows(dataset, added, opened.names)

        relation = self._relation_of_names(opened, first_block)
        if relation is Relation.DIFFERENT:
            raise ValueError(
                f"dataset gives other targets than y{self.suffix}, or in another order, so "
                "predictions could not be compared with y. Let it give each row's y unchanged, and "
                "transform y before the call or with TransformedTargetRegressor."
            )

        has_targets = relation is not Relation.PLACEHOLDERS
        targets = None if has_targets else self.check_y(y)
        if relation is not Relation.EQUAL and (targets is not None or weight is not None):
            subject = "sample_weight" if targets is None else "y"
            opened.check_order(self.reader, subject + self.suffix)

        has_placeholders = not has_targets and first_block[TARGETS] is not None
        if has_placeholders and targets is None and weight is None:
            return _without_placeholders(dataset)
        return self._extend(dataset, first_block, targets, weight, keeps_targets=has_targets)

    # What a dataset gives

    def _first_block(self, dataset: AnyDataset) -> Block:
        first_block = self.reader.first_block(dataset)
        self._refuse_strings(first_block)
        return first_block

    def _relation_of_names(self, opened: OpenedNames, first_block: Block) -> Relation:
        if first_block[TARGETS] is None:
            return Relation.PLACEHOLDERS
        if opened.y is not None:
            return own_targets.compare(
                self.reader, opened.dataset, first_block, opened.y, is_made_of_y=True
            )
        is_constant = own_targets.are_constant(self.reader, opened.dataset, opened.n_rows)
        return Relation.PLACEHOLDERS if is_constant else Relation.DERIVED

    def _refuse_strings(self, block: Block) -> None:
        if any(array.dtype.kind in "US" for array in leaves(block[FEATURES])):
            raise ValueError(
                f"The dataset X{self.suffix} gives strings, but a model takes numbers. Tokenize "
                "them in the dataset. A keras-hub task that has a preprocessor takes a list of "
                "strings."
            )

    # Adding to a dataset

    def _extend(
        self, dataset: Any, first_block: Block, y: Arrays | None, weight: Any, keeps_targets: bool
    ) -> AnyDataset:
        """Return a dataset with checked targets and with weights, either of which may be None."""
        if isinstance(weight, Real) and float(weight) > 0:
            weight = None  # One weight for all rows has no effect.
        if y is None and weight is None:
            return dataset
        subject = ("sample_weight" if y is None else "y") + self.suffix
        n_given = arrays.count_given_rows(weight if y is None else y)
        self._refuse_collate_options(subject)

        source: Any = dataset.source if isinstance(dataset, Batched) else dataset
        if isinstance(source, DataLoader):
            _check_loader(source, subject)

        indexed = _indexed_rows(dataset)
        if indexed is not None:
            check_length(subject, n_given, len(indexed))
            rows = ExtendedRows(indexed, self._added_columns(first_block, y, weight, keeps_targets))
            if indexed is dataset:
                return rows
            return Batched(loader_like(source, rows, drop_last=source.drop_last))

        is_batched = isinstance(dataset, Batched)
        first_pass = FirstPass(dataset, is_batched=is_batched, most_rows=n_given, subject=subject)
        check_length(subject, n_given, first_pass.n_rows)
        added = self._added_columns(first_block, y, weight, keeps_targets)
        if isinstance(source, keras.utils.PyDataset):
            return Batched(ExtendedPyDataset(source, added, first_pass))
        stream = ExtendedStream(source, added, first_pass)
        return Batched(stream) if is_batched else stream

    def _added_columns(
        self, first_block: Block, y: Arrays | None, weight: Any, keeps_targets: bool
    ) -> AddedColumns:
        """Check the weights against the shape of the rows."""
        if weight is None:
            return AddedColumns(y, None, keeps_targets)

        name = "sample_weight" + self.suffix
        self._refuse_collate_options(name)
        if first_block[WEIGHTS] is not None:
            raise ValueError(f"The dataset gives weights of its own. Leave out {name}.")

        n_rows = arrays.count_given_rows(weight if y is None else y)

        def shaped_like_all_rows(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(0, (n_rows, *array.shape[1:]))

        x_like = map_arrays(shaped_like_all_rows, first_block[FEATURES])
        y_like = map_arrays(shaped_like_all_rows, first_block[TARGETS]) if keeps_targets else y
        weight = arrays.check_sample_weights(weight, y_like, x_like, name)
        return AddedColumns(y, weight, keeps_targets)

    def _refuse_collate_options(self, subject: str) -> None:
        for name in ("iterator_train", "iterator_valid"):
            if self.reader.loader_options(name).get("collate_fn") is not None:
                raise ValueError(
                    f"{subject} cannot be added to the dataset's items, since {name}__collate_fn "
                    f"expects them as they are. Leave it out, and {OWN_TARGETS_ADVICE}."
                )


def _without_placeholders(dataset: Any) -> AnyDataset:
    """Return a dataset in which a `Reader` finds no targets."""
    if isinstance(dataset, Batched):
        return UnlabelledBatches(dataset.source)
    wrap = UnlabelledStream if isinstance(dataset, IterableDataset) else ExtendedRows
    return wrap(dataset, AddedColumns(None, None, keeps_targets=False))


def _indexed_rows(dataset: Any) -> Any:
    """Return the dataset whose rows are read by their numbers, or None for a stream."""
    source = dataset.source if isinstance(dataset, Batched) else None
    if type(source) is DataLoader and source.batch_size is not None:
        dataset = source.dataset
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    return dataset if is_indexed else None


def _check_loader(loader: DataLoader[Any], subject: str) -> None:
    """Refuse a loader that need not give the rows in the order of its dataset."""
    has_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    is_stream = isinstance(loader.dataset, IterableDataset)
    if not is_stream and (has_batch_sampler or type(loader.sampler) is not SequentialSampler):
        raise ValueError(
            f"{subject} cannot be matched to a DataLoader that shuffles or has a sampler. Pass "
            f"the loader's dataset instead, or {OWN_TARGETS_ADVICE}."
        )
    if loader.collate_fn not in (default_collate, default_convert):
        raise ValueError(
            f"{subject} cannot be matched to a DataLoader whose collate_fn may reorder rows. "
            f"Leave it out, and {OWN_TARGETS_ADVICE}."
        )


def check_length(subject: str, n_given: int, n_rows: int) -> None:
    if n_given != n_rows:
        found = "more" if n_rows > n_given else n_rows  # A stream is not read to its end.
        raise ValueError(
            f"{subject} has {n_given} rows, but the dataset has {found}. Each needs one row per "
            "sample."
        )
