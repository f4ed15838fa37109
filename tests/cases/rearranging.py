"""Padding, sorting, shape ops and the named products."""

from cases import ALL, FLOATS, N, case, ids, x

NUMBERS = ALL[:-1]
SUMMABLE = (*FLOATS, "int64", "int32")


def moves(name, call, *inputs, **options):
    return case(name, call, *inputs, dtypes=ALL, **options)


def pad(mode, amounts, *shape, value=None, dtypes=FLOATS):
    def call(lib, a):
        return lib.nn.functional.pad(a, amounts, mode, value)

    return case(f"pad-{mode}-{'_'.join(map(str, amounts))}", call, x(*shape), dtypes=dtypes)


def einsum(equation, *shapes):
    inputs = [x(*shape) for shape in shapes]
    return case(f"einsum-{equation}", lambda t, *args: t.einsum(equation, *args), *inputs)


def unalike(name, call, *shape):
    return case(name, call, x(*shape, distinct=True), dtypes=NUMBERS)


CASES = [
    pad("constant", (2, 1, 0, 3), N, 4, 9, value=1, dtypes=ALL),
    pad("constant", (-2, 3, 1, -1), N, 4, 9, dtypes=ALL),
    pad("reflect", (2, 8, 3, 0), N, 2, 4, 9),
    pad("reflect", (-2, 3), N, 2, 9),
    pad("replicate", (2, 11, -1, 2, 1, 1), N, 2, 3, 4, 9),
    pad("circular", (9, 2, 1, 3), N, 2, 4, 9),
    pad("circular", (-2, 3), N, 2, 9),
    moves("sort", lambda t, a: (*a.sort(stable=True), *t.sort(a, dim=0, stable=True)), x(N, 37)),
    moves("sort-descending", lambda t, a: a.sort(dim=1, descending=True, stable=True), x(N, 64, 2)),
    moves("argsort-long", lambda t, a: t.argsort(a, stable=True), x(2, 4100)),
    moves("argsort-single", lambda t, a: (a.argsort(), a.sum().argsort()), x(N, 1)),
    unalike("topk", lambda t, a: (*a.topk(4), *t.topk(a, 2, 1, largest=False)), N, 5, 9),
    unalike("topk-long", lambda t, a: (*a.topk(7), *a.topk(50, largest=False)), 2, 120),
    unalike("kthvalue", lambda t, a: (*a.kthvalue(4), *t.kthvalue(a, 1, 1, True)), N, 5, 9),
    unalike("median", lambda t, a: (a.median(), *a.median(0), *t.median(a, 1, True)), 5, 8),
    moves(
        "unique",
        lambda t, a: t.unique(a, return_inverse=True, return_counts=True),
        x(N, 40, grad=False),
        compiles=False,
    ),
    case(
        "searchsorted",
        lambda t, a, b: (
            t.searchsorted(a.sort().values, b),
            t.searchsorted(a.sort().values, a, side="right", out_int32=True),
            t.bucketize(b, a.flatten().sort().values, right=True),
        ),
        *(x(N, 16), x(N, 11)),
        dtypes=NUMBERS,
    ),
    case(
        "one_hot", lambda t, i: t.nn.functional.one_hot(i, 11), ids(N, 5, below=11), dtypes=ALL[:1]
    ),
    case(
        "bincount",
        lambda t, i, w: (t.bincount(i, minlength=9), t.bincount(i, w), t.bincount(i.byte())),
        *(ids(30, below=7), x(30, grad=False)),
        dtypes=ALL[:2],
        compiles=False,
    ),
    moves("flip", lambda t, a: (a.flip(0), t.flip(a, (1, -1))), x(N, 4, 9)),
    moves("roll", lambda t, a: (a.roll(5), t.roll(a, (1, -11), (0, 2))), x(N, 4, 9)),
    moves("repeat", lambda t, a: (a.repeat(2, 1, 3), a.repeat(1, 0), t.tile(a, (2,))), x(N, 9)),
    moves(
        "repeat_interleave",
        lambda t, a: (
            a.repeat_interleave(2),
            t.repeat_interleave(a, 3, 1),
            a.repeat_interleave(t.tensor([2, 0, 3]), 1, output_size=5),
        ),
        x(N, 3, 9),
    ),
    moves(
        "repeat_interleave-counts",
        lambda t, a, n: (a.repeat_interleave(n, 0), t.repeat_interleave(n)),
        *(x(7, 9), ids(7, below=4)),
        compiles=False,
    ),
    moves("unfold", lambda t, a: (a.unfold(0, 3, 1), a.unfold(-1, 2, 3)), x(5, N, 9)),
    moves("as_strided", lambda t, a: a.contiguous().as_strided((3, 4), (2, 1), 1), x(4, 5)),
    moves("tril", lambda t, a: (a.tril(), t.tril(a, -2), a.clone().tril_(3)), x(N, 5, 9)),
    moves("triu", lambda t, a: (a.triu(), t.triu(a, 2), a.triu(-9)), x(N, 9, 5)),
    moves(
        "diagonal", lambda t, a: (a.diagonal(), t.diagonal(a, -2, 2, 1), a.diagonal(7)), x(N, 5, 9)
    ),
    moves("diag", lambda t, a, b: (a.diag(1), t.diag(b, -1), t.diag_embed(a, 1, 0)), x(N, 5), x(N)),
    case("trace", lambda t, a: t.trace(a), x(N, 5), dtypes=ALL[:2]),
    moves("meshgrid", lambda t, a, b: t.meshgrid(a, b, a, indexing="ij"), x(N), x(9)),
    moves("meshgrid-xy", lambda t, a, b: t.meshgrid([a, b], indexing="xy"), x(N), x(9)),
    moves("broadcast_tensors", lambda t, a, b: t.broadcast_tensors(a, b), x(N, 1), x(9)),
    moves("hstack", lambda t, a, b: (t.hstack([a, a]), t.hstack([b, b])), x(N, 9), x(9)),
    moves("vstack", lambda t, a, b: (t.vstack([a, b]), t.column_stack([b, a.t()])), x(N, 9), x(9)),
    moves(
        "concatenate", lambda t, a: (t.concat([a, a], 1), t.concatenate([a, a], axis=1)), x(N, 9)
    ),
    moves(
        "tensor_split", lambda t, a: (*a.tensor_split(4, 1), *a.tensor_split([2, -1], 1)), x(N, 9)
    ),
    case("mm", lambda t, a, b: t.mm(a, b), x(N, 9), x(9, 5), dtypes=SUMMABLE),
    case("bmm", lambda t, a, b: a.bmm(b), x(N, 4, 9), x(N, 9, 5)),
    case("mv", lambda t, a, b: (t.mv(a, b), t.dot(b, b)), x(N, 9), x(9)),
    case("outer", lambda t, a, b: t.outer(a, b), x(N), x(9), dtypes=SUMMABLE),
    case(
        "addmm",
        lambda t, c, a, b: (t.addmm(c, a, b), c.addmm(a, b, beta=0.5, alpha=2)),
        *(x(5), x(N, 9), x(9, 5)),
    ),
    case(
        "baddbmm",
        lambda t, c, a, b: (t.baddbmm(c, a, b, beta=2), c.baddbmm(a, b, beta=0, alpha=0.5)),
        *(x(4, 1), x(N, 4, 9), x(N, 9, 5)),
    ),
    einsum("bhqd,bkhd->bhqk", (N, 2, 5, 9), (N, 7, 2, 9)),
    einsum("...ij,...jk", (N, 1, 4, 5), (2, 5, 9)),
    einsum("iij->ji", (4, 4, N)),
    einsum("ii", (5, 5)),
    einsum("i...->", (N, 2, 9)),
    einsum("i,j->ji", (N,), (9,)),
    einsum("ij,ij->i", (N, 1), (1, 9)),
    einsum("bn,anm,bm,z->ba", (N, 5), (4, 5, 3), (N, 3), (2,)),
    einsum("aBc,cBd", (N, 2, 5), (5, 2, 9)),
]
