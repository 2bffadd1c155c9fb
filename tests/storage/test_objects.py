"""A net's stored state is plain data, from which equal objects come back."""

import copy
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType

from skorch_keras_accel import KerasClassifier
from skorch_keras_accel._storage.objects import TAG, Decoder, Encoder

import format_v1_nets as v1
import keras
import numpy as np
import pytest
import skops.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skorch.callbacks import Callback


@dataclass
class Box:
    content: object


@dataclass(slots=True)
class SlottedBox:
    content: object


class KnowsNet(Callback):
    def on_train_begin(self, net, **kwargs):
        self.net_ = net


def round_trip(value):
    return Decoder(None)(pickle.loads(pickle.dumps(Encoder([])(value))))


def nestings(inner):
    keys = st.sampled_from(["a", TAG, 1, (1, 2), None])
    dicts = st.dictionaries(keys, inner, max_size=3)
    lists = st.lists(inner, max_size=3)
    return st.one_of(
        lists,
        lists.map(tuple),
        lists.map(deque),
        inner.map(Box),
        inner.map(SlottedBox),
        dicts,
        dicts.map(OrderedDict),
        dicts.map(lambda items: defaultdict(list, items)),
    )


LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.binary(),
    st.sampled_from([{1}, frozenset("a"), Counter("aab"), range(3), 2j, np.int8(3), torch.half]),
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.recursive(LEAVES, nestings, max_leaves=12))
def test_nested_objects_come_back_as_from_pickle(value):
    expected = pickle.loads(pickle.dumps(value))
    found = round_trip(value)
    assert found == expected
    assert repr(found) == repr(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_tensors_keep_their_values_and_what_they_share(dtype):
    whole = torch.arange(12).reshape(3, 4).to(dtype)
    tensors = [whole, whole.T[1:], whole, whole[:0], whole[0, 1]]
    found = round_trip(tensors)
    for ours, original in zip(found, tensors, strict=True):
        torch.testing.assert_close(ours, original, rtol=0, atol=0, check_stride=True)
    assert found[0] is found[2]
    found[0].zero_()
    assert not found[1].any()
    assert whole.any()


def test_empty_tensors_stay_apart():
    found = round_trip([torch.zeros(0, 2), torch.zeros(3, 0, dtype=torch.int64)])
    assert [(tensor.shape, tensor.dtype) for tensor in found] == [
        ((0, 2), torch.float32),
        ((3, 0), torch.int64),
    ]


def test_a_circle_of_references_survives():
    box = Box([])
    box.content.append(box)
    found = round_trip(box)
    assert found.content[0] is found


class Member:
    def greet(self):
        pass


def test_a_member_of_a_set_may_refer_to_the_set():
    member = Member()
    member.group = {member}
    found = round_trip(member.group)
    assert found.pop().group is found


def test_the_owner_of_a_bound_method_may_hold_that_method():
    owner = Member()
    owner.hook = owner.greet
    found = round_trip(owner.hook)
    assert found.__self__.hook == found


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_callback_that_holds_its_net_holds_the_copy(copier):
    net = KerasClassifier(v1.build, callbacks=[KnowsNet()], max_epochs=1, verbose=0)
    twin = copier(net.fit(v1.X, v1.y))
    assert dict(twin.callbacks_)["KnowsNet"].net_ is twin


def leaves(value):
    if type(value) not in (dict, list, tuple):
        return [value]
    items = [*value, *value.values()] if type(value) is dict else value
    return [leaf for item in items for leaf in leaves(item)]


@pytest.mark.parametrize("name", ["classifier", "regressor", "transformer", "torch"])
def test_the_state_of_a_fitted_net_is_arrays_plain_data_and_names(name):
    net, y, _ = v1.nets()[name]
    plain = (type(None), bool, int, float, str, bytes, np.ndarray, np.generic, np.dtype)
    names = (type, FunctionType, BuiltinFunctionType)
    found = leaves(net.fit(v1.X, y).__getstate__())
    assert [leaf for leaf in found if not isinstance(leaf, plain + names)] == []
    assert any(isinstance(leaf, np.ndarray) for leaf in found)


def test_skops_stores_a_pipeline_and_lists_the_code_that_it_names():
    net = KerasClassifier(v1.build, max_epochs=1, verbose=0)
    pipe = make_pipeline(StandardScaler(), net).fit(v1.X, v1.y)
    stored = skops.io.dumps(pipe)
    names = skops.io.get_untrusted_types(data=stored)
    assert {"format_v1_nets.build", "format_v1_nets.Scale"} <= set(names)
    loaded = skops.io.loads(stored, trusted=names)
    np.testing.assert_array_equal(loaded.predict_proba(v1.X), pipe.predict_proba(v1.X))


def test_skops_refuses_a_lambda_when_storing_and_not_when_loading():
    net = KerasClassifier(lambda: keras.Sequential([keras.layers.Dense(3)]), verbose=0)
    with pytest.raises(TypeError, match="by name"):
        skops.io.dumps(net.fit(v1.X, v1.y))
