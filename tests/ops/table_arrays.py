"""The rows of the functions that reduce, rearrange, index, write and create."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from tests.ops.rows import (
    Row,
    any_axes,
    array,
    axis_in,
    axis_or_none,
    booleans,
    calls,
    integers,
    one_of,
    together,
)
from tinygrad_ko.testing.strategies import POSITIVE, REALS, arrays, shapes

FLAG, OFFSET = st.booleans(), st.integers(-3, 3)
FULL, LINES = array(min_side=1), array(1, min_side=1)


def rows(names, arguments, **options):
    return [Row(name, arguments, **options) for name in names.split()]


def reducing(x=None, **more):
    return calls(array() if x is None else x, axis=any_axes, keepdims=FLAG, **more)


def alike(x):
    return arrays(x.shape)


def ascending(count):
    return arrays(count, POSITIVE).map(lambda steps: (steps / 3 + 0.2).cumsum() - 1)


def several(min_dims=0):
    return array(min_dims, 2).flatmap(lambda x: st.lists(alike(x), min_size=1, max_size=3))


@st.composite
def joining(draw):
    x = draw(array(1))
    axis = draw(axis_in(x))
    lengths = draw(st.lists(st.integers(0, 2), max_size=2))
    others = [
        draw(alike(np.zeros(x.shape).sum(axis, keepdims=True).repeat(n, axis))) for n in lengths
    ]
    return ([x, *others],), {"axis": draw(one_of(axis, None))}


def two_axes(x):
    return st.permutations(range(-x.ndim, 0)).map(lambda order: tuple(order[:2]))


def basic_keys(x):
    return hnp.basic_indices(x.shape, allow_newaxis=True)


@st.composite
def advanced_keys(draw, x):
    """Integer arrays and masks, mixed with integers, slices, None and an ellipsis."""
    shape, key = draw(shapes(0, 2, 1, 2)), []
    for length in x.shape[: draw(st.integers(1, x.ndim))]:
        positions = integers(shape, -length, length - 1)
        key.append(draw(st.one_of(positions, st.slices(length), st.integers(-length, length - 1))))
        key += [None] * (draw(st.integers(0, 4)) == 4)
    return (*key, ...) if draw(FLAG) else tuple(key)


def mask_keys(x):
    """As lists, since a shape that depends on a Tensor can be neither traced nor batched."""
    masks = st.integers(1, x.ndim).flatmap(lambda rank: booleans(x.shape[:rank]))
    last = booleans(x.shape[-1:]).map(lambda mask: (..., mask.tolist()))
    return masks.map(np.ndarray.tolist) | last


@st.composite
def assigning(draw, keys):
    x = draw(LINES)
    key = draw(keys(x))
    place = x[key].shape
    return (x, key, draw(arrays(place) | arrays(place[1:]) | st.just(2.0))), {}


@st.composite
def along_axis(draw):
    x = draw(LINES)
    axis = draw(axis_in(x))
    shape = x.take([0] * draw(st.integers(1, 3)), axis).shape
    return (x, draw(integers(shape, -x.shape[axis], x.shape[axis] - 1)), axis), {}


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def into_copy(write, target, *args, **kwargs):
    """The copy depends on every array, so that it is a Tensor, or batched, if any of them is."""
    arrays = [arg for arg in (*args, *kwargs.values()) if hasattr(arg, "shape")]
    target = (target + 0 * sum(arg.sum() for arg in arrays)).astype(target.dtype)
    write(target, *args, **kwargs)
    return target


def scattered(values, index, shape):
    out = np.zeros(shape, values.dtype)
    np.add.at(out, index, values)
    return out


def embedded(first, second, keys, shape):
    return assigned(np.zeros(shape, first.dtype), keys[0], first) + assigned(
        np.zeros(shape, first.dtype), keys[1], second
    )


def windowed(x, size, stride, dilation):
    every = sliding_window_view(x, (size[0] - 1) * dilation[0] + 1, -1)
    return every[..., :: stride[0], :: dilation[0]]


def overlap_added(parts, shape, **window):
    out = np.zeros(shape, parts.dtype)
    np.add.at(out, windowed(np.arange(*shape), **window), parts)
    return out


def widths(x):
    pair = st.tuples(st.integers(0, 4), st.integers(0, 2))
    return st.integers(0, 2) | pair | st.tuples(*[pair] * x.ndim)


def attending(*value):
    mask = arrays((2, 3)) | one_of(np.array([True, False, True]))
    return calls(arrays((2, 2, 2)), arrays((3, 2)), *value, mask, causal=st.booleans())


def weights(q, k, mask, causal):
    scores = q @ k.mT / 2**0.5 + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    scores = np.where(np.tri(2, 3) + (not causal), scores, -np.inf)
    return special.softmax(scores.astype(q.dtype), -1)


def ordered(x, kth, axis):
    return np.sort(x, axis)


def with_a_gap(function, x, *args, **kwargs):
    x = x * 1
    x[(0,) * (x.ndim - 1) + (1,)] = np.nan
    return function(x, *args, **kwargs)


SPREAD = array(1, 2, min_side=2)
PAD_MODES = one_of("edge", "reflect", "symmetric", "wrap", "mean", "maximum", "minimum")
UNEVEN = arrays((3, 3)).map(lambda x: x / 9 + np.eye(3))
STEPS = one_of((1,), (2,))

ROWS = [
    *rows("sum prod nansum any all count_nonzero", reducing()),
    *rows("mean nanmean nanvar average", reducing(FULL)),
    *rows("max min nanmax nanmin ptp", reducing(), kinks=True),
    Row("var", reducing(FULL)),
    *rows("std nanstd", reducing(FULL), kinks=True),
    *rows("var std", calls(SPREAD, axis=axis_or_none, ddof=1), kinks=True),
    Row("average", reducing(FULL, weights=lambda x: arrays(x.shape, POSITIVE)), integers=False),
    Row("average", calls(LINES, 0, lambda x: arrays(len(x), POSITIVE), True), integers=False),
    Row("cov", calls(SPREAD, lambda x: st.none() | alike(x), FLAG, FLAG)),
    Row("corrcoef", calls(UNEVEN, st.none() | UNEVEN, FLAG), integers=False),
    *rows("argmax argmin", calls(array(), axis=axis_or_none, keepdims=FLAG)),
    *rows("cumsum cumprod", calls(array(max_dims=2, max_side=5), axis=axis_or_none)),
    *rows("sort argsort", calls(array(1), axis=axis_or_none, stable=True), kinks=True),
    Row("median", reducing(FULL), kinks=True, complex=False),
    Row("partition", calls(LINES, one_of(0, -1), axis_or_none), ordered, kinks=True),
    Row("argpartition", calls(LINES, 0, axis_in), lambda x, k, axis: x.argsort(axis, "stable")),
    *rows("cumulative_sum cumulative_prod", calls(array(1), axis=axis_in, include_initial=FLAG)),
    *rows(
        "nansum nanprod nanmean nanvar",
        calls(SPREAD, axis=axis_or_none),
        via=with_a_gap,
        integers=False,
    ),
    *rows(
        "nancumsum nancumprod nanargmax nanargmin",
        calls(SPREAD, axis=axis_or_none),
        via=with_a_gap,
        integers=False,
        kinks=True,
    ),
    *(
        Row(name, calls(SPREAD, *q, axis=axis_or_none), None, True, with_a_gap, False, False)
        for name, *q in [("nanmedian",), ("nanquantile", 0.3), ("nanpercentile", 100.0)]
    ),
    Row("unwrap", calls(array(1, 2, 1), one_of(None, 2.5), axis_in, period=2.0), kinks=True),
    Row("quantile", calls(FULL, one_of(0.0, 0.3, 1.0), axis=any_axes), kinks=True),
    Row("percentile", calls(FULL, 70.0, axis=axis_or_none, keepdims=FLAG), kinks=True),
    Row("diff", calls(array(1), st.integers(0, 3), axis_in)),
    Row("diff", calls(LINES, axis=axis_in, prepend=arrays(()), append=alike)),
    Row("trapezoid", calls(LINES, lambda y: st.none() | alike(y), axis=axis_in)),
    Row("ediff1d", calls(array(), st.none() | array(0, 1), st.none() | arrays(()))),
    Row(
        "geomspace",
        calls(arrays(2, POSITIVE), arrays((), POSITIVE), st.integers(1, 4), FLAG, axis=-1),
        lambda *ends, **how: np.geomspace(*(x * np.float64(1) for x in ends[:2]), *ends[2:], **how),
    ),
    Row("trapezoid", calls(LINES, lambda y: arrays(len(y)), axis=0)),
    Row("gradient", calls(SPREAD, one_of(1, 0.5), axis=axis_or_none)),
    Row("gradient", calls(SPREAD, lambda y: ascending(len(y)), axis=0), integers=False),
    Row(
        "interp",
        calls(array(0, 2), ascending(3), arrays(3), one_of(None, 7.0)),
        kinks=True,
        integers=False,
    ),
    Row("softmax", calls(LINES, axis=any_axes), special.softmax, complex=False),
    Row(
        "attention",
        attending(arrays((1, 3, 2))),
        lambda q, k, v, *rest, **how: weights(q, k, *rest, **how) @ v,
        integers=False,
        complex=False,
    ),
    Row("attention_weights", attending(), weights, integers=False, complex=False),
    Row("log_softmax", calls(LINES, axis=any_axes), special.log_softmax, complex=False),
    Row("logsumexp", reducing(LINES), special.logsumexp, complex=False),
    Row(
        "topk",
        calls(array(1, 1, 2), 2, largest=False),
        lambda x, k, largest: (np.sort(x)[:k], np.argsort(x, stable=True)[:k]),
        kinks=True,
    ),
    # Shapes
    Row("reshape", calls(array(), lambda x: one_of(x.shape[::-1], -1), order=one_of("C", "F"))),
    *rows("ravel squeeze transpose atleast_1d atleast_2d atleast_3d", calls(array())),
    Row("rollaxis", calls(array(1), axis_in, lambda x: st.integers(-x.ndim, x.ndim))),
    Row("resize", calls(array(), shapes(0, 2))),
    Row(
        "apply_along_axis",
        calls(LINES, axis_in, one_of(np.sum, np.cumprod, lambda x: np.outer(x, x))),
        via=lambda apply, x, axis, function: apply(function, axis, x),
    ),
    Row("flatten", calls(array()), np.ndarray.flatten),
    Row("transpose", calls(array(), lambda x: st.permutations(range(-x.ndim, 0)))),
    Row("squeeze", calls(array(1), axis_in)),
    Row("expand_dims", calls(array(), lambda x: axis_in(x, 1) | st.just((0, -1)))),
    *rows("swapaxes moveaxis", calls(array(1), axis_in, axis_in)),
    Row("moveaxis", calls(array(2), two_axes, two_axes)),
    *rows("matrix_transpose fliplr flipud", calls(array(2))),
    Row(
        "broadcast_to",
        calls(array(0, 2, 1), lambda x: hnp.broadcastable_shapes(x.shape, max_dims=3)),
    ),
    Row("broadcast_arrays", together(REALS, REALS)),
    Row("meshgrid", calls(array(1, 1), array(1, 1), indexing=one_of("xy", "ij"), sparse=FLAG)),
    Row("concatenate", joining()),
    Row("stack", calls(several(), lambda parts: axis_in(parts[0], 1))),
    *rows("hstack vstack dstack column_stack", calls(several())),
    Row("append", calls(array(), alike, axis_or_none)),
    Row("block", calls(several() | several().map(lambda row: [row, row[::-1]]))),
    Row("block", calls(st.tuples(arrays(2), arrays(3)).map(lambda x: [[x[0], 1.0], [x[1]]]))),
    Row("insert", calls(LINES, one_of(0, -1, [1], [1, 0], slice(2)), array(0, 1), axis_or_none)),
    Row("insert", calls(arrays((2, 2)), one_of(1, [1], [1, 0]), arrays((2, 2)), axis_in)),
    Row("insert", calls(LINES, one_of(1, [0], [1, 0]), arrays(()), axis_or_none)),
    Row("delete", calls(LINES, one_of(0, [-1], slice(1, None)), axis_or_none)),
    *rows(
        "split array_split",
        calls(array(1), st.integers(1, 3) | st.lists(OFFSET, max_size=2), axis_in),
    ),
    *rows("hsplit vsplit dsplit", calls(array(3), one_of([1], 1))),
    Row("unstack", calls(LINES, axis=axis_in)),
    Row("chunk", calls(arrays((5, 2)), 3), lambda x, chunks: np.split(x, [2, 4])),
    Row("tile", calls(array(0, 2), st.integers(0, 2) | st.lists(st.integers(1, 2), max_size=3))),
    Row("repeat", calls(array(), st.integers(0, 2), axis_or_none)),
    Row("repeat", calls(LINES, lambda x: integers(len(x), 0, 2).map(np.ndarray.tolist), 0)),
    Row("flip", calls(array(), any_axes)),
    Row("rot90", calls(array(2), OFFSET, two_axes)),
    Row("roll", calls(array(), OFFSET, axis_or_none)),
    Row(
        "roll",
        calls(array(1), st.tuples(OFFSET, OFFSET), lambda x: st.tuples(axis_in(x), axis_in(x))),
    ),
    Row("pad", calls(array(1, 2), widths, constant_values=one_of(0, 2, (1, -1)) | arrays(()))),
    Row("pad", calls(array(1, 2, 1), widths, PAD_MODES), kinks=True),
    *rows("diag diagflat", calls(array(1, 2), OFFSET)),
    *rows("tril triu", calls(array(1), OFFSET)),
    *rows("diagonal trace", calls(array(2), OFFSET, axis_in, axis_in)),
    Row("windows", calls(arrays((2, 5)), size=STEPS, stride=STEPS, dilation=STEPS), windowed),
    *[
        Row(
            "overlap_add",
            calls(arrays(parts), shape=(6,), size=parts[1:], stride=(step,), dilation=(1,)),
            overlap_added,
        )
        for parts, step in [((5, 2), 1), ((2, 4), 2)]
    ],
    Row(
        "embed", calls(arrays((2, 2)), arrays(3), keys=(np.s_[:, 1:], (0,)), shape=(2, 3)), embedded
    ),
    # Indexing
    Row("getitem", calls(array(), basic_keys), np.ndarray.__getitem__),
    Row("getitem", calls(LINES, advanced_keys), np.ndarray.__getitem__),
    Row("getitem", calls(LINES, mask_keys), np.ndarray.__getitem__),
    *(
        Row("with_item", assigning(keys), assigned)
        for keys in (basic_keys, advanced_keys, mask_keys)
    ),
    Row("with_item", calls(FULL, lambda x: booleans(x.shape), arrays(())), assigned),
    Row(
        "take",
        calls(FULL, integers((2,), -4, 4), axis_or_none, mode=one_of("wrap", "clip", "raise")),
    ),
    Row("take", calls(FULL, one_of(0, -1, [[0], [0]]), axis_or_none)),
    Row(
        "choose",
        calls(integers((2,), -1, 3), several(), mode=one_of("wrap", "clip", "raise")),
        via=lambda choose, index, choices, mode: choose(index, [x * 1 for x in choices], mode=mode),
    ),
    Row("compress", calls(one_of([True, False], [0, 1], []), array(1, min_side=2), axis=0)),
    Row("extract", calls([[True, False], [True, True]], arrays((2, 2)))),
    Row(
        "bincount",
        calls(integers((4,), 0, 3), st.none() | arrays(4), minlength=5),
    ),
    Row("take_along_axis", along_axis()),
    Row("gather", calls(arrays((3, 2)), integers((4,), -3, 2)), np.ndarray.__getitem__),
    Row("scatter_add", calls(arrays((4, 2)), integers((4,), -3, 2), shape=(3, 2)), scattered),
    # Writing
    Row(
        "copyto",
        calls(LINES, lambda x: arrays(x.shape[1:]), where=lambda x: booleans(x.shape)),
        via=into_copy,
    ),
    Row(
        "put",
        calls(LINES, integers((3,), -2, 5), array(0, 1, 1), one_of("wrap", "clip")),
        via=into_copy,
    ),
    *rows(
        "putmask place", calls(LINES, lambda x: booleans(x.shape), array(1, 1, 1)), via=into_copy
    ),
    Row("fill_diagonal", calls(array(2, 2, 1), array(0, 1, 1)), via=into_copy),
    Row(
        "put_along_axis", calls(arrays((2, 3)), integers((2, 2), 0, 2), arrays(2), 1), via=into_copy
    ),
    # Creation
    *rows("zeros ones", calls(shapes(min_side=0), one_of(float, np.float32, bool))),
    *rows("zeros_like ones_like", calls(array(), one_of(None, np.int8))),
    Row("empty", calls(shapes()), np.zeros),
    Row("empty_like", calls(array()), np.zeros_like),
    *rows("array asarray", calls(several())),
    Row("tensor", calls([[1, 2]], one_of(None, np.float32)), np.array),
    Row("full", calls(shapes(), arrays(()) | st.just(3))),
    Row("full_like", calls(array(), arrays(()) | st.just(3))),
    Row("arange", calls(OFFSET, 4, one_of(1, 0.5))),
    *rows("eye tri", calls(st.integers(0, 3), 2, OFFSET)),
    Row("identity", calls(st.integers(0, 3))),
    *rows(
        "linspace logspace",
        calls(array(0, 1, 1), alike, st.integers(1, 4), FLAG, axis=one_of(0, -1)),
    ),
]
