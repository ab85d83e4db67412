import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

import nn
from nn.cli import main
from nn.data import download
from tests.nn.data.idx_files import encoded, four_arrays, write_folder

REAL_SOURCES = dict(download.SOURCES)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder served on loopback in place of every real host, and the list of requests."""
    folder, requests = write_folder(tmp_path / "served"), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    digests = tuple(hashlib.sha256(encoded(array)).hexdigest() for array in four_arrays())
    for name in download.SOURCES:
        source = download.Source(f"http://127.0.0.1:{server.server_port}/", digests)
        monkeypatch.setitem(download.SOURCES, name, source)
    monkeypatch.setenv("TINYGRAD_KO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder, requests
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("load", [nn.data.load_mnist, nn.data.load_fashion_mnist])
def test_files_are_fetched_once_and_again_only_if_damaged(served, tmp_path, load):
    _, requests = served
    load()
    load()
    assert len(requests) == 4
    (cached,) = tmp_path.glob("cache/data/*/train-images*")
    cached.write_bytes(cached.read_bytes()[:-1] + b"\x01")
    (x, _), _ = load(normalize=False)
    assert requests[4:] == ["/" + download.FILE_NAMES[0]]
    np.testing.assert_array_equal(x, four_arrays()[0].reshape(60, -1))


@pytest.mark.parametrize(
    "spoil",
    [lambda old: old[:-20], lambda old: b"<html>", lambda old: gzip.compress(b"other bytes")],
)
def test_a_bad_download_is_named_and_not_kept(served, tmp_path, spoil):
    path = served[0] / download.FILE_NAMES[0]
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match="train-images-idx3-ubyte.gz came truncated or altered"):
        nn.data.load_mnist()
    assert not list(tmp_path.glob("cache/data/mnist/*"))


def test_a_failed_request_says_what_else_to_do(served):
    (served[0] / download.FILE_NAMES[1]).unlink()
    with pytest.raises(OSError, match="Could not download .*train-labels.*404.*--data"):
        nn.data.load_mnist()


def test_the_command_line_downloads_by_name(served, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--data", "mnist", "--steps", "1", "--out", str(tmp_path / "out")])
    assert len(served[1]) == 4 and (tmp_path / "out/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_SOURCES)
def test_the_digests_are_those_of_the_real_files(real_data, name):
    files = (gzip.decompress((real_data / name / f).read_bytes()) for f in download.FILE_NAMES)
    assert tuple(hashlib.sha256(file).hexdigest() for file in files) == REAL_SOURCES[name].digests
