"""Where a net's tensors are, and that the device does not change the result."""

import pickle
from functools import partial
from unittest import mock

from skorch_keras_accel import vectorized

import keras
import numpy as np
import pytest
import sharded
import torch
from accelerate import Accelerator, PartialState
from device_helpers import DEVICE, X, on_pretend, on_two_gpus, places, y
from helpers import TorchMLP, assert_same_weights, classifier, run_python, torch_net
from marks import both_nets
from sklearn.model_selection import cross_val_score


@both_nets
@pytest.mark.parametrize("device", [None, DEVICE, f"{DEVICE}:0"])
def test_the_device_gives_the_result_of_the_cpu(make, device):
    net, on_cpu = (make(max_epochs=4, device=each).fit(X, y) for each in (device, "cpu"))
    assert (places(net), places(on_cpu)) == ({DEVICE}, {"cpu"})
    assert_same_weights(net, on_cpu, 1e-4)
    np.testing.assert_allclose(net.predict_proba(X), on_cpu.predict_proba(X), atol=1e-4)
    for ours, theirs in zip(net.history, on_cpu.history, strict=True):
        assert ours["batches"] == [pytest.approx(each, abs=1e-4) for each in theirs["batches"]]


@pytest.mark.parametrize("make", [classifier, partial(torch_net, optimizer=torch.optim.Adam)])
@pytest.mark.parametrize("path", [(DEVICE, "cpu"), ("cpu", DEVICE)], ids=str)
def test_a_fitted_net_moves_and_trains_on(make, path):
    net = make(device=path[0], lr=0.01).fit(X, y).set_params(device=path[1])
    assert places(net) == {path[1]}
    unmoved = make(max_epochs=4, lr=0.01, device="cpu").fit(X, y)
    assert_same_weights(net.partial_fit(X, y), unmoved, 1e-4)


@pytest.mark.parametrize("make", [classifier, partial(torch_net, optimizer=torch.optim.Adam)])
def test_a_prediction_leaves_the_optimizer_on_the_cpu_until_training_goes_on(make):
    net = pickle.loads(pickle.dumps(make(lr=0.01).fit(X, y)))
    net.predict(X)
    state = [each["exp_avg"] for each in net.optimizer_.state.values()]
    state = state or [each.value for each in net.module_.optimizer.variables]
    assert (places(net), {each.device.type for each in state}) == ({DEVICE}, {"cpu"})
    assert_same_weights(net.partial_fit(X, y), make(max_epochs=4, lr=0.01).fit(X, y), 1e-5)


@pytest.mark.parametrize("device", [None, "cpu", DEVICE])
def test_a_keras_net_trains_without_the_accelerators_placement(device):
    net = classifier(accelerator=Accelerator(device_placement=False), device=device).fit(X, y)
    assert places(net) == {device or DEVICE}
    assert_same_weights(net, classifier(device="cpu").fit(X, y), 1e-4)
    assert net.predict(X).shape == y.shape


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_a_module_that_was_placed_by_hand_trains_where_it_is(device):
    accelerator, seen = Accelerator(device_placement=False, mixed_precision="bf16"), set()
    module = TorchMLP().to(device)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(device))
    module.register_forward_hook(lambda _, __, out: out.cpu())
    module.last.register_forward_hook(lambda _, __, out: seen.add((out.device.type, out.dtype)))
    net = torch_net(module=module, accelerator=accelerator, max_epochs=10).fit(X, y)
    assert seen == {(device, torch.bfloat16)}
    assert net.score(X, y) > 0.8


def test_keras_torch_device_chooses_the_device_of_a_keras_net(monkeypatch):
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "cpu")
    assert places(classifier().fit(X, y)) == {"cpu"}
    assert places(classifier(device=DEVICE).fit(X, y)) == {DEVICE}
    assert places(torch_net().fit(X, y)) == {DEVICE}


@both_nets
def test_accelerates_state_is_not_created_without_an_accelerator(make):
    with mock.patch.object(PartialState, "__init__", side_effect=AssertionError):
        assert make().fit(X, y).predict(X).shape == y.shape


@both_nets
def test_a_device_with_and_without_its_index_is_the_same(make):
    net = make(device=DEVICE).fit(X, y)
    net.device = f"{DEVICE}:0"
    with mock.patch.object(type(net._fitted_model), "move_to", side_effect=AssertionError):
        assert net.predict(X).shape == y.shape


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    "options", [{"module__dropout": 0.2}, {"optimizer__clipnorm": 0.1}], ids=str
)
def test_stacked_nets_get_the_scores_of_single_ones(device, options):
    net = classifier(max_epochs=4, module__norm=True, optimizer="sgd", device=device, **options)
    with vectorized(progress=False) as report:
        scores = cross_val_score(net, X, y, scoring="neg_log_loss", error_score="raise")
    assert report.stacked == 5
    np.testing.assert_allclose(scores, cross_val_score(net, X, y, scoring="neg_log_loss"), 1e-3)


def test_weights_are_spread_over_the_device_ram_and_disk(tmp_path):
    def build(input_shape, n_outputs):
        hidden = [keras.layers.Dense(64, "tanh", use_bias=False) for _ in range(9)]
        return keras.Sequential([keras.Input(input_shape), *hidden, keras.layers.Dense(n_outputs)])

    net = classifier(build).fit(X, y)
    net.module_.save(tmp_path / "model.keras")
    budget = {0: 40_000, "cpu": 40_000}  # Of 133,000 bytes in all.
    spread = type(net).from_keras(tmp_path / "model.keras", max_memory=budget)
    weights = [each.value for each in spread.module_.weights]
    assert 0 < sum(each.nbytes for each in weights if not each.is_cpu) <= budget[0]
    in_ram = [each for each in weights if each.is_cpu and each.untyped_storage().resizable()]
    assert 0 < sum(each.nbytes for each in in_ram) <= budget["cpu"]
    np.testing.assert_allclose(spread.predict_proba(X), net.predict_proba(X), atol=1e-5)


@pytest.mark.skipif(DEVICE == "mps", reason="it cannot be hidden from a process")
def test_stored_nets_open_without_their_device(tmp_path, monkeypatch):
    paths, expected = [], []
    for make in (torch_net, classifier):
        for device in (DEVICE, torch.device(DEVICE)):
            net = make(device=device).fit(X, y)
            path = tmp_path / f"net-{len(paths)}"
            path.write_bytes(pickle.dumps((net, X)))
            net.save_state(f"{path}.state")
            paths.append(path)
            expected.extend(net.predict_proba(X)[0])
    code = """
        import pickle, sys, pytest, sklearn
        for path in sys.argv[1:]:
            with pytest.warns(UserWarning, match="which is absent"):
                net, X = pickle.load(open(path, "rb"))
            loaded = sklearn.clone(net).load_state(path + ".state")
            assert (loaded.predict_proba(X) == net.predict_proba(X)).all()
            print(*net.predict_proba(X)[0])
    """
    for name in ("KERAS_TORCH_DEVICE", "ACCELERATE_TORCH_DEVICE"):
        monkeypatch.delenv(name, raising=False)
    printed = run_python(code, *paths, CUDA_VISIBLE_DEVICES="").split()
    np.testing.assert_allclose(np.array(printed, float), expected, atol=1e-5)


@pytest.mark.skipif(DEVICE not in ("mps", "pretend"), reason="needs a device without collectives")
def test_workers_use_the_cpu_if_the_device_cannot_be_shared_and_was_not_asked_for():
    assert_same_weights(classifier(num_processes=2).fit(X, y), classifier().fit(X, y), 1e-4)
    with pytest.raises(ValueError, match=f"cannot be combined with the device {DEVICE}"):
        classifier(num_processes=2, device=DEVICE).fit(X, y)


@on_pretend
def test_the_fused_update_runs_on_any_device_that_has_it():
    with mock.patch.object(keras.optimizers.Optimizer, "apply", side_effect=AssertionError):
        assert classifier().fit(X, y).module_.optimizer.iterations.numpy() == 16


@on_two_gpus
@both_nets
def test_two_gpus_give_the_result_of_one(make):
    assert_same_weights(make(num_processes=2).fit(X, y), make().fit(X, y), 1e-4)


@on_two_gpus
@pytest.mark.parametrize("how", ["fsdp", partial(sharded.model_parallel, sharded.MLP, (1, 2))])
def test_two_gpus_shard_a_model(how):
    assert_same_weights(sharded.fit(how, num_processes=2), sharded.fit(None), 1e-4)
