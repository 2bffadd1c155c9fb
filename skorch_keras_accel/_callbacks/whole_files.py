"""Makes skorch's checkpoints write their pickle atomically, so a crash cannot damage the last."""

import functools
import os
from contextlib import ExitStack
from typing import Any

from skorch import NeuralNet
from skorch.callbacks import Callback, Checkpoint, TrainEndCheckpoint

from .._utils.files import replacing
from .._utils.introspection import viewed_as


def with_whole_files(callback: Callback) -> Callback:
    """Return a stand-in for a checkpoint that pickles atomically; other callbacks as they are.

    The stand-in is an instance of a subclass, and shares the callback's `__dict__`. The callback
    itself is not changed, because it is part of the pickle that it writes.
    """
    if not isinstance(callback, Checkpoint | TrainEndCheckpoint) or not callback.f_pickle:
        return callback
    cls: type = type(callback)
    return viewed_as(callback, _atomic_class(cls))


@functools.lru_cache(16)
def _atomic_class(cls: Any) -> type:
    """Return a subclass of a checkpoint class that writes its pickle through `replacing`."""
    if issubclass(cls, TrainEndCheckpoint):
        # A TrainEndCheckpoint leaves the writing to the Checkpoint in its `checkpoint_`.
        return type(cls.__name__, (cls,), {"checkpoint_": property(_atomic_inner_checkpoint)})

    class Atomic(cls):
        # `drafts` exists only during `save_model`. A slot keeps it out of the shared `__dict__`,
        # and so out of the pickle.
        __slots__ = ("drafts",)

        def save_model(self, net: NeuralNet) -> None:
            with ExitStack() as drafts:
                self.drafts = drafts
                try:
                    super().save_model(net)
                finally:
                    del self.drafts

        def _format_target(self, net: NeuralNet, f: object, idx: int) -> object:
            """Give skorch a draft to pickle to, which replaces the file as `save_model` ends."""
            target = super()._format_target(net, f, idx)
            is_saving_pickle = f is self.f_pickle and hasattr(self, "drafts")
            if is_saving_pickle and isinstance(target, str | os.PathLike):
                return self.drafts.enter_context(replacing(target))
            return target

    return Atomic


def _atomic_inner_checkpoint(callback: TrainEndCheckpoint) -> Callback:
    return with_whole_files(vars(callback)["checkpoint_"])
