"""A schedule neither skips nor repeats a step when `set_params` has the callbacks made anew."""

from skorch_keras_accel import KerasClassifier

import numpy as np
import pytest
from helpers import classification, classifier, mlp, torch_net
from skorch.callbacks import EarlyStopping, LRScheduler
from torch.optim import lr_scheduler

X, y = classification(16)
HALVED = [0.08, 0.04, 0.02, 0.01]
both_nets = pytest.mark.parametrize("make", [classifier, torch_net])


def halving(**options):
    return LRScheduler("StepLR", **{"step_size": 1, "gamma": 0.5} | options)


def batch_rates(net):
    return [rate for epoch in net.history[:, "batches", :, "event_lr"] for rate in epoch]


def test_a_parameter_of_a_default_callback_leaves_the_schedule_alone():
    class Patient(KerasClassifier):
        def get_default_callbacks(self):
            stop = EarlyStopping("train_loss", patience=self.max_epochs + 9)
            return [*super().get_default_callbacks(), ("stop", stop)]

    net = Patient(mlp, lr=0.08, max_epochs=1, callbacks=[halving()], verbose=0).fit(X, y)
    net.set_params(max_epochs=3).partial_fit(X, y)
    assert net.history[:, "event_lr"] == pytest.approx(HALVED)


@both_nets
def test_an_equal_schedule_goes_on_from_its_batch(make):
    options = {"step_every": "batch", "step_size": 3}
    net = make(lr=0.08, batch_size=8, callbacks=[halving(**options)]).fit(X, y)
    net.set_params(callbacks=[halving(**options)]).partial_fit(X, y)
    assert batch_rates(net) == pytest.approx([0.08 * 0.5 ** (step // 3) for step in range(8)])


@both_nets
@pytest.mark.parametrize("way", ["new", "parameter", "edited"])
def test_a_changed_schedule_makes_one_step_for_each_epoch(make, way):
    schedule = halving()
    net = make(lr=0.08, callbacks=[schedule]).fit(X, y)
    if way == "parameter":
        net.set_params(callbacks__LRScheduler__gamma=0.1)
    else:
        net.set_params(callbacks=[halving(gamma=0.1) if way == "new" else schedule])
        schedule.gamma = 0.1
        net.set_params(callbacks=list(net.callbacks))
    assert net.partial_fit(X, y).history[:, "event_lr"] == pytest.approx([0.08, 0.04, 0.02, 0.002])


@both_nets
def test_a_changed_schedule_makes_a_step_that_is_due(make):
    net = make(lr=0.08, callbacks=[halving(step_size=9)]).fit(X, y)
    net.set_params(callbacks=[halving(step_size=2)]).partial_fit(X, y)
    assert net.history[:, "event_lr"] == pytest.approx([0.08, 0.08, 0.04, 0.04])


@both_nets
def test_a_changed_schedule_goes_on_from_its_batch(make):
    net = make(lr=0.08, batch_size=8, callbacks=[halving(step_every="batch", step_size=3)])
    net.fit(X, y).set_params(callbacks__LRScheduler__gamma=0.1).partial_fit(X, y)
    assert batch_rates(net) == pytest.approx([0.08] * 3 + [0.04] * 3 + [0.004] * 2)


@both_nets
def test_a_warm_up_with_a_new_function_goes_on_from_its_batch(make):
    def warm_up():
        return LRScheduler("LambdaLR", lr_lambda=lambda step: (step + 1) / 8, step_every="batch")

    net = make(lr=0.08, batch_size=8, callbacks=[warm_up()]).fit(X, y)
    net.set_params(callbacks=[warm_up()]).partial_fit(X, y)
    assert batch_rates(net) == pytest.approx([0.01 * step for step in range(1, 9)])


@both_nets
def test_a_schedule_keeps_its_place_under_another_name(make):
    net = make(lr=0.08, callbacks=[halving()]).fit(X, y)
    net.set_params(callbacks=[("halving", halving())]).partial_fit(X, y)
    assert net.history[:, "event_lr"] == pytest.approx(HALVED)


@both_nets
@pytest.mark.parametrize(("step_every", "n_steps"), [("epoch", 2), ("batch", 4)])
def test_a_finished_cosine_schedule_can_be_made_longer(make, step_every, n_steps):
    schedule = LRScheduler("CosineAnnealingLR", T_max=n_steps, step_every=step_every)
    net = make(lr=0.08, batch_size=8, callbacks=[schedule]).fit(X, y)
    net.set_params(callbacks__LRScheduler__T_max=2 * n_steps).partial_fit(X, y)

    rates = net.history[:, "event_lr"] if step_every == "epoch" else batch_rates(net)
    angles = np.pi * np.arange(n_steps, 2 * n_steps) / (2 * n_steps)
    assert rates[n_steps:] == pytest.approx(0.04 * (1 + np.cos(angles)))


@both_nets
@pytest.mark.parametrize(
    ("policy", "options"),
    [("OneCycleLR", {"total_steps": 5}), ("CyclicLR", {"base_lr": 0.001, "step_size_up": 2})],
)
def test_a_cycle_with_other_rates_starts_from_its_beginning(make, policy, options):
    def cycle(max_lr):
        options_of_cycle = {"max_lr": max_lr, "cycle_momentum": False, **options}
        return LRScheduler(getattr(lr_scheduler, policy), step_every="batch", **options_of_cycle)

    net = make(batch_size=8, callbacks=[cycle(0.08)]).fit(X, y)
    net.set_params(callbacks=[cycle(0.02)]).partial_fit(X, y)
    assert batch_rates(net)[4:] == pytest.approx(cycle(0.02).simulate(4, initial_lr=0.1))
