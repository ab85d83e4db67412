import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
