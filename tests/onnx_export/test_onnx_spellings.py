"""A category that is a number reaches the graph as text, in any of its spellings."""

from skorch_keras_accel import to_onnx

import numpy as np
import pandas as pd
import pytest
import tasks
from exporting import feeds_of, run
from helpers import regressor
from sklearn.preprocessing import OneHotEncoder


def column_of(texts):
    return np.array(texts, object)[:, None]


@pytest.mark.parametrize(
    ("numbers", "texts"),
    [
        ([7, 1000, -3, 0], ["7.0", "1e3", "-03", "-0.0"]),
        ([2.5, 7.0, 1e-5, np.nan], ["2.50", "7.0", "0.00001", ""]),
        (np.float32([0.1, 0.7]), ["0.1", "0.699999988079071"]),
        ([2**60, 2**60 + 1], [str(2**60), str(2**60 + 1)]),
    ],
)
def test_an_encoder_reads_a_number_in_any_spelling(numbers, texts):
    frame = pd.DataFrame({"size": pd.Categorical(numbers)})
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(frame)
    found = run(to_onnx(encoder, frame), {"size": column_of([*texts, "7 kg", "8"])})["variable"]
    np.testing.assert_array_equal(found[:-2], encoder.transform(frame))
    assert not found[-2:].any()


def test_texts_that_look_like_numbers_stay_apart():
    frame = pd.DataFrame({"code": ["7", "07", "8"]})
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(frame)
    new = pd.DataFrame({"code": ["07", "7", "8.0"]})
    found = run(to_onnx(encoder, frame), feeds_of(new))
    np.testing.assert_array_equal(found["variable"], encoder.transform(new))


@pytest.mark.parametrize("shop", [10, np.nan])
def test_a_raw_table_reads_a_number_in_any_spelling(shop):
    net = regressor(tasks.embedded).fit(tasks.TABLE, tasks.TABLE["size"])
    rows = tasks.TABLE[:5].assign(shop=pd.Categorical([10.0, 20.0, 10.0, 30.0, np.nan]))
    feeds = feeds_of(rows) | {"shop": column_of(["10.0", "2e1", "010", "30.0", ""])}
    example = rows.assign(shop=pd.Categorical([shop] * 5, categories=[10, 20]))
    found = run(to_onnx(net, example), feeds)
    np.testing.assert_allclose(found["variable"], net.predict(rows), atol=1e-5)
