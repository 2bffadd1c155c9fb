"""LoRA, also on an int8 base: it trains as in Keras, is copied, and makes no copy of the base."""

import copy
import pickle
from functools import partial

from skorch_keras_accel._fit.savepoint import Savepoint
from skorch_keras_accel._keras import probe
from skorch_keras_accel._keras.kernels import using_kernels, using_lora_kernels

import keras
import numpy as np
import pytest
import torch
from against_keras import IN_ORDER, by_keras, output
from helpers import assert_same_weights, distance, regressor, weights
from keras import layers
from sklearn.base import clone
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("ignore:.*quantiz")

TOKENS = np.random.default_rng(0).integers(0, 11, (32, 4))
y = (TOKENS.mean(1, keepdims=True) / 10).astype("float32")


def pretrained():
    """Return a model that has each kind of layer with LoRA, and the same weights on each call."""
    keras.utils.set_random_seed(0)
    tokens = keras.Input((4,), dtype="int32")
    x = layers.Embedding(11, 6, embeddings_initializer="he_normal")(tokens)
    x = layers.Conv1D(6, 2, padding="same")(x)
    x = layers.MultiHeadAttention(2, 3, name="attention")(x, x)
    x = layers.Dense(5, "tanh")(layers.Flatten()(x))
    return keras.Model(tokens, layers.Dense(1)(x))


def add_lora(model):
    _, embedding, convolution, attention, _, hidden, _ = model.layers
    for layer in (embedding, convolution, attention.value_dense, attention.output_dense, hidden):
        layer.enable_lora(2, lora_alpha=3)
    return model


def with_lora():
    return add_lora(pretrained())


def quantize(model):
    """Give a model an int8 base, without the garbage collection that Keras runs for each layer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda: None)
        model.quantize("int8", filters=lambda layer: layer is not model.layers[-1])
    return model


def with_lora_on_int8():
    return add_lora(quantize(pretrained()))


def with_int8_after_lora():
    return quantize(with_lora())


def around(backbone):
    return keras.Model(backbone.input, layers.Identity()(backbone(backbone.input)))


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize(("build", "tolerance"), [(with_lora, 1e-5), (with_lora_on_int8, 1e-3)])
def test_a_backbone_with_lora_trains_as_in_keras(build, tolerance, engine):
    # An int8 layer rounds its input, so there a difference in the last bit may become a whole step.
    backbone = build()
    before = weights(backbone)
    net = regressor(around, module__backbone=backbone, engine=engine, **IN_ORDER).fit(TOKENS, y)
    assert net.engine_ == engine
    assert_same_weights(backbone, before)

    by_keras(backbone, "mse", TOKENS, y)
    assert distance(backbone, before) > 0.05
    assert_same_weights(net, backbone, tolerance)
    np.testing.assert_allclose(net.predict(TOKENS), output(backbone, TOKENS), atol=20 * tolerance)


@pytest.mark.parametrize("build", [with_lora, with_int8_after_lora])
def test_copies_of_a_net_with_lora_train_on_alike(build):
    net = regressor(build(), max_epochs=1).fit(TOKENS, y)
    copies = [clone(net).fit(TOKENS, y), copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    net.partial_fit(TOKENS, y)
    for other in copies:
        assert_same_weights(other.partial_fit(TOKENS, y), net)


def test_lora_is_enabled_on_a_fitted_net():
    net = regressor(pretrained(), **IN_ORDER).fit(TOKENS, y)
    keras.utils.set_random_seed(1)
    add_lora(net.module_)
    model = with_lora()
    model.set_weights(weights(net))

    net = pickle.loads(pickle.dumps(net)).partial_fit(TOKENS, y)
    assert_same_weights(net, by_keras(model, "mse", TOKENS, y), 1e-5)


def test_a_copy_of_a_quantized_model_keeps_no_float_kernel():
    module = regressor(with_lora_on_int8(), max_epochs=1).fit(TOKENS, y).module_
    assert {id(param) for param in module.parameters()} <= {id(v.value) for v in module.variables}


def test_frozen_weights_get_no_gradient_and_no_slot():
    net = regressor(with_lora, optimizer="adam", max_epochs=1).fit(TOKENS, y)
    module = net.module_
    n_trained = sum(weight.value.numel() for weight in module.trainable_weights)
    slots = [slot for slot in module.optimizer.variables if slot.ndim]
    assert sum(slot.value.numel() for slot in slots) == 2 * n_trained
    assert all(weight.value.grad is None for weight in module.non_trainable_weights)


def test_no_savepoint_holds_a_quantized_kernel(monkeypatch):
    saved_dtypes = set()
    save = Savepoint.__init__

    def noting_save(savepoint, *args):
        save(savepoint, *args)
        saved_dtypes.update(value.dtype for value in savepoint.values.values())

    monkeypatch.setattr(Savepoint, "__init__", noting_save)
    regressor(with_lora_on_int8, max_epochs=1).fit(TOKENS, y).evaluate(TOKENS, y)
    assert saved_dtypes == {torch.float32}


# No merged kernel


class LargestProduct(TorchDispatchMode):
    """Notes the number of values in the largest result of a matrix product."""

    n_values = 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.bmm):
            self.n_values = max(self.n_values, result.numel())
        return result


def wide():
    return keras.Sequential(
        [
            keras.Input((4,), dtype="int32"),
            layers.Embedding(100, 100, lora_rank=1),
            layers.EinsumDense("abc,cd->abd", (4, 100), lora_rank=1),
            layers.Dense(100, lora_rank=1),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_only_the_eager_engine_makes_a_product_as_large_as_a_kernel(engine):
    net = regressor(wide, engine=engine, max_epochs=1).fit(TOKENS[:8], y[:8])
    with LargestProduct() as in_fit:
        net.partial_fit(TOKENS[:8], y[:8])
    with LargestProduct() as in_prediction:
        net.predict(TOKENS[:8])
    with LargestProduct() as in_trial:
        probe.trial(net.module_, torch.from_numpy(TOKENS[:8]))

    assert (in_fit.n_values >= 100 * 100) == (engine == "eager")
    assert (in_prediction.n_values >= 100 * 100) == (engine == "eager")
    assert in_trial.n_values < 100 * 100


def einsum(equation, output_shape):
    return partial(layers.EinsumDense, equation, output_shape, "tanh", equation[-1])


@pytest.mark.parametrize("kernels", [using_kernels, using_lora_kernels])
@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 1e-5), ("mixed_bfloat16", 0.1)])
@pytest.mark.parametrize(
    "make",
    [
        partial(layers.Dense, 5, "tanh"),
        partial(layers.Embedding, 2, 5),
        einsum("abc,cde->abde", (3, 2, 5)),
        einsum("abc,bcd->ad", (5,)),
        einsum("abc,cd->adb", (5, 3)),
        einsum("abc,ecd->abed", (3, 2, 5)),
        einsum("...c,cd->...d", (5,)),
        einsum("abc,dc->abd", (3, 5)),  # In these two, the input has the kernel's last axis.
        einsum("abc,bc->ac", (4,)),
    ],
)
def test_a_layer_with_lora_equals_that_of_keras(make, policy, tolerance, kernels):
    layer = make(dtype=policy)
    is_lookup = isinstance(layer, layers.Embedding)
    x = torch.randint(2, (2, 3, 4)) if is_lookup else torch.randn(2, 3, 4, requires_grad=True)
    layer.build(x.shape)
    layer.enable_lora(2, lora_alpha=3)
    layer.trainable = True  # This unfreezes the base, which must then get its gradient too.
    for weight in layer.weights:
        weight.assign(torch.rand(weight.shape) - 0.5)
    leaves = [weight.value for weight in layer.weights] + ([] if is_lookup else [x])

    def outcome():
        result = layer(x)
        return [result, *torch.autograd.grad(result.square().sum(), leaves)]

    with kernels(layer):
        found = outcome()
    torch.testing.assert_close(found, outcome(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("trainable_only", [False, True])
@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam])
@pytest.mark.parametrize("adapt", [add_lora, quantize])
def test_a_state_file_brings_back_what_was_adapted_between_fits(
    adapt, optimizer, trainable_only, tmp_path
):
    def new_net():
        return regressor(pretrained, optimizer=optimizer, lr=0.01, max_epochs=1)

    net = new_net().fit(TOKENS, y)
    adapt(net.module_)
    net.partial_fit(TOKENS, y).save_state(tmp_path / "state", trainable_only=trainable_only)

    loaded = new_net().load_state(tmp_path / "state")
    np.testing.assert_array_equal(loaded.predict(TOKENS), net.predict(TOKENS))
    assert_same_weights(loaded.partial_fit(TOKENS, y), net.partial_fit(TOKENS, y))


def test_a_state_file_brings_back_the_scale_of_its_adapters(tmp_path):
    def with_other_scale():
        model = with_lora()
        model.get_layer("attention").value_dense.lora_alpha = 20
        return model

    net = regressor(with_lora, lr=0.01, max_epochs=1).fit(TOKENS, y)
    net.save_state(tmp_path / "state")
    loaded = regressor(with_other_scale).load_state(tmp_path / "state")
    np.testing.assert_array_equal(loaded.predict(TOKENS), net.predict(TOKENS))
