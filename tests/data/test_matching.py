"""A dataset with a y or weights beside it, and the score of a dataset that has its own."""

import keras
import numpy as np
import pytest
import skorch.dataset
from checkpoints import epochs_run, resuming
from helpers import On, assert_same_weights, classification, classifier, regressor
from sklearn.metrics import accuracy_score, r2_score
from sklearn.model_selection import cross_val_score
from skorch.callbacks import EpochScoring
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


class Reshuffled(Batches):
    """Shuffles its index between epochs, and may draw noise from the same generator."""

    def __init__(self, *columns, noise=0.0):
        super().__init__(*columns)
        self.index = np.arange(44)
        self.noise = noise

    def __getitem__(self, index):
        x, *others = self.rows[self.index[8 * index : 8 * index + 8]]
        return x + np.random.normal(0, self.noise, x.shape), *others

    def on_epoch_end(self):
        np.random.shuffle(self.index)


class Refilling:
    def __iter__(self):
        x = np.empty_like(X[:4])
        target = np.empty_like(X[:4, 0])
        for start in range(0, 44, 4):
            x[:] = X[start : start + 4]
            target[:] = X[start : start + 4, 0]
            yield x, target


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
    assert_same_weights(net.fit(kind(X, LABELS), LABELS, WEIGHT), fitted, 1e-6)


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
        ("other rows on each pass", [Shuffling(X), LABELS]),
        ("other rows on each pass", [Shuffling(X, np.eye(3)[y]), LABELS]),
        ("another order than y", [Batches(X[::-1], np.eye(3)[y[::-1]]), LABELS]),
        ("another order than y", [Batches(X, LABELS), LABELS[::-1]]),
        ("y has 44 rows, but the dataset has more", [Endless(X, LABELS), LABELS]),
        ("other rows on each pass", [Shuffling(X, np.zeros(44, int)), LABELS]),
        ("y has 43 rows, but the dataset has more", [Items(X), LABELS[1:]]),
        ("requires y", [Items(X)]),
        ("requires y", [X]),
    ],
)
def test_rows_that_cannot_be_matched_are_not_scored(message, arguments, fitted):
    with pytest.raises(ValueError, match=message):
        fitted.score(*arguments)


@pytest.mark.parametrize("kind", [Items, Stream, Batches, loader, stream_loader])
@pytest.mark.parametrize("method", ["partial_fit", "evaluate"])
def test_a_y_that_contradicts_the_dataset_is_refused(kind, method):
    net = regressor(max_epochs=0).fit(X, X[:, 0])
    for other in (X[::-1, 0], X[:, 1], X[1:, 0], X[:, :2]):
        with pytest.raises(ValueError, match="Leave out y"):
            getattr(net, method)(kind(X, X[:, 0]), other)


class Noisy(Batches):
    def __getitem__(self, index):
        x = super().__getitem__(index)
        return x + np.random.normal(0, 1e-7, x.shape)


def sorting(items):
    return data.default_collate(sorted(items, key=lambda item: item[0][0]))


@pytest.mark.parametrize(
    "rows",
    [
        loader(X, collate_fn=np.stack),
        loader(X, LABELS, collate_fn=sorting),
        data.DataLoader(Items(X), batch_sampler=data.BatchSampler(range(44), 8, drop_last=False)),
        Noisy(X),
        *(kind(X, np.eye(3)[y]) for kind in (Items, Stream, Batches, loader)),
        *(kind(X, np.arange(44)) for kind in (Items, Stream, Batches)),
        *(kind(X, np.arange(44).astype(str)) for kind in (Items, Stream)),
        *(kind(X, LABELS, WEIGHT) for kind in (Items, Batches)),
    ],
)
def test_a_score_with_y_compares_the_prediction_with_y(rows, fitted):
    assert fitted.score(rows, LABELS) == accuracy_score(LABELS, fitted.predict(X))


@pytest.mark.parametrize("kind", [Items, loader])
def test_a_score_never_prefers_the_labels_of_an_unshuffled_dataset(kind, fitted):
    expected = accuracy_score(LABELS[::-1], fitted.predict(X))
    assert fitted.score(kind(X, LABELS), LABELS[::-1]) == expected


def test_rescaled_targets_show_whether_a_pydataset_has_shuffled():
    net = regressor(max_epochs=1).fit(X, X[:, 0])
    rows = Reshuffled(X, X[:, 0] / 10)
    assert net.score(rows, X[:, 0]) == pytest.approx(r2_score(X[:, 0], net.predict(X)), abs=1e-6)
    rows.index = rows.index[::-1]
    with pytest.raises(ValueError, match="another order"):
        net.score(rows, X[:, 0])


def test_a_score_with_y_hands_the_dataset_to_predict_and_reads_it_once(fitted, monkeypatch):
    read = []

    class Counted(Items):
        def __getitem__(self, index):
            read.append(index)
            return super().__getitem__(index)

    predict = fitted.predict
    monkeypatch.setattr(fitted, "predict", lambda rows: predict(rows)[: len(rows)])
    fitted.score(Counted(X, LABELS), LABELS)
    assert read == list(range(44))


@pytest.mark.parametrize("kind", [Items, drawing])
@pytest.mark.parametrize(
    ("own", "given"),
    [(np.eye(3)[y], y), (y, np.eye(3)[y]), (2 - y, LABELS), (LABELS, y)],
)
def test_a_fit_keeps_the_labels_of_a_dataset_that_recodes_y(kind, own, given):
    net = classifier(max_epochs=1).fit(kind(X, own), given)
    assert_same_weights(net, classifier(max_epochs=1).fit(kind(X, own)))


@pytest.mark.parametrize("kind", [Items, Batches, loader])
@pytest.mark.parametrize(
    ("own", "given"), [(np.eye(3)[y], y + 1), (y, np.eye(3)[y]), (y, LABELS), (LABELS, y)]
)
def test_a_net_is_scored_in_the_coding_that_it_has_learnt_from_a_dataset(kind, own, given):
    net = classifier(max_epochs=1).fit(kind(X, own), given)
    expected = accuracy_score(y, net.predict_proba(X).argmax(axis=1), sample_weight=WEIGHT)
    assert net.score(kind(X, own), given, WEIGHT) == pytest.approx(expected)


def test_a_y_of_whole_numbers_on_another_scale_is_refused():
    with pytest.raises(ValueError, match="Leave out y"):
        regressor().fit(Items(X, y - 1.0), y + 40.0)


@pytest.mark.parametrize("given", [y + 1, 2 - y, np.eye(3)[2 - y], LABELS[::-1], y % 2])
def test_other_labels_are_not_taken_for_a_recoding(given):
    with pytest.raises(ValueError, match="Leave out y"):
        classifier().fit(Items(X, y), given)


@pytest.mark.parametrize("arguments", [(X, LABELS), (Items(X, LABELS), None)])
@pytest.mark.parametrize("weight", [1, 2.0])
def test_one_weight_for_all_rows_has_no_effect(arguments, weight):
    net = classifier(max_epochs=1).fit(*arguments, weight)
    assert_same_weights(net, classifier(max_epochs=1).fit(*arguments), 1e-6)
    assert net.score(*arguments, weight) == pytest.approx(net.score(*arguments))


def test_the_same_y_beside_a_labelled_dataset_serves_the_splitter():
    split = skorch.dataset.ValidSplit(4, stratified=True)
    net = classifier(train_split=split, **ORDERED).fit(Items(X, y), y)
    assert_same_weights(net, classifier(train_split=split, **ORDERED).fit(X, y), 1e-6)


def test_a_dataset_that_reorders_itself_is_scored_only_with_its_own_labels(fitted):
    shuffled = Reshuffled(X, LABELS)
    shuffled.index = shuffled.index[::-1]
    assert fitted.score(shuffled, LABELS) == fitted.score(X, LABELS)
    assert fitted.score(loader(X, shuffle=True), LABELS) == fitted.score(X, LABELS)
    with pytest.raises(ValueError, match="another order"):
        fitted.score(shuffled, LABELS, WEIGHT)
    with pytest.raises(ValueError, match="Leave out y"):
        fitted.score(drawing(X, LABELS), np.where(y == 0, "dog", LABELS))


def test_a_cached_callback_scores_the_batches_of_the_epoch():
    scorers = [EpochScoring(scoring, on_train=True, name=str(scoring)) for scoring in (None, "r2")]
    net = regressor(callbacks=scorers).fit(Items(X, X[:, 0]))
    assert net.history[:, "None"] == pytest.approx(net.history[:, "r2"])


def test_a_scorer_that_would_get_no_y_is_refused_before_training():
    net = classifier(use_caching=False, train_split=0.25)
    with pytest.raises(ValueError, match="valid_acc needs y"):
        net.fit(Items(X), y)
    assert not net.initialized_


def test_a_loader_does_not_turn_skorchs_placeholders_into_targets(fitted):
    unlabelled = data.DataLoader(skorch.dataset.Dataset(X), 8)
    for call in (regressor().fit, fitted.score, lambda rows: regressor().fit(X, y, X_val=rows)):
        with pytest.raises(ValueError, match="requires y"):
            call(unlabelled)


def test_a_loader_may_make_targets_for_a_dataset_that_has_no_y():
    def with_target(items):
        x, _ = data.default_collate(items)
        return x, x[:, :2]

    rows = data.DataLoader(skorch.dataset.Dataset(X), 8, collate_fn=with_target)
    assert_same_weights(regressor().fit(rows), regressor(**ORDERED).fit(X, X[:, :2]), 1e-6)


def test_a_change_in_place_does_not_reach_the_users_arrays():
    def edit(net, batch, **kwargs):
        batch[0].mul_(0.5)
        batch[1][:] += 1

    features = X.astype("float32")
    targets = features[:, 0].copy()
    net = regressor(callbacks=[On("on_batch_begin", edit)], **ORDERED)
    net.fit(Batches(features, targets), X_val=[(features, targets)])
    np.testing.assert_array_equal(features, X.astype("float32"))
    np.testing.assert_array_equal(targets, features[:, 0])
    assert_same_weights(net, regressor(**ORDERED).fit(features / 2, targets + 1), 1e-6)


def test_a_source_may_fill_the_same_arrays_again():
    params = {"gradient_accumulation_steps": 2, "batch_size": 4, **ORDERED}
    net = regressor(**params).fit(Refilling())
    assert_same_weights(net, regressor(**params).fit(X, X[:, 0]), 1e-6)
    assert net.score(Refilling()) == pytest.approx(r2_score(X[:, 0], net.predict(X)), rel=1e-5)


@pytest.mark.parametrize("rows", [X, Items(X)])
@pytest.mark.parametrize("method", ["partial_fit", "evaluate", "score"])
def test_a_batch_size_is_not_taken_for_a_weight(rows, method):
    net = classifier(max_epochs=0).fit(X, y)
    with pytest.raises(ValueError, match="batch_size"):
        getattr(net, method)(rows, y, sample_weight=32)


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_resumed_pydataset_shuffles_as_in_an_unbroken_fit(noise, tmp_path):
    def fit(net):
        return net.fit(Reshuffled(X, y, noise=noise), X_val=Reshuffled(X, y, noise=noise))

    net = resuming(classifier, tmp_path, max_epochs=4)
    assert epochs_run(lambda: fit(net), budget=2) == [1, 2]
    assert epochs_run(lambda: fit(net)) == [3, 4]
    assert_same_weights(net, fit(classifier(max_epochs=4)))


def test_resuming_is_refused_if_a_pydataset_shuffles_in_another_way(tmp_path):
    drawing_too = On("on_epoch_begin", lambda net, **kwargs: np.random.random())
    net = resuming(classifier, tmp_path, [drawing_too], max_epochs=3)
    epochs_run(lambda: net.fit(Reshuffled(X, y)), budget=2)
    with pytest.raises(ValueError, match="not as the earlier run left them"):
        net.fit(Reshuffled(X, y))
