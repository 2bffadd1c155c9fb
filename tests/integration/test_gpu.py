"""Checks that need a CUDA device."""

import pickle
from functools import partial

from skorch_keras_accel import vectorized

import numpy as np
import pytest
import sharded
import torch
from accelerate import Accelerator
from helpers import assert_same_weights, classification, classifier, mlp, run_python, torch_net
from sklearn.model_selection import cross_val_score

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
X, y = classification()


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_the_gpu_gives_the_result_of_the_cpu(make):
    net = make(max_epochs=4).fit(X, y)
    assert all(param.is_cuda for _, param in net.get_all_learnable_params())
    assert_same_weights(net, make(max_epochs=4, device="cpu").fit(X, y), 1e-4)


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_a_fitted_net_moves_and_trains_on(make):
    net = make().fit(X, y).set_params(device="cpu")
    assert all(param.is_cpu for _, param in net.get_all_learnable_params())
    assert_same_weights(net.partial_fit(X, y), make(max_epochs=4).fit(X, y), 1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("make", [classifier, torch_net])
def test_two_gpus_give_the_result_of_one(make):
    assert_same_weights(make(num_processes=2).fit(X, y), make().fit(X, y), 1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("how", ["fsdp", partial(sharded.model_parallel, sharded.MLP, (1, 2))])
def test_two_gpus_shard_a_model(how):
    assert_same_weights(sharded.fit(how, num_processes=2), sharded.fit(None), 1e-4)


def test_weights_are_spread_over_gpu_ram_and_disk(tmp_path):
    net = classifier(module__hidden=256).fit(X, y)
    net.module_.save(tmp_path / "model.keras")
    spread = type(net).from_keras(tmp_path / "model.keras", max_memory={0: 13_000, "cpu": 2_000})
    assert {each.value.device.type for each in spread.module_.weights} == {"cuda", "cpu"}
    np.testing.assert_allclose(spread.predict_proba(X), net.predict_proba(X), atol=1e-5)


def test_stacked_nets_get_the_scores_of_single_ones():
    net = classifier(max_epochs=4, module__norm=True, module__dropout=0.2, optimizer="sgd")
    with vectorized(progress=False) as report:
        scores = cross_val_score(net, X, y, scoring="neg_log_loss")
    assert report.stacked == 5
    np.testing.assert_allclose(scores, cross_val_score(net, X, y, scoring="neg_log_loss"), 1e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_a_sigmoid_head_trains_in_half_precision(precision, engine):
    params = {"accelerator": Accelerator(mixed_precision=precision), "engine": engine}
    net = classifier(mlp((6,), 1, head="sigmoid"), lr=0.05, max_epochs=10, **params)
    assert net.fit(X, y > 0).score(X, y > 0) > 0.9


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_stored_nets_open_without_a_gpu(make, tmp_path):
    net = make().fit(X, y)
    (tmp_path / "net").write_bytes(pickle.dumps((net, X)))
    net.save_state(tmp_path / "net.state")
    code = """
        import pickle, sys, sklearn
        net, X = pickle.load(open(sys.argv[1], "rb"))
        loaded = sklearn.clone(net).load_state(sys.argv[1] + ".state")
        assert (loaded.predict_proba(X) == net.predict_proba(X)).all()
        print(*net.predict_proba(X)[0])
    """
    printed = run_python(code, tmp_path / "net", CUDA_VISIBLE_DEVICES="").split()
    np.testing.assert_allclose(np.array(printed, float), net.predict_proba(X)[0], atol=1e-5)
