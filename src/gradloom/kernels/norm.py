"""The statistics of every norm.

A norm's axes have four roles. Statistics are kept for each *batch* and *group* and taken over
*channel* and *space*; the weight and the bias vary with group and channel.

                 batch      group      channel             space
    GroupNorm    samples    groups     a group's channels  positions
    LayerNorm    rows       -          features            -
    BatchNorm    -          channels   -                   samples and positions

Normalising itself is an elementwise formula. The compiler joins it to the activation that follows,
and repeats it in backward instead of saving its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.graph.scalar import at_least, at_most, ceil_div, fma, sqrt, where
from gradloom.kernels.access import Access
from gradloom.kernels.gpu.bands import Band, in_bands
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import copy, fill
from gradloom.kernels.rows import (
    Row,
    RowTiling,
    each_row,
    grid_of,
    tiling_of,
)

# The axes of the batch, the group, the channel and the space.
Roles = tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int]]

# A piece of this many elements stays in the first-level cache between two passes.
_PIECE = 4096


def by_role(x: Operand, roles: Roles, model: Operand) -> Operand:
    """`[batch, group, channel, space]`, with the space in the memory order of `model`."""
    batch, group, channel, space = roles
    return x.grouped(batch, group, channel, model.in_memory_order(space))


def channels_last(x: Operand) -> bool:
    """Whether lanes should lie across the channels of `x`, which is arranged by role."""
    _, groups, channels, space = x.shape
    _, channel_stride, space_stride = x.grouped(0, (1, 2), 3).strides
    return space > 1 and groups * channels > 1 and channel_stride < space_stride


def has_scattered_rows(launcher: Launcher, x: Operand) -> bool:
    """Whether a CPU would gather the features of a norm without space, as of a permuted image."""
    is_apart = (view.strides[2] > 1 for view in x.layouts if view.footprint == x.numel)
    return not launcher.target.is_gpu and x.shape[3] == 1 and any(is_apart)


def with_adjacent_rows(launcher: Launcher, x: Operand) -> Operand:
    if not has_scattered_rows(launcher, x):
        return x
    copy(launcher, x, rows := launcher.temporary(x.shape, x.dtype))
    return rows


def in_pieces(launcher: Launcher, x: Operand, across: bool) -> tuple[Launcher, RowTiling]:
    """The launcher and the tiling for sums over rows that are cut into pieces."""
    _, inner, width = x.shape
    if across and launcher.target.is_gpu:
        return in_bands(launcher, x)
    launcher = launcher.wide(inner if across else width)
    if across:
        longest = min(max(2 * _PIECE // inner, 32), 256)
    else:
        longest = max(_PIECE, 64 * launcher.target.lanes)
    return launcher, tiling_of(launcher.target, min(width, longest), across)


def _store_statistics(
    outputs: Sequence[Access | None], at: Any, mean: Any, variance: Value, eps: Value
) -> None:
    for out, value in zip(outputs, (mean, variance, 1 / sqrt(variance + eps))):
        if out is not None:
            out[at] = value


def moments(
    k: Program, tiling: RowTiling, x: Access, outputs: tuple[Any, ...], eps: Value, centred: bool
) -> None:
    """The mean, variance and reciprocal deviation of each piece, at `[part, outer, inner]`."""
    dtype = x.dtype.compute

    def rough_mean(row: Row, share: Value) -> Value:
        if not k.target.is_gpu:
            return row.sum(lambda i: x[row(i)], dtype) * share
        # A driver may reorder the correction away. This keeps a constant row's mean exact anyway.
        first = x[row(row.start)]
        return first + row.sum(lambda i: x[row(i)] - first, dtype) * share

    def measure(row: Row) -> None:
        share = 1 / k.value(row.stop - row.start, dtype)
        if centred:
            rough = rough_mean(row, share)
            # The deviations' own sum corrects the rounding of the first one.
            error, squares = row.sums(lambda i: [d := x[row(i)] - rough, d * d], [dtype] * 2)
            error *= share
            mean, variance = rough + error, at_least(squares * share - error * error, 0)
        else:
            mean, variance = None, row.sum(lambda i: (value := x[row(i)]) * value, dtype) * share
        _store_statistics(outputs, (k.position[1], *row.at), mean, variance, eps)

    for row in each_row(k, tiling, x):
        measure(row)


def band_moments(
    k: Program, tiling: RowTiling, x: Access, outputs: tuple[Any, ...], eps: Value, centred: bool
) -> None:
    """As `moments`, in one pass. A lane has few elements, and measures them from its first."""
    band, dtype = Band(k, tiling, x), x.dtype.compute
    origin = x[band.first] if centred else k.value(0, dtype)
    total, squares = k.variable(0, dtype), k.variable(0, dtype)
    for at, is_inside in band.elements():
        deviation = where(is_inside, x[at] - origin, 0)
        total += deviation
        squares.set(fma(deviation, deviation, squares))
    shift = total / k.value(at_least(band.count(band.row), 1), dtype) if centred else origin
    share = 1 / k.value(band.stop - band.start, dtype)

    def joined(means: Any, spreads: Any) -> tuple[Value | None, Value]:
        def average(term: Any) -> Value:
            rows = k.range(band.depth)
            return k.sum(term(means(row)) * k.value(band.count(row), dtype) for row in rows) * share

        within = k.sum(spreads(row) for row in k.range(band.depth)) * share
        if not centred:
            return None, within
        first = means(0)
        mean = first + average(lambda each: each - first)
        return mean, within + average(lambda each: (each - mean) * (each - mean))

    spread = at_least(squares - total * shift, 0) if centred else squares
    for at, parts in band.gathered(origin + shift, spread):
        _store_statistics(outputs, at, *joined(*parts), eps)


def merge_moments(
    k: Program,
    means: Access | None,
    variances: Access,
    outputs: tuple[Any, ...],
    eps: Value,
    piece: Value,
    width: Value,
) -> None:
    """Join the pieces `[group, part, run]`. Parts cut `width` elements into `piece` at a time."""
    (block,), (groups, parts, runs), dtype = k.position, variances.shape, variances.dtype

    def size(part: Value) -> Value:
        return k.value(at_most(piece, width - part * piece), dtype)

    def average(term: Any) -> Value:
        if k.target.is_gpu:
            pieces = (unravel(number, (parts, runs)) for number in k.lanes(parts * runs))
            total = k.sum(term(part, run) * size(part) for part, run in pieces)
        else:
            total = k.sum(
                k.sum(term(part, run) for run in k.range(runs)) * size(part)
                for part in k.range(parts)
            )
        return total / (k.value(width, dtype) * k.value(runs, dtype))

    def merge(group: Value) -> None:
        mean, variance = None, average(lambda *at: variances[(group, *at)])
        if means is not None:
            first = means[group, 0, 0]
            shift = average(lambda *at: means[(group, *at)] - first)
            variance += average(lambda *at: (d := means[(group, *at)] - first - shift) * d)
            mean = first + shift
        for repeat in (k.lanes if k.target.is_gpu else k.range)(outputs[2].shape[1]):
            _store_statistics(outputs, (group, repeat), mean, variance, eps)

    # A GPU has many pieces, and gives each group a program.
    for group in [block] if k.target.is_gpu else k.lanes(*k.span(block, k.width, groups)):
        merge(group)


@lowering(loads=[0])
def lower_statistics(
    launcher: Launcher,
    x: Operand,
    mean: Operand | None,
    variance: Operand | None,
    rstd: Operand,
    roles: Roles,
    eps: float,
) -> None:
    """The outputs have an axis for each of `x`; along the channel they may repeat their value.

    Without `mean`, the variance is taken about zero.
    """
    if not x.numel:
        for out in filter(None, (mean, variance, rstd)):
            fill(launcher, out, 0)
        return
    x = with_adjacent_rows(launcher, by_role(x, roles, x))
    batch, groups, channels, _ = x.shape
    kept, dtype, across = batch * groups, x.dtype.compute, channels_last(x)
    outputs = tuple(
        out and out.grouped([*roles[0], *roles[1]], [*roles[2], *roles[3]])
        for out in (mean, variance, rstd)
    )
    if across:
        x = x.grouped(0, (1, 2), 3)
    else:
        x = x.grouped((0, 1), (2, 3))
        run = x.straight_run(1)
        x = x.split(1, x.shape[1] // run, run).grouped(1, 0, 2)
    wide, tiling = in_pieces(launcher, x, across)
    grid = outer, parts, _ = grid_of(x, tiling)
    cycles, centred = 2 * x.cycles + x.numel // 2, mean is not None
    if not across and outer * parts == 1 and rstd.numel == kept:
        whole = tuple(out and out.grouped(1, (), 0) for out in outputs)
        wide.launch(moments, grid, tiling, x, whole, eps, centred, cycles=cycles)
        return
    variances = launcher.temporary((parts, *x.shape[:2]), dtype)
    means = launcher.temporary(variances.shape, dtype) if centred else None
    target: Any = launcher.target
    measure = band_moments if across and target.is_gpu else moments
    wide.launch(measure, grid, tiling, x, (means, variances, None), eps, centred, cycles=cycles)

    def by_group(piece: Operand) -> Operand:
        if across:
            return piece.split(2, groups, channels).grouped((1, 2), 0, 3)
        return piece.grouped(2, 0, 1)

    arguments = means and by_group(means), by_group(variances), outputs, eps, tiling[1], x.shape[2]
    if target.is_gpu:
        team = target.sized(256 if variances.numel > 128 * kept else 32)
        launcher.on(team).launch(merge_moments, (kept,), *arguments)
    else:
        launcher.launch(merge_moments, (ceil_div(kept, target.lanes),), *arguments)
