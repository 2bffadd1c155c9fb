"""The memory that checkpoints save, and the `activation_checkpointing` of the FSDP plugin."""

import functools
import pickle

from skorch_keras_accel._compat import keras as keras_compat
from skorch_keras_accel._compat import keras_calls
from skorch_keras_accel._fit.activation_checkpointing import plan_checkpointing
from skorch_keras_accel._keras.blocks import divide

import checkpointed
import keras
import pytest
import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import FullyShardedDataParallelPlugin, fsdp2_apply_ac
from checkpointed import blocks, headed, masked, transformer
from engines import X, y
from helpers import assert_same_weights, classifier, torch_net
from keras import layers
from torch.utils.module_tracker import ModuleTracker


@functools.cache
def fitted(make, engine, way):
    n_epochs = 4 if engine == "traced" else 1  # The last step is a replay.
    options = {"n_rows": 256, "max_epochs": n_epochs, "callbacks": [checkpointed.Peak()]}
    return checkpointed.fit(make, way, engine=engine, **options)


@pytest.mark.parametrize(
    ("make", "engine", "way"),
    [
        (blocks, "eager", "scope"),
        (blocks, "eager", "plugin"),
        (blocks, "traced", "plugin"),
        (transformer, "eager", "scope"),
        (transformer, "eager", "plugin"),
    ],
)
def test_a_step_takes_less_memory_for_the_same_result(make, engine, way):
    plain = fitted(make, engine, None)
    net = fitted(make, engine, way)
    assert net.engine_ == engine
    assert net.history[-1, "peak"] < 0.55 * plain.history[-1, "peak"]
    assert_same_weights(net, plain, 1e-6)


@pytest.mark.filterwarnings("ignore:Layer .* mask")  # Keras warns when a mask ends.
def test_the_plugin_keeps_masks_and_added_losses():
    net = checkpointed.fit(masked, "plugin")
    plain = checkpointed.fit(masked, None)
    assert_same_weights(net, plain, 1e-6)
    assert net.history[:, "train_loss"] == pytest.approx(plain.history[:, "train_loss"])


def test_a_pickle_keeps_the_scope():
    net = pickle.loads(pickle.dumps(fitted(blocks, "eager", "scope")))
    net.set_params(callbacks=[checkpointed.Peak()], max_epochs=2)
    peak = net.partial_fit(*checkpointed.rows(256), epochs=1).history[-1, "peak"]
    assert peak < 0.55 * fitted(blocks, "eager", None).history[-1, "peak"]


def test_recording_a_step_does_not_keep_what_a_seeded_dropout_fills():
    def build():
        return headed(layers.Dense(32), *(layers.Dropout(0.1, seed=1) for _ in range(6)))

    def fit(engine, max_epochs):
        options = {"n_rows": 4096, "max_epochs": max_epochs, "callbacks": [checkpointed.Peak()]}
        return checkpointed.fit(build, "plugin", engine=engine, **options)

    assert fit("traced", 1).history[-1, "peak"] < 1.2 * fit("eager", 1).history[-1, "peak"]
    assert_same_weights(fit("traced", 4), fit("eager", 4), 1e-6)


def test_the_plugin_leaves_the_model_as_it_was():
    model = fitted(blocks, "eager", "plugin").module_
    for layer in keras_compat.all_layers(model):
        assert keras_calls.remat_mode(layer) is None
        assert keras_calls.REMAT_METHOD not in vars(layer)


def test_a_backbone_is_divided_into_its_blocks():
    model = blocks()
    backbone, head = model.layers
    division = divide(model)
    assert division.stacks == [model, backbone]
    assert {*backbone.layers, head} <= set(division.blocks)
    assert not set(backbone.layers[0].layers) & set(division.blocks)


def test_a_layer_of_keras_is_not_divided():
    recurrent = layers.Bidirectional(layers.LSTM(2))
    model = headed(layers.Reshape((3, 2)), recurrent)
    assert recurrent in divide(model).blocks


def with_plugin(**options):
    accelerator = Accelerator()  # Only on GPUs does it keep a plugin itself.
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, activation_checkpointing=True, **options
    )
    return accelerator


@keras.saving.register_keras_serializable("tests")
def noting_reruns(x):
    RERUNS.append(ModuleTracker().is_bw)
    return x.tanh()


RERUNS = []


def test_a_plugin_given_in_code_is_honoured_and_travels_with_a_pickle_as_to_workers():
    def build():
        return headed(layers.Dense(4, noting_reruns))

    net = classifier(build, accelerator=with_plugin(), engine="eager", max_epochs=1)
    for _ in range(2):
        RERUNS.clear()
        net.partial_fit(X[:8], y[:8])
        assert any(RERUNS)
        net = pickle.loads(pickle.dumps(net))


def test_offloading_the_checkpoints_is_refused():
    accelerator = with_plugin()
    accelerator.state.fsdp_plugin.activation_checkpointing_offload = True
    with pytest.raises(NotImplementedError, match="activation_checkpointing_offload"):
        classifier(accelerator=accelerator, num_processes=2).fit(X, y)


class TorchBlock(torch.nn.Sequential):
    pass


class TorchBlocks(torch.nn.Sequential):
    def __init__(self, dropout=0.0):
        block = TorchBlock(torch.nn.Linear(6, 6), torch.nn.Dropout(dropout), torch.nn.Tanh())
        super().__init__(block, torch.nn.Linear(6, 3))


BY_BLOCK = {
    "auto_wrap_policy": "transformer_based_wrap",
    "transformer_cls_names_to_wrap": ["TorchBlock"],
}


class TestTorchModule:
    def settings(self, dropout):
        net = torch_net(module=TorchBlocks(dropout), accelerator=with_plugin(**BY_BLOCK))
        return net.initialize().set_params(num_processes=2)._settings_in_force()

    def test_it_is_left_to_accelerate(self):
        assert plan_checkpointing(self.settings(dropout=0.0)) is False

    def test_dropout_in_a_block_is_refused(self):
        with pytest.raises(ValueError, match="would give TorchBlock wrong gradients"):
            plan_checkpointing(self.settings(dropout=0.5))

    @pytest.mark.parametrize("dropout", [0.0, 0.5])
    def test_accelerate_gets_the_gradients_right_only_without_dropout(self, dropout):
        def gradient(prepare):
            torch.manual_seed(0)
            module = TorchBlocks(dropout)
            first_weight = next(module.parameters())
            prepare(module)(torch.as_tensor(X)).sum().backward()
            return first_weight.grad

        accelerator = with_plugin(**BY_BLOCK)
        found = gradient(functools.partial(fsdp2_apply_ac, accelerator))
        assert torch.allclose(found, gradient(lambda module: module)) == (dropout == 0)
