import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nn
from tests.nn.data.idx_files import write_folder
from tests.nn.training import on_ranks


@pytest.fixture
def mpiexec():
    pytest.importorskip("mpi4py")
    program = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if program is None:
        pytest.skip("needs mpiexec: pip install mpich")

    def run(ranks, *arguments):
        return subprocess.run(
            [program, "-n", str(ranks), sys.executable, *map(str, arguments)],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"MPIEXEC_TIMEOUT": "200"},  # so that a hang leaves no ranks behind
            capture_output=True,
            text=True,
            timeout=210,
        )

    return run


@pytest.fixture(scope="module")
def alone():
    return on_ranks.results(0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_reach_the_weights_of_one_process(mpiexec, alone, tmp_path, ranks):
    done = mpiexec(ranks, "-m", on_ranks.__name__, "agree", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("step 14/14") == 1
    first, *others = (np.load(tmp_path / f"{rank}.npz") for rank in range(ranks))
    for name, expected in alone.items():
        np.testing.assert_allclose(first[name], expected, rtol=1e-9, atol=1e-12, err_msg=name)
        for other in others:
            np.testing.assert_array_equal(other[name], first[name])


@pytest.mark.slow
def test_a_parameter_of_2_gib_travels(mpiexec, tmp_path):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 << 30:
        pytest.skip("needs 20 GB of memory")
    done = mpiexec(2, "-m", on_ranks.__name__, "huge", tmp_path)
    assert done.returncode == 0, done.stderr


def test_ranks_resume_with_the_same_bits(mpiexec, tmp_path):
    done = mpiexec(2, "-m", on_ranks.__name__, "resume", tmp_path)
    assert done.returncode == 0, done.stderr
    runs = np.concatenate([np.load(tmp_path / f"{rank}.npy") for rank in range(2)])
    assert (runs == runs[0]).all()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ("raise", "ZeroDivisionError"),
        pytest.param("early", "no data on this machine", marks=pytest.mark.slow),
        pytest.param("exit", "Rank 1 exited while rank 2 was training", marks=pytest.mark.slow),
        pytest.param("kill", "BAD TERMINATION|signal 9", marks=pytest.mark.slow),
        pytest.param("interrupt", "KeyboardInterrupt", marks=pytest.mark.slow),
        pytest.param("label", "Label 7 is out of range", marks=pytest.mark.slow),
        pytest.param("nan", "NaN among its inputs", marks=pytest.mark.slow),
        pytest.param("other data", "The ranks have different data", marks=pytest.mark.slow),
    ],
)
def test_trouble_on_one_rank_ends_the_job_with_its_message(mpiexec, tmp_path, job, message):
    done = mpiexec(3, "-m", on_ranks.__name__, job, tmp_path)
    assert done.returncode != 0 and "timed out" not in done.stdout + done.stderr
    assert any(part in done.stdout + done.stderr for part in message.split("|")), done.stderr
    if job == "interrupt":
        assert len(nn.read_checkpoint(tmp_path / "run.safetensors").arrays["step_loss"]) == 2


@pytest.mark.slow
def test_the_command_line_speaks_and_writes_once(mpiexec, tmp_path):
    train = ["-m", "nn.cli", "train", "--steps", 30, "--data", write_folder(tmp_path / "data")]
    losses = []
    for ranks in (1, 2):
        done = mpiexec(ranks, *train, "--out", tmp_path / "out")
        assert (done.returncode, done.stdout.count("Test accuracy")) == (0, 1), done.stderr
        losses.append(json.loads((tmp_path / "out/metrics.json").read_text())["test_loss"])
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    failed = mpiexec(2, *train, "--hidden", "x")
    assert failed.returncode != 0 and failed.stderr.count("error: --hidden") == 1


def test_a_launcher_without_mpi4py_gets_the_install_command(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[mpi\]"'):
        nn.world.__wrapped__()
