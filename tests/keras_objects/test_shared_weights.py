"""Copies of a model share the memory of large weights, until one of them writes to those."""

import copy
import gc
import io
import pickle
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

from skorch_keras_accel import KerasRegressor, vectorized
from skorch_keras_accel._compat import torch as torch_compat
from skorch_keras_accel._keras import archives
from skorch_keras_accel._keras.disk_weights import move_to_disk
from skorch_keras_accel._storage.keras_model.serialization import duplicate
from skorch_keras_accel._utils import disk
from skorch_keras_accel._utils.cheap_copies import assign, cheap_copy
from skorch_keras_accel.callbacks import ResumeCheckpoint

import keras
import numpy as np
import pytest
import torch
from keras import layers
from sklearn.model_selection import cross_validate
from skorch.callbacks import Callback, EarlyStopping

WIDTH = 512  # A square kernel of this width is just large enough to be shared.
X = np.random.default_rng(0).normal(size=(32, WIDTH)).astype("float32")
y = X[:, 0]
OPTIONS = {"max_epochs": 2, "batch_size": 8, "verbose": 0, "random_state": 0, "device": "cpu"}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with keras.device("cpu"):
        yield


def make_base(trainable=False):
    base = keras.Sequential([keras.Input((WIDTH,)), layers.Dense(WIDTH), layers.Dense(WIDTH)])
    base.trainable = trainable
    return base


def with_head(base):
    return keras.Sequential([keras.Input((WIDTH,)), base, layers.Dense(1)])


def freezing(base):
    base.trainable = False
    return with_head(base)


def with_lora(base):
    for layer in base.layers:
        layer.enable_lora(2)
    return with_head(base)


def kernels(model):
    return [weight.value for weight in model.weights if weight.shape == (WIDTH, WIDTH)]


def address(tensor):
    return torch._C._data_address(tensor)


def addresses(model):
    return [address(kernel) for kernel in kernels(model)]


def values(model):
    """Read the kernels in a way that leaves them shared."""
    return torch.stack(kernels(model)).detach()


# Tensors


def test_a_cheap_copy_and_its_original_part_when_either_is_written_to():
    original = torch.zeros(WIDTH, WIDTH)
    first, second = cheap_copy(original), cheap_copy(original)
    assert address(first) == address(second) == address(original)
    assert len({torch_compat.memory_id(tensor) for tensor in (original, first, second)}) == 3
    assert torch_compat.memory_id(first[1:]) == torch_compat.memory_id(first)

    first.add_(1)
    original.numpy()[:] = 2
    assert [tensor.mean().item() for tensor in (second, first, original)] == [0, 1, 2]


def test_a_tensor_is_shared_only_once_its_numpy_view_has_gone():
    original = torch.zeros(WIDTH, WIDTH)
    view = original.numpy()
    copied = cheap_copy(original)
    view[:] = 1
    assert original.all()
    assert not copied.any()

    del view
    assert address(cheap_copy(original)) == address(original)


def test_memory_that_torch_does_not_own_is_copied():
    array = np.zeros((WIDTH, WIDTH), "float32")
    copied = cheap_copy(torch.from_numpy(array))
    array[:] = 1
    assert not copied.any()


def test_a_tensor_on_disk_is_copied_on_disk():
    stored = disk.store(torch.ones(WIDTH, WIDTH))
    copied = cheap_copy(stored)
    assert disk.path_of(copied).samefile(disk.path_of(stored))


def test_assigning_reaches_the_views_of_the_target():
    target = torch.zeros(WIDTH, WIDTH)
    view = target.T
    assign(target, cheap_copy(torch.ones(WIDTH, WIDTH)))
    assert view.all()


def test_assigning_the_same_values_leaves_a_tensor_shared():
    original = torch.rand(WIDTH, WIDTH)
    copied = cheap_copy(original)
    assign(copied, original.clone())
    assert address(copied) == address(original)


def test_values_can_be_read_by_address_and_stay_shared():
    original = torch.rand(WIDTH, WIDTH)
    expected = original.T.clone().numpy()
    copied = cheap_copy(original)
    array = torch_compat.read_only(copied.T).numpy()
    if torch.backends.mkldnn.is_available():
        product = torch_compat.onednn_linear(torch.eye(WIDTH), copied, None)
        np.testing.assert_allclose(product, expected, atol=1e-6)
    assert address(copied) == address(original)

    original.zero_()
    copied.zero_()
    np.testing.assert_array_equal(array, expected)


# Fits


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (freezing, {}),
        (freezing, {"engine": "eager"}),
        (with_lora, {}),
        (freezing, {"callbacks": [ResumeCheckpoint("runs")]}),
    ],
)
def test_the_folds_share_what_the_build_function_freezes(build, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = make_base(trainable=True)
    base.get_weights()  # This makes NumPy views, which go again.
    net = KerasRegressor(build, module__base=base, **OPTIONS, **options)
    folds = cross_validate(net, X, y, cv=2, return_estimator=True, error_score="raise")
    for fold in folds["estimator"]:
        assert addresses(fold.module_) == addresses(base)
    assert len(base.trainable_weights) == 4


def test_vectorized_folds_share_a_frozen_model():
    model = with_head(make_base())
    with vectorized():
        net = KerasRegressor(model, **OPTIONS)
        folds = cross_validate(net, X, y, cv=3, return_estimator=True)
    for fold in folds["estimator"]:
        assert addresses(fold.module_) == addresses(model)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_fit_that_unfreezes_a_weight_trains_its_own_as_keras_does(engine):
    base = make_base()
    before = values(base)
    options = OPTIONS | {"optimizer": "sgd", "lr": 1e-3, "batch_size": 32, "engine": engine}
    net, other = (KerasRegressor(with_head, module__base=base, **options) for _ in range(2))
    other.fit(X, y)
    net.fit(X, y).module_.trainable = True

    expected = with_head(make_base(trainable=True))
    expected.set_weights([weight.value.detach().clone() for weight in net.module_.weights])
    expected.compile(keras.optimizers.SGD(1e-3), "mse")
    expected.fit(X, y, epochs=2, batch_size=32, verbose=0)
    net.partial_fit(X, y)

    assert not torch.equal(values(net.module_), before)
    torch.testing.assert_close(values(net.module_), values(expected))
    assert torch.equal(values(base), before)
    assert addresses(other.module_) == addresses(base)


def test_a_fitted_net_keeps_its_weights_when_the_base_changes():
    base = make_base()
    net = KerasRegressor(with_head, module__base=base, **OPTIONS).fit(X, y)
    expected = net.predict(X)
    base.weights[0].assign(np.zeros((WIDTH, WIDTH)))
    base.weights[2].value.numpy()[:] = 0
    np.testing.assert_array_equal(net.predict(X), expected)


def test_fits_in_threads_train_their_own_weights():
    model = with_head(make_base(trainable=True))
    before = values(model)

    def predictions(_):
        with keras.device("cpu"):
            return KerasRegressor(model, **OPTIONS).fit(X, y).predict(X)

    with ThreadPoolExecutor(3) as pool:
        in_threads = list(pool.map(predictions, range(3)))
    np.testing.assert_array_equal(in_threads, [predictions(None)] * 3)
    assert torch.equal(values(model), before)


def test_a_model_with_a_torch_module_is_copied_in_full():
    wrapper = layers.TorchModuleWrapper(torch.nn.Linear(WIDTH, WIDTH), output_shape=(None, WIDTH))
    net = KerasRegressor(with_head(wrapper), **OPTIONS).initialize()
    for model in (net.module, net.module_, copy.deepcopy(net).module_):
        assert not torch_compat.is_copy_on_write(kernels(model)[0])


def test_a_model_can_be_copied_into_and_out_of_inference_mode():
    model = with_head(make_base())
    with torch.inference_mode():
        inside = duplicate(model)
    outside = duplicate(inside)
    kernels(outside)[0].add_(1)
    assert torch.equal(values(inside), values(model))
    assert not any(kernel.is_inference() for kernel in kernels(outside))


def test_the_weights_of_a_finished_fit_go_before_the_next_is_built(monkeypatch):
    monkeypatch.setattr(disk, "LARGE_MODEL_BYTES", 0)
    built = []
    n_alive = []

    def build():
        n_alive.append(sum(reference() is not None for reference in built))
        model = with_head(make_base())
        built.append(weakref.ref(kernels(model)[0]))
        return model

    net = KerasRegressor(build, callbacks=[first_epoch_is_best()], **OPTIONS)
    gc.disable()
    try:
        cross_validate(net, X, y, cv=2, error_score="raise")
    finally:
        gc.enable()
    assert n_alive == [0, 0]


class Watched(layers.Dense):
    """Notes where its kernel is when it has just been created, and what that then holds."""

    created_at: list[int] = []  # noqa: RUF012

    def build(self, input_shape):
        super().build(input_shape)
        self.created_at.append(address(self.kernel.value))
        self.initial_corner = self.kernel.value.detach()[:2, :2].clone()


def test_a_copy_never_has_weights_of_its_own_and_still_equals_the_original():
    model = keras.Sequential([keras.Input((WIDTH,)), Watched(WIDTH), Watched(WIDTH)])
    Watched.created_at.clear()
    twin = duplicate(model)
    assert len(Watched.created_at) == 2
    assert set(Watched.created_at) <= set(addresses(model))
    assert addresses(twin) == addresses(model)
    for layer, twin_layer in zip(model.layers, twin.layers, strict=True):
        assert torch.equal(twin_layer.initial_corner, layer.initial_corner)


def test_building_a_copy_leaves_alone_a_weight_that_a_layer_reads():
    outside = keras.Variable(torch.ones(WIDTH, WIDTH), trainable=False)

    class Reading(layers.Dense):
        def build(self, input_shape):
            super().build(input_shape)
            outside.value.detach()
            outside.value.to("cpu")

    duplicate(keras.Sequential([keras.Input((WIDTH,)), Reading(WIDTH)]))
    assert (outside.value == 1).all()


# Snapshots and pickles


def first_epoch_is_best():
    return EarlyStopping("train_loss", 1, 1e9, threshold_mode="abs", load_best=True)


def test_early_stopping_restores_the_best_epoch_without_a_copy_of_the_base():
    base = make_base()
    stopping = first_epoch_is_best()
    net = KerasRegressor(freezing, module__base=base, callbacks=[stopping], **OPTIONS).fit(X, y)
    one_epoch = KerasRegressor(freezing, module__base=base, **OPTIONS | {"max_epochs": 1})
    assert len(net.history) == 2
    np.testing.assert_array_equal(net.predict(X), one_epoch.fit(X, y).predict(X))

    snapshot = stopping.best_model_weights_
    assert type(snapshot) is dict
    assert set(addresses(base)) <= {address(tensor) for tensor in snapshot.values()}
    assert addresses(net.module_) == addresses(base)


def keras_stopping():
    return keras.callbacks.EarlyStopping("loss", min_delta=1e9, restore_best_weights=True)


class MovingToDisk(Callback):
    def on_train_begin(self, net, **kwargs):
        move_to_disk(kernels(net.module_))


def snapshot_of(stopping):
    is_skorchs = isinstance(stopping, EarlyStopping)
    snapshot = stopping.best_model_weights_.values() if is_skorchs else stopping.best_weights
    return [value for value in snapshot if value.shape == (WIDTH, WIDTH)]


@pytest.mark.parametrize("make_stopping", [first_epoch_is_best, keras_stopping])
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_snapshot_shares_a_base_that_the_build_function_makes(make_stopping, is_on_disk):
    def build():
        return with_head(make_base())

    stopping = make_stopping()
    callbacks = [MovingToDisk(), stopping] if is_on_disk else [stopping]
    net = KerasRegressor(build, callbacks=callbacks, **OPTIONS).fit(X, y)
    one_epoch = KerasRegressor(build, **OPTIONS | {"max_epochs": 1}).fit(X, y)
    assert len(net.history) == 2
    np.testing.assert_array_equal(net.predict(X), one_epoch.predict(X))

    for kept, kernel in zip(snapshot_of(stopping), kernels(net.module_), strict=True):
        if is_on_disk:
            assert disk.path_of(kept).samefile(disk.path_of(kernel))
        else:
            assert address(kept) == address(kernel)


class Unfreezing(Callback):
    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == 2:
            net.module_.trainable = True

    def on_epoch_end(self, net, **kwargs):
        self.last_values = values(net.module_)


@pytest.mark.parametrize("make_stopping", [first_epoch_is_best, keras_stopping])
def test_a_weight_that_trains_only_after_the_best_epoch_is_restored(make_stopping):
    base = make_base()
    before = values(base)
    watcher = Unfreezing()
    options = OPTIONS | {"module__base": base, "callbacks": [watcher, make_stopping()]}
    net = KerasRegressor(with_head, **options).fit(X, y)
    assert not torch.equal(watcher.last_values, before)
    assert torch.equal(values(net.module_), before)
    assert torch.equal(values(base), before)


def test_early_stopping_restores_a_large_weight_that_trains():
    model = with_head(make_base(trainable=True))
    net = KerasRegressor(model, callbacks=[first_epoch_is_best()], **OPTIONS).fit(X, y)
    one_epoch = KerasRegressor(model, **OPTIONS | {"max_epochs": 1}).fit(X, y)
    np.testing.assert_array_equal(net.predict(X), one_epoch.predict(X))


def test_a_subclass_of_early_stopping_can_save_the_state_as_plain_data():
    file = io.BytesIO()

    class Saving(EarlyStopping):
        def on_epoch_end(self, net, **kwargs):
            torch.save(net.module_.state_dict(), file)

    stopping = Saving("train_loss", load_best=True)
    options = OPTIONS | {"max_epochs": 1, "callbacks": [stopping]}
    KerasRegressor(with_head(make_base()), **options).fit(X, y)
    file.seek(0)
    assert len(torch.load(file, weights_only=True)) == 6


def test_a_pickle_holds_the_base_once_and_its_parts_come_back_apart():
    base = make_base()
    stopping = keras_stopping()
    net = KerasRegressor(with_head, module__base=base, callbacks=[stopping], **OPTIONS).fit(X, y)
    pickled = pickle.dumps(net)
    assert len(pickled) < 1.1 * values(base).nbytes
    assert addresses(net.module_) == addresses(base)

    for loaded in (pickle.loads(pickled), copy.deepcopy(net)):
        np.testing.assert_array_equal(loaded.predict(X), net.predict(X))
        assert addresses(loaded.module_) == addresses(loaded.module__base)
        loaded.module_.weights[0].assign(np.zeros((WIDTH, WIDTH)))
        assert torch.equal(values(loaded.module__base), values(base))
        assert torch.equal(loaded.callbacks[0].best_weights[0], kernels(base)[0])


def test_a_pickle_tells_weights_apart_that_differ_in_one_value():
    base = make_base()
    net = KerasRegressor(with_head, module__base=base, **OPTIONS).fit(X, y)
    kernels(net.module_)[0][0, 1] = 5
    loaded = pickle.loads(pickle.dumps(net))
    assert torch.equal(values(loaded.module_), values(net.module_))
    assert torch.equal(values(loaded.module__base), values(base))


# Files


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Return a trained model and its file, which counts as large."""
    monkeypatch.setattr(archives, "LARGE_ARCHIVE_BYTES", 0)
    model = with_head(make_base(trainable=True))
    model.compile(keras.optimizers.Adam(1e-4), "mse")
    model.fit(X, y, batch_size=32, verbose=0)
    model.save(tmp_path / "model.keras")
    return model, tmp_path / "model.keras"


def test_from_keras_holds_a_file_once_and_trains_on_as_keras_does(saved):
    model, path = saved
    net = KerasRegressor.from_keras(path, **OPTIONS | {"batch_size": 32})
    np.testing.assert_allclose(net.predict(X), model.predict(X, verbose=0)[:, 0], atol=1e-5)
    assert addresses(net.module_) == addresses(net.module)
    slots, given_slots = (
        {address(slot.value) for slot in module.optimizer.variables if slot.shape == (WIDTH, WIDTH)}
        for module in (net.module_, net.module)
    )
    assert len(slots) == 4
    assert slots == given_slots

    before = values(model)
    net.partial_fit(X, y)
    model.fit(X, y, epochs=2, batch_size=32, verbose=0)
    torch.testing.assert_close(values(net.module_), values(model), atol=2e-5, rtol=0)
    assert torch.equal(values(net.module), before)


def test_slots_that_get_no_values_keep_their_initial_ones(saved):
    _, path = saved
    net = KerasRegressor.from_keras(path, optimizer__amsgrad=True, **OPTIONS)
    slots = [slot.value for slot in net.module_.optimizer.variables if slot.ndim]
    assert len(slots) == 18
    assert not any(slot.any() for slot in slots)


def test_a_file_is_unpacked_unless_it_is_compressed_or_the_disk_is_full(saved, monkeypatch):
    model, path = saved
    compressed = path.with_name("compressed.keras")
    with (
        zipfile.ZipFile(path) as old,
        zipfile.ZipFile(compressed, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))

    sources = []
    load_model = keras.saving.load_model
    monkeypatch.setattr(keras.saving, "load_model", lambda at: sources.append(at) or load_model(at))

    def full_disk():
        raise OSError("No space left on device")

    loaded = [archives.load_model(path), archives.load_model(compressed)]
    monkeypatch.setattr(archives, "own_folder", full_disk)
    loaded.append(archives.load_model(path))

    assert sources[0] != path
    assert sources[1:] == [compressed, path]
    assert all(torch.equal(values(twin), values(model)) for twin in loaded)
