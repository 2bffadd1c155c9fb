"""AccelerateMixin on plain torch modules, against hand-written torch loops."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from helpers import (
    On,
    TwoOfEach,
    assert_same_weights,
    classification,
    torch_net,
    weights,
    with_scaler,
)
from marks import both_nets
from sklearn.base import clone
from torch import nn
from torch_loops import X, torch_loop, y


@pytest.mark.parametrize("accelerator", [lambda: None, Accelerator, with_scaler])
def test_equals_a_torch_loop(accelerator):
    net = torch_net(accelerator=accelerator()).fit(X, y)
    assert_same_weights(net, torch_loop(), 1e-6)
    assert net.device is None
    assert clone(net).device is None


@pytest.mark.parametrize("accelerator", [lambda: None, with_scaler])
def test_several_modules_criteria_and_optimizers(accelerator):
    expected = torch_net(TwoOfEach).initialize()
    for xb, yb in 2 * list(zip(*(torch.tensor(each).split(16) for each in (X, y)), strict=True)):
        out = expected.module_(xb) + expected.second_(xb)
        (nn.functional.cross_entropy(out, yb) + out.square().mean()).backward()
        for optimizer in (expected.optimizer_, expected.other_):
            optimizer.step()
            optimizer.zero_grad()
    net = torch_net(TwoOfEach, accelerator=accelerator(), gradient_accumulation_steps=2).fit(X, y)
    assert_same_weights(net.module_, expected.module_, 1e-5)
    assert_same_weights(net.second_, expected.second_, 1e-5)


@both_nets
def test_50_fits_with_one_accelerator_leave_no_model_alive(make):
    accelerator = Accelerator(mixed_precision="bf16")
    references = []
    for _ in range(50):
        net = make(accelerator=accelerator, batch_size=4, max_epochs=1).fit(X, y)
        references.append(weakref.ref(net.module_))
        references.extend(weakref.ref(param) for _, param in net.get_all_learnable_params())
    del net
    gc.collect()
    assert [reference for reference in references if reference() is not None] == []


@both_nets
def test_a_launch_that_accelerate_does_not_see_is_refused(make, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"2 processes.*sees 1.*ACCELERATE_USE_CPU=true"):
        make().fit(X, y)


@both_nets
def test_a_fit_leaves_no_accelerate_state_behind(make):
    make(mixed_precision="bf16").fit(X, y).predict(X)
    assert Accelerator(cpu=True, mixed_precision="fp16").mixed_precision == "fp16"


@both_nets
class TestSetParamsOnAFittedNet:
    def test_optimizer_settings_apply_now_and_in_the_next_fit(self, make):
        options = {"optimizer": torch.optim.SGD, "lr": 0.1}
        net = make(**options).fit(X, y).set_params(optimizer__weight_decay=0.5)
        assert net.optimizer_.param_groups[0]["weight_decay"] == 0.5
        assert_same_weights(net.fit(X, y), make(**options, optimizer__weight_decay=0.5).fit(X, y))

    def test_a_new_optimizer_keeps_the_weights(self, make):
        net = make().fit(X, y)
        before = weights(net)
        net.set_params(optimizer=torch.optim.RMSprop, lr=0.0).partial_fit(X, y)
        assert isinstance(net.optimizer_, torch.optim.RMSprop)
        assert_same_weights(net, before)

    def test_new_callbacks_and_iterator_options_apply(self, make):
        seen = []
        net = make().fit(X, y)
        callback = On("on_batch_end", lambda _, batch, **__: seen.append(len(batch[1])))
        net.set_params(callbacks=[callback], iterator_train__drop_last=True).partial_fit(X, y)
        assert seen == [8] * 16

    def test_a_parameter_of_no_callback_is_refused(self, make):
        with pytest.raises(ValueError, match="callback stopper which does not exist"):
            make().fit(X, y).set_params(callbacks__stopper__patience=3).partial_fit(X, y)


class Remembering(torch.nn.Linear):
    def forward(self, x):
        self.outputs = {"last": super().forward(x)}
        return self.outputs["last"]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap", [torch.nn.utils.weight_norm, torch.nn.utils.spectral_norm, lambda _: Remembering(6, 3)]
)
def test_a_module_that_keeps_a_computed_tensor_is_pickled_copied_and_cloned(wrap):
    X, y = classification(24)
    net = torch_net(module=wrap(torch.nn.Linear(6, 3))).fit(X, y)
    copies = [pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    assert clone(net).fit(X, y).module_ is not net.module_
    expected = net.partial_fit(X, y).predict_proba(X)
    for each in copies:
        np.testing.assert_array_equal(each.partial_fit(X, y).predict_proba(X), expected)
