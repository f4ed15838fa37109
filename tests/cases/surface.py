"""Reducing scatters, order statistics, sets, named products and NumPy's shorthands."""

from cases import ALL, FLOATS, INTEGERS, N, case, ids, mask, positive, x

SINGLES = FLOATS[:2]
SUMMABLE = (*FLOATS, "int64", "int32")
REDUCTIONS = ("sum", "prod", "mean", "amax", "amin")
INTERPOLATIONS = ("linear", "lower", "higher", "midpoint", "nearest")


def holes(a, m):
    return a.masked_fill(m, float("nan"))


def reducing(name):
    def call(t, a, i, v):
        return [a.scatter_reduce(1, i, v, name, include_self=each) for each in (True, False)]

    inputs = x(N, 5), ids(N, 7, below=4), x(N, 7)
    return case(
        f"scatter_reduce-{name}", call, *inputs, dtypes=SUMMABLE, second_in_torch=name != "prod"
    )


CASES = [
    *map(reducing, REDUCTIONS),
    case(
        "scatter_reduce-ties",
        lambda t, a, i, v: [
            a.round().scatter_reduce(0, i, v + (v.round() - v).detach(), "amax", include_self=each)
            for each in (True, False)
        ],
        *(x(3, 4, grad=False), ids(9, 4, below=3), x(9, 4)),
        dtypes=("float64",),
    ),
    case(
        "index_reduce",
        lambda t, a, i, v: [a.index_reduce(1, i, v, name) for name in ("mean", "amin")],
        *(x(N, 4, 2), ids(6, below=3), x(N, 6, 2)),
    ),
    case(
        "masked_scatter",
        lambda t, a, m, v: (a.masked_scatter(m, v), a.clone().masked_scatter_(m[..., :1], v)),
        *(x(N, 4, 5), mask(N, 4, 5), x(7, 9)),
        dtypes=ALL,
    ),
    case(
        "put",
        lambda t, a, i, v: (a.put(i, v, accumulate=True), a.put(t.tensor([3, -1]), v[0, :2])),
        *(x(4, 5), ids(2, 3, low=-20, below=20), x(2, 3)),
        dtypes=SUMMABLE,
    ),
    case(
        "view-scatters",
        lambda t, a, v: (
            a.slice_scatter(v, 1, 1, None, 2),
            a.select_scatter(v[:, 0], 1, -1),
            t.diagonal_scatter(a, v[:, 1]),
            a.clone().fill_diagonal_(1),
            a.t()[:, :2].contiguous().fill_diagonal_(1, wrap=True),
        ),
        *(x(3, 7), x(3, 3)),
        dtypes=ALL,
    ),
    case("cummax", lambda t, a: (*a.cummax(1), *t.cummin(a, -1)), x(N, 9, 4), dtypes=ALL),
    case("cummax-long", lambda t, a: a.cummax(0), x(700, 2), dtypes=("float32", "int64")),
    case(
        "cummin-nan",
        lambda t, a, m: [*holes(a, m).cummin(1), *holes(a, m).cummax(1)][1::2],
        *(x(N, 9), mask(N, 9)),
    ),
    case(
        "logcumsumexp",
        lambda t, a: a.logcumsumexp(1),
        x(N, 9),
        dtypes=SINGLES,
        second_in_torch=False,
    ),
    case(
        "aminmax",
        lambda t, a: (*a.aminmax(), *t.aminmax(a, dim=1, keepdim=True)),
        x(4, 9),
        dtypes=ALL,
    ),
    case("mode", lambda t, a: (a.mode().values, a.mode(0, True).values), x(5, 9), dtypes=INTEGERS),
    case("msort", lambda t, a: a.msort(), x(5, N, distinct=True)),
    case(
        "nanmedian",
        lambda t, a, m: (holes(a, m).nanmedian(), *holes(a, m).nanmedian(1)),
        *(x(3, 15, distinct=True), mask(3, 15)),
    ),
    case(
        "quantile",
        lambda t, a, q: (
            *(a.quantile(0.3, 1, interpolation=how) for how in INTERPOLATIONS),
            t.quantile(a, q),
            a.quantile(q, 0, keepdim=True),
        ),
        *(x(4, 9, distinct=True), x(3, low=0, high=1)),
        dtypes=SINGLES,
    ),
    case(
        "nanquantile",
        lambda t, a, m: holes(a, m).nanquantile(0.4, -1),
        *(x(3, 15, distinct=True), mask(3, 15)),
        dtypes=SINGLES,
    ),
    case(
        "unique-dim",
        lambda t, a: (*a.unique(True, True, True, 0), a.unique(dim=-1), a[:, :1, 0].unique(dim=0)),
        ids(40, 1, 3, below=2),
        dtypes=("int64",),
        compiles=False,
    ),
    case(
        "unique_consecutive",
        lambda t, a: (*a.unique_consecutive(True, True), *a.unique_consecutive(True, True, 0)),
        ids(20, 2, below=2),
        dtypes=("int64",),
        compiles=False,
    ),
    case(
        "isin",
        lambda t, a, b: (t.isin(a, b), t.isin(a, b[:3], invert=True), t.isin(a, 1), t.isin(1, b)),
        *(ids(N, 9, below=40), ids(30, below=40, dtype="int32")),
        dtypes=("int64",),
    ),
    case(
        "histc",
        lambda t, a: (a.histc(7), t.histc(a, 4, -1, 1.5), (a * 0).histc(3)),
        x(N, 30, grad=False),
        dtypes=SINGLES,
    ),
    case(
        "histogram",
        lambda t, a, w: (
            *a.histogram(5),
            *t.histogram(a, w[0, :4].sort().values, weight=w, density=True),
            t.histogramdd(a.t(), [2, 3], range=[-1, 1, -2, 1]).hist,
        ),
        *(x(2, 30, grad=False), x(2, 30, low=0, grad=False)),
        dtypes=SINGLES,
    ),
    case(
        "added-products",
        lambda t, a, b, c: (
            c.addbmm(a, b, beta=0.5, alpha=2),
            c[:, 0].addmv(a[0], b[0, :, 0], beta=2),
            c.addr(a[0, :, 0], b[0, 0], alpha=3),
        ),
        *(x(2, 3, 4), x(2, 4, 5), x(3, 5)),
    ),
    case(
        "tensordot",
        lambda t, a, b: (
            t.tensordot(a, b),
            t.tensordot(a, b, ([2, 1], [1, 0])),
            t.tensordot(a[:, 0], b[0], 0),
            a.inner(b.mT),
            t.einsum(a, [..., 0, 1], b, [0, 1, 2], [2, ...]),
        ),
        *(x(N, 4, 5), x(4, 5, 2)),
    ),
    case(
        "kron",
        lambda t, a, b: (a.kron(b), t.kron(b[0], a)),
        x(N, 2),
        x(2, 3, 4),
        dtypes=SINGLES,
        empty=False,
    ),
    case(
        "renorm", lambda t, a: (a.renorm(2, 0, 3.5), a.renorm(1, -1, 5)), x(4, 3, 3), dtypes=SINGLES
    ),
    case(
        "shorthands",
        lambda t, a: (
            *t.atleast_3d(a, a[0], a[0, 0]),
            t.atleast_2d(a[0]),
            t.dstack([a, a]),
            *a.hsplit(2),
            *t.vsplit(a, [1]),
            *(a.rot90(k) for k in range(4)),
            a.fliplr(),
            a[0].diagflat(1),
            t.block_diag(a, a[0], a[0, 0]),
            t.permute_copy(a, (1, 0)),
        ),
        x(3, 4),
        dtypes=ALL,
    ),
    case(
        "combinations",
        lambda t, a: (
            t.cartesian_prod(a, a[:2], a[1:]),
            t.combinations(a, 3),
            t.combinations(a, 3, with_replacement=True),
            t.combinations(a, 6),
        ),
        x(5),
        dtypes=ALL,
    ),
    case(
        "vander",
        lambda t, a: (t.vander(a), t.vander(a, 3, True)),
        x(5, grad=False),
        dtypes=("float32", "int32"),
    ),
    case(
        "coordinates",
        lambda t, i, m: (*t.unravel_index(i, (2, 3, 4)), t.nonzero_static(m, size=9)),
        *(ids(N, 5, below=24), mask(N, 4)),
        dtypes=("int64",),
    ),
    case("hypot", lambda t, a, b: a.hypot(b), x(N, 9), x(9)),
    case(
        "fmax",
        lambda t, a, b, m: (holes(a, m).fmax(b), t.fmin(b, holes(a, m))),
        *(x(N, 9), x(9), mask(N, 9)),
    ),
    case(
        "signs",
        lambda t, a, b: (a.signbit(), (a * 0).signbit(), a.trunc().heaviside(b)),
        *(x(N, 9, grad=False), x(9, grad=False)),
        dtypes=SUMMABLE,
    ),
    case("logaddexp2", lambda t, a, b: a.logaddexp2(b), x(N, 9), x(9)),
    case(
        "float_power", lambda t, a, b: a.float_power(b), positive(N, 9), x(9), dtypes=("float64",)
    ),
    case("ldexp", lambda t, a, b: a.ldexp(b), x(N, 9), x(9)),
    case("frexp", lambda t, a: a.frexp(), x(N, 9, low=-40, high=40, grad=False)),
    case(
        "gcd",
        lambda t, a, b: (a.gcd(b), a.lcm(b)),
        *(x(N, 9, low=-90, high=90), x(9, low=-9, high=9)),
        dtypes=("int32", "int64"),
        compiles=False,
    ),
    case(
        "trapezoid",
        lambda t, y, at: (
            t.trapezoid(y, at),
            t.trapezoid(y, dx=0.5, dim=0),
            t.cumulative_trapezoid(y, y * at),
        ),
        *(x(4, 9), x(9)),
        dtypes=SINGLES,
    ),
    case(
        "gradient",
        lambda t, y, at: (
            *t.gradient(y, spacing=0.5),
            *t.gradient(y, spacing=[at.cumsum(0)], dim=1, edge_order=2),
        ),
        *(x(2, 6), positive(6)),
        dtypes=SINGLES,
    ),
    case(
        "cov",
        lambda t, a, f, w: (a.cov(), a[0].cov(correction=0), t.cov(a, fweights=f, aweights=w)),
        *(x(3, 9), ids(9, low=1, below=4), positive(9)),
        dtypes=SINGLES,
    ),
    case("corrcoef", lambda t, a: a.corrcoef().triu(1), x(3, 9), dtypes=SINGLES),
    case(
        "in-place-views",
        lambda t, a: (
            (a * 2).unsqueeze_(0).transpose_(0, 2).squeeze_(2).t_().mul_(a),
            a[1:].clone()[0].unsqueeze_(1),
        ),
        x(3, 4),
    ),
]
