import pytest

from nn.cli import main


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["compare-inits", *map(str, arguments)])
    return stop.value.code, capsys.readouterr()


@pytest.mark.slow
def test_the_experiment(capsys, tmp_path):
    _, printed = run(capsys, "--out", tmp_path)
    verdicts = [line.split()[-1] for line in printed.out.splitlines()[1:7]]
    assert verdicts == ["symmetric", "vanishing", "saturated", "healthy", "vanishing", "healthy"]


def test_options_choose_the_cases(capsys, tmp_path):
    cases = "--init", "He", "--init", 2, "--activation", "ReLU"
    status, printed = run(capsys, *cases, "--depth", 3, "--width", 40, "--out", tmp_path)
    assert status == 0 and (tmp_path / "inits.png").read_bytes().startswith(b"\x89PNG")
    assert [line.split()[-1] for line in printed.out.splitlines()[1:3]] == ["healthy", "exploding"]
    assert "in layer '3'" in printed.out and "he_normal" in printed.out


@pytest.mark.parametrize(("option", "listed"), [("--init", "xavier"), ("--activation", "tanh")])
def test_a_wrong_name_lists_the_right_ones(capsys, option, listed):
    status, printed = run(capsys, option, "wrong")
    assert status == 1 and listed in printed.err


def test_a_network_that_would_exhaust_memory_is_refused(capsys):
    status, printed = run(capsys, "--depth", 1000, "--width", 20000)
    assert status == 1 and "over the limit" in printed.err


def test_the_variance_of_one_over_fan_in_is_called_xavier(capsys, tmp_path):
    _, printed = run(capsys, "--depth", 2, "--width", 20, "--out", tmp_path)
    assert [line[:16] for line in printed.out.splitlines()[4:6]] == ["Xavier, 1/fan_in"] * 2
