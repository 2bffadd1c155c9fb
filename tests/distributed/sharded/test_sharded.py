"""FSDP and ModelParallel under torchrun: on two processes, and a (2, 2) mesh on four."""

import functools
import pickle

import keras
import numpy as np
import pytest
import sharded
from helpers import OLD_KERAS, assert_same_weights, classifier, distance, mlp, weights
from launching import agreed, assert_same_history, launch, results
from sharded import COMMON, X, y

pytestmark = pytest.mark.cluster
needs_mesh = pytest.mark.skipif(OLD_KERAS, reason="ModelParallel needs Keras 3.16.")
FSDP = pytest.param("fsdp", 2, id="fsdp")
MESH = pytest.param("mesh", 2, marks=needs_mesh, id="(1, 2)")
SQUARE = pytest.param("mesh", 4, marks=needs_mesh, id="(2, 2)")
all_ways = pytest.mark.parametrize(("how", "size"), [FSDP, MESH, SQUARE])
two_ways = pytest.mark.parametrize(("how", "size"), [FSDP, MESH])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return functools.cache(lambda size: launch(sharded, size, tmp_path_factory.mktemp("sharded")))


@functools.cache
def one_process(name):
    return sharded.summary({**sharded.EQUAL, **sharded.HALF}[name](None))


def assert_as_in_one_process(ours, name):
    assert_same_weights(ours["weights"], one_process(name)["weights"], 1e-5)
    assert_same_history(ours["history"], one_process(name)["history"], 1e-5)


def each_way(names, *ways):
    return [
        pytest.param(name, *way.values, marks=way.marks, id=f"{name}-{way.id}")
        for name in names
        for way in ways
    ]


@pytest.mark.parametrize(
    ("name", "how", "size"),
    each_way(sharded.BASIC, FSDP, MESH, SQUARE) + each_way(sharded.FURTHER, FSDP, MESH),
)
def test_a_sharded_fit_gives_the_result_of_one_process(run, how, size, name):
    assert_as_in_one_process(agreed(run(size), f"{how}: {name}"), name)


@two_ways
@pytest.mark.parametrize("name", sharded.HALF)
def test_half_precision(run, how, size, name):
    ours = agreed(run(size), f"{how}: {name}")["weights"]
    assert_same_weights(ours, one_process(name)["weights"], 0.01)
    assert distance(ours, sharded.fit(None, optimizer="sgd", lr=0.1)) > 1e-6


@all_ways
@pytest.mark.parametrize("case", ["share()", "torch_share()"])
def test_each_process_holds_only_its_share(run, how, size, case):
    # Half of two kernels and a bias. FSDP pads the last bias to 4, and the layouts leave it whole.
    values = (6 * 64 + 64 + 64 * 3) // 2 + (2 if how == "fsdp" else 3)
    for held in results(run(size), f"{how}: {case}"):
        assert (held["weights"], held["gradients"]) == (values, values)
        assert 2 * values - 2 <= held["state"] <= 2 * values


def test_fsdp_gathers_a_layer_and_at_most_the_next_even_with_regularizers(run):
    for counts in results(run(2), "fsdp: one_layer_at_a_time()"):
        assert len(counts) == 2 * 6 * 4
        assert set(counts) <= {1, 2}


@pytest.mark.parametrize(("how", "size"), [MESH, SQUARE])
def test_a_dense_layer_computes_on_its_shard(run, how, size):
    assert results(run(size), "mesh: own_columns()") == [{4}] * size


@all_ways
def test_dropout_and_batch_norm_leave_all_processes_with_one_net(run, how, size):
    assert len(agreed(run(size), f"{how}: noise()")["history"]) == 2


@two_ways
def test_the_net_is_an_ordinary_one_at_the_end_of_an_epoch_and_after_the_fit(run, how, size):
    folder, expected = run(size)[0], sharded.fit(None).predict_proba(X)
    first, second = results(run(size), f"{how}: ordinary()")
    for found in (
        *(first["between_batches"], second["in_fit"], second["after"]),
        pickle.loads(second["pickle"]).predict_proba(X),
        classifier().load_state(folder / f"{how}.safetensors").predict_proba(X),
        keras.saving.load_model(folder / f"{how}.keras").predict(X, verbose=0),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    assert "between the batches of a sharded fit" in first["refusal"]


@two_ways
def test_state_moves_between_sharded_and_unsharded_runs(run, how, size):
    expected = sharded.fit(None)
    for each in results(run(size), f"{how}: moving_state()"):
        assert_same_weights(each["continued"], expected, 1e-5)
        assert "OSError: power cut" in each["error"]
        np.testing.assert_allclose(each["survivor"].sum(1), 1, atol=1e-6)
        assert_same_weights(
            each["resumed"], agreed(run(size), f"{how}: mlp, Keras optimizer")["weights"]
        )
    loaded = classifier(**COMMON).load_state(run(size)[0] / f"{how}.safetensors")
    assert_same_weights(loaded.partial_fit(X, y), expected.partial_fit(X, y), 1e-5)


@two_ways
def test_one_process_stops_all_between_batches(run, how, size):
    first, second = results(run(size), f"{how}: one_stops()")
    assert_same_weights(first, second)
    assert distance(first, classifier().initialize(X, y)) > 0.01


@two_ways
def test_an_update_that_spoils_one_shard_is_undone_in_all(run, how, size):
    expected = sharded.bad_gradient(None, None)
    for each in results(run(size), f"{how}: bad_gradient()"):
        assert "stopped being finite in epoch 1" in each["error"]
        assert_same_weights(each["weights"], expected["weights"], 1e-5)


@pytest.mark.parametrize(
    ("case", "cut"),
    [
        ("plugin", {"hidden/kernel", "hidden/bias", "head/kernel", "head/bias"}),
        ("data parallel", set()),
    ],
)
def test_an_fsdp_plugin_shards_and_data_parallel_does_not(run, case, cut):
    for each in results(run(2), case):
        assert each["sharded"] == cut
        assert_same_weights(each["weights"], sharded.fit(None), 1e-5)


@needs_mesh
def test_a_distribution_that_is_set_in_keras_is_honoured(run):
    first, each = results(run(2), "set globally")
    assert each["built"]["sharded"] == each["instance"]["sharded"] == {"hidden/kernel"}
    assert_same_weights(each["built"]["weights"], expected := sharded.fit(None), 1e-5)
    np.testing.assert_allclose(each["alone"], expected.predict_proba(X), atol=1e-5)
    (start := mlp((6,), 3)).set_weights(first["start"])
    assert_same_weights(each["instance"]["weights"], weights(sharded.fit(None, start)), 1e-5)


def test_processes_that_call_different_layers_raise(run):
    for each in run(2)[1]:
        assert "out of step" in each["branching"].partition("\nRuntimeError: ")[2]
