"""Small IDX files for tests."""

import gzip

import numpy as np

from nn.data.download import FILE_NAMES

CODES = {"u1": 8, "i1": 9, "i2": 11, "i4": 12, "f4": 13, "f8": 14}


def encoded(array):
    header = bytes([0, 0, CODES[array.dtype.str[1:]], array.ndim])
    body = array.astype(array.dtype.newbyteorder(">")).tobytes()
    return header + np.array(array.shape, ">u4").tobytes() + body


def four_arrays(labels=(0, 1, 2)):
    """Images of 4 by 3 with a bright column that gives away the label, in `FILE_NAMES` order."""
    rng, arrays = np.random.default_rng(0), []
    for count in (60, 21):
        kinds = np.arange(count) % 3
        images = rng.integers(0, 60, (count, 4, 3), dtype=np.uint8)
        images[np.arange(count), :, kinds] = 255
        arrays += [images, np.array(labels, np.uint8)[kinds]]
    return arrays


def write_folder(folder, arrays=None, rename=lambda name: name, zipped=True):
    folder.mkdir(exist_ok=True)
    for name, array in zip(FILE_NAMES, arrays or four_arrays(), strict=True):
        path = folder / rename(name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(encoded(array)) if zipped else encoded(array))
    return folder
