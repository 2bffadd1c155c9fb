"""`random_state` makes a fit repeat, and leaves the global generators alone."""

import random
import threading

import numpy as np
import torch
from helpers import (
    TorchMLP,
    TorchNet,
    assert_same_weights,
    classification,
    classifier,
    distance,
    mlp,
    weights,
)
from marks import both_nets
from skorch import NeuralNetClassifier
from torch import nn
from torch_loops import X, y


def test_torch_manual_seed_gives_the_weights_of_a_plain_skorch_net():
    nets = []
    for cls in (TorchNet, NeuralNetClassifier):
        torch.manual_seed(3)
        nets.append(cls(TorchMLP, criterion=nn.CrossEntropyLoss, verbose=0).fit(X, y))
    assert_same_weights(*nets, 1e-6)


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


def test_another_thread_that_draws_changes_no_weight():
    X, y = classification(60)

    def build(input_shape, n_outputs):
        thread = threading.Thread(
            target=lambda: (random.sample(range(99), 9), random.uniform(0, 1))
        )
        thread.start()
        thread.join()
        return mlp(input_shape, n_outputs)

    assert_same_weights(classifier(build).fit(X, y), classifier().fit(X, y))
    assert vars(random.randint.__self__) == vars(random.Random())
