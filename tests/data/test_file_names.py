"""X names the rows, and the net's `dataset` reads them. Each fit is compared to one on arrays."""

import pickle
import weakref
from pathlib import Path

from skorch_keras_accel import KerasNet, KerasTransformer

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skorch.dataset
import torch
from checkpoints import epochs_run, resuming
from helpers import QUIET, assert_same_weights, classification, classifier, linear_mlp, regressor
from keras import layers
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import EpochScoring

X, y = classification(48)
LABELS = np.array(["cat", "dog", "eel"])[y]
WEIGHT = np.linspace(0.5, 2, 48)
# A loader shuffles with other random numbers than a fit on arrays does.
ORDERED = {"iterator_train__shuffle": False}


class Files(torch.utils.data.Dataset):
    def __init__(self, names, labels=None, scale=1.0):
        self.names = list(names["path"]) if hasattr(names, "columns") else names
        self.labels = labels
        self.scale = scale

    def __len__(self):
        return len(self.names)

    def read(self, index):
        return np.load(self.names[index]) * self.scale

    def __getitem__(self, index):
        return self.read(index), 0 if self.labels is None else self.labels[index]


class Loading(skorch.dataset.Dataset):
    def transform(self, name, label):
        return super().transform(np.load(name), label)


class FeaturesOnly(Files):
    def __getitem__(self, index):
        return self.read(index)


class FileBatches(keras.utils.PyDataset):
    def __init__(self, names, labels=None, order=np.arange, n_batches=None):
        super().__init__()
        self.rows = Files(names, labels)
        self.index = order(len(names))
        self.n_batches = n_batches or -(-len(names) // 8)

    def __len__(self):
        return self.n_batches

    def __getitem__(self, index):
        items = [self.rows[row] for row in self.index[8 * index : 8 * index + 8]]
        return tuple(map(np.array, zip(*items, strict=True)))


class FileStream(torch.utils.data.IterableDataset):
    def __init__(self, names, labels=None):
        self.rows = Files(names, labels)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    paths = [str(folder / f"{index}.npy") for index in range(len(X))]
    for path, row in zip(paths, X, strict=True):
        np.save(path, row)
    return np.array(paths)


@pytest.fixture(scope="module")
def on_arrays():
    return classifier(**ORDERED).fit(X, LABELS)


def reversed_index(values):
    return pd.Series(values, index=range(len(values))[::-1])


@pytest.mark.parametrize(
    ("dataset", "container"),
    [
        (Files, np.ndarray.tolist),
        (Files, lambda names: [Path(name) for name in names]),
        (Files, reversed_index),
        (Files, pl.Series),
        (Files, lambda names: pd.DataFrame({"size": y, "path": [Path(name) for name in names]})),
        (Files, lambda names: pl.DataFrame({"size": y, "path": names})),
        (Loading, np.ndarray.tolist),
        (Loading, reversed_index),
        (FeaturesOnly, np.asarray),
        (FileBatches, np.asarray),
        (FileStream, np.ndarray.tolist),
    ],
)
def test_names_train_and_predict_like_the_rows_they_name(names, on_arrays, dataset, container):
    given = container(names)
    labels = reversed_index(LABELS) if isinstance(given, pd.Series) else LABELS.tolist()
    net = classifier(dataset=dataset, **ORDERED).fit(given, labels)
    assert_same_weights(net, on_arrays, 1e-6)
    np.testing.assert_allclose(net.predict_proba(given), on_arrays.predict_proba(X), atol=1e-6)
    assert net.score(given, labels) == accuracy_score(LABELS, on_arrays.predict(X))


def test_row_numbers_are_names_too(names, on_arrays):
    net = classifier(dataset=lambda rows, y: Files(names[rows], y), **ORDERED)
    assert_same_weights(net.fit(np.arange(48), LABELS), on_arrays, 1e-6)


@pytest.mark.parametrize("validation", ["split", "X_val"])
def test_weights_validation_and_options_apply_as_to_arrays(names, validation):
    def fitted(rows, **params):
        uncached = EpochScoring("f1_macro", name="f1", use_caching=False)
        net = classifier(class_weight="balanced", callbacks=[uncached], **ORDERED, **params)
        if validation == "split":
            return net.set_params(train_split=0.25).fit(rows, LABELS, WEIGHT)
        valid = {"X_val": rows[36:], "y_val": LABELS[36:], "sample_weight_val": WEIGHT[36:]}
        return net.fit(rows[:36], LABELS[:36], WEIGHT[:36], **valid)

    given = names.tolist()
    net = fitted(given, dataset=Files, dataset__scale=2.0)
    expected = fitted(2 * X)
    assert_same_weights(net, expected, 1e-6)
    for key in ("valid_loss", "valid_acc", "f1"):
        np.testing.assert_allclose(net.history[:, key], expected.history[:, key], atol=1e-6)
    by_arrays = expected.evaluate(2 * X, LABELS, WEIGHT)
    assert net.evaluate(given, LABELS, WEIGHT) == pytest.approx(by_arrays)
    by_sklearn = accuracy_score(LABELS, expected.predict(2 * X), sample_weight=WEIGHT)
    assert net.score(given, LABELS, WEIGHT) == pytest.approx(by_sklearn)


def test_a_custom_dataset_of_numbers_takes_weights():
    net = classifier(dataset=lambda X, y: skorch.dataset.Dataset(X / 2, y), **ORDERED)
    expected = classifier(**ORDERED).fit(X / 2, LABELS, WEIGHT)
    assert_same_weights(net.fit(X, LABELS, WEIGHT), expected, 1e-6)


def test_a_dataset_that_transforms_y_is_refused(names):
    with pytest.raises(ValueError, match="TransformedTargetRegressor"):
        regressor(dataset=lambda names, y: Files(names, y / 10)).fit(names, X[:, 0])
    with pytest.raises(ValueError, match="other targets than y"):
        classifier(dataset=lambda names, y: FileBatches(names, np.minimum(y, 1))).fit(names, y)


def test_a_dataset_may_augment_its_rows_and_their_targets(names):
    class Noisy(Files):
        def __getitem__(self, index):
            x, target = super().__getitem__(index)
            noise = np.random.default_rng().normal(0, 1e-3)
            return x + noise, target + noise

    net = regressor(dataset=Noisy, **ORDERED).fit(names, X[:, 0], WEIGHT)
    expected = regressor(**ORDERED).fit(X, X[:, 0], WEIGHT)
    np.testing.assert_allclose(net.predict(names), expected.predict(X), atol=0.1)


def test_y_may_name_the_targets(names):
    class Pairs(Files):
        def __getitem__(self, index):
            return self.read(index), 0 if self.labels is None else np.load(self.labels[index])

    net = regressor(dataset=Pairs, **ORDERED).fit(names, names[::-1])
    expected = regressor(**ORDERED).fit(X, X[::-1])
    assert net.score(names, names[::-1]) == pytest.approx(r2_score(X[::-1], expected.predict(X)))


def test_an_autoencoder_needs_no_y(names):
    def build(input_shape):
        return keras.Sequential([keras.Input(input_shape), layers.Dense(6)])

    found = KerasTransformer(build, dataset=Files, **QUIET, **ORDERED).fit_transform(names)
    expected = KerasTransformer(build, **QUIET, **ORDERED).fit_transform(X)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_files_are_read_once_an_epoch_and_not_kept(names):
    alive = weakref.WeakValueDictionary()
    n_alive = []

    class Counting(Files):
        def read(self, index):
            row = super().read(index)
            alive[len(n_alive)] = row
            n_alive.append(len(alive))
            return row

    many = np.tile(names, 5)
    labels = np.tile(LABELS, 5)
    net = classifier(dataset=Counting, class_weight="balanced", train_split=0.2, max_epochs=1)
    net.fit(many, labels, np.tile(WEIGHT, 5))
    assert 240 <= len(n_alive) <= 240 + 8 * 8 + 32
    assert max(n_alive) <= 3 * 8

    n_alive.clear()
    net.score(many, labels)
    assert 240 <= len(n_alive) <= 240 + 2 * 8 + 32


def test_a_search_splits_the_names_and_its_result_can_be_stored(names, tmp_path):
    def searched(rows, labels, **params):
        net = classifier(**ORDERED, **params)
        return GridSearchCV(net, {"lr": [0.01, 0.1]}, cv=2, error_score="raise").fit(rows, labels)

    search = searched(pd.Series(names), pd.Series(LABELS), dataset=Files)
    expected = searched(X, LABELS)
    scores = [fitted.cv_results_["mean_test_score"] for fitted in (search, expected)]
    np.testing.assert_array_equal(*scores)

    stored = pickle.dumps(search.best_estimator_)
    assert names[0].encode() not in stored
    search.best_estimator_.save_state(tmp_path / "net.safetensors")
    loaded = classifier(dataset=Files)
    loaded.load_state(tmp_path / "net.safetensors")
    for net in (pickle.loads(stored), loaded):
        np.testing.assert_array_equal(net.predict(names), expected.predict(X))


def test_a_checkpoint_is_resumed_for_the_same_names_labels_and_contents(names, tmp_path):
    valid = [str(tmp_path / "valid.npy")] * 2
    np.save(valid[0], X[0])

    def epochs(rows, labels):
        net = resuming(classifier, tmp_path / "runs", dataset=Files, max_epochs=1)
        return epochs_run(lambda: net.fit(rows, labels, X_val=valid, y_val=y[:2]))

    assert [epochs(names, y), epochs(names, y)] == [[1], []]
    assert [epochs(names[::-1], y), epochs(names, y[::-1])] == [[1], [1]]
    np.save(valid[0], X[1])
    assert epochs(names, y) == [1]


@pytest.mark.parametrize(
    "container",
    [
        np.asarray,
        np.ndarray.tolist,
        pd.Series,
        lambda names: [Path(name) for name in names],
        lambda names: pd.DataFrame({"path": names}),
        lambda names: pd.DataFrame({"path": [Path(name) for name in names]}),
    ],
)
def test_names_without_a_dataset_are_told_of_it(names, container):
    with pytest.raises(ValueError, match="dataset="):
        classifier().fit(container(names), y)


def test_what_cannot_be_read_or_matched_is_refused(names):
    net = classifier(dataset=Files, max_epochs=0).fit(names, y)
    with pytest.raises(ValueError, match="X is one name"):
        net.predict(str(names[0]))
    with pytest.raises(ValueError, match="X has 48 rows, but y has 47"):
        net.fit(names, y[1:])
    with pytest.raises(ValueError, match="requires y"):
        regressor(dataset=Files).fit(names)
    with pytest.raises(ValueError, match="X_val needs y_val"):
        KerasNet(linear_mlp, "mse", dataset=Files).fit(names, X[:, :1], X_val=names)
    with pytest.raises(ValueError, match="NaN"):
        regressor(dataset=Files).fit(names, np.r_[X[1:, 0], np.nan])


@pytest.mark.parametrize(
    "order", [np.random.permutation, lambda n: np.random.default_rng(0).permutation(n)]
)
def test_batches_in_another_order_train_and_score_but_match_nothing_else(names, order):
    net = classifier(dataset=FileBatches, dataset__order=order).fit(names, LABELS)
    assert net.score(names, LABELS) == accuracy_score(
        LABELS, net.predict(torch.utils.data.DataLoader(X, 8))
    )
    with pytest.raises(ValueError, match="so predictions cannot be matched"):
        net.predict(names)
    with pytest.raises(ValueError, match="so sample_weight cannot be matched"):
        net.fit(names, LABELS, WEIGHT)


def test_a_dataset_that_sorts_its_names_is_refused(names):
    with pytest.raises(ValueError, match="so y cannot be matched"):
        classifier(dataset=lambda names, y: FeaturesOnly(sorted(names))).fit(names, y)


def test_a_dataset_that_drops_rows_neither_predicts_nor_scores(names):
    net = classifier(dataset=FileBatches, dataset__n_batches=5).fit(names, y)
    for call in (lambda: net.predict(names), lambda: net.score(names, y)):
        with pytest.raises(ValueError, match="48 names, but dataset gives 40 rows"):
            call()


@pytest.mark.parametrize("dataset", [Files, FileBatches, FileStream])
def test_without_y_the_placeholders_of_a_dataset_are_no_targets(names, dataset):
    with pytest.raises(ValueError, match="The loss needs targets"):
        KerasNet(linear_mlp, "mse", module__n_outputs=1, dataset=dataset, **QUIET).fit(names)


def test_without_y_a_dataset_may_read_the_targets_too(names):
    def labelled(given, _):
        return Files(given, X[[names.tolist().index(name) for name in given], :1])

    net = KerasNet(linear_mlp, "mse", dataset=labelled, **QUIET, **ORDERED).fit(names)
    expected = KerasNet(linear_mlp, "mse", **QUIET, **ORDERED).fit(X, X[:, :1])
    assert_same_weights(net, expected, 1e-6)
