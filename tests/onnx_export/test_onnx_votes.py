"""Votes, and the data frames that reach their members."""

from skorch_keras_accel import to_onnx

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from exporting import assert_right_on, feeds_of, run
from helpers import classifier, regressor
from keras import layers, ops
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import RandomForestClassifier, VotingClassifier, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import FeatureUnion, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier


def make_table(n_rows, kinds, seed):
    rng = np.random.default_rng(seed)
    size = rng.normal(size=n_rows)
    size[::7] = np.nan
    return pd.DataFrame(
        {
            "kind": rng.choice(np.array(kinds, object), n_rows),
            "size": size,
            "floor": pd.Categorical(rng.choice([1, 2, 30], n_rows)),
            "count": rng.integers(5, size=n_rows),
            "is_new": rng.random(n_rows) < 0.5,
        }
    )


TABLE = make_table(48, ["a", "b", "c", np.nan], seed=0)
NEW_ROWS = make_table(200, ["a", "B", " c", "unseen", np.nan], seed=1)
AMOUNTS = 100 + 10 * TABLE["count"].to_numpy(float)
NAMES = np.random.default_rng(2).choice(["red", "green", "blue"], len(TABLE))

X, NEW_X = np.split(np.random.default_rng(3).normal(size=(1048, 4)), [48])


def filling(input_shape, n_categories, n_outputs, activation=None):
    numeric = keras.Input(input_shape["numeric"], name="numeric")
    codes = keras.Input(input_shape["categorical"], name="categorical", dtype="int32")
    vectors = [layers.Embedding(n, 2, "normal")(codes[:, i]) for i, n in enumerate(n_categories)]
    filled = ops.where(ops.isnan(numeric), 0.0, numeric)
    output = layers.Dense(n_outputs, activation)(layers.concatenate([filled, *vectors]))
    return keras.Model({"numeric": numeric, "categorical": codes}, output)


def table_regressor():
    return regressor(filling, allow_nan="X", max_epochs=1)


def table_classifier():
    return classifier(filling, module__activation="softmax", allow_nan="X", max_epochs=1)


def encoding(model):
    """Return a pipeline that encodes the table itself."""
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["kind", "floor"]),
        (SimpleImputer(), ["size", "count"]),
    )
    return make_pipeline(columns, model)


def assert_same_labels(vote, example, rows):
    found = run(to_onnx(vote, example), feeds_of(rows))
    assert list(found) == ["label"]
    assert found["label"].tolist() == vote.predict(rows).tolist()


def test_wrapped_nets_with_different_categories_vote_with_a_pipeline():
    lacks_a = (TABLE["kind"] != "a").to_numpy()
    members = [
        ("scaled", TransformedTargetRegressor(table_regressor(), transformer=StandardScaler())),
        ("dropped", "drop"),
        ("frozen", FrozenEstimator(table_regressor().fit(TABLE[lacks_a], AMOUNTS[lacks_a]))),
        ("search", GridSearchCV(encoding(Ridge()), {"ridge__alpha": [1, 2]}, cv=2)),
    ]
    vote = VotingRegressor(members, weights=[1, 9, 2, 0.5])
    model = TransformedTargetRegressor(vote, func=np.log, inverse_func=np.exp)
    exported = assert_right_on(model.fit(TABLE, AMOUNTS), TABLE[:3], NEW_ROWS, 1e-5)

    with pytest.raises(Exception, match="got infinity"):
        run(exported, feeds_of(NEW_ROWS.assign(size=np.inf)))


def test_a_soft_vote_with_a_table_net_after_a_step_that_passes_text_on():
    columns = make_column_transformer(
        (StandardScaler(), ["size"]), remainder="passthrough", verbose_feature_names_out=False
    )
    members = [("net", table_classifier()), ("linear", encoding(LogisticRegression()))]
    vote = VotingClassifier(members, voting="soft", weights=[3, 1])
    pipe = make_pipeline(columns.set_output(transform="pandas"), vote)
    assert_right_on(pipe.fit(TABLE, NAMES), TABLE[:3], NEW_ROWS, 1e-5)


def test_a_hard_vote_with_a_table_net():
    members = [
        ("net", table_classifier()),
        ("linear", encoding(LogisticRegression())),
        ("tree", encoding(DecisionTreeClassifier(random_state=0))),
    ]
    assert_same_labels(VotingClassifier(members).fit(TABLE, NAMES), TABLE[:3], NEW_ROWS)


@pytest.mark.parametrize(
    ("weights", "labels"),
    [
        (None, NAMES),
        ([0.1, 7, 0.2, 0.3, 0], NAMES),  # Rounding decides between 0.1 + 0.2 and 0.3.
        ([1, 7, 2, 3, 4], np.unique(NAMES, return_inverse=True)[1] + 10**6),
        (None, NAMES == "red"),
    ],
)
def test_a_hard_vote_breaks_ties_as_predict_does(weights, labels):
    inner = [("bayes", GaussianNB()), ("tree", DecisionTreeClassifier(random_state=0))]
    members = [
        ("linear", LogisticRegression()),
        ("dropped", "drop"),
        ("forest", RandomForestClassifier(20, random_state=0)),
        ("neighbours", KNeighborsClassifier(4)),
        ("vote", VotingClassifier(inner)),
    ]
    pipe = make_pipeline(StandardScaler(), VotingClassifier(members, weights=weights))
    assert_same_labels(pipe.fit(X, labels), X[:3], NEW_X)


def test_the_check_finds_a_wrong_label_of_a_hard_vote():
    vote = VotingClassifier([("bayes", GaussianNB())]).fit(X, (NAMES == "red") + 10**6)
    vote.predict = lambda rows: np.full(len(rows), 10**6 + 1)
    with pytest.raises(ValueError, match="'label' differs"):
        to_onnx(vote, X)


def test_rounding_that_decides_a_members_label_is_no_reason_to_refuse():
    vote = VotingClassifier([("linear", LogisticRegression())]).fit(X, NAMES == "red")
    (member,) = vote.estimators_
    member.intercept_[:] = 0
    member.coef_[:] = [1e-20, -1e-20, 0, 0]  # Both probabilities round to 0.5.
    on_the_boundary = np.tile([0.3 + 1e-9, 0.3, 0, 0], (3, 1))
    to_onnx(vote, on_the_boundary)


@pytest.mark.parametrize("output", ["pandas", "polars"])
def test_nested_unions_pass_imputed_text_and_weighted_numbers_on(output):
    table = TABLE.astype({"floor": str})
    new_rows = NEW_ROWS.astype({"floor": str})
    columns = ColumnTransformer(
        [
            ("text", SimpleImputer(strategy="most_frequent"), ["kind"]),
            ("numbers", "passthrough", ["size", "count"]),
        ],
        remainder="passthrough",
        transformer_weights={"numbers": 0.5},
        verbose_feature_names_out=False,
    )
    union = FeatureUnion([("columns", columns)], verbose_feature_names_out=False)
    vote = VotingRegressor([("linear", encoding(Ridge()))])
    pipe = make_pipeline(union.set_output(transform=output), vote)
    if output == "pandas":
        assert_right_on(pipe.fit(table, AMOUNTS), table[:3], new_rows)
        return

    columns.set_params(text="passthrough")  # The imputer does not take polars's null for missing.
    pipe.fit(pl.from_pandas(table), AMOUNTS)
    found = run(to_onnx(pipe, pl.from_pandas(table)), feeds_of(new_rows))
    np.testing.assert_allclose(found["variable"], pipe.predict(pl.from_pandas(new_rows)))


def test_an_encoder_is_refused_if_an_imputer_in_an_earlier_union_left_blanks():
    table = TABLE.replace({"kind": {"a": ""}})
    columns = make_column_transformer(
        (SimpleImputer(strategy="most_frequent"), ["kind"]),
        remainder="passthrough",
        verbose_feature_names_out=False,
    )
    pipe = make_pipeline(columns.set_output(transform="pandas"), encoding(Ridge()))
    with pytest.raises(ValueError, match=r"OneHotEncoder .* every kind of missing text"):
        to_onnx(pipe.fit(table, AMOUNTS), table[table["kind"] == "b"])


@pytest.mark.parametrize(
    ("output", "message"),
    [("default", "its part 'remainder' gives text"), ("pandas", "last step gives both text and")],
)
def test_text_beside_numbers_in_an_array_or_an_output_is_refused(output, message):
    columns = make_column_transformer((StandardScaler(), ["size"]), remainder="passthrough")
    with pytest.raises(ValueError, match=message):
        to_onnx(columns.set_output(transform=output).fit(TABLE), TABLE)
