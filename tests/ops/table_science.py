"""The rows of Fourier transforms and special functions."""

import numpy as np
from hypothesis import strategies as st
from scipy import special

from tests.ops.rows import Row, array, axis_in, calls, one_of
from tests.ops.table_elementwise import rows
from tinygrad_ko.testing.strategies import NONZERO, POSITIVE, PROBABILITIES, REALS, UNIT, Domain

NORMS, LENGTH = one_of(None, "backward", "ortho", "forward"), st.integers(1, 6)
SIGNALS, IMAGES = array(1, 2, 1, max_side=5), array(2, 3, 1)
#: Between the poles of the gamma function too.
GAMMA = Domain(-1.7, 4, avoid=(-1.0, 0.0), margin=0.3)
SHAPES = Domain(0.3, 4)


@st.composite
def over_axes(draw):
    """Also the same axis twice."""
    x = draw(IMAGES)
    axes = draw(st.lists(axis_in(x), min_size=1, max_size=3))
    lengths = draw(st.none() | st.tuples(*[st.integers(1, 4)] * len(axes)))
    return (x, lengths, tuple(axes), draw(NORMS)), {}


def transforms(names, arguments):
    return [Row(f"fft.{name}", arguments, complex=name not in OF_REALS) for name in names.split()]


OF_REALS = {"rfft", "ihfft", "rfft2", "rfftn"}


def in_own_dtype(function):
    """Some of SciPy's functions compute in float64 alone."""

    def reference(*xs):
        floats = [x for x in xs if type(x) is not int]
        return np.asarray(function(*xs), np.result_type(*floats, 1.0))

    return reference


def specials(names, *domains, **options):
    return [
        row
        for name in names.split()
        for row in rows(
            f"special.{name}",
            *domains,
            reference=in_own_dtype(getattr(special, name)),
            complex=False,
            **options,
        )
    ]


ROWS = [
    *transforms(
        "fft ifft rfft irfft hfft ihfft", calls(SIGNALS, st.none() | LENGTH, axis_in, NORMS)
    ),
    *transforms("fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn", calls(IMAGES) | over_axes()),
    *transforms("fftshift ifftshift", calls(array(1), lambda x: st.none() | axis_in(x))),
    *transforms("fftfreq rfftfreq", calls(LENGTH, one_of(1.0, 0.25))),
    *specials("gamma gammaln digamma", GAMMA, integers=False),
    *specials("beta betaln xlogy xlog1py rel_entr kl_div", SHAPES, SHAPES),
    *specials("dawsn erfc ndtr log_expit i0 i1 j0 j1", REALS),
    *specials("erfcx", Domain(-1, 8)),
    *specials("log_ndtr", Domain(-40, 8)),
    *specials("i0e i1e", NONZERO),
    *specials("erfinv", UNIT, integers=False),
    *specials("erfcinv ndtri logit", PROBABILITIES, integers=False),
    *specials("entr exp1 expi", POSITIVE),
    Row(
        "special.polygamma",
        calls(st.integers(0, 3), array(domain=Domain(0.7, 4))),
        in_own_dtype(special.polygamma),
        complex=False,
    ),
    Row(
        "special.multigammaln",
        calls(array(domain=Domain(1.3, 4)), st.integers(1, 3)),
        in_own_dtype(special.multigammaln),
        complex=False,
    ),
]
