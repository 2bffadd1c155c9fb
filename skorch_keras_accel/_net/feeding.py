"""From datasets to batches of tensors, with encoded targets and weights."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.utils import assert_all_finite
from torch.utils.data import DataLoader

from .._compat import keras as keras_compat
from .._data import arrays, datasets, integers, loading
from .._data.arrays import map_arrays
from .._data.datasets import Batched, Rows
from .._data.loading import Batch, Loader
from .._keras import losses, probe
from .reading import Reading

#: The options of `iterator_train` and `iterator_valid` that whole-batch loading covers.
FAST_OPTIONS = {"batch_size", "shuffle", "drop_last"}
Weighting = Callable[[Any, Any], Any]


class Feeding(Reading):
    """Loads batches."""

    #: For a table that feeds several inputs: the column of each, by name.
    _input_columns: dict[str, int] | None = None
    _float_dtype = "float32"
    _input_dtypes: dict[str | int | None, str]

    def _class_weighting(self, y: Any, weight: Any) -> Callable[[Any], np.ndarray] | None:
        """Return a function from labels to weights, given those of the training rows."""
        return None

    def _has_class_weight(self) -> bool:
        return False

    def get_iterator(self, dataset: Any, training: bool = False) -> Loader:
        """Return the batches of a dataset, with encoded targets and weights."""
        convert = partial(self._batch, weighting=self._weighting(dataset, training))
        return self._loader(dataset, training, convert)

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
        as_float = all(each.dtype.kind == "f" for each in arrays.leaves(self._like))
        if (
            type(x) is np.ndarray
            and x.dtype.kind == "f"
            and self._input_dtypes.get(None) == "float32"
        ):
            return loading.to_tensor(
                x, self._float_dtype, self._placed_on or "cpu"
            )  # The usual case.

        def convert(array: np.ndarray, name: str | int | None) -> Any:
            dtype = self._input_dtypes.get(name, "")
            if "int" not in dtype:
                return self._tensors(array, as_float or (bool(dtype) and array.dtype == np.uint64))
            label = "X" if name is None else f"X[{name!r}]"
            is_kept = array.dtype.name == dtype or (array.dtype.kind == "i" and dtype == "int64")
            return self._tensors(array if is_kept else integers.as_integers(array, dtype, label))

        if isinstance(x, dict):
            return {name: map_arrays(partial(convert, name=name), each) for name, each in x.items()}
        if isinstance(x, list | tuple):
            return [map_arrays(partial(convert, name=i), each) for i, each in enumerate(x)]
        return convert(x, None)

    def _warn_of_rounding(self, X: Any, dataset: Any) -> None:
        """Say so if integers reach the model as floating-point numbers that cannot hold them."""
        dtypes, checked = self._input_dtypes, getattr(dataset, "X", None)
        for name in integers.large_integers(X, integers.exact_limit(self._float_dtype)):
            is_own_input = isinstance(checked, dict) or self._input_columns is not None
            array = checked[name] if isinstance(checked, dict) else checked
            dtype = dtypes.get(name if is_own_input else None) or str(getattr(array, "dtype", ""))
            if "float" in dtype:
                warnings.warn(
                    f"{'X' if name is None else f'X[{name!r}]'} has integers that are too large "
                    f"for {self._float_dtype}, so the model gets them rounded. Scale them or, if "
                    "they are ids, give them a keras.Input of their own with dtype='int64'.",
                    stacklevel=2,
                )

    def _tensors(self, data: Any, as_float: bool = False) -> Any:
        device = self._placed_on or "cpu"
        return map_arrays(lambda a: loading.to_tensor(a, self._float_dtype, device, as_float), data)

    def _fit_inputs_to(self, model: Any) -> None:
        """Decide how features reach a new model."""
        declared = probe.declared_inputs(model)
        dtypes = {each.dtype for each in (*declared, *keras_compat.all_layers(model))}
        self._float_dtype = "float64" if "float64" in dtypes else "float32"
        self._input_columns, self._input_dtypes = None, probe.declared_dtypes(model)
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
