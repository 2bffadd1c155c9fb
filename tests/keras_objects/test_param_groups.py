"""The parameter groups of a Keras net's optimizer."""

import pickle

import keras
import pytest
import torch
from helpers import regression, regressor
from skorch.callbacks import LRScheduler

X, y = regression(16)


def with_groups(**params):
    groups = [
        ("nothing", {"betas": (0.5, 0.5)}),
        ("*bias", {"weight_decay": 0.0}),
        ("head*", {"lr": 0.01}),
    ]
    return regressor(
        optimizer=torch.optim.AdamW,
        optimizer__weight_decay=0.0,
        optimizer__param_groups=groups,
        lr=0.01,
        **params,
    )


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_group_keeps_the_options_that_it_names(is_loaded):
    net = with_groups().fit(X, y)
    if is_loaded:
        net = pickle.loads(pickle.dumps(net))
    net.set_params(optimizer__weight_decay=0.2, lr=0.03)
    for fit in (net.partial_fit, net.fit):
        groups = fit(X, y).optimizer_.param_groups
        assert [group["weight_decay"] for group in groups] == [0.0, 0.2, 0.2]
        assert [group["lr"] for group in groups] == [0.03, 0.01, 0.03]


def test_a_group_keeps_its_own_rate_under_a_schedule():
    schedule = LRScheduler("LambdaLR", lr_lambda=lambda epoch: 0.5**epoch)
    net = with_groups(callbacks=[schedule]).fit(X, y).set_params(lr=0.03).partial_fit(X, y)
    rates = [group["lr"] for group in net.optimizer_.param_groups]
    assert rates == pytest.approx([0.03 / 16, 0.01 / 16, 0.03 / 16])


def test_every_way_to_read_a_group_gives_the_optimizers_values():
    optimizer = keras.optimizers.AdamW(0.25, weight_decay=0.5, beta_1=0.75)
    group = regressor(optimizer=optimizer).fit(X, y).optimizer_.param_groups[0]
    expected = {"lr": 0.25, "betas": (0.75, 0.999), "weight_decay": 0.5}
    zipped = dict(zip(group, group.values(), strict=True))
    for read in (dict(group.items()), zipped, dict(group), {**group}, group.copy(), group | {}):
        assert {key: read[key] for key in expected} == expected
    assert group.setdefault("lr", 1.0) == 0.25
    assert "'lr': 0.25" in repr(group)


def test_updating_a_group_reaches_the_optimizer():
    net = regressor().fit(X, y)
    group = net.optimizer_.param_groups[0]
    group.update(lr=0.25)
    group |= {"betas": (0.5, 0.75)}
    assert float(net.module_.optimizer.learning_rate) == 0.25
    assert net.module_.optimizer.beta_1 == 0.5
