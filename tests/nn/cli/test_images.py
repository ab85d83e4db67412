import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nn
from nn.cli import main
from nn.cli.outputs import output_folder
from nn.data.download import FILE_NAMES
from tests.nn.data.idx_files import encoded, four_arrays, write_folder

FILES = ["curves.png", "graph.html", "graph.svg", "metrics.json", "model.safetensors"]


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in a folder that holds `data`, with labels 2, 5 and 9. Gives status, output, errors."""
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "data", four_arrays(labels=(2, 5, 9)))

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return stopped.value.code, *capsys.readouterr()

    return run


def names_in(folder):
    return sorted(path.name.replace(".dot", ".svg") for path in Path(folder).iterdir())


def metrics_in(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_the_main_job_runs_offline_with_no_options(tmp_path):
    launch = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[3])!r}); import runpy; "
    launch += "runpy.run_module('nn.cli', run_name='__main__')"
    subprocess.run([sys.executable, "-c", launch, "train"], cwd=tmp_path, check=True)
    metrics = metrics_in(tmp_path / "runs/1")
    assert names_in(tmp_path / "runs/1") == FILES
    assert metrics["steps"] == 10_000 and metrics["test_accuracy"] > 0.89


@pytest.mark.slow
@pytest.mark.parametrize(("name", "least"), [("mnist", 0.94), ("fashion-mnist", 0.84)])
def test_the_defaults_reach_the_textbooks_accuracy(command, real_data, name, least):
    assert command(f"train --data {real_data / name} --out out")[0] == 0
    assert metrics_in("out")["test_accuracy"] >= least


def test_options_shape_the_model_and_predict_gives_the_original_labels(command):
    options = "--hidden 8,6 --activation ReLU --optimizer adam --lr 0.02 --dropout 0.1 --epochs 20"
    assert command(f"train --data data --out out --batch-size 30 {options}")[0] == 0
    saved = nn.read_checkpoint("out/model.safetensors")
    shapes = [value.shape for name, value in saved.weights.items() if name.endswith("weight")]
    assert shapes == [(8, 12), (6, 8), (3, 6)] and metrics_in("out")["steps"] == 40
    status, table, _ = command(f"predict out data/{FILE_NAMES[2]} --probabilities")
    header, *rows = table.splitlines()
    values = np.array([row.split(",") for row in rows], float)
    assert (status, header) == (0, "label,probability_2,probability_5,probability_9")
    np.testing.assert_array_equal(values[:, 0], [2, 5, 9] * 7)
    np.testing.assert_allclose(values[:, 1:].sum(1), 1, atol=1e-5)
    assert command(f"predict out data/{FILE_NAMES[2]}")[1].split() == ["label", *"259" * 7]

    Path("wide").write_bytes(encoded(np.zeros((2, 3, 4), np.uint8)))
    assert "(3, 4), but the model was trained on" in command("predict out wide")[2]
    assert "should hold images" in command(f"predict out data/{FILE_NAMES[3]}")[2]


def test_a_label_that_only_the_test_files_have_is_pointed_out(command):
    write_folder(Path("mixed"), four_arrays()[:2] + four_arrays(labels=(1, 2, 3))[2:])
    assert "Only test images have the label 3" in command("train --data mixed --steps 1")[1]


def test_runs_side_by_side_get_a_folder_each_and_a_failed_one_leaves_none(command):
    with output_folder(None) as first, output_folder(None) as second:
        assert first != second
    assert command("train --data data --optimizer newton")[0] == 1
    assert names_in("runs") == []


def test_a_seed_repeats_a_run_and_dot_stands_in_where_nothing_renders(command, monkeypatch):
    # As where the system lacks a library that pygraphviz's wheel links.
    Path("pygraphviz.py").write_text("raise ImportError('libglib-2.0.so.0: cannot open')")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    monkeypatch.setenv("PATH", "")
    for seed in (3, 3, 4):
        status, _, errors = command(f"train --data data --steps 5 --seed {seed}")
        assert (
            status == 0
            and "graph.dot stands in for graph.svg" in errors
            and "apt install" in errors
        )
    models = [Path(f"runs/{run}/model.safetensors").read_bytes() for run in (1, 2, 3)]
    assert models[0] == models[1] != models[2]
    assert "digraph" in Path("runs/1/graph.dot").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data nowhere", "nowhere is no file or folder"),
        ("train --data out", "out has no file named like train-images"),
        ("train --data cut", f"cut/{FILE_NAMES[0]} is truncated"),
        (f"train --data data/{FILE_NAMES[0]}", "takes the folder"),
        ("train --data data --target y", "need a table"),
        ("train --data data --hidden 3,x", "--hidden takes sizes"),
        ("train --data data --hidden 99999,99999", "over the limit"),
        ("train --data data --activation [red]", "'[red]'"),
        ("train --data data --init -1", "standard deviation"),
        ("train --data data --optimizer newton", "one of sgd"),
        ("train --data data --optimizer adam --momentum 0.9", "--momentum is for"),
        ("train --data data --lr nan", "lr"),
        ("train --data data --steps 0", "--steps"),
        ("train --data data --colour", "--colour"),
        ("train --data data --activation relu --lr 1e30", "stopped being finite"),
        ("train --data data --steps 1", "curves.png is a folder"),
        ("train --data data --out out/metrics.json/x", "not a folder"),
        ("predict out data", "model.safetensors is truncated"),
        ("predict data data", "data/model.safetensors: No such file"),
    ],
)
def test_an_error_is_one_line_and_loses_nothing(command, line, message):
    cut = write_folder(Path("cut")) / FILE_NAMES[0]
    cut.write_bytes(cut.read_bytes()[:100])
    Path("out/curves.png").mkdir(parents=True)
    for name in FILES[1:]:
        Path("out", name).write_text("mine")
    status, _, errors = command(line.replace("train ", "train --out out ", 1))
    lines = [line for line in errors.splitlines() if not line.startswith("step ")]
    assert status != 0 and len(lines) == 1 and lines[0].startswith("error: ")
    assert message in lines[0]
    assert names_in("out") == FILES
    assert {Path("out", name).read_text() for name in FILES[1:]} == {"mine"}
