"""The training loop fills a given history, and computes gradients even inside `no_grad`."""

import pickle

from skorch_keras_accel._utils.history import history_class

import pytest
import torch
from helpers import assert_same_weights, classification, classifier, torch_net
from marks import both_nets
from sklearn.base import clone
from skorch.history import History

X, y = classification(40)


class MyHistory(History):
    pass


@both_nets
@pytest.mark.parametrize("cls", [History, MyHistory])
def test_a_given_history_is_filled(make, cls):
    net = make(history=(given := cls())).fit(X, y)
    assert net.history is given
    twin = clone(net).set_params(max_epochs=3).fit(X, y)
    assert (history_class(twin.history), len(twin.history), len(given)) == (cls, 3, 2)
    assert history_class(pickle.loads(pickle.dumps(net)).history) is cls


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_a_fit_inside_no_grad_still_trains(make):
    with torch.no_grad():
        net = make().fit(X, y)
    assert_same_weights(net, make().fit(X, y))
