import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

import nn
from nn.cli import main
from tests.optional import import_tables

tables = import_tables()
pd = pytest.importorskip("pandas")

from nn.tables.scoring import split_rows  # noqa: E402


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    size, city = rng.uniform(1, 9, 100).round(2), rng.choice(["서울", "부산"], 100)
    return pd.DataFrame(
        {
            "id": np.arange(100),
            "size": size,
            "도시": city,
            "price": 5e6 + 1e4 * size + 3e4 * (city == "서울"),
            "kind": np.where(size > 5, "007", np.where(city == "서울", "=1+1", "작음")),
        }
    )


def train(cli, table, target, *options, **saving):
    table.to_csv("data.csv", index=False, **saving)
    printed = cli("train", "--data", "data.csv", "--target", target, "--out", "run", *options)
    return json.loads(Path("run/metrics.json").read_text("utf-8")), printed.out


def predict(cli, text, *options):
    Path("new.csv").write_text(text, "utf-8")
    printed = cli("predict", "run", "new.csv", *options)
    return list(csv.reader(io.StringIO(printed.out))), printed.err


def test_a_classifier_gives_back_the_labels_row_for_row(cli, table):
    table.loc[3, "kind"] = None
    options = "--drop", "price", "--encoding", "cp949"
    metrics, said = train(cli, table, " KIND", *options, sep=";", decimal=",", encoding="cp949")
    assert metrics["test_accuracy"] >= 0.9 and metrics["train_rows"] + metrics["test_rows"] == 99
    assert "Left out 1 of 100 rows" in said and "(row 5)" in said and "id: dropped" in said
    assert {"curves.png", "model.safetensors"} < {file.name for file in Path("run").iterdir()}
    new = "도시,Size,id\n부산,8.5,01\n서울,1.5,02\n\n부산,1.5,03\n,,\n제주,9,05\n"
    rows, remarks = predict(cli, new, "--keep", "id")
    assert rows[:4] == [["id", "kind"], ["01", "007"], ["02", "'=1+1"], ["03", "작음"]]
    assert len(rows) == 6 and rows[5] == ["05", "007"]
    assert "'제주'" in remarks and "Row 6: no values" in remarks and "--verbatim" in remarks
    rows, _ = predict(cli, new, "--verbatim", "--probabilities")
    assert rows[2][0] == "=1+1" and float(rows[2][rows[0].index("probability_=1+1")]) > 0.5


def test_a_regressor_gives_back_the_units(cli, table):
    metrics, _ = train(cli, table, "price", "--drop", "kind", "--folds", 2, "--epochs", 80)
    assert metrics["test_r2"] > 0.95 and len(metrics["folds"]) == 2
    assert metrics["train_rows"] == metrics["test_rows"] == 100
    rows, _ = predict(cli, "size,도시\n5,서울\n2,부산\n")
    assert [float(price) for (price,) in rows[1:]] == pytest.approx([5.08e6, 5.02e6], abs=4e3)
    rows, _ = predict(cli, "size,도시,price\n5,서울,1\n", "--keep", "price")
    assert rows[0] == ["price", "predicted_price"] and rows[1][0] == "1"


def test_changing_the_test_rows_changes_nothing_that_was_fitted(cli, table):
    def fitted(table):
        metrics, _ = train(cli, table, "price", "--whiten", "--max-correlation", 0.9, "--lr", 0.1)
        stored = nn.read_checkpoint("run/model.safetensors")
        arrays = {**stored.weights, **stored.arrays}
        return metrics["test_r2"], stored.metadata, {k: v.tobytes() for k, v in arrays.items()}

    training, test = split_rows(table.price, 5, seed=0)[0]
    changed, control = table.copy(), table.copy()
    changed.loc[test, ["size", "도시", "kind"]] = 1000.5, "제주", None
    changed.loc[test, "price"] *= 7
    control.loc[training[0], "size"] = 3.33
    before, after = fitted(table), fitted(changed)
    assert before[0] != after[0] and before[1:] == after[1:]
    assert before[2] != fitted(control)[2]


def test_the_split_keeps_the_shares_of_the_classes():
    target = pd.Series(["a"] * 80 + ["b"] * 20, dtype="category")
    for _, test in split_rows(target, 5, seed=0):
        assert target[test].value_counts().to_dict() == {"a": 16, "b": 4}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,2\n", [], "--target: 'a', 'b'"),
        ("a,b\n1,2\n", ["--target", "c"], "no column 'c'. Its columns are 'a', 'b'"),
        ("a,b\n1,2\n", ["--target", "b", "--categorical", "B"], "is the target. Say"),
        ("a\n1\n2\n", ["--target", "a"], "only the column"),
        ("a,b\n1,2\n3,2\n", ["--target", "b"], "fewer than two different values"),
        ("a,b\n1,x\n3,y\n", ["--target", "b"], "2 rows are too few"),
        ("a,b\n1,x\n3,y\n", ["--target", "b", "--task", "regress"], "row 2, column 'b': 'x'"),
        ("a,b\n" + "1,x\n1,y\n" * 9, ["--target", "b"], "No column is left"),
        ("a,b\n" + "1,x\n2,y\n" * 9 + "2o,x\n", ["--target", "b"], "row 20, column 'a': '2o'"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(cli, text, options, message):
    Path("data.csv").write_text(text)
    error = cli("train", "--data", "data.csv", "--out", "run", *options, status=1).err
    assert message in error and error.count("\n") == 1 and not Path("run").exists()


def test_a_model_of_format_1_still_predicts():
    model = tables.TableModel.load(Path(__file__).with_name("table_format_1.safetensors"))
    new = pd.DataFrame({"size": [5, 2], "도시": ["서울", "부산"]})
    assert model.predict(new).price.tolist() == pytest.approx([5.08e6, 5.02e6], abs=2e3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "target", "score", "least"),
    [("penguins.csv", "species", "test_accuracy", 0.98), ("mpg.csv", "mpg", "test_r2", 0.86)],
)
def test_real_tables(cli, real_data, file, target, score, least):
    path = real_data / "tables" / file
    cli("train", "--data", path, "--target", target, "--folds", 5, "--out", "run")
    assert json.loads(Path("run/metrics.json").read_text("utf-8"))[score] >= least


def test_a_model_of_format_2_still_predicts():
    model = tables.TableModel.load(Path(__file__).with_name("table_format_2.safetensors"))
    new = pd.DataFrame({"born": ["06/15/60", "01/02/90"]})
    assert model.predict(new).age.tolist() == pytest.approx([60, 30], abs=1)


def test_names_that_the_outputs_encoding_lacks_do_not_stop_training(table, tmp_path, monkeypatch):
    table.to_csv(tmp_path / "data.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit) as stop:
        main(["train", "--data", "data.csv", "--target", "price", "--steps", "5"])
    assert stop.value.code == 0 and rb"\ub3c4\uc2dc: category" in screen.buffer.getvalue()
