"""Reductions along rows, along columns and over everything, whole and cut into parts."""

from math import inf

from cases import ALL, FLOATS, INTEGERS, N, case, positive, x

NUMERIC = (*FLOATS, *INTEGERS)


def over(name, *dims, **options):
    """One case for the first dimension of `dims`, the others with `keepdim`."""

    def call(lib, a):
        first, *others = dims
        op = getattr(lib, name)
        return [op(a, first), *(op(a, dim, keepdim=True) for dim in others)]

    return case(name, call, options.pop("input", x(N, 4, 19)), **options)


def norm(p):
    return case(f"norm-{p}", lambda t, a: a.norm(p, dim=(1, 2)), x(N, 4, 9, distinct=True))


def with_nan(a):
    return a.masked_fill(a > 1, float("nan"))


CASES = [
    over("sum", -1, 0, (0, 2), None, dtypes=ALL),
    over("mean", -1, 1, (1, 2)),
    over("prod", -1, 1, 0, input=x(N, 4, 7, low=-1.3, high=1.3), dtypes=ALL),
    over("amax", -1, 1, (1, 2), dtypes=ALL),
    over("amin", -1, 1, (1, 2), dtypes=ALL),
    over("argmax", -1, 1, dtypes=NUMERIC),
    over("argmin", -1, 1, dtypes=NUMERIC),
    over("any", -1, 0, None, dtypes=ALL),
    over("all", -1, 0, None, dtypes=ALL),
    over("var", -1, 1, (1, 2)),
    over("std", -1, 1, (1, 2)),
    over("logsumexp", -1, 1, (1, 2), dtypes=ALL),
    case("prod-all", lambda t, a: a.prod(), positive(N, 2)),
    case("prod-zeros", lambda t, a: a.masked_fill(a > 1, 0).prod(1), x(9, 4)),
    case("sum-long-rows", lambda t, a: a.sum(1), x(2, 9001)),
    case("sum-long-columns", lambda t, a: a.sum(0), x(131, 1030)),
    case("sum-short-rows", lambda t, a: a.sum(1), x(70, 2)),
    case("sum-scalar", lambda t, a: (a.sum(0), a.mean(), a.amax(-1), *a.max(0)), x()),
    case(
        "sum-dtype", lambda t, a: a.sum(axis=1, keepdims=True, dtype=t.float64), x(N, 9), dtypes=ALL
    ),
    case("nansum", lambda t, a: (with_nan(a).nansum(1), with_nan(a).nanmean(1)), x(N, 19)),
    case("max", lambda t, a: (*a.max(-1), *a.max(1, keepdim=True)), x(N, 4, 19), dtypes=ALL),
    case("min", lambda t, a: (*a.min(-1), *a.min(1, keepdim=True)), x(N, 4, 19), dtypes=ALL),
    case(
        "max-all", lambda t, a: (a.max(), a.min(), a.argmax(), a.argmin()), x(4, 19), dtypes=NUMERIC
    ),
    case("max-long", lambda t, a: (*a.max(1), a.argmin()), x(2, 9001), dtypes=NUMERIC),
    case("max-ties", lambda t, a: (a.clamp(max=1).amax(1), a.round().max(a.ceil())), x(N, 19)),
    case(
        "count_nonzero", lambda t, a: (a.count_nonzero(), a.count_nonzero(1)), x(N, 19), dtypes=ALL
    ),
    case("var_mean", lambda t, a: (*t.var_mean(a, 1, correction=0), *t.std_mean(a, 1)), x(N, 19)),
    case("var-biased", lambda t, a: (a.var(False), a.std(0, unbiased=False)), x(4, 19)),
    case("norm", lambda t, a: (a.norm(), t.norm(a, dim=1, keepdim=True)), x(N, 19)),
    *map(norm, (0, 1, 3, inf, -inf)),
    case("norm-fraction", lambda t, a: (a.norm(0.5, 1), a.norm(-1, 1)), positive(N, 5)),
]
