"""A load changes all or nothing, whatever has happened to the file."""

import os
from pathlib import Path

from skorch_keras_accel._storage.files import read_state

import pytest
import torch
from helpers import assert_same_weights, classification, classifier, torch_net
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import both_nets
from skorch.callbacks import Checkpoint

X, y = classification(24)


def assert_trains_on_like(net, twin):
    assert len(net.history) == len(twin.history)
    assert_same_weights(net, twin)
    assert_same_weights(net.partial_fit(X, y), twin.partial_fit(X, y))


@both_nets
@pytest.mark.parametrize("damage", ["cut", "missing", "other shapes"])
@pytest.mark.parametrize("name", ["params.pt", "optimizer.pt", "criterion.pt", "history.json"])
def test_a_checkpoint_with_one_bad_file_loads_nothing(make, name, damage, tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path / "good")
    make(callbacks=[checkpoint], random_state=1, max_epochs=1).fit(X, y)
    if damage == "other shapes":  # Of which only the first weight does not fit.
        state = torch.load(tmp_path / "good/params.pt")
        torch.save({**state, next(iter(state)): torch.ones(1)}, tmp_path / "good" / name)
    elif damage == "cut":
        os.truncate(tmp_path / "good" / name, 100)
    else:
        (tmp_path / "good" / name).unlink()
    net, twin = (make().fit(X, y) for _ in range(2))
    with pytest.raises((ValueError, RuntimeError, OSError, KeyError)) as caught:
        net.load_params(checkpoint=checkpoint)
    assert caught.type.__module__ == "builtins"
    assert net.device is None
    assert_trains_on_like(net, twin)


def test_a_failed_load_leaves_a_new_net_unfitted(tmp_path):
    net = torch_net()
    with pytest.raises(FileNotFoundError):
        net.load_params(checkpoint=Checkpoint(dirname=tmp_path))
    assert not net.initialized_


@pytest.fixture(scope="module")
def state_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "state"
    classifier(max_epochs=9).fit(X, y).save_state(path)
    return path


@settings(max_examples=60)
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_state_file_with_a_flipped_bit_is_refused_or_unharmed(state_file, place, bit):
    data = bytearray(state_file.read_bytes())
    data[int(place * len(data))] ^= 1 << bit
    damaged = state_file.with_name("damaged")
    damaged.write_bytes(data)
    net = classifier()
    try:
        net.load_state(damaged)
    except ValueError as error:
        assert type(error) is ValueError
        assert "save_state" in str(error) or "format" in str(error)
        assert not net.initialized_
    else:
        assert_trains_on_like(net, classifier().load_state(state_file))


@both_nets
@pytest.mark.parametrize("key", ["history", "seed", "callbacks", "layout"])
def test_an_incomplete_state_is_refused_and_changes_nothing(make, key):
    state = make(random_state=1).fit(X, y).state_dict()
    if key == "history":
        state[key] = "[{"
    else:
        del state[key]
    net, twin = (make().fit(X, y) for _ in range(2))
    with pytest.raises(ValueError, match="incomplete or damaged"):
        net.load_state_dict(state)
    assert_trains_on_like(net, twin)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's list of mappings")
def test_what_is_read_does_not_map_the_file_which_windows_could_then_not_replace(tmp_path):
    path = tmp_path / "net"
    classifier().fit(*classification()).save_state(path)
    state = read_state(path)
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert state["parts"]["module"]["0"].shape == (6, 8)
