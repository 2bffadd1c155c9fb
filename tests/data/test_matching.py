"""A dataset with a y or weights beside it, and the score of a dataset that has its own."""

import keras
import numpy as np
import pytest
import skorch.dataset
from helpers import assert_same_weights, classification, classifier, regressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import cross_val_score
from torch.utils import data

X, y = classification(44)
LABELS = np.array(["cat", "dog", "eel"])[y]
WEIGHT = np.linspace(0.5, 2, 44)
ORDERED = {"iterator_train__shuffle": False}


class Items(data.Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        item = tuple(column[index] for column in self.columns)
        return item if len(item) > 1 else item[0]


class Stream(data.IterableDataset):
    def __init__(self, *columns):
        self.rows = Items(*columns)

    def order(self):
        return range(len(self.rows))

    def __iter__(self):
        return (self.rows[index] for index in self.order())


class Shuffling(Stream):
    def order(self):
        return np.random.permutation(len(self.rows))


class Endless(Stream):
    def order(self):
        while True:
            yield 0


class Batches(keras.utils.PyDataset):
    def __init__(self, *columns):
        super().__init__()
        self.rows = Items(*columns)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.rows[8 * index : 8 * index + 8]


def loader(*columns, **options):
    return data.DataLoader(Items(*columns), batch_size=8, **options)


def stream_loader(*columns):
    return data.DataLoader(Stream(*columns), batch_size=8)


def with_placeholders(X):
    return Items(X, np.zeros(len(X), int))


def drawing(*columns):
    return loader(*columns, sampler=data.SubsetRandomSampler(range(44)))


@pytest.fixture(scope="module")
def fitted():
    valid = {"X_val": X[::-1], "y_val": LABELS[::-1], "sample_weight_val": WEIGHT}
    return classifier(class_weight="balanced", **ORDERED).fit(X, LABELS, WEIGHT, **valid)


@pytest.mark.parametrize(
    "kind",
    [Items, skorch.dataset.Dataset, with_placeholders, Stream, Batches, loader, stream_loader],
)
def test_an_unlabelled_dataset_with_a_y_equals_arrays(kind, fitted):
    valid = {"X_val": kind(X[::-1].copy()), "y_val": LABELS[::-1], "sample_weight_val": WEIGHT}
    net = classifier(class_weight="balanced", **ORDERED)
    net.fit(kind(X), LABELS.tolist(), WEIGHT, **valid)
    assert_same_weights(net, fitted, 1e-6)
    for key in ("valid_loss", "valid_acc"):
        np.testing.assert_allclose(net.history[:, key], fitted.history[:, key], atol=1e-6)
    assert net.evaluate(kind(X), LABELS) == pytest.approx(fitted.evaluate(X, LABELS))
    assert net.score(kind(X), LABELS, WEIGHT) == pytest.approx(fitted.score(X, LABELS, WEIGHT))


@pytest.mark.parametrize(("kind", "split"), [(Items, 0.25), (Batches, None)])
def test_y_follows_rows_that_the_net_shuffles_and_splits(kind, split):
    net = classifier(train_split=split).partial_fit(kind(X), LABELS)
    assert_same_weights(net, classifier(train_split=split).fit(kind(X, LABELS)))


@pytest.mark.parametrize("kind", [Items, Stream, Batches, loader])
def test_a_labelled_dataset_takes_weights_and_keeps_its_labels(kind, fitted):
    net = classifier(class_weight="balanced", **ORDERED)
    assert_same_weights(net.fit(kind(X, LABELS), y[::-1], WEIGHT), fitted, 1e-6)


@pytest.mark.parametrize("kind", [Items, Stream, Shuffling, Batches, loader, drawing])
def test_a_labelled_dataset_is_scored_with_its_weights(kind, fitted):
    predicted = fitted.predict(X)
    assert fitted.score(kind(X, LABELS)) == accuracy_score(LABELS, predicted)
    assert fitted.score(kind(X, LABELS), LABELS) == accuracy_score(LABELS, predicted)
    weighted = accuracy_score(LABELS, predicted, sample_weight=WEIGHT)
    assert fitted.score(kind(X, LABELS, WEIGHT)) == pytest.approx(weighted)


def test_a_regressor_scores_a_dataset_through_the_options_of_its_iterator():
    def doubled(items):
        x, *others = data.default_collate(items)
        return 2 * x, *others

    net = regressor().fit(X, X[:, :2])
    expected = r2_score(X[:, :2], net.predict(2 * X), sample_weight=WEIGHT)
    net.set_params(iterator_valid__collate_fn=doubled)
    assert net.score(Items(X, X[:, :2], WEIGHT)) == pytest.approx(expected)


@pytest.mark.parametrize("given", [(), (y,)])
def test_a_labelled_dataset_is_cross_validated(given):
    folds = [(np.arange(24), np.arange(24, 44))]
    scores = cross_val_score(classifier(**ORDERED), Items(X, y), *given, cv=folds)
    assert scores == cross_val_score(classifier(**ORDERED), X, y, cv=folds)


def test_the_items_of_a_split_dataset_are_not_taken_for_batches():
    with pytest.raises(ValueError, match="dataset="):
        cross_val_score(regressor(), Items(X, X[:, :1]), cv=2, error_score="raise")


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("y cannot be matched to a DataLoader that shuffles", [loader(X, shuffle=True), y]),
        ("sample_weight cannot be matched to a DataLoader", [drawing(X, y), None, WEIGHT]),
        ("collate_fn may reorder", [loader(X, collate_fn=np.stack), y]),
        ("other rows on each pass", [Shuffling(X), y]),
        ("y has 43 rows, but the dataset has more", [Items(X), y[1:]]),
        ("y has 44 rows, but the dataset has 43", [Stream(X[1:]), y]),
        ("y has 44 rows, but the dataset has more", [Endless(X), y]),
        ("sample_weight has 43 rows", [Items(X, y), None, WEIGHT[1:]]),
        ("weights of its own", [Items(X, y, WEIGHT), None, WEIGHT]),
        ("requires y", [Items(X)]),
    ],
)
def test_rows_that_cannot_be_matched_are_refused(message, arguments):
    with pytest.raises(ValueError, match=message):
        classifier().fit(*arguments)


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("other rows on each pass", [drawing(X), LABELS]),
        ("other rows on each pass", [Shuffling(X, np.zeros(44, int)), LABELS]),
        ("y has 43 rows, but the dataset has 44", [Items(X), LABELS[1:]]),
        ("requires y", [Items(X)]),
        ("requires y", [X]),
    ],
)
def test_rows_that_cannot_be_matched_are_not_scored(message, arguments, fitted):
    with pytest.raises(ValueError, match=message):
        fitted.score(*arguments)
