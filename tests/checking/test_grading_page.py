"""The parts of docs/grading.md that need pytest or PyTorch to run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "grading.md").read_text(encoding="utf-8")


def run_blocks(language):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.slow
def test_pytest_grades_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks("python")
    command = [sys.executable, "-m", "pytest", "-rA", "test_homework.py"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=600).stdout
    verdicts = re.findall(r"^(PASSED|FAILED) \S+\[(\w+)\]", output, re.MULTILINE)
    assert verdicts == [("PASSED", "ada"), ("FAILED", "ben"), ("FAILED", "cho")]
    assert "the gradient of b is wrong" in output


def test_the_pytorch_examples():
    pytest.importorskip("torch").manual_seed(0)
    run_blocks("py")
