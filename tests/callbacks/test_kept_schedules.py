"""A schedule neither skips nor repeats a step when `set_params` has the callbacks made anew."""

from skorch_keras_accel import KerasClassifier

import pytest
from helpers import classification, classifier, mlp, torch_net
from skorch.callbacks import EarlyStopping, LRScheduler

X, y = classification(16)
HALVED = [0.08, 0.04, 0.02, 0.01]
both_nets = pytest.mark.parametrize("make", [classifier, torch_net])


def halving(**options):
    return LRScheduler("StepLR", **{"step_size": 1, "gamma": 0.5} | options)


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
    rates = [rate for epoch in net.history[:, "batches", :, "event_lr"] for rate in epoch]
    assert rates == pytest.approx([0.08 * 0.5 ** (step // 3) for step in range(8)])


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
