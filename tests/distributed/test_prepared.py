"""FSDP, DeepSpeed and XLA on the CPU. `make test-deepspeed` and `test-xla` install the last two."""

import pickle
from importlib.util import find_spec
from unittest import mock

import launched
import numpy as np
import prepared
import prepared_half
import prepared_state
import pytest
import torch
from helpers import assert_same_weights, run_python
from launching import LAUNCHERS, agreed, assert_same_history, launch, results

pytestmark = pytest.mark.cluster
#: The package that each mode needs, and accelerate's name for the mode.
MODES = {
    "fsdp-1": ("torch", "FSDP"),
    "fsdp-2": ("torch", "FSDP"),
    "zero-2": ("deepspeed", "DEEPSPEED"),
    "zero-3": ("deepspeed", "DEEPSPEED"),
    "xla": ("torch_xla", "XLA"),
}
OPTIMIZERS = prepared_state.OPTIMIZERS | prepared_state.OFFLOADED


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    package, _ = MODES[request.param]
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    return request.param


@pytest.fixture(scope="module")
def fsdp_run(tmp_path_factory):
    # Forked workers need not import the libraries, which takes longer than their fits.
    forking = "forking_torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port"
    with mock.patch.dict(LAUNCHERS, {2: forking}):
        return launch(prepared, 2, tmp_path_factory.mktemp("fsdp"), MODES="fsdp-1 fsdp-2")


@pytest.fixture(scope="module")
def run(mode, request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(mode)
    if mode.startswith("fsdp"):
        folder, results_of_ranks = request.getfixturevalue("fsdp_run")
    elif mode.startswith("zero"):
        options = {"MODES": mode, "DS_ACCELERATOR": "cpu", "ACCELERATE_USE_CPU": "false"}
        _, results_of_ranks = launch(prepared, 2, folder, **options)
    else:
        code = "import pathlib, prepared, sys; prepared.main(pathlib.Path(sys.argv[1]), ['xla'])"
        run_python(code, folder, PJRT_DEVICE="CPU", USE_TORCH_XLA="1")
        results_of_ranks = [pickle.loads((folder / "0.pkl").read_bytes())]
    return folder, [by_mode[mode] for by_mode in results_of_ranks]


def skip_unless_run(run, name):
    if name not in run[1][0]:
        pytest.skip("is not run in this mode, or needs transformers")


def found_in(run, name):
    skip_unless_run(run, name)
    return results(run, name)


def test_accelerate_is_in_the_mode(run, mode):
    _, name = MODES[mode]
    assert {each for (each,) in results(run, "mode")} == {name}


@pytest.mark.parametrize("name", prepared.EQUAL | prepared.KERAS)
def test_the_mode_gives_the_result_of_a_plain_fit(run, mode, name):
    skip_unless_run(run, name)
    if name == "keras" and mode != "zero-2":
        assert "a Keras model" in run[1][0][name].splitlines()[-1]
        return
    ours, expected = (
        agreed(run, name),
        launched.summary((prepared.EQUAL | prepared.KERAS)[name](None)),
    )
    assert_same_weights(ours["weights"], expected["weights"], 1e-5)
    assert_same_history(ours["history"], expected["history"], 1e-5)


@pytest.mark.parametrize("message", prepared.REFUSED)
def test_what_the_mode_cannot_keep_is_refused(run, message):
    skip_unless_run(run, message)
    for each in run[1]:
        assert message in each[message].splitlines()[-1]


def test_the_net_comes_back_as_an_ordinary_one(run):
    expected = prepared.EQUAL["plain"](None)
    for each in results(run, "afterwards"):
        loaded = pickle.loads(each["pickle"])
        assert (type(loaded.module_), each["held"]) == (type(expected.module_), 0)
        for found in (each["proba"], loaded.predict_proba(launched.X)):
            np.testing.assert_allclose(found, expected.predict_proba(launched.X), atol=1e-5)
        assert not each["warned"]
    expected.partial_fit(launched.X, launched.y)
    for each in results(run, "afterwards"):
        assert_same_weights(each["further"], expected, 1e-5)


def assert_same_training(found, expected):
    torch.testing.assert_close(found["weights"], expected["weights"], atol=1e-5, rtol=0)
    torch.testing.assert_close(found["state"], expected["state"], atol=1e-5, rtol=1e-4)


def test_each_process_trains_a_part_of_the_weights(run):
    for share in found_in(run, "share"):
        assert 0.3 < share < 0.7


@pytest.mark.parametrize("way", [*prepared_state.WAYS, "replicated"])
def test_adam_goes_on_as_in_an_unbroken_torch_loop(run, way):
    for found in found_in(run, way):
        assert_same_training(found, prepared_state.torch_loop())


def test_a_pickle_goes_on_in_one_process_without_the_mode(run):
    for pickled in found_in(run, "pickled"):
        net = pickle.loads(pickled).set_params(accelerator=None)
        assert_same_training(prepared_state.second_epoch(net), prepared_state.torch_loop())


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_go_on_as_in_an_unbroken_torch_loop(run, name):
    for found in found_in(run, name):
        assert_same_training(found, prepared_state.torch_loop(OPTIMIZERS[name]))


def test_an_unknown_optimizer_goes_on_or_warns(run, mode):
    for found in found_in(run, "own optimizer"):
        if mode == "fsdp-2":  # Only its shards keep the shape of the weights.
            assert found["warnings"] == 0
            assert_same_training(found, prepared_state.torch_loop(prepared_state.RowwiseAdagrad))
        else:
            assert found["warnings"] == 1


@pytest.mark.parametrize("name", prepared_state.UNFREEZING)
def test_zero_follows_a_torch_loop_that_freezes_and_unfreezes_between_fits(run, mode, name):
    if (mode, name) == ("zero-2", "Adagrad"):
        for each in run[1]:
            assert "ZeRO stage 2 runs Adagrad only if" in each["unfreezing Adagrad"]
        return
    expected = prepared_state.unfreezing_torch_loop(prepared_state.UNFREEZING[name])
    for found in found_in(run, f"unfreezing {name}"):
        assert_same_training(found, expected)


def test_zero_refuses_a_model_whose_weights_are_all_frozen(run):
    skip_unless_run(run, "all frozen")
    for each in run[1]:
        assert "Unfreeze some before the fit" in each["all frozen"].splitlines()[-1]


def test_a_transformers_model_with_tied_weights_trains_and_resumes(run):
    for found in found_in(run, "transformers"):
        expected = prepared_state.torch_loop(prepared_state.ADAM_FOR_GPT, prepared_state.gpt)
        assert_same_training(found, expected)


def test_fsdp_1_without_the_original_parameters_is_refused(run):
    skip_unless_run(run, "flat parameters")
    for each in run[1]:
        assert "use_orig_params=False. Set it to True" in each["flat parameters"].splitlines()[-1]


@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs deepspeed")
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_deepspeed_in_bf16_returns_its_float32_weights(stage, tmp_path):
    options = {"STAGE": str(stage), "DS_ACCELERATOR": "cpu", "ACCELERATE_USE_CPU": "false"}
    run = launch(prepared_half, 2, tmp_path, **options)
    for name in ["torch"] if stage == 3 else prepared_half.CASES:
        initial = prepared_half.trained(name, None, lr=0.0)["weights"]
        expected = prepared_half.trained(name, None)
        pairs = zip(initial, expected["weights"], strict=True)
        largest_update = max(np.abs(after - before).max() for before, after in pairs)
        assert 0 < largest_update < 2**-9  # Rounding a weight of 0.5 to bf16 may move it that far.
        for found in results(run, name):
            assert_same_weights(found["weights"], expected["weights"], 0.05 * largest_update)
            assert found["buffers"] == expected["buffers"]
