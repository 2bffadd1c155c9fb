"""`TabularClassifier` and `TabularRegressor`: the Keras estimators, with a model for tables."""

from functools import partial
from numbers import Integral, Real
from typing import Any, NoReturn, Self

import keras
import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import Tags, check_scalar
from skorch.callbacks import Callback, EarlyStopping
from torch.utils.data import Dataset

from ..callbacks import EMA
from ..classifier import KerasClassifier
from ..net import KerasNet
from ..regressor import KerasRegressor
from . import losses, model
from .training_rows import TrainingRows, read_rows

#: The parameters that go to `model.build`.
MODEL_SETTINGS = ("n_members", "width", "depth", "dropout", "n_bins", "embedding_size")
#: Further parameters of `KerasNet` that have other defaults here.
DEFAULTS: dict[str, Any] = {
    "module": model.build,
    "optimizer": "adamw",
    "allow_nan": "X",
    "verbose": 0,
}
#: From this many rows on, a smaller share of them is enough to stop by.
LARGE_TABLE_ROWS = 3000
LARGE_TABLE_FRACTION = 0.1
WITHOUT_VALIDATION = "To train on all rows, without early stopping, set patience=None."


class TabularNet(KerasNet):
    """The base of the classifier and the regressor. `TabularRegressor` lists the parameters."""

    # A callback that scores the training rows predicts from the outputs of the training steps.
    _default_nonlinearity = staticmethod(model.mean_of_members)

    train_split: Any

    def __init__(
        self,
        *,
        n_members: int = 8,
        width: int = 256,
        depth: int = 2,
        dropout: float = 0.1,
        n_bins: int = 48,
        embedding_size: int = 8,
        lr: float = 0.005,
        batch_size: int = 256,
        max_epochs: int = 200,
        patience: int | None = 16,
        ema_decay: float | None = 0.98,
        **kwargs: Any,
    ) -> None:
        params = {**DEFAULTS, "predict_nonlinearity": self._default_nonlinearity, **kwargs}
        super().__init__(lr=lr, batch_size=batch_size, max_epochs=max_epochs, **params)
        self.n_members = n_members
        self.width = width
        self.depth = depth
        self.dropout = dropout
        self.n_bins = n_bins
        self.embedding_size = embedding_size
        self.patience = patience
        self.ema_decay = ema_decay

    @classmethod
    def from_keras(cls, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise, since a Keras model does not know the columns and categories of its table."""
        raise TypeError(
            f"{cls.__name__} has no from_keras, since it builds its own model, and a Keras model "
            "does not know the columns and categories of its table. Store the net with pickle or "
            "save_state. For a model that takes arrays, use from_keras of KerasClassifier or "
            "KerasRegressor."
        )

    def initialize_module(self) -> Self:
        """Build the model from the settings."""
        if self.module is not model.build:
            raise ValueError(
                f"{type(self).__name__} builds its own model, so it takes no module. Give yours to "
                "KerasClassifier or KerasRegressor."
            )
        for name in ("n_members", "width", "depth", "n_bins", "embedding_size"):
            check_scalar(getattr(self, name), name, Integral, min_val=1)
        _check_share(self.dropout, "dropout")
        return super().initialize_module()

    def get_params_for(self, prefix: str) -> dict[str, Any]:
        """Return the arguments for a part of the net. The model's are ordinary parameters.

        When `set_params` changes the result, the net builds that part again before it next trains.
        """
        params = super().get_params_for(prefix)
        if prefix != "module":
            return params

        for name in MODEL_SETTINGS:
            if name in params:
                raise ValueError(f"{type(self).__name__} takes {name}, not module__{name}.")
            value = getattr(self, name)
            # A search may pass NumPy's numbers, which Keras's layers refuse.
            params[name] = value.item() if isinstance(value, np.generic) else value
        return params

    def get_default_callbacks(self) -> list[tuple[str, Callback]]:
        """Add the average of the weights and early stopping, unless the user brings their own."""
        callbacks = list(super().get_default_callbacks())
        if self.ema_decay is not None and not self._has_callback(EMA):
            _check_share(self.ema_decay, "ema_decay")
            decay = partial(warming_decay, final_decay=float(self.ema_decay))
            callbacks.append(("ema", EMA(decay)))
        if self._stops_by_patience():
            check_scalar(self.patience, "patience", Integral, min_val=1)
            stopping = EarlyStopping(patience=self.patience, load_best=True)
            callbacks.append(("early_stopping", stopping))
        return callbacks

    def _stops_by_patience(self) -> bool:
        has_own = self._has_callback(EarlyStopping, keras.callbacks.EarlyStopping)
        return self.patience is not None and not has_own

    def _has_callback(self, *classes: type) -> bool:
        """Tell whether `callbacks` has one of these. An item may be a pair of a name and one."""
        items = self.callbacks if isinstance(self.callbacks, list) else []
        given = [item[-1] if isinstance(item, tuple | list) else item for item in items]
        return any(isinstance(callback, classes) for callback in given)

    def get_split_datasets(self, X: Any, y: Any = None, **fit_params: Any) -> tuple[Any, Any]:
        """Split as usual, but let "auto" hold out a tenth of a large table in place of a fifth."""
        train: Any
        valid: Any
        try:
            train, valid = super().get_split_datasets(X, y, **fit_params)
        except ValueError as error:  # For example, there is only one row.
            error.add_note(WITHOUT_VALIDATION)
            raise
        if (
            valid is None
            and "early_stopping" in dict(self.callbacks_)
            and self._stops_by_patience()
        ):
            raise ValueError(
                f"train_split={self.train_split!r} leaves no rows to stop by. {WITHOUT_VALIDATION}"
            )
        if self.train_split != "auto" or valid is None:
            return train, valid
        if len(train) + len(valid) < LARGE_TABLE_ROWS:
            return train, valid

        # "auto" has found that validation rows are needed. They are drawn as for a given fraction.
        self.train_split = LARGE_TABLE_FRACTION
        try:
            return super().get_split_datasets(X, y, **fit_params)
        finally:
            self.train_split = "auto"

    def adapt_module(self, dataset: Dataset[Any]) -> None:
        """Let the model learn its scales and its bins from the training rows."""
        self._adapt_to(read_rows(self.get_iterator(dataset)))

    def _adapt_to(self, rows: TrainingRows) -> None:
        self.module_.get_layer("numbers").adapt(rows.numbers, rows.weights)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = False
        return tags

    def __repr__(self) -> str:
        # scikit-learn would list every parameter that comes through `**kwargs`, changed or not.
        plain = TabularClassifier() if is_classifier(self) else TabularRegressor()
        defaults = plain.get_params(deep=False)
        changed = [
            f"{name}={value!r}"
            for name, value in sorted(self.get_params(deep=False).items())
            if name not in defaults or repr(value) != repr(defaults[name])
        ]
        return f"{type(self).__name__}({', '.join(changed)})"


class TabularClassifier(TabularNet, KerasClassifier):
    """A classifier for a raw table: binary, multiclass or multilabel.

    It has the model and the parameters of `TabularRegressor`, and `class_weight`, `classes_` and
    the methods of `KerasClassifier`. It takes no `ignore_label`.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"size": [1.0, None, 3.0, 4.0], "color": ["red", "blue"] * 2})
    >>> net = TabularClassifier(max_epochs=20, patience=None).fit(table, ["yes", "no"] * 2)
    >>> net.predict(table).tolist()
    ['yes', 'no', 'yes', 'no']
    """

    def initialize_module(self) -> Self:
        """Build the model from the settings.

        Returns
        -------
        self
        """
        # The label would be hidden by a Keras mask, which the members' losses do not get.
        if self.ignore_label is not None:
            raise ValueError(
                f"{type(self).__name__} takes no ignore_label. Drop the rows that have the label "
                f"{self.ignore_label!r}."
            )
        return super().initialize_module()


class TabularRegressor(TabularNet, KerasRegressor):
    """A regressor for a raw table, with text, dates and missing values, of one target or several.

    The model is TabM: an MLP that is an ensemble of members with shared weights, on learnt
    embeddings of the columns. It scales the numbers and the targets itself. Training stops early,
    and keeps the best weights.

    Parameters
    ----------
    n_members : int, default=8
        The size of the ensemble. The time of an epoch grows in proportion.
    width : int, default=256
        The units in each hidden layer.
    depth : int, default=2
        The number of hidden layers.
    dropout : float, default=0.1
        The share of the hidden units that a training step drops.
    n_bins : int, default=48
        The most pieces in the embedding of a number. Fewer give a smoother model.
    embedding_size : int, default=8
        The length of the vector for each column.
    lr : float, default=0.005
        The learning rate of the optimizer, which is AdamW.
    batch_size : int, default=256
    max_epochs : int, default=200
    patience : int or None, default=16
        Stop after this many epochs without a better validation loss. Unless you pass `X_val` or
        set `train_split`, a fifth of the rows are held out for that, or a tenth from 3,000 rows
        on. None trains on all rows for `max_epochs` epochs.
    ema_decay : float or None, default=0.98
        The net validates and predicts with a moving average of its weights, of which each step
        keeps this share. None turns that off, which lets `vectorized` stack nets.
    **kwargs
        The other parameters of `KerasNet`, such as `random_state` and `num_processes`. `verbose` is
        0 by default. An `EarlyStopping` or an `EMA` among the `callbacks` replaces the net's own.
        A `criterion` must be a Keras loss; see the notes.

    Attributes
    ----------
    module_ : keras.Model
        It takes the table's numbers and codes, and predicts in the unit of the targets.
    categories_ : dict
        The values of each text or categorical column, in the order of their codes from 1.

    Notes
    -----
    The model is the "mini" form of TabM (Gorishniy, Kotelnikov and Babenko, "TabM: Advancing
    Tabular Deep Learning with Parameter-Efficient Ensembling", ICLR 2025). Each column becomes a
    vector, a number by a piecewise-linear function. The members share the hidden layers, and each
    has its own input factors and output layer. Unlike in the paper, the bins divide a column's
    distinct values, categories get embeddings, the members share a dropout mask, and the weights
    are averaged over the last steps.

    Each member is trained on the `criterion`. The squared error, the absolute error and the
    Poisson loss measure each target in its standard deviations, so that several targets count
    alike. Any other loss gets the targets in their own unit, which is thus that of Huber's `delta`.
    Its result is divided by a constant, so use `metrics` to see an error in that unit. While the
    net trains with "poisson" or "msle", predictions stay above zero and a negative y is refused.

    With `training=True`, the output of `module_` has an axis for the members after the rows. To
    load its `.keras` file, import one of the two estimators first. The model computes in float32,
    so a target whose values differ only beyond that precision is refused. The two estimators have
    no `from_keras`, so store them with pickle or `save_state`.

    Both estimators pass scikit-learn's estimator checks. The two checks that compare weights with
    repeated rows need float64, full batches, `dropout=0` and `patience=None`.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=50)})
    >>> TabularRegressor(max_epochs=2).fit(table, range(50)).predict(table).shape
    (50,)
    """

    _default_nonlinearity = staticmethod(model.mean_in_float64)

    def initialize_criterion(self) -> Self:
        """Choose the loss, and let a new model's predictions have the range that the loss needs.

        Returns
        -------
        self
        """
        super().initialize_criterion()
        if not self.initialized_:  # A fitted net predicts as before until it is trained again.
            self._match_range_to_loss()
        return self

    def on_train_begin(self, net: KerasNet, X: Any = None, y: Any = None, **kwargs: Any) -> None:
        """Follow a change of the loss, by `set_params` or by `module_.compile`.

        Parameters
        ----------
        net, X, y, **kwargs
            As for a skorch callback.
        """
        super().on_train_begin(net, X=X, y=y, **kwargs)
        if y is not None:
            self._check_range(np.asarray(y, dtype=float))
        self._match_range_to_loss()

    def _adapt_to(self, rows: TrainingRows) -> None:
        super()._adapt_to(rows)
        targets = rows.y.astype(float)
        self._check_range(targets)  # `on_train_begin` does not get the targets of a dataset.
        self.module_.get_layer("target_scale").adapt(targets, rows.weights)

    def _match_range_to_loss(self) -> None:
        self.module_.get_layer("target_scale").is_positive = losses.is_logarithmic(self.criterion_)

    def _check_range(self, targets: np.ndarray) -> None:
        if losses.is_logarithmic(self.criterion_) and (targets < 0).any():
            raise ValueError(
                f"criterion={self.criterion_!r} takes a logarithm, so it is for counts and other "
                f"amounts, but y has the value {np.nanmin(targets):g}. Use another criterion."
            )


def warming_decay(n_updates: int, final_decay: float) -> float:
    """Return a decay with which the average covers about the last tenth of the updates so far.

    A small table has only a few updates in an epoch. With the final decay from the start, the
    average would stay near the untrained weights for dozens of epochs.
    """
    return min(final_decay, n_updates / (n_updates + 10))


def _check_share(value: object, name: str) -> None:
    check_scalar(value, name, Real, min_val=0, max_val=1, include_boundaries="left")
