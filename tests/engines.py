"""Fits on both engines, and checks on whether a prediction is replayed."""

from unittest import mock

from skorch_keras_accel._tracing.predictor import FEWEST_CALLS

import keras
import numpy as np
from helpers import assert_same_weights, classification, classifier, mlp

X, y = classification(44)


def both_engines(module=mlp, data=(X, y), before=lambda: None, engine="auto", **params):
    """Fit on both engines, check that they agree, and return the net that was free to trace."""
    nets = []
    for each in (engine, "eager"):
        before()
        defaults = {"max_epochs": 4, "optimizer": "sgd", "lr": 0.1}
        nets.append(classifier(module, **{**defaults, **params}, engine=each).fit(*data))
    assert_same_weights(*nets, 2e-5)
    for key in nets[1].history[-1].keys() - {"batches", "dur"}:
        np.testing.assert_allclose(*(net.history[:, key] for net in nets), atol=2e-5)
    return nets[0]


def warmed(net, rows=X[:3]):
    for _ in range(FEWEST_CALLS + 4):
        net.forward(rows)
    return net


def is_replayed(net, rows=X[:3]):
    # A hook would be noticed, and end the replays. A patch of Keras's own class is not.
    with mock.patch.object(
        keras.Layer, "__call__", autospec=True, side_effect=keras.Layer.__call__
    ) as spy:
        net.forward(rows)
    return not spy.called
