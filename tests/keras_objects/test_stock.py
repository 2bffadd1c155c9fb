"""Which Keras objects count as unchanged, and the fused updates of those that do not."""

import copy
import pickle
from unittest import mock

from skorch_keras_accel._compat import keras_objects
from skorch_keras_accel._compat.torch import call_hooks, without_modes
from skorch_keras_accel._keras.fused import FusedUpdate
from skorch_keras_accel._keras.stock import is_stock
from skorch_keras_accel._tracing.recorder import record

import keras
import pytest
import torch
from architectures import stack
from engines import X, y
from helpers import assert_same_weights, classifier, mlp
from keras import layers, optimizers

OPTIMIZERS = [optimizers.Adam, optimizers.AdamW, optimizers.SGD, optimizers.RMSprop]


def changed_parts(model):
    parts = [*model._flatten_layers(), model.optimizer, model._compile_loss]
    return [part for part in parts if type(part) in keras_objects.KNOWN and not is_stock(part)]


def test_fitting_copying_and_saving_leave_a_model_stock(tmp_path):
    build = stack(["conv", "pool", "lstm", "gru"], ["batch norm", "layer norm"])
    net = classifier(build, max_epochs=1, train_split=0.2).fit(X, y)
    net.module_.save(tmp_path / "model.keras")
    copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
    loaded = keras.models.load_model(tmp_path / "model.keras")
    for model in [net.module_, *(other.module_ for other in copies), loaded]:
        assert changed_parts(model) == []


def halve_steps(optimizer):
    update = optimizer._backend_update_step
    optimizer._backend_update_step = lambda grads, weights, rate: update(grads, weights, rate / 2)


def negate_gradients(optimizer):
    apply = optimizer.apply
    optimizer.apply = lambda grads, weights=None: apply([-grad for grad in grads], weights)


CHANGES = {
    "none": lambda optimizer: None,
    "exclusion": lambda optimizer: optimizer.exclude_from_weight_decay(var_names=["bias"]),
    "step": halve_steps,
    "apply": negate_gradients,
    "new option": lambda optimizer: setattr(optimizer, "option_of_a_newer_keras", True),
}


@pytest.mark.parametrize("cls", OPTIMIZERS)
@pytest.mark.parametrize("change", CHANGES)
def test_only_a_stock_optimizer_is_fused(cls, change):
    def build():
        keras.utils.set_random_seed(0)
        model = mlp((6,), 3)
        model.compile(cls(0.01, weight_decay=0.1), "sparse_categorical_crossentropy")
        return model

    net = classifier(build, batch_size=44, max_epochs=20).fit(X, y, epochs=0)
    CHANGES[change](net.module_.optimizer)
    with mock.patch.object(
        FusedUpdate, "apply", autospec=True, side_effect=FusedUpdate.apply
    ) as fused:
        net.partial_fit(X, y)
    assert fused.called == (change in ("none", "exclusion"))

    expected = build()
    CHANGES[change](expected.optimizer)
    expected.fit(X, y, batch_size=44, epochs=20, verbose=0)
    assert_same_weights(net, expected, 1e-4)


class TestPrivateAPI:
    def test_reduction_axes(self):
        layer = layers.BatchNormalization(axis=1)
        layer.build((2, 3, 4))
        assert keras_objects.reduction_axes(layer) == [0, 2]

    def test_attention_settings(self):
        layer = layers.MultiHeadAttention(2, 16)
        layer.build((2, 3, 4), (2, 3, 4))
        assert keras_objects.attention_settings(layer) == (0.25, 1, False)

    def test_the_parts_of_a_compiled_loss(self):
        model = mlp((6,), 3)
        model.compile(loss=keras.losses.Huber(delta=2.0))
        compiled = keras_objects.compiled_loss(model)
        compiled.build(torch.ones(1, 3), torch.ones(1, 3))
        function, options = keras_objects.loss_function(keras_objects.only_loss(compiled))
        assert (function, options) == (keras.losses.huber, {"delta": 2.0})
        assert all(hasattr(model, name) for name in keras_objects.LOSS_METHODS)

    def test_call_hooks(self):
        module = torch.nn.Identity()
        module.register_forward_pre_hook(min)
        module.register_forward_hook(max)
        module.register_full_backward_pre_hook(any)
        module.register_full_backward_hook(all)
        with torch.nn.modules.module.register_module_forward_hook(sum):
            assert call_hooks(module) == [min, max, any, all, sum]

    def test_a_recorder_misses_what_runs_without_modes(self):
        x = torch.ones(1)

        def step():
            with without_modes():
                x.neg().tolist()
            return [x.exp()], None

        recording = record(step, [x])[2]
        assert recording.fallback_reason is None
        assert "neg" not in str(recording.graph)
