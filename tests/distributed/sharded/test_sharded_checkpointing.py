"""Activation checkpointing in sharded fits on two processes."""

import checkpointed
import pytest
from helpers import OLD_KERAS, assert_same_weights, weights
from launching import launch, results

pytestmark = pytest.mark.cluster
needs_mesh = pytest.mark.skipif(OLD_KERAS, reason="ModelParallel needs Keras 3.16.")


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    run = launch(checkpointed, 2, tmp_path_factory.mktemp("checkpointed"))
    return lambda name, way: results(run, (name, way))[0]


@pytest.mark.parametrize(
    ("name", "way"), [("blocks", "scope"), ("blocks", "plugin"), ("lora", "plugin")]
)
def test_dropout_batch_norm_and_lora_train_as_without_checkpoints(found, name, way):
    assert_same_weights(found(name, way)["weights"], found(name, None)["weights"], 1e-6)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        ("wide", "scope"),
        ("masked", "scope"),
        ("masked", "plugin"),
        ("shifted", "plugin"),
        ("awkward", "scope"),
        pytest.param("mesh", "scope", marks=needs_mesh),
    ],
)
@pytest.mark.filterwarnings("ignore:Layer .* mask")  # Keras warns when a mask ends.
def test_a_fit_gives_the_result_of_one_process_without_checkpoints(found, name, way):
    make_fit, _ = checkpointed.SHARDED[name]
    assert_same_weights(found(name, way)["weights"], weights(make_fit(None)), 1e-5)


@pytest.mark.parametrize("way", ["scope", "plugin"])
def test_the_activations_shrink(found, way):
    assert found("blocks", way)["peak"] < 0.6 * found("blocks", None)["peak"]


def test_a_second_run_keeps_no_more_weights_gathered(found):
    assert found("wide", "scope")["peak"] < 1.1 * found("wide", None)["peak"]
