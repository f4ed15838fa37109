"""Complex tensors and Fourier transforms, beside PyTorch."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from modes import MODES, replayed
from oracle import assert_close

import gradloom as gl

RNG = np.random.default_rng(0)
Z, W = RNG.normal(size=(2, 3, 4)) + 1j * RNG.normal(size=(2, 3, 4))
X = RNG.normal(size=(3, 4))


def same(ours, theirs, tolerance=1e-5):
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs)
        for a, b in zip(ours, theirs):
            same(a, b, tolerance)
        return
    assert (ours.dtype.name, ours.shape) == (str(theirs.dtype)[6:], theirs.shape)
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(force=True), tolerance, tolerance)


def both(program, tolerance=1e-5):
    same(program(gl), program(torch), tolerance)


@pytest.mark.parametrize("a", ["bool", "uint8", "int8", "float32", "float64", "cfloat", "cdouble"])
def test_promotion(a):
    def types(lib):
        found = []
        for shape in ((), (2,)):
            x = lib.ones(shape, dtype=getattr(lib, a))
            others = [
                lib.ones(size, dtype=t)
                for size in ((), (2,))
                for t in (lib.cfloat, lib.cdouble, lib.double, lib.int8)
            ]
            found += [lib.result_type(x, y) for y in (*others, 1j, 1.0)]
        return [str(each).partition(".")[2] for each in found]

    assert types(gl) == types(torch)


def test_creation():
    def program(lib):
        return [
            lib.tensor([1, 2j]), lib.tensor(Z), lib.tensor(1j, dtype=lib.cdouble),
            lib.zeros(2, dtype=lib.cfloat), lib.ones(2, dtype=complex), lib.full((2,), 1 - 2j),
            lib.eye(2, dtype=lib.cfloat), lib.linspace(0, 1j, 3), lib.logspace(1j, 1, 3),
            lib.tensor([lib.tensor(1j), 2]), lib.arange(3) * 1j, lib.ones(2).sum(dtype=lib.cfloat),
            lib.empty(0, 2, dtype=lib.cfloat) * 2j, lib.arange(2).cdouble(), lib.from_numpy(Z.T),
            lib.tensor([0j, 1j]).bool(),
        ]  # fmt: skip

    both(program)
    z = gl.tensor([1 + 2j])
    assert (z.item(), complex(z), z.tolist(), z.element_size()) == (1 + 2j, 1 + 2j, [1 + 2j], 8)


def test_random_numbers_share_their_variance_between_the_parts():
    gl.manual_seed(0)
    z, u = gl.randn(20000, dtype=gl.cfloat), gl.rand_like(gl.empty(200, 100, dtype=gl.cdouble).T)
    assert [z.real.var().item(), z.imag.var().item()] == pytest.approx([0.5, 0.5], abs=0.02)
    assert u.mean().item() == pytest.approx(0.5 + 0.5j, abs=0.01)
    assert z.uniform_(2, 3).imag.min() >= 2


@pytest.mark.parametrize(
    "name",
    [
        "abs",
        "angle",
        "sgn",
        "sqrt",
        "log",
        "log1p",
        "exp",
        "tanh",
        "sigmoid",
        "asin",
        "acos",
        "atan",
        "asinh",
        "acosh",
        "atanh",
        "isfinite",
    ],
)
def test_axes_and_branch_cuts(name):
    edges = [-3.0, -0.5, -0.0, 0.0, 0.5, 3.0]
    points = [complex(x, y) for x in edges for y in edges]
    both(lambda lib: getattr(lib, name)(lib.tensor(points)))


def test_large_and_small_parts_do_not_overflow():
    def program(lib):
        z = lib.tensor([3e30 + 4e30j, 3e-30 - 4e-30j])
        return z.abs().log(), z.log(), z / z.flip(0).flip(0), z.sqrt().log(), (z[:1] / 1e28).tanh()

    both(program)


def test_gradients_at_zero():
    def program(lib):
        z = lib.zeros(2, dtype=lib.cfloat, requires_grad=True)
        return lib.autograd.grad((z.abs() + z.angle() + z.sgn().real + (z**2).imag).sum(), z)

    both(program)


@pytest.mark.parametrize("mode", MODES)
def test_writes_show_in_every_alias_and_in_its_history(mode):
    def program(lib):
        z, x = lib.tensor(Z, requires_grad=True), lib.tensor(X, requires_grad=True)
        y, base = z * 2, x * 3
        pairs, row, seen = lib.view_as_real(y), y[1], lib.view_as_complex(base.view(3, 2, 2))
        y.real[1:] = x[1:] * x[:2]
        y.imag = y.imag.clone() * x
        pairs[0, 1].mul_(x[0, :2])
        y[2, :2] = x[0, 2:]
        seen[1:].mul_(z[1:, 1:3])
        base[:, 0] += 1
        results = [y, pairs, row, seen, base]
        loss = sum((each * each + each).abs().sum() for each in results)
        return [*results, *lib.autograd.grad(loss, (z, x))]

    same(MODES[mode](program)(gl), program(torch), 1e-9)


def test_a_replay_follows_slices_that_start_elsewhere():
    step = gl.compile(lambda z, x: (z * 1j + gl.view_as_complex(x), gl.view_as_complex(x), z.imag))
    z, x = gl.tensor(Z), gl.tensor(X).view(3, 2, 2)
    for n in (0, 1, 2, 1):
        wanted = X[n].view(complex)
        total, seen, part = step(z[n, :2], x[n])
        np.testing.assert_allclose(total.numpy(), Z[n, :2] * 1j + wanted)
        assert (seen.tolist(), part.tolist()) == (wanted.tolist(), Z[n, :2].imag.tolist())


def test_transforms():
    def program(lib):
        def f(x):
            z = lib.view_as_complex(x.view(2, 2) * 2)
            return lib.view_as_real(lib.fft.fft(z * z.conj().exp() @ lib.tensor(W[:2]))).flatten()

        def g(x):
            return lib.fft.irfft(lib.fft.rfft(x) ** 2, 5)

        x = lib.tensor(X / 4)
        found = [lib.vmap(each)(x) for each in (f, g)] + [lib.vmap(lib.sin, 1)(lib.tensor(Z))]
        return found + [
            jac(each)(x[0]) for each in (f, g) for jac in (lib.func.jacrev, lib.func.jacfwd)
        ]

    both(program, 1e-9)


def test_a_checkpoint_computes_complex_values_again():
    def block(z):
        return gl.fft.ifft((z * z).exp() @ z.mH).sin()

    z = gl.tensor(Z / 2, requires_grad=True)
    results = block(z), gl.utils.checkpoint.checkpoint(block, z)
    plain, again = (gl.autograd.grad(y.abs().sum(), z)[0] for y in results)
    assert gl.equal(plain, again)


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "floor",
        "sign",
        "erf",
        "sort",
        "max",
        "argmax",
        "softmax",
        "logsumexp",
        "maximum",
        "lt",
        "clamp",
        "atan2",
        "fmod",
    ],
)
@pytest.mark.parametrize("mode", MODES)
def test_an_op_without_a_complex_meaning_raises_by_name(name, mode):
    z = gl.tensor(Z)
    extra = {"softmax": [0], "logsumexp": [0], "clamp": [0]}.get(name, [])
    extra = [z] if name in ("maximum", "lt", "atan2", "fmod") else extra
    with pytest.raises(RuntimeError, match=f"^{name}: .*complex128"):
        MODES[mode](getattr(gl, name))(z, *extra)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gl.view_as_complex(gl.ones(3)), "last size of 2"),
        (lambda: gl.view_as_complex(gl.ones(2, 2).T), "last stride of 1"),
        (lambda: gl.view_as_complex(gl.ones(3)[1:]), "even offset"),
        (lambda: gl.view_as_real(gl.ones(2)), "expected a complex tensor"),
        (lambda: gl.complex(gl.ones(2), gl.ones(2).double()), "float32 and gradloom.float64"),
        (lambda: gl.ones(2).mul_(1j), "cannot be stored"),
        (lambda: gl.fft.rfft(gl.tensor(Z)), "rfft: expected a real tensor"),
        (lambda: gl.fft.irfft(gl.ones(1)), "at least 1 point"),
        (lambda: gl.fft.fftn(gl.ones(2, 2), dim=(0, -2)), "distinct"),
        (lambda: gl.stft(gl.ones(9), 4), "return_complex"),
        (
            lambda: gl.istft(gl.ones(5, 3) * 1j, 8, 8, window=gl.hann_window(8)),
            "cover every sample",
        ),
    ],
)
def test_errors(call, words):
    with pytest.raises(RuntimeError, match=words):
        call()


@pytest.mark.parametrize("data", [[1 + 2j, -30.5 - 1e-2j], [[1j, 2], [3, -4j]], 1e-7j, Z * 100, []])
def test_printing(data):
    for name in ("cfloat", "cdouble"):
        ours, theirs = (repr(lib.tensor(data, dtype=getattr(lib, name))) for lib in (gl, torch))
        assert ours.split() == theirs.replace("torch", "gradloom").split()


def test_copies_and_files():
    for z in (gl.tensor(Z)[1:, ::2], gl.tensor(Z).cfloat().T):
        copies = [copy.deepcopy(z), pickle.loads(pickle.dumps(z))]
        for options in ({}, {"format": "torch"}):
            gl.save({"z": z}, file := io.BytesIO(), **options)
            copies.append(gl.load(io.BytesIO(file.getvalue()))["z"])
        assert all(each.dtype is z.dtype and gl.equal(each, z) for each in copies)


def test_the_meta_device_gives_shapes_and_types():
    z = gl.fft.rfft2(gl.empty(2, 4, 6, device="meta")) * 1j
    y = gl.view_as_real(z @ z.mH)
    assert (y.shape, y.dtype, y.is_meta) == ((2, 4, 4, 2), gl.float32, True)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_a_large_transform_keeps_its_scale(norm):
    data = np.random.default_rng(0).normal(size=(3, 50, 60)).astype(np.float32)
    for name in ("fft2", "ifft", "rfft2", "irfft2"):
        assert_close(
            *(getattr(lib.fft, name)(lib.tensor(data), norm=norm).real for lib in (gl, torch))
        )


def test_windows_and_frequencies():
    def program(lib):
        names = ("hann", "hamming", "blackman", "bartlett", "kaiser")
        found = [lib.hamming_window(5, True, 0.4, 0.3), lib.kaiser_window(6, True, 3.0)]
        for n in (0, 1, 2, 7):
            found += [
                getattr(lib, f"{name}_window")(n, on) for name in names for on in (True, False)
            ]
            found += [lib.fft.fftfreq(n + 1, 0.5), lib.fft.rfftfreq(n + 1, dtype=lib.double)]
        return [*found, lib.fft.fft(lib.arange(4)), lib.fft.irfft(lib.ones(3))]

    both(program)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("optimizer", ["Adam", "AdamW", "SGD"])
def test_a_fourier_operator_trains_as_in_pytorch(mode, optimizer):
    rng = np.random.default_rng(0)
    data, start = rng.normal(size=(2, 2, 3, 6, 6)), rng.normal(size=(2, 3, 3, 2, 2))

    def program(lib, wrap):
        weight = lib.nn.Parameter(lib.tensor(start[0] + 1j * start[1], dtype=lib.cfloat))
        x, y = lib.tensor(data, dtype=lib.float32)
        steps = getattr(lib.optim, optimizer)([weight], lr=0.05, weight_decay=0.1)

        @wrap
        def step():
            spectrum, mixed = lib.fft.rfft2(x), lib.zeros(2, 3, 6, 4, dtype=lib.cfloat)
            mixed[:, :, :2, :2] = lib.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], weight)
            loss = (lib.fft.irfft2(mixed, s=(6, 6)) - y).square().mean()
            steps.zero_grad()
            loss.backward()
            size = lib.nn.utils.clip_grad_norm_([weight], 0.1)
            steps.step()
            return loss.detach(), size

        return [step() for _ in range(4)], weight.detach()

    wrap = replayed if mode == "compiled" else MODES[mode]
    same(program(gl, wrap), program(torch, lambda f: f), 1e-4)


def test_a_scatter_has_no_complex_extreme():
    z = gl.tensor([1 + 2j, 2 + 1j])
    with pytest.raises(NotImplementedError, match="scatter_reduce"):
        z.scatter_reduce(0, gl.tensor([0, 0]), z, "amax")


@pytest.mark.parametrize(
    "first",
    ["gl.fft.rfft(x)", "gl.linalg.eigvals(x)", "x.to(gl.complex64)", "x.view(gl.complex64)"],
)
def test_any_op_may_make_the_first_complex_tensor_of_a_program(first):
    program = f"import gradloom as gl; x = gl.eye(2); print({first}.abs().max().item())"
    assert float(subprocess.check_output([sys.executable, "-c", program])) == 1


def test_a_large_transform_runs_at_exit():
    call = "lambda: print(gl.fft.rfft(gl.ones(600, 1024))[-1, 0].real.item())"
    program = f"import atexit, gradloom as gl; atexit.register({call})"
    assert float(subprocess.check_output([sys.executable, "-c", program])) == 1024
