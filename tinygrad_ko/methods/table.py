"""The table of Tensor's methods. Each is a function that takes the Tensor as its first argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from tinygrad_ko import ops, torch_ops
from tinygrad_ko.core.tensor import Tensor
from tinygrad_ko.methods import conversions, shared, updates
from tinygrad_ko.methods.conversions import cast_to
from tinygrad_ko.methods.shared import either
from tinygrad_ko.methods.updates import in_place, keeping_shape
from tinygrad_ko.torch_ops import creation, indexing, shapes
from tinygrad_ko.torch_ops.arguments import Device


def numpy_method(name: str) -> Callable[..., Tensor]:
    """The function `tk.<name>` as a method."""
    function = inspect.unwrap(getattr(ops, name))

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, function.__doc__
    return method


class Methods:
    __slots__ = ()

    # Of an ndarray, and the same or absent in PyTorch

    argpartition = numpy_method("argpartition")
    astype = numpy_method("astype")
    clip = numpy_method("clip")
    conj = conjugate = numpy_method("conjugate")
    copy = numpy_method("copy")
    dot = numpy_method("dot")
    ravel = numpy_method("ravel")
    round = numpy_method("round")
    swapaxes = numpy_method("swapaxes")
    trace = numpy_method("trace")
    fill = updates.fill

    # Of both: `shared` has the rule

    all = either("all")
    any = either("any")
    argmin = either("argmin")
    cumprod = either("cumprod")
    cumsum = either("cumsum")
    diagonal = either("diagonal")
    prod = either("prod")
    take = either("take")
    argmax = shared.argmax
    argsort = shared.argsort
    flatten = shared.flatten
    mean = shared.mean
    nonzero = shared.nonzero
    put = shared.put
    repeat = shared.repeat
    reshape = shared.reshape
    sort = shared.sort
    squeeze = shared.squeeze
    sum = shared.sum
    transpose = shared.transpose
    view = shared.view
    max: shared.Extreme = shared.extreme("max")
    min: shared.Extreme = shared.extreme("min")
    std = shared.deviation("std")
    var = shared.deviation("var")

    # Of PyTorch: elementwise

    absolute = abs = torch_ops.abs
    arccos = acos = torch_ops.acos
    arccosh = acosh = torch_ops.acosh
    add = torch_ops.add
    addcdiv = torch_ops.addcdiv
    addcmul = torch_ops.addcmul
    allclose = torch_ops.allclose
    angle = torch_ops.angle
    arcsin = asin = torch_ops.asin
    arcsinh = asinh = torch_ops.asinh
    arctan = atan = torch_ops.atan
    arctan2 = atan2 = torch_ops.atan2
    arctanh = atanh = torch_ops.atanh
    bitwise_and = torch_ops.bitwise_and
    bitwise_left_shift = torch_ops.bitwise_left_shift
    bitwise_not = torch_ops.bitwise_not
    bitwise_or = torch_ops.bitwise_or
    bitwise_right_shift = torch_ops.bitwise_right_shift
    bitwise_xor = torch_ops.bitwise_xor
    ceil = torch_ops.ceil
    clamp = torch_ops.clamp
    clamp_max = torch_ops.clamp_max
    clamp_min = torch_ops.clamp_min
    copysign = torch_ops.copysign
    cos = torch_ops.cos
    cosh = torch_ops.cosh
    deg2rad = torch_ops.deg2rad
    digamma = torch_ops.digamma
    divide = div = torch_ops.div
    eq = torch_ops.eq
    equal = torch_ops.equal
    erf = torch_ops.erf
    erfc = torch_ops.erfc
    erfinv = torch_ops.erfinv
    exp = torch_ops.exp
    exp2 = torch_ops.exp2
    expm1 = torch_ops.expm1
    float_power = torch_ops.float_power
    floor = torch_ops.floor
    floor_divide = torch_ops.floor_divide
    fmax = torch_ops.fmax
    fmin = torch_ops.fmin
    fmod = torch_ops.fmod
    frac = torch_ops.frac
    greater_equal = ge = torch_ops.ge
    greater = gt = torch_ops.gt
    heaviside = torch_ops.heaviside
    hypot = torch_ops.hypot
    i0 = torch_ops.i0
    isclose = torch_ops.isclose
    isfinite = torch_ops.isfinite
    isinf = torch_ops.isinf
    isnan = torch_ops.isnan
    isneginf = torch_ops.isneginf
    isposinf = torch_ops.isposinf
    ldexp = torch_ops.ldexp
    less_equal = le = torch_ops.le
    lerp = torch_ops.lerp
    lgamma = torch_ops.lgamma
    log = torch_ops.log
    log10 = torch_ops.log10
    log1p = torch_ops.log1p
    log2 = torch_ops.log2
    logaddexp = torch_ops.logaddexp
    logaddexp2 = torch_ops.logaddexp2
    logical_and = torch_ops.logical_and
    logical_not = torch_ops.logical_not
    logical_or = torch_ops.logical_or
    logical_xor = torch_ops.logical_xor
    logit = torch_ops.logit
    less = lt = torch_ops.lt
    maximum = torch_ops.maximum
    minimum = torch_ops.minimum
    multiply = mul = torch_ops.mul
    mvlgamma = torch_ops.mvlgamma
    nan_to_num = torch_ops.nan_to_num
    not_equal = ne = torch_ops.ne
    negative = neg = torch_ops.neg
    positive = torch_ops.positive
    pow = torch_ops.pow
    rad2deg = torch_ops.rad2deg
    reciprocal = torch_ops.reciprocal
    relu = torch_ops.relu
    remainder = torch_ops.remainder
    rsqrt = torch_ops.rsqrt
    sigmoid = torch_ops.sigmoid
    sign = torch_ops.sign
    signbit = torch_ops.signbit
    sin = torch_ops.sin
    sinc = torch_ops.sinc
    sinh = torch_ops.sinh
    sqrt = torch_ops.sqrt
    square = torch_ops.square
    subtract = sub = torch_ops.sub
    tan = torch_ops.tan
    tanh = torch_ops.tanh
    true_divide = torch_ops.true_divide
    trunc = torch_ops.trunc
    xlogy = torch_ops.xlogy

    # Reductions and order

    amax = torch_ops.amax
    amin = torch_ops.amin
    aminmax = torch_ops.aminmax
    bincount = torch_ops.bincount
    corrcoef = torch_ops.corrcoef
    count_nonzero = torch_ops.count_nonzero
    cummax = torch_ops.cummax
    cummin = torch_ops.cummin
    diff = torch_ops.diff
    dist = torch_ops.dist
    kthvalue = torch_ops.kthvalue
    log_softmax = torch_ops.log_softmax
    logcumsumexp = torch_ops.logcumsumexp
    logsumexp = torch_ops.logsumexp
    median = torch_ops.median
    msort = torch_ops.msort
    nanmean = torch_ops.nanmean
    nansum = torch_ops.nansum
    norm = torch_ops.norm
    quantile = torch_ops.quantile
    renorm = torch_ops.renorm
    softmax = torch_ops.softmax
    topk = torch_ops.topk
    unique = torch_ops.unique
    unique_consecutive = torch_ops.unique_consecutive

    # Shapes

    broadcast_to = torch_ops.broadcast_to
    chunk = torch_ops.chunk
    clone = torch_ops.clone
    diag = torch_ops.diag
    diag_embed = torch_ops.diag_embed
    diagflat = torch_ops.diagflat
    dsplit = torch_ops.dsplit
    flip = torch_ops.flip
    hsplit = torch_ops.hsplit
    moveaxis = movedim = torch_ops.movedim
    narrow = torch_ops.narrow
    nelement = numel = torch_ops.numel
    permute = torch_ops.permute
    repeat_interleave = torch_ops.repeat_interleave
    roll = torch_ops.roll
    rot90 = torch_ops.rot90
    select = torch_ops.select
    split_with_sizes = split = torch_ops.split
    swapdims = torch_ops.swapdims
    t = torch_ops.t
    tensor_split = torch_ops.tensor_split
    tile = torch_ops.tile
    tril = torch_ops.tril
    triu = torch_ops.triu
    unbind = torch_ops.unbind
    unflatten = torch_ops.unflatten
    unsqueeze = torch_ops.unsqueeze
    vsplit = torch_ops.vsplit
    expand = shapes.expand
    sum_to_size = shapes.sum_to_size
    unfold = shapes.unfold
    contiguous = conversions.contiguous
    ndimension = dim = conversions.dim
    expand_as = conversions.expand_as
    is_contiguous = conversions.is_contiguous
    view_as = reshape_as = conversions.reshape_as

    # Indices and masks

    argwhere = torch_ops.argwhere
    gather = torch_ops.gather
    index_add = torch_ops.index_add
    index_copy = torch_ops.index_copy
    index_fill = torch_ops.index_fill
    index_put = torch_ops.index_put
    index_select = torch_ops.index_select
    masked_fill = torch_ops.masked_fill
    masked_scatter = torch_ops.masked_scatter
    masked_select = torch_ops.masked_select
    scatter = torch_ops.scatter
    scatter_add = torch_ops.scatter_add
    scatter_reduce = torch_ops.scatter_reduce
    take_along_dim = torch_ops.take_along_dim
    where = indexing.where_kept

    # Products

    addbmm = torch_ops.addbmm
    addmm = torch_ops.addmm
    addmv = torch_ops.addmv
    addr = torch_ops.addr
    baddbmm = torch_ops.baddbmm
    bmm = torch_ops.bmm
    cross = torch_ops.cross
    det = torch_ops.det
    inner = torch_ops.inner
    inverse = torch_ops.inverse
    kron = torch_ops.kron
    logdet = torch_ops.logdet
    matmul = torch_ops.matmul
    matrix_exp = torch_ops.matrix_exp
    matrix_power = torch_ops.matrix_power
    mm = torch_ops.mm
    mv = torch_ops.mv
    outer = torch_ops.outer
    pinverse = torch_ops.pinverse
    vdot = torch_ops.vdot

    # New Tensors

    bernoulli = torch_ops.bernoulli
    multinomial = torch_ops.multinomial
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_empty = new_zeros = creation.new_zeros

    # In place

    abs_ = in_place(torch_ops.abs)
    add_ = in_place(torch_ops.add)
    addcdiv_ = in_place(torch_ops.addcdiv)
    addcmul_ = in_place(torch_ops.addcmul)
    addmm_ = in_place(torch_ops.addmm)
    baddbmm_ = in_place(torch_ops.baddbmm)
    ceil_ = in_place(torch_ops.ceil)
    clip_ = clamp_ = in_place(torch_ops.clamp)
    clamp_max_ = in_place(torch_ops.clamp_max)
    clamp_min_ = in_place(torch_ops.clamp_min)
    cos_ = in_place(torch_ops.cos)
    div_ = in_place(torch_ops.div)
    erf_ = in_place(torch_ops.erf)
    erfinv_ = in_place(torch_ops.erfinv)
    exp_ = in_place(torch_ops.exp)
    expm1_ = in_place(torch_ops.expm1)
    floor_ = in_place(torch_ops.floor)
    floor_divide_ = in_place(torch_ops.floor_divide)
    fmod_ = in_place(torch_ops.fmod)
    index_add_ = in_place(torch_ops.index_add)
    index_copy_ = in_place(torch_ops.index_copy)
    index_fill_ = in_place(torch_ops.index_fill)
    index_put_ = in_place(torch_ops.index_put)
    lerp_ = in_place(torch_ops.lerp)
    log_ = in_place(torch_ops.log)
    log1p_ = in_place(torch_ops.log1p)
    log2_ = in_place(torch_ops.log2)
    logical_and_ = in_place(torch_ops.logical_and)
    logical_not_ = in_place(torch_ops.logical_not)
    logical_or_ = in_place(torch_ops.logical_or)
    masked_fill_ = in_place(torch_ops.masked_fill)
    masked_scatter_ = in_place(torch_ops.masked_scatter)
    mul_ = in_place(torch_ops.mul)
    nan_to_num_ = in_place(torch_ops.nan_to_num)
    neg_ = in_place(torch_ops.neg)
    pow_ = in_place(torch_ops.pow)
    put_ = in_place(torch_ops.put)
    reciprocal_ = in_place(torch_ops.reciprocal)
    relu_ = in_place(torch_ops.relu)
    remainder_ = in_place(torch_ops.remainder)
    renorm_ = in_place(torch_ops.renorm)
    round_ = in_place(torch_ops.round)
    rsqrt_ = in_place(torch_ops.rsqrt)
    scatter_ = in_place(torch_ops.scatter)
    scatter_add_ = in_place(torch_ops.scatter_add)
    scatter_reduce_ = in_place(torch_ops.scatter_reduce)
    sigmoid_ = in_place(torch_ops.sigmoid)
    sign_ = in_place(torch_ops.sign)
    sin_ = in_place(torch_ops.sin)
    sqrt_ = in_place(torch_ops.sqrt)
    square_ = in_place(torch_ops.square)
    sub_ = in_place(torch_ops.sub)
    tanh_ = in_place(torch_ops.tanh)
    tril_ = in_place(torch_ops.tril)
    triu_ = in_place(torch_ops.triu)
    trunc_ = in_place(torch_ops.trunc)
    cumsum_ = in_place(torch_ops.cumsum)
    bernoulli_ = updates.bernoulli_
    copy_ = updates.copy_
    detach_ = updates.detach_
    exponential_ = updates.exponential_
    fill_ = updates.fill_
    fill_diagonal_ = updates.fill_diagonal_
    normal_ = updates.normal_
    random_ = updates.random_
    uniform_ = updates.uniform_
    zero_ = updates.zero_
    squeeze_, t_, transpose_, unsqueeze_ = map(
        keeping_shape, ("squeeze", "t", "transpose", "unsqueeze")
    )

    # Dtypes and devices

    cpu = conversions.cpu
    cuda = conversions.cuda
    element_size = conversions.element_size
    to = conversions.to
    type_as = conversions.type_as
    is_complex = torch_ops.is_complex
    is_floating_point = torch_ops.is_floating_point
    device, is_cuda, is_sparse = Device("cpu"), False, False
    __dlpack__ = conversions.to_dlpack
    __dlpack_device__ = conversions.dlpack_device
    type = conversions.type_
    half = cast_to("float16")
    bfloat16 = conversions.bfloat16
    float = cast_to("float32")
    double = cast_to("float64")
    bool = cast_to("bool")
    byte = cast_to("uint8")
    char = cast_to("int8")
    short = cast_to("int16")
    int = cast_to("int32")
    long = cast_to("int64")
