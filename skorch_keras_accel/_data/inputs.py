"""`InputSpec`: what X looked like when the model was built, and how it reaches the model."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras
import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from .._compat import keras as keras_compat
from .._keras import probe
from .._keras.building import named_parameters
from .._utils.seeding import CPU
from .._utils.types import Params
from . import arrays, columns, integers, map_arrays, stand_ins, tables, to_tensor

#: The attributes in which scikit-learn keeps what it knows of X.
FEATURES = ("n_features_in_", "feature_names_in_")


@dataclass
class InputSpec:
    """The inputs of one model. A new model gets a new spec.

    Attributes
    ----------
    like
        Arrays of no rows, shaped like X.
    column_labels
        The columns of X as text, if it was a table whose names scikit-learn does not check.
    categories
        For a raw table, what `tables.learn` has found in it.
    input_columns
        For a table that feeds several inputs: the column of each, by name.
    dtypes
        The dtypes that the model declares; see `probe.declared_dtypes`.
    frames
        The column names of any frames in a dict X, and of those in y.
    code_tables
        For a raw table, the trained code that stands in for each; see `stand_ins`.
    amounts
        The input and position of each column whose large integers are known to be no ids.
    """

    like: Any = None
    column_labels: list[str] | None = None
    categories: tables.Categories | None = None
    input_columns: dict[str, int] | None = None
    float_dtype: str = "float32"
    dtypes: dict[str | int | None, str] = field(default_factory=dict)
    frames: columns.ColumnNames = field(default_factory=dict)
    code_tables: stand_ins.CodeTables | None = None
    amounts: set[tuple[Any, int]] = field(default_factory=set)

    # Checking

    def learn(self, net: BaseEstimator, X: Any, y: object) -> Any:
        """Return X as checked arrays, and note its features on the net."""
        if is_table := hasattr(X, "columns"):
            self.categories = tables.learn(X) if _wants_raw_table(net, X) else None
            validate_data(net, X, skip_check_array=True)
            self.column_labels = None if hasattr(net, FEATURES[1]) else columns.column_names(X)
        self.frames = columns.frames_in(y, "y")
        if not is_table:
            self.frames |= columns.frames_in(X, "X")
        features = self._features(net, X, "X")
        if not is_table and not isinstance(features, dict):
            validate_data(net, features, skip_check_array=True)
        return features

    def check(self, net: BaseEstimator, X: Any, name: str = "X", in_fit: bool = False) -> Any:
        """Return X as checked arrays, if it has the features that the model was built for."""
        if isinstance(self.like, dict) and hasattr(X, "columns") and self.categories is None:
            X = _by_column(X)
        if is_table := hasattr(X, "columns"):
            validate_data(net, X, reset=False, skip_check_array=True)
            if self.column_labels is not None:
                columns.check_names(self.column_labels, columns.column_names(X) or [], name)
        elif self.frames:
            self.check_frames(X, name)
        features = self._features(net, X, name)
        if isinstance(features, dict):
            if isinstance(self.like, dict) and features.keys() != self.like.keys():
                raise ValueError(
                    f"{name} has the keys {list(features)}, but the net was built for "
                    f"{list(self.like)}."
                )
        # In a fit, scoring callbacks hand back rows of a table as the bare array made of it.
        elif not (is_table or in_fit or _has_width(net, features.shape[1])):
            validate_data(net, features, reset=False, skip_check_array=True)
        return features

    def _features(self, net: BaseEstimator, X: Any, name: str) -> Any:
        if self.categories is None or isinstance(X, dict):  # Callbacks hand back the two inputs.
            return arrays.check_features(X, name, net.allow_nan)
        if not hasattr(X, "columns"):
            raise TypeError(
                f"{name} must be a data frame, since the net was fitted on a raw table."
            )
        return tables.encode(X, self.categories, name, net.allow_nan)

    def shapes(self) -> Params:
        """Return the sizes that a build function may ask for."""
        found: Params = {}
        if self.like is not None:
            found["input_shape"] = map_arrays(lambda array: array.shape[1:], self.like)
        if self.categories is not None:
            found["n_categories"] = tables.n_categories(self.categories)
        return found

    def check_frames(self, data: object, name: str) -> None:
        """Match the frames in X or y to those of the fit. `name` may end in "_val"."""
        for place, given in columns.frames_in(data, name).items():
            known = self.frames.get(place.replace(name, name.removesuffix("_val"), 1))
            is_single = known is not None and len(known) == len(given) == 1
            if known is not None and not is_single:
                columns.check_names(known, given, place)

    def trained_on(self, x: Any, y: Any, is_first: bool) -> "InputSpec":
        """Return the spec of a model that trains on some checked rows, and so on their codes."""
        # A net from an earlier release does not know which of its codes are trained.
        if self.categories is None or not (is_first or self.code_tables):
            return self
        n_codes = tables.n_categories(self.categories)
        earlier = None if is_first else self.code_tables
        return replace(self, code_tables=stand_ins.learn(x["categorical"], y, n_codes, earlier))

    # Reaching the model

    def bound_to(self, model: keras.Model, names: list[str]) -> "InputSpec":
        """Return the spec for a new model, given the names of X's columns if it has any."""
        declared = probe.declared_inputs(model)
        used = {each.dtype for each in (*declared, *keras_compat.all_layers(model))}
        like = probe.describe_declared(model) if self.like is None else self.like
        if like is None:
            raise ValueError(
                "The model declares no input shape. Pass data, as in initialize(X, y), or start "
                "the model with keras.Input."
            )
        is_one_array = isinstance(self.like, np.ndarray)
        by_column = _input_columns(model, names) if declared and is_one_array else None
        float_dtype = "float64" if "float64" in used else "float32"
        dtypes = probe.declared_dtypes(model)
        return replace(
            self,
            like=like,
            input_columns=by_column,
            float_dtype=float_dtype,
            dtypes=dtypes,
            amounts=set(),
        )

    def by_input(self, x: Any) -> dict[Any, Any]:
        """Return checked features by the key of each input. That of a single array is None."""
        x = self._arranged(x)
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

    def _arranged(self, x: Any) -> Any:
        if self.input_columns is not None and not isinstance(x, dict):
            return {name: x[:, index : index + 1] for name, index in self.input_columns.items()}
        return x

    def to_tensors(self, x: Any, device: torch.device) -> Any:
        """Convert checked features to what the model is called with."""
        x = self._arranged(x)
        if self.code_tables:
            x = {**x, "categorical": stand_ins.apply(x["categorical"], self.code_tables)}
        if type(x) is np.ndarray and x.dtype.kind == "f" and self.dtypes.get(None) == "float32":
            return to_tensor(x, self.float_dtype, device)  # The usual case, made quick.
        # A model that was built on floats may not be able to compute with integers.
        as_float = self._was_built_on_floats()

        def convert(array: np.ndarray, name: str | int | None) -> torch.Tensor:
            if "int" not in (dtype := self.dtypes.get(name, "")):
                is_too_wide = bool(dtype) and array.dtype == np.uint64
                return to_tensor(array, self.float_dtype, device, as_float or is_too_wide)
            if array.dtype.name != dtype and not (array.dtype.kind == "i" and dtype == "int64"):
                array = integers.as_integers(array, dtype, "X" if name is None else f"X[{name!r}]")
            return to_tensor(array, self.float_dtype, device)

        if isinstance(x, dict):
            return {name: map_arrays(partial(convert, name=name), each) for name, each in x.items()}
        if isinstance(x, list | tuple):
            return [map_arrays(partial(convert, name=i), each) for i, each in enumerate(x)]
        return convert(x, None)

    def described(self) -> Any:
        """Return arrays of no rows that are shaped like what the model is called with."""
        return probe.describe(self.to_tensors(self.like, CPU))

    def example(self, model: keras.Model) -> Any:
        """Return a few made-up rows to call a model with."""
        return probe.example(self.described(), probe.n_rows(model))


def forget_features(net: BaseEstimator) -> None:
    for name in FEATURES:
        vars(net).pop(name, None)


def takes_any_length(model: keras.Model) -> bool:
    declared = probe.declared_inputs(model)
    return len(declared) == 1 and declared[0].shape[1:2] == (None,)


def _by_column(frame: Any) -> dict[Any, Any]:
    return {column.name: column.to_native() for column in tables.columns_of(frame, "X")}


def _wants_raw_table(net: BaseEstimator, X: Any) -> bool:
    """Tell whether the build function asks for codes. It may have its own use for the name."""
    if (parameter := named_parameters(net.module).get("n_categories")) is None:
        return False
    is_needed = parameter.default is parameter.empty and not hasattr(net, "module__n_categories")
    return is_needed or tables.has_text(X)


def _has_width(net: BaseEstimator, width: int) -> bool:
    """Tell whether an array is sure to pass scikit-learn's check, which is slow, or need not."""
    is_known = getattr(net, FEATURES[0], None) == width and not hasattr(net, FEATURES[1])
    return is_known or takes_any_length(net.module_)


def _input_columns(model: keras.Model, columns: list[str]) -> dict[str, int] | None:
    """Match the inputs of a model to the columns of a table, if it has one input for each."""
    declared = probe.declared_inputs(model)
    structure = model.input if hasattr(model, "output_names") else None
    if len(declared) == 1 and not isinstance(structure, dict):
        return None
    names = list(structure) if isinstance(structure, dict) else [each.name for each in declared]
    if sorted(names) == sorted(columns):
        return {name: columns.index(name) for name in names}
    if len(declared) > 1:
        raise ValueError(
            f"The model has the inputs {names}. Pass X as a dict with those keys, or as a "
            f"DataFrame with just those columns (it has {columns or 'no names'})."
        )
    return None
