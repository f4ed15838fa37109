"""Linear algebra that stays on the device. `test_linalg.py` has what LAPACK does."""

from math import inf

from cases import FLOATS, N, case, x

WIDE = FLOATS[:2]


def norms(lib, a):
    norm = lib.linalg.matrix_norm
    return norm(a), norm(a, 1, (2, 1), True), lib.linalg.norm(a, -inf, (1, 2))


def of_vectors(lib, a, b):
    return lib.linalg.cross(a, b), lib.linalg.vecdot(a, b), lib.linalg.vander(a, N=4)


def of_matrices(lib, a, b):
    return a.matrix_power(5), a.matrix_power(0), lib.linalg.multi_dot([b, a, a, b])


CASES = [
    case("matrix_norm", norms, x(N, 4, 5), dtypes=WIDE),
    case("vector-products", of_vectors, x(N, 3), x(1, 3), dtypes=WIDE),
    case("matrix-products", of_matrices, x(4, 4), x(4), dtypes=WIDE),
]
