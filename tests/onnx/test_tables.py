"""Every op and layer of the test tables either agrees in ONNX Runtime, or is refused by name."""

import re

import pytest

from tests.nn.layers.table import ROWS as LAYERS
from tests.onnx.running import Exported, in_float32
from tests.ops.table import ROWS as OPS
from tinygrad_ko.onnx.translating import ROWS


def assert_agrees_or_is_refused(path, function, *arrays):
    try:
        exported = Exported(path, function, *arrays, varying={})
    except ValueError as error:
        refused = re.match(r"Cannot export (.+?) \(at ", str(error))
        assert refused and not path.exists()
        assert refused[1] not in ROWS or "complex" in str(error)
    else:
        exported.assert_agrees(*arrays)


@pytest.mark.slow
@pytest.mark.parametrize("row", OPS, ids=repr)
def test_ops(row, tmp_path):
    example = row.samples[0]
    arrays = in_float32(example.smooth_point())
    if not arrays:
        pytest.skip("this call takes no array")
    assert_agrees_or_is_refused(tmp_path / "f.onnx", example.ours, *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("row", LAYERS, ids=str)
def test_layers(row, tmp_path):
    rng = row.rng()
    layer = row.layer(rng).float().eval()
    args, call = in_float32(row.arguments(rng))
    assert_agrees_or_is_refused(tmp_path / "f.onnx", lambda *xs: layer(*xs, **call), *args)
