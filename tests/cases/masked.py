"""Reductions over the elements that a mask keeps."""

from cases import FLOATS, N, case, mask, x


def some(keep):
    """With two of each row kept for certain, so that every statistic has a value."""
    return keep | (keep.new_ones(9, dtype=keep.long().dtype).cumsum(0) < 3)


def totals(lib, a, keep):
    m = lib.masked
    return m.sum(a, 1, mask=keep), m.amax(a, 1, mask=some(keep)), m.amin(a, (0, 2), mask=some(keep))


def moments(lib, a, keep):
    m, keep = lib.masked, some(keep)
    spread = m.var(a, (1, 2), keepdim=True, unbiased=False, mask=keep)
    return m.mean(a, -1, mask=keep), spread, m.std(a, 2, mask=keep), m.var(a, 1, correction=2)


def exponentials(lib, a, keep):
    m, keep = lib.masked, some(keep)
    logs = m.log_softmax(a, 2, mask=keep).masked_fill(~keep, 0)
    return m.softmax(a, 2, mask=keep), logs, m.logsumexp(a, 2, mask=keep)


def backward_of_softmax(lib, grad, a):
    return lib._softmax_backward_data(grad, a.softmax(1), 1, a.dtype)


CASES = [
    case("masked-totals", totals, x(2, 4, 9), mask(4, 9), dtypes=("float32", "int64")),
    case("masked-moments", moments, x(N, 4, 9), mask(N, 1, 9), dtypes=FLOATS[:2], heavy=True),
    case("masked-softmax", exponentials, x(2, 4, 9), mask(9), dtypes=FLOATS[:2], heavy=True),
    case("softmax-backward", backward_of_softmax, x(N, 9), x(N, 9), dtypes=FLOATS[:1]),
]
