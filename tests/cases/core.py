"""Views, joins, writes and matrix products."""

from cases import ALL, FLOATS, N, case, x


def written(write):
    def call(lib, a, b):
        a = a.clone()
        earlier = a[:, 1:]
        write(a, b)
        return a, earlier

    return call


def linear(lib, *args):
    return lib.nn.functional.linear(*args)


def matmul(name, *inputs):
    return case(f"matmul-{name}", lambda t, a, b: a @ b, *inputs)


CASES = [
    case("reshape", lambda t, a: a.reshape(len(a), 5, 4), x(N, 4, 5), dtypes=ALL),
    case("view", lambda t, a: a.contiguous().view(-1), x(N, 4, 5), dtypes=ALL),
    case("flatten", lambda t, a: t.flatten(a, 1).unflatten(1, (2, -1)), x(N, 4, 5), dtypes=ALL),
    case("squeeze", lambda t, a: (a.squeeze(1), a.unsqueeze(-2)), x(N, 1, 9), dtypes=ALL),
    case("permute", lambda t, a: (a.permute(2, 0, 1), a.mT), x(N, 4, 9), dtypes=ALL),
    case("transpose", lambda t, a: a.t().contiguous(), x(70, 67), dtypes=ALL),
    case("movedim", lambda t, a: t.movedim(a, (0, 1), (2, 0)), x(N, 4, 9), dtypes=ALL),
    case("expand", lambda t, a: a.expand(2, -1, 4, 9), x(N, 1, 9), dtypes=ALL),
    case("narrow", lambda t, a: (a.narrow(1, -3, 2), a.select(2, -1)), x(N, 4, 9), dtypes=ALL),
    case("cat", lambda t, a, b: t.cat([a, b, a], 1), x(N, 4, 9), x(N, 1, 9), dtypes=ALL),
    case("stack", lambda t, a, b: t.stack([a, b], -1), x(N, 9), x(N, 9), dtypes=ALL),
    case("split", lambda t, a: (*a.split(4, 1), a.split([2, 7], 1)[1]), x(N, 9), dtypes=ALL),
    case("chunk", lambda t, a: a.chunk(3, -1), x(N, 10), dtypes=ALL),
    case("unbind", lambda t, a: a.unbind(1)[1:], x(N, 3, 9), dtypes=ALL),
    case("copy_", written(lambda a, b: a.copy_(b)), x(N, 9), x(9), dtypes=ALL),
    case("copy_-part", written(lambda a, b: a[:, ::2].copy_(b)), x(N, 9), x(5), dtypes=ALL),
    case("mul_-part", written(lambda a, b: a.t()[2:5].mul_(b)), x(N, 9), x(3, 1)),
    case("fill_", written(lambda a, b: a[:, 3:].fill_(b)), x(N, 9), x(), dtypes=ALL),
    matmul("odd", x(37, 53), x(53, 29)),
    matmul("whole-vectors", x(13, 24), x(24, 32)),
    matmul("deep", x(70, 801), x(801, 67)),
    matmul("deep-small", x(5, 1100), x(1100, 7)),
    matmul("wide", x(N, 9), x(9, 1100)),
    matmul("no-depth", x(4, N), x(N, 5)),
    matmul("outer", x(7, 1), x(1, 19)),
    matmul("vectors", x(19), x(19)),
    matmul("matrix-vector", x(N, 7, 19), x(19)),
    matmul("vector-matrix", x(19), x(N, 19, 11)),
    matmul("broadcast", x(N, 1, 7, 5), x(2, 5, 9)),
    case("matmul-integers", lambda t, a, b: a @ b, x(N, 11), x(11, 9), dtypes=("int64", "int32")),
    case("linear", linear, x(N, 5, 19), x(23, 19), x(23), dtypes=FLOATS),
    case("linear-no-bias", linear, x(19), x(23, 19)),
]
