"""Dates, durations and times of day in a raw table become numeric columns."""

import copy
import datetime as dt
import pickle
from zoneinfo import ZoneInfo

from skorch_keras_accel._data import tables

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_same_weights, classifier
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from tasks import TABLE, embedded, y

# These instants span the start of summer time in Paris, and one of them is missing.
INSTANTS = pd.Series(pd.date_range("2021-03-20", periods=96, freq="317min", tz="Europe/Paris"))
WHEN = INSTANTS.mask(INSTANTS.index == 5)
DATED = TABLE.assign(when=INSTANTS, blank=np.nan)


def numbers(fitted_on, given=None):
    encodings = tables.learn(fitted_on)
    table = fitted_on if given is None else given
    return tables.encode(table, encodings, "X", allow_nan=True)["numeric"]


def parts_by_pandas(dates):
    hours = dates.dt.hour + dates.dt.minute / 60 + dates.dt.second / 3600
    elapsed = (dates - dates.median()) / pd.Timedelta(days=1)
    return np.column_stack([elapsed, dates.dt.day_of_year, dates.dt.day_of_week, hours])


def test_a_date_becomes_its_parts_in_place():
    frame = pd.DataFrame({"before": 1.0, "when": WHEN, "after": 2.0})
    expected = np.column_stack([frame.before, parts_by_pandas(WHEN), frame.after])
    np.testing.assert_allclose(numbers(frame), expected, atol=1e-9)


ZONES = [None, "UTC", "America/St_Johns", "Australia/Lord_Howe", "Pacific/Apia", "-03:30"]


@settings(max_examples=25)
@given(st.lists(st.integers(-(2**31), 2**32), min_size=1, max_size=5), st.sampled_from(ZONES))
def test_calendar_parts_are_those_of_pandas(seconds, zone):
    dates = pd.Series(pd.to_datetime([*seconds, 1], unit="s", utc=True)).dt.tz_convert(zone)
    found = numbers(dates.to_frame("when"))
    np.testing.assert_allclose(found[:, 1:], parts_by_pandas(dates)[:, 1:], atol=1e-9)


def test_the_clock_jumps_at_the_very_second():
    utc = ["2021-03-28 00:59:59", "2021-03-28 01:00:00", "2021-10-31 01:00:00"]
    dates = pd.Series(pd.to_datetime(utc, utc=True)).dt.tz_convert("Europe/Paris")
    np.testing.assert_allclose(numbers(dates.to_frame("when"))[:, 3], [2 - 1 / 3600, 3, 2])


def as_objects(dates):
    return [None if date is pd.NaT else date.to_pydatetime() for date in dates]


FORMS = {
    "seconds": lambda frame: frame.assign(when=frame.when.dt.as_unit("s")),
    "nanoseconds": lambda frame: frame.assign(when=frame.when.dt.as_unit("ns")),
    "timestamps": lambda frame: frame.astype(object),
    "datetimes": lambda frame: frame.assign(when=pd.Series(as_objects(frame.when), dtype=object)),
    "arrow dtype": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "pyarrow": pa.table,
    "array": lambda frame: frame.to_numpy(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_units_and_libraries_give_the_same_numbers(form, zone):
    frame = WHEN.dt.tz_convert(zone).to_frame("when")
    np.testing.assert_array_equal(numbers(FORMS[form](frame)), numbers(frame))


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "dateutil/America/Lima", "+05:30"])
def test_the_zone_of_the_fit_decides(zone):
    frame = WHEN.to_frame("when")
    elsewhere = WHEN.dt.tz_convert(zone)
    np.testing.assert_array_equal(numbers(frame, elsewhere.to_frame("when")), numbers(frame))
    np.testing.assert_allclose(
        numbers(elsewhere.to_frame("when"), frame), parts_by_pandas(elsewhere), atol=1e-9
    )


def test_the_repeated_hour_of_python_datetimes_is_told_apart():
    first = dt.datetime(2021, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))
    found = numbers(np.array([[first], [first.replace(fold=1)]]))
    np.testing.assert_allclose(found[:, [0, 3]], [[-1 / 48, 2.5], [1 / 48, 2.5]])


DAYS = [dt.date(2020, 12, 31), None, dt.date(2021, 1, 4)]


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"day": DAYS}),
        pd.DataFrame({"day": pd.to_datetime(DAYS)}),
        pd.DataFrame({"day": pd.to_datetime(DAYS).to_period("D")}),
        pd.DataFrame({"day": pd.to_datetime(DAYS).to_period("D")}).to_numpy(),
        pd.DataFrame({"day": DAYS}, dtype="date32[pyarrow]"),
        pl.DataFrame({"day": DAYS}),
        pa.table({"day": DAYS}),
    ],
)
def test_whole_days_have_no_hour(table):
    np.testing.assert_array_equal(numbers(table), [[-2, 366, 3], [np.nan] * 3, [2, 4, 0]])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_durations_are_days_and_times_are_hours(make):
    table = make({"stay": [dt.timedelta(hours=36), None], "at": [None, dt.time(6, 45)]})
    np.testing.assert_array_equal(numbers(table), [[1.5, np.nan], [np.nan, 6.75]])


def test_float32_tells_seconds_apart_despite_a_stray_date():
    dates = np.datetime64("2030-06-01T12:00:00") + np.arange(50).astype("timedelta64[s]")
    dates[0] = np.datetime64("0001-01-01")
    elapsed = numbers(pd.DataFrame({"when": dates}))[1:, 0].astype(np.float32)
    np.testing.assert_allclose(np.diff(elapsed) * 86400, 1, rtol=1e-4)


@pytest.fixture(scope="module")
def net():
    return classifier(embedded).fit(DATED, y)


@pytest.mark.parametrize(
    ("when", "message"),
    [
        (INSTANTS.dt.tz_localize(None), "'when' of X has no time zone, but had Europe/Paris"),
        (INSTANTS.astype(str), "'when' of X has text, such as '2021-03-20.*had dates"),
        (1.0, "'when' of X has numbers, but had dates"),
        (WHEN, r"X\['when'\] contains NaN.*allow_nan"),
        (None, r"X\['when'\] contains NaN"),
    ],
)
def test_a_column_that_is_unlike_that_of_the_fit_is_named(net, when, message):
    with pytest.raises(ValueError, match=message):
        net.predict(DATED.assign(when=when))


def test_a_zone_is_refused_where_the_fit_had_none():
    with pytest.raises(ValueError, match="'when' of X has the time zone Europe/Paris"):
        numbers(WHEN.dt.tz_localize(None).to_frame("when"), WHEN.to_frame("when"))


def test_dates_without_text_are_raw_though_n_categories_has_a_default():
    def build(input_shape, n_outputs, n_categories=()):
        assert input_shape == {"numeric": (5,), "categorical": (0,)}
        return embedded(input_shape, n_categories, n_outputs)

    assert classifier(build).fit(DATED[["size", "when"]], y).categories_ == {}


def test_copies_predict_and_train_on_alike(net, tmp_path):
    net.save_state(tmp_path / "state")
    loaded = classifier(embedded)
    loaded.load_state(tmp_path / "state")
    later = DATED.assign(when=INSTANTS + pd.Timedelta(days=3))
    trained_on = copy.deepcopy(net).partial_fit(later, y)

    for other in (loaded, pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(other.predict_proba(later), net.predict_proba(later))
        assert other.categories_ == net.categories_
        assert_same_weights(other.partial_fit(later, y), trained_on)


def test_only_a_net_that_earlier_releases_would_misread_has_the_later_format(net, tmp_path):
    net.save_state(tmp_path / "state")
    with safe_open(tmp_path / "state", "np") as file:
        assert file.metadata()["version"] == "3"
    assert net.__getstate__()["_format_version"] == 3

    plain = classifier(embedded).fit(TABLE, y)
    assert plain.state_dict()["version"] == 1
    assert plain.__getstate__()["_format_version"] == 2
