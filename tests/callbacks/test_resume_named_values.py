"""`ResumeCheckpoint` tells fits apart by values that its file names leave out."""

import sys
from collections import OrderedDict
from types import ModuleType, SimpleNamespace

from skorch_keras_accel._storage.files import read_state, write_state

import keras
import numpy as np
import pytest
from checkpoints import epochs_run, resuming
from helpers import On, assert_same_weights, classification, classifier, mlp

X, y = classification(24)


@pytest.fixture
def config(monkeypatch):
    module = ModuleType("users_config")
    source = "RATE = 0.1\nUNUSED = 0\nLOG = []\ndef rate():\n    return RATE"
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, "users_config", module)
    return module


def importing():
    from users_config import RATE

    return mlp((6,), 3, dropout=RATE)


BUILDERS = {
    "attribute": lambda config: {"module": lambda: mlp((6,), 3, dropout=config.RATE)},
    "function": lambda config: {"module": lambda: mlp((6,), 3, dropout=config.rate())},
    "import": lambda config: {"module": importing},
    "getattr": lambda config: {
        "module": lambda name: mlp((6,), 3, dropout=getattr(config, name)),
        "module__name": "RATE",
    },
    "parameter": lambda config: {
        "module": lambda settings: mlp((6,), 3, dropout=settings.RATE),
        "module__settings": config,
    },
}


@pytest.mark.parametrize("way", BUILDERS)
def test_a_changed_value_in_a_module_starts_anew(way, config, tmp_path):
    params = BUILDERS[way](config)
    net = resuming(classifier, tmp_path, **params)
    epochs = []
    for config.RATE in (0.1, 0.1, 0.5):
        epochs.append(epochs_run(lambda: net.fit(X, y)))
    assert epochs == [[1, 2], [], [1, 2]]
    assert_same_weights(net, classifier(**params).fit(X, y))

    config.RATE = 0.1
    assert epochs_run(lambda: net.fit(X, y)) == []


def test_of_a_module_only_the_code_and_the_values_that_the_fit_uses_count(config, tmp_path):
    def build():
        config.LOG.append("built")
        return mlp((6,), 3, dropout=config.rate())

    net = resuming(classifier, tmp_path, module=build).fit(X, y)
    config.UNUSED = 1
    assert epochs_run(lambda: net.fit(X, y)) == []
    exec("def rate():\n    return 2 * RATE", vars(config))
    assert epochs_run(lambda: net.fit(X, y)) == [1, 2]


def in_class(rate):
    return type("Settings", (), {"lr": rate})


def logging_too(settings):
    settings["epochs"] = settings.get("epochs", 0) + 1
    return settings["lr"]


HOLDERS = {
    "dict": (lambda rate: {"lr": rate}, lambda held: held["lr"]),
    "list": (lambda rate: [rate], lambda held: held[0]),
    "array": (lambda rate: np.array([rate]), lambda held: float(held[0])),
    "namespace": (lambda rate: SimpleNamespace(lr=rate), lambda held: held.lr),
    "class": (in_class, lambda held: held.lr),
    "schedule": (
        lambda rate: keras.optimizers.schedules.CosineDecay(rate, 9),
        lambda held: float(held(0)),
    ),
    "dict that is a log too": (lambda rate: {"lr": rate}, logging_too),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_changed_setting_of_a_callback_starts_anew(kind, tmp_path):
    hold, read = HOLDERS[kind]

    def fit(rate):
        held = hold(rate)
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch, lr: read(held))
        return epochs_run(lambda: resuming(classifier, tmp_path, [schedule]).fit(X, y))

    assert [fit(0.02), fit(0.02), fit(0.001)] == [[1, 2], [], [1, 2]]


def test_a_changed_private_constant_of_a_class_starts_anew(tmp_path):
    class Build:
        _RATE = 0.1

        def __call__(self):
            return mlp((6,), 3, dropout=self._RATE)

    net = resuming(classifier, tmp_path, module=Build()).fit(X, y)
    Build._RATE = 0.5
    assert epochs_run(lambda: net.fit(X, y)) == [1, 2]


def test_a_model_that_a_callback_names_is_no_setting(tmp_path):
    def fit():
        other = mlp((6,), 3)
        inputs = other.inputs
        look = On("on_epoch_end", lambda net, **_: (other.name, inputs))
        return epochs_run(lambda: resuming(classifier, tmp_path, [look]).fit(X, y))

    assert [fit(), fit()] == [[1, 2], []]


def record(log, value):
    log.setdefault("losses", []).append(value)


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_end"])
def test_a_callback_that_logs_resumes(hook, tmp_path):
    rows, by_number, nested, counts = [], {}, {}, SimpleNamespace(calls=0)

    def log(net, **_):
        rows.append(len(net.history))
        by_number[len(by_number)] = len(net.history)
        record(nested, len(net.history))
        counts.calls += 1

    def fit(epochs):
        net = resuming(classifier, tmp_path, [On(hook, log)], max_epochs=epochs)
        return epochs_run(lambda: net.fit(X, y))

    assert [fit(2), fit(2), fit(3), fit(3)] == [[1, 2], [], [3], []]


def test_a_log_of_the_first_epoch_stays_a_log_in_the_resumed_run(tmp_path):
    first = {}

    def log(net, **_):
        if len(net.history) == 1:
            first["loss"] = net.history[-1, "train_loss"]

    net = resuming(classifier, tmp_path, [On("on_epoch_end", log)])
    epochs_run(lambda: net.fit(X, y), budget=1)
    assert epochs_run(lambda: net.fit(X, y)) == [2]
    first.clear()
    assert epochs_run(lambda: net.fit(X, y)) == []


def test_a_file_without_named_values_is_resumed(config, tmp_path):
    net = resuming(classifier, tmp_path, **BUILDERS["attribute"](config)).fit(X, y)
    (path,) = tmp_path.iterdir()
    state = read_state(path)
    assert not any("keras" in label for label in state["identity"].pop("named"))
    write_state(state, path)
    assert epochs_run(lambda: net.fit(X, y)) == []


class Flags(SimpleNamespace):
    @property
    def rate(self):
        return self.lr * self.other


READERS = {
    "attribute": (SimpleNamespace, lambda held: lambda *_: held.lr, False),
    "key": (dict, lambda held: lambda *_: held["lr"], False),
    "get": (dict, lambda held: lambda *_: held.get("lr", 0.1), False),
    "nested": (lambda **flags: {"a": flags}, lambda held: lambda *_: held["a"]["lr"], False),
    "computed key": (dict, lambda held: lambda *_: held["lr"] * held[max(held)], True),
    "method": (dict, lambda held: lambda *_: held["lr"] * max(held.values()), True),
    "property": (Flags, lambda held: lambda *_: held.rate, True),
}


@pytest.mark.parametrize("kind", READERS)
def test_only_the_entries_that_a_callback_may_read_count(kind, tmp_path):
    hold, make_schedule, reads_other = READERS[kind]

    def fit(**flags):
        schedule = keras.callbacks.LearningRateScheduler(make_schedule(hold(**flags)))
        return epochs_run(lambda: resuming(classifier, tmp_path, [schedule]).fit(X, y))

    fit(lr=0.01, other=1)
    assert fit(lr=0.01, other=2) == ([1, 2] if reads_other else [])
    assert fit(lr=0.02, other=2) == [1, 2]


def test_of_a_dict_in_a_module_only_the_entries_that_a_callback_reads_count(config, tmp_path):
    schedule = keras.callbacks.LearningRateScheduler(lambda *_: config.FLAGS["lr"])
    net = resuming(classifier, tmp_path, [schedule])
    epochs = []
    for config.FLAGS in ({"lr": 0.1}, {"lr": 0.1, "other": 1}, {"lr": 0.2}):
        epochs.append(epochs_run(lambda: net.fit(X, y)))
    assert epochs == [[1, 2], [], [1, 2]]


def test_a_dataset_that_shuffles_without_a_seed_resumes(tmp_path):
    class Shuffling(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order = np.arange(24)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            rows = self.order[index::2]
            return X[rows], y[rows]

        def on_epoch_end(self):
            np.random.default_rng().shuffle(self.order)

    resuming(classifier, tmp_path).fit(Shuffling())
    assert epochs_run(lambda: resuming(classifier, tmp_path, max_epochs=3).fit(Shuffling())) == [3]


def test_an_entry_that_replaces_a_default_starts_anew(tmp_path):
    def fit(**flags):
        held = OrderedDict(flags)
        schedule = keras.callbacks.LearningRateScheduler(lambda *_: held.get("lr", 0.1))
        return epochs_run(lambda: resuming(classifier, tmp_path, [schedule]).fit(X, y))

    assert [fit(), fit(lr=0.01)] == [[1, 2], [1, 2]]
