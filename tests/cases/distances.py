"""Differences, distances, shrinking and pixel shuffles."""

from cases import ALL, FLOATS, N, case, x

WIDE = FLOATS[:2]


def shrunk(lib, a):
    F = lib.nn.functional
    return F.hardshrink(a), F.softshrink(a, 0.75), F.tanhshrink(a)


def shuffled(lib, a):
    return lib.nn.PixelShuffle(2)(a), lib.nn.PixelUnshuffle(3)(a)


def norms(lib, a):
    linalg = lib.linalg
    return linalg.norm(a), linalg.norm(a, 1, -1, True), linalg.vector_norm(a, 3, (1, 2))


CASES = [
    case("shrink", shrunk, x(N, 19)),
    case("pixel_shuffle", shuffled, x(N, 8, 3, 6), dtypes=ALL, empty=False),
    case("diff", lambda t, a: (a.diff(), t.diff(a, 2, 1, a[:, :1], a)), x(N, 4, 9), dtypes=ALL),
    case("dist", lambda t, a, b: (t.dist(a, b), a.dist(b, 1)), x(N, 9), x(9)),
    case(
        "cdist",
        lambda t, a, b: (t.cdist(a, b), t.cdist(a, b, 1)),
        *(x(N, 4, 9), x(5, 9)),
        dtypes=WIDE,
        second_in_torch=False,
    ),
    case(
        "pairwise_distance", lambda t, a, b: t.nn.functional.pairwise_distance(a, b), x(N, 9), x(9)
    ),
    case("linalg-norms", norms, x(N, 4, 9)),
]
