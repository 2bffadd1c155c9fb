"""What each callback does, as far as the loop, the engines and the strategies need to know."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from skorch import NeuralNet
from skorch import callbacks as skorch
from skorch.callbacks import Callback
from skorch.callbacks.scoring import ScoringBase

from .._fit.adapter import ModelAdapter
from .._utils.introspection import package_of
from .._utils.overrides import overrides
from .._utils.types import Tensors
from .monitors import monitor_of

BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_grad_computed")
EPOCH_HOOKS = frozenset({"on_epoch_begin", "on_epoch_end"})


@dataclass(frozen=True)
class Traits:
    """The traits of one callback. An unknown one is assumed to do all that its hooks allow.

    Attributes
    ----------
    acts_per_batch, may_change_model
        Whether it must be called between two batches, and may change the model there.
    may_change_data
        Whether it may edit the training data in place.
    reads_batches
        Whether it looks at the rows of a batch, other than to keep their targets.
    reads_outputs, collects_outputs
        Whether it looks at the predictions of training batches, and whether it only keeps them.
    collects_valid_outputs
        Whether it keeps the predictions of validation batches.
    needs_weights_in
        The hooks in which it may read, save or replace the weights, which must then be whole.
    shares_files
        Whether it uses a file all through a fit, which its clones would use too.
    only_logs, only_writes
        With several processes, the first runs it alone if it only logs or only writes files.
    stays_with_caller
        Whether it runs in the calling process when workers make the fit.
    is_muted
        Whether what it prints is dropped in all processes but the first.
    has_test_hooks
        Whether it has Keras's `on_test_begin` and `on_test_end`.
    """

    acts_per_batch: bool = False
    may_change_model: bool = False
    may_change_data: bool = False
    uses_gradients: bool = False
    reads_batches: bool = False
    reads_outputs: bool = False
    collects_outputs: bool = False
    collects_valid_outputs: bool = False
    needs_validation: bool = False
    needs_weights_in: frozenset[str] = frozenset()
    shares_files: bool = False
    only_logs: bool = False
    only_writes: bool = False
    stays_with_caller: bool = False
    is_muted: bool = False
    has_test_hooks: bool = False
    affects_result: bool = True

    def harmless(self, **more: bool) -> "Traits":
        """Return the traits of a callback that is known to leave model and outputs alone."""
        known = dict.fromkeys(("may_change_model", "reads_batches", "reads_outputs"), False)
        return replace(self, needs_weights_in=frozenset(), **{**known, **more})


class OwnCallback(Callback):
    """A callback of this package, which states its own traits."""

    #: Callbacks are called in this order, and in the user's where it is equal. Any other has 0.
    _order = 0

    def _traits(self, assumed: Traits) -> Traits:
        return assumed

    def _after_initialize(self, adapter: ModelAdapter) -> None:
        """Look at a net whose parts have just been built."""

    def _before_fit(self, net: NeuralNet) -> None:
        """Look at the net as the user has left it. Unlike `on_train_begin`, this precedes all."""

    def _after_fit(self, net: NeuralNet) -> None:
        """Clean up. Unlike `on_train_end`, this is called after an error too."""

    def _follow(self, params: Tensors, converters: list[Callable[..., torch.Tensor]]) -> None:
        """Take note that the weights have been sharded or gathered, and convert any copies."""


def _scoring(callback: ScoringBase, traits: Traits) -> Traits:
    return replace(traits, needs_weights_in=frozenset() if callback.use_caching else EPOCH_HOOKS)


def _epoch_scoring(callback: skorch.EpochScoring, traits: Traits) -> Traits:
    outputs = dict.fromkeys(("reads_outputs", "collects_outputs"), callback.on_train)
    outputs["collects_valid_outputs"] = not callback.on_train
    return _scoring(callback, traits.harmless(acts_per_batch=False, **outputs))


HARMLESS: list[type] = [skorch.EpochTimer, skorch.PassthroughScoring, skorch.PrintLog]
HARMLESS += [skorch.ProgressBar, skorch.GradientNormClipping]
#: What is known of skorch's callbacks, by their exact class. A subclass may do anything.
KNOWN: dict[type, Callable[[Callback, Traits], Traits]] = {
    **dict.fromkeys(HARMLESS, lambda _, traits: traits.harmless()),
    skorch.LRScheduler: lambda c, traits: traits.harmless(acts_per_batch=c.step_every != "epoch"),
    skorch.EarlyStopping: lambda c, traits: traits if c.load_best else traits.harmless(),
    skorch.BatchScoring: _scoring,
    skorch.EpochScoring: _epoch_scoring,
}


def traits_of(callback: Callback) -> Traits:
    hooks = {name for name in (*BATCH_HOOKS, *EPOCH_HOOKS) if overrides(callback, name, Callback)}
    logging = skorch.PrintLog.__module__
    loggers = [cls for cls in type(callback).__mro__ if cls.__module__ == logging]
    assumed = Traits(
        acts_per_batch=not hooks.isdisjoint(BATCH_HOOKS),
        may_change_model=not hooks.isdisjoint(BATCH_HOOKS),
        may_change_data=package_of(type(callback)) not in ("skorch", package_of(Traits)),
        uses_gradients="on_grad_computed" in hooks,
        reads_batches=not hooks.isdisjoint(BATCH_HOOKS),
        reads_outputs="on_batch_end" in hooks,
        needs_validation=needs_validation(callback),
        needs_weights_in=EPOCH_HOOKS & hooks,
        shares_files=isinstance(callback, skorch.Checkpoint),
        only_logs=bool(loggers) and not isinstance(callback, skorch.EpochTimer),
        only_writes=isinstance(callback, skorch.TrainEndCheckpoint),
        affects_result=type(callback) not in loggers,
    )
    if isinstance(callback, OwnCallback):
        return callback._traits(assumed)
    return KNOWN[type(callback)](callback, assumed) if type(callback) in KNOWN else assumed


def needs_validation(callback: object) -> bool:
    """Tell whether a skorch or Keras callback does nothing without validation scores."""
    if isinstance(callback, ScoringBase):
        return not callback.on_train
    monitor = monitor_of(callback)
    return monitor is not None and monitor[1].startswith(("val_", "valid_"))
