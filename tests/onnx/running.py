"""Exports, checks the file, and runs it in ONNX Runtime."""

import numpy as np
import pytest

import nn
import tinygrad_ko as tk

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class Exported:
    def __init__(self, path, model, *example, **options):
        nn.export_onnx(model, *example, to=path, **options)
        self.model, self.proto = model, onnx.load(path)
        onnx.checker.check_model(self.proto, full_check=True)
        self.kinds = {node.op_type for node in self.proto.graph.node}
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, settings)

    def run(self, *args):
        arrays = [x for x in tk.trees.flatten(args)[0] if isinstance(x, np.ndarray)]
        names = [x.name for x in self.proto.graph.input]
        return self.session.run(None, dict(zip(names, arrays, strict=True)))

    def assert_agrees(self, *args):
        """With what the model itself gives for `args`."""
        tensors = tk.trees.map_leaves(lambda x: tk.Tensor(x) if type(x) is np.ndarray else x, args)
        with tk.no_grad(), tk.numpy_only(), np.errstate(all="ignore"):
            expected = tk.trees.flatten(self.model(*tensors), skip_none=True)[0]
        for theirs, ours in zip(self.run(*args), map(np.asarray, expected), strict=True):
            assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
            size = np.abs(ours[np.isfinite(ours)].astype(float)).max(initial=1)
            np.testing.assert_allclose(theirs, ours, rtol=1e-4, atol=1e-5 * size)


def noise(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def in_float32(tree):
    def narrowed(x):
        return x.astype(np.float32) if isinstance(x, np.ndarray) and x.dtype == np.float64 else x

    return tk.trees.map_leaves(narrowed, tree)
