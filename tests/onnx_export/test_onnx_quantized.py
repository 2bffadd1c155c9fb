"""A quantized model exports like any other."""

import keras
import numpy as np
from exporting import assert_right_on
from helpers import regressor
from keras import layers

IDS = np.random.default_rng(0).integers(20, size=(30, 4))


def flattened_embeddings():
    front = [keras.Input((4,), dtype="int32"), layers.Embedding(20, 3), layers.Flatten()]
    model = keras.Sequential([*front, layers.Dense(1)])
    # This axis must still go, unlike the one that Keras squeezes in the embedding.
    return keras.Model(model.inputs[0], keras.ops.squeeze(model.outputs[0], axis=-1))


def test_an_int8_embedding_exports_for_any_number_of_rows():
    net = regressor(flattened_embeddings).fit(IDS, IDS[:, 0])
    net.module_.layers[1].quantize("int8")
    assert_right_on(net, IDS[1:], IDS[:1])
