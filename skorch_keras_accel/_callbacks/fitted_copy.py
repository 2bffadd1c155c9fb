"""The `fitted_estimator` that a callback of `set_callbacks` gets: a copy of the net, to predict."""

import copy

from skorch import NeuralNet
from skorch.history import History

from .._compat.skorch import forbid_training
from .._utils.modules import replaced

#: The copy refers to the net's own values of these parameters, which may hold a whole dataset.
SHARED = ("train_split", "iterator_train")


def copy_to_predict(net: NeuralNet) -> NeuralNet:
    """Return a net with a copy of the model as it is now, which has no callbacks and cannot train.

    Callbacks may hold what cannot be copied, such as an open file. The finished epochs of the
    history are shared, since copying them all after each epoch would take quadratic time.
    """
    attributes = vars(net)
    shared = {name: value for name, value in attributes.items() if name.startswith(SHARED)}
    options_of_callbacks = [name for name in attributes if name.startswith("callbacks__")]
    epochs = list(net.history)

    blanks = dict.fromkeys(["callbacks", *options_of_callbacks, *shared])
    with replaced(net, **blanks, callbacks_=[], history_=History(epochs[-1:])):
        twin = copy.deepcopy(net)

    for name in options_of_callbacks:
        del vars(twin)[name]
    vars(twin).update(shared, history_=History(epochs), callbacks__print_log__sink="auto")
    forbid_training(twin)
    return twin
