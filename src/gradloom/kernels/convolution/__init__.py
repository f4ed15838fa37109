"""Convolution and its two gradients.

With `x` of `[batch, groups * inputs, ...]`, `y` of `[batch, groups * outputs, ...]` and a weight of
`[groups * outputs, inputs, taps...]`, each of the three is computed from the other two.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType

from gradloom.kernels.convolution import (
    channelwise,
    depthwise,
    one_tap,
    shifted,
    unfolded,
    winograd,
)
from gradloom.kernels.gpu import convolution as by_gemm
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import copy, fill, sliceable
from gradloom.kernels.windows import (
    MAX_EXTENT,
    Stencils,
    Window,
    as_volume,
    forward_stencils,
    transposed_stencils,
)

Windows = Sequence[Window]
# A group with no more pairs of channels than this is too small for a matrix tile.
_FEW_PAIRS = 4


@lowering(loads=[2], stores=[0])
def lower_convolution(
    launcher: Launcher,
    source: Operand,
    weight: Operand,
    bias: Operand | None,
    out: Operand,
    windows: Windows,
    groups: int,
    transposed: bool,
    by_library: bool,
) -> None:
    """`y` from `x` or, if `transposed`, `x` from `y`. `bias` is broadcast to the result."""
    if bias is not None:
        out = out.storing(lambda total, term: total + term, bias)
    if not (out.numel and source.numel):
        fill(launcher, out, 0)
        return
    operands, result = ((out, weight, source), 0) if transposed else ((source, weight, out), 2)
    if by_library and launcher.target.library_convolution(launcher, operands, result, windows):
        return
    with sliceable(launcher, out) if launcher.target.is_gpu else nullcontext(out) as out:
        _convolve(launcher, source, weight, out, windows, groups, transposed)


def _convolve(
    launcher: Launcher,
    source: Operand,
    weight: Operand,
    out: Operand,
    windows: Windows,
    groups: int,
    transposed: bool,
) -> None:
    source, out = _as_volumes(windows, source, out)
    weight = as_volume(weight).split(0, groups, weight.shape[0] // groups)
    weight = weight.grouped(0, 2, 1, 3, 4, 5) if transposed else weight
    size = out.shape[2:]
    phases = (
        [*transposed_stencils(windows, size)] if transposed else [forward_stencils(windows, size)]
    )
    if _is_channelwise(launcher, source, weight.shape, phases):
        channelwise.correlate(launcher, source, weight, out, phases)
        return
    reached = [stencils for stencils in phases if all(stencil.taps for stencil in stencils)]
    result = out
    if len(reached) < len(phases):
        fill(launcher, result := launcher.temporary(out.shape, out.dtype.compute), 0)
    methods = [_method(launcher, source, stencils, *weight.shape[1:3]) for stencils in reached]
    if transposed and methods.count(unfolded) > 1:
        weight = unfolded.with_adjacent_inputs(launcher, weight)
    for method, stencils in zip(methods, reached):
        method.correlate(launcher, source, weight, result, stencils)
    if result is not out:
        copy(launcher, result, out)


@lowering(stores=[0])
def lower_weight_gradient(
    launcher: Launcher,
    x: Operand,
    y: Operand,
    out: Operand,
    windows: Windows,
    groups: int,
    by_library: bool,
) -> None:
    if not (x.numel and y.numel):
        fill(launcher, out, 0)
        return
    if by_library and launcher.target.library_convolution(launcher, (x, out, y), 1, windows):
        return
    x, y = _as_volumes(windows, x, y)
    stencils = forward_stencils(windows, y.shape[2:])
    shape = groups, out.shape[0] // groups, *as_volume(out).shape[1:]
    method = _method(launcher, x, stencils, *shape[1:3])
    method = channelwise if _is_channelwise(launcher, x, shape, [stencils]) else method
    with sliceable(launcher, out) if launcher.target.is_gpu else nullcontext(out) as out:
        method.weight_gradient(launcher, x, y, as_volume(out), stencils, groups)


def _is_channelwise(
    launcher: Launcher, x: Operand, weight: Sequence[int], phases: Sequence[Stencils]
) -> bool:
    return not launcher.target.is_gpu and channelwise.suits(launcher.target, x, weight, phases)


def _method(
    launcher: Launcher, x: Operand, stencils: Stencils, outputs: int, inputs: int
) -> ModuleType:
    if launcher.target.is_gpu:
        return by_gemm
    if outputs * inputs <= _FEW_PAIRS or not unfolded.fits(launcher.target, stencils, x.dtype):
        return depthwise
    if one_tap.suits(x, stencils, outputs, inputs):
        return one_tap
    # Winograd's transformed factors would lose too much in bfloat16, so it never takes a unit.
    filters = winograd.suits(launcher.target, x, stencils, min(outputs, inputs))
    if shifted.suits(launcher.target, x, stencils, (outputs, inputs), 2 if filters else 1):
        return shifted
    return winograd if filters else unfolded


def _as_volumes(windows: Windows, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    """Where windows are single elements, an image is one long row."""
    if a.shape[2:] == b.shape[2:] and all(each[:3] == (1, 1, 0) for each in windows):
        flat = [each.grouped(0, 1, range(2, len(each.shape))) for each in (a, b)]
        if all(each.straight_run(2) == each.shape[2] <= MAX_EXTENT for each in flat):
            a, b = flat
    return as_volume(a), as_volume(b)
