"""The backbones and tasks of keras-hub. `make test-hub` has the environment for these."""

import pickle

from skorch_keras_accel import KerasNet
from skorch_keras_accel.export import to_onnx

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import On, assert_same_weights, classifier, distance
from scipy.special import softmax
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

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
    model = language_model()
    expected, ones = model.generate("air at"), np.ones((4, 8), "int32")
    net = KerasNet(model, lr=0.0, max_epochs=1, verbose=0)
    net.fit({"token_ids": ones, "padding_mask": ones}, ones)
    assert net.module_.generate("air at") == expected
    assert pickle.loads(pickle.dumps(net)).module_.generate("air at") == expected


# Raw text

MERGES = ["a i", "ai r", "Ġ a", "Ġa t"]
TOKENS = ["!", "<|endoftext|>", *"airtĠ", *(merge.replace(" ", "") for merge in MERGES)]
#: Rows of different lengths. With batches of four, the last has no row for a second process.
LINES = ["air at", "tar", "a rat at a tar", "it", "art at air", "rat", "air air", "at it", "a"]
IN_ORDER = {"iterator_train__shuffle": False, "verbose": 0}


def language_model(rank=None):
    tokenizer = keras_hub.models.GPT2Tokenizer({t: i for i, t in enumerate(TOKENS)}, MERGES)
    model = keras_hub.models.GPT2CausalLM(
        keras_hub.models.GPT2Backbone(len(TOKENS), 1, 2, 4, 8, 0.0, max_sequence_length=8),
        keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8),
    )
    if rank is not None:
        model.backbone.enable_lora(rank)
    model.compile(keras.optimizers.SGD(0.5), sampler="greedy")
    return model


def distilbert_parts(preprocessor_class, **options):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = keras_hub.models.DistilBertTokenizer(vocabulary)
    return {
        "backbone": keras_hub.models.DistilBertBackbone(len(vocabulary), 1, 2, 8, 16, 0.0, 6),
        "preprocessor": preprocessor_class(tokenizer, sequence_length=6, **options),
    }


def text_classifier(n_classes=2):
    parts = distilbert_parts(keras_hub.models.DistilBertTextClassifierPreprocessor)
    model = keras_hub.models.DistilBertTextClassifier(**parts, num_classes=n_classes, dropout=0.0)
    model.compile(keras.optimizers.SGD(0.1))
    return model


def test_a_text_classifier_trains_and_predicts_on_text_as_in_keras():
    model = text_classifier()
    net = classifier(model, max_epochs=2, **IN_ORDER).fit(TEXTS, LABELS)
    model.fit(TEXTS, 1 * (LABELS == "yes"), batch_size=8, epochs=2, shuffle=False, verbose=0)

    assert_same_weights(net, model, 1e-5)
    expected = softmax(model.predict(TEXTS, verbose=0), axis=1)
    for form in (list, tuple, np.array, pd.Series, pl.Series):
        np.testing.assert_allclose(net.predict_proba(form(TEXTS)), expected, atol=1e-5)
    assert set(net.predict(TEXTS)) <= {"yes", "no"}


def test_a_text_classifier_is_built_for_the_classes_and_cross_validated():
    labels = np.resize(["x", "y", "z"], len(TEXTS))
    tokens = text_classifier().preprocessor(TEXTS)
    net = classifier(text_classifier, max_epochs=1, train_split=0.25)
    found = cross_val_predict(net, pd.Series(TEXTS), labels, cv=2, method="predict_proba")

    for train, test in StratifiedKFold(2).split(TEXTS, labels):
        net.fit({name: ids[train] for name, ids in tokens.items()}, labels[train])
        expected = net.predict_proba({name: ids[test] for name, ids in tokens.items()})
        np.testing.assert_allclose(found[test], expected, atol=1e-6)


@pytest.mark.parametrize("row_weight", [None, np.arange(1.0, 10)])
def test_a_language_model_learns_from_the_tokens_that_are_not_padding(row_weight):
    model = language_model()
    net = KerasNet(model, max_epochs=2, batch_size=4, **IN_ORDER)
    net.fit(LINES, sample_weight=row_weight)

    tokens, next_tokens, mask = model.preprocessor(LINES)
    weight = mask.numpy() * (1 if row_weight is None else row_weight[:, None])
    model.preprocessor = None
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "verbose": 0}
    model.fit(tokens, next_tokens, sample_weight=weight / weight.mean(), **options)

    assert_same_weights(net, model, 1e-5)
    np.testing.assert_allclose(net.predict(LINES), model.predict(tokens, verbose=0), atol=1e-4)


def test_validation_text_gets_the_mean_loss_of_its_tokens():
    net = KerasNet(language_model, max_epochs=1, verbose=0).fit(LINES[:6], X_val=LINES[6:])
    tokens, next_tokens, mask = net.module_.preprocessor(LINES[6:])
    expected = cross_entropy(net.module_(tokens)[mask], next_tokens[mask].long()).item()

    assert net.history[-1, "valid_loss"] == pytest.approx(expected, abs=1e-5)
    assert net.evaluate(LINES[6:])["loss"] == pytest.approx(expected, abs=1e-5)


def test_stored_nets_take_text(tmp_path):
    net = KerasNet(language_model, max_epochs=1, random_state=0, verbose=0).fit(LINES)
    net.save_state(tmp_path / "state")
    loaded = clone(net)
    loaded.load_state(tmp_path / "state")
    copies = [loaded, pickle.loads(pickle.dumps(net))]

    expected = net.partial_fit(LINES).predict(LINES)
    for copy in copies:
        np.testing.assert_array_equal(copy.partial_fit(LINES).predict(LINES), expected)
    np.testing.assert_array_equal(KerasNet.from_keras(net.module_).predict(LINES), expected)


@pytest.mark.parametrize("rank", [None, 2])
def test_a_language_model_with_tied_embeddings_is_sharded(rank):
    model = language_model(rank)
    alone = KerasNet(model, max_epochs=2, batch_size=4, random_state=0, verbose=0)
    sharded = clone(alone).set_params(distribution="fsdp", num_processes=2)

    assert_same_weights(sharded.fit(LINES), alone.fit(LINES), 1e-5)
    assert distance(sharded, model) > 1e-4
    assert sharded.module_.generate("air") == alone.module_.generate("air")


def without_preprocessor():
    return keras_hub.models.GPT2CausalLM(language_model().backbone)


def masked_language_model():
    preprocessor_class = keras_hub.models.DistilBertMaskedLMPreprocessor
    parts = distilbert_parts(preprocessor_class, mask_selection_length=2)
    return keras_hub.models.DistilBertMaskedLM(**parts)


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (language_model, ["air"], "X is one string"),
        (language_model, [[None, "air"]], "row 0 is None"),
        (language_model, [LINES, np.zeros(9)], "makes its targets from the text"),
        (language_model, [LINES, None, np.ones(3)], "one weight for each of the 9 rows"),
        (language_model, [DataLoader(LINES)], "gives strings.*Tokenize them"),
        (without_preprocessor, [LINES], "has strings.*task that has a preprocessor"),
        (lambda input_shape: language_model(), [LINES], "does not name input_shape"),
        (masked_language_model, [TEXTS], "other tokens each time.*PyDataset"),
    ],
)
def test_text_that_cannot_be_trained_on_is_refused(module, arguments, message):
    net = KerasNet(module, verbose=0)
    with pytest.raises(ValueError, match=message):
        net.fit(*arguments)
    assert not net.initialized_


def test_a_graph_that_would_take_text_is_refused():
    net = classifier(text_classifier).initialize(TEXTS, LABELS)
    with pytest.raises(ValueError, match="would not contain its preprocessor"):
        to_onnx(net, TEXTS)


def test_a_preprocessor_of_images_is_not_left_out_in_silence():
    converter = keras_hub.layers.ResNetImageConverter(scale=1 / 255)
    model = keras_hub.models.ResNetImageClassifier(
        keras_hub.models.ResNetBackbone([64], [3], [64], [1], [1], "basic_block"),
        num_classes=2,
        preprocessor=keras_hub.models.ResNetImageClassifierPreprocessor(converter),
    )
    with pytest.warns(UserWarning, match="applies to text only"):
        classifier(model).initialize(np.ones((2, 8, 8, 3)), [0, 1])
