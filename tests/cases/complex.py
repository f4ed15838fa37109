"""Complex numbers and Fourier transforms. Operands and results travel as pairs of floats."""

from cases import N, case, ids, mask, positive, x

WIDE = ("float32", "float64")
EVERYWHERE = ("with_reals", "einsum", "writes", "rfft")


def on_complex(name, call, *inputs, **options):
    """An input whose last size is 2 is given to `call` as complex numbers."""

    def run(lib, *tensors):
        given = [lib.complex(*t.unbind(-1)) if t.shape[-1:] == (2,) else t for t in tensors]
        found = call(lib, *given)
        results = found if isinstance(found, tuple) else [found]
        return [lib.stack([y.real, y.imag]) if y.is_complex() else y for y in results]

    return case(
        f"complex-{name}", run, *inputs, dtypes=WIDE, heavy=name not in EVERYWHERE, **options
    )


def z(*shape, **options):
    return x(*shape, 2, **options)


def each(names):
    return lambda lib, a: tuple(getattr(lib, name)(a) for name in names.split())


def written(lib, a, b, real):
    out = a.clone()
    out[:, 1:3] = b[:, :2]
    out[:, 0] *= real[:, 0]
    out[..., 3] = 2 - 1j
    return out


def rotary(lib, q, angles):
    pairs = lib.view_as_complex(q.contiguous().reshape(*q.shape[:-1], 3, 2))
    return lib.view_as_real(pairs * lib.polar(lib.ones_like(angles), angles)).flatten(-2)


def spectrogram(lib, signal, window):
    spectra = lib.stft(signal, 8, 2, 6, window, normalized=True, return_complex=True)
    whole = lib.stft(
        signal[0], 5, 3, window=window[:5], center=False, onesided=False, return_complex=True
    )
    return spectra, whole, lib.istft(spectra * spectra, 8, 2, 6, window, length=12)


def fourier(name, call, *inputs):
    return on_complex(name, lambda lib, a: call(lib.fft, a), *inputs, wide=True, empty=False)


CASES = [
    on_complex("parts", each("real imag abs angle sgn conj neg"), z(N, 5)),
    on_complex(
        "arithmetic", lambda lib, a, b: (a + b, a - b, a * b, a / b), z(N, 5), z(5, low=0.5)
    ),
    on_complex(
        "with_reals", lambda lib, a, r: (r - a, a * r, a / r, r / a), z(N, 1, low=0.5), positive(5)
    ),
    on_complex(
        "with_numbers",
        lambda lib, a, r: (a * 2.5, (1 - 2j) / a, r * 1j, a.add(r, alpha=2j)),
        z(N, low=0.5),
        x(N),
    ),
    on_complex("roots", each("sqrt rsqrt reciprocal square"), z(N, 5)),
    on_complex("powers", lambda lib, a, b: (a**b, a**3, a**1.5, 2.5**a), z(N, 3), z(3)),
    on_complex("exponentials", each("exp exp2 expm1 sigmoid"), z(N, 3)),
    on_complex("logarithms", each("log log2 log10 log1p"), z(N, 3)),
    on_complex("sines", each("sin cos sinh cosh"), z(N, 3)),
    on_complex("tangents", each("tan tanh atan atanh"), z(N, 3, low=-0.7, high=0.7)),
    on_complex("inverse_sines", each("asin acos"), z(N, 3)),
    on_complex("inverse_hyperbolic", each("asinh acosh"), z(N, 3)),
    on_complex(
        "tests",
        lambda lib, a, b: (a == a, a != b, a.isnan(), a.isclose(b, 1.0), a.all(1)),
        z(N, 4),
        z(4),
    ),
    on_complex(
        "selection",
        lambda lib, a, m: (lib.where(m, a, 1.5), a.masked_fill(m, 1j), a.tril()),
        z(N, 4),
        mask(4),
    ),
    on_complex("sums", lambda lib, a: (a.sum(), a.mean(1), a.cumsum(1), a.norm(dim=1)), z(N, 5)),
    on_complex("products", lambda lib, a: (a.prod(1), a.cumprod(1), a.var(1)), z(N, 3)),
    on_complex(
        "matmul", lambda lib, a, b: (a @ b, b.mH @ a.mT, lib.vdot(b[0], b[1])), z(3, N, 4), z(4, 5)
    ),
    on_complex(
        "linear", lambda lib, *args: lib.nn.functional.linear(*args), z(N, 4), z(5, 4), z(5)
    ),
    on_complex(
        "einsum", lambda lib, a, b: lib.einsum("bix,iox->box", a, b), z(N, 4, 3), z(4, 5, 3)
    ),
    on_complex(
        "joining",
        lambda lib, a, r: (lib.cat([a, r], 1), lib.stack([a, a.flip(1)]), a.roll(1, 1)),
        z(N, 4),
        x(N, 3),
    ),
    on_complex(
        "padding",
        lambda lib, a: (lib.nn.functional.pad(a, (1, 3)), a.T.reshape(-1), a.repeat(1, 3)),
        z(N, 4),
    ),
    on_complex(
        "indexing",
        lambda lib, a, i: (a[i], a[:, i], a.index_add(0, i, a[:3])),
        z(4, 4),
        ids(3, below=4),
    ),
    on_complex("writes", written, z(N, 5), z(N, 3), x(N, 1)),
    case("complex-rotary", rotary, x(N, 4, 6), x(4, 3), dtypes=WIDE),
    on_complex("stft", spectrogram, x(3, 14), positive(6), wide=True, empty=False),
    fourier(
        "fft",
        lambda f, a: (
            f.fft(a),
            f.ifft(a, 7, 0, "ortho"),
            f.fftn(a, (2, -1)),
            f.ifft2(a, norm="forward"),
        ),
        z(3, 5),
    ),
    fourier(
        "fft_of_reals",
        lambda f, a: (f.fft2(a), f.ifftn(a, dim=0), f.fftshift(a), f.ifftshift(a, 1)),
        x(3, 5),
    ),
    fourier(
        "rfft",
        lambda f, a: (
            f.rfft(a),
            f.rfft(a, 5, norm="ortho"),
            f.rfftn(a, dim=(2, 0)),
            f.rfft2(a, (4, 3)),
        ),
        x(3, 3, 4),
    ),
    fourier(
        "irfft",
        lambda f, a: (
            f.irfft(a),
            f.irfft(a, 5),
            f.irfft2(a, (4, 9), norm="ortho"),
            f.irfftn(a, dim=(1, 0)),
        ),
        z(3, 4),
    ),
    fourier(
        "hfft",
        lambda f, a: (
            f.hfft(a),
            f.hfft2(a, (3, 5), norm="forward"),
            f.hfftn(a),
            f.ihfft(a.real),
            f.ihfftn(a.imag, norm="ortho"),
            f.ihfft2(a.real),
        ),
        z(3, 4),
    ),
]
