"""`load_params` refuses weights that were trained on other columns, categories or classes."""

from skorch_keras_accel import KerasClassifier

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_weights, classifier, mlp, regressor, weights
from tasks import embedded

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": rng.normal(size=24),
        "age": rng.normal(size=24),
        "town": ["Bonn", "Kiel", "Ulm"] * 8,
        "day": pd.date_range("2024-01-01", periods=24),
    }
)
NUMBERS = TABLE[["size", "age"]]
LABELS = np.array(["no", "yes"] * 12)


def saved(net, folder, **options):
    net.save_params(f_params=folder / "params", **options)
    return folder / "params"


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (TABLE.replace("Bonn", "Wien"), LABELS, r"column 'town' are \['Bonn'.* but \['Kiel'"),
        (TABLE[["age", "size", "town", "day"]], LABELS, r"columns of X are \['size', 'age'"),
        (TABLE[:12], LABELS[:12], "conversions to numbers of the column 'day'"),
        (TABLE, np.array(["yes", "yet"] * 12), r"classes are \['no', 'yes'\] in the file"),
    ],
    ids=["categories", "order", "dates", "classes"],
)
@pytest.mark.parametrize("safetensors", [False, True])
def test_a_net_for_other_data_refuses_and_stays_as_it_was(X, y, message, safetensors, tmp_path):
    trained = classifier(embedded).initialize(TABLE, LABELS)
    path = saved(trained, tmp_path, use_safetensors=safetensors)
    other = classifier(embedded, random_state=1).initialize(X, y)
    before = weights(other)
    with pytest.raises(ValueError, match=message):
        other.load_params(path, use_safetensors=safetensors)
    assert_same_weights(other, before)


def test_the_order_of_targets_and_of_output_units_counts(tmp_path):
    path = saved(regressor().initialize(NUMBERS, NUMBERS), tmp_path)
    with pytest.raises(ValueError, match="columns of y"):
        regressor().initialize(NUMBERS, NUMBERS[["age", "size"]]).load_params(path)

    path = saved(KerasClassifier.from_keras(mlp((2,), 2), classes=["yes", "no"]), tmp_path)
    with pytest.raises(ValueError, match=r"classes are \['yes', 'no'\]"):
        classifier().initialize(NUMBERS, LABELS).load_params(path)


def test_a_net_that_was_built_without_data_loads_unless_its_numbers_would_mislead(tmp_path):
    net = classifier(mlp((2,), 2)).initialize()
    trained = classifier().fit(NUMBERS, LABELS)
    net.load_params(saved(trained, tmp_path))
    assert_same_weights(net, trained)

    with pytest.raises(ValueError, match=r"classes are \[1, 2\] in the file, but \[0, 1\]"):
        net.load_params(saved(classifier().initialize(NUMBERS, [1, 2] * 12), tmp_path))


def test_a_category_that_the_weights_never_saw_is_predicted_as_before(tmp_path):
    table = TABLE[["size", "town"]].astype({"town": "category"})
    is_seen = table["town"] != "Ulm"
    trained = classifier(embedded).fit(table[is_seen], LABELS[is_seen])
    net = classifier(embedded).initialize(table, LABELS)
    net.load_params(saved(trained, tmp_path))
    np.testing.assert_array_equal(net.predict_proba(table), trained.predict_proba(table))


def test_a_file_that_does_not_describe_its_data_loads(tmp_path):
    trained = classifier(embedded).fit(TABLE, LABELS)
    variables = enumerate(trained.module_.variables)
    torch.save({str(key): variable.value.data for key, variable in variables}, tmp_path / "params")
    net = classifier(embedded, random_state=1).initialize(TABLE, LABELS)
    net.load_params(tmp_path / "params")
    np.testing.assert_array_equal(net.predict_proba(TABLE), trained.predict_proba(TABLE))
