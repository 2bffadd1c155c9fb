"""`ResumeCheckpoint` resumes only what it can show to be the same fit."""

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from checkpoints import epochs_run, resuming
from helpers import On, assert_same_weights, classification, classifier, distance, mlp
from marks import both_nets
from skorch.callbacks import Checkpoint

X, y = classification(48)


@both_nets
def test_unseeded_fits_that_follow_each_other_differ(make, tmp_path):
    nets = [resuming(make, tmp_path, random_state=None) for _ in range(3)]
    assert [epochs_run(lambda net=net: net.fit(X, y)) for net in nets] == [[1, 2]] * 3
    assert min(distance(nets[0], nets[1]), distance(nets[1], nets[2])) > 0.01
    assert [path.suffix for path in tmp_path.iterdir()] == [".safetensors"] * 3

    longer = [resuming(make, tmp_path, random_state=None, max_epochs=3) for _ in range(4)]
    assert [epochs_run(lambda net=net: net.fit(X, y)) for net in longer] == [
        [3],
        [3],
        [3],
        [1, 2, 3],
    ]
    assert len({net.predict_proba(X).tobytes() for net in longer}) == 4


inner_nets = []


def fit_inner(net, **_):
    if len(net.history) == 2 and inner_nets:
        inner_nets.pop().fit(X, y)


def test_an_unseeded_fit_does_not_take_over_one_that_is_running(tmp_path):
    extra = [On("on_epoch_begin", fit_inner)]
    outer, inner = (resuming(classifier, tmp_path, extra, random_state=None) for _ in range(2))
    inner_nets.append(inner)
    outer.fit(X, y)
    assert inner.history[0, "train_loss"] != outer.history[0, "train_loss"]


@both_nets
def test_an_unseeded_script_that_was_killed_in_its_second_phase_resumes(make, tmp_path):
    def script():
        resuming(make, tmp_path, random_state=None).fit(X, y).partial_fit(X[:20], y[:20])

    assert [epochs_run(script, budget=3), epochs_run(script), epochs_run(script)] == [
        [1, 2, 3],
        [4],
        [1, 2, 3, 4],
    ]


@both_nets
@pytest.mark.parametrize("seed", [0, None])
def test_a_fit_from_other_loaded_weights_starts_anew(make, seed, tmp_path):
    def tune(weights_seed):
        make(random_state=weights_seed).fit(X, y).save_params(f_params=tmp_path / "start.pt")
        net = resuming(make, tmp_path, random_state=seed)
        net = net.initialize(X, y) if make is classifier else net.initialize()
        net.load_params(f_params=tmp_path / "start.pt")
        net.partial_fit(X, y)

    assert epochs_run(lambda: tune(1), budget=1) == [1]
    assert [epochs_run(lambda: tune(2)), epochs_run(lambda: tune(1))] == [[1, 2], [2]]


def pretrained(path):
    model = mlp((6,), 3)
    model.get_layer("hidden").kernel.assign(np.load(path))
    return model


@pytest.mark.parametrize("seed", [0, None])
def test_a_build_function_whose_file_changed_starts_anew(seed, tmp_path):
    def fit(value):
        np.save(path := tmp_path / "kernel.npy", np.full((6, 8), value))
        resuming(classifier, tmp_path, module=pretrained, module__path=path, random_state=seed).fit(
            X, y
        )

    assert epochs_run(lambda: fit(0.1), budget=1) == [1]
    assert [epochs_run(lambda: fit(0.2)), epochs_run(lambda: fit(0.1))] == [[1, 2], [2]]


CHANGES = {
    "frozen": lambda model: setattr(model.get_layer("hidden"), "trainable", False),
    "dropout": lambda model: setattr(model.get_layer("drop"), "rate", 0.5),
    "loss": lambda model: model.compile(model.optimizer, "categorical_focal_crossentropy"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_between_fits_starts_anew(change, tmp_path):
    def script(net, change):
        change(net.fit(X, y).module_)
        return net.partial_fit(X, y)

    script(resuming(classifier, tmp_path, module__dropout=0.1), id)
    expected = script(classifier(module__dropout=0.1), change)
    assert_same_weights(
        script(resuming(classifier, tmp_path, module__dropout=0.1), change), expected
    )


class FromFile(torch.utils.data.Dataset):
    def __init__(self, path, noise=0.0):
        self.path, self.noise = path, noise

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        noise = np.float32(np.random.default_rng().normal(0, self.noise))
        return np.load(self.path)[index] + noise, y[index]


@both_nets
def test_a_dataset_whose_files_changed_starts_anew(make, tmp_path):
    def fit(rows):
        np.save(tmp_path / "rows.npy", rows)
        return epochs_run(
            lambda: resuming(make, tmp_path).fit(FromFile(tmp_path / "rows.npy"), None)
        )

    other = X.copy()
    other[29, 0] += 1
    assert [fit(X), fit(other), fit(X)] == [[1, 2], [1, 2], []]


def test_a_dataset_with_noise_of_its_own_resumes(tmp_path):
    np.save(tmp_path / "rows.npy", X)
    net, dataset = resuming(classifier, tmp_path), FromFile(tmp_path / "rows.npy", noise=0.1)
    assert [
        epochs_run(lambda: net.fit(dataset), budget=1),
        epochs_run(lambda: net.fit(dataset)),
    ] == [[1], [2]]


def test_a_csv_log_has_all_epochs_after_resuming(tmp_path):
    for epochs in (3, 5, 5):
        extra = [keras.callbacks.CSVLogger(tmp_path / "log.csv")]
        net = resuming(classifier, tmp_path, extra, max_epochs=epochs).fit(X, y)
        log = pd.read_csv(tmp_path / "log.csv")
        assert log["epoch"].tolist() == list(range(epochs))
        np.testing.assert_allclose(log["loss"], net.history[:, "train_loss"])


def at_epoch_1(net):
    return len(net.history) == 1


def test_a_resumed_fit_loads_the_best_epoch_of_its_earlier_run(tmp_path):
    def net():
        best = Checkpoint(at_epoch_1, dirname=str(tmp_path / "best"), load_best=True)
        return resuming(classifier, tmp_path, [best], max_epochs=4)

    epochs_run(lambda: net().fit(X, y), budget=3)
    (tmp_path / "best/params.pt").write_bytes(b"another fit's")
    assert_same_weights(net().fit(X, y), classifier(max_epochs=1).fit(X, y))


@both_nets
def test_a_generator_of_the_users_goes_on_where_it_stood(make, tmp_path):
    def options():
        generator = torch.Generator().manual_seed(5)
        return {"iterator_train__generator": generator, "iterator_train__shuffle": True}

    epochs_run(lambda: resuming(make, tmp_path, **options()).fit(X, y), budget=1)
    net = resuming(make, tmp_path, **options())
    assert epochs_run(lambda: net.fit(X, y)) == [2]
    assert_same_weights(net, make(**options()).fit(X, y))


class Augmented(torch.utils.data.Dataset):
    """Flips a share of its rows, by a generator of its own."""

    def __init__(self, share, seed):
        self.share, self.rng = share, np.random.default_rng(seed)

    def __len__(self):
        return 400

    def __getitem__(self, index):
        row = X[index % 48]
        return (-row if self.rng.random() < self.share else row), y[index % 48]


def test_a_dataset_that_seldom_augments_resumes(tmp_path):
    def fit():
        resuming(classifier, tmp_path, batch_size=200).fit(Augmented(0.05, None))

    assert [epochs_run(fit, budget=1), epochs_run(fit)] == [[1], [2]]


@both_nets
def test_reading_a_dataset_for_its_hash_does_not_change_the_fit(make, tmp_path):
    expected = make(batch_size=200).fit(Augmented(0.5, 0), None)
    assert_same_weights(
        resuming(make, tmp_path, batch_size=200).fit(Augmented(0.5, 0), None), expected
    )
