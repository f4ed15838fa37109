"""Convolution whose windows are single pixels, which is a plain matrix product."""

from __future__ import annotations

from gradloom.kernels.convolution.regions import flattened
from gradloom.kernels.launch import Launcher
from gradloom.kernels.matmul import lower_matmul
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import with_single_runs
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.windows import Stencils, taps_of

# An image with fewer pixels is too narrow a matrix. `unfolded` lays several side by side.
_MIN_PIXELS = 128


def _has_channels_last(x: Operand) -> bool:
    return x.strides[1] == 1


def is_identity(x: Operand, stencils: Stencils) -> bool:
    """Whether each result reads just its own pixel."""
    pairs = zip(stencils, x.shape[2:])
    return all((*s[:4], s.first, s.step) == (size, 1, 0, 1, 0, 1) for s, size in pairs)


def suits(x: Operand, stencils: Stencils, outputs: int, inputs: int) -> bool:
    pixels = x.numel // (x.shape[0] * x.shape[1])
    # The weight's gradient for each image should take no more memory than the images do.
    is_wide = pixels >= _MIN_PIXELS and pixels * (outputs + inputs) >= outputs * inputs
    return is_identity(x, stencils) and inputs == x.shape[1] and (is_wide or _has_channels_last(x))


def _by_pixel(x: Operand) -> Operand:
    return x.grouped((0, 2, 3, 4), 1)


def correlate(
    launcher: Launcher, x: Operand, weight: Operand, out: Operand, stencils: Stencils
) -> None:
    weight = taps_of(weight, stencils).grouped((0, 1), range(2, 6))
    if _has_channels_last(out):
        factors = with_single_runs(launcher, _by_pixel(x)), weight.grouped(1, 0)
        lower_matmul(launcher, *factors, None, _by_pixel(out))
    else:
        factors = weight.repeated(0, x.shape[0]), flattened(launcher, x)
        lower_matmul(launcher, *factors, None, out.grouped(0, 1, (2, 3, 4)))


def weight_gradient(
    launcher: Launcher, x: Operand, y: Operand, out: Operand, stencils: Stencils, groups: int
) -> None:
    out = out.grouped(0, range(1, 5))
    if _has_channels_last(x):
        x, y = (with_single_runs(launcher, _by_pixel(each)) for each in (x, y))
        lower_matmul(launcher, y.grouped(1, 0), x, None, out)
        return
    shares = launcher.temporary((x.shape[0], *out.shape), x.dtype.compute)
    x, y = flattened(launcher, x), flattened(launcher, y)
    lower_matmul(launcher, y, x.grouped(0, 2, 1), None, shares.as_sink())
    lower_reduce(launcher, shares, out, "add", (0,))
