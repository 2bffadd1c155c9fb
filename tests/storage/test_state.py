"""State dicts and state files, from which a new net trains on as the old one would."""

import io
import pickle
from collections import Counter, deque

from skorch_keras_accel import KerasNet, KerasTransformer
from skorch_keras_accel._storage import files, plain

import long_run
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from architectures import gan
from helpers import (
    QUIET,
    TwoOfEach,
    assert_same_weights,
    classification,
    classifier,
    linear_mlp,
    mlp,
    regressor,
    run_python,
    torch_net,
    weights,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from marks import both_nets
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from skorch.callbacks import LRScheduler

X, y = classification(48)

both_kinds = pytest.mark.parametrize("kind", ["keras", "torch"])


@both_kinds
@pytest.mark.parametrize("through", ["dict", "file", "accelerator", "fitted net"])
def test_a_new_net_goes_on_as_an_unbroken_fit(kind, through, tmp_path):
    data = long_run.X, long_run.y

    def make(**params):
        return long_run.make(kind, callbacks__EarlyStopping__load_best=False, **params)

    first = make(max_epochs=3).fit(*data)
    second = make(max_epochs=2, random_state=None)
    if through == "dict":
        buffer = io.BytesIO()
        torch.save(first.state_dict(), buffer)
        second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    elif through == "accelerator":
        for net, action in ((first, "save_state"), (second, "load_state")):
            accelerator = Accelerator(cpu=True)
            accelerator.register_for_checkpointing(net)
            getattr(accelerator, action)(tmp_path)
    else:
        first.save_state(tmp_path / "state")
        if through == "fitted net":
            second.fit(*data)
        second.load_state(tmp_path / "state")
    np.testing.assert_array_equal(second.predict_proba(data[0]), first.predict_proba(data[0]))
    unbroken = make(max_epochs=5).fit(*data)
    for net in (second, pickle.loads(pickle.dumps(second)), first.set_params(max_epochs=2)):
        assert_same_weights(net.partial_fit(*data), unbroken)
        assert net.history[:, "valid_loss"] == unbroken.history[:, "valid_loss"]


@both_nets
@pytest.mark.parametrize(
    "schedule",
    [
        {"policy": "StepLR", "step_size": 2},
        {"policy": "MultiStepLR", "milestones": [2, 15], "step_every": "batch"},
        {"policy": "LambdaLR", "lr_lambda": lambda step: 1 / (1 + step), "step_every": "batch"},
        {"policy": "ReduceLROnPlateau", "patience": 2, "threshold": 0.9},
        {"policy": "WarmRestartLR", "base_period": 3},
    ],
)
def test_a_schedule_goes_on_where_it_stood(make, schedule, tmp_path):
    def net(**params):
        return make(callbacks=[LRScheduler(**schedule)], lr=0.05, **params)

    first = net().fit(X, y)
    unbroken = net(max_epochs=6).fit(X, y)
    first.save_state(tmp_path / "state")
    for resumed in (first, net().load_state(tmp_path / "state")):
        assert_same_weights(resumed.partial_fit(X, y).partial_fit(X, y), unbroken)


def test_two_modules_and_two_optimizers_resume_from_one_file(tmp_path):
    torch_net(TwoOfEach).fit(X, y).save_state(tmp_path / "state")
    resumed = (
        torch_net(TwoOfEach, random_state=None).load_state(tmp_path / "state").partial_fit(X, y)
    )
    unbroken = torch_net(TwoOfEach, max_epochs=4).fit(X, y)
    assert_same_weights(resumed.module_, unbroken.module_)
    assert_same_weights(resumed.second_, unbroken.second_)
    assert resumed.classes_.tolist() == [0, 1, 2]


def test_the_optimizers_of_a_gan_resume():
    state = KerasNet(gan, **QUIET).fit(X).state_dict()
    resumed = KerasNet(gan, **QUIET).load_state_dict(state).partial_fit(X)
    assert_same_weights(resumed, KerasNet(gan, **QUIET).fit(X).partial_fit(X))


def test_labels_columns_and_shapes_travel_with_the_state(tmp_path):
    frame = pd.DataFrame(X, columns=list("uvwxyz"))
    nets = [
        (classifier().fit(frame, pd.Series(np.array(["é", "b", "a"])[y])), "predict"),
        (classifier(module__head=None).fit(frame, X[:, :2] > 0), "predict"),
        (regressor().fit(frame, X[:, 0]), "predict"),
        (KerasTransformer(linear_mlp, layer="hidden", **QUIET).fit(frame), "transform"),
        (KerasTransformer(mlp, layer="hidden", **QUIET).fit(frame, y), "transform"),
    ]
    for net, method in nets:
        net.save_state(tmp_path / "state")
        loaded = clone(net).load_state(tmp_path / "state")
        expected = getattr(net, method)(frame)
        np.testing.assert_array_equal(getattr(loaded, method)(frame), expected, strict=True)
        with pytest.raises(ValueError, match="same order"):
            getattr(loaded, method)(frame.iloc[:, ::-1])


def test_a_state_is_a_snapshot():
    net = classifier().fit(X, y)
    state = net.state_dict()
    before = weights(net)
    for _ in range(2):
        assert_same_weights(net.partial_fit(X, y).load_state_dict(state), before)
    assert len(net.history) == 2


@pytest.mark.slow
def test_state_and_parameters_load_in_another_process(tmp_path):
    net = classifier(module__norm=True).fit(X, y)
    net.save_state(tmp_path / "state")
    net.save_params(f_params=tmp_path / "params", use_safetensors=True)
    net.save_params(f_optimizer=tmp_path / "optimizer", f_history=tmp_path / "history")
    net.module_.save(tmp_path / "model.keras")
    ours = """
        import os, sys
        from helpers import classification, classifier
        os.chdir(sys.argv[1])
        X, y = classification(48)
        whole = classifier(module__norm=True).load_state("state")
        parts = classifier(module__norm=True).initialize(X, y)
        parts.load_params(f_params="params", use_safetensors=True)
        parts.load_params(f_optimizer="optimizer", f_history="history")
        print(*(net.partial_fit(X, y).history[-1, "train_loss"] for net in (whole, parts)))
    """
    plain_keras = """
        import sys, keras
        model = keras.saving.load_model(sys.argv[1])
        print(*model.predict(keras.ops.ones((1, 6)), verbose=0)[0], int(model.optimizer.iterations))
        assert not any(name.startswith("skorch") for name in sys.modules)
    """
    printed = run_python(plain_keras, tmp_path / "model.keras", KERAS_BACKEND="torch").split()
    np.testing.assert_allclose(
        np.array(printed, float), [*net.predict_proba([[1] * 6])[0], 12], atol=1e-6
    )
    losses = list(map(float, run_python(ours, tmp_path).split()))
    assert losses == pytest.approx([net.partial_fit(X, y).history[-1, "train_loss"]] * 2, rel=1e-6)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("long" * 400)
LEAVES |= arrays.arrays(
    st.sampled_from(["f4", ">f8", "i1", "?", "U3", "M8[D]"]),
    arrays.array_shapes(min_dims=0, min_side=0),
)
KEYS = st.integers() | st.text(max_size=2)
VALUES = st.recursive(
    LEAVES | st.builds(Counter, st.lists(KEYS)) | st.sets(KEYS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(value=VALUES)
def test_any_plain_value_survives_a_file(value, tmp_path):
    files.write_state(
        {"version": 1, "value": plain.to_plain([value, deque([1], 2)])}, tmp_path / "f"
    )
    read, queue = plain.from_plain(files.read_state(tmp_path / "f")["value"])
    np.testing.assert_equal(read, value)
    assert (type(read), queue, queue.maxlen) == (type(value), deque([1]), 2)


def test_a_key_of_nested_tuples_survives_a_file(tmp_path):
    state = {"version": 1, "counts": {("a", (1, 2)): 3}}
    files.write_state(state, tmp_path / "state")
    assert files.read_state(tmp_path / "state") == state


def spoil(how, path, make):
    if how == "truncated":
        path.write_bytes(path.read_bytes()[:-9])
    elif how == "empty":
        path.write_bytes(b"")
    elif how == "pickle":
        path.write_bytes(pickle.dumps(make().fit(X, y)))
    elif how == "foreign":
        safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    elif how == "newer":
        files.write_state({**files.read_state(path), "version": 99}, path)
    elif how == "other kind":
        (torch_net if make is classifier else classifier)().fit(X, y).save_state(path)
    else:
        params = {"wider": {"module__hidden": 9}, "optimizer": {"optimizer": torch.optim.RMSprop}}
        make(**params[how]).fit(X, y).save_state(path)


@both_nets
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("truncated", "not a whole file"),
        ("empty", "not a whole file"),
        ("pickle", "not a whole file"),
        ("foreign", "not written by save_state"),
        ("newer", "format 99.*Upgrade"),
        ("wider", "does not fit"),
        ("optimizer", "RMSprop"),
        ("other kind", "classifier"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(make, how, message, tmp_path):
    path = tmp_path / "state"
    make().fit(X, y).save_state(path)
    spoil(how, path, make)
    new = make()
    net = make(random_state=1).fit(X, y)
    twin = make(random_state=1).fit(X, y)
    for loading_net in (new, net):
        with pytest.raises(ValueError, match=message):
            loading_net.load_state(path)
    assert not new.initialized_
    assert_same_weights(net.partial_fit(X, y), twin.partial_fit(X, y))
    assert len(net.history) == 4


def test_another_activation_or_task_is_refused():
    state = classifier().fit(X, y).state_dict()
    with pytest.raises(ValueError, match=r"Dense\(softmax\), but this net has Dense\(sigmoid\)"):
        classifier(module__head="sigmoid").load_state_dict(state)
    with pytest.raises(ValueError, match="classifier, but this is a regressor"):
        regressor().load_state_dict(state)


def test_an_unfitted_net_has_no_state_to_save(tmp_path):
    with pytest.raises(NotFittedError, match="not initialized"):
        classifier().save_state(tmp_path / "state")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["save_state", "save_params"])
def test_a_write_that_runs_out_of_room_leaves_the_earlier_file(method, tmp_path):
    resource = pytest.importorskip("resource")
    path = tmp_path / "state"
    getattr(classifier().fit(X, y), method)(path)
    before = path.read_bytes()
    larger = classifier(module__hidden=2000).fit(X, y)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 1000, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError)):
            getattr(larger, method)(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
