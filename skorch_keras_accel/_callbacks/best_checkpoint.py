"""Lets skorch's `Checkpoint(load_best=True)` restore what its own fit has saved.

skorch reads the files again, which any other fit with the same callback may have overwritten, as
the folds of a search do. So each fit keeps their contents until it ends: in memory, or in files of
its own if the model's weights are on disk.
"""

import io
from typing import BinaryIO

import torch
from skorch import NeuralNet
from skorch.callbacks import Callback, Checkpoint

from .._utils import disk
from .._utils.history import history_as_json
from .._utils.modules import replaced
from .._utils.overrides import overrides

#: The attribute in which a checkpoint keeps the contents of its files. The name ends in "_", so it
#: counts as the callback's state, and a resumed fit gets it back.
CONTENTS = "best_contents_"


def loads_best(callback: Callback) -> bool:
    """Tell whether a callback is a `Checkpoint` that loads the best epoch in skorch's way."""
    if not isinstance(callback, Checkpoint) or overrides(callback, "on_train_end", Checkpoint):
        return False
    return callback.load_best and callback.monitor is not None


def forget(callback: Checkpoint) -> None:
    """Drop the contents that a checkpoint has kept."""
    vars(callback).pop(CONTENTS, None)


def keep_if_saved(callback: Checkpoint, net: NeuralNet, *, on_disk: bool) -> None:
    """Keep the net's state, if the last epoch in its history has triggered the checkpoint."""
    if not net.history or not _was_triggered(callback, net):
        return

    contents = {name: _content_of(name, net, on_disk=on_disk) for name in _files_to_load(callback)}
    vars(callback)[CONTENTS] = contents


def restore(callback: Checkpoint, net: NeuralNet) -> None:
    """Load the best state, in place of the callback's `on_train_end`."""
    contents = vars(callback).pop(CONTENTS, None)
    if contents is not None:
        _load(contents, net)
    elif any(epoch.get(callback.event_name) for epoch in net.history):
        callback.on_train_end(net)  # The best epoch is that of an earlier run, and only on disk.


def _was_triggered(callback: Checkpoint, net: NeuralNet) -> bool:
    epoch = net.history[-1]
    if callback.event_name is not None:
        return bool(epoch.get(callback.event_name))
    if callable(callback.monitor):
        return bool(callback.monitor(net))
    return bool(epoch.get(callback.monitor))


def _files_to_load(callback: Checkpoint) -> list[str]:
    """Return the parameters, such as "f_params", that name a file which `load_best` reads."""
    return [
        name
        for name, file in vars(callback).items()
        if name.startswith("f_") and name != "f_pickle" and file is not None
    ]


def _content_of(file_parameter: str, net: NeuralNet, *, on_disk: bool) -> str | torch.Tensor:
    """Return what a checkpoint writes to one of its files."""
    if file_parameter == "f_history":
        return history_as_json(net.history)

    def write(file: BinaryIO) -> None:
        net.save_params(**{file_parameter: file})

    # A net's stored state can hold a tensor, but not bytes.
    if on_disk:
        return disk.written_by(write)
    buffer = io.BytesIO()
    write(buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _load(contents: dict[str, str | torch.Tensor], net: NeuralNet) -> None:
    """Load contents into a net. Those on disk are mapped, not read into memory."""
    if not any(map(disk.is_on_disk, contents.values())):
        net.load_params(**{name: _as_file(content) for name, content in contents.items()})
        return

    stored = {
        name: content if isinstance(content, str) else disk.store(content)
        for name, content in contents.items()
    }
    files = {
        name: io.StringIO(content) if isinstance(content, str) else disk.path_of(content)
        for name, content in stored.items()
    }
    with replaced(net, torch_load_kwargs={"weights_only": True, "mmap": True}):
        net.load_params(**files)


def _as_file(content: str | torch.Tensor) -> io.StringIO | io.BytesIO:
    if isinstance(content, str):
        return io.StringIO(content)
    return io.BytesIO(content.numpy().data)
