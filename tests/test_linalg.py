"""Factorisations and solvers beside PyTorch's: values, both derivatives, modes and failures."""

import numpy as np
import pytest
import torch
from modes import by_replay, deferred
from oracle import assert_close, type_name
from test_ops import evaluate, outputs_of

import gradloom as gl

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated")
SQUARE, TALL, WIDE = (2, 3, 3), (2, 4, 3), (2, 3, 4)


def adjoint(a):
    return a.mT.conj() if a.dtype.is_complex else a.mT


def definite(a):
    return a @ adjoint(a) + a.new_ones(a.shape[-1]).diag()


def singular_vectors(lib, a):
    """Each pair of vectors has a sign of its own choosing."""
    u, values, vh = lib.linalg.svd(a, full_matrices=False)
    return u.abs(), values, vh.abs(), u @ vh


def eigenvectors(lib, a):
    values, vectors = lib.linalg.eigh(definite(a), "U")
    return values, vectors.abs(), lib.linalg.eigvalsh(definite(a))


def by_cholesky(lib, a, b):
    lower, upper = lib.linalg.cholesky(definite(a)), lib.linalg.cholesky(definite(a), upper=True)
    return lower, upper, b.cholesky_solve(lower), upper.cholesky_inverse(upper=True)


def triangular(lib, a, b):
    solve = lib.linalg.solve_triangular
    return solve(a, b, upper=True), solve(a, b.mT, upper=False, left=False, unitriangular=True)


def by_lu(lib, a, b):
    factors, solve = lib.linalg.lu_factor(a), lib.linalg.lu_solve
    return *factors, solve(*factors, b), solve(*factors, b.mT, left=False)


def spectral_norms(lib, a):
    norm, cond = lib.linalg.matrix_norm, lib.linalg.cond
    return norm(a, "nuc"), norm(a, 2), norm(a, -2, keepdim=True), cond(a)


CALLS = {
    "solve": (lambda t, a, b: (t.linalg.solve(a, b), a.inverse()), SQUARE, (3, 2)),
    "solve-vectors": (lambda t, a, b: t.linalg.solve_ex(a, b), SQUARE, (2, 3)),
    "solve-shared": (lambda t, a, b: t.linalg.solve(a, b, left=False), SQUARE, (4, 1, 2, 3)),
    "triangular": (triangular, SQUARE, WIDE),
    "cholesky": (by_cholesky, SQUARE, WIDE),
    "det": (lambda t, a: (a.det(), *t.linalg.slogdet(a), definite(a).logdet()), SQUARE),
    "lu_solve": (by_lu, SQUARE, WIDE),
    "lu-tall": (lambda t, a: t.linalg.lu(a), TALL),
    "lu-wide": (lambda t, a: t.linalg.lu(a), WIDE),
    "qr-tall": (lambda t, a: t.linalg.qr(a), TALL),
    "qr-wide": (lambda t, a: t.linalg.qr(a, "complete"), WIDE),
    "householder": (lambda t, a, b: t.linalg.householder_product(a, b), TALL, (2, 2)),
    "svd-tall": (singular_vectors, TALL),
    "svd-wide": (singular_vectors, WIDE),
    "eigh": (eigenvectors, SQUARE),
    "pinv": (lambda t, a: (t.linalg.pinv(a), a.mT.pinverse()), TALL),
    "lstsq": (lambda t, a, b: t.linalg.lstsq(a, b)[::2], TALL, (2, 4, 2)),
    "matrix_exp": (lambda t, a: (a.matrix_exp(), t.matrix_exp(4 * a), a.matrix_power(-2)), SQUARE),
    "norms": (spectral_norms, SQUARE),
}
each_call = pytest.mark.parametrize("name", CALLS)


def operands(name, dtype="float64"):
    rng = np.random.default_rng(1)
    parts = [rng.normal(size=(2, *shape)) for shape in CALLS[name][1:]]
    return [(re + 1j * im if "complex" in dtype else re).astype(dtype) for re, im in parts]


def check_derivatives(call, arrays, run=lambda function: function):
    rng = np.random.default_rng(2)
    probes = outputs_of(call, torch, [*map(torch.tensor, arrays)])
    seeds = [
        (y * torch.tensor(rng.normal(size=y.shape))).to(y.dtype).numpy(force=True) for y in probes
    ]

    def derivatives(lib, run):
        inputs = [lib.tensor(each, requires_grad=True) for each in arrays]
        others = [*map(lib.tensor, seeds)], [lib.tensor(each[::-1].copy()) for each in arrays]
        return run(lambda *args: evaluate(call, lib, *args))(inputs, *others)

    for found, expected in zip(derivatives(gl, run), derivatives(torch, lambda f: f)):
        for a, b in zip(found, expected, strict=True):
            assert type_name(a) == type_name(b)
            if a.is_complex():
                a, b = gl.view_as_real(a), torch.view_as_real(b.resolve_conj())
            assert_close(a, b)


@each_call
def test_values_and_derivatives(name):
    check_derivatives(CALLS[name][0], operands(name))


@each_call
@pytest.mark.full
def test_complex_matrices(name):
    check_derivatives(CALLS[name][0], operands(name, "complex128"))


def general_eigenvectors(lib, a):
    """In order, and without each vector's own phase."""
    values, vectors = lib.linalg.eig(a)
    order = (values.real + 1e-3 * values.imag).argsort()
    return values[order], vectors.abs()[:, order]


@pytest.mark.parametrize("dtype", ["float64", pytest.param("complex128", marks=pytest.mark.full)])
def test_eig(dtype):
    check_derivatives(general_eigenvectors, [operands("det", dtype)[0][0]])


@each_call
@pytest.mark.full
@pytest.mark.parametrize("run", [deferred, by_replay])
def test_other_modes(name, run):
    check_derivatives(CALLS[name][0], operands(name), run)


def test_a_replay_factorises_anew():
    check_derivatives(CALLS["qr-tall"][0], operands("qr-tall"), by_replay)
    step = by_replay(lambda a: gl.linalg.cholesky(a * 4))
    assert step(gl.eye(2)).tolist() == [[2, 0], [0, 2]]
    with pytest.raises(gl.linalg.LinAlgError, match="order 1 is not positive-definite"):
        step(-gl.eye(2))


@pytest.mark.parametrize("name", ["solve-vectors", "det", "qr-tall", "svd-wide", "lu_solve"])
def test_forward_mode_and_vmap(name):
    def transformed(lib):
        def first(*args):
            return outputs_of(CALLS[name][0], lib, args)[0]

        inputs = [*map(lib.tensor, operands(name))]
        return lib.func.jacfwd(first)(*inputs), lib.vmap(first)(*inputs)

    for found, expected in zip(transformed(gl), transformed(torch)):
        assert_close(found, expected)


@each_call
def test_shapes_without_values(name):
    call, *shapes = CALLS[name]
    empty = [(0, *shape[1:]) if shape[0] == 2 and len(shape) < 4 else shape for shape in shapes]
    for sizes, device in ((shapes, "meta"), (empty, "cpu")):
        expected = outputs_of(call, torch, [torch.randn(size) for size in sizes])
        found = outputs_of(call, gl, [gl.ones(size, device=device) for size in sizes])
        assert [(tuple(y.shape), type_name(y)) for y in found] == [
            (tuple(y.shape), type_name(y)) for y in expected
        ]


def test_a_gpu_counts_its_visits_to_the_host(gpu):
    a = gl.tensor([[2.0, 0], [1, 4]], device=gpu, requires_grad=True)
    before = gl.counters(gpu).host_fallbacks
    (inverse := a.inverse()).sum().backward()
    assert inverse.device == a.device and inverse.tolist() == [[0.5, 0], [-0.125, 0.25]]
    assert a.grad.tolist() == [[-0.1875, -0.046875], [-0.125, -0.03125]]
    assert gl.counters(gpu).host_fallbacks == before + 2


def degenerate(lib):
    linalg = lib.linalg
    a = lib.tensor([[[1.0, 2], [2, 4]], [[2, 1], [1, 2]], [[0, 0], [0, 0]]], requires_grad=True)
    tall, b = lib.tensor([[1.0, 2], [3, 5], [4, 4]]), lib.tensor([1.0, 0, 2])
    return [
        *(linalg.inv_ex(a).info, linalg.inv_ex(a).inverse[1], linalg.cholesky_ex(a).info),
        *(*linalg.lu_factor_ex(a), *linalg.slogdet(a), linalg.pinv(a), (-a[:, :1, :1]).logdet()),
        *(linalg.matrix_rank(a), linalg.matrix_rank(a, atol=2.0, hermitian=True)),
        *(linalg.pinv(a, rtol=0.5, hermitian=True), linalg.cond(a[:2], "fro")),
        *(*linalg.lstsq(tall, b, driver="gelsd"), *linalg.lstsq(tall, b, driver="gels")),
        *(*tall.geqrf(), lib.ormqr(*tall.geqrf(), tall, transpose=True), *linalg.qr(tall, "r")),
        *(*tall.svd(compute_uv=False), lib.triangular_solve(tall.T, a[1], transpose=True)[0]),
        *(tall.cross(tall.flip(0)), linalg.tensorinv(a[1].view(2, 1, 2)), linalg.det(a[:, :0, :0])),
        linalg.tensorsolve(a[1].view(1, 2, 2), b[:2], dims=(0, 1)),
    ]


def test_singular_matrices_and_older_names():
    for n, (found, expected) in enumerate(zip(degenerate(gl), degenerate(torch), strict=True)):
        assert type_name(found) == type_name(expected), n
        assert_close(found, expected, what=str(n))


def test_a_singular_determinant_has_its_cofactors_as_gradient():
    a = gl.tensor([[1.0, 3], [2, 6]], requires_grad=True)
    a.det().backward()
    assert_close(a.grad, [[6, -2], [-3, 1]])


def test_autocast_leaves_float32():
    a = gl.randn(5, 3)
    with gl.autocast("cpu"):
        solution = gl.linalg.lstsq(a, a).solution
        assert gl.linalg.inv(a.T @ a).dtype is gl.float32
    assert_close(solution, np.eye(3))


def test_low_rank():
    a = gl.randn(2, 9, 3) @ gl.randn(2, 3, 20)
    u, values, v = gl.svd_lowrank(a, q=4)
    assert values.shape == (2, 4)
    assert_close(u * values[:, None] @ v.mT, a)
    assert_close(gl.pca_lowrank(a, 3)[1], gl.linalg.svdvals(a - a.mean(1, keepdim=True))[:, :3])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: a.inverse(), gl.linalg.LinAlgError, r"singular.*2 of U.*batch element 0"),
        (lambda a: gl.linalg.svd(a * gl.nan), gl.linalg.LinAlgError, "converge"),
        (lambda a: gl.linalg.cholesky(a * gl.nan), gl.linalg.LinAlgError, "positive-definite"),
        (lambda a: a.long().det(), RuntimeError, "det: expected float32"),
        (lambda a: gl.linalg.eigh(a[:, :1]), RuntimeError, "square"),
        (lambda a: gl.linalg.solve(a, gl.ones(3)), RuntimeError, "B of 2 rows"),
        (lambda a: gl.linalg.solve(a, a.double()), RuntimeError, "one type"),
        (lambda a: gl.lu_unpack(a, gl.full((1, 2), 3).int()), ValueError, "pivots from 1 to 2"),
        (lambda a: gl.linalg.matrix_norm(a, 3), RuntimeError, "got 3"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call(gl.ones(1, 2, 2))
