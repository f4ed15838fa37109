"""Lookups, indexing, gathers and scatters."""

import numpy as np

from cases import ALL, FLOATS, N, case, ids, mask, x

# Sums of a few small numbers, which no type overflows on.
SUMMABLE = (*FLOATS, "int64", "int32")


def embedding(name, *inputs, **options):
    def call(lib, weight, i):
        return lib.nn.functional.embedding(i, weight, **options)

    def reference(lib, weight, i):
        # PyTorch's second derivative fails without ids.
        return call(lib, weight, i) if i.numel() else weight[i]

    return case(f"embedding-{name}", call, *inputs, reference=reference)


def read(name, pick, *inputs, **options):
    return case(f"index-{name}", lambda t, *args: pick(*args), *inputs, dtypes=ALL, **options)


def assign(name, where, *inputs, value=None, **options):
    """The inputs are the target, the value unless that is a number, and those of `where`."""

    def call(lib, a, *args):
        a, (v, *args) = a.clone(), args if value is None else (value, *args)
        earlier = a[..., 1:]
        a[where(*args)] = v
        return a, earlier

    return case(f"assign-{name}", call, *inputs, dtypes=ALL, **options)


def along(name, call, *inputs, dtypes=ALL, **options):
    return case(name, call, *inputs, dtypes=dtypes, **options)


S = np.s_

CASES = [
    embedding("repeats", x(11, 19), ids(N, 7, below=11)),
    embedding("int32", x(300, 8), ids(N, 900, below=300, dtype="int32")),
    embedding("many-programs", x(700, 70), ids(500, below=700)),
    embedding("width-1", x(11, 1), ids(N, 7, below=11)),
    embedding("one-id", x(11, 5), ids(below=11)),
    embedding("padding", x(4, 9), ids(N, 7, below=4), padding_idx=-3),
    read("basic", lambda a: (a[:, 1, ::2], a[..., None, -3:], a[:, -1, 2]), x(N, 4, 9)),
    read("rows", lambda a, i: a[i], x(5, 9), ids(N, 4, low=-5, below=5)),
    read("middle", lambda a, i: a[:, i], x(N, 5, 9), ids(2, 4, low=-5, below=5)),
    read("last", lambda a, i: a[..., i], x(N, 2, 9), ids(11, below=9, dtype="int32")),
    read("pair", lambda a, i, j: a[:, i, j], x(2, 5, 9), ids(N, 1, below=5), ids(4, below=9)),
    read("apart", lambda a, i, j: a[:, i, 1:, j], x(2, 5, 3, 9), ids(N, below=5), ids(1, below=9)),
    read(
        "integer-between", lambda a, i: (a[1, :, i], a[i, 2, None, i]), x(4, 3, 5), ids(N, below=4)
    ),
    read("scalar", lambda a, i, j: (a[i], a[i, :, j]), x(4, 3, 5), ids(below=4), ids(N, below=5)),
    read("host", lambda a: (a[:, [3, -1, 3]], a[:, np.array([[0], [2]])], a[:, []]), x(N, 9)),
    read("host-mask", lambda a: (a[:, [True, False, True]], a[True], a[:, False]), x(N, 3)),
    read("mask", lambda a, m: a[m], x(N, 5, 9), mask(N, 5), compiles=False),
    read("mask-last", lambda a, m: a[..., m], x(N, 5, 9), mask(5, 9), compiles=False),
    assign("slice", lambda: S[:, 2:7], x(N, 9), x(1, 1, 5)),
    assign("rows", lambda: [4, 0, -2], x(5, N, 9), x(3, N, 9)),
    assign("columns", lambda: S[:, [4, 0, -2]], x(N, 9), x(3)),
    assign("apart", lambda: S[[1, 0], :, [2, 2]], x(2, N, 9), x(2, N)),
    assign("number", lambda i: S[1:, i], x(4, 9), ids(N, 2, below=9), value=1),
    assign("scalar-index", lambda i: S[:, i], x(N, 9), x(N), ids(below=9)),
    assign("mask-number", lambda m: m, x(N, 9), mask(N, 9), value=1),
    assign("mask-row", lambda m: S[:, m], x(N, 5, 9), x(9), mask(5)),
    assign("mask-values", lambda: S[:, np.arange(9) % 2 == 0], x(N, 9), x(N, 5)),
    along(
        "index_put-accumulate",
        lambda t, a, i, j, v: a.index_put((i, j), v, accumulate=True),
        *(x(3, 4), ids(N, 9, below=3), ids(9, below=4), x(N, 9)),
        dtypes=SUMMABLE,
    ),
    along(
        "index_select",
        lambda t, a, i: (t.index_select(a, 0, i), a.index_select(1, i), a.index_select(-1, i)),
        *(x(4, 5, 9), ids(N, below=4)),
    ),
    along(
        "index_add",
        lambda t, a, i, v: (a.index_add(0, i, v.t()), a.clone().index_add_(1, i, v, alpha=2)),
        *(x(5, 5), ids(11, below=5), x(5, 11)),
        dtypes=SUMMABLE,
    ),
    along(
        "index_copy",
        lambda t, a, v: a.index_copy(1, t.tensor([3, 0]), v),
        *(x(N, 5, 9), x(N, 2, 9)),
    ),
    along(
        "index_fill",
        lambda t, a, i, v: (a.index_fill(1, i, 1), a.index_fill(-1, i, v)),
        *(x(N, 5, 9), ids(4, below=5), x()),
    ),
    along("gather-last", lambda t, a, i: a.gather(-1, i), x(N, 4, 9), ids(N, 3, 11, below=9)),
    along("gather-first", lambda t, a, i: t.gather(a, 0, i), x(4, 300), ids(N, 300, below=4)),
    along("gather-1d", lambda t, a, i: a.gather(0, i), x(50), ids(20000, below=50), dtypes=ALL[:2]),
    along("take", lambda t, a, i: t.take(a, i), x(4, 9), ids(N, 2, low=-36, below=36)),
    along(
        "take_along_dim",
        lambda t, a, i: (t.take_along_dim(a, i, 2), t.take_along_dim(a, i)),
        *(x(2, 1, 9), ids(1, N, 4, below=9)),
    ),
    along("scatter", lambda t, a, i, v: a.scatter(1, i, v), x(N, 9), ids(N, 1, below=9), x(N, 1)),
    along(
        "scatter-number", lambda t, a, i: a.clone().scatter_(0, i, 1), x(4, 9), ids(N, 7, below=4)
    ),
    along(
        "scatter_add-last",
        lambda t, a, i, v: a.scatter_add(1, i, v),
        *(x(N, 5), ids(N, 19, below=5), x(N, 19)),
        dtypes=SUMMABLE,
    ),
    along(
        "scatter_add-middle",
        lambda t, a, i, v: a.clone().scatter_add_(1, i, v),
        *(x(N, 3, 11), ids(N, 7, 9, below=3), x(N, 7, 9)),
        dtypes=SUMMABLE,
    ),
    along("masked_select", lambda t, a, m: a.masked_select(m), x(N, 9), mask(9), compiles=False),
    along(
        "nonzero",
        lambda t, a, m: (t.nonzero(a * m), *m.nonzero(as_tuple=True), m.sum().nonzero()),
        *(x(N, 5, 40), mask(N, 5, 40)),
        compiles=False,
    ),
    along("cumsum", lambda t, a: (a.cumsum(0), a.cumsum(1), t.cumsum(a, -1)), x(N, 5, 9)),
    along("cumsum-parts", lambda t, a: (a.cumsum(0), a.cumsum(1)), x(241, 250)),
    along("cumsum-long", lambda t, a: a.cumsum(0), x(60000), dtypes=("float32", "int64")),
    along("cumprod", lambda t, a: (a.cumprod(0), t.cumprod(a, -1)), x(N, 9)),
    along("cumprod-zeros", lambda t, a, m: (a * m).cumprod(1), x(N, 6), mask(N, 6), dtypes=FLOATS),
]
