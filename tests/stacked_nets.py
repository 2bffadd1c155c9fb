"""Fits nets inside `vectorized`, and compares them with the same fits one after the other."""

from skorch_keras_accel import vectorized

import pytest
from helpers import assert_same_weights, classification, classifier, mlp
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

X, y = classification(77)


def net(module=mlp, **params):
    return classifier(module, **{"max_epochs": 4, **params})


def fit_both_ways(nets, data=(X, y), atol=2e-5):
    """Fit nets together and apart, check that they agree, and return those fitted together."""
    data_of_nets = data if isinstance(data, list) else [data] * len(nets)

    def fit_all():
        pairs = zip(nets, data_of_nets, strict=True)
        return Parallel()(delayed(clone(unfitted).fit)(*Xy) for unfitted, Xy in pairs)

    with vectorized(progress=False):
        together = fit_all()
    for ours, theirs in zip(together, fit_all(), strict=True):
        assert_same_weights(ours, theirs, atol)
        ties = {"valid_loss_best"} if ours.lr == 0 else set()  # Then rounding picks the best.
        for a, b in zip(ours.history, theirs.history, strict=True):
            assert a.keys() == b.keys()
            for key in a.keys() - {"batches", "dur", "train_loss_best", *ties}:
                assert a[key] == pytest.approx(b[key], abs=atol, rel=atol), key
            for row, other in zip(a["batches"], b["batches"], strict=True):
                assert row == pytest.approx(other, abs=atol, rel=atol)
    return together


def assert_stacks(nets, *args, **kwargs):
    together = fit_both_ways(nets, *args, **kwargs)
    for fitted in together:
        assert fitted.engine_ == "stacked"
        assert fitted.engine_reason_ is None
    return together


def seeds(module=mlp, count=3, **params):
    return [net(module, **params, random_state=seed) for seed in range(count)]
