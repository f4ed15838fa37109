"""Resizing. Each mode is a table of weights for each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gradloom.graph.dtypes import DType, float32, float64, int32, uint8
from gradloom.graph.spec import Shape, ShapeError
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.layers.grids import cubic
from gradloom.tensor.ops.layers.pooling import adaptive_average
from gradloom.tensor.ops.layers.resampling import Taps, resample
from gradloom.tensor.ops.layers.windows import Sizes, batched, per_axis, require_floating
from gradloom.tensor.ops.pointwise import as_number

__all__ = ["interpolate", "upsample", "upsample_bilinear", "upsample_nearest"]

Factors = float | Sequence[float]

_LINEAR = ("linear", "bilinear", "trilinear")
# How far each filter reaches, in elements.
_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
_NEAREST = ("nearest", "nearest-exact")
# Up to this height plus width of the result, PyTorch's CPU picks nearest pixels by another rule.
_SMALL_IMAGE = 128


def _filter(mode: str, distance: np.ndarray, sharpness: float) -> np.ndarray:
    if mode == "bicubic":
        return np.select([distance < 1, distance < 2], cubic(distance, sharpness))
    if mode == "lanczos":
        return np.sinc(distance) * np.sinc(distance / 3) * (distance < 3)
    return np.maximum(1 - distance, 0)


def _antialiased(mode: str, size: int, count: int, scale: float) -> Taps:
    """As Pillow: the filter widens with the step, and is cut off at the edges."""
    width, centres = max(scale, 1), (np.arange(count) + 0.5) * scale
    radius = _RADII[mode] * width
    first = np.maximum(centres - radius + 0.5, 0).astype(int)
    sources = first + np.arange(min(2 * math.ceil(radius) + 1, size))[:, None]
    weights = _filter(mode, abs(sources + 0.5 - centres) / width, -0.5) * (sources < size)
    used = weights.any(1)
    return Taps(np.minimum(sources, size - 1)[used], (weights / weights.sum(0))[used], size)


@lru_cache(maxsize=256)
def _table(
    mode: str, size: int, count: int, factor: float, corners: bool, antialias: bool, dtype: DType
) -> Taps | None:
    """Positions are rounded as PyTorch rounds them, since that decides between two neighbours."""
    real = dtype.numpy.type
    scale, results = real(1 / factor) if factor else real(size) / real(count), np.arange(count)
    if size == count and (mode in _LINEAR or antialias or scale == 1):
        return None
    if mode in _NEAREST:
        centres = (results + 0.5 * (mode == "nearest-exact")) * float(scale)
        sources = np.minimum(centres.astype(np.float32).astype(int), size - 1)
        return Taps(sources[None], np.ones((1, count)), size)
    step = (size - 1) * (count > 1) / max(count - 1, 1) if corners else float(scale)
    if antialias:
        return _antialiased(mode, size, count, step)
    centres = results * step if corners else (results + 0.5) * step - 0.5
    if mode in _LINEAR:
        centres = np.clip(centres.round(12), 0, size - 1)
    radius = _RADII.get(mode, 1)
    sources = np.floor(centres).astype(int) + np.arange(1 - radius, 1 + radius)[:, None]
    weights = _filter(mode, abs(sources - centres), -0.75)
    # A tap beyond an edge gives its weight to the one on the edge.
    inside = sources.clip(0, size - 1)
    folded = np.zeros_like(weights)
    np.add.at(folded, (inside - inside[0], results), weights)
    return Taps(np.minimum(inside[0] + np.arange(2 * radius)[:, None], size - 1), folded, size)


@lru_cache(maxsize=256)
def _fixed_point(table: Taps) -> tuple[Taps, int]:
    """The weights as 16-bit integers, and how many of their bits are a fraction."""
    bits = next((n for n in range(22) if table.weights.max() * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    weights = np.trunc(table.weights * 2**bits + np.copysign(0.5, table.weights))
    return Taps(table.sources, weights, table.size), bits


def _resampled_bytes(op: str, x: Tensor, tables: Sequence[Taps | None]) -> Tensor:
    """As Pillow and PyTorch, to the bit: along the rows and then down, rounded after each."""
    x = x.to(int32)
    for later_axes, table in enumerate(tables[::-1]):
        if table is not None:
            table, bits = _fixed_point(table)
            sums = resample(op, x, [table, *[None] * later_axes])
            x = ((sums + (1 << bits - 1)) >> bits).clamp(0, 255)
    return x.to(uint8)


def _scaled(sizes: Shape, scale_factor: Factors) -> tuple[Shape, list[float]]:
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
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the 1 to 3 spatial dimensions of `[batch, channels, ...]` to `size`, or by a factor.

    `mode` is "nearest", "nearest-exact", "area", or "linear", "bilinear" or "trilinear" to suit the
    rank. Images may also be "bicubic" or, with `antialias`, "lanczos". All but the first three line
    up the outer edges of input and result or, with `align_corners`, the centres of their corner
    elements. `antialias` filters an image as it shrinks, as Pillow does.
    """
    op = "interpolate"
    require_tensor(op, input)
    if (rank := input.ndim - 2) not in (1, 2, 3):
        raise ShapeError(f"{op}: expected an input of 3 to 5 dimensions, got {list(input.shape)}")
    filters = list(_RADII) if rank == 2 else [_LINEAR[rank - 1]]
    if mode not in (modes := [*_NEAREST, "area", *filters]):
        raise NotImplementedError(
            f"{op}: expected a mode in {modes} for {input.ndim} dimensions, got {mode!r}"
        )
    if (mode not in _RADII) if antialias else (mode == "lanczos"):
        raise ValueError(
            f"{op}: expected antialias with 'lanczos', and else only with 'bilinear' or 'bicubic', "
            f"got mode={mode!r} and antialias={antialias}"
        )
    if (align_corners is not None and mode not in filters) or (align_corners and mode == "lanczos"):
        raise ValueError(f"{op}: expected align_corners with a linear or cubic mode, got {mode!r}")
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
    counts = per_axis(op, "size", size, rank)  # type: ignore[arg-type]
    if mode == "area":
        return adaptive_average(op, input, counts)
    axes, options = zip(sizes, counts, factors), (bool(align_corners), bool(antialias))
    if input.dtype is uint8 and mode in _RADII:
        tables = [
            None if n == to else _table(mode, n, to, f, *options, float64) for n, to, f in axes
        ]
        return _resampled_bytes(op, input, tables)
    x = input.to(float32) if input.dtype is uint8 and mode in _NEAREST else input
    require_floating(op, x)
    precision = x.dtype.compute
    if mode in _NEAREST and rank == 2 and sum(counts) <= _SMALL_IMAGE:
        precision = float32
        if mode == "nearest":
            # A side that stays or doubles does so evenly, whatever factor led there.
            factors = [0.0 if to in (n, 2 * n) else f for n, to, f in zip(sizes, counts, factors)]
    tables = [_table(mode, *axis, *options, precision) for axis in zip(sizes, counts, factors)]
    return resample(op, x, tables).to(input.dtype)


def upsample(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """The older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(
    input: Tensor, size: Sizes | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """`interpolate` in the mode "nearest"."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(
    input: Tensor, size: Sizes | None = None, scale_factor: Factors | None = None
) -> Tensor:
    """`interpolate` in the mode "bilinear", with the corners aligned."""
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)
