"""A fit that fails leaves a fitted net as it was."""

import numpy as np
from helpers import regressor, torch_net
from refusals import X, assert_refused, y


def test_a_fit_that_diverges_does_not_replace_a_fitted_net():
    net = regressor().fit(X, y).set_params(optimizer="sgd", lr=1e4, max_epochs=9)
    assert_refused(net, lambda: net.fit(X, y), "learning rate")


def test_a_refused_fit_leaves_a_torch_net_as_it_was():
    net = torch_net().fit(X, y)
    assert_refused(net, lambda: net.fit(X, y[1:]), "lengths")
    assert_refused(net, lambda: net.fit(X * np.nan, y), "loss became nan")
