"""From a user's X and y to checked datasets for training and validation."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils.validation import validate_data
from skorch.dataset import Dataset
from torch.utils.data import DataLoader, IterableDataset

from .._checks import check_count
from .._data import arrays, datasets, split
from .._data.arrays import map_arrays
from .._data.datasets import Batched, Block, Rows
from .._keras import probe
from .._targets import Labels, Targets, Values
from .parameters import Parameters

FEATURES = ("n_features_in_", "feature_names_in_")


class Reading(Parameters):
    """Checks data and splits it."""

    _targets: Targets
    #: Arrays of no rows, shaped like the X that the net was built for.
    _like: Any = None
    #: The columns of X as text, if it was a table whose names scikit-learn does not check.
    _column_labels: list[str] | None = None

    # What the task estimators define

    def _check_y(self, y: Any) -> Any:
        """Return y as arrays."""
        return None if y is None else arrays.check_targets(y)

    def _require_y(self, y: Any) -> None:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )

    def _telling_targets(self, dataset: Any) -> Any:
        """Return as many of a dataset's targets as it takes to know what they are like."""
        return self._first_block(dataset)[1]

    def _learn_targets(self, y: Any, classes: Any) -> Targets:
        """Return the targets of a new model. `y` is None where there are no data."""
        return Values(probe.describe(y))

    # Reading

    def _read(self, X: Any, y: Any, weight: Any, *, reset: bool, suffix: str = "") -> Any:
        """Return a dataset of checked data."""
        if (dataset := datasets.as_dataset(X)) is not None:
            if weight is not None:
                raise ValueError(
                    f"sample_weight{suffix} cannot be matched to the rows of a dataset. Let the "
                    "dataset give (x, y, sample_weight)."
                )
            first_y = self._first_block(dataset)[1]
            if first_y is None and y is not None:
                raise ValueError(f"y{suffix} cannot be matched to a dataset. Let it give (x, y).")
            if first_y is None:
                self._check_y(None)
            if reset:
                self._forget_features()
            return dataset
        features, y = self._check_X(X, reset, "X" + suffix), self._check_y(y)
        n_rows = arrays.count_rows(**{"X" + suffix: features, "y" + suffix: y})
        if weight is not None:
            weight = arrays.check_weights(weight, n_rows, "sample_weight" + suffix)
        return self._dataset(features, y, weight)

    def _check_X(self, X: Any, reset: bool, name: str = "X") -> Any:
        if not reset and isinstance(self._like, dict) and hasattr(X, "columns"):
            X = {name: X[name] for name in X.columns}
        if is_table := hasattr(X, "columns"):
            validate_data(self, X, reset=reset, skip_check_array=True)
        self._check_column_order(X, reset, name)
        features = arrays.check_features(X, name)
        if isinstance(features, dict):
            if reset:
                self._forget_features()
            elif isinstance(self._like, dict) and features.keys() != self._like.keys():
                raise ValueError(
                    f"{name} has the keys {list(features)}, but the net was built for "
                    f"{list(self._like)}."
                )
        # In a fit, scoring callbacks hand back rows of a table as the bare array made of it.
        elif not is_table and (reset or not (self._has_width_of(features) or self._runtime)):
            validate_data(self, features, reset=reset, skip_check_array=True)
        return features

    def _check_column_order(self, X: Any, reset: bool, name: str) -> None:
        """Refuse columns in another order if their names are no text, such as 0, 1 and 2."""
        known = self._column_labels
        if reset:
            is_unchecked = hasattr(X, "columns") and not hasattr(self, "feature_names_in_")
            self._column_labels = list(map(str, X.columns)) if is_unchecked else None
        elif known is not None and hasattr(X, "columns"):
            labels = list(map(str, X.columns))
            if labels != known and sorted(labels) == sorted(known):
                raise ValueError(
                    f"The feature names of {name} must be in the same order as they were in fit: "
                    f"[{', '.join(known)}]. Reorder its columns."
                )

    def _has_width_of(self, features: Any) -> bool:
        is_known = getattr(self, "n_features_in_", None) == features.shape[1]
        return (is_known and not hasattr(self, "feature_names_in_")) or self._takes_any_length()

    def _takes_any_length(self) -> bool:
        declared = probe.declared_inputs(self.module_)
        return len(declared) == 1 and declared[0].shape[1:2] == (None,)

    def _forget_features(self) -> None:
        for name in (*FEATURES, "_column_labels"):
            self.__dict__.pop(name, None)

    def _dataset(self, X: Any, y: Any, weight: Any) -> Any:
        if self.dataset is Dataset and not self.get_params_for("dataset"):
            return Rows(X, y, weight)
        if weight is not None:
            raise ValueError(
                "sample_weight cannot be combined with a custom `dataset`. Let the dataset give "
                "(x, y, sample_weight)."
            )
        return super().get_dataset(X, y)

    def get_dataset(self, X: Any, y: Any = None) -> Any:
        """Return a torch dataset of X and y."""
        if (dataset := datasets.as_dataset(X)) is not None:
            return dataset
        features = self._check_X(X, reset=False)
        return self._dataset(features, None if y is None else self._check_y(y), None)

    def _first_block(self, dataset: Any) -> Block:
        if isinstance(dataset, Rows):
            return dataset.block(np.arange(1))
        for block in self._reader(dataset, None)():
            return block
        raise ValueError("The dataset has no rows.")

    def _column(self, dataset: Any, index: int) -> Any:
        """Return all targets (1) or all sample weights (2) of a dataset, or None."""
        below, rows = datasets.resolve(dataset)
        if isinstance(below, Rows):
            column = (below.X, below.y, below.weight)[index]
            return column if rows is None else datasets.take(column, rows)
        if self._first_block(dataset)[index] is None:
            return None
        blocks = self._reader(dataset, None)()
        return map_arrays(lambda *parts: np.concatenate(parts), *[each[index] for each in blocks])

    def _options(self, dataset: Any, training: bool | None) -> dict[str, Any]:
        """Return a loader's arguments. `training=None` reads all rows, in order."""
        name = "iterator_train" if training else "iterator_valid"
        iterator = getattr(self, name)
        options = {"iterator": iterator, "batch_size": self.batch_size, **self.get_params_for(name)}
        if options["batch_size"] == -1:
            options["batch_size"] = len(dataset)
        check_count(name + "__batch_size", options["batch_size"], 1)
        if training is None:
            return {
                k: v for k, v in options.items() if k not in ("shuffle", "drop_last", "sampler")
            }
        is_stream = isinstance(dataset, IterableDataset) and not isinstance(dataset, Batched)
        is_loader = isinstance(iterator, type) and issubclass(iterator, DataLoader)
        if training and is_loader and not is_stream and "sampler" not in options:
            options.setdefault("shuffle", True)
        return options

    def _reader(self, dataset: Any, training: bool | None) -> Callable[[], Iterator[Block]]:
        """Return a function that yields a dataset's batches as arrays, through a torch loader."""
        options = self._options(dataset, training)
        iterator = options.pop("iterator")
        if not isinstance(dataset, Batched):
            loader = self._quiet_loader(iterator(dataset, **options), training)
            return lambda: datasets.unpack(loader, dataset)
        if unused := options.keys() - {"batch_size", "shuffle"}:
            raise ValueError(
                f"The iterator option {unused.pop()!r} cannot be applied to a PyDataset or a "
                "DataLoader, which makes its own batches."
            )
        epoch = partial(dataset.epoch, options.get("shuffle", False), announce=training is not None)
        return lambda: datasets.unpack(epoch(), dataset)

    # Splitting

    def get_split_datasets(self, X: Any, y: Any = None, **fit_params: Any) -> tuple[Any, Any]:
        """Return the training and the validation dataset, as `train_split` says."""
        dataset, chosen = self.get_dataset(X, y), self.train_split
        if isinstance(chosen, str):
            chosen = split.AUTO_FRACTION if self._needing_validation() else None
        if fit_params and not callable(chosen):
            raise ValueError(
                f"{', '.join(fit_params)} has no effect with train_split={self.train_split!r}. "
                "Use a splitter such as ValidSplit(GroupKFold())."
            )
        if not chosen:
            return dataset, None
        if callable(chosen):
            if hasattr(chosen, "cv"):
                split.check_splittable(dataset)
            return chosen(dataset, *(() if y is None else (y,)), **fit_params)
        split.check_splittable(dataset)
        is_labels = isinstance(self._targets, Labels) and self._targets.indicator_dtype is None
        train, valid = split.hold_out(
            dataset, chosen, self._column(dataset, 1) if is_labels else None
        )
        return train, valid

    def _needing_validation(self) -> list[str]:
        """Return the names of the user's callbacks that need validation scores."""
        defaults = dict(self._default_callbacks)
        own = [(name, each) for name, each in self.callbacks_ if name not in defaults]
        return [
            name for name, each in own if split.needs_validation(getattr(each, "callback", each))
        ]
