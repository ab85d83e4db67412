"""Fetches a data set once, checks it, and keeps it in the user's cache folder."""

from __future__ import annotations

import gzip
import hashlib
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import tinygrad_ko as tk

FILE_NAMES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


class Source(NamedTuple):
    """Where `FILE_NAMES` are, and the SHA-256 of each once unpacked: mirrors compress anew."""

    url: str
    digests: tuple[str, ...]


SOURCES = {
    "mnist": Source(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Source(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
}
#: The largest of these files unpacks to 47 MB.
_MAX_UNPACKED = 2**26


def fetch(name: str) -> Path:
    """The folder that holds the checked files of `SOURCES[name]`, unpacked for quick reading."""
    folder, source = tk.cache_folder() / "data" / name, SOURCES[name]
    for file_name, digest in zip(FILE_NAMES, source.digests, strict=True):
        path = folder / file_name.removesuffix(".gz")
        if not path.is_file() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
            _download(source.url + file_name, path, digest)
    return folder


def _download(url: str, path: Path, digest: str) -> None:
    import pooch

    def fetch_unpacked(url: str, output: str, _: Any) -> None:
        pooch.HTTPDownloader(timeout=30)(url, output, None)
        with gzip.open(output) as packed:
            content = packed.read(_MAX_UNPACKED)
        Path(output).write_bytes(content)

    print(f"Downloading {url}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    advice = "Try again, or put the four files in a folder and name that with root= or --data."
    try:
        pooch.retrieve(url, f"sha256:{digest}", path.name, path.parent, downloader=fetch_unpacked)
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{url} came truncated or altered, and was discarded. {advice}") from error
    except OSError as error:
        raise OSError(f"Could not download {url} to {path.parent} ({error}). {advice}") from error
