"""A fit keeps the device busy: it rarely sends or reads anything, and gives the same result."""

import copy
from functools import partial

from skorch_keras_accel import vectorized
from skorch_keras_accel._data import loading, resident

import keras
import numpy as np
import pytest
import torch
from device_helpers import X, on_cuda, on_pretend, traffic, y
from helpers import On, TorchMLP, assert_same_weights, classification, classifier, torch_net
from sklearn.model_selection import GridSearchCV, cross_val_score
from skorch.callbacks import EpochScoring, GradientNormClipping
from skorch.dataset import Dataset, ValidSplit

MANY = classification(1600)  # With batches of 8, an epoch has 200 steps.
decay = keras.optimizers.schedules.CosineDecay(0.01, 500)

FITS = {
    "plain": classifier,
    "batch norm": partial(classifier, module__norm=True),
    "metrics": partial(classifier, metrics=["accuracy", keras.metrics.AUC()]),
    "validation": partial(classifier, train_split=0.2, metrics=["accuracy"]),
    "class weights": partial(classifier, class_weight={0: 2.0}),
    "clipnorm": partial(classifier, optimizer__clipnorm=0.5),
    "schedule": partial(classifier, lr=decay),
    "accumulation": partial(classifier, gradient_accumulation_steps=2),
    "torch optimizer": partial(classifier, optimizer=torch.optim.SGD, lr=0.01),
    "clipping callback": partial(classifier, callbacks=[GradientNormClipping(0.5)]),
    "scoring": partial(classifier, callbacks=[EpochScoring("f1_macro", on_train=True)]),
}
#: Each batch of these comes from the host, but nothing has to come back.
LOADED = {
    "eager": partial(classifier, engine="eager", optimizer="sgd", max_epochs=1),
    "loader options": partial(classifier, iterator_train__num_workers=0),
    "torch module": partial(torch_net, optimizer=torch.optim.Adam, lr=0.01),
    "torch validation": partial(torch_net, train_split=ValidSplit(5)),
    "torch accumulation": partial(torch_net, gradient_accumulation_steps=3),
}


@on_pretend
@pytest.mark.parametrize("name", FITS)
def test_a_step_has_at_most_a_tenth_of_a_transfer_or_read(name):
    net = FITS[name](max_epochs=5)
    with traffic() as counts:
        net.fit(*MANY)
    assert sum(counts.values()) <= 0.1 * sum(net.history[:, "train_batch_count"]), counts


@on_pretend
def test_a_stacked_step_has_at_most_a_tenth_of_a_transfer_or_read():
    with traffic() as counts, vectorized(progress=False) as report:
        cross_val_score(classifier(max_epochs=5, metrics=["accuracy"]), *MANY)
    assert report.stacked == 5
    assert sum(counts.values()) <= 0.1 * 5 * 5 * 160, counts


@on_pretend
@pytest.mark.parametrize("name", LOADED)
def test_a_step_on_loaded_batches_reads_nothing_back(name):
    net = LOADED[name]()
    with traffic() as counts:
        net.fit(*MANY)
    steps = sum(net.history[:, "train_batch_count"])
    assert counts["to_host"] + counts["reads"] <= 0.1 * steps, counts


@pytest.mark.parametrize("name", FITS | LOADED)
def test_weights_and_history_are_those_of_the_cpu(name):
    make, data = (FITS | LOADED)[name], classification(100)
    net, on_cpu = (make(device=each).fit(*data) for each in (None, "cpu"))
    assert_same_weights(net, on_cpu, 1e-3 if name == "batch norm" else 1e-4)
    for ours, theirs in zip(*(copy.deepcopy(list(n.history)) for n in (net, on_cpu)), strict=True):
        assert ours.pop("batches") == [pytest.approx(b, abs=1e-4) for b in theirs.pop("batches")]
        assert {**ours, "dur": 0} == pytest.approx({**theirs, "dur": 0}, abs=1e-3)


@pytest.mark.parametrize("share", [0, 1 / 8], ids=["streamed", "resident"])
def test_data_in_several_blocks_give_the_result_of_the_cpu(share, monkeypatch):
    monkeypatch.setattr(resident, "MOST_MEMORY", share)
    monkeypatch.setattr(loading, "DEVICE_BLOCK_VALUES", 200)
    params, weights = {"train_split": 0.3, "iterator_train__drop_last": True}, np.arange(64) % 3
    net, on_cpu = (classifier(device=d, **params).fit(X, y, weights) for d in (None, "cpu"))
    assert_same_weights(net, on_cpu, 1e-4)
    for key in ("valid_loss", "valid_acc"):
        assert net.history[:, key] == pytest.approx(on_cpu.history[:, key], abs=1e-4)


@on_pretend
def test_arrays_that_fit_are_sent_once(monkeypatch):
    def sent():
        with traffic() as counts:
            classifier(max_epochs=20).fit(X, y)
        return counts["to_device"]

    monkeypatch.setattr(loading, "DEVICE_BLOCK_VALUES", 1)  # Each batch is a block.
    kept = sent()
    monkeypatch.setattr(resident, "MOST_MEMORY", 0)
    assert kept < 100 < 20 * 8 * 2 <= sent()


def test_a_callback_may_edit_the_data_between_epochs():
    def negate(net, dataset_train, **_):
        dataset_train.X *= -1

    fits = (classifier(callbacks=[On("on_epoch_end", negate)], device=d) for d in (None, "cpu"))
    assert_same_weights(*(each.fit(X.copy(), y) for each in fits), 1e-4)


class Normed(TorchMLP):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(6)

    def forward(self, x):
        return super().forward(self.norm(x))


def test_a_run_that_diverges_stops_at_the_batch_that_is_to_blame():
    bad, nets = X.copy(), []
    bad[42] = np.inf
    for device in (None, "cpu"):
        nets.append(torch_net(module=Normed, optimizer__momentum=0.9, device=device))
        with pytest.raises(ValueError, match="training loss became nan"):
            nets[-1].fit(bad, y)
    assert_same_weights(*nets, 1e-4)
    assert [len(each.history[-1]["batches"]) for each in nets] == [6, 6]


def test_an_error_in_a_run_keeps_the_steps_before_it():
    class Failing(Dataset):
        def __getitem__(self, index):
            if index == 42:
                raise OSError("unreadable")
            return super().__getitem__(index)

    nets = [torch_net(device=each) for each in (None, "cpu")]
    for net in nets:
        with pytest.raises(OSError, match="unreadable"):
            net.fit(Failing(X, y), y)
    assert_same_weights(*nets, 1e-4)
    assert nets[0].history[-1]["batches"] == [
        pytest.approx(each, abs=1e-4) for each in nets[1].history[-1]["batches"]
    ]


def test_a_learning_rate_that_a_callback_sets_reaches_the_next_step():
    def halve(net, **_):
        net.module_.optimizer.learning_rate = float(net.module_.optimizer.learning_rate) / 2

    make = partial(classifier, callbacks=[On("on_batch_end", halve)], lr=0.1)
    assert_same_weights(make().fit(X, y), make(engine="eager", device="cpu").fit(X, y), 1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "rmsprop", "sgd"])
def test_a_chunk_follows_the_learning_rate_of_each_epoch(optimizer):
    halving = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    params = {"optimizer": optimizer, "max_epochs": 4, "callbacks": [halving], "lr": 0.02}
    params |= {"metrics": ["accuracy"]}
    net, on_cpu = classifier(**params), classifier(**params, engine="eager", device="cpu")
    assert_same_weights(net.fit(X, y), on_cpu.fit(X, y), 1e-4)
    for key in ("train_loss", "train_accuracy"):
        assert net.history[:, key] == pytest.approx(on_cpu.history[:, key], abs=1e-4)


def test_a_stack_gets_the_scores_of_single_nets():
    net = classifier(max_epochs=3, batch_size=4, module__dropout=0.2, optimizer="adamw")
    search = GridSearchCV(net, {"lr": [0.003, 0.01]}, scoring="neg_log_loss", cv=4, refit=False)
    with vectorized(progress=False) as report:
        stacked = search.fit(X, y).cv_results_["mean_test_score"]
    assert report.stacked == 8
    np.testing.assert_allclose(stacked, search.fit(X, y).cv_results_["mean_test_score"], 1e-3)


@on_cuda
@pytest.mark.parametrize("options", [{}, {"compile__mode": "reduce-overhead"}], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_a_compiled_fit_gives_the_result_of_the_cpu(options):
    net, on_cpu = classifier(compile=True, max_epochs=4, **options), classifier(max_epochs=4)
    assert_same_weights(net.fit(X, y), on_cpu.set_params(device="cpu").fit(X, y), 1e-4)
    assert net.history[:, "train_loss"] == pytest.approx(on_cpu.history[:, "train_loss"], abs=1e-4)
