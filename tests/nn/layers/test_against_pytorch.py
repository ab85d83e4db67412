"""From the same weights, outputs, gradients and state are PyTorch's."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import nn
import tinygrad_ko as tk
from tests.nn.layers.table import ROWS, leaves, scalar, tracked

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def to_torch(tree, track=False):
    def convert(x):
        if not isinstance(x, np.ndarray | np.generic):
            return x
        return torch.tensor(x, requires_grad=track and x.dtype.kind == "f")

    return tk.trees.map_leaves(convert, tree)


def assert_same(ours, theirs):
    for mine, expected in zip(leaves(ours), leaves(theirs), strict=True):
        expected = expected.detach().numpy()
        np.testing.assert_allclose(mine.numpy(), expected, rtol=1e-9, atol=1e-11, strict=True)


def compare(ours, theirs, inputs, call=None):
    my_inputs, their_inputs = tracked(inputs), to_torch(inputs, track=True)
    out, expected = ours(*my_inputs, **call or {}), theirs(*their_inputs, **to_torch(call or {}))
    assert_same(out, expected)
    scalar(out).backward()
    scalar(expected, torch.tensor).backward()
    assert_same([x.grad for x in leaves(my_inputs)], [x.grad for x in leaves(their_inputs)])


def compare_function(name, inputs, *args, **kwargs):
    def call(library):
        return lambda *arrays: getattr(library.functional, name)(*arrays, *args, **kwargs)

    compare(call(nn), call(torch.nn), inputs)


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_layer(row):
    rng = row.rng()
    ours, theirs = row.layer(rng), row.build(torch.nn, torch.tensor).double()
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})
    if row.name == "Hardsigmoid":  # PyTorch's rule has 1 / 6 in float32
        theirs.forward = lambda x: torch.nn.functional.relu6(x + 3) / 6
    if row.name == "CTCLoss":  # PyTorch's gradient is right only once it has passed a log-softmax
        for layer in (ours, theirs):
            layer.register_forward_pre_hook(lambda _, args: (args[0].log_softmax(-1), *args[1:]))
    for _ in range(2):
        compare(ours, theirs, *row.arguments(rng))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same(ours.state_dict(), dict(theirs.state_dict()))
    assert_same([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


@settings(max_examples=150)
@given(pairs(1, 9), pairs(1, 4), pairs(1, 4), pairs(0, 4), pairs(1, 3), st.integers(1, 2))
def test_any_convolution(size, kernel, stride, padding, dilation, groups):
    assume(all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(size, padding, dilation, kernel)))  # noqa: B905
    inputs = normal((2, 2 * groups, *size), (3 * groups, 2, *kernel), 3 * groups)
    compare_function("conv2d", inputs, stride, padding, dilation, groups)


@settings(max_examples=150)
@given(pairs(1, 5), pairs(1, 4), pairs(1, 4), pairs(0, 3), pairs(0, 3), pairs(1, 3), st.booleans())
def test_any_transposed_convolution(size, kernel, stride, padding, extra, dilation, grouped):
    extra = tuple(np.array(extra) % np.maximum(stride, dilation))
    reach = (np.array(size) - 1) * stride + (np.array(kernel) - 1) * dilation
    assume(np.all(reach >= 2 * np.array(padding)))
    inputs = normal((2, 4, *size), (4, 3, *kernel), 3 + 3 * grouped)
    compare_function("conv_transpose2d", inputs, stride, padding, extra, 1 + grouped, dilation)


@settings(max_examples=100)
@given(pairs(6, 11), pairs(1, 6), pairs(1, 4), pairs(0, 3), st.booleans(), st.booleans())
def test_any_pooling_with_ties(size, kernel, stride, padding, ceil_mode, count_include_pad):
    padding = tuple(min(p, k // 2) for p, k in zip(padding, kernel, strict=True))
    inputs = [np.round(normal((2, 2, *size))[0])]
    compare_function("max_pool2d", inputs, kernel, stride, padding, 1, ceil_mode)
    compare_function("avg_pool2d", inputs, kernel, stride, padding, ceil_mode, count_include_pad)


@given(pairs(1, 11), pairs(1, 7))
def test_any_adaptive_pooling_with_ties(size, output_size):
    inputs = [np.round(normal((2, 2, *size))[0])]
    compare_function("adaptive_max_pool2d", inputs, output_size)
    compare_function("adaptive_avg_pool2d", inputs, output_size)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_batches_large_enough_to_be_worked_in_blocks(groups):
    def network(library):
        F = library.functional
        return lambda x, w, v, b: F.max_pool2d(
            F.gelu(F.conv2d(F.conv2d(x, w, padding=1), v, b, groups=groups), approximate="tanh"), 2
        )

    inputs = normal((37, 3, 34, 34), (8, 3, 3, 3), (8, 8 // groups, 3, 3), 8)
    compare(network(nn), network(torch.nn), [x * 0.3 for x in inputs])


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 4), (5, 4), (5, 2)], {}),
        ([(2, 3, 4, 4), (2, 3, 6, 4), (2, 3, 6, 2)], {"is_causal": True, "scale": 0.3}),
        ([(2, 3, 4, 4), (1, 3, 6, 4), (1, 1, 6, 2), (3, 1, 6)], {}),
        ([(2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)], {"enable_gqa": True}),
        ([(21, 2, 90, 4)] * 3, {"is_causal": True}),
        ([(21, 2, 90, 4)] * 3 + [(21, 1, 1, 90)], {}),
    ],
)
def test_attention(shapes, options):
    compare_function("scaled_dot_product_attention", normal(*shapes), **options)


def test_attention_with_a_query_that_may_look_nowhere():
    mask = np.array([[True, False, True], [False, False, False]])
    compare_function("scaled_dot_product_attention", [*normal((2, 4), (3, 4), (3, 2)), mask])


@pytest.mark.parametrize(
    "args",
    [
        ((1, 2), "constant", 3.0),
        ((-1, 2, 1, -2),),
        ((2, 1, 1, 0), "reflect"),
        ((2, 1, 1, 0), "replicate"),
        ((2, 1, 1, 0), "circular"),
    ],
)
def test_pad(args):
    compare_function("pad", normal((1, 2, 3, 4)), *args)


@settings(max_examples=200)
@given(
    pairs(2, 12),
    st.one_of(
        st.fixed_dictionaries({"size": pairs(1, 25)}),
        st.fixed_dictionaries({"scale_factor": st.sampled_from([0.5, 0.7, 1, 1.6, 2, (3, 2.5)])}),
    ),
    st.sampled_from(["nearest", "nearest-exact", "bilinear", "bicubic"]),
    st.booleans(),
)
def test_any_interpolation(lengths, size, mode, aligned):
    aligned = None if "nearest" in mode else aligned
    inputs = normal((2, 2, *lengths))
    compare_function("interpolate", inputs, **size, mode=mode, align_corners=aligned)


def test_normalize():
    compare_function("normalize", normal((3, 4)))
    compare_function("normalize", normal((3, 4)), p=1, dim=0)


def test_the_padding_row_of_an_embedding_is_not_learnt():
    compare_function("embedding", [np.array([0, 2, 1, 2]), *normal((3, 2))], padding_idx=-1)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_packed_sequences(kind):
    def network(library):
        rnn = library.utils.rnn

        def call(x, *state):
            packed = rnn.pack_padded_sequence(x, [2, 4, 1], True, enforce_sorted=False)
            out, last = layers[library](packed, state if kind == "LSTM" else state[0])
            again = rnn.PackedSequence(out.data * 2, *out[1:])
            return [*out, last, *rnn.pad_packed_sequence(again, padding_value=7.0)]

        return call

    layers = {x: getattr(x, kind)(3, 2, 2, bidirectional=True).double() for x in (nn, torch.nn)}
    layers[nn].load_state_dict({k: v.numpy() for k, v in layers[torch.nn].state_dict().items()})
    x, *state = normal((3, 5, 3), *[(4, 3, 2)] * (1 + (kind == "LSTM")))
    x[0, 2:] = np.nan  # padding is never read
    compare(network(nn), network(torch.nn), [x, *state])
    assert_same(*([p.grad for p in layer.parameters()] for layer in layers.values()))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_unpacking_lists_of_sequences(side):
    def call(rnn):
        return lambda *parts: [
            rnn.pad_sequence(parts, padding_value=-1.0, padding_side=side),
            rnn.unpack_sequence(rnn.pack_sequence(parts)),
        ]

    compare(call(nn.utils.rnn), call(torch.nn.utils.rnn), normal((3, 2), (3, 2), (1, 2)))


@pytest.mark.parametrize("align_corners", [False, True])
def test_affine_grid(align_corners):
    compare_function("affine_grid", normal((2, 2, 3)), (2, 1, 3, 4), align_corners)
    compare_function("affine_grid", normal((1, 3, 4)), (1, 1, 2, 3, 4), align_corners)


def test_output_size_of_a_transposed_convolution():
    layer = nn.ConvTranspose2d(1, 1, 3, stride=2, padding=1)
    assert layer(tk.ones(1, 1, 4, 4), output_size=(1, 1, 8, 7)).shape == (1, 1, 8, 7)
    with pytest.raises(ValueError, match=r"from \[7 7\] to \[8 8\]"):
        layer(tk.ones(1, 1, 4, 4), output_size=(9, 8))
