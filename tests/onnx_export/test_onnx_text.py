"""Categories and documents in an exported graph, compared on values that the example lacks."""

from skorch_keras_accel import KerasRegressor, to_onnx
from skorch_keras_accel._onnx.vectorizers import TOKEN_PATTERNS

import numpy as np
import pandas as pd
import pytest
import tasks
from exporting import assert_right_on, feeds_of, run
from helpers import QUIET
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler, TargetEncoder

rng = np.random.default_rng(0)
SHARES = [0.03, 0.4, 0.04, 0.3, 0.23]
TABLE = pd.DataFrame(
    {
        "colour": rng.choice(
            np.array(["amber", "blue", "cyan", "red", np.nan], object), 120, p=SHARES
        ),
        "size": rng.choice([0.1, 0.0, np.nan, 2.0, 3.0], 120, p=SHARES),
        "id": 2**60 + rng.choice(5, 120, p=SHARES),
        "shop": pd.Categorical(rng.choice([10, 20], 120)),
        "is_new": rng.random(120) < 0.5,
    }
)
UNKNOWN = TABLE[:4].assign(
    colour=["Blue", " red", "violet", "nan"], size=[2.5, -0.0, 0.1 + 1e-12, 7], id=2**60 + 9
)
WITH_UNKNOWN = pd.concat([TABLE, UNKNOWN])
EXAMPLE = TABLE.dropna()[:1]


@pytest.mark.parametrize("drop", [None, "first", "if_binary"])
@pytest.mark.parametrize("rare", [{}, {"min_frequency": 10}, {"max_categories": 2}], ids=str)
@pytest.mark.parametrize("unknown", ["error", "ignore", "infrequent_if_exist", "warn"])
def test_a_one_hot_encoder(unknown, rare, drop):
    encoder = OneHotEncoder(handle_unknown=unknown, drop=drop, **rare).fit(TABLE)
    assert_right_on(encoder, EXAMPLE, TABLE if unknown == "error" else WITH_UNKNOWN)


@pytest.mark.parametrize(
    "options",
    [
        {"unknown_value": -1},
        {"unknown_value": np.nan, "encoded_missing_value": -1},
        {"unknown_value": -2, "encoded_missing_value": -1, "min_frequency": 10, "dtype": int},
    ],
    ids=str,
)
def test_an_ordinal_encoder_gives_missing_and_unknown_values_their_codes(options):
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", **options).fit(TABLE)
    assert_right_on(encoder, EXAMPLE, WITH_UNKNOWN)


@pytest.mark.parametrize("encoder", [OrdinalEncoder, OneHotEncoder])
def test_categories_in_an_order_of_the_users(encoder):
    table = TABLE[["colour"]].dropna()
    step = encoder(categories=[["red", "unused", "blue", "cyan", "amber"]]).fit(table)
    assert_right_on(step, table[:1], table)


@pytest.mark.parametrize("y", [rng.normal(size=120), np.arange(120) % 2, np.arange(120) % 3])
def test_a_target_encoder(y):
    assert_right_on(TargetEncoder().fit(TABLE, y), EXAMPLE, WITH_UNKNOWN)


def test_a_float_is_not_rounded_to_a_category():
    sizes = np.float32([[1], [2], [3]])
    model = to_onnx(OneHotEncoder(handle_unknown="ignore").fit(sizes), sizes)
    found = run(model, {"X": np.float32([[2], [2.5]])})["variable"]
    assert found.tolist() == [[0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("encoder", [OrdinalEncoder, OneHotEncoder])
def test_the_graph_fails_on_a_category_that_the_encoder_refuses(encoder):
    model = to_onnx(encoder().fit(TABLE), EXAMPLE)
    with pytest.raises(Exception, match="unknown category in its column 0"):
        run(model, feeds_of(EXAMPLE.assign(colour="violet")))


@pytest.mark.parametrize(
    "imputer",
    [
        SimpleImputer(strategy="most_frequent"),
        SimpleImputer(strategy="constant"),
        SimpleImputer(strategy="constant", missing_values="red", fill_value="blue"),
    ],
)
def test_imputed_text(imputer):
    table = TABLE[["colour"]] if imputer.missing_values != "red" else TABLE[["colour"]].dropna()
    assert_right_on(make_pipeline(imputer, OneHotEncoder()).fit(table), table.dropna()[:1], table)


def test_an_indicator_of_missing_text_and_numbers():
    table = TABLE[["colour", "size"]].astype({"colour": object})
    assert_right_on(MissingIndicator().fit(table), table.dropna()[:1], table)


def test_an_array_of_text_and_numbers():
    table = TABLE[["colour", "size"]].to_numpy(object)
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    step = make_column_transformer((OneHotEncoder(), [0]), (numbers, [1])).fit(table)
    strings = TABLE[["colour", "size"]].astype("string").fillna("").to_numpy(object)
    found = run(to_onnx(step, table[:3]), {"X": strings})["variable"]
    np.testing.assert_allclose(found, step.transform(table))


@pytest.mark.parametrize(
    ("step", "values"),
    [
        (OneHotEncoder(), ["a", "", np.nan]),
        (OrdinalEncoder(), ["a", None, np.nan]),
        # The imputer looks for NaN, so None passes it.
        (make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder()), ["a", None]),
    ],
)
def test_kinds_of_missing_text_that_the_graph_cannot_tell_apart_are_refused(step, values):
    rows = np.array(values, object)[:, None]
    with pytest.raises(ValueError, match=r"Encoder .* missing text"):
        to_onnx(step.fit(rows), rows[:1])


def test_a_raw_table_reads_each_spelling_as_predict_does():
    towns = ["Bergen", "New York", "Straße", "Tromsø", "ΟΔΟΣ", "us", "US", "a.b"]
    table = pd.DataFrame({"size": np.arange(16.0), "town": towns * 2, "kind": ["x", "Y"] * 8})
    table.loc[15, "town"] = None  # So that unseen towns have a trained code of their own.
    with pytest.warns(UserWarning, match="differ only in case"):
        net = KerasRegressor(tasks.embedded, **QUIET).fit(table, np.arange(16.0))

    known = [" Bergen ", "bErgen\n", "\u2003new york\xa0", "STRASSE", "TROMSØ", "οδος", " US", "us"]
    unseen = ["Us", "NewYork", "New  York", "Berge", "aXb", "", "  ", None, "unchanged", "🙂"]
    new = pd.DataFrame({"size": 0.0, "town": known + unseen, "kind": " y"})
    predictions = net.predict(new)
    assert not np.isclose(predictions[: len(known)], predictions[-1]).any()

    model = assert_right_on(net, table[:2], new, 1e-5)
    assert "StringNormalizer" not in {node.op_type for node in model.graph.node}
    blank = new.assign(town="", kind="")[:1]
    np.testing.assert_allclose(run(model, feeds_of(blank))["variable"], net.predict(blank), 1e-5)
    assert run(model, feeds_of(new[:0]))["variable"].shape == (0,)


DOCUMENTS = np.array(
    [
        "The cat sat on the mat, and the cat slept.",
        "A naïve café in Tromsø sells 42 crème_brûlée!",
        "İstanbul is far; 東京 is farther. Don't go",
        "dog eats dog food and a cat eats cat food",
    ],
    object,
)
NEW_DOCUMENTS = np.array(
    [
        *DOCUMENTS,
        "CAT the of SAT\non\tmat... cat-cat cat 🙂cat",
        "NAÏVE CAFÉ naive cafe\u0301 TROMSØ x42 42 CRÈME_BRÛLÉE",
        "cat unknown sat, dog a eats İSTANBUL istanbul 東京",
        "",
        "?",
    ],
    object,
)


@pytest.mark.parametrize(
    "vectorizer",
    [
        CountVectorizer(),
        CountVectorizer(lowercase=False, binary=True, ngram_range=(2, 3)),
        CountVectorizer(vocabulary=["cat", "cat sat", "never"], ngram_range=(1, 2)),
        TfidfVectorizer(),
        TfidfVectorizer(stop_words="english", ngram_range=(1, 2), sublinear_tf=True, norm="l1"),
        TfidfVectorizer(strip_accents="unicode", use_idf=False, norm=None, dtype=np.float32),
        make_pipeline(CountVectorizer(max_features=9), TfidfTransformer(smooth_idf=False)),
        *(CountVectorizer(token_pattern=pattern) for pattern in TOKEN_PATTERNS),
    ],
)
def test_a_vectorizer_is_right_without_a_locale(vectorizer):
    model = assert_right_on(clone(vectorizer).fit(DOCUMENTS), list(DOCUMENTS[:1]), NEW_DOCUMENTS)
    assert "StringNormalizer" not in {node.op_type for node in model.graph.node}
    assert not run(model, {"X": np.array([""], object)})["variable"].any()


def test_a_capital_sigma_is_lowered_by_its_place_in_the_word():
    documents = np.array(["ΟΔΟΣ ΣΩΣΤΟΣ.", "ΟΔΟΣ'ΔΩ οδοσ ΣΣ", "1Σ Δ'Σ"], object)
    step = CountVectorizer(token_pattern=r"\w+").fit(documents)
    assert_right_on(step, ["none"], documents)


def test_a_vectorizer_on_a_column_of_a_frame():
    table = pd.DataFrame({"note": NEW_DOCUMENTS, "size": np.arange(9.0)})
    step = make_column_transformer((TfidfVectorizer(), "note"), remainder="passthrough")
    assert_right_on(step.fit(table[:4]), table[:1], table)


def test_an_untrained_category_gets_the_stand_in_that_predict_gives_it():
    zones = pd.Categorical(list("abc") * 4, list("abcd"))
    table = pd.DataFrame({"size": 0.0, "zone": zones})
    net = KerasRegressor(tasks.embedded, **QUIET).fit(table, [9.0, 11, 10] * 4)
    new = pd.DataFrame({"size": 0.0, "zone": ["c", "d", "new", None]})
    found = run(assert_right_on(net, table, new, 1e-5), feeds_of(new))["variable"]
    np.testing.assert_array_equal(found, found[0])
