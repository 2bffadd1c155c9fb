"""What the estimators for tables learn, and what their parameters do."""

import ast
import pickle
import warnings
from pathlib import Path

import skorch_keras_accel
from skorch_keras_accel import TabularClassifier, TabularRegressor, tabular
from skorch_keras_accel.callbacks import EMA

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import OLD_KERAS, assert_same_weights, mlp
from sklearn.base import clone
from sklearn.metrics import (
    accuracy_score,
    log_loss,
    mean_absolute_error,
    mean_poisson_deviance,
    mean_squared_error,
)
from sklearn.utils import estimator_checks
from skorch.callbacks import EarlyStopping, EpochScoring
from small_tables import rides, table_classifier, table_regressor

TABLE, FARES = rides()
NEW_TABLE, NEW_FARES = rides(500, seed=1)
KINDS = np.where(FARES > 3, "dear", np.where(FARES > 0, "fair", "cheap"))


def test_the_defaults_learn_from_each_kind_of_column():
    table, fares = rides(600)
    net = TabularRegressor(random_state=0, max_epochs=40).fit(table, fares)
    # Without any one of its columns, the error would be above 0.58.
    assert mean_squared_error(NEW_FARES, net.predict(NEW_TABLE)) ** 0.5 < 0.55
    assert net.engine_ == "traced"
    assert net.categories_ == {"zone": ["airport", "north", "south"]}


def test_a_classifier_learns_labels_and_several_at_once():
    net = table_classifier(max_epochs=20).fit(TABLE, KINDS)
    assert net.classes_.tolist() == ["cheap", "dear", "fair"]
    assert net.score(TABLE, KINDS) > 0.85
    assert log_loss(KINDS, net.predict_proba(TABLE)) < 0.4  # It warns unless the rows sum to 1.

    labels = np.column_stack([FARES > 2, TABLE["is_shared"], TABLE["zone"] == "north"])
    assert table_classifier(max_epochs=20).fit(TABLE, labels).score(TABLE, labels) > 0.8


@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60])
def test_the_units_of_the_targets_and_the_columns_do_not_matter(factor):
    expected = table_regressor().fit(TABLE, FARES).predict(TABLE)
    scaled = TABLE.assign(tip=TABLE["tip"] * factor)
    predicted = table_regressor().fit(scaled, FARES * factor).predict(scaled)
    np.testing.assert_allclose(predicted / factor, expected, atol=1e-4)


def test_each_of_several_targets_has_its_own_scale():
    targets = np.column_stack([1e-6 * FARES, 1e9 - 1e6 * FARES])
    assert table_regressor(max_epochs=20).fit(TABLE, targets).score(TABLE, targets) > 0.9


def test_a_constant_target_is_predicted():
    predicted = table_regressor().fit(TABLE, np.full(len(TABLE), 0.1)).predict(NEW_TABLE)
    np.testing.assert_allclose(predicted, 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    ("targets", "message"),
    [(FARES + 1e9, "cannot tell its values apart"), (np.r_[np.nan, FARES[1:]], "NaN|missing")],
)
def test_unusable_targets_are_refused_and_the_fitted_net_stays(targets, message):
    net = table_regressor().fit(TABLE, FARES)
    expected = net.predict(TABLE)
    with pytest.raises(ValueError, match=message):
        net.fit(TABLE, targets)
    np.testing.assert_array_equal(net.predict(TABLE), expected)


def test_polars_gives_the_result_of_pandas():
    expected = table_regressor().fit(TABLE, FARES)
    assert_same_weights(table_regressor().fit(pl.from_pandas(TABLE), pl.Series(FARES)), expected)


@pytest.mark.parametrize("column", ["zone", "distance", "start", "tip", "is_shared"])
def test_a_table_may_have_one_kind_of_column(column):
    y = TABLE[column].rank(na_option="top")
    for X in (TABLE[[column]], TABLE[[column]].to_numpy()):
        assert table_regressor(max_epochs=10).fit(X, y).score(X, y) > 0.8


def test_a_wild_or_missing_value_gives_a_prediction_in_range():
    net = table_regressor(max_epochs=10).fit(TABLE, FARES)
    wild = NEW_TABLE.assign(distance=1e30, vendor=np.nan, zone="moon", start=pd.NaT)
    assert (abs(net.predict(wild)) < 2 * abs(FARES).max()).all()


def test_class_weights_are_sample_weights():
    weights = np.where(KINDS == "cheap", 5.0, 1.0)
    params = {"patience": None, "max_epochs": 20}
    guess = TABLE[["zone"]]
    by_class = table_classifier(class_weight={"cheap": 5}, **params).fit(guess, KINDS)
    assert_same_weights(by_class, table_classifier(**params).fit(guess, KINDS, weights), atol=1e-6)

    is_north = (guess["zone"] == "north").to_numpy()
    share = np.average(KINDS[is_north] == "cheap", weights=weights[is_north])
    assert by_class.predict_proba(guess[is_north])[0, 0] == pytest.approx(share, abs=0.07)


def test_training_stops_early_and_keeps_the_best_weights():
    net = table_regressor(max_epochs=200, patience=3)
    net.fit(TABLE, FARES, X_val=NEW_TABLE, y_val=NEW_FARES)
    losses = net.history[:, "valid_loss"]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 200
    relative_error = mean_squared_error(NEW_FARES, net.predict(NEW_TABLE)) / FARES.var()
    assert relative_error == pytest.approx(min(losses), rel=1e-4)


@pytest.mark.parametrize(
    ("n_rows", "params", "n_held_out"),
    [
        (200, {}, 40),
        (2999, {}, 600),
        (3000, {}, 300),
        (3000, {"train_split": 0.5}, 1500),
        (200, {"patience": None}, 0),
    ],
)
def test_the_rows_that_are_held_out(n_rows, params, n_held_out):
    net = table_regressor(max_epochs=1, batch_size=500, **params).fit(*rides(n_rows))
    batches = net.history[-1, "batches"]
    assert sum(batch.get("valid_batch_size", 0) for batch in batches) == n_held_out
    assert sum(batch.get("train_batch_size", 0) for batch in batches) == n_rows - n_held_out


def test_the_tenth_of_a_large_table_is_stratified():
    X = np.random.default_rng(0).normal(size=(3200, 1))
    y = np.arange(3200) % 320 == 0
    net = table_classifier(max_epochs=0).fit(X, y)
    for seed in range(12):
        np.random.seed(seed)
        _, valid = net.get_split_datasets(X, y)
        assert (len(valid), y[valid.indices].sum()) == (320, 1)
    assert net.train_split == "auto"


def test_a_short_fit_is_not_held_back_by_the_average():
    def score(**params):
        return table_regressor(max_epochs=6, **params).fit(TABLE, FARES).score(TABLE, FARES)

    assert score() == pytest.approx(score(ema_decay=None), abs=0.1)
    assert score(ema_decay=None, callbacks=[EMA(0.98)]) < score() - 0.3


def test_scores_of_the_training_rows_are_those_of_the_ensemble():
    still = {"patience": None, "dropout": 0, "ema_decay": None}
    scoring = EpochScoring("accuracy", name="seen", on_train=True, lower_is_better=False)
    net = table_classifier(metrics=["accuracy"], callbacks=[scoring], **still).fit(TABLE, KINDS)
    net.set_params(lr=0.0).partial_fit(TABLE, KINDS, epochs=1)
    expected = accuracy_score(KINDS, net.predict(TABLE))
    assert net.history[-1, ("seen", "train_accuracy")] == pytest.approx((expected, expected))

    net = table_regressor(metrics=["mae"], **still).fit(TABLE, FARES)
    net.set_params(lr=0.0).partial_fit(TABLE, FARES, epochs=1)
    expected = mean_absolute_error(FARES, net.predict(TABLE))
    assert net.history[-1, "train_mae"] == pytest.approx(expected, rel=1e-5)


def test_another_criterion_finds_its_own_optimum():
    skewed = 1000 * np.random.default_rng(0).lognormal(size=len(TABLE))
    params = {"patience": None, "max_epochs": 60, "batch_size": -1}
    for criterion, optimum in [("mae", np.median(skewed)), ("poisson", skewed.mean())]:
        net = table_regressor(criterion=criterion, **params).fit(TABLE[["vendor"]], skewed)
        assert net.predict(TABLE[["vendor"]])[0] == pytest.approx(optimum, rel=0.05)


@pytest.mark.parametrize("criterion", ["poisson", keras.losses.Poisson()], ids=["name", "object"])
def test_the_poisson_loss_learns_rates_near_zero(criterion, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1))
    rates = np.exp(1.5 * X[:, 0] - 1)
    counts = rng.poisson(rates)
    net = table_regressor(criterion=criterion, max_epochs=15).fit(X, counts)
    predicted = net.predict(X)
    # The deviance refuses a prediction that is not positive.
    assert mean_poisson_deviance(counts, predicted) < 1.15 * mean_poisson_deviance(counts, rates)

    net.save_state(tmp_path / "state")
    for twin in (pickle.loads(pickle.dumps(net)), clone(net).load_state(tmp_path / "state")):
        np.testing.assert_array_equal(twin.predict(X), predicted)


def test_a_fitted_net_can_go_on_with_the_poisson_loss():
    counts = np.maximum(FARES - 2, 0).round()
    net = table_regressor().fit(TABLE, counts)
    assert net.predict(TABLE).min() < 0
    net.set_params(criterion="poisson").partial_fit(TABLE, counts)
    assert net.predict(TABLE).min() > 0


@pytest.mark.parametrize("way", ["set_params", "compile"])
def test_predictions_may_be_negative_again_after_the_poisson_loss(way):
    net = table_regressor(criterion="poisson", patience=None, max_epochs=1).fit(TABLE, abs(FARES))
    before = net.predict(TABLE)
    if way == "set_params":
        net.set_params(criterion="mse")
    else:
        net.module_.compile(keras.optimizers.Adam(0.02), loss="mse")
    net.evaluate(TABLE, FARES)
    np.testing.assert_array_equal(net.predict(TABLE), before)
    assert net.partial_fit(TABLE, FARES - 3, epochs=12).score(TABLE, FARES - 3) > 0.8


@pytest.mark.parametrize("criterion", ["poisson", "msle"])
def test_a_logarithmic_loss_refuses_a_negative_target(criterion):
    with pytest.raises(ValueError, match=f"{criterion}' takes a logarithm"):
        table_regressor(criterion=criterion).fit(TABLE, FARES)

    net = table_regressor(max_epochs=1).fit(TABLE, FARES)
    before = net.predict(TABLE)
    with pytest.raises(ValueError, match="takes a logarithm"):
        net.set_params(criterion=criterion).partial_fit(TABLE, FARES)
    np.testing.assert_array_equal(net.predict(TABLE), before)


@pytest.mark.parametrize(("first", "second"), [("mse", "poisson"), ("poisson", "mse")])
def test_a_state_predicts_as_its_net_before_a_new_loss_has_trained(first, second):
    counts = np.maximum(FARES - 2, 0).round()
    net = table_regressor(criterion=first, max_epochs=2).fit(TABLE, counts)
    expected = net.predict(TABLE)
    state = net.set_params(criterion=second).state_dict()
    np.testing.assert_array_equal(clone(net).load_state_dict(state).predict(TABLE), expected)


def test_a_torch_criterion_and_an_ignored_label_are_refused():
    with pytest.raises(ValueError, match="Use a Keras loss"):
        table_regressor(criterion=torch.nn.HuberLoss).fit(TABLE, FARES)
    with pytest.raises(ValueError, match="takes no ignore_label"):
        table_classifier(ignore_label="fair").fit(TABLE, KINDS)


@pytest.mark.parametrize("cls", [TabularClassifier, TabularRegressor])
def test_from_keras_is_refused_by_name(cls):
    with pytest.raises(TypeError, match=f"{cls.__name__} has no from_keras.*save_state"):
        cls.from_keras(mlp((3,), 2))


def test_a_changed_setting_takes_effect_in_the_next_training():
    net = table_regressor().fit(TABLE, FARES)
    before = net.predict(TABLE)
    net.set_params(width=np.int64(8), dropout=np.float32(0.5))
    np.testing.assert_array_equal(net.predict(TABLE), before)
    expected = table_regressor(width=8, dropout=0.5).fit(TABLE, FARES)
    assert_same_weights(net.partial_fit(TABLE, FARES), expected)

    net.set_params(width=8, patience=None).partial_fit(TABLE, FARES, epochs=1)
    assert len(net.history) == 5
    assert "valid_loss" not in net.history[-1]

    net.set_params(ema_decay=0.25).partial_fit(TABLE, FARES, epochs=1)
    assert dict(net.callbacks_)["ema"].decay(1000) == 0.25
    average = dict(net.callbacks_)["ema"]
    net.set_params(ema_decay=0.25, batch_size=64).partial_fit(TABLE, FARES, epochs=1)
    assert dict(net.callbacks_)["ema"] is average


def test_a_refused_setting_is_not_stored():
    net = table_regressor(max_epochs=1).fit(TABLE, FARES)
    before = net.get_params()
    with pytest.raises(ValueError, match="takes width, not module__width"):
        net.set_params(depth=1, module__width=8)
    assert net.get_params() == before
    assert len(net.partial_fit(TABLE, FARES).history) == 2


@pytest.mark.parametrize(
    "params",
    [
        {"n_members": 0},
        {"width": 2.5},
        {"depth": -1},
        {"dropout": 1},
        {"n_bins": "many"},
        {"embedding_size": None},
        {"patience": 0},
        {"ema_decay": 1.0},
        {"module__width": 8},
        {"widht": 8},
        {"allow_nan": "y"},
        {"module": mlp},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_bad_setting_is_refused_by_name(params):
    with pytest.raises((ValueError, TypeError), match=next(iter(params))):
        table_regressor(**params).fit(TABLE[["distance"]], FARES)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (TABLE.assign(tip=TABLE["tip"] + 1e8), "'tip' .* subtract an offset"),
        (1.7e9 + FARES[:, None], "Column 0 .* subtract an offset"),
        (np.ones((len(FARES), 2, 2)), "a data frame or a 2-D array"),
        ({"a": FARES, "b": FARES}, "a data frame or a 2-D array"),
    ],
)
def test_unusable_features_are_refused(X, message):
    with pytest.raises(ValueError, match=message):
        table_regressor().fit(X, FARES)


def test_a_fit_without_rows_to_stop_by_names_the_way_out():
    with pytest.raises(ValueError, match="patience=None"):
        table_regressor(train_split=None).fit(TABLE, FARES)
    with pytest.raises(ValueError, match="patience=None"):
        table_regressor().partial_fit(TABLE[:1], FARES[:1])


def test_a_fit_of_no_epochs_predicts_the_mean():
    net = table_regressor(max_epochs=0).fit(TABLE, FARES, X_val=NEW_TABLE, y_val=NEW_FARES)
    np.testing.assert_allclose(net.predict(TABLE), FARES.mean(), rtol=1e-5)


@pytest.mark.parametrize("cls", [EarlyStopping, keras.callbacks.EarlyStopping])
def test_the_users_callbacks_replace_the_nets_own(cls):
    callbacks = [("early_stopping", cls(patience=5)), EMA(0.5)]
    net = table_regressor(lr=0.0, max_epochs=20, patience=1, callbacks=callbacks).fit(TABLE, FARES)
    assert len(net.history) == 6
    assert sum(isinstance(callback, EMA) for _, callback in net.callbacks_) == 1


def test_the_repr_shows_what_was_set():
    assert repr(TabularRegressor()) == "TabularRegressor()"
    net = TabularClassifier(width=8, class_weight="balanced")
    assert repr(clone(net)) == "TabularClassifier(class_weight='balanced', width=8)"


def test_only_the_public_api_is_used():
    public = {*skorch_keras_accel.__all__, *skorch_keras_accel.callbacks.__all__}
    inherited = {name for name in dir(skorch_keras_accel.KerasClassifier) if name[0] == "_"}
    for path in Path(tabular.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level > 1:
                assert {alias.name for alias in node.names} <= public, path
            if isinstance(node, ast.Attribute) and not node.attr.endswith("__"):
                assert node.attr not in inherited, path


@pytest.fixture
def float64():
    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")
    keras.config.set_x64_mode("off")


@estimator_checks.parametrize_with_checks([table_classifier(), table_regressor()])
def test_estimator_checks(estimator, check, request):
    if "sample_weight_equivalence" in repr(check):
        # A row with the weight 2 equals two rows only without chance, and to 1e-7 only in float64.
        if OLD_KERAS:
            pytest.skip("Keras 3.15 cannot compute in float64 throughout.")
        request.getfixturevalue("float64")
        estimator = clone(estimator).set_params(patience=None, dropout=0, batch_size=-1)
    with warnings.catch_warnings(action="ignore"):
        check(estimator)
