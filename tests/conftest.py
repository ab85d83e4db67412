import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tinygrad_ko.compiler.function import Compiled

os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder():
    """Keeps compiled code and downloads out of the user's own cache."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINYGRAD_KO_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of full data sets (mnist/, fashion-mnist/, tables/, shakespeare.txt)."""
    folder = os.environ.get("TINYGRAD_KO_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set TINYGRAD_KO_TEST_DATA to a folder with the full data sets")
    return Path(folder)


@pytest.fixture
def ctrl_c_raises():
    """A background job inherits a SIGINT that is ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture(autouse=True)
def compiled_code_runs(request, monkeypatch):
    """Fails a test whose compiled functions ran eagerly, and so agreed with eager mode trivially.

    A test that means them to is marked `falls_back`. The steps that `fit` compiles are exempt.
    """
    run_eagerly, functions = Compiled._run_eagerly, {}

    def noting(compiled, *args):
        result = run_eagerly(compiled, *args)
        if not getattr(compiled, "__module__", "").startswith("nn.training"):
            functions[compiled] = dict(compiled._fallbacks)
        return result

    monkeypatch.setattr(Compiled, "_run_eagerly", noting)
    yield
    if functions and not request.node.get_closest_marker("falls_back"):
        pytest.fail(f"Compiled functions ran eagerly: {list(functions.values())}", pytrace=False)
