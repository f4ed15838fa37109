"""Discrete Fourier transforms. NumPy computes them, so a GPU's tensors visit the host.

`n` or `s` is the size of the signal, to which the input is cut or padded with zeros. `norm` says
which direction is divided by that size: "backward" (the default), "forward", or "ortho" for both,
by its square root.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.tensor.conventions import publish as _publish
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.creation import arange, finished, new_spec
from gradloom.tensor.ops.fourier import transform
from gradloom.tensor.ops.views import integers

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "hfft2", "hfftn", "ifft", "ifft2",
    "ifftn", "ifftshift", "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2",
    "rfftfreq", "rfftn",
]  # fmt: skip

_Sizes = Sequence[int] | None
_Dims = int | Sequence[int] | None
_Norm = str | None


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: _Norm = None) -> Tensor:
    """The spectrum along `dim`."""
    return transform("fft", input, n, dim, norm, "fft")


def fft2(input: Tensor, s: _Sizes = None, dim: _Dims = (-2, -1), norm: _Norm = None) -> Tensor:
    """`fft` over two dimensions."""
    return transform("fft2", input, s, dim, norm, "fft")


def fftn(input: Tensor, s: _Sizes = None, dim: _Dims = None, norm: _Norm = None) -> Tensor:
    """`fft` over `dim`: by default the last `len(s)` dimensions, or all."""
    return transform("fftn", input, s, dim, norm, "fft")


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: _Norm = None) -> Tensor:
    """The inverse of `fft`."""
    return transform("ifft", input, n, dim, norm, "ifft")


def ifft2(input: Tensor, s: _Sizes = None, dim: _Dims = (-2, -1), norm: _Norm = None) -> Tensor:
    """`ifft` over two dimensions."""
    return transform("ifft2", input, s, dim, norm, "ifft")


def ifftn(input: Tensor, s: _Sizes = None, dim: _Dims = None, norm: _Norm = None) -> Tensor:
    """`ifft` over `dim`: by default the last `len(s)` dimensions, or all."""
    return transform("ifftn", input, s, dim, norm, "ifft")


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: _Norm = None) -> Tensor:
    """The frequencies of a real signal that are not negative: `n // 2 + 1` of them."""
    return transform("rfft", input, n, dim, norm, "rfft")


def rfft2(input: Tensor, s: _Sizes = None, dim: _Dims = (-2, -1), norm: _Norm = None) -> Tensor:
    """`rfft` over two dimensions."""
    return transform("rfft2", input, s, dim, norm, "rfft")


def rfftn(input: Tensor, s: _Sizes = None, dim: _Dims = None, norm: _Norm = None) -> Tensor:
    """`rfft` over `dim`: by default the last `len(s)` dimensions, or all."""
    return transform("rfftn", input, s, dim, norm, "rfft")


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: _Norm = None) -> Tensor:
    """The inverse of `rfft`. A signal of odd length needs `n`."""
    return transform("irfft", input, n, dim, norm, "irfft")


def irfft2(input: Tensor, s: _Sizes = None, dim: _Dims = (-2, -1), norm: _Norm = None) -> Tensor:
    """`irfft` over two dimensions."""
    return transform("irfft2", input, s, dim, norm, "irfft")


def irfftn(input: Tensor, s: _Sizes = None, dim: _Dims = None, norm: _Norm = None) -> Tensor:
    """`irfft` over `dim`: by default the last `len(s)` dimensions, or all."""
    return transform("irfftn", input, s, dim, norm, "irfft")


def hfft(input: Tensor, n: int | None = None, dim: int = -1, norm: _Norm = None) -> Tensor:
    """The real spectrum of a Hermitian signal, of which `input` is the first half."""
    return transform("hfft", input, n, dim, norm, "hfft")


def hfft2(input: Tensor, s: _Sizes = None, dim: _Dims = (-2, -1), norm: _Norm = None) -> Tensor:
    """`hfft` over two dimensions."""
    return transform("hfft2", input, s, dim, norm, "hfft")


def hfftn(input: Tensor, s: _Sizes = None, dim: _Dims = None, norm: _Norm = None) -> Tensor:
    """`hfft` over `dim`: by default the last `len(s)` dimensions, or all."""
    return transform("hfftn", input, s, dim, norm, "hfft")


def ihfft(input: Tensor, n: int | None = None, dim: int = -1, norm: _Norm = None) -> Tensor:
    """The inverse of `hfft`."""
    return transform("ihfft", input, n, dim, norm, "ihfft")


def ihfft2(input: Tensor, s: _Sizes = None, dim: _Dims = (-2, -1), norm: _Norm = None) -> Tensor:
    """`ihfft` over two dimensions."""
    return transform("ihfft2", input, s, dim, norm, "ihfft")


def ihfftn(input: Tensor, s: _Sizes = None, dim: _Dims = None, norm: _Norm = None) -> Tensor:
    """`ihfft` over `dim`: by default the last `len(s)` dimensions, or all."""
    return transform("ihfftn", input, s, dim, norm, "ihfft")


def _frequencies(op: str, n: int, d: float, count: int, positive: int, options: Any) -> Tensor:
    device, dtype, _, _ = new_spec(op, (n,), options)
    if not dtype.is_inexact:
        raise DTypeError(f"{op}: expected a floating type, got {dtype}")
    turns = arange(count, device=device)
    turns = turns.where(turns < positive, turns - n).to(dtype.compute)
    return finished((turns / (n * d)).to(dtype), options)


def fftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequency of each element of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, n, (n + 1) // 2, options)


def rfftfreq(n: int, d: float = 1.0, **options: Any) -> Tensor:
    """The frequency of each element of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, n // 2 + 1, n + 1, options)


def _shifted(op: str, x: Tensor, dim: _Dims, sign: int) -> Tensor:
    require_tensor(op, x)
    dims = tuple(range(x.ndim)) if dim is None else integers(op, (dim,))
    return x.roll([sign * (x.size(each) // 2) for each in dims], dims) if dims else x.clone()


def fftshift(input: Tensor, dim: _Dims = None) -> Tensor:
    """A spectrum with the frequency 0 in the middle of `dim`, by default of every dimension."""
    return _shifted("fftshift", input, dim, 1)


def ifftshift(input: Tensor, dim: _Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("ifftshift", input, dim, -1)


_publish(globals())
