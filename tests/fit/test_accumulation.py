"""Accumulated batches give the update of one large batch."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import GradientAccumulationPlugin
from helpers import TorchNet, assert_same_weights, torch_net, with_scaler
from hypothesis import given
from hypothesis import strategies as st
from skorch import NeuralNetClassifier
from skorch.callbacks import GradientNormClipping, LRScheduler
from torch import nn
from torch_loops import X, torch_loop, y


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
