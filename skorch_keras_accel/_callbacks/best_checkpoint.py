"""Lets skorch's `Checkpoint(load_best=True)` restore what its own fit has saved.

skorch reads the files again, which any other fit with the same callback may have overwritten, as
the folds of a search do. So each fit keeps their contents in memory until it ends.
"""

import io

import torch
from skorch import NeuralNet
from skorch.callbacks import Callback, Checkpoint

from .._utils.history import history_as_json
from .._utils.overrides import overrides

#: The callback's attribute for the contents. As it ends in "_", a resumed fit gets it back.
CONTENTS = "best_contents_"


def loads_best(callback: Callback) -> bool:
    if not isinstance(callback, Checkpoint) or overrides(callback, "on_train_end", Checkpoint):
        return False
    return callback.load_best and callback.monitor is not None


def forget(callback: Checkpoint) -> None:
    vars(callback).pop(CONTENTS, None)


def keep_if_saved(callback: Checkpoint, net: NeuralNet) -> None:
    """Keep the net's state, if the last epoch in its history has triggered the checkpoint."""
    if not net.history or not _was_triggered(callback, net):
        return
    contents: dict[str, str | torch.Tensor] = {}
    for name, file in vars(callback).items():
        if not name.startswith("f_") or name == "f_pickle" or file is None:
            continue
        if name == "f_history":
            contents[name] = history_as_json(net.history)
        else:
            buffer = io.BytesIO()
            net.save_params(**{name: buffer})
            contents[name] = _as_tensor(buffer.getvalue())
    vars(callback)[CONTENTS] = contents


def restore(callback: Checkpoint, net: NeuralNet) -> None:
    """Load the best state, in place of the callback's `on_train_end`."""
    contents = vars(callback).pop(CONTENTS, None)
    if contents is not None:
        net.load_params(**{name: _as_file(content) for name, content in contents.items()})
    elif any(epoch.get(callback.event_name) for epoch in net.history):
        callback.on_train_end(net)  # The best epoch is that of an earlier run, and only on disk.


def _was_triggered(callback: Checkpoint, net: NeuralNet) -> bool:
    epoch = net.history[-1]
    if callback.event_name is not None:
        return bool(epoch.get(callback.event_name))
    return bool(
        callback.monitor(net) if callable(callback.monitor) else epoch.get(callback.monitor)
    )


def _as_tensor(content: bytes) -> torch.Tensor:
    """A net's state cannot hold bytes."""
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _as_file(content: str | torch.Tensor) -> io.StringIO | io.BytesIO:
    return io.StringIO(content) if isinstance(content, str) else io.BytesIO(content.numpy().data)
