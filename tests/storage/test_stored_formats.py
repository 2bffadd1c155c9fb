"""Files written by the release that introduced each format must open in every later one."""

import json
import pickle
import shutil
import sys

import format_params_nets as params
import format_v1_more_nets as more
import format_v1_nets as v1
import format_v2_nets as v2
import format_v3_nets as v3
import numpy as np
import polars as pl
import pytest
import skops.io
from helpers import OLD_KERAS

EXPECTED = json.loads((v1.DIRECTORY / "expected.json").read_text())
MORE = json.loads((more.DIRECTORY / "expected.json").read_text())
needs_new_keras = pytest.mark.skipif(OLD_KERAS, reason="The files hold configs of a later Keras.")
PICKLES = [pytest.param(kind, marks=needs_new_keras) for kind in ("pickle 1", "pickle 2")]
KINDS = [*PICKLES, "state 1"]


def opened(kind, directory, name, net=None):
    """Open a stored net. `directory` has its format-1 files, and `net` takes on a state file."""
    if kind == "state 1":
        return net.load_state(directory / f"{name}.safetensors")
    if kind == "skops 2":
        path = v2.DIRECTORY / f"{name}.skops"
        return skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
    directory = v2.DIRECTORY if kind == "pickle 2" else directory
    return pickle.loads((directory / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("kind", [*KINDS, pytest.param("skops 2", marks=needs_new_keras)])
def test_a_stored_net_predicts_and_trains_on(name, kind):
    net, y, method = v1.nets()[name]
    net = opened(kind, v1.DIRECTORY, name, net)
    stored, trained_on = EXPECTED[name]
    np.testing.assert_allclose(getattr(net, method)(v1.X[:3]), stored, atol=1e-6)
    net.partial_fit(v1.X, y)
    tolerance = 5e-3 if net.mixed_precision else 1e-5
    np.testing.assert_allclose(getattr(net, method)(v1.X[:3]), trained_on, atol=tolerance)
    assert len(net.history) == 4


@pytest.mark.parametrize("name", MORE["both"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_net_keeps_inputs_targets_and_optimizers_of_every_kind(name, kind):
    net, data, _ = more.nets()[name]
    net = opened(kind, more.DIRECTORY, name, net)
    stored, trained_on = MORE["both"][name]
    np.testing.assert_allclose(more.outputs(net, data[0]), stored, atol=1e-6)
    np.testing.assert_allclose(more.outputs(net.partial_fit(*data), data[0]), trained_on, atol=1e-5)


@pytest.mark.parametrize("name", MORE["pickle"])
@pytest.mark.parametrize("kind", PICKLES)
def test_a_pickle_keeps_what_a_state_file_has_no_place_for(name, kind):
    net = opened(kind, more.DIRECTORY, name)
    found = more.outputs(net.partial_fit(more.X, more.y), more.X)
    # The unfitted net starts from equal weights. Some gradients are then only the processor's
    # rounding, which Adam amplifies.
    np.testing.assert_allclose(
        found, MORE["pickle"][name], atol=1e-4 if name == "unfitted" else 1e-5
    )


@needs_new_keras
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The names are hashes of bytecode.")
@pytest.mark.parametrize("name", MORE["resumed"])
def test_a_format_1_checkpoint_is_found_and_resumed(name, tmp_path):
    directory = shutil.copytree(more.DIRECTORY / "checkpoints", tmp_path / "checkpoints")
    net = more.resumable(directory)[name]()
    assert dict(net.callbacks_)["Crash"].epochs == 2  # The first two are in the file.
    found = more.outputs(net, more.FRAME if name == "table" else more.X)
    np.testing.assert_allclose(found, MORE["resumed"][name], atol=1e-5)


@needs_new_keras
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The stored code is for Python 3.11.")
def test_a_pickle_keeps_local_code_trained_codes_and_a_later_compile():
    net, table, target, stored, trained_on = pickle.loads((v2.DIRECTORY / "local.bin").read_bytes())
    unseen = {**table, "zone": ["new"] * len(target)}
    np.testing.assert_allclose(net.predict(pl.DataFrame(unseen)), stored, atol=1e-6)
    net.set_params(metrics=["mse"]).partial_fit(pl.DataFrame(table), target)
    np.testing.assert_allclose(net.predict(pl.DataFrame(table)), trained_on, atol=1e-5)


@pytest.mark.parametrize("name", v3.nets())
@pytest.mark.parametrize("kind", [pytest.param("pickle", marks=needs_new_keras), "state"])
def test_a_stored_estimator_for_tables_predicts_and_trains_on(name, kind):
    net, y, method = v3.nets()[name]
    if kind == "state":
        net.load_state(v3.DIRECTORY / f"{name}.safetensors")
    else:
        net = pickle.loads((v3.DIRECTORY / f"{name}.pickle").read_bytes())
    stored, trained_on = json.loads((v3.DIRECTORY / "expected.json").read_text())[name]
    np.testing.assert_allclose(getattr(net, method)(v3.TABLE[:3]), stored, atol=1e-6)
    net.partial_fit(v3.TABLE, y)
    np.testing.assert_allclose(getattr(net, method)(v3.TABLE[:3]), trained_on, atol=1e-5)


@pytest.mark.parametrize("name", ["plain", "described"])
def test_a_stored_file_of_save_params_loads(name):
    net = params.net(random_state=1).initialize(params.FRAME, params.LABELS)
    net.load_params(f_params=params.DIRECTORY / f"{name}.pt")
    stored = json.loads((params.DIRECTORY / f"{name}.json").read_text())
    np.testing.assert_allclose(net.predict_proba(params.FRAME[:3]), stored, atol=1e-6)
