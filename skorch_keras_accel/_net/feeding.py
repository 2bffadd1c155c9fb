"""The way from a user's X and y to batches of tensors."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import validate_data
from skorch.dataset import Dataset
from torch.utils.data import DataLoader, IterableDataset

from .._checks import check_count
from .._compat import keras as keras_compat
from .._data import arrays, datasets, loading, split
from .._data.arrays import map_arrays
from .._data.datasets import Batched, Block, Rows
from .._data.loading import Batch, Loader
from .._keras import losses, probe
from .._targets import Labels, Targets, Values
from .parameters import Parameters

#: The options of `iterator_train` and `iterator_valid` that whole-batch loading covers.
FAST_OPTIONS = {"batch_size", "shuffle", "drop_last"}
FEATURES = ("n_features_in_", "feature_names_in_")
Weighting = Callable[[Any, Any], Any]


class Feeding(Parameters):
    """Checks data, splits it and loads it."""

    _targets: Targets
    #: Arrays of no rows, shaped like the X that the net was built for.
    _like: Any = None
    #: For a table that feeds several inputs: the column of each, by name.
    _input_columns: dict[str, int] | None = None
    _float_dtype = "float32"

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

    def _class_weighting(self, y: Any, weight: Any) -> Callable[[Any], np.ndarray] | None:
        """Return a function from labels to weights, given those of the training rows."""
        return None

    def _has_class_weight(self) -> bool:
        return False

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
        elif not is_table and (reset or not (self._takes_any_length() or self._runtime)):
            validate_data(self, features, reset=reset, skip_check_array=True)
        return features

    def _takes_any_length(self) -> bool:
        declared = probe.declared_inputs(self.module_)
        return len(declared) == 1 and declared[0].shape[1:2] == (None,)

    def _forget_features(self) -> None:
        for name in FEATURES:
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

    # Loading

    def get_iterator(self, dataset: Any, training: bool = False) -> Loader:
        """Return the batches of a dataset, with encoded targets and weights."""
        convert = partial(self._batch, weighting=self._weighting(dataset, training))
        return self._loader(dataset, training, convert)

    def _options(self, dataset: Any, training: bool | None) -> dict[str, Any]:
        """Return a loader's arguments. `training=None` reads all rows, in order."""
        name = "iterator_train" if training else "iterator_valid"
        options = {"batch_size": self.batch_size, **self.get_params_for(name)}
        if options["batch_size"] == -1:
            options["batch_size"] = len(dataset)
        check_count(name + "__batch_size", options["batch_size"], 1)
        is_stream = isinstance(dataset, IterableDataset) and not isinstance(dataset, Batched)
        if training is None:
            options = {
                k: v for k, v in options.items() if k not in ("shuffle", "drop_last", "sampler")
            }
        elif (
            training
            and self.iterator_train is DataLoader
            and not is_stream
            and "sampler" not in options
        ):
            options.setdefault("shuffle", True)
        return {"iterator": getattr(self, name), **options}

    def _reader(self, dataset: Any, training: bool | None) -> Callable[[], Iterator[Block]]:
        """Return a function that yields a dataset's batches as arrays, through a torch loader."""
        options = self._options(dataset, training)
        iterator = options.pop("iterator")
        if not isinstance(dataset, Batched):
            loader = iterator(dataset, **options)
            return lambda: datasets.unpack(loader, dataset)
        if unused := options.keys() - {"batch_size", "shuffle"}:
            raise ValueError(
                f"The iterator option {unused.pop()!r} cannot be applied to a PyDataset or a "
                "DataLoader, which makes its own batches."
            )
        return lambda: datasets.unpack(
            dataset.epoch(options.get("shuffle", False), training is not None), dataset
        )

    def _loader(self, dataset: Any, training: bool | None, convert: Callable[..., Batch]) -> Loader:
        below, rows = datasets.resolve(dataset)
        options = self._options(dataset, training)
        size, drop_last = options["batch_size"], options.get("drop_last", False)

        def count() -> int:
            whole = len(dataset) / (1 if isinstance(dataset, Batched) else size)
            return math.floor(whole) if drop_last else math.ceil(whole)

        plain = options["iterator"] is DataLoader and options.keys() <= {"iterator", *FAST_OPTIONS}
        if plain and isinstance(below, Rows):
            shuffle = options.get("shuffle", False)
            read = partial(loading.blocks, below, rows, size, shuffle, drop_last)
            return Loader(read, convert, count, size)

        def checked(x: Any, y: Any, weight: Any) -> Batch:
            for array in arrays.leaves(x):
                assert_all_finite(array, input_name="X")
            return convert(x, y, weight)

        return Loader(self._reader(dataset, training), checked, count)

    def _weighting(self, dataset: Any, training: bool) -> Weighting:
        """Return a function from a block's labels and sample weights to its final weights."""
        weights = self._column(dataset, 2)
        if weights is not None:
            arrays.check_weights(weights, len(weights))
        by_class = None
        if training and self._has_class_weight():
            labels = self._column(dataset, 1)
            by_class = self._class_weighting(labels, weights)

        def combined(y: Any, weight: Any) -> Any:
            return weight if by_class is None else by_class(y) * (1 if weight is None else weight)

        if weights is None and by_class is None:
            return combined
        mean = np.mean(combined(labels if by_class else None, weights), dtype=float)
        if not mean:
            rows = "training" if training else "validation"
            raise ValueError(f"The weights of the {rows} rows are all zero. Make some positive.")
        return lambda y, weight: combined(y, weight) / mean

    def _batch(self, x: Any, y: Any, weight: Any, weighting: Weighting | None = None) -> Batch:
        """Convert a block of arrays."""
        weight = weight if weighting is None else weighting(y, weight)
        inputs, target = self._inputs(x), self._tensors(self._targets.encode(x, y))
        if weight is not None and any(
            each.ndim > 2 for each in arrays.leaves(self._targets.output)
        ):
            # Keras would line the weights up with the last axis of a sequence's loss.
            n_rows = probe.n_rows(self.module_)
            few = map_arrays(lambda tensor: tensor[:n_rows], [inputs, target])
            rank = losses.unreduced_rank(self.module_, self.criterion_, *few)
            weight = weight.reshape(-1, *[1] * (rank - 1))
        return Batch(inputs, y, target, self._tensors(weight, as_float=True))

    def _inputs(self, x: Any) -> Any:
        """Convert features to what the model is called with."""
        if self._input_columns is not None and not isinstance(x, dict):
            x = {name: x[:, index : index + 1] for name, index in self._input_columns.items()}
        # A model that was built on floats may not be able to compute with integers.
        return self._tensors(x, all(each.dtype.kind == "f" for each in arrays.leaves(self._like)))

    def _tensors(self, data: Any, as_float: bool = False) -> Any:
        device = self._placed_on or "cpu"
        return map_arrays(lambda a: loading.to_tensor(a, self._float_dtype, device, as_float), data)

    def _fit_inputs_to(self, model: Any) -> None:
        """Decide how features reach a new model."""
        declared = probe.declared_inputs(model)
        dtypes = {each.dtype for each in (*declared, *keras_compat.all_layers(model))}
        self._float_dtype = "float64" if "float64" in dtypes else "float32"
        self._input_columns = None
        if self._like is None:
            self._like = probe.describe_declared(model)
        elif declared and isinstance(self._like, np.ndarray):
            structure = model.input if hasattr(model, "output_names") else None
            if len(declared) > 1 or isinstance(structure, dict):
                names = (
                    list(structure)
                    if isinstance(structure, dict)
                    else [each.name for each in declared]
                )
                columns = list(getattr(self, "feature_names_in_", ()))
                if sorted(names) == sorted(columns):
                    self._input_columns = {name: columns.index(name) for name in names}
                elif len(declared) > 1:
                    raise ValueError(
                        f"The model has the inputs {names}. Pass X as a dict with those keys, or "
                        f"as a DataFrame with just those columns (it has {columns or 'no names'})."
                    )
