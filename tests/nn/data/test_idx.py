import gzip

import numpy as np
import pytest

import nn
from nn.data.download import FILE_NAMES
from tests.nn.data.idx_files import CODES, encoded, four_arrays, write_folder

IMAGES, LABELS = four_arrays()[:2]


@pytest.mark.parametrize("dtype", CODES)
def test_every_element_type_is_read_in_native_order(tmp_path, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    (tmp_path / "a").write_bytes(encoded(array))
    np.testing.assert_array_equal(nn.data.read_idx(tmp_path / "a"), array, strict=True)


def unpacked(name):
    return name.removesuffix(".gz")


@pytest.mark.parametrize(
    ("rename", "zipped"),
    [
        (str, True),
        (str, False),
        (unpacked, False),
        (unpacked, True),
        (lambda name: unpacked(name).replace("-idx", ".idx"), False),
        (lambda name: name.replace("t10k", "test").replace("-", "_").upper(), True),
        (lambda name: name.replace(".gz", " (1).gz"), True),
        (lambda name: "emnist-digits-" + name, True),
        (lambda name: f"{unpacked(name)}/{unpacked(name)}", False),
    ],
)
def test_the_usual_spellings_are_found(tmp_path, rename, zipped):
    write_folder(tmp_path, rename=rename, zipped=zipped)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"left by macOS")
    train, test = nn.data.read_idx_folder(tmp_path)
    for found, expected in zip(train + test, four_arrays(), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_the_folder_of_torchvision_is_read(tmp_path):
    write_folder(tmp_path / "raw")
    np.testing.assert_array_equal(nn.data.read_idx_folder(tmp_path)[0][0], IMAGES)


def test_packed_and_unpacked_copies_may_lie_together_but_two_sets_may_not(tmp_path):
    write_folder(write_folder(tmp_path), rename=unpacked, zipped=False)
    assert len(nn.data.read_idx_folder(tmp_path)[0][0]) == 60
    write_folder(tmp_path, rename=lambda name: "other-" + name)
    with pytest.raises(ValueError, match="several data sets"):
        nn.data.read_idx_folder(tmp_path)


@pytest.mark.parametrize(
    ("index", "content", "message"),
    [
        (0, encoded(IMAGES)[:-1], "truncated"),
        (0, encoded(IMAGES)[:9], "truncated"),
        (0, gzip.compress(encoded(IMAGES))[:-30], "truncated"),
        (0, gzip.compress(encoded(IMAGES))[:-8] + bytes(8), "damaged"),
        (0, encoded(IMAGES) + b"\0", "more than"),
        (0, b"", "not an IDX file"),
        (0, b"<html>Not found</html>", "not an IDX file"),
        (0, b"\0\0\x08\x03" + b"\xff" * 12, "over the limit"),
        (0, encoded(LABELS), "should hold images"),
        (1, encoded(IMAGES), "should hold labels"),
        (3, encoded(LABELS), "21 images, but .* 60 labels"),
        (2, encoded(IMAGES[:21, :2]), r"\(4, 3\), but .* \(2, 3\)"),
        (2, encoded(IMAGES[:21] / 255), "uint8 images .*, but .* float64"),
        (0, encoded(np.insert(IMAGES / 255, 2, np.nan, 0)), "NaN or infinity in image 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, index, content, message):
    (write_folder(tmp_path) / FILE_NAMES[index]).write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        nn.data.load_mnist(root=tmp_path)
    assert FILE_NAMES[index] in str(caught.value)


def test_a_missing_file_is_named(tmp_path):
    (write_folder(tmp_path) / FILE_NAMES[3]).unlink()
    with pytest.raises(FileNotFoundError, match="t10k-labels-idx1-ubyte"):
        nn.data.load_mnist(root=tmp_path)


def test_the_sample_in_each_arrangement():
    (x, t), (x_test, t_test) = nn.data.load_mnist_sample()
    assert (x.shape, x.dtype, x.min(), x.max()) == ((5000, 784), np.float32, 0, 1)
    assert (set(np.bincount(t)), set(np.bincount(t_test))) == ({500}, {100})
    assert t[:5].tolist() == [5, 0, 4, 1, 9]
    _, (raw, hot) = nn.data.load_mnist_sample(normalize=False, flatten=False, one_hot_label=True)
    assert (raw.shape, raw.dtype, raw.flags.writeable) == ((1000, 1, 28, 28), np.uint8, True)
    np.testing.assert_allclose(raw.reshape(1000, -1) / 255, x_test, rtol=1e-7)
    np.testing.assert_array_equal(hot, np.eye(10)[t_test])
