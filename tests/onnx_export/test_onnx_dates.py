"""An exported graph takes a raw table's dates as seconds, and its mixed arrays as text."""

import datetime as dt
from decimal import Decimal

from skorch_keras_accel import to_onnx
from skorch_keras_accel._onnx import dates
from skorch_keras_accel._onnx.arithmetic import Numbers, hstack
from skorch_keras_accel._onnx.graph import Graph

import numpy as np
import pandas as pd
import polars as pl
import pytest
from exporting import feeds_of, run
from helpers import classifier
from tasks import TABLE, embedded, y

WHEN = pd.Series(pd.date_range("2021-03-20", periods=96, freq="317min", tz="Europe/Paris"))
DATED = TABLE.astype({"shop": str}).assign(
    when=WHEN,
    day=WHEN.dt.date,
    stay=pd.to_timedelta(np.arange(96), "h"),
    price=[Decimal(cents) / 100 for cents in range(96)],
    blank=np.nan,
)


def seconds_of(dates):
    return (pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()


IN_SECONDS = DATED.assign(
    when=seconds_of(DATED.when),
    day=seconds_of(DATED.day),
    stay=DATED.stay.dt.total_seconds(),
    price=DATED.price.astype(float),
)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_a_frame_with_dates(convert):
    net = classifier(embedded).fit(DATED, y)
    found = run(to_onnx(net, convert(DATED[:4])), feeds_of(IN_SECONDS))
    np.testing.assert_allclose(found["probabilities"], net.predict_proba(DATED), atol=1e-5)


def test_an_array_of_text_numbers_and_dates():
    rows = DATED.to_numpy()
    net = classifier(embedded).fit(rows, y)
    texts = IN_SECONDS.astype("string").fillna("").to_numpy(object)
    found = run(to_onnx(net, rows[:4]), {"X": texts})
    np.testing.assert_allclose(found["probabilities"], net.predict_proba(rows), atol=1e-5)


def parts_in_graph(seconds, zone):
    graph = Graph()
    column = Numbers(graph, graph.input("X", seconds))
    conversion = {"kind": "dates", "origin": 0.0, "zone": zone, "hours": True}
    graph.output("parts", hstack(dates.convert(column, conversion)).name, np.empty((0, 4)))
    return run(graph.model(), {"X": seconds})["parts"]


@pytest.mark.parametrize("zone", [None, "-0330", "America/New_York"])
def test_calendar_parts_are_those_of_pandas(zone):
    random = np.random.default_rng(0).integers(-(2**31), 2**32, 2000)
    edges = ["2021-03-14 06:59:59", "2021-03-14 07:00", "2000-12-31 23:59:59", "2001-01-01", "NaT"]
    instants = np.append(random.astype("datetime64[s]"), np.array(edges, "datetime64[s]"))
    utc = pd.Series(instants).dt.tz_localize("UTC")
    local = utc.dt.tz_convert(dt.timezone(-dt.timedelta(hours=3.5)) if zone == "-0330" else zone).dt

    seconds = seconds_of(utc).to_numpy()[:, None]
    hours = local.hour + local.minute / 60 + local.second / 3600
    expected = np.column_stack([seconds / 86400, local.day_of_year, local.day_of_week, hours])
    np.testing.assert_allclose(parts_in_graph(seconds, zone), expected, atol=1e-9)


def test_a_date_whose_offset_the_graph_lacks_fails():
    with pytest.raises(Exception, match="not from 1850 to 2200"):
        parts_in_graph(np.array([[1e11]]), "America/New_York")
