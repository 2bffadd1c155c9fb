"""`KerasNet`: any Keras model as a scikit-learn estimator."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
import torch
from skorch.dataset import Dataset
from skorch.utils import to_numpy
from torch.utils.data import DataLoader

from ._compat import keras as keras_compat
from ._data.arrays import leaves, map_arrays
from ._data.datasets import as_dataset
from ._keras import offload, probe
from ._net.predicting import Predicting
from ._random import Stream, seeded
from ._targets import Reconstruction

#: What Keras's `fit` calls things that are set elsewhere here.
KERAS_FIT_ARGUMENTS = {
    "validation_data": "X_val and y_val",
    "validation_split": "the parameter train_split",
    "shuffle": "the parameter iterator_train__shuffle",
}


class KerasNet(Predicting):
    """A Keras model as a scikit-learn estimator: `AccelerateMixin` on a skorch `NeuralNet`.

    It hands X and y to the model and its loss as they are, and predicts the model's output. For
    the usual tasks see `KerasClassifier`, `KerasRegressor` and `KerasTransformer`.

    Parameters
    ----------
    module : callable, keras.Model subclass or keras.Model
        A function or class is called with the `module__*` parameters, and with `input_shape`,
        `n_features_in`, `n_outputs` and `n_classes` where it names them. A model is copied.
    criterion : str, class, instance, function or None, default=None
        A Keras loss or a torch criterion. None takes the compiled one, else the task's default.
    optimizer : str, class, instance or None, default=None
        A Keras optimizer or a torch optimizer class. None takes the compiled one, else Adam.
    lr : float, Keras schedule or None, default=None
        None leaves the optimizer's own learning rate.
    metrics : list or None, default=None
        Keras metrics for `history`. None takes the compiled ones.
    max_epochs : int, default=10
    batch_size : int, default=128
        -1 takes all rows.
    train_split : "auto", None, float or callable, default="auto"
        "auto" holds out 20% of the rows if a callback needs validation scores, else none.
    callbacks : list or None, default=None
        skorch and Keras callbacks.
    engine : {"auto", "eager", "traced"}, default="auto"
        "eager" runs the model's Python on every batch. "traced" replays a recording of it, or
        raises if that could change the result. "auto" traces where that is safe and pays.
    compile : bool, default=False
        Apply `torch.compile` to the traced step.
    distribution : "fsdp", keras.distribution object, callable or None, default=None
        Shards the weights among the processes of a fit: layer by layer with FSDP, or by the
        layouts of a `ModelParallel`. A function is called in each process, and returns one of
        those. None takes that of `keras.distribution.set_distribution` or the accelerator.
    accelerator, device, mixed_precision, gradient_accumulation_steps, num_processes, \
random_state, unwrap_after_train
        See `AccelerateMixin`.
    iterator_train
        As in `skorch.NeuralNet`, except that training rows are shuffled by default.
    iterator_valid, dataset, predict_nonlinearity, warm_start, verbose, use_caching, \
torch_load_kwargs
        As in `skorch.NeuralNet`.
    **kwargs
        Routed parameters, such as `module__hidden` or `optimizer__weight_decay`.

    Attributes
    ----------
    module_ : keras.Model
        The trained model, compiled with the Keras loss, optimizer and metrics in use.
    history : skorch.history.History
    engine_ : {"eager", "traced", "stacked"}
        The engine that the last training ended on; "stacked" only inside `vectorized`.
    engine_reason_ : str or None
        Why it was eager or, inside `vectorized`, not stacked.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        The columns of X, if it was a table.

    Examples
    --------
    >>> import keras
    >>> def build(input_shape, n_outputs):
    ...     return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])
    >>> net = KerasNet(build, criterion="huber", verbose=0).fit(np.eye(4), np.ones((4, 2)))
    >>> net.predict(np.eye(4)).shape
    (4, 2)
    """

    def __init__(
        self,
        module: Any,
        criterion: Any = None,
        *,
        optimizer: Any = None,
        lr: Any = None,
        metrics: Any = None,
        max_epochs: int = 10,
        batch_size: int = 128,
        train_split: Any = "auto",
        callbacks: Any = None,
        engine: str = "auto",
        compile: bool = False,
        distribution: Any = None,
        accelerator: Any = None,
        device: str | torch.device | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int | None = None,
        num_processes: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        unwrap_after_train: bool = True,
        iterator_train: Any = DataLoader,
        iterator_valid: Any = DataLoader,
        dataset: Any = Dataset,
        predict_nonlinearity: Any = "auto",
        warm_start: bool = False,
        verbose: int = 1,
        use_caching: bool | str = "auto",
        torch_load_kwargs: dict[str, Any] | None = None,
        callbacks__print_log__sink: Callable[[str], Any] | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            module,
            criterion,
            optimizer=optimizer,
            lr=lr,
            max_epochs=max_epochs,
            batch_size=batch_size,
            train_split=train_split,
            callbacks=callbacks,
            compile=compile,
            accelerator=accelerator,
            device=device,
            mixed_precision=mixed_precision,
            gradient_accumulation_steps=gradient_accumulation_steps,
            num_processes=num_processes,
            random_state=random_state,
            unwrap_after_train=unwrap_after_train,
            iterator_train=iterator_train,
            iterator_valid=iterator_valid,
            dataset=dataset,
            predict_nonlinearity=predict_nonlinearity,
            warm_start=warm_start,
            verbose=verbose,
            use_caching=use_caching,
            torch_load_kwargs=torch_load_kwargs,
            callbacks__print_log__sink=callbacks__print_log__sink,
            **kwargs,
        )
        self.metrics = metrics
        self.engine = engine
        self.distribution = distribution
        self._params_to_validate.discard("callbacks__print_log__sink")
        for name in ("history_", "initialized_", "virtual_params_"):
            if not self.__dict__[name] and not isinstance(self.__dict__[name], list):
                del self.__dict__[name]  # The class has these defaults.

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Build a new model, unless `warm_start` is set, and train it for `max_epochs` epochs.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
        y : array-like, dict of arrays or None
        sample_weight : array-like of shape (n_samples,) or None
            Rescaled to a mean of 1 over the training rows.
        X_val, y_val, sample_weight_val
            Validation data, in place of a split.
        **fit_params
            `groups` for the splitter, and keyword arguments for the model's `call`.
        """
        valid = X_val, y_val, sample_weight_val
        return self._train((X, y, sample_weight), valid, None, not self.warm_start, fit_params)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        **fit_params: Any,
    ) -> Self:
        """Train for `max_epochs` more epochs. `classes` names labels that y may still lack."""
        valid = X_val, y_val, sample_weight_val
        return self._train((X, y, sample_weight), valid, classes, False, fit_params)

    def initialize(self, X: Any = None, y: Any = None) -> Self:
        """Build the model, its loss and its optimizer for data like X and y, without training."""
        with self._undone_if_refused():
            if X is not None:
                with seeded(0):
                    dataset = self._read(X, y, None, reset=True)
                    self._learn_data(dataset, self._telling_targets(dataset), None)
            elif "_targets" not in self.__dict__:
                self._targets = self._learn_targets(None, None)
            self._validate_params()
            self._targets = copy.copy(self._targets)  # A refusal must find the old one unchanged.
            self.__dict__.update(initialized_=False, _outdated=frozenset())
            for name in ("engine_", "engine_reason_"):
                self.__dict__.pop(name, None)
            return super().initialize()

    @classmethod
    def from_keras(
        cls,
        model_or_path: Any,
        *,
        classes: Any = None,
        max_memory: int | str | dict[int | str, int | str] | None = None,
        offload_folder: str | os.PathLike[str] | None = None,
        **params: Any,
    ) -> Self:
        """Wrap a trained model or a `.keras` file, to predict at once or to go on training it.

        `partial_fit` fine-tunes the model, with the state of its optimizer unless `optimizer` is
        given. `fit` and each fold of a search start from its weights, with a new optimizer.

        Parameters
        ----------
        model_or_path : keras.Model, str or path-like
            A model is copied. Load a file with custom classes yourself, and pass the model.
        classes : array-like or None, default=None
            For a classifier, the label of each output unit, in the model's order; for a single
            unit, the labels of 0 and 1. None numbers them.
        max_memory : int, str, dict or None, default=None
            How much RAM the weights of a file may take, as bytes or as in "2GB"; or how much of
            each device, as in `{0: "10GB", "cpu": "30GB"}`. The rest stay on disk.
        offload_folder : str, path-like or None, default=None
            Where on disk. None takes the system's temporary directory. With this or `max_memory`
            the net can only predict.
        **params
            Parameters of the net.
        """
        model = model_or_path
        with seeded(0), keras.device("cpu"), keras_compat.without_distribution():
            if max_memory is not None or offload_folder is not None:
                model = offload.load(model, max_memory, offload_folder)
            elif isinstance(model, str | os.PathLike):
                model = keras.saving.load_model(model)
        if not isinstance(model, keras.Model) or not model.built:
            raise TypeError(f"from_keras needs a built keras.Model or its file, got {model!r}.")
        net = cls(model, **params)
        net._targets = net._trained_targets(classes)
        net.initialize()
        if isinstance(net._like, np.ndarray) and net._like.ndim > 1 and not net._takes_any_length():
            net.n_features_in_ = net._like.shape[1]
        trained = getattr(model, "optimizer", None)
        if net.optimizer is None and trained is not None and trained.built:
            net.optimizer_.take_over(trained, model)
        return net

    def _trained_targets(self, classes: Any) -> Any:
        if classes is not None:
            raise ValueError(f"classes has no meaning for a {type(self).__name__}.")
        return self._learn_targets(None, None)

    def _train(
        self, train: Any, valid: Any, classes: Any, restart: bool, fit_params: dict[str, Any]
    ) -> Self:
        """Check everything, build what is missing, then hand over to skorch's loop."""
        offload.refuse(self.module, "trained")
        with self._undone_if_refused():
            self.check_training_readiness()
            self._validate_params()
            restart = restart or not self.initialized_ or "module" in self._outdated
            with seeded(0):  # Looking into a dataset may draw random numbers.
                dataset = self._read(*train, reset=restart)
                y = self._telling_targets(dataset)
                if restart:
                    self._learn_data(dataset, y, classes)
            if restart:
                self.initialize()
            else:
                self._check_classes(classes)
                self._update_components()
            if y is not None:
                self._check_targets(dataset, y)
            if as_dataset(train[0]) is None:
                self._warn_of_rounding(train[0], dataset)

            # Callbacks and splitters get checked arrays, to match the rows of the dataset.
            X, y = train[:2]
            if as_dataset(X) is None:
                X, y = getattr(dataset, "X", X), getattr(dataset, "y", y)
            groups = {"groups": fit_params.pop("groups")} if "groups" in fit_params else {}
            self._check_fit_params(fit_params, X)

            @functools.cache  # Asked for again, as a resumed fit takes over the earlier seed.
            def split(seed: int) -> tuple[Any, Any]:
                with seeded(seed, Stream.SPLIT):
                    return self._training_and_validation(dataset, y, valid, groups)

            split(self._seed())
            if self._starts_workers():
                return self._in_workers("_train", train, valid, classes, False, fit_params | groups)
            with self._training() as runtime:
                runtime.data, runtime.split = (dataset, y, valid, groups), split
                return self._train_on(X, y, None, fit_params)

    def _learn_data(self, dataset: Any, y: Any, classes: Any) -> None:
        """Note what a new model must fit."""
        self._like = probe.describe(self._first_block(dataset)[0])
        self._targets = self._learn_targets(y, classes)

    def _check_targets(self, dataset: Any, y: Any) -> None:
        """Refuse a dataset, whose targets are like `y`, if the built net cannot train on it."""
        self._targets.check(y)

    def _check_classes(self, classes: Any) -> None:
        """Refuse `classes` in a later `partial_fit` if they are not the net's."""

    def _check_fit_params(self, fit_params: dict[str, Any], X: Any) -> None:
        accepted = inspect.signature(self.module_.call).parameters
        takes_any = self._overridden(["infer", "train_step", "train_step_single"])
        for name, value in fit_params.items():
            if name == "epochs":
                self._epochs(value)
                continue
            if name in ("training", "mask") or not (name in accepted or takes_any):
                known = f"the parameter {name}" if name in self._get_param_names() else None
                instead = KERAS_FIT_ARGUMENTS.get(name, known)
                raise TypeError(
                    f"fit got the argument {name!r}, which the model's call does not take."
                    + (f" Use {instead}." if instead else "")
                )
            if np.ndim(value) and as_dataset(X) is None and len(value) == leaves(X)[0].shape[0]:
                raise ValueError(
                    f"The fit argument {name!r} has a value per row, but would reach every batch "
                    "whole. Put it in a dict with the features, as a further input."
                )

    def _training_and_validation(
        self, dataset: Any, y: Any, valid: Any, groups: dict[str, Any]
    ) -> tuple[Any, Any]:
        if valid[0] is None:
            if any(each is not None for each in valid):
                raise ValueError("y_val and sample_weight_val need X_val.")
            train, held_out = self.get_split_datasets(dataset, y, **groups)
            if held_out is None and (names := self._needing_validation()):
                raise ValueError(
                    f"The callback {names[0]} needs validation scores, but train_split="
                    f"{self.train_split!r} gives none. Use train_split='auto', or pass X_val."
                )
            return train, held_out
        if self.train_split not in ("auto", None, False) or groups:
            raise ValueError(
                "X_val cannot be combined with groups or with a train_split, got train_split="
                f"{self.train_split!r}. Leave it at 'auto'."
            )
        held_out = self._read(*valid, reset=False, suffix="_val")
        reconstructs = isinstance(self._targets, Reconstruction)
        if (y_val := self._telling_targets(held_out)) is not None:
            self._targets.check(y_val)
        elif self._first_block(dataset)[1] is not None and not reconstructs:
            raise ValueError("X_val needs y_val, since the net trains on y.")
        return dataset, held_out

    def forward(self, X: Any, training: bool = False, device: Any = "cpu") -> Any:
        """Return the model's output as a tensor, or as a list or dict of them."""
        batches = self.forward_iter(X, training=training, device=device)
        return map_arrays(lambda *parts: torch.cat(parts), *batches)

    def predict(self, X: Any) -> Any:
        """Return the model's output as an array, or as a list or dict of them."""
        nonlinearity = self._get_predict_nonlinearity()
        return to_numpy(nonlinearity(self.forward(X)))

    def predict_proba(self, X: Any) -> Any:
        """Return the same as `predict`, as a skorch `NeuralNet` does."""
        return KerasNet.predict(self, X)

    def _get_predict_nonlinearity(self) -> Callable[[Any], Any]:
        self.check_is_fitted()
        if isinstance(self.predict_nonlinearity, str) and self.predict_nonlinearity == "auto":
            return self._auto_nonlinearity
        return super()._get_predict_nonlinearity()

    def _auto_nonlinearity(self, y_pred: Any) -> Any:
        return y_pred

    def _facts(self) -> dict[str, str]:
        facts, policy = super()._facts(), self.module_.dtype_policy
        if policy.compute_dtype != policy.variable_dtype:
            facts["Precision"] += f", {policy.name}"
        engine, reason = getattr(self, "engine_", "none yet"), getattr(self, "engine_reason_", None)
        return {**facts, "Engine": engine if reason is None else f"{engine}, because {reason}"}

    def _weights(self) -> list[torch.Tensor]:
        return [variable.value for variable in self.module_.weights]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        return tags
