"""AccelerateMixin on plain torch modules, against hand-written torch loops."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from helpers import (
    On,
    TorchMLP,
    TorchNet,
    TwoOfEach,
    assert_same_weights,
    classification,
    classifier,
    distance,
    torch_net,
    weights,
    with_scaler,
)
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from skorch import NeuralNetClassifier
from skorch.callbacks import GradientNormClipping, LRScheduler
from torch import nn

X, y = classification(n=70)
both_nets = pytest.mark.parametrize("make", [torch_net, classifier])


def torch_loop(batch_size=8, epochs=2, criterion=None, clip=None, skip=(), rates=None):
    module = torch_net().initialize().module_
    optimizer, criterion = (
        torch.optim.SGD(module.parameters(), 0.1),
        criterion or nn.CrossEntropyLoss(),
    )
    batches = list(zip(*(torch.tensor(each).split(batch_size) for each in (X, y)), strict=True))
    for step, (xb, yb) in enumerate(batches * epochs):
        if step not in skip:
            if rates:
                optimizer.param_groups[0]["lr"] = next(rates)
            optimizer.zero_grad()
            criterion(module(xb), yb).backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
    return module


@pytest.mark.parametrize("accelerator", [lambda: None, Accelerator, with_scaler])
def test_equals_a_torch_loop(accelerator):
    net = torch_net(accelerator=accelerator()).fit(X, y)
    assert_same_weights(net, torch_loop(), 1e-6)
    assert net.device is None
    assert clone(net).device is None


def test_torch_manual_seed_gives_the_weights_of_a_plain_skorch_net():
    nets = []
    for cls in (TorchNet, NeuralNetClassifier):
        torch.manual_seed(3)
        nets.append(cls(TorchMLP, criterion=nn.CrossEntropyLoss, verbose=0).fit(X, y))
    assert_same_weights(*nets, 1e-6)


class TestLog:
    def test_goes_to_the_accelerator(self):
        lines = []

        class Loud(Accelerator):
            def print(self, text):
                lines.append(text)

        torch_net(accelerator=Loud(), verbose=1).fit(X, y)
        assert "train_loss" in lines[0]
        assert len(lines) == 4

    @both_nets
    @pytest.mark.parametrize("accelerator", [lambda: None, Accelerator])
    def test_is_silent_at_verbose_0(self, make, accelerator, capsys):
        net = make(accelerator=accelerator()).fit(X, y)
        assert capsys.readouterr().out == ""
        net.set_params(verbose=1).partial_fit(X, y)
        assert "train_loss" in capsys.readouterr().out

    @both_nets
    def test_sink_can_be_overridden(self, make, capsys):
        lines = []
        make(accelerator=Accelerator(), verbose=1, callbacks__print_log__sink=lines.append).fit(
            X, y
        )
        assert len(lines) == 4
        assert capsys.readouterr().out == ""

    @both_nets
    def test_can_be_removed(self, make, capsys):
        make(verbose=1, callbacks__print_log=None).fit(X, y)
        make(verbose=1, callbacks="disable").fit(X, y)
        assert capsys.readouterr().out == ""


class TestAccumulation:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"reduction": "sum"},
            {"weight": torch.tensor([1.0, 5.0, 0.2])},
            {"ignore_index": 1},
        ],
    )
    def test_four_batches_of_8_equal_one_of_32(self, options):
        # 70 rows end in a window of one short batch, 54 in a window of 8, 8 and 6.
        criterion = nn.CrossEntropyLoss(**options)
        small = torch_net(criterion=criterion, gradient_accumulation_steps=4)
        assert_same_weights(small.fit(X, y), torch_loop(32, criterion=criterion), 1e-5)
        large = torch_net(criterion=criterion, batch_size=32).fit(X[:54], y[:54])
        assert_same_weights(small.fit(X[:54], y[:54]), large, 1e-5)

    @given(n=st.integers(3, 70), size=st.integers(1, 12), steps=st.integers(1, 6))
    def test_any_window_equals_one_batch(self, n, size, steps):
        small = torch_net(batch_size=size, gradient_accumulation_steps=steps).fit(X[:n], y[:n])
        assert_same_weights(small, torch_net(batch_size=size * steps).fit(X[:n], y[:n]), 1e-5)

    def test_the_accelerators_setting_is_the_default(self):
        accelerator = Accelerator(gradient_accumulation_steps=4)
        assert_same_weights(torch_net(accelerator=accelerator).fit(X, y), torch_loop(32), 1e-5)
        net = torch_net(accelerator=accelerator, gradient_accumulation_steps=2).fit(X, y)
        assert_same_weights(net, torch_loop(16), 1e-5)
        assert accelerator.gradient_accumulation_steps == 4

    def test_clipping_and_schedules_act_once_per_update(self):
        schedule = LRScheduler("ExponentialLR", gamma=0.5, step_every="batch")
        net = torch_net(
            accelerator=with_scaler(),
            gradient_accumulation_steps=4,
            callbacks=[GradientNormClipping(0.1), schedule],
        )
        expected = torch_loop(32, clip=0.1, rates=(0.1 * 0.5**k for k in range(99)))
        assert_same_weights(net.fit(X, y), expected, 1e-6)

    @pytest.mark.parametrize("how", ["loss", "accelerator", "super"])
    @pytest.mark.parametrize("make_accelerator", [Accelerator, with_scaler])
    def test_a_users_own_backward_is_weighted_and_scaled(self, how, make_accelerator):
        class Net(TorchNet):
            def train_step_single(self, batch):
                if how == "super":
                    return super().train_step_single(batch)
                y_pred = self.infer(batch[0])
                loss = self.get_loss(y_pred, batch[1])
                loss.backward() if how == "loss" else self.accelerator.backward(loss)
                return {"loss": loss, "y_pred": y_pred}

        net = torch_net(Net, accelerator=make_accelerator(gradient_accumulation_steps=4))
        assert_same_weights(net.fit(X, y), torch_loop(32), 1e-5)

    def test_a_train_step_that_steps_itself_is_refused(self):
        class Net(TorchNet):
            train_step = NeuralNetClassifier.train_step

        assert_same_weights(torch_net(Net).fit(X, y), torch_loop(), 1e-6)
        with pytest.raises(ValueError, match="gradient_accumulation_steps"):
            torch_net(Net, gradient_accumulation_steps=2).fit(X, y)

    def test_windows_across_epochs_are_refused(self):
        plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
        with pytest.raises(ValueError, match="sync_with_dataloader"):
            torch_net(accelerator=Accelerator(gradient_accumulation_plugin=plugin)).fit(X, y)


class TestScaler:
    def test_clips_unscaled_gradients(self):
        net = torch_net(accelerator=with_scaler(), callbacks=[GradientNormClipping(0.1)]).fit(X, y)
        assert net.scaler_.get_scale() == 1024
        assert_same_weights(net, torch_loop(clip=0.1), 1e-6)

    def test_an_overflow_skips_the_update_and_the_schedule(self):
        def overflow_in_third_batch(net, **_):
            if len(net.history) == 1 and len(net.history[-1, "batches"]) == 3:
                hook = net.module_.last.bias.register_hook(lambda g: hook.remove() or g * np.inf)

        accelerator = with_scaler()
        callbacks = [
            On("on_batch_begin", overflow_in_third_batch),
            GradientNormClipping(0.5),
            LRScheduler("ExponentialLR", gamma=0.9, step_every="batch"),
        ]
        net = torch_net(accelerator=accelerator, callbacks=callbacks).fit(X, y)
        expected = torch_loop(clip=0.5, skip={2}, rates=(0.1 * 0.9**k for k in range(99)))
        assert_same_weights(net, expected, 1e-6)
        assert net.scaler_.get_scale() == 512
        assert accelerator.scaler.get_scale() == 1024

    @both_nets
    def test_fp16_backs_off_from_a_real_overflow(self, make):
        accelerator = with_scaler(2.0**22, mixed_precision="fp16")
        net = make(accelerator=accelerator, max_epochs=15, lr=0.05).fit(X, y)
        assert net.scaler_.get_scale() < 2.0**22
        assert net.score(X, y) > 0.85

    @both_nets
    def test_lbfgs_converges_without_one_and_is_refused_with_one(self, make):
        options = {"optimizer": torch.optim.LBFGS, "lr": 1.0, "batch_size": -1, "max_epochs": 5}
        options["optimizer__line_search_fn"] = "strong_wolfe"
        assert make(**options).fit(X, y).history[-1, "train_loss"] < 1e-3
        for scaled in ({"accelerator": with_scaler()}, {"mixed_precision": "fp16"}):
            with pytest.raises(ValueError, match="LBFGS needs a closure"):
                make(**options, **scaled).fit(X, y)

    @both_nets
    def test_a_closure_covers_its_whole_window(self, make):
        options = {"optimizer": torch.optim.LBFGS, "lr": 0.1, "optimizer__max_iter": 3}
        small = make(**options, batch_size=24, gradient_accumulation_steps=3).fit(X, y)
        assert_same_weights(small, make(**options, batch_size=-1).fit(X, y), 1e-4)


class TestPrecision:
    @pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
    @pytest.mark.parametrize("from_accelerator", [False, True])
    @pytest.mark.parametrize("unwrap", [True, False])
    def test_computes_in_half_precision(self, name, dtype, from_accelerator, unwrap):
        seen = []
        module = TorchMLP()
        module.first.register_forward_hook(lambda _, __, out: seen.append(out.dtype))
        params = {"mixed_precision": name}
        params = {"accelerator": Accelerator(**params)} if from_accelerator else params
        net = TorchNet(module, criterion=nn.CrossEntropyLoss, unwrap_after_train=unwrap, **params)
        net.fit(X, y)
        assert set(seen) == {dtype}
        assert net.predict_proba(X).dtype == np.float32
        assert seen[-1] == (torch.float32 if unwrap else dtype)

    @both_nets
    def test_each_fit_in_a_process_runs_as_asked(self, make):
        full = make().fit(X, y)
        accelerator = Accelerator(mixed_precision="bf16")
        half = make(accelerator=accelerator).fit(X, y)
        assert 1e-6 < distance(half, full) < 0.05
        assert_same_weights(half, make(mixed_precision="bf16").fit(X, y))
        assert_same_weights(full, make(accelerator=accelerator, mixed_precision="no").fit(X, y))
        assert_same_weights(full, make().fit(X, y))

    @both_nets
    @pytest.mark.parametrize(
        "params",
        [{"mixed_precision": "fp8"}, {"gradient_accumulation_steps": 0}, {"random_state": "a"}],
    )
    def test_bad_settings_are_refused_by_name(self, make, params):
        with pytest.raises(ValueError, match=next(iter(params))):
            make(**params).fit(X, y)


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
class TestRandomState:
    def noisy(self, make, **params):
        return make(module__dropout=0.3, iterator_train__shuffle=True, **params)

    def test_repeats_and_differs(self, make):
        first, again, other = (self.noisy(make, random_state=s).fit(X, y) for s in (0, 0, 1))
        assert_same_weights(first, again)
        assert distance(first, other) > 0.01

    def test_leaves_the_global_generators_alone(self, make):
        def draws(between):
            random.seed(0), np.random.seed(0), torch.manual_seed(0)
            between()
            return random.random(), np.random.rand(), torch.rand(()).item()

        assert draws(lambda: self.noisy(make).fit(X, y)) == draws(lambda: None)

    def test_none_gives_a_new_net_each_time(self, make):
        net = self.noisy(make, random_state=None)
        assert distance(weights(net.fit(X, y)), weights(net.fit(X, y))) > 0.01

    def test_more_epochs_continue_a_fit(self, make):
        whole = self.noisy(make, max_epochs=4).fit(X, y)
        assert_same_weights(self.noisy(make).fit(X, y).partial_fit(X, y), whole)
        assert_same_weights(self.noisy(make, warm_start=True).fit(X, y).fit(X, y), whole)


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
