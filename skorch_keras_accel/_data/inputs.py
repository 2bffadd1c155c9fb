"""`InputSpec`: what X looked like when the model was built, and how it reaches the model."""

from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from .._compat import keras as keras_compat
from .._keras import probe
from .._keras.building import named_parameters
from .._utils.devices import CPU, upload
from .._utils.types import Params
from . import arrays, columns, integers, map_arrays, tables, text, to_tensor
from .tables import stand_ins

#: The attributes in which scikit-learn keeps what it knows of X.
SKLEARN_ATTRIBUTES = ("n_features_in_", "feature_names_in_")
#: No integer with a smaller square than this is rounded on its way to float32.
_EXACT_SQUARE = float(integers.exact_limit(np.float32) ** 2)
#: For more values, NumPy's dot product may start threads that then compete with torch's.
_MOST_PLAIN_VALUES = 2**13


@dataclass
class InputSpec:
    """What is known of the inputs of one model. A new model gets a new spec.

    A "raw table" is a data frame, or an array with text or dates, that the net itself turns into
    numbers and category codes.

    Attributes
    ----------
    like
        Arrays of no rows, shaped like X. Once there is a model for text, they are like its inputs.
    column_labels
        The columns of X as text, if X was a table whose names scikit-learn does not check.
    categories
        For a raw table, the categories or other encoding that `tables.learn` found for each column.
    input_columns
        For a table that feeds several inputs, the position of each input's column, by name.
    float_dtype
        The dtype that floating-point data are converted to.
    dtypes
        The dtypes that the model declares; see `probe.declared_dtypes`.
    frames
        The column names of any frames in a dict X, and of those in y.
    code_tables
        For a raw table, the trained code that stands in for each category code; see `stand_ins`.
    amounts
        The input and position of each column whose large integers are known not to be ids.
    """

    like: Any = None
    column_labels: list[str] | None = None
    categories: tables.Encodings | None = None
    input_columns: dict[str, int] | None = None
    float_dtype: str = "float32"
    dtypes: dict[str | int | None, str] = field(default_factory=dict)
    frames: columns.ColumnNames = field(default_factory=dict)
    code_tables: stand_ins.CodeTables | None = None
    amounts: set[tuple[Any, int]] = field(default_factory=set)

    # Checking

    def learn(self, net: BaseEstimator, X: Any, y: object) -> Any:
        """Return X as checked arrays, and set the `SKLEARN_ATTRIBUTES` on the net."""
        self.frames = columns.frames_in(y, "y")
        table = _raw_table(net, X)
        if table is not None:
            X = table
            self.categories = tables.learn(table)
        if table is not None or hasattr(X, "columns"):
            validate_data(net, X, skip_check_array=True)
            sklearn_checks_names = hasattr(net, "feature_names_in_")
            self.column_labels = None if sklearn_checks_names else columns.column_names(X)
            return self._as_arrays(net, X, "X")

        if text.is_text(X) and not _wants_sizes(net):
            return text.check_text(X, "X")  # The model that can tokenize it is yet to be built.

        self.frames |= columns.frames_in(X, "X")
        features = self._as_arrays(net, X, "X")
        if not isinstance(features, dict):
            validate_data(net, features, skip_check_array=True)
        return features

    def check(self, net: BaseEstimator, X: Any, name: str = "X", in_fit: bool = False) -> Any:
        """Return X as checked arrays, if it has the features that the model was built for."""
        if text.is_text(X):
            X = text.features(net.module_, X, name)

        was_built_on_dict = isinstance(self.like, dict)
        if was_built_on_dict and hasattr(X, "columns") and self.categories is None:
            X = _by_column(X)

        is_table = hasattr(X, "columns")
        if is_table:
            self._check_columns(net, X, name)
        elif self.categories is not None and not isinstance(X, dict):
            X = _array_as_table(X, self.categories, name)
            validate_data(net, X, reset=False, skip_check_array=True)
        elif self.frames:
            self.check_frames(X, name)

        features = self._as_arrays(net, X, name)
        if isinstance(features, dict):
            if was_built_on_dict and features.keys() != self.like.keys():
                raise ValueError(
                    f"{name} has the keys {list(features)}, but the net was built for "
                    f"{list(self.like)}."
                )
            return features

        # A table has been checked above. In a fit, scoring callbacks hand back a table's rows as
        # a bare array, and scikit-learn would warn that the names are missing.
        if not is_table and not in_fit and _needs_sklearn_check(net, features.shape[1]):
            validate_data(net, features, reset=False, skip_check_array=True)
        return features

    def _check_columns(self, net: BaseEstimator, frame: Any, name: str) -> None:
        """Raise unless a data frame has the columns of the fit."""
        given = columns.column_names(frame) or []
        try:
            validate_data(net, frame, reset=False, skip_check_array=True)
        except ValueError:
            # scikit-learn lists the names that differ, but these checks know why they do.
            known = list(getattr(net, "feature_names_in_", self.column_labels or ()))
            columns.check_spelling(known, given, name)
            if takes_categories(net):
                tables.check_file(frame, name)
                tables.check_no_new_empty_columns(frame, known, name)
            raise
        if self.column_labels is not None:
            columns.check_names(self.column_labels, given, name)

    def _as_arrays(self, net: BaseEstimator, X: Any, name: str) -> Any:
        # Callbacks hand a raw table back as the dict of two inputs that was made of it.
        if self.categories is not None and not isinstance(X, dict):
            return tables.encode(X, self.categories, name, net.allow_nan)

        try:
            return arrays.check_features(X, name, net.allow_nan)
        except (ValueError, TypeError):
            # The usual message would advise a build function that the net already has.
            if hasattr(X, "columns") and takes_categories(net):
                tables.check_numbers(X, name, net.allow_nan)
            raise

    def match_target_frames(self, y: object, name: str, is_new: bool) -> None:
        """Note the columns of a y that comes with a dataset, or check them if they are known."""
        if is_new:
            self.frames = columns.frames_in(y, name)
        self.check_frames(y, name)

    def check_frames(self, data: object, name: str) -> None:
        """Raise unless the frames in X or y have their columns of the fit.

        `name` is "X" or "y", and may end in "_val".
        """
        name_in_fit = name.removesuffix("_val")
        for place, given in columns.frames_in(data, name).items():
            known = self.frames.get(place.replace(name, name_in_fit, 1))
            if known is None:
                continue
            # A single column cannot be mixed up with another, so its name does not matter.
            if len(known) == len(given) == 1:
                continue
            columns.check_names(known, given, place)

    def categories_by_column(self, net: BaseEstimator) -> dict[str | int, list[str]] | None:
        """Return the categories of each text column, or None if X was no table to look for any."""
        labels: list[Any] = list(getattr(net, "feature_names_in_", ()))
        if self.column_labels is not None:  # These are stored as text, which none of them was.
            labels = [_as_integer_if_possible(label) for label in self.column_labels]
        if self.categories is None:
            return {} if labels and takes_categories(net) else None

        pairs = zip(labels or range(len(self.categories)), self.categories, strict=True)
        return {label: list(known) for label, known in pairs if isinstance(known, list)}

    # Building and training a model

    def shapes(self) -> Params:
        """Return the sizes that a build function may ask for."""
        sizes: Params = {}
        if self.like is not None and not self._is_like_text():
            sizes["input_shape"] = map_arrays(lambda array: array.shape[1:], self.like)
        if self.categories is not None:
            sizes["n_categories"] = tables.n_categories(self.categories)
        return sizes

    def _is_like_text(self) -> bool:
        is_vector = isinstance(self.like, np.ndarray) and self.like.ndim == 1
        return is_vector and self.like.dtype.kind in "OU"

    def bound_to(self, model: keras.Model, names: list[str]) -> "InputSpec":
        """Return the spec for a new model, given the names of X's columns if X has any."""
        if self._is_like_text():
            like_tokens = probe.describe(text.features(model, ["a"], "X"))
            return replace(self, like=like_tokens).bound_to(model, names)

        text.warn_of_unused_preprocessor(model)
        like = probe.describe_declared(model) if self.like is None else self.like
        if like is None:
            raise ValueError(
                "The model declares no input shape. Pass data, as in initialize(X, y), or start "
                "the model with keras.Input."
            )

        declared = probe.declared_inputs(model)
        input_columns = None
        if declared and isinstance(self.like, np.ndarray):
            input_columns = _input_columns(model, names)

        used_dtypes = {part.dtype for part in (*declared, *keras_compat.all_layers(model))}
        return replace(
            self,
            like=like,
            input_columns=input_columns,
            float_dtype="float64" if "float64" in used_dtypes else "float32",
            dtypes=probe.declared_dtypes(model),
            amounts=set(),
        )

    def with_trained_codes(self, x: Any, y: Any, is_first: bool) -> "InputSpec":
        """Return a spec in which the category codes of some checked rows count as trained."""
        if self.categories is None:
            return self
        if not is_first and not self.code_tables:
            # A net from an earlier release does not know which of its codes are trained.
            return self

        code_tables = stand_ins.learn(
            x["categorical"],
            y,
            n_codes=tables.n_categories(self.categories),
            earlier=None if is_first else self.code_tables,
        )
        return replace(self, code_tables=code_tables)

    # Calling the model

    def by_input(self, x: Any) -> dict[Any, Any]:
        """Return checked features by the key of each input. The key of a single array is None."""
        x = self._split_into_inputs(x)
        if isinstance(x, list | tuple):
            return dict(enumerate(x))
        return x if isinstance(x, dict) else {None: x}

    def is_float(self, key: str | int | None, array: np.ndarray) -> bool:
        """Tell whether the model computes with an input's values as floating-point numbers."""
        if key in self.dtypes:
            return "float" in self.dtypes[key]
        return array.dtype.kind == "f" or self._was_built_on_floats()

    def _was_built_on_floats(self) -> bool:
        return all(array.dtype.kind == "f" for array in arrays.leaves(self.like))

    def _split_into_inputs(self, x: Any) -> Any:
        """Return a dict of columns if the model has an input for each column, and else x."""
        if self.input_columns is not None and not isinstance(x, dict):
            return {name: x[:, index : index + 1] for name, index in self.input_columns.items()}
        return x

    def to_tensors(self, x: Any, device: torch.device) -> Any:
        """Convert checked features to what the model is called with."""
        x = self._split_into_inputs(x)
        if self.code_tables:
            x = {**x, "categorical": stand_ins.apply(x["categorical"], self.code_tables)}

        # The usual case, one array of floats, skips the steps below for speed.
        if type(x) is np.ndarray and x.dtype.kind == "f" and self.dtypes.get(None) == "float32":
            return to_tensor(x, self.float_dtype, device)

        # A model that was built on floats may not be able to compute with integers.
        as_float = self._was_built_on_floats()

        def convert(data: Any, key: str | int | None) -> Any:
            return map_arrays(lambda array: self._to_tensor(array, key, device, as_float), data)

        if isinstance(x, dict):
            return {name: convert(data, name) for name, data in x.items()}
        if isinstance(x, list | tuple):
            return [convert(data, position) for position, data in enumerate(x)]
        return self._to_tensor(x, None, device, as_float)

    def plain_tensor(self, net: BaseEstimator, X: np.ndarray, device: torch.device) -> Any:
        """Return a copy of a few rows as the model's input, or None if they need more than a cast.

        With a result, neither `check` nor `rounding.check_ids` would have objected or warned.
        """
        takes_one_array = self.categories is None and self.input_columns is None
        takes_float32 = self.float_dtype == "float32" and self.dtypes.get(None) == "float32"
        if not (takes_one_array and takes_float32) or _needs_sklearn_check(net, X.shape[1]):
            return None
        if not _are_few_moderate_floats(X):
            return None
        tensor = torch.from_numpy(X.astype(np.float32, order="C"))
        return tensor if device is CPU else upload(tensor, device)

    def _to_tensor(
        self, array: np.ndarray, key: str | int | None, device: torch.device, as_float: bool
    ) -> torch.Tensor:
        """Convert one array. `as_float` has no effect on an input that is declared as integers."""
        declared = self.dtypes.get(key, "")
        if "int" not in declared:
            # Unsigned values may not fit into the int64 that they would otherwise become.
            is_too_wide = bool(declared) and array.dtype == np.uint64
            return to_tensor(array, self.float_dtype, device, as_float=as_float or is_too_wide)

        always_fits = array.dtype.kind == "i" and declared == "int64"
        if not always_fits and array.dtype.name != declared:
            name = "X" if key is None else f"X[{key!r}]"
            array = integers.as_integers(array, declared, name)
        return to_tensor(array, self.float_dtype, device)

    def described(self) -> Any:
        """Return arrays of no rows that are shaped like what the model is called with."""
        return probe.describe(self.to_tensors(self.like, CPU))

    def example(self, model: keras.Model) -> Any:
        """Return a few made-up rows to call a model with."""
        return probe.example(self.described(), probe.n_rows(model))


def forget_features(net: BaseEstimator) -> None:
    """Remove what scikit-learn has noted of X from a net."""
    for name in SKLEARN_ATTRIBUTES:
        vars(net).pop(name, None)


def takes_any_length(model: keras.Model) -> bool:
    """Tell whether a model has one input, whose axis after the rows may have any size."""
    declared = probe.declared_inputs(model)
    return len(declared) == 1 and declared[0].shape[1:2] == (None,)


def _are_few_moderate_floats(X: np.ndarray) -> bool:
    """Tell whether a small array of floats is sure to have no NaN and no very large value."""
    if X.dtype.char not in "fd" or not 0 < X.size <= _MOST_PLAIN_VALUES:
        return False
    # The sum of the squares is the quickest bound on all values. A NaN fails the comparison.
    return np.vdot(X, X) < _EXACT_SQUARE


def _by_column(frame: Any) -> dict[Any, Any]:
    return {column.name: column.to_native() for column in tables.columns_of(frame, "X")}


def _as_integer_if_possible(label: str) -> str | int:
    return int(label) if label.removeprefix("-").isdecimal() else label


def takes_categories(net: BaseEstimator) -> bool:
    """Tell whether the build function asks for category codes, by taking `n_categories`."""
    return "n_categories" in named_parameters(net.module)


def _raw_table(net: BaseEstimator, X: Any) -> Any:
    """Return X as a data frame or a 2-D array if a new model gets it as a raw table, else None."""
    parameter = named_parameters(net.module).get("n_categories")
    if parameter is None:
        return None
    table = tables.as_table(X)
    if table is None:
        return None
    if isinstance(table, np.ndarray):
        return table if tables.has_text_or_dates(table) else None
    tables.check_no_row_numbers(table)

    # A function that gets a value from elsewhere may have its own use for the name.
    has_value = parameter.default is not parameter.empty or hasattr(net, "module__n_categories")
    if has_value and tables.has_only_numbers(table):
        if len(table.columns) <= 1:  # A wrong separator may leave one column of numbers.
            tables.check_file(table, "X")
        return None
    return table


def _array_as_table(X: Any, encodings: tables.Encodings, name: str) -> np.ndarray:
    """Return rows that are no data frame as a 2-D array, if they can hold a raw table's values."""
    array = tables.as_table(X)
    is_numeric = array is not None and array.dtype.kind in "biuf"
    if array is None or (is_numeric and not tables.takes_numeric_array(encodings)):
        raise TypeError(
            f"{name} must be a data frame, or rows with its text and dates, since the net was "
            "fitted on a raw table."
        )
    return array


def _wants_sizes(net: BaseEstimator) -> bool:
    """Tell whether the build function asks for the sizes of X, which text does not have."""
    return not named_parameters(net.module).keys().isdisjoint({"input_shape", "n_features_in"})


def _needs_sklearn_check(net: BaseEstimator, width: int) -> bool:
    """Tell whether scikit-learn's check, which is slow, could rightly object to an array."""
    has_fitted_width = getattr(net, "n_features_in_", None) == width
    if has_fitted_width and not hasattr(net, "feature_names_in_"):
        return False
    return not takes_any_length(net.module_)


def _input_columns(model: keras.Model, column_names: list[str]) -> dict[str, int] | None:
    """Match the inputs of a model to the columns of a table, if it has one input per column."""
    declared = probe.declared_inputs(model)
    is_functional = hasattr(model, "output_names")
    if is_functional and isinstance(model.input, dict):
        input_names = list(model.input)
    elif len(declared) == 1:
        return None
    else:
        input_names = [tensor.name for tensor in declared]

    if sorted(input_names) == sorted(column_names):
        return {name: column_names.index(name) for name in input_names}
    if len(declared) > 1:
        raise ValueError(
            f"The model has the inputs {input_names}. Pass X as a dict with those keys, or as a "
            f"DataFrame with just those columns (it has {column_names or 'no names'})."
        )
    return None
