"""Makes skorch's checkpoints replace a pickle only once the new one is whole."""

import functools
import os
from contextlib import ExitStack
from typing import Any

from skorch.callbacks import Checkpoint, TrainEndCheckpoint

from .._state.files import replacing


def with_whole_files(callback: Any) -> Any:
    """Return a callback as it should be called. The net's own object stays as it is."""
    if not isinstance(callback, Checkpoint | TrainEndCheckpoint) or not callback.f_pickle:
        return callback
    # Both share one `__dict__`. Changing the callback itself would change the pickle it writes.
    cls: Any = type(callback)
    view: Any = object.__new__(_careful_class(cls))
    view.__dict__ = vars(callback)
    return view


@functools.lru_cache(16)
def _careful_class(cls: Any) -> type:
    if issubclass(cls, TrainEndCheckpoint):
        inner = property(lambda self: with_whole_files(vars(self)["checkpoint_"]))
        return type(cls.__name__, (cls,), {"checkpoint_": inner})

    class Careful(cls):
        __slots__ = ("drafts",)

        def save_model(self, net: Any) -> None:
            with ExitStack() as self.drafts:
                try:
                    super().save_model(net)
                finally:
                    del self.drafts

        def _format_target(self, net: Any, f: Any, idx: int) -> Any:
            target = super()._format_target(net, f, idx)
            is_saving = f is self.f_pickle and hasattr(self, "drafts")
            if is_saving and isinstance(target, str | os.PathLike):
                return self.drafts.enter_context(replacing(target))
            return target

    return Careful
