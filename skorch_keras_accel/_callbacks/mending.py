"""Calls the hooks between epochs, and mends skorch's callbacks where they would go wrong."""

from skorch import NeuralNet
from skorch.callbacks import Callback, EarlyStopping, LRScheduler, ProgressBar

from .._fit.model import FittedModel
from .._utils.modules import replaced
from .._utils.types import Params
from . import best_checkpoint, states
from .accuracy import with_quick_accuracy
from .monitors import monitoring
from .snapshots import CheaplyCopied
from .whole_files import with_whole_files


def call_hook(
    callback: Callback, hook: str, net: NeuralNet, kwargs: Params, *, name: str, model: FittedModel
) -> None:
    """Call a hook other than those of a batch. `name` is the callback's name in the net."""
    if hook == "on_train_begin" and isinstance(callback, LRScheduler):
        is_resumed = bool(model.callback_states.get(name))
        states.begin_schedule(callback, net, kwargs, is_resumed=is_resumed)
    elif hook == "on_epoch_begin" and _would_measure_data(callback, net):
        with replaced(callback, batches_per_epoch="count"):
            callback.on_epoch_begin(net, **kwargs)
    elif hook == "on_epoch_end":
        with monitoring(callback, net):
            _mended(callback, model).on_epoch_end(_net_for(callback, net, model), **kwargs)
        if best_checkpoint.loads_best(callback):
            best_checkpoint.keep_if_saved(callback, net, on_disk=model.is_on_disk())
    elif hook == "on_train_end" and best_checkpoint.loads_best(callback):
        best_checkpoint.restore(callback, net)
    elif hook == "on_train_end" and type(callback) is EarlyStopping and not net.history:
        return  # No epoch has run, and skorch would fail as it looks up the last one.
    elif hook == "on_train_end":
        _mended(callback, model).on_train_end(_net_for(callback, net, model), **kwargs)
    else:
        getattr(callback, hook)(net, **kwargs)


def give_best_weights(callback: Callback, twin: NeuralNet, twin_model: FittedModel) -> None:
    """Give a copy of the net the weights that a skorch callback would restore, if any."""
    if best_checkpoint.loads_best(callback):
        best_checkpoint.restore(_silent_copy(callback), twin)
    elif isinstance(callback, EarlyStopping) and callback.load_best:
        with_all_weights = _NetWithModule(twin, twin_model.module_state())
        EarlyStopping.on_train_end(_silent_copy(callback), with_all_weights)


def _mended(callback: Callback, model: FittedModel) -> Callback:
    return with_quick_accuracy(with_whole_files(callback), model.own_accuracy)


def _net_for(callback: Callback, net: NeuralNet, model: FittedModel) -> NeuralNet:
    """Return the net, as `EarlyStopping` needs it: with all weights in `module_.state_dict`."""
    if not (isinstance(callback, EarlyStopping) and callback.load_best):
        return net
    state = model.module_state()
    return net if state is model.module else _NetWithModule(net, CheaplyCopied(state))


class _NetWithModule:
    """Stands in for a net during one hook, with another object as its `module_`."""

    def __init__(self, net: NeuralNet, module: object) -> None:
        self._original = net
        self.module_ = module

    def __getattr__(self, name: str) -> object:
        return getattr(self._original, name)


def _would_measure_data(callback: Callback, net: NeuralNet) -> bool:
    """Tell whether a progress bar would take the dataset's length for that of a fixed epoch."""
    is_automatic = isinstance(callback, ProgressBar) and callback.batches_per_epoch == "auto"
    return is_automatic and net.steps_per_epoch is not None


def _silent_copy(callback: Callback) -> Callback:
    """Return a shallow copy of a skorch callback, which prints nothing."""
    # With `copy.copy`, an `EarlyStopping` would leave out its best weights.
    silent = object.__new__(type(callback))
    vars(silent).update(vars(callback), sink=lambda text: None)
    return silent
