"""`KerasTransformer` trains a model and returns the output of one of its layers."""

from skorch_keras_accel import KerasClassifier, KerasRegressor, KerasTransformer

import keras
import numpy as np
import pytest
import sklearn
from helpers import QUIET, assert_same_weights, classification, regression
from keras import layers
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

X, codes = classification(120)
y = np.array(["a", "b", "c"])[codes]


class TestTransformer:
    def autoencoder(self, n_features_in):
        return keras.Sequential([layers.Dense(3, name="code"), layers.Dense(n_features_in)])

    def embedder(self, n_outputs, head=None):
        return keras.Sequential([layers.Dense(2, name="code"), layers.Dense(n_outputs, head)])

    def test_an_autoencoder_reaches_pca_with_or_without_y(self):
        params = {**QUIET, "lr": 0.03, "max_epochs": 300, "batch_size": -1}
        net = KerasTransformer(self.autoencoder, **params)
        pca = sklearn.decomposition.PCA(3).fit(X)
        best = np.square(pca.inverse_transform(pca.transform(X)) - X).mean()
        assert np.square(net.fit_transform(X) - X).mean() == pytest.approx(best, rel=0.05)
        for target in (y, codes, X[:, 0]):
            assert_same_weights(clone(net).fit(X, target), net)

    def test_a_layers_output_is_that_of_keras(self):
        net = KerasTransformer(self.autoencoder, layer="code", **QUIET).set_output(
            transform="pandas"
        )
        frame = net.fit_transform(X)
        kernel, bias = net.module_.get_layer("code").get_weights()
        np.testing.assert_allclose(frame, X @ kernel + bias, atol=1e-5)
        assert list(frame) == ["kerastransformer0", "kerastransformer1", "kerastransformer2"]

    @pytest.mark.parametrize("head", [None, "softmax"])
    def test_with_labels_it_trains_as_a_classifier(self, head):
        params = {**QUIET, "module__head": head}
        net = KerasTransformer(self.embedder, layer="code", **params)
        make_pipeline(net, LogisticRegression()).fit(X, y)
        assert_same_weights(net, KerasClassifier(self.embedder, **params).fit(X, y))

    def test_as_many_classes_as_features_do_not_make_an_autoencoder(self):
        net = KerasTransformer(self.embedder, layer="code", **QUIET).fit(X[:, :3], codes)
        assert_same_weights(net, KerasClassifier(self.embedder, **QUIET).fit(X[:, :3], codes))

    def test_with_numbers_it_trains_as_a_regressor(self):
        X, y = regression()
        net = KerasTransformer(self.embedder, layer="code", **QUIET).fit(X, y)
        assert_same_weights(net, KerasRegressor(self.embedder, **QUIET).fit(X, y))

    def test_an_unknown_layer_is_refused_with_the_names(self):
        with pytest.raises(ValueError, match=r"layer='cod'.*'code'"):
            KerasTransformer(self.autoencoder, layer="cod").fit(X)
