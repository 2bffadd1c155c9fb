"""Batches that are read by threads or processes come in order, and give the same fit."""

import os
import threading

from skorch_keras_accel._data.ahead import ahead

import keras
import pytest
from helpers import assert_same_weights, classification, classifier

X, y = classification()


class Batches(keras.utils.PyDataset):
    """Leaves a file for each thread and process that reads from it."""

    def __init__(self, folder, **kwargs):
        super().__init__(**kwargs)
        self.folder = folder
        self.scale = 1.0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        (self.folder / f"{os.getpid()} {threading.get_ident()}").touch()
        return self.scale * X[8 * index : 8 * index + 8], y[8 * index : 8 * index + 8]

    def on_epoch_end(self):
        self.scale /= 2


@pytest.mark.parametrize("processes", [False, True])
@pytest.mark.filterwarnings(
    "ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will create"
)
def test_a_pydataset_is_read_by_its_workers(processes, tmp_path):
    net = classifier().fit(Batches(tmp_path, workers=2, use_multiprocessing=processes))
    readers = {tuple(map(int, path.name.split())) for path in tmp_path.iterdir()}
    assert (os.getpid(), threading.get_ident()) not in readers
    assert {pid == os.getpid() for pid, _ in readers} == {not processes}
    assert_same_weights(net, classifier().fit(Batches(tmp_path)))


def test_threads_read_a_bounded_number_ahead_and_end_with_the_reader():
    read = []
    before = threading.active_count()
    results = ahead(lambda key: read.append(key) or -key, range(100), n_threads=3, max_ahead=4)
    assert [next(results), next(results)] == [0, -1]
    results.close()
    assert len(read) <= 6
    assert threading.active_count() == before


def test_an_error_in_a_thread_is_raised_in_its_turn():
    results = ahead(lambda key: 1 / key, [1, 0, 2], n_threads=2, max_ahead=2)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
