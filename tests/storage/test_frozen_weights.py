"""State files and checkpoints that leave out frozen weights."""

import copy
import json
import pickle
from functools import partial

from skorch_keras_accel._utils import disk
from skorch_keras_accel.callbacks import EMA, ResumeCheckpoint

import format_v2_state_nets as stored_nets
import keras
import numpy as np
import pytest
import torch
from checkpoints import epochs_run, resuming
from helpers import On, assert_same_weights, classification, classifier, torch_net, weights
from keras import layers
from safetensors import safe_open
from skorch.callbacks import EarlyStopping, Freezer
from torch import nn

X, y = classification(16)
WIDTH = 520
BASE_BYTES = 4 * WIDTH**2


def pretrained(source):
    return np.random.default_rng(source).normal(0, 0.05, (WIDTH, WIDTH)).astype("float32")


def keras_model(source=0, trains=False):
    """Return a model with a large base, which is random if `source` is None."""
    base = layers.Dense(WIDTH, "tanh", use_bias=False, trainable=trains, name="base")
    model = keras.Sequential([keras.Input((6,)), layers.Dense(WIDTH), base, layers.Dense(3)])
    if source is not None:
        base.kernel.assign(pretrained(source))
    return model


class TorchModel(nn.Module):
    def __init__(self, source=0, trains=False):
        super().__init__()
        self.first = nn.Linear(6, WIDTH)
        self.base = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(trains)
        self.head = nn.Linear(WIDTH, 3)
        if source is not None:
            self.base.weight.data = torch.tensor(pretrained(source))

    def forward(self, x):
        return self.head(self.base(self.first(x)).tanh())


keras_net = partial(classifier, module=keras_model, optimizer="sgd", engine="eager")
plain_net = partial(torch_net, module=TorchModel)
both_nets = pytest.mark.parametrize("make", [keras_net, plain_net], ids=["keras", "torch"])


def base_of(net):
    if isinstance(net.module_, keras.Model):
        return net.module_.get_layer("base").kernel.value
    return net.module_.base.weight


def freeze(net):
    if isinstance(net.module_, keras.Model):
        net.module_.get_layer("base").trainable = False
    else:
        net.module_.base.requires_grad_(False)


def version_of(path):
    with safe_open(path, "pt") as file:
        return int(file.metadata()["version"])


def lacks_base(path):
    is_small = path.stat().st_size < BASE_BYTES / 3
    assert version_of(path) == (2 if is_small else 1)
    return is_small


def only_checkpoint(directory):
    (path,) = directory.glob("*.safetensors")
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


# save_state


@both_nets
@pytest.mark.parametrize(("source", "seed"), [(0, None), (None, 0)], ids=["pretrained", "seeded"])
def test_a_file_without_the_base_loads_into_an_unfitted_net_that_trains_on(
    make, source, seed, path
):
    net = make(module__source=source, random_state=seed).fit(X, y)
    net.save_state(path, trainable_only=True)
    assert lacks_base(path)
    loaded = make(module__source=source, random_state=seed).load_state(path)
    assert_same_weights(loaded.partial_fit(X, y), net.partial_fit(X, y))

    net.save_state(path)
    assert not lacks_base(path)


@both_nets
def test_a_net_with_another_base_refuses_the_file_and_stays_as_it_was(make, path):
    make().fit(X, y).save_state(path, trainable_only=True)
    unfitted = make(module__source=1)
    fitted = make(module__source=1, max_epochs=1).fit(X, y)
    before = weights(fitted)
    for net in (unfitted, fitted):
        with pytest.raises(ValueError, match=r"leaves out frozen weights.*'module/.*random_state"):
            net.load_state(path)
    assert not unfitted.initialized_
    assert len(fitted.history) == 1
    assert_same_weights(fitted, before)


def trained_then_frozen(make):
    net = make(module__trains=True).fit(X, y)
    freeze(net)
    return net.partial_fit(X, y)


def assigned(make):
    net = make().fit(X, y)
    base_of(net).data[-1, -1] += 1
    return net


def random_and_unseeded(make):
    return make(module__source=None, random_state=None).fit(X, y)


@both_nets
@pytest.mark.parametrize("prepare", [trained_then_frozen, assigned, random_and_unseeded])
def test_a_frozen_weight_that_a_new_net_lacks_is_saved(make, prepare, path):
    net = prepare(make)
    with pytest.warns(UserWarning, match="holds 1.1 MB of frozen weights"):
        net.save_state(path, trainable_only=True)
    assert not lacks_base(path)
    assert_same_weights(type(net)(**net.get_params(deep=False)).load_state(path), net)


def test_a_module_instance_is_compared_with_what_it_was_at_first(path):
    net = plain_net(module=TorchModel()).fit(X, y).fit(X, y)
    pickle.loads(pickle.dumps(net)).save_state(path, trainable_only=True)
    assert lacks_base(path)
    assert_same_weights(plain_net(module=TorchModel()).load_state(path), net)

    net = plain_net(module=TorchModel(trains=True)).fit(X, y)
    freeze(net)
    with pytest.warns(UserWarning, match="holds 1.1 MB of frozen weights"):
        net.fit(X, y).save_state(path, trainable_only=True)
    assert_same_weights(plain_net(module=TorchModel()).load_state(path), net)


def test_a_copy_of_a_net_saves_a_backbone_that_has_trained_in_a_closure(path):
    backbone = TorchModel(trains=True)
    net = plain_net(module=lambda: backbone).fit(X, y)
    freeze(net)
    with pytest.warns(UserWarning, match="holds 1.1 MB of frozen weights"):
        copy.deepcopy(net).save_state(path, trainable_only=True)
    assert_same_weights(plain_net().load_state(path), net)


def test_an_instance_that_a_callback_freezes_is_left_out(path):
    net = plain_net(module=TorchModel(trains=True), callbacks=[Freezer("base*")]).fit(X, y)
    net.save_state(path, trainable_only=True)
    assert lacks_base(path)


def int8_model():
    model = keras_model(trains=True)
    base = model.get_layer("base")
    base.quantize("int8")
    base.enable_lora(2)
    middle = [layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((6,)), model, *middle, layers.Dense(3)])


def test_adapters_statistics_and_seeds_are_saved_but_an_int8_base_is_not(path):
    net = keras_net(module=int8_model).fit(X, y)
    net.save_state(path, trainable_only=True)
    assert path.stat().st_size < WIDTH**2 / 3
    loaded = keras_net(module=int8_model, random_state=1).load_state(path)
    for ours, theirs in zip(loaded.module_.variables, net.module_.variables, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())


def test_the_base_is_saved_if_the_module_cannot_be_built_again(tmp_path, path):
    def build():
        return keras_model(source=int((tmp_path / "source").read_text()))

    (tmp_path / "source").write_text("0")
    net = keras_net(module=build).fit(X, y)
    (tmp_path / "source").unlink()
    with pytest.warns(UserWarning, match="saved too.*FileNotFoundError"):
        net.save_state(path, trainable_only=True)
    assert_same_weights(keras_net().load_state(path), net)


@pytest.mark.parametrize("name", ["regressor", "torch"])
def test_a_stored_file_of_format_2_predicts_and_trains_on(name):
    net, target, method = stored_nets.nets()[name]
    path = stored_nets.DIRECTORY / f"{name}.safetensors"
    stored, trained_on = json.loads((stored_nets.DIRECTORY / "expected.json").read_text())[name]
    assert version_of(path) == 2

    predict = partial(getattr(net.load_state(path), method), stored_nets.X[:3])
    np.testing.assert_allclose(predict(), stored, atol=1e-6)
    net.partial_fit(stored_nets.X, target)
    np.testing.assert_allclose(predict(), trained_on, atol=1e-5)


# ResumeCheckpoint


def killed_and_resumed(make, directory, extra=list, **params):
    """Kill a fit of three epochs after the second, resume it, and return the net."""
    epochs_run(lambda: resuming(make, directory, extra(), max_epochs=3, **params).fit(X, y), 2)
    net = resuming(make, directory, extra(), max_epochs=3, **params)
    assert epochs_run(lambda: net.fit(X, y)) == [3]
    return net


@both_nets
def test_a_checkpoint_without_the_base_resumes_and_loads(make, tmp_path):
    net = killed_and_resumed(make, tmp_path)
    assert lacks_base(only_checkpoint(tmp_path))
    assert_same_weights(net, make(max_epochs=3).fit(X, y))
    assert_same_weights(make().load_state(only_checkpoint(tmp_path)), net)


@both_nets
@pytest.mark.parametrize("source", [0, None], ids=["pretrained", "random"])
def test_an_unseeded_checkpoint_holds_the_base_only_if_that_is_random(make, source, tmp_path):
    params = {"module__source": source, "random_state": None}
    killed = resuming(make, tmp_path, **params)
    epochs_run(lambda: killed.fit(X, y), budget=1)
    resumed = resuming(make, tmp_path, **params)
    assert epochs_run(lambda: resumed.fit(X, y)) == [2]
    assert torch.equal(base_of(resumed), base_of(killed))
    assert lacks_base(only_checkpoint(tmp_path)) == (source is not None)


def ignoring_the_seed():
    return TorchModel(source=np.random.default_rng())


def test_a_base_that_ignores_the_seed_is_held(tmp_path):
    killed_and_resumed(plain_net, tmp_path, module=ignoring_the_seed)
    assert not lacks_base(only_checkpoint(tmp_path))


def test_a_fit_starts_anew_if_its_seed_now_gives_another_base(tmp_path, monkeypatch):
    def fit():
        resuming(plain_net, tmp_path, module__source=None).fit(X, y)

    epochs_run(fit, budget=1)
    monkeypatch.setattr(nn.init, "kaiming_uniform_", nn.init.kaiming_normal_)  # As in an upgrade.
    with pytest.warns(UserWarning, match="random_state now gives other ones"):
        assert epochs_run(fit) == [1, 2]


def shift_base_in_epoch_2(net, **_):
    if len(net.history) == 2:
        base_of(net).data[0] += 0.1


def train_base_in_epoch_2():
    return [Freezer("base*", at=3), Freezer("base*", at=2, fn=torch.Tensor.requires_grad_)]


@both_nets
@pytest.mark.parametrize(
    "extra", [lambda: [On("on_epoch_end", shift_base_in_epoch_2)], train_base_in_epoch_2]
)
def test_a_base_that_changes_in_a_later_epoch_is_held_from_then_on(make, extra, tmp_path):
    net = killed_and_resumed(make, tmp_path, extra)
    assert not lacks_base(only_checkpoint(tmp_path))
    assert_same_weights(net, make(callbacks=extra(), max_epochs=3).fit(X, y))


KEEPING_COPIES = {
    "skorch": lambda: EarlyStopping("train_loss", threshold=0.99, load_best=True, sink=id),
    "keras": lambda: keras.callbacks.EarlyStopping("loss", 9, 9, restore_best_weights=True),
    "ema": lambda: EMA(0.5),
}


@pytest.mark.parametrize("callback", KEEPING_COPIES.values(), ids=KEEPING_COPIES)
def test_the_copies_of_a_callback_do_not_bring_the_base_back(callback, tmp_path):
    def extra():
        return [callback()]

    net = killed_and_resumed(keras_net, tmp_path, extra)
    assert lacks_base(only_checkpoint(tmp_path))
    assert_same_weights(net, keras_net(callbacks=extra(), max_epochs=3).fit(X, y))


def test_a_frozen_batch_norm_whose_statistics_move_is_resumed(tmp_path):
    def module():
        return nn.Sequential(nn.BatchNorm1d(6).requires_grad_(False), TorchModel())

    net = killed_and_resumed(plain_net, tmp_path, module=module)
    assert lacks_base(only_checkpoint(tmp_path))
    unbroken = plain_net(module=module, max_epochs=3).fit(X, y)
    torch.testing.assert_close(net.module_.state_dict(), unbroken.module_.state_dict())


def test_a_base_on_disk_is_left_out_and_stays_on_disk(path, monkeypatch):
    monkeypatch.setattr(disk, "LARGE_MODEL_BYTES", BASE_BYTES // 2)
    net = keras_net().fit(X, y)
    net.save_state(path, trainable_only=True)
    sharded = keras_net(distribution="fsdp", num_processes=2).load_state(path)
    assert disk.is_on_disk(base_of(sharded))
    assert_same_weights(sharded, net)

    sharded.save_state(path, trainable_only=True)
    assert lacks_base(path)


def test_a_small_model_keeps_a_whole_checkpoint(tmp_path):
    torch_net(callbacks=[Freezer("first*"), ResumeCheckpoint(tmp_path)]).fit(X, y)
    assert version_of(only_checkpoint(tmp_path)) == 1


class WithNewHead(nn.Module):
    def __init__(self, backbone):
        super().__init__()
        backbone.head = nn.Linear(WIDTH, 3)
        nn.init.zeros_(backbone.first.bias)
        self.backbone = backbone

    def forward(self, x):
        return self.backbone(x)


def test_a_constructor_that_changes_its_backbone_does_not_change_the_running_fit(tmp_path):
    def fit(callbacks):
        torch.manual_seed(0)
        net = plain_net(module=WithNewHead, module__backbone=TorchModel(), callbacks=callbacks)
        return net.fit(X, y)

    assert_same_weights(fit([ResumeCheckpoint(tmp_path)]), fit([]))
    assert lacks_base(only_checkpoint(tmp_path))


def test_a_build_function_that_freezes_a_backbone_does_not_freeze_it_again(path):
    backbone = keras_model()

    def build():
        backbone.trainable = False
        return keras.Sequential([keras.Input((6,)), backbone, layers.Dense(3)])

    net = keras_net(module=build).fit(X, y)
    backbone.layers[-1].trainable = True
    net.partial_fit(X, y).save_state(path, trainable_only=True)
    assert lacks_base(path)
    assert backbone.layers[-1].trainable
    assert len(net.partial_fit(X, y).module_.trainable_weights) == 4
