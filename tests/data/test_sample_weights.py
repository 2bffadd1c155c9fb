"""Sample weights and class weights follow their rows into the loss."""

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, classification, classifier, regressor
from keras import layers
from sklearn.utils.class_weight import compute_sample_weight
from skorch.dataset import ValidSplit

X, y = classification(90)


class TestWeights:
    def test_they_follow_their_rows_through_shuffle_and_split(self):
        wrong = np.arange(90) % 2 == 0
        params = {"train_split": ValidSplit(5), "max_epochs": 3}
        nets = [classifier(**params).fit(X, np.where(wrong, label, y), ~wrong) for label in (0, 1)]
        assert_same_weights(*nets)
        assert nets[0].history[:, "valid_loss"] == nets[1].history[:, "valid_loss"]

    def test_their_scale_does_not_matter(self):
        weight = np.linspace(0, 1, 90)
        nets = (classifier(optimizer="sgd").fit(X, y, weight * scale) for scale in (1, 1e-4))
        assert_same_weights(*nets, 1e-6)

    @pytest.mark.parametrize("class_weight", ["balanced", {"a": 5, "c": 0.5}])
    def test_class_weight_equals_scikit_learns_sample_weights(self, class_weight):
        labels = np.array(list("abc"))[np.where(np.arange(90) < 30, 0, y)]
        weight = compute_sample_weight(class_weight, labels)
        net = classifier(class_weight=class_weight).fit(X, labels)
        assert_same_weights(net, classifier().fit(X, labels, weight), 1e-6)

    def test_a_sequence_as_long_as_the_batch_is_weighted_by_row(self):
        model = keras.Sequential([keras.Input((8, 1)), layers.Dense(1)])
        X, weight = np.random.default_rng(0).normal(size=(8, 8, 1)), np.eye(8)[0]
        net = regressor(model, optimizer="sgd").fit(X, X**2, weight)
        assert_same_weights(net, regressor(model, optimizer="sgd").fit(X[:1], X[:1] ** 2), 1e-6)
