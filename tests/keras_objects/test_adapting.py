"""`Normalization` and `Discretization` are adapted to the training rows of each new model."""

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, classification, classifier, regressor
from keras import layers
from sklearn.model_selection import TimeSeriesSplit
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader

X, y = classification(90)
X = 1000 + X * np.arange(1, 7, dtype="float32")


def made_of(*front):
    def build(input_shape, n_outputs):
        steps = [make() for make in front]
        return keras.Sequential([keras.Input(input_shape), *steps, layers.Dense(n_outputs)])

    return build


def statistics(layer):
    return layer.get_weights()[:2]


@pytest.mark.parametrize("in_batches", [False, True])
def test_a_first_layer_acts_as_a_standard_scaler(in_batches):
    def fit(net, X):
        return net.fit(DataLoader(list(zip(X, y, strict=True)), 7)) if in_batches else net.fit(X, y)

    net = fit(classifier(made_of(layers.Normalization)), X)
    scaled = StandardScaler().fit_transform(X.astype(float))
    expected = fit(classifier(made_of()), scaled).predict_proba(scaled)
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-4)


def test_validation_rows_and_later_calls_do_not_count():
    net = classifier(made_of(layers.Normalization), train_split=TimeSeriesSplit(2)).fit(X, y)
    mean, variance = statistics(net.partial_fit(X / 2, y).module_.layers[0])
    np.testing.assert_allclose(mean, X[:60].mean(0), 1e-6)
    np.testing.assert_allclose(variance, X[:60].var(0, dtype=float), 1e-6)


def test_layers_in_a_chain_each_get_what_reaches_them():
    front = [
        layers.Normalization,
        lambda: layers.Dense(4, "relu"),
        lambda: layers.Normalization(None),
    ]
    front += [lambda: layers.Discretization(num_bins=3), layers.Normalization]
    model = classifier(made_of(*front), max_epochs=0, batch_size=90).fit(X, y).module_

    x = X
    for layer in model.layers[:-1]:
        if hasattr(layer, "adapt"):
            twin = type(layer).from_config({**layer.get_config()} | _blank(layer))
            if isinstance(twin, layers.Discretization):  # Its `adapt` needs TensorFlow.
                twin.update_state(x)
                twin.finalize_state()
            else:
                twin.adapt(x)
            np.testing.assert_allclose(layer(x), twin(x), atol=1e-3)
        x = keras.ops.convert_to_numpy(layer(x))


def _blank(layer):
    return {"bin_boundaries": None} if isinstance(layer, layers.Discretization) else {}


def adapted():
    layer = layers.Normalization()
    layer.adapt(X[:5])
    return layer


@pytest.mark.parametrize(
    "make",
    [
        adapted,
        lambda: layers.Normalization(mean=3, variance=4),
        lambda: layers.Normalization(invert=True),
    ],
)
def test_a_layer_that_has_values_or_inverts_keeps_them(make):
    layer = classifier(made_of(make), max_epochs=1).fit(X / 1000, y).module_.layers[0]
    np.testing.assert_array_equal(layer(X), make()(X))


def test_a_trained_model_is_not_adapted_by_further_training(tmp_path):
    model = made_of(layers.Normalization)((6,), 3)
    imported = KerasClassifier.from_keras(model, verbose=0)
    imported.save_params(tmp_path / "params")
    loaded = classifier(made_of(layers.Normalization)).initialize(X, y)
    loaded.load_params(tmp_path / "params")
    for net in (imported, loaded):
        assert_same_weights(
            statistics(net.partial_fit(X, y).module_.layers[0]), statistics(model.layers[0])
        )


def front_of(rows, *front):
    def build(input_shape):
        rest = [keras.layers.Flatten(), keras.layers.Dense(1)]
        return keras.Sequential([keras.Input(input_shape), *front, *rest])

    return regressor(build).fit(rows, np.arange(len(rows)) / 80).module_.get_layer("scaled")


@pytest.mark.parametrize("value", [0.0, 0.1, 2024.7])
def test_a_column_that_is_constant_in_training_gets_the_scale_one(value):
    rows = np.random.default_rng(0).random((80, 3), "float32")
    constant = np.where([True, True, False], rows, np.float32(value))
    layer = front_of(constant, keras.layers.Normalization(name="scaled"))
    expected = StandardScaler().fit(constant.astype(float)).transform(rows)
    np.testing.assert_allclose(layer(rows), expected, rtol=1e-5, atol=1e-4)


def test_a_frozen_normalization_keeps_its_output():
    rows = np.random.default_rng(0).random((80, 3), "float32")
    layer = front_of(rows, keras.layers.Normalization(name="scaled", trainable=False))
    np.testing.assert_array_equal(layer(rows), rows)


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_padded_steps_do_not_count():
    rng = np.random.default_rng(0)
    is_real = np.arange(6) < rng.integers(1, 7, (80, 1))
    steps = (rng.normal(5, 1, (80, 6, 2)) * is_real[..., None]).astype("float32")
    layer = front_of(steps, keras.layers.Masking(), keras.layers.Normalization(name="scaled"))
    expected = [steps[is_real].mean(0), steps[is_real].var(0)]
    np.testing.assert_allclose(layer.get_weights()[:2], expected, rtol=1e-4)
