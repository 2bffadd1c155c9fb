"""Half precision and the gradient scaler."""

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from helpers import On, TorchMLP, TorchNet, assert_same_weights, distance, torch_net, with_scaler
from marks import both_nets
from skorch.callbacks import GradientNormClipping, LRScheduler
from torch import nn
from torch_loops import X, torch_loop, y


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
