"""Files as people save them give the clean file's features, or an error that names the cause."""

import re
import unicodedata
import zipfile

import numpy as np
import pytest

from tests.optional import import_tables

tables = import_tables()
pd = pytest.importorskip("pandas")

ROWS = [
    ["city", "body mass", "count", "kind"],
    ["Orléans", "1234.5", "3", "a"],
    ["서울", "-2.25", "1200", "b"],
    ["Orléans", "", "7", "a"],
    ["서울", "17.75", "12", "b"],
]


def text_of(rows=ROWS, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


CLEAN, SEMICOLONS = text_of(), text_of(separator=";")


@pytest.fixture
def read(tmp_path):
    def read(text, saved_as="utf-8", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(saved_as))
        return tables.read_table(path, note=read.notes.append, **options)

    read.notes = []
    return read


def numbers_in(table, name):
    preparer = tables.TablePreparer(numeric=[name], impute="mean", drop_constant=False)
    features = preparer.fit_transform(table[[name]])
    return features[:, 0] * preparer.arrays_["scale"] + preparer.arrays_["centre"]


SAME_TABLE = {
    "tabs": text_of(separator="\t"),
    "bars": text_of(separator="|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("12", "1.2", 2),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"').replace("1200", '"1,200"'),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("12", "1\u00a02", 2),
    "byte-order mark and quotes": "\ufeff" + text_of([[f'"{c}"' for c in row] for row in ROWS]),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("b\n", "b\n\n  \n"),
    "title": 'Survey, "2024"\n\n' + CLEAN,
    "padded title of two lines": '"Survey\nof 2024",,,\n,,,\n' + CLEAN,
    "group names": "where,,what,\n" + CLEAN,
    "two files joined": text_of(ROWS[:3]) + "\ufeff" + text_of(ROWS[:1] + ROWS[3:]),
    "separator line": "sep=;\n" + SEMICOLONS,
    "padded": text_of(separator=" , "),
    "other case": CLEAN.replace("body mass", "BODY_Mass").replace("Orléans", "ORLÉANS"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "reversed": text_of([row[::-1] for row in ROWS]),
    "separator after each row": CLEAN.replace("\n", ",\n"),
    "separator after the data only": CLEAN.replace("a\n", "a,\n").replace("b\n", "b,\n"),
    "separator after the header only": CLEAN.replace("kind", "kind,"),
    "bare separators below": CLEAN + ",,,\n,,,\n",
    "total": CLEAN + "Total,1250,1222,\n",
    "total without a label": CLEAN + ",1250,1222,\n",
    "total in another language": CLEAN + "Итого,1250,1222,\n",
    "total of one column": CLEAN + ",,1222,\n",
    "total and average": CLEAN + "Total,1250,1222,\nAverage,416.67,305.5,\n",
    "total first": text_of([ROWS[0], ["합계", "1250", "1222", ""], *ROWS[1:]]),
    "subtotals": text_of(
        [*ROWS[:3], ["Subtotal", "1232.25", "1203", ""], *ROWS[3:], ["Subtotal", "17.75", "19", ""]]
    )
    + ",1250,1222,\n",
    "units": text_of([ROWS[0], ["", "g", "1/s", "-"], *ROWS[1:]]),
    "units in brackets": text_of([ROWS[0], ["(name)", "(kg)", "[10^3]", ""], *ROWS[1:]]),
    "one unit": text_of([ROWS[0], ["", "kg/m2", "", ""], *ROWS[1:]]),
    "types": text_of([ROWS[0], ["text", "float", "int", "text"], *ROWS[1:]]),
    "remark": CLEAN + "\nSource: our own\n",
    "padded remark": CLEAN + ",,,\nSource: our own,,,\n",
    "minus sign": CLEAN.replace("-2.25", "−２.25"),
    "brackets": CLEAN.replace("-2.25", "(2.25)"),
    "exponent": CLEAN.replace("1200", "1.2E+03"),
    **{f"missing as {m}": CLEAN.replace(",,", f",{m},") for m in ("NA", "?", "#N/A", "-", "null")},
}


@pytest.mark.parametrize("expect", [[], ["count"]])
@pytest.mark.parametrize("text", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_saved_file_gives_the_clean_features(read, text, expect):
    clean = read(CLEAN)
    preparer = tables.TablePreparer().fit(clean)
    features = preparer.transform(read(text, expect=expect))
    np.testing.assert_array_equal(features, preparer.transform(clean))


@pytest.mark.parametrize(
    ("name", "row"), [("title", "1"), ("total", "6"), ("remark", "7"), ("units", "2")]
)
def test_what_is_skipped_is_told(read, name, row):
    read(SAME_TABLE[name])
    assert len(read.notes) == 1 and f"(row {row})" in read.notes[0]


def test_a_last_row_that_only_reads_total_stays(read):
    assert len(read(CLEAN + "Total,5,6,a\n")) == 5


@pytest.mark.parametrize(
    "text",
    [
        "x\n1\n2\n3\n",
        "x,y\n1,a\n2,b\n3,\n",
        "x,y,z\n1,5,a\n2,1,b\n4,2,a\n1,3,b\n8,4,\n",
        "x,y\n0,a\n0,b\n5,a\n0,b\n0,a\n5,\n",
        "name,age,size\nBob,unknown,unknown\nAnn,3,4\nEve,5,7\n",
        "x,y\nabout 2,\n1,a\n5,b\n",
        "x,y\n,\n1,2\n5,7\n",
        "x,y\nmean,4\nmax,9\nsum,2\nmean,1\n",
    ],
)
def test_rows_that_only_resemble_totals_or_units_stay(read, text):
    assert len(read(text)) == text.count("\n") - 1


def test_the_sums_of_a_long_table_are_found_too(read):
    rows = [["n", "m", "kind"], *([str(n % 7), str(n % 5), "a"] for n in range(1400))]
    assert len(read(text_of(rows))) == len(read(text_of([*rows, ["4200", "2800", "all"]]))) == 1400


def test_rows_keep_their_numbers_and_an_all_missing_row_is_a_row(read):
    assert list(read("title\n\na,b\n1,2\n\n,\n3,4\n").index) == [4, 6, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "row 3: 2 cells where the header has 3"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "row 3: 3 cells where the header has 2"),
        ("a,b\n1,2\n3", "row 3: 1 cells where the header has 2"),
        ("a,b\n1,2\nsee below\n3,4\n", "row 3: 1 cells where the header has 2"),
        ("a,b\n1,2,3\n4,5,6\n", "row 2: 3 cells where the header has 2"),
        ('a,b\n"x,1\ny,2\n"z,3\n', "row 2: the quotes do not pair up"),
        ("a,b, a \n1,2,3\n", "more than one column named 'a'"),
    ],
)
def test_a_broken_file_is_refused(read, text, message):
    with pytest.raises(tables.TableError, match=message):
        read(text, expect=["a"])


def test_index_columns_need_no_names(read):
    assert list(read(",,a,b,c\n0,0,x,y,z\n")) == ["column 1", "column 2", "a", "b", "c"]


def test_another_encoding_must_be_named(read):
    text = "도시,값\n서울,1\n"
    with pytest.raises(tables.TableError, match="--encoding"):
        read(text, "cp949")
    assert read(text, "cp949", encoding="cp949")["도시"].tolist() == ["서울"]


def test_one_column_keeps_its_gaps_and_decimal_commas(read):
    assert numbers_in(read("x\n1,5\n\n2,5\n\n"), "x") == pytest.approx([1.5, 2, 2.5])


@pytest.mark.parametrize("text", ['x,y\n"1,234",1\n"2,500",2\n', "x;y\n1.234;1\n2.500;2\n"])
def test_an_unclear_mark_must_be_named(read, text):
    with pytest.raises(tables.TableError, match=r"row 2, column 'x'.*could be.*--decimal"):
        numbers_in(read(text), "x")
    both = sorted(numbers_in(read(text, decimal=mark), "x")[0] for mark in ".,")
    assert both == pytest.approx([1.234, 1234])


def test_a_late_stray_cell_is_found(read):
    table = read("x,y\n" + "1.5,1\n" * 300 + "about 2,1\n")
    with pytest.raises(tables.TableError, match="row 302, column 'x': 'about 2' is not a number"):
        tables.TablePreparer().fit(table)


def test_a_workbook_is_searched_for_the_sheet(read, tmp_path):
    path, clean = tmp_path / "book.XLSX", read(CLEAN)
    typed = clean.astype({"count": int})
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        pd.DataFrame({"Notes": ["none"], "By": ["us"]}).to_excel(book, sheet_name="notes")
        typed.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    with pytest.raises(tables.TableError, match=r"'notes', 'data'.*--sheet"):
        tables.read_table(path)
    preparer = tables.TablePreparer().fit(clean)
    for options in ({"expect": ["kind"]}, {"sheet": "data"}):
        table = tables.read_table(path, note=read.notes.append, **options)
        np.testing.assert_array_equal(preparer.transform(table), preparer.transform(clean))
        assert list(table.index) == [4, 5, 6, 7]
    path.write_text(CLEAN, "utf-8")
    with pytest.raises(tables.TableError, match="not a readable xlsx"):
        tables.read_table(path)


def test_formulas_need_values_and_hidden_sheets_need_no_naming(tmp_path):
    import openpyxl

    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for state in ("visible", "hidden", "veryHidden"):
        sheet = book.active if state == "visible" else book.create_sheet(state)
        sheet.sheet_state = state
        for row in (["a", "b"], [state, 1], ["x", 5]):
            sheet.append(row)
    book["hidden"]["C2"] = "=1+1"
    book.save(path)
    assert tables.read_table(path, note=str)["a"].tolist() == ["visible", "x"]
    book.active["B3"] = "=B2*2"
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}

    def read_with(value):
        with zipfile.ZipFile(path, "w") as archive:
            for name, part in parts.items():
                archive.writestr(
                    name, re.sub(rb"(B2\*2</f>)(<v ?/>|<v></v>)", rb"\1" + value, part)
                )
        return tables.read_table(path, note=str)["b"].tolist()

    assert read_with(b"<v>2</v>") == ["1", "2"]
    for placeholder in (b"<v/>", b"<v>0</v>"):
        with pytest.raises(tables.TableError, match="'B3' has never been calculated"):
            read_with(placeholder)
