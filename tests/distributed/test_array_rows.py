"""Batches that are indexed out of arrays equal those that torch's loader collates from rows."""

from skorch_keras_accel._distributed.array_rows import array_rows

import numpy as np
import pytest
import torch
from skorch.dataset import Dataset
from torch.utils.data import DataLoader, Subset

KEYS = [[3, 0, -1], [np.int64(2)]]
IMAGES = np.arange(120, dtype="float32").reshape(5, 2, 3, 4)
LABELS = np.arange(5)
ARRAYS = {
    "images": IMAGES,
    "tensor": torch.as_tensor(IMAGES),
    "columns first": np.asfortranarray(IMAGES.reshape(5, -1)),
    **{dtype: LABELS.astype(dtype) for dtype in ("bool", "uint8", "int32", "float16", "float64")},
}


class Augmented(Dataset):
    def transform(self, X, y):
        return X + 1, y


@pytest.mark.parametrize("rows", [None, [4, 1, 0, 2]])
@pytest.mark.parametrize("name", ARRAYS)
def test_batches_equal_the_loaders(name, rows):
    dataset = Dataset(ARRAYS[name], ARRAYS[name])
    loader = DataLoader(dataset if rows is None else Subset(dataset, rows), batch_sampler=KEYS)
    arrays = array_rows(loader, KEYS)
    for keys, expected in zip(KEYS, loader, strict=True):
        torch.testing.assert_close(arrays[keys], expected, rtol=0, atol=0, check_stride=True)
        torch.testing.assert_close(arrays.targets(keys), expected[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dataset", "keys"),
    [
        (Augmented(IMAGES, LABELS), KEYS),
        (Dataset(IMAGES), KEYS),
        (Dataset({"x": IMAGES}, LABELS), KEYS),
        (Dataset(IMAGES, LABELS.astype(str)), KEYS),
        (Dataset(IMAGES.transpose(0, 3, 1, 2), LABELS), KEYS),
        (Dataset(IMAGES, LABELS), [[slice(0, 2), slice(2, 4)]]),
    ],
)
def test_anything_else_is_left_to_the_loader(dataset, keys):
    assert array_rows(DataLoader(dataset, batch_sampler=keys), keys) is None
