"""The check that a refused call leaves a fitted net as it was."""

import numpy as np
import pytest
from helpers import assert_same_weights, classification, weights

X, y = classification(40)


def assert_refused(net, call, message):
    before, expected, epochs = weights(net), net.predict(X), len(net.history)
    with pytest.raises((ValueError, TypeError), match=message):
        call()
    assert_same_weights(net, before)
    np.testing.assert_array_equal(net.predict(X), expected)
    assert len(net.history) == epochs
