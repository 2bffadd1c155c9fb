"""DeepSpeed and XLA, for real on the CPU. `make test-deepspeed` and `test-xla` install them."""

import pickle
from importlib.util import find_spec

import launched
import numpy as np
import prepared
import prepared_half
import pytest
from helpers import assert_same_weights, run_python
from launching import agreed, assert_same_history, launch, results

pytestmark = pytest.mark.cluster
MODES = {"zero-2": "deepspeed", "zero-3": "deepspeed", "xla": "torch_xla"}


@pytest.fixture(scope="module", params=MODES)
def mode(request):
    if find_spec(MODES[request.param]) is None:
        pytest.skip(f"needs {MODES[request.param]}")
    return request.param


@pytest.fixture(scope="module")
def run(mode, tmp_path_factory):
    folder = tmp_path_factory.mktemp(mode)
    if mode != "xla":
        options = {"MODE": mode, "DS_ACCELERATOR": "cpu", "ACCELERATE_USE_CPU": "false"}
        return launch(prepared, 2, folder, **options)
    code = "import pathlib, prepared, sys; prepared.main(pathlib.Path(sys.argv[1]), 'xla')"
    run_python(code, folder, PJRT_DEVICE="CPU", USE_TORCH_XLA="1")
    return folder, [pickle.loads((folder / "0.pkl").read_bytes())]


def test_accelerate_is_in_the_mode(run, mode):
    assert {each for (each,) in results(run, "mode")} == {"XLA" if mode == "xla" else "DEEPSPEED"}


@pytest.mark.parametrize("name", prepared.EQUAL | prepared.KERAS)
def test_the_mode_gives_the_result_of_a_plain_fit(run, mode, name):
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
