"""Stacks that make several epochs in one turn, against the same fits one after the other."""

from skorch_keras_accel import KerasClassifier, vectorized
from skorch_keras_accel._tracing.stacking.stack import Stack

import keras
import numpy as np
import pytest
import torch
from architectures import around, as_layer
from helpers import On, assert_same_weights, mlp
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils.parallel import Parallel, delayed
from skorch.callbacks import EarlyStopping, EpochScoring, LRScheduler
from stacked_nets import X, assert_stacks, net, seeds, y


@pytest.fixture
def epochs_per_turn(monkeypatch):
    """Collect the most epochs that a net has asked of each stack."""
    found = []
    train = Stack.train

    def counting_train(stack):
        found.append(max(member.n_epochs for member in stack.members))
        train(stack)

    monkeypatch.setattr(Stack, "train", counting_train)
    return found


OBSERVED = {
    "defaults": {},
    "validation": {"train_split": 0.3, "module__norm": True, "module__dropout": 0.2},
    "metrics": {"train_split": 0.3, "metrics": ["accuracy"]},
    "a dropped batch": {"iterator_train__drop_last": True},
    "no shuffling": {"iterator_train__shuffle": False, "module__dropout": 0.2},
    "class weights": {"class_weight": {0: 1, 1: 2, 2: 5}, "train_split": 0.3},
    "a named scorer": {"callbacks": [EpochScoring("neg_log_loss", name="score")]},
    "a scorer that predicts": {
        "callbacks": [EpochScoring("neg_log_loss", name="score", use_caching=False)]
    },
}


@pytest.mark.parametrize("params", OBSERVED.values(), ids=OBSERVED)
def test_nets_whose_callbacks_only_look_on_skip_their_turns(params, epochs_per_turn):
    assert_stacks(seeds(max_epochs=6, **params))
    assert max(epochs_per_turn) >= 4


STOPPERS = {
    "skorch": EarlyStopping(patience=2),
    "skorch, best": EarlyStopping(patience=2, load_best=True),
    "keras": keras.callbacks.EarlyStopping(patience=2),
    "keras, best": keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
}


@pytest.mark.parametrize("stopper", STOPPERS.values(), ids=STOPPERS)
def test_the_epochs_after_an_early_stop_never_reach_the_net(stopper, epochs_per_turn):
    nets = [net(lr=lr, max_epochs=11, callbacks=[stopper]) for lr in (0.3, 0.2, 0.003, 0.002)]
    stopped, *_, unstopped = assert_stacks(nets, atol=1e-4)
    assert 3 < len(stopped.history) < len(unstopped.history) == 11
    assert max(epochs_per_turn) >= 9

    alone = nets[0].fit(X, y)
    optimizers = stopped.module_.optimizer, alone.module_.optimizer
    for ours, theirs in zip(*[optimizer.variables for optimizer in optimizers], strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4)


def halve_weights(net, *_, **__):
    net.module_.set_weights([weight / 2 for weight in net.module_.get_weights()])
    return 0.0


class Halving(KerasClassifier):
    def on_epoch_end(self, net, **kwargs):
        halve_weights(net)


STEERED = {
    "a schedule": net(callbacks=[LRScheduler("StepLR", step_size=1, gamma=0.5)]),
    "a Keras schedule": net(
        callbacks=[keras.callbacks.ReduceLROnPlateau("loss", min_delta=9, patience=1)]
    ),
    "a callback": net(callbacks=[On("on_epoch_begin", halve_weights)]),
    "a scorer of the user's": net(callbacks=[EpochScoring(halve_weights)]),
    "an override": Halving(**net().get_params()),
    "shuffled validation": net(train_split=0.3, iterator_valid__shuffle=True),
    "scores of training batches": net(callbacks=[EpochScoring("accuracy", on_train=True)]),
}


@pytest.mark.filterwarnings("ignore:You set iterator_valid__shuffle")
@pytest.mark.parametrize("unfitted", STEERED.values(), ids=STEERED)
def test_a_net_takes_each_turn_if_an_epoch_cannot_be_foreseen(unfitted, epochs_per_turn):
    assert_stacks([unfitted] * 3)
    assert set(epochs_per_turn) == {1}


def test_a_model_that_reads_the_history_follows_it():
    def fit(seed):
        history = []

        def scale(x):
            return x * (1.0 if len(history) < 4 else 0.5)

        stopper = EarlyStopping("train_loss", patience=99)
        fitted = net(around(as_layer(scale)), max_epochs=6, random_state=seed, callbacks=[stopper])
        # The loop appends to the history, so nothing but the model itself can notice this.
        fitted.set_params(verbose=0).initialize(X, y)
        history = fitted.history
        return fitted.partial_fit(X, y)

    with vectorized(progress=False):
        together = Parallel()(delayed(fit)(seed) for seed in range(3))
    for seed, fitted in enumerate(together):
        assert_same_weights(fitted, fit(seed), 2e-5)


def test_a_net_that_diverges_ahead_fails_in_its_own_epoch(epochs_per_turn):
    def fit(lr):
        unfitted = net(mlp, module__head=None, optimizer="sgd", lr=lr, max_epochs=9)
        try:
            return (
                unfitted.set_params(optimizer__weight_decay=1.0).fit(X, y).history[-1, "train_loss"]
            )
        except (ValueError, FloatingPointError) as error:
            return str(error)

    with vectorized(progress=False):
        together = Parallel()(delayed(fit)(lr) for lr in (0.01, 8.0, 0.02))
    assert max(epochs_per_turn) > 1
    assert together[1] == fit(8.0)
    assert "nan in epoch 5" in together[1]
    assert together[::2] == pytest.approx([fit(0.01), fit(0.02)], abs=1e-5)


def test_the_generator_is_left_where_the_last_epoch_has_left_it(epochs_per_turn):
    def fit(seed):
        drawn = []
        draw = On("on_train_end", lambda net, **_: drawn.append(torch.rand(()).item()))
        net(module__dropout=0.2, random_state=seed, callbacks=[draw]).fit(X, y)
        return drawn

    with vectorized(progress=False):
        together = Parallel()(delayed(fit)(seed) for seed in range(3))
    assert max(epochs_per_turn) > 1
    assert together == [fit(seed) for seed in range(3)]


@settings(max_examples=6)
@given(st.lists(st.tuples(st.integers(56, 77), st.integers(4, 7)), min_size=3, max_size=5))
def test_nets_with_any_numbers_of_rows_and_epochs_agree(sizes):
    common = {"train_split": 0.3, "module__dropout": 0.2, "module__norm": True, "batch_size": 6}
    nets = [
        net(max_epochs=epochs, lr=0.001 * (1 + index % 2), **common)
        for index, (_, epochs) in enumerate(sizes)
    ]
    assert_stacks(nets, [(X[:n_rows], y[:n_rows]) for n_rows, _ in sizes], atol=1e-4)
