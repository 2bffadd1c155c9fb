"""Files written by the release that introduced each format must open in every later one."""

import json
import pickle

import format_v1_nets as v1
import numpy as np
import pytest
from helpers import OLD_KERAS

EXPECTED = json.loads((v1.DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("kind", ["pickle", "safetensors"])
def test_format_1_predicts_and_trains_on(name, kind):
    if OLD_KERAS and kind == "pickle":
        pytest.skip("The pickles hold configs of a later Keras.")
    net, y, method = v1.nets()[name]
    path = v1.DIRECTORY / f"{name}.{kind}"
    net = pickle.loads(path.read_bytes()) if kind == "pickle" else net.load_state(path)
    stored, trained_on = EXPECTED[name]
    np.testing.assert_allclose(getattr(net, method)(v1.X[:3]), stored, atol=1e-6)
    net.partial_fit(v1.X, y)
    tolerance = 5e-3 if net.mixed_precision else 1e-5
    np.testing.assert_allclose(getattr(net, method)(v1.X[:3]), trained_on, atol=tolerance)
    assert len(net.history) == 4
