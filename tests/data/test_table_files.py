"""A CSV file as people save it gives the clean result, or a message that names the cause."""

import io

from skorch_keras_accel import TabularRegressor
from skorch_keras_accel._data import tables

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_same_weights, classifier, regressor
from tasks import embedded

HEADER = "size;rooms;town;price"
ROWS = [f"{50 + i * 1.5};{i % 4 + 1};{['Ulm', 'Bonn'][i % 2]};{i / 4}" for i in range(40)]


def by_pandas(lines, separator):
    frame = pd.read_csv(io.StringIO("\n".join(lines)), sep=separator)
    return frame, lambda name: frame.drop(columns=name)


def by_polars(lines, separator):
    frame = pl.read_csv("\n".join(lines).encode(), separator=separator)
    return frame, frame.drop


@pytest.fixture(params=[by_pandas, by_polars])
def fit(request):
    def fit_file(lines, separator=";"):
        frame, without = request.param(lines, separator)
        net = regressor(embedded, allow_nan="X")
        if len(frame.columns) == 1:
            return net.fit(frame, np.zeros(len(frame)))
        return net.fit(without(frame.columns[3]), frame[frame.columns[3]])

    return fit_file


def test_trailing_separators_and_spaces_change_nothing(fit):
    messy = [line.replace("Ulm", " Ulm ") + ";;" for line in [HEADER, *ROWS]]
    assert_same_weights(fit(messy), fit([HEADER, *ROWS]))


def with_row(row):
    return [HEADER, *ROWS[:9], row, *ROWS[9:]]


FILES = {
    "decimal commas": (
        [HEADER, *(row.replace(".", ",") for row in ROWS)],
        "'size' of X has numbers that are still text, such as '50,0'.*decimal=','",
    ),
    "decimal commas in y": (with_row("1;1;Ulm;2,5"), "y has text, such as '2,5'.*decimal=','"),
    "question mark": (with_row("1;?;Ulm;1"), r"'rooms' of X has numbers .*\['\?'\].*na_values"),
    "question mark in y": (with_row("1;1;Ulm;?"), r"y has text, such as '\?'"),
    "total": ([HEADER, *ROWS, "Total;;;195"], r"'size' .*\['Total'\].*last row is a total"),
    "empty row": (
        with_row(";;;"),
        r"1 of its rows are empty or lack a target, the first at position 9\. Drop .* X and y\.$",
    ),
    "title": (["Houses;;;", HEADER, *ROWS], "title above the header"),
    "title and blank row": (["Houses;;;", ";;;", HEADER, *ROWS], "title above the header"),
    "title in each cell": (["a;b;c;d", HEADER, *ROWS], "Row 0 .* seems to be a header.*title"),
    "repeated header": (with_row(HEADER), "header of X is repeated in its rows"),
}


@pytest.mark.parametrize("name", FILES)
def test_the_cause_is_named(fit, name):
    lines, message = FILES[name]
    with pytest.raises(ValueError, match=message):
        fit(lines)


@pytest.mark.parametrize(("saved", "read"), [(";", ","), ("\t", ","), ("|", ","), (",", ";")])
def test_a_wrong_separator_is_named(fit, saved, read):
    lines = [line.replace(";", saved) for line in [HEADER, *ROWS]]
    with pytest.raises(ValueError, match="wrong separator") as raised:
        fit(lines, read)
    assert f"sep={saved!r}" in str(raised.value)


def test_a_file_to_predict_is_explained_too():
    frame, without = by_pandas([HEADER, *ROWS], ";")
    net = regressor(embedded).fit(without("price"), frame.price)
    with pytest.raises(ValueError, match="wrong separator"):
        net.predict(by_pandas([HEADER, *ROWS], ",")[0])
    for row, message in {HEADER: "header of X is repeated", ";;;": "rows are empty"}.items():
        with pytest.raises(ValueError, match=message):
            net.predict(by_pandas(with_row(row), ";")[1]("price"))


def test_decimal_commas_and_empty_columns_are_named_in_predict():
    lines = [HEADER, *ROWS]
    frame, _ = by_pandas(lines, ";")
    net = regressor(embedded).fit(frame, frame.price)
    with pytest.raises(ValueError, match=r"'size' of X has text.*decimal=','"):
        net.predict(by_pandas([line.replace(".", ",") for line in lines], ";")[0])
    with pytest.raises(ValueError, match=r"empty columns \['Unnamed: 4'\].*Drop them"):
        net.predict(by_pandas([line + ";" for line in lines], ";")[0])


@pytest.mark.parametrize("read", [by_pandas, by_polars])
def test_a_wrong_separator_is_named_though_commas_split_the_lines(read):
    frame, _ = read(["c;Price, EUR;k", *["a;1,5;u", "b;2,5;v"] * 9], ",")
    with pytest.raises(ValueError, match=r"wrong separator.*sep=';'"):
        tables.learn(frame)


@pytest.mark.parametrize("rows", [["c,e", "a,x", "b,y"], ["c,d,e", "a,u,x", "b,v,y"]])
def test_a_bare_title_above_text_is_named(rows):
    frame, _ = by_pandas(["Survey", rows[0], *rows[1:] * 9], ",")
    with pytest.raises(ValueError, match=r"index of X seems to hold columns.*skiprows="):
        tables.learn(frame.sample(frac=1, random_state=0))


@pytest.mark.parametrize("header", ["id,town", ",town"])
@pytest.mark.parametrize("spelling", ["{}", "H-{:03}"])
def test_a_bare_title_above_ids_is_named(header, spelling):
    rows = [f"{spelling.format(i)},{['Ulm', 'Bonn'][i % 2]}" for i in range(12)]
    frame, _ = by_pandas(["Houses", header, *rows], ",")
    with pytest.raises(ValueError, match=r"index of X seems to hold columns.*skiprows="):
        tables.learn(frame.sample(frac=1, random_state=0))


def test_a_bare_title_above_names_is_named():
    rows = [f"{name},{'xy'[i % 2]}" for i, name in enumerate("abcdefghijklmnopqrstuvwxyz")]
    with pytest.raises(ValueError, match="with 'name' as their header"):
        tables.learn(by_pandas(["People", "name,team", *rows], ",")[0])


@pytest.mark.parametrize("index", [range(30), [f"p{i}" for i in range(30)]])
def test_a_rare_category_beside_ids_is_no_sign_of_a_title(index):
    frame = pd.DataFrame({"c": list("ab" * 7 + "cb" + "ab" * 7)}, index)
    assert tables.learn(frame) == [["a", "b", "c"]]


@pytest.mark.parametrize("index", ["pqrs", "ppqq"])
def test_an_index_of_text_is_no_sign_of_a_title(index):
    assert tables.learn(pd.DataFrame({"c": list("abbb")}, list(index))) == [["a", "b"]]


def learn(values, dtype=None):
    return tables.learn(pd.DataFrame({"odd": list(values) * 3, "size": 1.0}).astype(dtype or {}))[0]


DATE_FORMATS = [
    *["%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%S.%f%z", "%Y%m%d", "%Y-%m", "%m/%Y"],
    *["%d.%m.%Y", "%d.%m.%y", "%m/%d/%Y %I:%M %p", "%d/%m/%y", "%d-%m-%Y", "%d-%b-%y", "%d%b%Y"],
    *["%B %d, %Y", "%d %B %Y", "%b %Y", "%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y"],
    *["%d-%b", "%b %d"],
]


@pytest.mark.parametrize("spelling", DATE_FORMATS)
def test_dates_that_are_still_text_are_refused_though_they_repeat(spelling):
    days = pd.date_range("2021-01-01", periods=365, tz="UTC").strftime(spelling)
    with pytest.raises(ValueError, match=r"'odd' of X has dates that are still text.*skrub"):
        learn([*days, "n/a"])


def test_many_short_dates_are_no_versions():
    with pytest.raises(ValueError, match="dates that are still text"):
        learn([f"{day}.2.20" for day in range(1, 29)])


NUMBERS = [
    ["1,5", "2"],
    ["1,200", "950"],
    ["1.200,50", "950,00"],
    ["1\N{NO-BREAK SPACE}200", "950"],
    ["$5.00", "($1,200.00)", "-$3"],
    ["5 €", "12,50 €"],
    ["5%", "12.5 %"],
    ["1", "2", "N/A"],
    ["1.5", "2"],
    [" 1", " 2"],
    [*map(str, range(30)), "unknown"],
    [*(str(i / 2) for i in range(5, 40)), "missing", "<0.5"],
    [f"{i / 2} kg" for i in range(1, 40)],
    [*(f"{i}km/h" for i in range(30)), "unmeasured"],
    [*(f"{i} kg" for i in range(1, 16)), *(f"{50 * i} g" for i in range(1, 16))],
    [*(f"{i}M" for i in range(1, 16)), "Varies", *(f"{50 * i}k" for i in range(1, 16))],
    [*map(str, range(30)), *(f"{i} Days" for i in range(1, 30))],
    [f"{hours}h {minutes}min" for hours in range(5) for minutes in range(0, 60, 10)],
]


@pytest.mark.parametrize("values", NUMBERS, ids=lambda values: values[-1])
def test_numbers_that_are_still_text_are_refused_unless_they_are_categorical(values):
    with pytest.raises(ValueError, match="'odd' of X has numbers that are still text"):
        learn(values)
    assert len(learn(values, {"odd": "category"})) == len(values)


CODES = [
    ["02134", "10001", "n/a"],
    ["10001", "94103"],
    ["0", "1", "2", "3+"],
    ["1.2.10", "2.0.1"],
    ["10.0.0.1", "192.168.100.200"],
    ["18-24", "25-34"],
    ["Jan", "May"],
    ["08:00", "16:00"],
    ["?", "-"],
    ["2009-10", "2010-11", "2011-12"],
    ["36 months", "60 months"],
    ["3.1.21", "3.2.10"],
    [*map(str, range(10001, 10031)), "SW1A 1AA", "10001-1234"],
    [f"{age}-{age + 3} years" for age in range(0, 100, 4)],
    [f"{row}{seat}" for row in range(1, 31) for seat in "AB"],
    [f"{row}{seat}" for row in range(1, 31) for seat in "abcdefgh"],
    [f"{waist}{length}" for waist in range(26, 46) for length in "SML"],
    [f"{number}{flat}" for number in range(1, 31) for flat in ("", "A", "B")],
    ["250 g", "500 g", "1 kg"],
    [f"{floor}th" for floor in range(4, 30)],
]


@pytest.mark.parametrize("values", CODES, ids=lambda values: values[-1])
def test_codes_stay_categories(values):
    assert learn(values) == sorted(values)


@pytest.mark.parametrize(
    "texts",
    [[f"id{i}" for i in range(90)], [f"We waited for {i % 60} long minutes" for i in range(90)]],
    ids=["ids", "sentences"],
)
def test_ids_and_free_text_are_refused(texts):
    with pytest.raises(ValueError, match=r"'odd' of X has a new .*skrub's TableVectorizer"):
        tables.learn(pl.DataFrame({"odd": texts}))


@pytest.mark.parametrize("read", [by_pandas, by_polars])
@pytest.mark.parametrize("target", ["town", "rooms"])
def test_a_classifier_names_empty_rows(read, target):
    frame, without = read(with_row(";;;"), ";")
    with pytest.raises(ValueError, match="rows are empty or lack a target"):
        classifier(embedded, allow_nan="X").fit(without(target), frame[target])


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize("with_text", [False, True])
def test_an_index_that_was_saved_with_the_file_is_refused(read, with_text):
    frame = pd.DataFrame({"size": np.sqrt(np.arange(60))})
    if with_text:
        frame["town"] = ["Ulm", "Bonn"] * 30
    saved = read(io.BytesIO(frame.to_csv().encode()))
    with pytest.raises(ValueError, match="the index that was saved with its file"):
        TabularRegressor().fit(saved, np.arange(60))


@pytest.mark.parametrize("name", ["id", "Order ID", "user_id", "PassengerId"])
def test_integer_ids_are_refused_if_each_row_has_its_own(name):
    net = regressor(embedded, max_epochs=1)
    frame = pd.DataFrame({name: np.arange(60), "paid": np.arange(60), "town": ["Ulm", "Bonn"] * 30})
    with pytest.raises(ValueError, match=f"'{name}' of X .* an id"):
        net.fit(frame, np.ones(60))
    assert net.fit(frame.assign(**{name: np.arange(60) % 7}), np.ones(60)).n_features_in_ == 3


def test_all_bad_columns_are_named_at_once():
    dates = pd.date_range("2024-01-01", periods=60).strftime("%d/%m/%Y")
    frame = pd.DataFrame({"sold": dates, "fee": [f"£{1000 + i:,}" for i in range(60)]})
    with pytest.raises(ValueError, match=r"'sold' of X has dates.*\nThe column 'fee'"):
        regressor(embedded).fit(frame, np.ones(60))
