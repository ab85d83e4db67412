import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.optional import import_tables

tables = import_tables()
pd = pytest.importorskip("pandas")
sklearn = pytest.importorskip("sklearn")

from nn.tables.dates import read_dates  # noqa: E402
from nn.tables.numbers import read_numbers  # noqa: E402
from nn.tables.target import Target, read_target  # noqa: E402


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    height = rng.normal(170, 10, 60)
    return pd.DataFrame(
        {
            "row": np.arange(60),
            "height": height,
            "inches": height / 2.54,
            "weight": np.where(np.arange(60) % 10, rng.normal(70, 9, 60), np.nan),
            "year": np.arange(1950, 2010),
            "city": rng.choice(["Seoul", "Busan", "Daegu"], 60),
            "zip": rng.choice(["00501", "10001"], 60),
            "name": [f"person {n}" for n in range(60)],
            "born": pd.Timestamp("2000-01-01") + pd.to_timedelta(rng.integers(0, 900, 60), "D"),
            "same": 0.1,
            "empty": np.nan,
        }
    )


def kinds(preparer):
    return {column.name: column.kind for column in preparer.columns_}


def test_each_column_is_used_for_what_it_is(table):
    preparer = tables.TablePreparer().fit(table)
    assert kinds(preparer) == {
        **dict.fromkeys(["height", "inches", "weight", "year"], "number"),
        **dict.fromkeys(["city", "zip"], "category"),
        **dict.fromkeys(["row", "name", "same", "empty"], "dropped"),
        "born": "date",
    }
    assert [line.split(":")[0] for line in preparer.report().splitlines()] == list(table)
    features = pd.DataFrame(preparer.transform(table), columns=preparer.get_feature_names_out())
    np.testing.assert_allclose(features.mean(), 0, atol=1e-6)
    weight = table.weight.fillna(table.weight.median())
    expected = (weight - weight.mean()) / weight.std(ddof=0)
    np.testing.assert_allclose(features["weight"], expected, atol=1e-6)
    assert ((features["weight=(missing)"] > 0) == table.weight.isna()).all()
    assert ((features["city=Busan"] > 0) == (table.city == "Busan")).all()


def test_the_user_overrules(table):
    preparer = tables.TablePreparer(drop="City", numeric=["row", "zip"], categorical=["year"])
    found = kinds(preparer.fit(table))
    assert [found[name] for name in ("city", "row", "zip", "year")] == [
        *("dropped", "number", "number", "category")
    ]
    with pytest.raises(tables.TableError, match=r"no column 'town'.*'row', 'height'"):
        tables.TablePreparer(drop=["town"]).fit(table)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0.1, 0.1, 0.1], [0, 0, 0]),
        ([1e-20, 3e-20], [-1, 1]),
        ([1e-200, 3e-200], [-1, 1]),
        ([1e200, 3e200], [-1, 1]),
        ([1e9 + 1, 1e9 + 3], [-1, 1]),
    ],
)
def test_standardising_at_the_extremes(values, expected):
    features = tables.TablePreparer(drop_constant=False).fit_transform(np.c_[values])
    assert features[:, 0].tolist() == expected


def test_correlated_columns_go_on_request(table):
    preparer = tables.TablePreparer(max_correlation=0.95).fit(table)
    assert "inches: dropped (correlation of 1.000 with 'height')" in preparer.report()
    assert preparer.transform(table.drop(columns="inches")).shape[0] == 60


def test_whitening_gives_unit_covariance_despite_redundant_columns(table):
    features = tables.TablePreparer(whiten=True).fit_transform(table)
    np.testing.assert_allclose(np.cov(features.T), np.eye(features.shape[1]), atol=1e-4)


@pytest.mark.parametrize("wanted", [3, 0.8])
def test_pca_is_that_of_scikit_learn(table, wanted):
    plain = tables.TablePreparer().fit_transform(table)
    expected = sklearn.decomposition.PCA(wanted).fit_transform(plain.astype(float))
    features = tables.TablePreparer(pca=wanted).fit_transform(table)
    np.testing.assert_allclose(abs(features), abs(expected), atol=1e-4)


def test_state_is_arrays_and_json(table):
    preparer = tables.TablePreparer(pca=4, missing=["-999"]).fit(table)
    arrays, data = preparer.state()
    copy = tables.TablePreparer.from_state(arrays, json.loads(json.dumps(data)))
    np.testing.assert_array_equal(copy.transform(table), preparer.transform(table))
    with pytest.raises(tables.TableError, match="newer release"):
        tables.TablePreparer.from_state(arrays, {**data, "format": 3})


def test_new_rows_may_differ_from_the_training_rows(table):
    preparer, notes = tables.TablePreparer().fit(table[["city", "zip", "height"]]), []
    new = pd.DataFrame({"HEIGHT ": ["n/a", 170], "Zip": [501, 10001.0], "city": ["Jeju", "BUSAN"]})
    features = preparer.transform(new, notes.append)
    features = pd.DataFrame(features, columns=preparer.get_feature_names_out())
    assert np.sign(features["city=Busan"]).tolist() == [0, 1]
    assert np.sign(features["zip=00501"]).tolist() == [1, -1]
    assert np.isfinite(features.to_numpy()).all() and "'Jeju'" in notes[0]
    with pytest.raises(tables.TableError, match="too far"):
        preparer.transform(new.assign(**{"HEIGHT ": 1e300}))


def test_rare_categories_are_pooled():
    table = pd.DataFrame({"x": list("aaabbbcd")})
    features = tables.TablePreparer(max_categories=2).fit_transform(table)
    assert (features > 0).sum(axis=1).tolist() == [1] * 6 + [0] * 2


@pytest.mark.parametrize(
    "cells",
    [
        [*"123123123", "two"],
        [*map(str, range(100, 150)), *["unknown"] * 60],
        [f"{n}.5" for n in range(40)] + [f"<{n}.5" for n in range(20)],
        [f"{n} kg" for n in range(20)] + ["500 g"],
        ["5k", "7k", "9k", "1200"],
        ["15%", "20%", "25%", "30"],
        [1.0, np.inf, 2.0],
    ],
)
def test_stray_cells_never_make_categories(cells):
    with pytest.raises(tables.TableError, match="is not a number"):
        tables.TablePreparer().fit(pd.DataFrame({"x": cells}))


def test_codes_that_mix_numbers_and_text_are_reported():
    preparer = tables.TablePreparer().fit(pd.DataFrame({"children": ["0", "1", "3+"] * 9}))
    assert "mixes numbers with text, such as '3+' in row 2" in preparer.report()


def test_declared_marks_are_missing():
    table = pd.DataFrame({"x": [1.0, -999.0, 3.0], "y": ["1", "unknown", "3"]})
    features = tables.TablePreparer(missing=[-999, "unknown"]).fit_transform(table)
    assert features[1, :2].tolist() == [0, 0]


@given(
    st.lists(st.integers(-(10**11), 10**11), min_size=2, max_size=5, unique=True),
    st.sampled_from([".,", ",.", ", ", ".'"]),
    st.sampled_from(["{}", "${}", "{} kg"]),
)
def test_numbers_are_read_as_they_were_written(cents, marks, form):
    local = str.maketrans(".,", marks)
    column = pd.Series([form.format(f"{n / 100:,.2f}".translate(local)) for n in cents])
    assert read_numbers(column).values.tolist() == [n / 100 for n in cents]


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y. %m. %d.", "%Y년 %m월 %d일", "%d %b %Y"]
    + ["%B %d, %Y", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT09:00:00+09:00"],
)
def test_dates_are_read_as_they_were_written(form):
    column = pd.Series(pd.to_datetime(["1970-01-02", "1970-01-31", "1971-01-01"]).strftime(form))
    assert read_dates(column).values.tolist() == [1, 30, 365]


def test_unclear_dates_need_an_order_or_the_training_rows():
    unclear = pd.DataFrame({"day": ["01/02/2024", "03/04/2024"]})
    with pytest.raises(tables.TableError, match="--dates"):
        tables.TablePreparer().fit(unclear)
    preparer = tables.TablePreparer().fit(pd.DataFrame({"day": ["01/31/2024", "03/04/2024"]}))
    clear = pd.DataFrame({"day": ["2024-01-02", "2024-03-04"]})
    np.testing.assert_array_equal(preparer.transform(unclear), preparer.transform(clear))


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["1", "1.0", "2", "10"], ["1", "2", "10"]),
        (["0.5", "1.5", "0.50", "+1.5"], ["0.5", "1.5"]),
        (["007", "7", "010"], ["007", "7", "010"]),
        (["NA", "EU", "APAC"], ["APAC", "EU", "NA"]),
        (["NA", "YES", "NO", "yes", ""], ["NO", "YES"]),
        (["None", "Apnea", "?"], ["Apnea", "None"]),
        (["+", "-"], ["+", "-"]),
        (["AA", "Aa", "aa"], ["AA", "Aa", "aa"]),
        (["0.5", "1.5", "2.5"], []),
        ([str(n * n) for n in range(30)], []),
        ([str(n) for n in range(26)], [str(n) for n in range(26)]),
    ],
)
def test_the_target_is_classes_or_amounts(cells, classes):
    target = read_target(pd.Series(cells * 3, name="y"), None, (), (), print).dropna()
    assert Target.fit(target).classes == classes


def test_missing_targets_are_told_and_can_be_labels():
    column, notes = pd.Series(["cat", "NA", "dog"], [2, 3, 4], name="y"), []
    assert read_target(column, None, (), (), notes.append).isna().tolist() == [False, True, False]
    assert "(row 3)" in notes[0] and "--label" in notes[0]
    assert read_target(column, None, (), ["NA"], notes.append).notna().all()


def test_a_missing_extra_gets_its_install_command():
    code = "import sys, nn; assert 'pandas' not in sys.modules; sys.modules['pandas'] = None\n"
    result = subprocess.run([sys.executable, "-c", code + "import nn.tables"], capture_output=True)
    assert b'pip install ".[tables]"' in result.stderr


def test_durations_are_numbers():
    table = pd.DataFrame({"wait": pd.to_timedelta([1, None, 3], "h")})
    assert tables.TablePreparer().fit(table).arrays_["centre"].tolist() == [7200]


def written(days, form):
    return pd.DataFrame({"day": pd.to_datetime(days).strftime(form)})


YEAR_2022 = pd.date_range("2022-01-01", "2022-12-31", freq="4D")
BIRTHDAYS = ["1960-06-15", "1948-01-20", "1985-12-31", "2003-07-04"]


@pytest.mark.parametrize(
    ("days", "trained_as", "new", "form"),
    [
        (YEAR_2022, "%Y-%m-%d", ["2022-03-04"], "%y-%m-%d"),
        (YEAR_2022, "%d/%m/%Y", ["2022-03-04"], "%y-%m-%d"),
        (YEAR_2022, "%d/%m/%Y", ["2022-03-04"], "%d/%m/%y"),
        (YEAR_2022, "%y-%m-%d", ["2022-03-04", "2029-01-22"], "%y-%m-%d"),
        (YEAR_2022, "%d/%m/%y", ["2004-03-22"], "%d/%m/%y"),
        (BIRTHDAYS, "%Y-%m-%d", ["1960-06-15"], "%m/%d/%y"),
        (BIRTHDAYS, "%m/%d/%y", ["1939-06-15", "2010-01-02"], "%m/%d/%y"),
        (BIRTHDAYS, "%d-%b-%y", ["1960-06-15"], "%d-%b-%y"),
    ],
)
def test_years_of_two_digits_are_read_as_the_training_rows_suggest(days, trained_as, new, form):
    preparer = tables.TablePreparer().fit(written(days, trained_as))
    preparer = tables.TablePreparer.from_state(
        preparer.state()[0], json.loads(json.dumps(preparer.state()[1]))
    )
    expected = tables.TablePreparer().fit(written(days, "%Y-%m-%d"))
    np.testing.assert_array_equal(
        preparer.transform(written(new, form)), expected.transform(written(new, "%Y-%m-%d"))
    )


@pytest.mark.parametrize(
    ("cell", "message", "option", "day"),
    [
        ("22-03-04", "--dates year-first", {"dates": "year-first"}, "2022-03-04"),
        ("22-03-04", "--dates day-first", {"dates": "day-first"}, "2004-03-22"),
        ("06/15/60", "--earliest-year", {"earliest_year": 1930}, "1960-06-15"),
        ("15-Jun-60", "--earliest-year", {"earliest_year": 2000}, "2060-06-15"),
    ],
)
def test_years_of_two_digits_that_nothing_settles_need_an_option(cell, message, option, day):
    table = pd.DataFrame({"day": [cell]})
    with pytest.raises(tables.TableError, match=message):
        tables.TablePreparer().fit(table)
    table.attrs.update(option)
    assert np.datetime64(int(read_dates(table["day"]).values[0]), "D") == np.datetime64(day)


def test_a_short_date_that_fits_the_training_rows_in_two_ways_is_refused():
    preparer = tables.TablePreparer().fit(written(["2003-01-31", "2023-01-31"], "%d/%m/%Y"))
    with pytest.raises(tables.TableError, match="--dates day-first or --dates year-first"):
        preparer.transform(pd.DataFrame({"day": ["22-03-04"]}))
