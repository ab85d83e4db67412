import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.mark.slow
def test_the_physics_informed_network_matches_the_known_solution():
    pinn = runpy.run_path(EXAMPLES / "pinn.py")
    assert pinn["largest_error"](pinn["solve"](steps=1000)) < 2e-3


def test_per_example_gradients_find_wrong_labels(capsys):
    runpy.run_path(EXAMPLES / "per_example_gradients.py")
    assert int(re.search(r"(\d+) of the 20", capsys.readouterr().out)[1]) >= 15  # chance gives 1


@pytest.mark.slow
def test_the_neural_ode_follows_trajectories_that_it_never_saw():
    assert runpy.run_path(EXAMPLES / "neural_ode.py")["learn"](1000) < 0.1  # states are near 1
