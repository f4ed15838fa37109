"""The discrete Fourier transform, which NumPy computes on the host."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import numpy as np

from gradloom.backends import backends
from gradloom.graph.device import CPU
from gradloom.graph.scalar import ceil_div, round_up
from gradloom.graph.spec import Shape, ShapeError, Spec
from gradloom.tensor.core import DTypeError, Tensor, axis_of, require_tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.host import on_host
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.views import integers
from gradloom.tensor.primitive import Grads, LinearOp, Needs

# The power of the signal's size by which a forward transform is divided. The inverse has the rest.
_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
_MANY = 4096
# NumPy transforms several signals at once, with one in each lane.
_BLOCK_BYTES, _SIGNALS_IN_A_VECTOR = 1 << 20, 4


def _in_blocks(x: np.ndarray, result: Spec, axes: Shape, *options: Any) -> list[np.ndarray]:
    """Many signals are cut into blocks that stay in the cache, and threads share those."""
    if not x.size:
        return [np.zeros(())]
    signals = x.reshape(-1, *x.shape[min(axes) :])
    height = round_up(ceil_div(_BLOCK_BYTES, signals[0].nbytes), _SIGNALS_IN_A_VECTOR)
    if len(signals) <= height:
        return [_computed(x, axes, *options)]
    out = np.empty((len(signals), *result.shape[min(axes) :]), result.dtype.numpy)

    @np.errstate(all="ignore")
    def transform_block(start: int) -> None:
        out[start : start + height] = _computed(signals[start : start + height], axes, *options)

    with ThreadPoolExecutor(backends[CPU].target.parallelism) as pool:
        # Python starts no more threads once the main one has ended.
        each = pool.map if threading.main_thread().is_alive() else map
        list(each(transform_block, range(0, len(signals), height)))
    return [out.reshape(result.shape)]


def _computed(
    x: np.ndarray, axes: Shape, sizes: Shape, inverse: bool, scale: float, paired: float | None
) -> np.ndarray:
    # Unless NumPy has to divide by the size it works in float64, which is several times slower.
    divides = x.real.itemsize == 4 and x.size >= _MANY
    scale *= prod(sizes) if divides else 1
    how: Any = {"s": sizes, "axes": axes, "norm": "backward" if inverse == divides else "forward"}
    if paired is None:
        return (np.fft.ifftn if inverse else np.fft.fftn)(x, **how) * scale
    weights = np.full(sizes[-1] // 2 + 1, scale, x.real.dtype)
    weights[1 : (sizes[-1] + 1) // 2] *= paired
    weights = weights.reshape(-1, *[1] * (-1 - axes[-1]))
    return np.fft.irfftn(x * weights, **how) if inverse else np.fft.rfftn(x, **how) * weights


class _Fourier(LinearOp):
    """`scale` times the sums over `axes`, which count from the end, for a signal of `sizes`.

    With `paired`, the signal is real, and the spectrum has only half of the last of the axes. The
    frequencies that also stand for a negative one are then multiplied by that number, which lets
    each direction be the other's gradient.
    """

    def __init__(
        self,
        label: str,
        axes: Shape,
        sizes: Shape,
        inverse: bool,
        scale: float,
        paired: float | None,
    ) -> None:
        self.label, self.options = label, (axes, sizes, inverse, scale, paired)

    def _result(self, x: Spec) -> Spec:
        axes, sizes, inverse, _, paired = self.options
        if paired is None:
            return x.like()
        shape = list(x.shape)
        shape[axes[-1]] = sizes[-1] if inverse else sizes[-1] // 2 + 1
        return x.like(tuple(shape), x.dtype.to_real() if inverse else x.dtype.to_complex())

    def forward(self, x: Tensor) -> Tensor:
        result = self._result(x._spec)
        return on_host(self.label, _in_blocks, [x], [result], result, *self.options)[0]

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        axes, sizes, inverse, scale, paired = self.options
        paired = paired and (2 * paired if inverse else paired / 2)
        return [_Fourier(self.backward_label, axes, sizes, not inverse, scale, paired).apply(grad)]

    def batch(self, x: Tensor) -> Tensor:
        return self.run(x)


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    if (missing := size - x.shape[axis]) <= 0:
        return x.narrow(axis, 0, size) if missing else x
    shape = list(x.shape)
    shape[axis] = missing
    return cat([x, x.new_zeros(shape)], axis)


def _signal(op: str, x: Tensor, s: Any, dim: Any, is_half: bool) -> tuple[Shape, Shape]:
    """The axes, from the end, and the signal's size along each. `x` may be half of a spectrum."""
    given = None if s is None else integers(op, (s,))
    dims: Sequence[int] = range(-len(given or x.shape), 0) if dim is None else integers(op, (dim,))
    axes = tuple(axis_of(op, each, x.ndim, scalars=False) - x.ndim for each in dims)
    if len(set(axes)) < len(axes) or (given is not None and len(given) != len(axes)):
        raise ShapeError(f"{op}: expected distinct dimensions, with a size each, got {dim} and {s}")
    own = [x.shape[axis] for axis in axes]
    if is_half and own:
        own[-1] = 2 * (own[-1] - 1)
    sizes = tuple(has if wanted == -1 else wanted for has, wanted in zip(own, given or own))
    if min(sizes, default=1) < 1:
        raise ShapeError(f"{op}: expected at least 1 point along each dimension, got {list(sizes)}")
    return axes, sizes


def transform(op: str, x: Tensor, s: Any, dim: Any, norm: str | None, kind: str) -> Tensor:
    """The `kind` is "fft", "ifft", "rfft", "irfft", "hfft" or "ihfft", over any dimensions."""
    require_tensor(op, x)
    if norm not in _POWERS:
        raise ValueError(f"{op}: expected the norm 'backward', 'ortho' or 'forward', got {norm!r}")
    from_real, to_real = kind in ("rfft", "ihfft"), kind in ("irfft", "hfft")
    if from_real and x.dtype.is_complex:
        raise DTypeError(f"{op}: expected a real tensor, got {x.dtype}")
    axes, sizes = _signal(op, x, s, dim, to_real)
    dtype = (x.dtype if x.dtype.is_inexact else mode.dtype).compute
    x = x.to(dtype if from_real else dtype.to_complex())
    if not axes:
        if from_real or to_real:
            raise ShapeError(f"{op}: expected at least one dimension to transform, got none")
        return x.clone()
    for axis, size in zip(axes, sizes):
        x = _resized(x, axis, size // 2 + 1 if to_real and axis == axes[-1] else size)
    is_inverse = kind.startswith("i")
    scale = prod(sizes) ** -(1 - _POWERS[norm] if is_inverse else _POWERS[norm])
    if not (from_real or to_real):
        return _Fourier(op, axes, sizes, is_inverse, scale, None).apply(x)
    # A Hermitian signal's transform goes the other way round, which is that of the conjugate.
    y = _Fourier(op, axes, sizes, to_real, scale, 1).apply(x.conj() if kind == "hfft" else x)
    return y.conj() if kind == "ihfft" else y
