"""Subclasses and callbacks that change a net as skorch lets them."""

import copy

from skorch_keras_accel import KerasClassifier

import numpy as np
import pytest
import sklearn
import torch
from helpers import (
    QUIET,
    On,
    TorchMLP,
    TorchNet,
    assert_same_weights,
    classification,
    classifier,
    mlp,
    torch_net,
)
from sklearn.model_selection import GroupKFold
from skorch import NeuralNet, NeuralNetClassifier
from skorch.dataset import ValidSplit

X, y = classification(64)


def test_a_method_that_a_callback_replaces_counts_from_the_next_pass():
    def double_the_loss(net, **kwargs):
        if len(net.history) == 4:
            get_loss = net.get_loss
            net.get_loss = lambda *args, **kwargs: 2 * get_loss(*args, **kwargs)

    net = classifier(max_epochs=4, lr=0.0, callbacks=[On("on_epoch_begin", double_the_loss)])
    losses = net.fit(X, y).history[:, "train_loss"]
    assert losses[3] == pytest.approx(2 * losses[2], rel=1e-5)
    assert net.engine_reason_.startswith("KerasClassifier overrides get_loss")


def test_the_epochs_of_a_class_after_the_mixin_are_run():
    class OneEpochMore(NeuralNetClassifier):
        def fit_loop(self, X, y=None, epochs=None, **fit_params):
            return super().fit_loop(X, y, epochs + 1, **fit_params)

    class Net(TorchNet, OneEpochMore):
        pass

    assert_same_weights(torch_net(Net, max_epochs=2).fit(X, y), torch_net(max_epochs=3).fit(X, y))


@pytest.mark.parametrize("has_groups", [True, False])
def test_metadata_routing_splits_as_in_skorch(has_groups):
    class TakesGroups(TorchMLP):
        def forward(self, x, groups=None):
            return super().forward(x)

    fit_params = {"groups": np.arange(len(X)) // 5} if has_groups else {}
    nets = []
    for cls in (TorchNet, NeuralNetClassifier):
        torch.manual_seed(0)
        split = ValidSplit(GroupKFold(3) if has_groups else 3)
        net = cls(TakesGroups, criterion=torch.nn.CrossEntropyLoss, train_split=split, verbose=0)
        with sklearn.config_context(enable_metadata_routing=True):
            nets.append(net.fit(X, y, **fit_params))
    assert_same_weights(*nets)


def test_a_step_method_that_is_replaced_between_batches_still_accumulates():
    def replace_step(net, **kwargs):
        def own_step(batch):
            y_pred = net.infer(batch[0])
            loss = net.get_loss(y_pred, batch[1])
            loss.backward()
            return {"loss": loss, "y_pred": y_pred}

        net.train_step_single = own_step

    net = torch_net(gradient_accumulation_steps=4, callbacks=[On("on_batch_end", replace_step)])
    assert_same_weights(net.fit(X, y), torch_net(batch_size=32).fit(X, y), atol=1e-6)


@pytest.mark.parametrize("make", [torch_net, classifier])
def test_parts_that_a_callback_writes_past_setattr_are_the_ones_that_train(make):
    def swap_for_copies(net, **kwargs):
        twin = copy.deepcopy(net)
        vars(net).update(module_=twin.module_, optimizer_=twin.optimizer_)

    net = make(max_epochs=3, callbacks=[On("on_epoch_end", swap_for_copies)])
    assert_same_weights(net.fit(X, y), make(max_epochs=3).fit(X, y), atol=1e-6)


@pytest.mark.parametrize(("before", "after"), [("auto", "eager"), ("eager", "traced")])
def test_a_callback_can_choose_the_engine(before, after):
    choose = On("on_train_begin", lambda net, **kwargs: net.set_params(engine=after))
    assert classifier(engine=before, callbacks=[choose]).fit(X, y).engine_ == after


def test_a_keras_net_gives_its_fit_loop_only_the_users_arguments():
    class Net(KerasClassifier):
        def fit_loop(self, X, y=None, epochs=None):
            return super().fit_loop(X, y, epochs=1)

    assert len(Net(mlp, **QUIET).fit(X, y).history) == 1


def test_a_keras_net_validates_on_X_val_whatever_class_follows_it():
    class Later(NeuralNet):
        def fit_loop(self, *args, **kwargs):
            return super().fit_loop(*args, **kwargs)

    class Net(KerasClassifier, Later):
        pass

    net = Net(mlp, **QUIET).fit(X, y, X_val=X[:9], y_val=y[:9])
    assert net.history[-1, "valid_loss"] == pytest.approx(net.evaluate(X[:9], y[:9])["loss"])


def test_a_net_may_hide_parameters_and_an_infinite_weight():
    class Bounded(TorchMLP):
        def __init__(self):
            super().__init__()
            self.bound = torch.nn.Parameter(torch.tensor(-np.inf), requires_grad=False)

    class Net(TorchNet):
        def get_params(self, deep=True):
            return {"module": self.module}

        def get_all_learnable_params(self):
            return (named for named in super().get_all_learnable_params() if named[0] != "bound")

    assert_same_weights(
        torch_net(Net, Bounded).fit(X, y).module_.last, torch_net().fit(X, y).module_.last
    )


def test_a_train_step_that_is_refused_for_its_own_update_leaves_the_weights():
    class Net(TorchNet):
        def train_step(self, batch):
            return NeuralNetClassifier.train_step(self, batch)

    net = torch_net(Net).fit(X, y)
    before = copy.deepcopy(net)
    with pytest.raises(ValueError, match="steps the optimizers itself"):
        net.set_params(gradient_accumulation_steps=2).partial_fit(X, y)
    assert_same_weights(net, before)
    assert len(net.history) == len(before.history)
