"""`from_keras` makes a fitted net of a trained Keras model."""

import pickle

from skorch_keras_accel import KerasClassifier, KerasNet, KerasRegressor, KerasTransformer

import keras
import numpy as np
import pytest
from helpers import QUIET, assert_same_weights, classification, mlp
from sklearn.base import clone

X, y = classification(48)


class TestFromKeras:
    def trained(self, model, loss, targets):
        model.compile(keras.optimizers.Adam(0.01), loss)
        model.fit(X, targets, batch_size=8, epochs=2, verbose=0)
        return model

    @pytest.mark.parametrize("from_file", [False, True])
    def test_predicts_and_fine_tunes_as_keras_would(self, from_file, tmp_path):
        model = self.trained(mlp((6,), 3, norm=True), "sparse_categorical_crossentropy", y)
        model.save(path := tmp_path / "model.keras")
        names = np.array(["pear", "apple", "fig"])
        params = {**QUIET, "iterator_train__shuffle": False}
        net = KerasClassifier.from_keras(path if from_file else model, classes=names, **params)
        expected = model.predict(X, verbose=0)
        assert net.classes_.tolist() == ["apple", "fig", "pear"]
        for each in (
            net,
            pickle.loads(pickle.dumps(net)),
            clone(net).load_state_dict(net.state_dict()),
        ):
            np.testing.assert_allclose(each.predict_proba(X), expected[:, [1, 2, 0]], atol=1e-6)
            np.testing.assert_array_equal(each.predict(X), names[expected.argmax(1)])
        net.partial_fit(X, names[y])
        model.fit(X, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        assert_same_weights(net, model, 1e-4)

    def test_an_average_that_never_began_does_not_replace_the_weights(self):
        model = mlp((6,), 3)
        model.compile(keras.optimizers.Adam(use_ema=True))
        model.optimizer.build(model.trainable_weights)
        net = KerasClassifier.from_keras(model, max_epochs=0).partial_fit(X, y)
        assert_same_weights(net, model)

    def test_a_given_learning_rate_wins(self):
        model = self.trained(mlp((6,), 3), "sparse_categorical_crossentropy", y)
        net = KerasClassifier.from_keras(model, lr=0.0, **QUIET).partial_fit(X, y)
        assert_same_weights(net, model)
        assert int(net.module_.optimizer.iterations) == 24

    def test_one_unit_and_multilabel_heads(self):
        binary, several = mlp((6,), 1, head="sigmoid"), mlp((6,), 4, head="sigmoid")
        net = KerasClassifier.from_keras(binary, classes=["spam", "ham"])
        expected = np.where(binary.predict(X, verbose=0)[:, 0] > 0.5, "ham", "spam")
        np.testing.assert_array_equal(net.predict(X), expected)
        predicted = KerasClassifier.from_keras(several).predict(X)
        np.testing.assert_array_equal(predicted, several.predict(X, verbose=0) > 0.5)

    def test_a_subclassed_model_as_regressor_transformer_and_net(self):
        class Model(keras.Model):
            def __init__(self, width):
                super().__init__()
                self.code, self.out = keras.layers.Dense(width, name="code"), keras.layers.Dense(1)

            def call(self, x):
                return self.out(self.code(x))

        model = self.trained(Model(2), "mse", X[:, 0])
        expected = model.predict(X, verbose=0)
        np.testing.assert_allclose(
            KerasRegressor.from_keras(model).predict(X), expected[:, 0], atol=1e-6
        )
        np.testing.assert_allclose(KerasNet.from_keras(model).predict(X), expected, atol=1e-6)
        codes = KerasTransformer.from_keras(model, layer="code").transform(X)
        np.testing.assert_allclose(codes, model.code(X).detach().cpu(), atol=1e-6)

    def test_wrong_classes_and_widths_are_refused(self):
        with pytest.raises(ValueError, match="3 units, but y has 2 classes"):
            KerasClassifier.from_keras(mlp((6,), 3), classes=["a", "b"])
        with pytest.raises(ValueError, match="classes has no meaning"):
            KerasRegressor.from_keras(mlp((6,), 3), classes=["a", "b"])
        with pytest.raises(ValueError, match="expecting 6 features"):
            KerasClassifier.from_keras(mlp((6,), 3)).predict(X[:, :5])
