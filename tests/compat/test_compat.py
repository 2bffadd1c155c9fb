"""Contracts of the private APIs in `_compat`. A failure here means that a library has changed."""

from types import SimpleNamespace

from skorch_keras_accel._compat import keras as keras_compat
from skorch_keras_accel._compat import keras_optimizers
from skorch_keras_accel._compat import torch as torch_compat
from skorch_keras_accel._compat.accelerate import default_device

import keras
import numpy as np
import pytest
import torch
from accelerate import Accelerator, PartialState
from helpers import mlp
from keras import layers


def test_asking_for_the_device_leaves_accelerates_state_as_it_was():
    device = default_device()
    assert PartialState._shared_state == {}
    accelerator = Accelerator()
    assert default_device() == device == accelerator.device


def test_written_arguments():
    a, b = torch.ones(1), torch.ones(1)
    written = torch_compat.written_arguments
    assert written(torch.ops.aten.add.Tensor, (a, b), {}) == []
    assert written(torch.ops.aten.add_.Tensor, (a, b), {})[0] is a
    assert written(torch.ops.aten.add.out, (a, a), {"out": b})[0] is b


def test_gradient_hooks_and_running_below_autograd():
    param = torch.ones(1, requires_grad=True)
    assert not torch_compat.has_gradient_hooks(param)
    param.register_hook(print)
    assert torch_compat.has_gradient_hooks(param)
    with torch_compat.below_autograd():
        assert not (2 * param).requires_grad


def test_fused_adam_is_adam():
    param, gradient = torch.ones(3, requires_grad=True), torch.tensor([0.1, -2.0, 0.0])
    ours, state = param.detach().clone(), ([torch.zeros(3)], [torch.zeros(3)], [], [torch.ones(())])
    options = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "amsgrad": False}
    torch_compat.fused_adam([ours], [gradient], *state, lr=0.1, eps=0.01, maximize=False, **options)
    param.grad = gradient
    torch.optim.Adam([param], 0.1, eps=0.01).step()
    torch.testing.assert_close(ours, param.detach())


def test_scopes_of_names_seeds_and_device():
    first = layers.Dense(1).name
    with keras_compat.fresh_names():
        assert layers.Dense(1).name == "dense"
    assert layers.Dense(1).name not in (first, "dense")

    keras.utils.set_random_seed(0)
    expected = [float(keras.random.normal(())) for _ in range(2)]
    keras.utils.set_random_seed(0)
    assert float(keras.random.normal(())) == expected[0]
    with keras_compat.own_seed_generator():
        keras.random.normal(())
    assert float(keras.random.normal(())) == expected[1]

    dropout = layers.Dropout(0.5)
    with keras_compat.own_call_context():
        layers.Dense(1)._get_call_context().set_value("training", True)
        assert not dropout(torch.ones(99)).all()
    assert dropout(torch.ones(99)).all()

    assert keras_compat.scoped_device() is None
    with keras.device("cpu"):
        assert keras_compat.scoped_device() == "cpu"


def test_layers_and_their_variables():
    inner = mlp((6,), 6, norm=True, dropout=0.1)
    model = keras.Sequential([keras.Input((6,)), inner])
    assert set(keras_compat.all_layers(model)) >= {model, inner, *inner.layers}
    trainable = list(map(id, model.trainable_weights))
    model.trainable = False
    assert sorted(map(id, keras_compat.declared_trainable(model))) == sorted(trainable)
    assert list(map(len, keras_compat.tracked(inner.layers[1]).values())) == [0, 2, 2, 0]
    assert list(map(len, keras_compat.tracked(inner.layers[2]).values())) == [0, 0, 0, 1]
    assert keras_compat.takes_training(model)


def test_a_variable_can_get_another_tensor():
    model = mlp((6,), 3)
    old = keras_compat.own_tensor(model.weights[0])
    new = torch.nn.Parameter(torch.zeros_like(old))
    keras_compat.replace_tensors(model, {id(old): new})
    assert model.weights[0].value is new
    assert {id(param) for param in model.parameters()} == {id(w.value) for w in model.weights}


def test_reserved_names_are_not_given_out():
    with keras_compat.fresh_names():
        keras_compat.reserve_names(["dense_2", "dense", "layer_normalization"])
        names = [layers.Dense(1).name, layers.LayerNormalization().name]
    assert names == ["dense_3", "layer_normalization_1"]


def test_compilation():
    model = mlp((6,), 3)
    assert keras_compat.compile_arguments(model) == {}
    model.compile("sgd", "mse")
    assert not keras_compat.has_metrics(model)
    model.compile("sgd", "mse", metrics=["mae"])
    assert keras_compat.has_metrics(model)
    assert keras_compat.compile_arguments(model)["metrics"] == ["mae"]
    assert (
        keras_compat.compute_loss(model, None, torch.ones(2, 3), torch.zeros(2, 3), None, True) == 1
    )
    assert not keras_compat.uncompiled_view(model).get_compile_config()
    keras_compat.forget_compilation(model)
    model.compile("sgd")
    assert model.loss is None
    assert not keras_compat.has_metrics(model)


@pytest.mark.parametrize("name", ["adam", "sgd", "rmsprop", "nadam", "adafactor", "lion", "ftrl"])
def test_an_extended_optimizer_equals_one_built_on_all_variables(name):
    results = []
    for built_on_all in (False, True):
        early, late = keras.Variable(np.ones((2, 2), "f4")), keras.Variable(np.ones(3, "f4"))
        optimizer = keras.optimizers.get(name)
        optimizer.build([late, early] if built_on_all else [early])
        optimizer.apply([keras.ops.ones((2, 2))], [early])
        if not built_on_all:
            keras_optimizers.extend_optimizer(optimizer, [late, early])
        optimizer.apply([keras.ops.ones(3), -keras.ops.ones((2, 2))], [late, early])
        assert list(map(id, keras_optimizers.built_on(optimizer))) == [id(late), id(early)]
        results.append([v.numpy().tolist() for v in (early, late, *optimizer.variables)])
    assert results[0] == results[1]


def test_optimizer_settings():
    kernel, bias = keras.Variable([1.0], name="kernel"), keras.Variable([1.0], name="bias")
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = keras.optimizers.AdamW(schedule, clipvalue=0.5)
    optimizer.exclude_from_weight_decay([bias], ["gamma"])
    optimizer.build([kernel, bias])
    assert keras_optimizers.optimizer_config(optimizer)["learning_rate"] is schedule
    assert keras_optimizers.learning_rate_source(optimizer) is schedule
    assert keras_optimizers.decay_exclusions(optimizer) == ({id(bias)}, "gamma")
    assert [keras_optimizers.decays(optimizer, v) for v in (kernel, bias)] == [True, False]
    assert keras_optimizers.clip_gradients(optimizer, [torch.ones(1)])[0] == 0.5
    assert (
        keras_optimizers.slots(optimizer, "_velocities", [bias])[0] is optimizer.variables[-1].value
    )


def test_keras_thread_state_is_put_back():
    with keras.device("cpu"), keras.name_scope("outer"):
        with keras_compat.own_thread_state():
            keras.config.set_dtype_policy("mixed_float16")
            keras.name_scope("left open").__enter__()
            assert "mixed_float16" in keras_compat.global_settings()
        assert keras.config.dtype_policy().name == "float32"
        assert keras.Variable(0.0, name="v").path == "outer/v"
        assert keras_compat.scoped_device() == "cpu"


def test_wiring_has_each_call_with_its_arguments():
    x, layer = keras.Input((2,)), layers.Dropout(0.5)
    output = layer(x, training=True)
    calls = keras_compat.wiring(keras.Model(x, output))
    ((_, args, kwargs, outputs),) = (call for call in calls if call[0] is layer)
    assert args[0] is x and outputs[0] is output and kwargs["training"] is True


def test_vmap_loops_over_an_unbatched_operator_in_silence(capfd):
    with torch_compat.quiet_vmap_fallback():
        counts = torch.vmap(lambda row: torch.histc(row, 2, 0, 1))(torch.eye(3))
    assert counts.tolist() == [[2, 1]] * 3
    assert capfd.readouterr().err == ""


def test_masks_and_default_hooks():
    embedded = layers.Embedding(2, 1, mask_zero=True)(np.array([[0, 1]]))
    assert keras_compat.get_keras_mask(embedded).tolist() == [[False, True]]
    assert keras_compat.is_default(keras.callbacks.Callback().on_batch_end)
    assert not keras_compat.is_default(keras.callbacks.TerminateOnNaN().on_batch_end)


def test_a_redirected_variable_reads_and_writes_elsewhere():
    variable, written = keras.Variable(np.zeros(2, "float32")), []
    source = SimpleNamespace(read=lambda: torch.ones(2), write=written.append)
    keras_compat.redirect(variable, source)
    variable.assign_add([1.0, 2.0])
    assert (keras.ops.sum(variable), written[0].tolist()) == (2, [2, 3])
    assert keras_compat.source_of(variable) is source
    keras_compat.redirect(variable, None)
    assert (type(variable), variable.value.tolist()) == (keras.Variable, [0, 0])


@pytest.mark.parametrize("name", ["adam", "adafactor", "ftrl", "muon", "nadam", "rmsprop"])
def test_every_slot_of_an_optimizer_has_an_owner(name):
    model, optimizer = mlp((6,), 3), keras.optimizers.get(name)
    optimizer.build(model.trainable_weights)
    owners = {id(slot): weight for slot, weight in keras_optimizers.slot_owners(optimizer)}
    slots = [variable for variable in optimizer.variables if variable.ndim]
    for slot in slots:
        assert owners[id(slot)].name in slot.name
        assert set(slot.shape) <= set(owners[id(slot)].shape)


def test_added_losses_are_those_of_the_last_call():
    model = keras.Sequential([layers.ActivityRegularization(l1=1.0)])
    for _ in range(2):
        model(np.ones((1, 3), "float32"))
    assert keras_compat.added_losses(model) == [3]


def test_softmax_axis():
    x = torch.ones(2, 3, 4, requires_grad=True)
    assert [torch_compat.softmax_axis(x.softmax(axis)) for axis in (0, 1, -1)] == [0, 1, 2]
    assert torch_compat.softmax_axis(x.softmax(1) * 2) is torch_compat.softmax_axis(x) is None


def test_versions_of_tensors_and_devices_with_fused_optimizers():
    tensor = torch.zeros(())
    before = torch_compat.version_of(tensor)
    assert torch_compat.version_of(tensor.add_(1)) > before
    assert torch_compat.has_fused_optimizers(torch.device("cuda"))
    assert not torch_compat.has_fused_optimizers(torch.device("meta"))
    with keras.device("meta"):
        assert keras_compat.current_device() == "meta"


def test_the_metrics_of_a_model_are_found_as_keras_builds_them():
    layer = keras.layers.Dense(1)
    layer.size = keras.metrics.Mean("size")
    model = keras.Sequential([keras.Input((2,)), layer])
    model.compile(loss="mse", metrics=["mae"], weighted_metrics=["mse"])
    assert keras_compat.built_metrics(model) == []

    seen = []

    def note_counts():
        seen.extend(float(metric.count) for metric in keras_compat.built_metrics(model))

    with keras_compat.after_building_metrics(model, note_counts):
        model.compute_metrics(None, torch.ones(2, 1), torch.ones(2, 1))
    assert seen == [0, 0]
    assert [metric.name for metric in keras_compat.held_metrics(model)] == ["size"]


def test_a_compiled_module_has_the_keys_of_the_plain_one_behind_a_prefix():
    module = torch.nn.Linear(1, 1)
    keys = torch.compile(module, backend="eager").state_dict()
    assert list(map(torch_compat.uncompiled_name, keys)) == list(module.state_dict())
