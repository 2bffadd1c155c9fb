"""`steps_per_epoch`: an epoch is so many batches, and the next goes on where it stopped."""

import itertools
import threading

from skorch_keras_accel import (
    AccelerateMixin,
    KerasClassifier,
    KerasRegressor,
    TabularRegressor,
    vectorized,
)
from skorch_keras_accel.callbacks import ResumeCheckpoint

import against_keras
import keras
import numpy as np
import pytest
import torch
from against_keras import IN_ORDER, by_keras, linear, softmax
from helpers import (
    On,
    TorchNet,
    assert_same_weights,
    classification,
    classifier,
    distance,
    torch_net,
)
from sklearn.utils.parallel import Parallel, delayed
from skorch import NeuralNetClassifier
from skorch.callbacks import EpochScoring, ProgressBar
from torch.utils.data import DataLoader, IterableDataset

X, y = classification(36)
#: No test needs this many items, so a dataset that gets there is being read to its end.
TOO_MANY = 2000
both_nets = pytest.mark.parametrize("make", [classifier, torch_net])


def cycled(items):
    yield from itertools.islice(itertools.cycle(items), TOO_MANY)
    raise AssertionError("Endless data are being read to their end.")


def batches_of(*arrays, size=8):
    starts = range(0, len(arrays[0]), size)
    return [tuple(array[start : start + size] for array in arrays) for start in starts]


class EndlessRows(IterableDataset):
    def __init__(self, *arrays):
        self.arrays = arrays

    def __iter__(self):
        return cycled(zip(*self.arrays, strict=True))


class EndlessPyDataset(keras.utils.PyDataset):
    num_batches = None

    def __init__(self, batches, **options):
        super().__init__(**options)
        self.batches = batches

    def __getitem__(self, index):
        assert index < TOO_MANY
        return self.batches[index % len(self.batches)]


class EndlessSampler:
    def __iter__(self):
        return cycled(range(len(X)))


class NoisyRows(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return torch.tensor(X[index]) + 0.1 * torch.randn(6), y[index]


def repeated_by_grain(batches):
    return pytest.importorskip("grain").MapDataset.source(batches).repeat()


def rows_seen(make, data, n_calls=1, **params):
    """Return the number of each row of X in the order of training, with a list for each epoch."""
    epochs = []

    def note_rows(net, batch, **kwargs):
        epochs[-1].extend(X[:, 0].tolist().index(value) for value in batch[0][:, 0].tolist())

    callbacks = [
        On("on_epoch_begin", lambda net, **kwargs: epochs.append([])),
        On("on_batch_begin", note_rows),
    ]
    net = make(callbacks=callbacks, **params)
    for _ in range(n_calls):
        net.partial_fit(*data)
    return epochs


KERAS_BATCHES = batches_of(against_keras.X, against_keras.y, size=16)
ENDLESS = {
    "generator": lambda: cycled(KERAS_BATCHES),
    "IterableDataset": lambda: EndlessRows(against_keras.X, against_keras.y),
    "DataLoader": lambda: DataLoader(EndlessRows(against_keras.X, against_keras.y), 16),
    "PyDataset": lambda: EndlessPyDataset(KERAS_BATCHES),
    "PyDataset with threads": lambda: EndlessPyDataset(KERAS_BATCHES, workers=2),
    "grain": lambda: repeated_by_grain(KERAS_BATCHES),
}


@pytest.fixture(scope="module")
def fitted_by_keras():
    return by_keras_on_generator(linear(), "mse", KERAS_BATCHES)


def by_keras_on_generator(model, loss, batches, **options):
    model.compile(keras.optimizers.SGD(0.05), loss)
    model.fit(cycled(batches), steps_per_epoch=7, epochs=3, shuffle=False, verbose=0, **options)
    return model


@pytest.mark.parametrize("kind", ENDLESS)
def test_endless_data_train_as_in_keras(kind, fitted_by_keras):
    net = KerasRegressor(linear, steps_per_epoch=7, **IN_ORDER).fit(ENDLESS[kind]())
    assert net.history[:, "train_batch_count"] == [7, 7, 7]
    assert_same_weights(net, fitted_by_keras, 1e-6)


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_arrays_start_again_when_they_run_out(engine, fitted_by_keras):
    net = KerasRegressor(linear, steps_per_epoch=7, engine=engine, **IN_ORDER)
    assert_same_weights(net.fit(against_keras.X, against_keras.y), fitted_by_keras, 1e-6)
    assert net.engine_ == engine


def test_epochs_that_divide_the_arrays_train_as_in_keras():
    data = (against_keras.X[:64], against_keras.y[:64])
    net = KerasRegressor(linear, steps_per_epoch=2, **IN_ORDER).fit(*data)
    assert_same_weights(net, by_keras(linear(), "mse", *data, steps_per_epoch=2), 1e-6)


def test_accumulation_ends_with_each_epoch_and_loses_no_batch():
    module = torch_net().initialize().module_
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    batches = cycled(batches_of(torch.tensor(X), torch.tensor(y)))
    for window_size in [2, 1] * 4:
        features, labels = zip(*itertools.islice(batches, window_size), strict=True)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(torch.cat(features)), torch.cat(labels)).backward()
        optimizer.step()

    net = torch_net(steps_per_epoch=3, gradient_accumulation_steps=2, max_epochs=4)
    assert_same_weights(net.fit(X, y), module, 1e-6)


@both_nets
@pytest.mark.parametrize("n_steps", [1, 3, 5, 15])
def test_each_row_comes_once_before_any_comes_again(make, n_steps):
    params = {"steps_per_epoch": n_steps, "max_epochs": 15 // n_steps}
    epochs = rows_seen(make, (X, y), iterator_train__shuffle=True, **params)
    cycles = np.concatenate(epochs).reshape(3, len(X))
    assert (np.sort(cycles) == np.arange(len(X))).all()
    assert len({tuple(cycle) for cycle in cycles}) == 3


def test_a_further_fit_shuffles_anew_and_a_generator_goes_on():
    first, second = rows_seen(classifier, (X, y), n_calls=2, steps_per_epoch=2, max_epochs=1)
    assert first != second

    generator = cycled(batches_of(X, y, size=12))
    epochs = rows_seen(classifier, (generator,), n_calls=2, steps_per_epoch=2)
    assert np.concatenate(epochs).tolist() == [row % len(X) for row in range(96)]


def test_a_generator_may_fill_the_same_arrays_and_end_with_the_fit():
    def refilling():
        features, labels = X[:12].copy(), y[:12].copy()
        for batch in batches_of(X, y, size=12):
            features[:], labels[:] = batch
            yield features, labels

    epochs = rows_seen(classifier, (refilling(),), steps_per_epoch=3, max_epochs=1)
    assert epochs == [list(range(36))]
    with pytest.raises(ValueError, match="run out after 3 batches"):
        classifier(steps_per_epoch=2).fit(refilling())


def test_a_callbacks_edit_of_the_data_reaches_the_next_batch():
    features = X.copy()
    sums = []
    callbacks = [
        On("on_epoch_end", lambda net, **kwargs: features.fill(0)),
        On("on_batch_begin", lambda net, batch, **kwargs: sums.append(batch[0].abs().sum().item())),
    ]
    classifier(steps_per_epoch=2, callbacks=callbacks).fit(features, y)
    assert [total > 0 for total in sums] == [True, True, False, False]


def test_no_thread_outlives_a_fit_that_fails_in_mid_cycle():
    class Finite(EndlessPyDataset):
        num_batches = 30

    n_threads = threading.active_count()
    net = classifier(steps_per_epoch=2, callbacks=[On("on_epoch_end", lambda net, **_: 1 / 0)])
    with pytest.raises(ZeroDivisionError) as kept_traceback:
        net.fit(Finite(batches_of(X, y), workers=2))
    assert kept_traceback and threading.active_count() == n_threads


def test_an_endless_pydataset_has_its_hooks_called_between_epochs():
    events = []

    class Hooked(EndlessPyDataset):
        def on_epoch_begin(self):
            events.append("begin")

        def on_epoch_end(self):
            events.append("end")

    steps = On("on_batch_end", lambda net, **kwargs: events.append("step"))
    classifier(steps_per_epoch=2, callbacks=[steps]).fit(Hooked(batches_of(X, y)))
    assert events == ["begin", "step", "step", "end", "begin", "step", "step"]


def test_inside_vectorized_a_net_trains_alone_and_says_why():
    alone = classifier(steps_per_epoch=12).fit(X, y)
    with vectorized(progress=False):
        nets = Parallel()(delayed(classifier(steps_per_epoch=12).fit)(X, y) for _ in range(2))
    for net in nets:
        assert (net.engine_, net.engine_reason_) == ("traced", "it has steps_per_epoch")
        assert_same_weights(net, alone)


# What a net learns from a stream before it trains


def test_weights_are_rescaled_by_their_mean_in_the_first_epoch():
    features, labels = against_keras.X, against_keras.CLASSES
    weights = np.linspace(1, 5, len(labels), dtype="float32")
    combined = weights * np.array([1, 3, 1])[labels]
    mean = np.resize(combined, 7 * 16).mean()
    rescaled = batches_of(features, labels, combined / mean, size=16)
    expected = by_keras_on_generator(softmax(), "sparse_categorical_crossentropy", rescaled)

    net = KerasClassifier(softmax, steps_per_epoch=7, class_weight={1: 3}, **IN_ORDER)
    assert_same_weights(net.fit(EndlessRows(features, labels, weights)), expected, 1e-6)


@pytest.mark.parametrize("data", [lambda: EndlessRows(X, y), lambda: cycled(batches_of(X, y))])
def test_normalization_adapts_to_the_first_epoch(data):
    build = against_keras.around(lambda: [keras.layers.Normalization()])
    net = classifier(build, steps_per_epoch=3).fit(data())
    mean = net.module_.layers[0].get_weights()[0]
    np.testing.assert_allclose(mean, X[:24].mean(axis=0), atol=1e-6)


def test_a_subclass_adapts_to_a_dataset_that_ends():
    net = TabularRegressor(steps_per_epoch=2, batch_size=8, max_epochs=1, patience=None, width=4)
    assert net.fit(EndlessRows(X, X[:, 0])).predict(X).shape == (len(X),)


def test_a_late_label_raises_unless_classes_has_named_it():
    late = np.where(np.arange(len(X)) == 30, 3, y)
    with pytest.raises(ValueError, match=r"not built for: \[3\].*`classes`"):
        classifier(steps_per_epoch=2).fit(EndlessRows(X, late))
    net = classifier(steps_per_epoch=2).partial_fit(EndlessRows(X, late), classes=range(4))
    assert net.classes_.tolist() == [0, 1, 2, 3]


def test_finite_training_and_validation_data_are_read_whole():
    order = np.argsort(y)
    rows = torch.utils.data.TensorDataset(torch.tensor(X[order]), torch.tensor(y[order]))
    net = classifier(steps_per_epoch=1).fit(rows, X_val=DataLoader(rows, 8))
    assert net.classes_.tolist() == [0, 1, 2]
    assert net.history[:, "valid_batch_count"] == [5, 5]


# Callbacks


@both_nets
@pytest.mark.parametrize("scoring", ["accuracy", None])
def test_a_scorer_gets_the_batches_of_the_epoch(make, scoring):
    scorer = EpochScoring(scoring, name="score", on_train=True, lower_is_better=False)
    net = make(steps_per_epoch=2, lr=0.0, callbacks=[scorer]).fit(EndlessRows(X, y))
    is_right = net.predict(X) == y
    assert net.history[:, "score"] == [is_right[:16].mean(), is_right[16:32].mean()]


def test_callbacks_know_the_length_of_an_epoch():
    keras_callback = keras.callbacks.Callback()
    bar = ProgressBar()
    classifier(steps_per_epoch=3, callbacks=[keras_callback, bar]).fit(EndlessRows(X, y))
    assert keras_callback.params["steps"] == bar.pbar_.total == 3


@both_nets
@pytest.mark.parametrize("data", [(X, y), (NoisyRows(),)])
def test_a_resumed_fit_equals_an_unbroken_one(make, data, tmp_path):
    params = {"steps_per_epoch": 3, "module__dropout": 0.3, "iterator_train__shuffle": True}
    make(callbacks=[ResumeCheckpoint(tmp_path)], max_epochs=2, **params).fit(*data)
    resumed = make(callbacks=[ResumeCheckpoint(tmp_path)], max_epochs=4, **params).fit(*data)
    assert_same_weights(resumed, make(max_epochs=4, **params).fit(*data))

    (earlier,) = tmp_path.glob("*-2.safetensors")
    assert resumed.history[:2, "dur"] == make(**params).load_state(earlier).history[:, "dur"]


# Several processes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "data", "params"),
    [
        (classifier, (X, y), {}),
        (classifier, (EndlessRows(X, y),), {}),
        (classifier, (EndlessPyDataset(batches_of(X, y)),), {}),
        (torch_net, (X, y), {"iterator_train__shuffle": True, "gradient_accumulation_steps": 2}),
        (torch_net, (X, y), {"iterator_train__sampler": EndlessSampler()}),
    ],
)
def test_two_processes_train_like_one(make, data, params):
    params = {"steps_per_epoch": 3, "max_epochs": 4, **params}
    one = make(**params).fit(*data)
    assert distance(make(num_processes=2, **params).fit(*data), one) < 1e-5


@pytest.mark.slow
def test_two_processes_resume_with_the_same_augmentation(tmp_path):
    params = {"steps_per_epoch": 3, "num_processes": 2, "module__dropout": 0.3}
    for max_epochs in (1, 3):
        net = torch_net(callbacks=[ResumeCheckpoint(tmp_path)], max_epochs=max_epochs, **params)
        net.fit(NoisyRows())
    assert_same_weights(net, torch_net(max_epochs=3, **params).fit(NoisyRows()))


# Refusals


@both_nets
@pytest.mark.parametrize("value", [0, -1, 2.0, True, "3"])
def test_a_bad_value_is_refused(make, value):
    with pytest.raises(ValueError, match="steps_per_epoch must be an integer of at least 1"):
        make(steps_per_epoch=value).fit(EndlessRows(X, y))


@both_nets
def test_the_argument_of_keras_is_pointed_to_the_parameter(make):
    with pytest.raises(TypeError, match="Use the parameter steps_per_epoch"):
        make().fit(EndlessRows(X, y), steps_per_epoch=3)


@pytest.mark.parametrize("kind", ["generator", "PyDataset"])
def test_endless_data_ask_for_the_parameter(kind):
    with pytest.raises((TypeError, ValueError), match="set steps_per_epoch"):
        KerasRegressor(linear).fit(ENDLESS[kind]())


@pytest.mark.parametrize(
    ("message", "params"),
    [
        ("Give class_weight as a dict", {"class_weight": "balanced"}),
        ("X_val", {"train_split": 0.2}),
        ("use_caching=True", {"callbacks": [EpochScoring("f1", on_train=True, use_caching=False)]}),
        ("workers of num_processes", {"num_processes": 2}),
    ],
)
def test_what_would_need_all_of_a_generator_is_refused(message, params):
    with pytest.raises((TypeError, ValueError), match=message):
        classifier(steps_per_epoch=2, **params).fit(cycled(batches_of(X, y)))


@pytest.mark.parametrize("kind", ENDLESS)
def test_endless_validation_data_are_refused(kind):
    data = ENDLESS[kind]()
    X_val = data if kind in ("IterableDataset", "DataLoader") else ENDLESS[kind]()
    with pytest.raises(ValueError, match="X_val may be endless"):
        KerasRegressor(linear, steps_per_epoch=2).fit(data, X_val=X_val)


def test_a_callback_cannot_take_batches_from_a_generator():
    reading = On("on_epoch_end", lambda net, dataset_train, **kwargs: net.predict(dataset_train))
    with pytest.raises(ValueError, match="only the training itself"):
        classifier(steps_per_epoch=2, callbacks=[reading]).fit(cycled(batches_of(X, y)))


def test_a_late_negative_weight_is_refused():
    weights = np.where(np.arange(len(X)) == 30, -1.0, 1.0)
    with pytest.raises(ValueError, match="negative values"):
        classifier(steps_per_epoch=2).fit(EndlessRows(X, y, weights))


def test_a_dataset_that_does_not_start_again_is_refused():
    class Once(IterableDataset):
        rows = zip(X, y, strict=True)

        def __iter__(self):
            return self.rows

    with pytest.raises(ValueError, match="no further batch"):
        torch_net(steps_per_epoch=3).fit(Once())


@both_nets
def test_a_fit_that_could_not_be_resumed_is_refused(make, tmp_path):
    net = make(steps_per_epoch=2, callbacks=[ResumeCheckpoint(tmp_path)])
    with pytest.raises(ValueError, match=r"ResumeCheckpoint .* may be endless"):
        net.fit(EndlessRows(X, y))
    with pytest.raises(ValueError, match="Generator of iterator_train__generator"):
        net.set_params(iterator_train__generator=torch.Generator()).fit(X, y)

    callbacks = [ResumeCheckpoint(tmp_path), On("on_epoch_begin", lambda net, **kwargs: None)]
    make(steps_per_epoch=2, callbacks=callbacks).fit(X, y)
    with pytest.raises(ValueError, match="may change the dataset or the sampler"):
        make(steps_per_epoch=2, callbacks=callbacks).fit(NoisyRows())


def test_another_loop_than_the_mixins_is_refused():
    class OwnLoop(NeuralNetClassifier):
        def fit_loop(self, X, y=None, epochs=None, **fit_params):
            return NeuralNetClassifier.fit_loop(self, X, y, epochs, **fit_params)

    class Behind(AccelerateMixin, OwnLoop):
        pass

    class InFront(TorchNet):
        fit_loop = OwnLoop.fit_loop

    for cls in (Behind, InFront):
        with pytest.raises(ValueError, match="steps_per_epoch cannot be honoured"):
            torch_net(cls, steps_per_epoch=2).fit(EndlessRows(X, y))
