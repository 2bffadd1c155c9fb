"""One script under torchrun with two processes and under `accelerate launch` with three."""

import functools
import pickle

import launched
import numpy as np
import pytest
from helpers import assert_same_weights, distance, weights
from launching import agreed, assert_same_history, launch, results
from sklearn.model_selection import cross_val_score

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", params=[2, 3])
def run(request, tmp_path_factory):
    return launch(launched, request.param, tmp_path_factory.mktemp("launch"))


@functools.cache
def one_process(name):
    return launched.summary({**launched.EQUAL, **launched.HALF}[name]())


@pytest.mark.parametrize("name", launched.EQUAL)
def test_several_processes_give_the_result_of_one(run, name):
    ours, expected = agreed(run, name), one_process(name)
    assert_same_weights(ours["weights"], expected["weights"], 1e-5)
    assert_same_history(ours["history"], expected["history"], 1e-5)
    assert ours["engine"] == (
        "eager" if name in ("summed", "synced", "synced masks") else expected["engine"]
    )
    if "stopping" in name:
        assert 1 < len(ours["history"]) < 30


@pytest.mark.parametrize("name", launched.APART)
def test_processes_without_shared_memory_give_the_result_of_one(run, name):
    ours, expected = agreed(run, f"{name} apart"), one_process(name)
    assert_same_weights(ours["weights"], expected["weights"], 1e-5)
    assert_same_history(ours["history"], expected["history"], 1e-5)


@pytest.mark.parametrize("name", launched.HALF)
def test_half_precision(run, name):
    ours = agreed(run, name)["weights"]
    full = launched.plain() if name == "fp16" else launched.net()
    assert_same_weights(ours, one_process(name)["weights"], 0.01)
    assert distance(ours, weights(full.fit(launched.X, launched.y))) > 1e-5


@pytest.mark.parametrize("name", launched.AGREED)
def test_all_processes_end_with_the_same_net(run, name):
    assert len(agreed(run, name)["history"]) == (2 if name == "one stops" else 4)


def test_batch_norm_sees_the_rows_of_all_processes(run):
    moving_mean = agreed(run, "noise")["weights"][2]
    expected = weights(launched.AGREED["noise"]())[2]
    np.testing.assert_allclose(moving_mean, expected, atol=0.2)


@pytest.mark.parametrize("message", launched.REFUSED)
def test_what_cannot_be_shared_raises_everywhere(run, message):
    for each in run[1]:
        assert message in each[message].splitlines()[-1]


def test_each_process_has_its_own_masks(run):
    for layer in zip(*results(run, "masks()"), strict=True):
        masks = [str(mask) for seen in layer for mask in seen]
        assert len(set(masks)) == len(masks) == 5 * len(layer)


def test_callbacks_predict_all_rows_and_one_process_predicts_alone(run):
    first, second, *_ = results(run, "predictions()")
    assert len(set(first["logged"])) > 1
    assert first["seen"] == pytest.approx(np.repeat(first["logged"], 2))
    assert second["seen"] == pytest.approx(first["logged"])
    assert first["engine"] == "traced"
    assert second["by_hand"].shape == (101, 3)
    np.testing.assert_allclose(second["alone"], second["by_hand"], atol=1e-6)
    np.testing.assert_array_equal(second["copy"], second["alone"])


def test_one_process_prints_and_writes(run):
    first, *others = results(run, "output()")
    assert first["printed"].count("LearningRateScheduler") == 2
    assert len(first["printed"].splitlines()) - 4 == len(first["lines"]) == 4
    assert {
        "params.pt",
        "net.pkl",
        "train_end_params.pt",
        "log.csv",
        "model.keras",
        "resume",
    } < set(first["files"])
    assert len(pickle.loads((run[0] / "files-0" / "net.pkl").read_bytes()).history) == 2
    for other in others:
        assert (other["printed"], other["lines"], other["files"]) == ("", [], [])
        assert_same_weights(other["loaded"], first["loaded"])


def test_each_machine_writes_if_the_accelerator_says_so(run):
    for suffixes in results(run, "each_node()"):
        assert suffixes == [".json", ".pt", ".pt", ".pt", ".safetensors"]


def test_a_failed_run_resumes_exactly_and_its_file_loads_in_one_process(run):
    for rank, each in enumerate(results(run, "resuming()")):
        assert "OSError: power cut" in each["error"]
        assert ("Process 1 of this fit has failed" in each["error"]) == (rank != 1)
        assert each["from"] == 4
        assert_same_weights(each["resumed"]["weights"], each["whole"]["weights"])
        assert_same_history(each["resumed"]["history"], each["whole"]["history"], 0)
    (path,) = (run[0] / "broken").iterdir()
    loaded = launched.resumable(run[0] / "alone").load_state(path)
    assert_same_weights(loaded, each["whole"]["weights"])


def test_gradients_are_sent_once_per_update(run):
    for counts in results(run, "syncs()"):
        assert counts == [4 * 2] * 2


def test_across_machines_eager_updates_after_the_first_run_under_ddp(run):
    for counts in results(run, "wrapped()"):
        assert counts == [0, 4 * 6 - 1, 4 * 6 - 1, 4 * 2 - 1]


def test_processes_of_one_machine_sum_in_shared_memory_and_give_it_back(run):
    for found in results(run, "shared()"):
        assert found == {"all-reduces": [0, 0, 0], "signals": 1, "is_mapped": False}


def test_arrays_are_read_by_batches_with_the_same_seeded_result(run):
    for by_rows, by_batches in results(run, "by_rows_and_by_batches()"):
        assert by_rows["reads"] > 81 > by_batches["reads"]
        assert_same_weights(by_batches["weights"], by_rows["weights"])
        assert_same_history(by_batches["history"], by_rows["history"], 0)


def test_a_recorded_step_sends_gradients_before_it_has_computed_all(run):
    for engine, events in results(run, "overlap()"):
        assert engine == "traced"
        assert "sp" in events


def test_nothing_is_pickled_for_each_batch(run):
    for few_batches, many_batches in results(run, "pickled()"):
        assert few_batches == many_batches


@pytest.mark.parametrize("name", launched.LAZY)
def test_the_rows_of_a_lazy_dataset_are_read_about_once_an_epoch_in_all(run, name):
    one, six = (sum(each[name, epochs] for each in results(run, "reads()")) for epochs in (1, 6))
    assert 1 <= (six - one) / (5 * 81) <= 1.05


def test_a_failure_in_a_backward_pass_or_a_sum_reaches_all_and_the_next_fit_is_right(run):
    for errors, after in results(run, "failing()"):
        for error in errors:
            assert "OSError: out of memory" in error
        assert_same_weights(after["weights"], one_process("torch")["weights"], 1e-5)


def test_a_search_runs_and_one_process_can_train_alone(run):
    X, y = launched.X, launched.y
    expected = cross_val_score(launched.net(), X, y, cv=2, scoring="neg_log_loss")
    for scores in results(run, "search"):
        np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert_same_weights(run[1][0]["alone"]["weights"], launched.net().fit(X, y))
