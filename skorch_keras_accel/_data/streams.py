"""Training data that may be endless, which a net with `steps_per_epoch` takes.

A fit cannot read such data to their end. What it must know of them before it trains, such as the
labels or the mean of the weights, it learns from `FirstBatches`.
"""

import copy
from collections.abc import Iterator
from itertools import count, islice
from operator import length_hint
from typing import Any

import keras
from torch.utils.data import Dataset, IterableDataset

from .._utils.endless import ENDLESS_LENGTH, may_be_endless
from .._utils.seeding import Stream, draw_seed, seeded
from .arrays import leaves
from .datasets import Batched, BatchSharder, as_dataset, pydataset_epoch

#: Once a generator's first batches take this much memory, no more of them are kept. The docstring
#: of `steps_per_epoch` gives the figure.
MOST_KEPT_BYTES = 2**27


@may_be_endless.register
def _source_may_be_endless(data: Batched) -> bool:
    if isinstance(data.source, keras.utils.PyDataset):
        return data.source.num_batches is None
    return may_be_endless(data.source)


class FirstBatches(IterableDataset):
    """The start of a dataset. A `Reader` loads the dataset as ever, and stops after `n_batches`."""

    def __init__(self, dataset: Any, n_batches: int, batch_size: int) -> None:
        self.dataset = dataset
        self.n_batches = n_batches
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[Any]:
        items_per_batch = 1 if isinstance(self.dataset, Batched) else self.batch_size
        return islice(self.dataset, self.n_batches * items_per_batch)


def rows_to_inspect(dataset: Any, n_steps: int, batch_size: int) -> Any:
    """Return the training rows that a fit may read in advance: all, or those of the first epoch."""
    if isinstance(dataset, FirstBatches) or not may_be_endless(dataset):
        return dataset
    if isinstance(dataset, _GeneratedBatches):
        n_steps = len(dataset.kept)
    return FirstBatches(dataset, n_batches=n_steps, batch_size=batch_size)


def check_validation_ends(X_val: Any, X: Any) -> None:
    """Refuse validation data that show themselves to be endless, or that are the stream X."""
    if isinstance(X_val, keras.utils.PyDataset):
        is_refused = X_val.num_batches is None
    elif isinstance(X_val, Iterator) and not isinstance(X_val, Dataset):
        is_refused = True
    else:
        dataset = as_dataset(X_val)
        is_stream = dataset is not None and may_be_endless(dataset)
        is_refused = is_stream and (X_val is X or length_hint(dataset) >= ENDLESS_LENGTH)
    if is_refused:
        raise ValueError(
            "X_val may be endless, but each epoch reads all of it: steps_per_epoch counts only the "
            "training batches. Pass arrays, or a list of batches such as list(islice(X_val, 50))."
        )


def for_training(
    X: Any, n_steps: int, *, random_state: object, n_past_epochs: int, has_workers: bool
) -> Any:
    """Return a generator or an endless `PyDataset` as a dataset, and any other X as it is."""
    if isinstance(X, keras.utils.PyDataset) and X.num_batches is None:
        return _EndlessPyDataset(X, n_steps)
    if not isinstance(X, Iterator) or isinstance(X, Dataset):
        return X

    if has_workers:
        raise TypeError(
            f"X is a {type(X).__name__} that can be read only once, so the workers of "
            "num_processes cannot each read it. Pass an object whose __iter__ starts anew."
        )
    with seeded(draw_seed(random_state), Stream.FIRST_BATCHES, n_past_epochs):
        return _GeneratedBatches(X, n_steps)


class _EndlessPyDataset(Batched):
    """Counts a `PyDataset`'s index up through all epochs, and calls its hooks between them."""

    def __init__(self, source: keras.utils.PyDataset, n_steps: int) -> None:
        super().__init__(source)
        self.n_steps = n_steps

    def epoch(
        self, shuffle: bool, is_epoch_of_fit: bool, sharder: BatchSharder | None = None
    ) -> Iterator[Any]:
        for start in count(0, self.n_steps):
            indices = range(start, start + self.n_steps)
            yield from pydataset_epoch(
                self.source, indices, sharder, shuffle=False, is_epoch_of_fit=is_epoch_of_fit
            )


class _GeneratedBatches(Batched):
    """A generator whose first batches are kept, so that a fit can look at them before it trains.

    No more than one epoch is kept, so the generator ends up just after the last batch that trained.
    """

    def __init__(self, source: Iterator[Any], n_steps: int) -> None:
        super().__init__(source)
        self.generator = source
        self.n_taken = 0
        self.kept: list[Any] = []

        n_bytes = 0
        while len(self.kept) < n_steps and n_bytes < MOST_KEPT_BYTES:
            batch = copy.deepcopy(self._take())  # A generator may fill the same arrays again.
            self.kept.append(batch)
            n_bytes += sum(getattr(array, "nbytes", 0) for array in leaves(batch))

    def epoch(
        self, shuffle: bool, is_epoch_of_fit: bool, sharder: BatchSharder | None = None
    ) -> Iterator[Any]:
        yield from self.kept
        for position in count(len(self.kept)):
            if not is_epoch_of_fit or position != self.n_taken:
                raise ValueError(
                    "X is a generator, so only the training itself can read it. Pass an object "
                    "whose __iter__ starts anew."
                )
            yield self._take()

    def _take(self) -> Any:
        try:
            batch = next(self.generator)
        except StopIteration:
            raise ValueError(
                f"The generator X has run out after {self.n_taken} batches, and cannot start "
                "again. It needs steps_per_epoch batches for each epoch. Let it repeat its data, "
                "or pass an object whose __iter__ starts anew."
            ) from None
        self.n_taken += 1
        return batch
