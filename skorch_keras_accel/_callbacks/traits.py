"""What each callback does, as far as the plan of a fit needs to know."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from skorch import NeuralNet
from skorch import callbacks as skorch
from skorch.callbacks import Callback
from skorch.callbacks.scoring import ScoringBase

from .._utils.introspection import package_of
from .._utils.overrides import overrides
from .._utils.types import Tensors
from . import best_checkpoint
from .monitors import monitor_of

BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_grad_computed")
EPOCH_HOOKS = frozenset({"on_epoch_begin", "on_epoch_end"})

#: Callbacks with their names, as in a net's `callbacks_`.
NamedCallbacks = list[tuple[str, Callback]]


@dataclass(frozen=True)
class Traits:
    """The traits of one callback. An unknown one is assumed to do all that its hooks allow.

    Attributes
    ----------
    acts_per_batch, may_change_model
        Whether it must be called between two batches, and may change the model there.
    may_change_data
        Whether it may edit the training data in place.
    steers_training
        Whether it may change, between two epochs, how the next one goes. Stopping does not count.
    uses_gradients
        Whether it has `on_grad_computed`.
    reads_batches
        Whether it looks at the rows of a batch, other than to keep their targets.
    reads_outputs, collects_train_outputs
        Whether it looks at the predictions of training batches, and whether it only keeps them.
    collects_valid_outputs
        Whether it keeps the predictions of validation batches.
    predicts_train_rows
        Whether it runs the model over all training rows after each epoch.
    needs_validation
        Whether it does nothing without validation scores.
    needs_weights_in
        The hooks in which it may read, save or replace the weights, which must then be whole.
    loads_best
        Whether it is a skorch `Checkpoint` that restores the best epoch as the fit ends.
    shares_files
        Whether it uses a file all through a fit, which its clones would use too.
    only_logs, only_writes
        With several processes, the first runs it alone if it only logs or only writes files.
    stays_with_caller
        Whether it runs in the calling process when workers make the fit.
    needs_one_worker
        Whether only the first of those workers runs it, since all its copies report to one place.
    draws_bar
        Whether it shows a progress bar, so that the net shows none of its own.
    is_muted
        Whether what it prints is dropped in all processes but the first.
    has_test_hooks
        Whether it has Keras's `on_test_begin` and `on_test_end`.
    affects_result
        Whether it belongs in the hash that names a checkpoint.
    """

    acts_per_batch: bool = False
    may_change_model: bool = False
    may_change_data: bool = False
    steers_training: bool = False
    uses_gradients: bool = False
    reads_batches: bool = False
    reads_outputs: bool = False
    collects_train_outputs: bool = False
    collects_valid_outputs: bool = False
    predicts_train_rows: bool = False
    needs_validation: bool = False
    needs_weights_in: frozenset[str] = frozenset()
    loads_best: bool = False
    shares_files: bool = False
    only_logs: bool = False
    only_writes: bool = False
    stays_with_caller: bool = False
    needs_one_worker: bool = False
    draws_bar: bool = False
    is_muted: bool = False
    has_test_hooks: bool = False
    affects_result: bool = True

    def collects(self, training: bool) -> bool:
        """Tell whether the callback keeps the predictions of a training or a validation pass."""
        return self.collects_train_outputs if training else self.collects_valid_outputs

    def leaving_model_alone(self, **further: Any) -> "Traits":
        """Return the traits of a callback that is known to leave model and outputs alone."""
        traits = replace(
            self,
            may_change_model=False,
            reads_batches=False,
            reads_outputs=False,
            needs_weights_in=frozenset(),
        )
        return replace(traits, **further) if further else traits


class OwnCallback(Callback):
    """A callback of this package, which states its own traits."""

    #: Callbacks are called in this order, and in the user's where it is equal. Any other has 0.
    _order = 0

    def _traits(self, assumed: Traits) -> Traits:
        return assumed

    def _after_initialize(self, weight_digests: Callable[[], list[str]]) -> None:
        """Look at a net whose parts have just been built, through the hashes of its weights."""

    def _before_fit(self, net: NeuralNet) -> None:
        """Look at the net as the user has left it. Unlike `on_train_begin`, this precedes all."""

    def _skip_epochs(self, net: NeuralNet, count: int) -> None:
        """Take note that an earlier run has done the first epochs of this fit."""

    def _after_stop(self, net: NeuralNet) -> None:
        """End the last epoch, whose `on_epoch_end` an earlier callback may have cut short."""

    def _after_fit(self, net: NeuralNet) -> None:
        """Clean up. Unlike `on_train_end`, this is called after an error too."""

    def _give_best_weights(self, twin: NeuralNet) -> None:
        """Give a copy of the net the weights that `on_train_end` would restore, if any."""

    def _follow(self, params: Tensors, converters: list[Callable[..., torch.Tensor]]) -> None:
        """Take note that the weights have been sharded or gathered, and convert any copies."""


def given_object(callback: Callback) -> Any:
    """Return the Keras callback behind a bridge, and any other callback as it is."""
    return getattr(callback, "callback", callback)


def traits_of(callback: Callback, use_caching: bool | str = "auto") -> Traits:
    """Return what a callback does. A subclass of one of skorch's callbacks may do anything.

    `use_caching` is the net's parameter. It decides which scorers run the model themselves.
    """
    assumed = _assumed_traits(callback, use_caching)
    if isinstance(callback, OwnCallback):
        return callback._traits(assumed)

    cls = type(callback)
    if cls in HARMLESS:
        return assumed.leaving_model_alone(steers_training=False)
    if cls is skorch.LRScheduler:
        return assumed.leaving_model_alone(acts_per_batch=callback.step_every != "epoch")
    if cls is skorch.EarlyStopping:
        stopping = replace(assumed, steers_training=False)
        return stopping if callback.load_best else stopping.leaving_model_alone()
    if cls is skorch.BatchScoring:
        return replace(assumed, needs_weights_in=_hooks_that_predict(callback, use_caching))
    if cls is skorch.EpochScoring:
        return assumed.leaving_model_alone(
            acts_per_batch=False,
            steers_training=not _is_sklearn_scoring(callback.scoring),
            reads_outputs=callback.on_train,
            collects_train_outputs=callback.on_train,
            collects_valid_outputs=not callback.on_train,
            needs_weights_in=_hooks_that_predict(callback, use_caching),
        )
    return assumed


#: These callbacks of skorch's leave the model and its outputs alone.
HARMLESS = (
    skorch.EpochTimer,
    skorch.PassthroughScoring,
    skorch.PrintLog,
    skorch.ProgressBar,
    skorch.GradientNormClipping,
)


def _is_sklearn_scoring(scoring: object) -> bool:
    """Tell whether a scoring is scikit-learn's. A scorer of the user's gets the whole net."""
    if scoring is None or isinstance(scoring, str):  # None stands for the net's own `score`.
        return True
    return hasattr(scoring, "__module__") and package_of(scoring) == "sklearn"


def uses_cache(scorer: ScoringBase, use_caching: bool | str) -> bool:
    """Tell whether a scorer takes the outputs of the steps. The net's `use_caching` wins."""
    return bool(scorer.use_caching if use_caching == "auto" else use_caching)


def _hooks_that_predict(scorer: ScoringBase, use_caching: bool | str) -> frozenset[str]:
    return frozenset() if uses_cache(scorer, use_caching) else EPOCH_HOOKS


def _assumed_traits(callback: Callback, use_caching: bool | str) -> Traits:
    """Return all that a callback could do with the hooks that it has."""
    hooks = {name for name in (*BATCH_HOOKS, *EPOCH_HOOKS) if overrides(callback, name, Callback)}
    has_batch_hook = not hooks.isdisjoint(BATCH_HOOKS)
    logging_module = skorch.PrintLog.__module__
    logger_classes = [cls for cls in type(callback).__mro__ if cls.__module__ == logging_module]
    scores_train_rows = isinstance(callback, skorch.EpochScoring) and callback.on_train
    return Traits(
        acts_per_batch=has_batch_hook,
        may_change_model=has_batch_hook,
        may_change_data=package_of(type(callback)) not in ("skorch", package_of(Traits)),
        steers_training=not hooks.isdisjoint(EPOCH_HOOKS),
        uses_gradients="on_grad_computed" in hooks,
        reads_batches=has_batch_hook,
        reads_outputs="on_batch_end" in hooks,
        predicts_train_rows=scores_train_rows and not uses_cache(callback, use_caching),
        needs_validation=needs_validation(callback),
        needs_weights_in=EPOCH_HOOKS & hooks,
        loads_best=best_checkpoint.loads_best(callback),
        shares_files=isinstance(callback, skorch.Checkpoint),
        only_logs=bool(logger_classes) and not isinstance(callback, skorch.EpochTimer),
        only_writes=isinstance(callback, skorch.TrainEndCheckpoint),
        draws_bar=isinstance(callback, skorch.ProgressBar),
        affects_result=type(callback) not in logger_classes,
    )


def needs_validation(callback: object) -> bool:
    """Tell whether a skorch or Keras callback does nothing without validation scores."""
    if isinstance(callback, ScoringBase):
        return not callback.on_train
    monitor = monitor_of(callback)
    return monitor is not None and monitor.name.startswith(("val_", "valid_"))
