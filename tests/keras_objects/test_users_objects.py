"""No fit trains the user's own objects, so nothing passes from one fit to the next."""

import copy
import functools
import pickle

from skorch_keras_accel._compat.torch import is_copy_on_write

import keras
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, regression, regressor
from keras import layers
from torch import nn

X, y = regression(32)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with keras.device("cpu"):
        yield


def torch_base():
    class Local(nn.Sequential):  # Keras cannot put this class into a config.
        pass

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Local(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh()).eval()


def keras_base():
    initializer = keras.initializers.GlorotUniform(seed=0)
    return keras.Sequential([keras.Input((6,)), layers.Dense(4, kernel_initializer=initializer)])


def with_head(base):
    if not isinstance(base, keras.Layer):
        base = layers.TorchModuleWrapper(base)
    return keras.Sequential([keras.Input((6,)), base, layers.Dense(1, kernel_initializer="ones")])


def subclass_around(base):
    class Around(keras.Model):
        def __init__(self):
            super().__init__()
            self.base = base
            self.head = layers.Dense(1, kernel_initializer="ones")

        def call(self, x, training=False):
            return self.head(self.base(x, training=training))

    return Around


def cached(make):
    load = functools.cache(make)
    return {"module": lambda: with_head(load())}, load


def loaded_once(make):
    base = None

    def build():
        nonlocal base
        if base is None:
            base = make()
        return with_head(base)

    return {"module": build}, lambda: base


def named(make):
    base = make()
    return {"module": lambda: with_head(base)}, lambda: base


def passed(make):
    base = make()
    return {"module": with_head, "module__base": base}, lambda: base


def passed_in_a_list(make):
    base = make()
    return {"module": lambda bases: with_head(bases[0]), "module__bases": [base]}, lambda: base


def values_of(base):
    tensors = base.weights if isinstance(base, keras.Layer) else base.state_dict().values()
    return [keras.ops.convert_to_numpy(tensor) for tensor in tensors]


@pytest.mark.parametrize("make", [torch_base, keras_base])
@pytest.mark.parametrize("way", [cached, loaded_once, named, passed, passed_in_a_list])
def test_each_fit_starts_from_the_base_as_it_was(way, make):
    params, users_base = way(make)
    net = regressor(**params)
    first = net.fit(X, y).predict(X)
    np.testing.assert_array_equal(net.fit(X, y).predict(X), first)
    # The parameters come first. A builder that loads its base has also tried that out.
    np.testing.assert_array_equal(values_of(users_base())[0], values_of(make())[0])


@pytest.mark.parametrize("way", [named, passed, passed_in_a_list])
def test_a_torch_base_trains_as_one_made_by_the_builder_and_does_not_change(way):
    params, users_base = way(torch_base)
    net = regressor(**params).fit(X, y)
    assert_same_weights(net, regressor(lambda: with_head(torch_base())).fit(X, y))

    twin = copy.deepcopy(net).partial_fit(X, y)
    assert_same_weights(twin, net.partial_fit(X, y))
    assert_same_weights(twin.fit(X, y), net.fit(X, y))
    np.testing.assert_equal(values_of(users_base()), values_of(torch_base()))
    assert not users_base().training


def test_a_subclass_gets_a_copy_of_the_module_that_its_constructor_names():
    base = torch_base()
    net = regressor(subclass_around(base)).fit(X, y)
    np.testing.assert_equal(values_of(base), values_of(torch_base()))
    assert not torch.equal(net.module_.base.module[0].weight, base[0].weight)


def test_freezing_a_torch_base_in_one_fit_does_not_freeze_it_in_the_next():
    base = nn.Linear(6, 4)

    def build(trainable):
        model = with_head(base)
        model.layers[0].trainable = trainable
        return model

    for trainable, n_weights in [(False, 2), (True, 4)]:
        net = regressor(build, module__trainable=trainable).fit(X, y)
        assert len(net.module_.trainable_weights) == n_weights
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(net)).predict(X), net.predict(X))


def test_a_builder_that_goes_on_from_symbolic_tensors_gets_copies_of_their_layers():
    inputs = keras.Input((6,))
    base = layers.Dense(4, name="base")
    features = base(inputs)
    before = values_of(base)
    regressor(lambda: keras.Model(inputs, layers.Dense(1)(features))).fit(X, y)
    np.testing.assert_equal(values_of(base), before)


@pytest.mark.parametrize("kind", ["tensor", "parameter", "array"])
def test_a_weight_made_of_the_users_values_does_not_train_those(kind):
    values = {
        "tensor": torch.ones(4, 6),
        "parameter": nn.Parameter(torch.ones(4, 6)),
        "array": np.ones((4, 6), "float32"),
    }[kind]

    def build():
        linear = nn.Linear(6, 4)
        linear.weight = values if kind == "parameter" else nn.Parameter(torch.as_tensor(values))
        return with_head(linear)

    net = regressor(build).fit(X, y)
    assert (values == 1).all()
    assert not (net.module_.weights[0].value == 1).any()


def test_a_part_that_the_builder_makes_anew_each_time_is_the_trained_one():
    parts = {}

    def build():
        parts["encoder"] = layers.Dense(4)
        return with_head(parts["encoder"])

    net = regressor(build).fit(X, y)
    assert net.module_.layers[0] is parts["encoder"]
    assert_same_weights(net, regressor(lambda: with_head(layers.Dense(4))).fit(X, y))


def test_a_cached_layer_whose_name_a_new_one_would_get_is_copied_too():
    load = functools.cache(lambda: layers.Dense(4))
    keras.backend.clear_session(free_memory=False)
    net = regressor(lambda: with_head(load())).fit(X, y)
    before = values_of(load())
    net.fit(X, y)
    np.testing.assert_equal(values_of(load()), before)


@pytest.mark.parametrize("way", [named, passed])
def test_a_large_frozen_torch_base_takes_no_memory(way):
    params, users_base = way(
        lambda: nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512)).requires_grad_(False)
    )
    weight = regressor(**params, device="cpu").fit(X, y).module_.layers[0].module[1].weight
    assert is_copy_on_write(weight)
    weight.zero_()
    assert users_base()[1].weight.any()


def test_a_large_frozen_weight_made_of_a_tensor_takes_no_memory():
    table = torch.ones(6, 2**16)

    def build():
        return with_head(layers.Dense(2**16, kernel_initializer=given, trainable=False))

    def given(shape, dtype=None):
        return table

    weight = regressor(build, device="cpu").initialize(X, y).module_.weights[0].value
    assert is_copy_on_write(weight)
    weight.zero_()
    assert table.all()


def test_a_module_that_the_model_also_calls_by_its_name_is_refused():
    base = nn.Linear(6, 1)

    class Calling(keras.Model):
        def __init__(self):
            super().__init__()
            self.base = base

        def call(self, x):
            return base(x)

    with pytest.raises(ValueError, match=r"your own Linear in call\.base.*module__"):
        regressor(Calling).fit(X, y)


def test_a_module_that_cannot_be_copied_is_refused():
    base = nn.Linear(6, 4)
    base.rows = (row for row in X)
    with pytest.raises(ValueError, match="Linear cannot be copied"):
        regressor(with_head, module__base=base).fit(X, y)


class Counter:
    def __init__(self):
        self.n_calls = 0

    def __call__(self, *args):
        self.n_calls += 1


@pytest.mark.parametrize("way", [named, passed])
@pytest.mark.parametrize(
    "as_hook", [lambda counter: counter, lambda counter: counter.__call__, functools.partial]
)
def test_a_hook_on_a_torch_base_reaches_the_users_object(way, as_hook):
    params, users_base = way(torch_base)
    counter = Counter()
    users_base()[0].register_forward_hook(as_hook(counter))
    net = regressor(**params).fit(X, y)
    counter.n_calls = 0
    net.module_(X)
    assert counter.n_calls == 1


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
def test_a_base_with_a_computed_weight_is_copied():
    base = nn.utils.weight_norm(nn.Linear(6, 4))
    before = base.weight_v.detach().clone()
    net = regressor(lambda: with_head(base)).fit(X, y)
    assert torch.equal(base.weight_v, before)
    assert not torch.equal(net.module_.layers[0].module.weight_v, before)


@pytest.mark.parametrize("can_be_copied", [True, False])
def test_a_frozen_module_that_no_copy_can_replace_is_used_as_it_is(can_be_copied):
    base = nn.Linear(6, 4).requires_grad_(False)
    base.rows = None if can_be_copied else (row for row in X)
    expected = base(torch.as_tensor(X, dtype=torch.float32)) / 6

    class Scaling(keras.Layer):
        def __init__(self):
            super().__init__()
            self.base = base

        def call(self, x):
            return self.base(x) / base.in_features

    layer = regressor(lambda: with_head(Scaling())).fit(X, y).module_.layers[0]
    assert layer.weights[0].value is base.weight
    torch.testing.assert_close(layer(X), expected)


def test_the_fit_that_fills_a_cache_equals_the_later_ones():
    load = functools.cache(lambda: layers.Dense(4))
    net = regressor(lambda: keras.Sequential([keras.Input((6,)), load(), layers.Dense(1)]))
    np.testing.assert_array_equal(net.fit(X, y).predict(X), net.fit(X, y).predict(X))
