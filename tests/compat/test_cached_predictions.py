"""What `score` assumes of the cache of skorch's scoring callbacks."""

from skorch_keras_accel._compat.skorch import has_cached_predictions

import pytest
from helpers import classification, classifier
from skorch.callbacks import EpochScoring


@pytest.mark.parametrize("use_caching", [True, False])
def test_a_net_shows_whether_a_scorer_answers_from_its_cache(use_caching):
    def is_cached(net, X, y):
        return float(has_cached_predictions(net))

    scorer = EpochScoring(is_cached, on_train=True, use_caching=use_caching)
    net = classifier(callbacks=[scorer], max_epochs=1).fit(*classification(16))
    assert net.history[-1, "is_cached"] == use_caching
    assert not has_cached_predictions(net)
