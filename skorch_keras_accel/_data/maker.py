"""`DatasetMaker`: from the X, y and sample weights of a call to a dataset of checked rows.

X has one of three forms: a dataset already, names that the net's `dataset` reads, or the features.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
from skorch.dataset import Dataset

from .._keras.model import FittedKerasModel
from .._utils.types import AnyDataset, Arrays, Data, Params
from . import arrays, text
from .datasets import Items, Rows, as_dataset, as_given
from .extended import Extended
from .matching import Matcher
from .names import OpenedNames, are_names, open_names, yields_strings
from .reader import Reader


class Given(NamedTuple):
    """Features, targets and sample weights, as the user has given them."""

    X: Any
    y: Any
    weight: Any


class FitArguments(NamedTuple):
    """The arguments of a Keras net's fit, by whom they are for.

    Attributes
    ----------
    for_splitter
        `groups`, if it was passed.
    for_model
        All other keyword arguments.
    """

    train: Given
    valid: Given
    for_splitter: Params
    for_model: Params


def sort_arguments(X: Data, y: Data | None, fit_params: Params) -> FitArguments:
    rest = dict(fit_params)
    train = Given(X, y, rest.pop("sample_weight"))
    valid = Given(rest.pop("X_val"), rest.pop("y_val"), rest.pop("sample_weight_val"))
    for_splitter = {"groups": rest.pop("groups")} if "groups" in rest else {}
    return FitArguments(train, valid, for_splitter, for_model=rest)


@dataclass
class DatasetMaker:
    """Checks data against a model, and makes a dataset of them.

    Attributes
    ----------
    recipe, options
        The net's `dataset` parameter, and its `dataset__*` parameters.
    call_recipe
        skorch's `get_dataset`, which calls the recipe with arrays and the options.
    learn_X
        Takes X and y, notes what a new model's features are like, and returns them checked.
    check_X
        Takes X and its name for errors, and returns it checked against the model's features.
    check_y
        Returns y as checked arrays.
    takes_raw_tables
        Tells whether the model has its own use for the text in a table.
    """

    model: FittedKerasModel
    reader: Reader
    recipe: Any
    options: Params
    call_recipe: Callable[[Any, Any], AnyDataset]
    learn_X: Callable[[Data, Any], Any]
    check_X: Callable[[Data, str], Any]
    check_y: Callable[[Any], Any]
    takes_raw_tables: Callable[[], bool]

    def with_targets(self, given: Given, is_new: bool = False, suffix: str = "") -> AnyDataset:
        """Return a dataset whose rows have their targets and weights.

        `is_new` says that a model is to be built for it. Errors add `suffix` to arguments' names.
        """
        X, y, weight = given
        arrays.refuse_batch_size(weight, "sample_weight" + suffix)
        inputs = self.model.inputs
        matcher = Matcher(self.reader, self.check_y, suffix)

        dataset = as_dataset(X)
        if dataset is not None:
            matched = matcher.match(dataset, y, weight)
            if matched is not dataset:
                inputs.match_target_frames(y, "y" + suffix, is_new=is_new)
            return matched

        opened = self._open_names(X, y, is_new=is_new, suffix=suffix)
        if opened is not None:
            inputs.match_target_frames(y, "y" + suffix, is_new=is_new)
            return matcher.match_names(opened, weight)

        _check_has_rows(X, "X" + suffix)
        if not is_new and text.is_text(X):
            X, y, weight = text.examples(self.model.module, X, y, weight, suffix)
        features = self.learn_X(X, y) if is_new else self.check_X(X, "X" + suffix)
        inputs.check_frames(y, "y" + suffix)
        targets = self.check_y(y)
        arrays.count_rows(**{"X" + suffix: features, "y" + suffix: targets})
        if weight is not None:
            name = "sample_weight" + suffix
            weight = arrays.check_sample_weights(weight, targets, features, name)
        return self._of_arrays(features, targets, weight)

    def for_get_dataset(self, X: Data, y: Data | None) -> AnyDataset:
        """Return a dataset that need have no targets. One that is given is returned as it is."""
        dataset = as_dataset(X)
        if dataset is not None:
            return dataset
        opened = self._open_names(X, y, is_new=False, suffix="")
        if opened is not None:
            return opened.for_prediction(self.reader) if y is None else opened.dataset

        features = self.check_X(X, "X")
        targets = None if y is None else self.check_y(y)
        return self._of_arrays(features, targets, weight=None)

    def has_names(self, X: Any) -> bool:
        """Tell whether X only names the rows, for the user's `dataset` to read them."""
        if self.recipe is Dataset or not callable(self.recipe):
            return False
        return as_dataset(X) is None and are_names(X, takes_raw_tables=self.takes_raw_tables())

    def has_features(self, X: Any) -> bool:
        """Tell whether X holds the features themselves, and so is neither a dataset nor names."""
        return as_dataset(X) is None and not self.has_names(X)

    def for_callbacks(self, given: Given, dataset: AnyDataset) -> tuple[Any, Any]:
        """Return the X and y that callbacks and splitters get, which match the dataset's rows."""
        X, y, _ = given
        if self.has_features(X):
            return getattr(dataset, "X", X), getattr(dataset, "y", y)

        if self.has_names(X) or isinstance(as_dataset(X), Items):
            X = dataset  # skorch's callbacks would take the items of a list for columns.
        if isinstance(dataset, Extended) and dataset.added.y is not None:
            y = dataset.added.y
        return X, y

    def _open_names(self, X: Data, y: Data | None, is_new: bool, suffix: str) -> OpenedNames | None:
        """Open the user's `dataset` for an X that names the rows. Return None for any other X."""
        if not self.has_names(X):
            return None
        opened = OpenedNames(X, y, partial(open_names, self.recipe, self.options, suffix=suffix))
        may_tokenize = text.is_text(X) and (is_new or text.has_preprocessor(self.model.module))
        return None if may_tokenize and yields_strings(opened.dataset) else opened

    def _of_arrays(self, X: Arrays, y: Arrays | None, weight: np.ndarray | None) -> AnyDataset:
        if self.recipe is Dataset and not self.options:
            return Rows(X, y, weight)
        dataset = self.call_recipe(X, y)
        if weight is None:
            return dataset
        # The dataset has been given y, and may have its own reasons to yield none.
        return Matcher(self.reader, check_y=lambda y: y).match(dataset, None, weight)


def _check_has_rows(X: object, name: str) -> None:
    """Refuse what only leads to the data. NumPy would take it for a single value."""
    if isinstance(X, str | PathLike):
        raise ValueError(
            f"{name} is one string or path, but must have a row for each sample. "
            f"{arrays.FILES_ADVICE}"
        )
    if inspect.isgeneratorfunction(X):
        raise TypeError(f"{name} is a generator function. Call it, and set steps_per_epoch.")


def users_datasets(train: AnyDataset, X_val: object) -> list[object]:
    """Return the datasets among the arguments of a fit, as the user has given them."""
    datasets = []
    for dataset in (train, as_dataset(X_val)):
        if dataset is not None and not isinstance(dataset, Rows):
            datasets.append(as_given(dataset))
    return datasets
