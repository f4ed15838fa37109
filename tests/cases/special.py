"""Special functions."""

from cases import FLOATS, N, case, positive, x

WIDE = FLOATS[:2]


def special(*names):
    return lambda lib, a: tuple(getattr(lib.special, name)(a) for name in names)


def gammas(lib, a):
    return a.lgamma(), lib.digamma(a), a.polygamma(1), lib.mvlgamma(a + 1, 3)


def incomplete(lib, a, b):
    return lib.igamma(a, b), lib.special.gammaincc(a, b)


CASES = [
    case("special-gamma", gammas, x(N, 9, low=0.2, high=12), dtypes=FLOATS[::2]),
    case("special-normal", special("erfc", "erfcx", "ndtr", "log_ndtr"), x(N, 9), dtypes=WIDE),
    case("special-unit", special("ndtri", "entr"), x(N, 9, low=0.02, high=0.98), dtypes=WIDE),
    case("special-bessel", special("i0", "i1e", "sinc"), x(N, 9, low=-10, high=10), dtypes=WIDE),
    case("xlog1py", lambda t, a, b: t.special.xlog1py(a, b), x(N, 9), positive(9)),
    case(
        "igamma", incomplete, positive(N, 9, grad=False), x(9, low=0.1, high=6), dtypes=FLOATS[:1]
    ),
]
