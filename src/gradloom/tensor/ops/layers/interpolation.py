"""Resizing by nearest neighbour, linear interpolation or area."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gradloom.graph.dtypes import DType, float32, uint8
from gradloom.graph.spec import Shape, ShapeError
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.layers.pooling import adaptive_average
from gradloom.tensor.ops.layers.resampling import Taps, resample
from gradloom.tensor.ops.layers.windows import Sizes, batched, per_axis, require_floating
from gradloom.tensor.ops.pointwise import as_number

__all__ = ["interpolate"]

_LINEAR = ("linear", "bilinear", "trilinear")
_NEAREST = ("nearest", "nearest-exact")
# Up to this height plus width of the result, PyTorch's CPU picks nearest pixels by another rule.
_SMALL_IMAGE = 128


@lru_cache(maxsize=256)
def _table(
    mode: str, size: int, count: int, factor: float | None, corners: bool, dtype: DType
) -> Taps | None:
    """Positions are rounded as PyTorch rounds them, since that decides between two neighbours."""
    real = dtype.numpy.type
    scale, results = real(1 / factor) if factor else real(size) / real(count), np.arange(count)
    if size == count and (mode in _LINEAR or scale == 1):
        return None
    if mode in _NEAREST:
        centres = (results + 0.5 * (mode == "nearest-exact")) * float(scale)
        sources = np.minimum(centres.astype(np.float32).astype(int), size - 1)
        return Taps(sources[None], np.ones((1, count)), size)
    if corners:
        centres = results * (size - 1) / max(count - 1, 1)
    else:
        centres = np.clip((results + 0.5) * float(scale) - 0.5, 0, size - 1)
    below = centres.astype(int)
    sources, fractions = np.stack([below, np.minimum(below + 1, size - 1)]), centres - below
    return Taps(sources, np.stack([1 - fractions, fractions]), size)


def _scaled(sizes: Shape, scale_factor: float | Sequence[float]) -> tuple[Shape, list[float]]:
    given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(sizes)
    factors = [as_number("interpolate", factor) for factor in given]
    if len(factors) != len(sizes) or not all(1 <= n * f < math.inf for n, f in zip(sizes, factors)):
        raise ShapeError(
            f"interpolate: expected {len(sizes)} finite scale factors that leave each of "
            f"{list(sizes)} at 1 or more, got {factors}"
        )
    return tuple(math.floor(size * factor) for size, factor in zip(sizes, factors)), factors


def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the 1 to 3 spatial dimensions of `[batch, channels, ...]` to `size`, or by a factor.

    `mode` is "nearest", "nearest-exact", "area", or "linear", "bilinear" or "trilinear" to suit the
    rank. Linear modes line up the outer edges of input and result or, with `align_corners`, the
    centres of their corner elements.
    """
    op = "interpolate"
    require_tensor(op, input)
    if (rank := input.ndim - 2) not in (1, 2, 3):
        raise ShapeError(f"{op}: expected an input of 3 to 5 dimensions, got {list(input.shape)}")
    if mode not in (modes := (*_NEAREST, "area", _LINEAR[rank - 1])) or antialias:
        raise NotImplementedError(
            f"{op}: expected a mode in {modes} for {input.ndim} dimensions, without antialias, "
            f"got mode={mode!r} and antialias={antialias}"
        )
    if align_corners is not None and mode not in _LINEAR:
        raise ValueError(f"{op}: expected align_corners with a linear mode only, got {mode!r}")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError(
            f"{op}: expected either size or scale_factor (which recompute_scale_factor needs), "
            f"got size={size} and scale_factor={scale_factor}"
        )
    sizes, factors = batched(op, input, rank)._spec.shape[2:], [0.0] * rank
    if scale_factor is not None:
        size, given = _scaled(sizes, scale_factor)
        factors = factors if recompute_scale_factor else given
    if isinstance(size, Sequence) and len(size) != rank:
        raise ShapeError(f"{op}: expected a size of {rank} numbers, got {list(size)}")
    counts = per_axis(op, "size", size or 0, rank)
    if mode == "area":
        return adaptive_average(op, input, counts)
    x = input.to(float32) if input.dtype is uint8 and mode in _NEAREST else input
    require_floating(op, x)
    precision = x.dtype.compute
    if mode in _NEAREST and rank == 2 and sum(counts) <= _SMALL_IMAGE:
        precision = float32
        if mode == "nearest":
            # A side that stays or doubles does so evenly, whatever factor led there.
            factors = [0.0 if to in (n, 2 * n) else f for n, to, f in zip(sizes, counts, factors)]
    axes = zip(sizes, counts, factors)
    tables = [_table(mode, *axis, bool(align_corners), precision) for axis in axes]
    return resample(op, x, tables).to(input.dtype)
