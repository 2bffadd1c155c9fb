"""Every kind of X gives the result of the float32 array."""

from skorch_keras_accel import KerasClassifier, KerasNet

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import skorch
import torch
from helpers import (
    QUIET,
    On,
    assert_same_weights,
    classification,
    classifier,
    peak_memory,
    regressor,
)
from hypothesis import given
from hypothesis import strategies as st
from keras import layers
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from skorch.helper import SliceDict, predefined_split
from torch.utils import data

X, y = classification(44)
X = np.abs(X * 2).round()  # Exact in every dtype.
LABELS = np.array(["a", "b", "c"])[y]
NAMES = list("uvwxyz")


def frame(dtype):
    return pd.DataFrame(X, columns=NAMES).astype(dtype)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    **{
        name: X.astype(name) for name in ("f2", "f8", "g", ">f4", "i1", "i8", "u1", "u2", "u8", "O")
    },
    "fortran": np.asfortranarray(X),
    "strided": np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "read-only": read_only(X),
    "list": X.tolist(),
    "tensor": torch.tensor(X, requires_grad=True),
    "bfloat16": torch.tensor(X, dtype=torch.bfloat16),
    **{f"pandas {name}": frame(name) for name in ("f8", "Int64", "Float64", "int64[pyarrow]", "O")},
    "pandas mixed": frame({"u": "Int8", "v": "double[pyarrow]", "w": "u1"}),
    "pandas sparse": frame(pd.SparseDtype("f4", 0)),
    "pandas index": pd.DataFrame(X, index=np.arange(44)[::-1]),
    "polars": pl.DataFrame(X, schema=NAMES).cast({"u": pl.Int16}),
    **{name: getattr(sparse, name)(X) for name in ("csr_array", "csc_matrix", "coo_array")},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_same_result_as_the_float32_array(form):
    net, expected = (classifier(train_split=0.25).fit(data, y) for data in (form, X))
    assert_same_weights(net, expected)
    np.testing.assert_array_equal(net.predict_proba(form), expected.predict_proba(X))


@given(n=st.integers(1, 44), size=st.integers(1, 50), drop=st.booleans(), block=st.integers(1, 300))
def test_an_epoch_holds_each_row_once_with_its_label_and_weight(n, size, drop, block):
    rows, seen = np.arange(n, dtype="float32"), []
    drop = drop and size <= n
    record = On("on_batch_begin", lambda _, batch, **__: seen.append(batch))
    net = regressor(
        batch_size=size, max_epochs=1, iterator_train__drop_last=drop, callbacks=[record]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("skorch_keras_accel._data.loading.BLOCK_VALUES", block)
        net.fit(rows[:, None], rows, rows + 1)
    sizes = [size] * (n // size) + ([n % size] if n % size and not drop else [])
    assert [len(batch[1]) for batch in seen] == sizes
    order = np.concatenate([batch[1] for batch in seen])
    assert len(set(order)) == sum(sizes)
    np.testing.assert_array_equal(torch.cat([batch[0] for batch in seen]).cpu()[:, 0], order)
    weights = torch.cat([batch.weight for batch in seen]).cpu()
    np.testing.assert_allclose(weights, (order + 1) / (rows + 1).mean(), rtol=1e-6)


def test_a_memmap_is_never_copied_whole(tmp_path):
    shape = (40_000, 500)
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float64", shape).flush()
    X, y = np.load(tmp_path / "x.npy", mmap_mode="r"), np.arange(shape[0]) % 2
    net = classifier(batch_size=512, max_epochs=1, train_split=0.2)
    net.fit(X[:12_000], y[:12_000])  # The first traced fit of a process imports more of torch.
    assert peak_memory(lambda: net.fit(X, y).predict(X)) < X.nbytes / 8


def test_tfidf_is_made_dense_a_little_at_a_time():
    texts = [f"w{i} w{i + 1} {'spam' if i % 2 else 'ham'}" for i in range(6000)]
    y = np.arange(6000) % 2
    pipe = make_pipeline(TfidfVectorizer(), classifier(batch_size=128, lr=0.05))
    assert peak_memory(lambda: pipe.fit(texts, y)) < 6000 * 6000 * 4 / 5
    assert pipe.score(texts, y) > 0.99


def test_images():
    def cnn(input_shape, n_outputs):
        stack = [layers.Conv2D(4, 2), layers.Flatten(), layers.Dense(n_outputs)]
        return keras.Sequential([keras.Input(input_shape), *stack])

    images = X.reshape(-1, 2, 3, 1).astype("uint8")
    assert classifier(cnn, lr=0.03, max_epochs=10).fit(images, y).score(images, y) > 0.8


def test_sequences_may_have_another_length_if_the_model_allows():
    stack = [layers.GlobalAveragePooling1D(), layers.Dense(3)]
    net = classifier(keras.Sequential([keras.Input((None, 2)), *stack])).fit(X.reshape(-1, 3, 2), y)
    doubled = np.tile(X.reshape(-1, 3, 2), (1, 2, 1))
    np.testing.assert_allclose(
        net.predict_proba(doubled), net.predict_proba(doubled[:, :3]), atol=1e-6
    )


@pytest.mark.parametrize(
    "convert", [np.asarray, pd.DataFrame, lambda a: pd.DataFrame(a, dtype="Int64")]
)
def test_token_ids_stay_integers(convert):
    class LastBit(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = layers.Embedding(2, 2)

        def call(self, ids):
            return self.table(ids[:, 0] % 2)

    ids = 2**24 + 1 + np.arange(40)[:, None]  # float32 has no odd numbers here.
    net = classifier(LastBit, lr=0.1).fit(convert(ids), ids[:, 0] % 2)
    assert net.score(convert(ids), ids[:, 0] % 2) == 1


class Items(data.Dataset):
    def __init__(self, *columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns[0])

    def __getitem__(self, index):
        return tuple(column[index] for column in self.columns)


class Stream(data.IterableDataset):
    def __init__(self, *columns):
        self.columns = columns

    def __iter__(self):
        return zip(*self.columns, strict=True)


class Batches(keras.utils.PyDataset):
    def __init__(self, *columns):
        super().__init__()
        self.columns, self.epochs = columns, 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return tuple(column[8 * index : 8 * index + 8] for column in self.columns)

    def on_epoch_end(self):
        self.epochs += 1


def loader(*columns):
    return data.DataLoader(Items(*columns), batch_size=8)


@pytest.mark.parametrize("kind", [Items, Stream, Batches, loader])
@pytest.mark.parametrize("weighted", [False, True])
def test_datasets_equal_arrays(kind, weighted):
    columns = (X, LABELS.tolist() if kind is not Batches else LABELS, np.arange(44.0))[
        : 2 + weighted
    ]
    params = {"iterator_train__shuffle": False, "max_epochs": 4, "class_weight": {"a": 2}}
    net = classifier(**params).fit(kind(*columns), X_val=kind(*columns))
    valid = dict(zip(["X_val", "y_val", "sample_weight_val"], columns, strict=False))
    expected = classifier(**params).fit(*columns, **valid)
    assert net.engine_ == "traced"
    assert_same_weights(net, expected, 1e-6)
    for key in ("valid_loss", "valid_acc"):
        np.testing.assert_allclose(net.history[:, key], expected.history[:, key], atol=1e-6)
    np.testing.assert_array_equal(net.predict(kind(X)), expected.predict(X))


def test_a_pydataset_hears_of_each_training_epoch_and_of_nothing_else():
    batches = Batches(X, y)
    classifier(max_epochs=3).fit(batches).predict(batches)
    assert batches.epochs == 3


def test_weights_from_an_overridden_get_iterator_count():
    weight = np.linspace(0, 2, 44)

    class Net(KerasClassifier):
        def get_iterator(self, dataset, training=False):
            return loader(X, y, weight)

    expected = classifier(iterator_train__shuffle=False).fit(X, y, weight)
    assert_same_weights(Net(**expected.get_params()).fit(X, y), expected, 1e-6)


def test_get_loss_encodes_the_users_labels():
    net = classifier().fit(X, LABELS)
    expected = log_loss(LABELS, net.predict_proba(X))
    assert net.get_loss(net.forward(X), LABELS).item() == pytest.approx(expected, rel=1e-5)


def test_a_map_dataset_can_be_split():
    net = classifier(train_split=0.25).fit(data.TensorDataset(torch.tensor(X), torch.tensor(y)))
    assert sum(net.history[-1, "batches", :, "valid_batch_size"]) == 11
    with pytest.raises(ValueError, match="X_val"):
        classifier(train_split=0.25).fit(Stream(X, y))


def test_skorchs_dataset_iterator_and_split_parameters():
    class Halved(skorch.dataset.Dataset):
        def transform(self, X, y):
            return super().transform(X / 2, y)

    ordered = {"iterator_train__shuffle": False}
    expected = classifier(**ordered).fit(X / 2, LABELS, X_val=X / 2, y_val=LABELS)
    net = classifier(dataset=Halved, train_split=predefined_split(Halved(X, LABELS)), **ordered)
    assert_same_weights(net.fit(X, LABELS), expected)
    assert net.history[:, "valid_loss"] == expected.history[:, "valid_loss"]
    np.testing.assert_array_equal(net.predict_proba(X), expected.predict_proba(X / 2))
    sampled = classifier(iterator_train__sampler=range(44)).fit(sparse.csr_array(X / 2), LABELS)
    assert_same_weights(sampled, expected)


class TestSeveralInputs:
    COLUMNS = {"size": X[:, 0], "kind": (X[:, 1] > 2).astype(int), "other": X[:, 2]}  # noqa: RUF012

    @staticmethod
    def build(n_outputs, as_dict=False):
        size, other = keras.Input((1,), name="size"), keras.Input((1,), name="other")
        kind = keras.Input((), dtype="int32", name="kind")
        joined = layers.Concatenate()([size, layers.Embedding(2, 3)(kind), 2 * other])
        inputs = {"size": size, "kind": kind, "other": other} if as_dict else [size, kind, other]
        return keras.Model(inputs, layers.Dense(n_outputs, "softmax")(joined))

    @pytest.mark.parametrize("as_dict", [False, True])
    @pytest.mark.parametrize(
        "convert",
        [dict, pd.DataFrame, pl.DataFrame, lambda d: pd.DataFrame(d).to_records(index=False)],
    )
    def test_inputs_are_matched_by_name(self, convert, as_dict):
        given = convert(dict(reversed(self.COLUMNS.items())))
        net = classifier(self.build, module__as_dict=as_dict, max_epochs=4).fit(given, y)
        assert net.engine_ == "traced"
        named = {name: column.reshape(-1, 1) for name, column in self.COLUMNS.items()}
        expected = net.module_.predict(named if as_dict else list(named.values()), verbose=0)
        np.testing.assert_allclose(net.predict_proba(given), expected, atol=1e-6)

    @pytest.mark.parametrize("convert", [pd.DataFrame, lambda columns: SliceDict(**columns)])
    def test_cross_validation(self, convert):
        net = classifier(self.build, lr=0.05, max_epochs=20)
        assert cross_val_score(net, convert(self.COLUMNS), y, cv=2).mean() > 0.7

    def test_a_build_function_gets_a_dict_of_shapes(self):
        def build(input_shape):
            assert input_shape == {"a": (2,), "b": (4,)}
            inputs = {name: keras.Input(shape, name=name) for name, shape in input_shape.items()}
            return keras.Model(inputs, layers.Dense(1)(layers.Concatenate()(list(inputs.values()))))

        parts = {"a": X[:, :2], "b": sparse.csr_array(X[:, 2:])}
        assert KerasNet(build, "mse", **QUIET).fit(parts, y).predict(parts).shape == (44, 1)

    def test_other_columns_are_refused_with_the_names(self):
        with pytest.raises(ValueError, match=r"inputs \['size', 'kind', 'other'\]"):
            classifier(self.build).fit(frame("f4"), y)


def test_columns_in_another_order_are_refused():
    with pytest.raises(ValueError, match="same order"):
        classifier().fit(frame("f4"), y).predict(frame("f4")[NAMES[::-1]])
