"""A keras-hub backbone with a new head. `make test-hub` has the environment for these."""

import pickle

from skorch_keras_accel import KerasNet

import keras
import numpy as np
import pytest
from helpers import On, assert_same_weights, classifier, distance
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

keras_hub = pytest.importorskip("keras_hub")

WORDS = ["-", "good", "bad", "film", "meal", "a", "very"]
TEXTS = [f"{a}{b} {c}" for a in ("", "a ", "a very ") for c in WORDS[3:5] for b in WORDS[1:3]] * 2
LABELS = np.array(["yes" if "good" in text else "no" for text in TEXTS])


def encode(texts):
    ids = np.array([[*map(WORDS.index, text.split()), 0, 0][:4] for text in texts])
    return {"token_ids": ids, "padding_mask": ids > 0}


@pytest.fixture
def backbone():
    return keras_hub.models.DistilBertBackbone(7, 1, 2, 8, 16, dropout=0.0, max_sequence_length=4)


def with_head(backbone, n_outputs, frozen=False):
    backbone.trainable = not frozen
    pooled = keras.ops.mean(backbone(backbone.input), 1)
    return keras.Model(backbone.input, keras.layers.Dense(n_outputs, "softmax")(pooled))


def pipeline(module=with_head, **params):
    return make_pipeline(FunctionTransformer(encode), classifier(module, **params))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("form", ["parameter", "closure", "instance"])
def test_each_fold_starts_from_the_pretrained_weights(backbone, form, frozen):
    pretrained, starts = backbone.get_weights(), []
    params = {
        "parameter": lambda: {"module__backbone": backbone, "module__frozen": frozen},
        "closure": lambda: {"module": lambda: with_head(backbone, 2, frozen)},
        "instance": lambda: {"module": with_head(backbone, 2, frozen)},
    }[form]()
    note = On("on_train_begin", lambda net, **_: starts.append(net.module_.get_weights()[:-2]))
    pipe = pipeline(**params, callbacks=[note], lr=0.02, max_epochs=15, batch_size=6)
    result = cross_validate(pipe, TEXTS, LABELS, cv=2, return_estimator=True, error_score="raise")
    for start, fitted in zip(starts, result["estimator"], strict=True):
        assert_same_weights(start, pretrained)
        assert (distance(fitted[-1].module_.get_weights()[:-2], pretrained) == 0) == frozen
        assert fitted[-1].history[-1, "train_loss"] < fitted[-1].history[0, "train_loss"]
    assert_same_weights(backbone, pretrained)
    assert frozen or min(result["test_score"]) == 1


@pytest.mark.parametrize("engine", ["eager", "auto"])
def test_fine_tuning_equals_that_of_keras(backbone, engine):
    model = with_head(backbone, 2)
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    ours = pipeline(model, engine=engine, max_epochs=6, iterator_train__shuffle=False)
    ours.fit(TEXTS, LABELS)
    model.fit(encode(TEXTS), 1 * (LABELS == "yes"), 8, epochs=6, shuffle=False, verbose=0)
    assert_same_weights(ours[-1], model, 1e-5)


def test_a_pickled_pipeline_trains_on_alike(backbone):
    pipe = pipeline(module__backbone=backbone).fit(TEXTS, LABELS)
    copy = pickle.loads(pickle.dumps(pipe))
    np.testing.assert_array_equal(copy.predict_proba(TEXTS), pipe.predict_proba(TEXTS))
    assert_same_weights(*(each[-1].partial_fit(encode(TEXTS), LABELS) for each in (copy, pipe)))


def test_a_backbone_is_sharded(backbone):
    params = {"module__backbone": backbone, "optimizer": "sgd", "lr": 0.1}
    ours = pipeline(**params, distribution="fsdp", num_processes=2).fit(TEXTS, LABELS)
    assert_same_weights(ours[-1], pipeline(**params).fit(TEXTS, LABELS)[-1], 1e-5)


def test_a_backbone_is_offloaded(backbone, tmp_path):
    backbone.save(tmp_path / "backbone.keras")
    found = KerasNet.from_keras(tmp_path / "backbone.keras", max_memory=0).predict(encode(TEXTS))
    np.testing.assert_allclose(found, backbone.predict(encode(TEXTS), verbose=0), atol=1e-6)


def test_a_causal_lm_keeps_its_vocabulary_in_a_fit_and_a_pickle():
    merges = ["a i", "ai r", "Ġ a", "Ġa t"]
    tokens = ["!", "<|endoftext|>", *"airtĠ", *(merge.replace(" ", "") for merge in merges)]
    tokenizer = keras_hub.models.GPT2Tokenizer({t: i for i, t in enumerate(tokens)}, merges)
    model = keras_hub.models.GPT2CausalLM(
        keras_hub.models.GPT2Backbone(len(tokens), 1, 2, 4, 8, max_sequence_length=8),
        keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8),
    )
    model.compile(sampler="greedy")
    expected, ones = model.generate("air at"), np.ones((4, 8), "int32")
    net = KerasNet(model, lr=0.0, max_epochs=1, verbose=0)
    net.fit({"token_ids": ones, "padding_mask": ones}, ones)
    assert net.module_.generate("air at") == expected
    assert pickle.loads(pickle.dumps(net)).module_.generate("air at") == expected
