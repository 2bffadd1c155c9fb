"""keras-hub's `Backbone.enable_lora`. `make test-hub` has the environment for these."""

import pickle

import keras
import numpy as np
import pytest
from helpers import assert_same_weights, classifier, distance

keras_hub = pytest.importorskip("keras_hub")

IDS = np.random.default_rng(0).integers(1, 7, (16, 4))
X = {"token_ids": IDS, "padding_mask": IDS > 0}
y = IDS[:, 0] % 2


def with_head(backbone):
    pooled = keras.ops.mean(backbone(backbone.input), 1)
    initializer = keras.initializers.GlorotUniform(0)
    head = keras.layers.Dense(2, "softmax", kernel_initializer=initializer)
    return keras.Model(backbone.input, head(pooled))


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize(("is_int8", "tolerance"), [(False, 1e-5), (True, 1e-3)])
def test_a_backbone_with_lora_trains_as_in_keras_and_is_pickled(is_int8, tolerance):
    backbone = keras_hub.models.GPT2Backbone(7, 1, 2, 8, 16, dropout=0.0, max_sequence_length=4)
    if is_int8:
        backbone.quantize("int8")
    backbone.enable_lora(2)
    model = with_head(backbone)
    before = model.get_weights()

    params = {"optimizer": "sgd", "lr": 0.1, "iterator_train__shuffle": False, "engine": "traced"}
    net = classifier(with_head, module__backbone=backbone, **params).fit(X, y)
    net = pickle.loads(pickle.dumps(net)).partial_fit(X, y)

    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    model.fit(X, y, 8, epochs=4, shuffle=False, verbose=0)
    assert distance(backbone, before[:-2]) > 10 * tolerance
    assert_same_weights(net, model, tolerance)
