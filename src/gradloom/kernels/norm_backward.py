"""The gradients of every norm. `norm.py` explains the roles of the axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.scalar import cast, ceil_div, fma, where
from gradloom.kernels.access import Access
from gradloom.kernels.gpu.bands import Band
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Fixed, Launcher, lowering
from gradloom.kernels.norm import (
    Roles,
    by_role,
    channels_last,
    has_scattered_rows,
    in_pieces,
    with_adjacent_rows,
)
from gradloom.kernels.operand import Operand, combined
from gradloom.kernels.pointwise import copy, fill
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.rows import (
    Row,
    RowCache,
    RowTiling,
    capacity_for,
    each_row,
    grid_of,
    prefetch,
    shared_run,
)

# One program takes whole groups up to this size, and smaller ones if there are few to share out.
_LARGE_GROUP, _FEW_GROUPS = 1 << 18, 8


def norm_backward(
    k: Program,
    grad: Access,
    x: Access,
    weight: Access | None,
    mean: Access | None,
    rstd: Access,
    x_grad: Access | None,
    sums: tuple[Access | None, Access | None],
    height: Value,
    per_element: bool,
    capacity: int,
) -> None:
    """A program takes whole groups of `[batch, group, run, element]`, and reads `grad` once.

    `sums` get the parts of the gradients of the weight and the bias: one for each run or, if the
    weight varies `per_element`, one for each program and element.
    """
    (block, group), (batch, _, runs, length), dtype = k.position, x.shape, grad.dtype
    cache, share = RowCache(k, capacity, dtype), 1 / k.value(runs * length, dtype)
    if per_element:
        for run in k.range(runs):
            for i in k.lanes(length):
                for column_sums in filter(None, sums):
                    column_sums[block, group, run, i] = 0

    def normalised(*at: Value) -> Value:
        value = k.value(x[at], dtype)
        return (value if mean is None else value - mean[at[:2]]) * rstd[at[:2]]

    def weighted(value: Value, *at: Any) -> Value:
        return value if weight is None else value * weight[at]

    for sample in k.range(*k.span(block, height, batch)):
        totals = [k.variable(0, dtype, uniform=True) for _ in sums]
        for run in k.range(runs):
            tilt, level = k.variable(0, dtype), k.variable(0, dtype)
            # A batch norm's runs lie an image apart, too far for the processor to follow.
            is_late = run + 2 >= runs
            ahead = sample, where(is_late, group + 1, group), run + where(is_late, 2 - runs, 2)
            for i in k.lanes(length):
                at = sample, group, run, i
                change, unit = cache.keep(run * length + i, grad[at]), normalised(*at)
                if x_grad is not None and capacity:
                    prefetch(x_grad, *at)
                if not per_element:
                    prefetch(grad, *ahead, i)
                    prefetch(x, *ahead, i)
                if per_element:
                    for out, term in zip(sums, (change * unit, change)):
                        if out is not None:
                            out[block, group, run, i] += term
                    change = weighted(change, group, run, i)
                tilt.set(fma(change, unit, tilt))
                level.set(level + change)
            for out, total, lanes in zip(sums, totals, (tilt, level)):
                part = k.across("add", lanes)
                if out is not None and not per_element:
                    out[sample, group, run, 0] = part
                total.set(total + (part if per_element else weighted(part, group, run, 0)))
        if x_grad is None:
            continue
        slope, offset = (total * share for total in totals)
        for run in k.range(runs):
            for i in k.lanes(length):
                at = sample, group, run, i
                change = cache.get(run * length + i, partial(grad.__getitem__, at))
                change = weighted(change, group, run, i)
                change = change if mean is None else change - offset
                x_grad[at] = fma(normalised(*at), -slope, change) * rstd[sample, group]


def _backward_by_groups(
    launcher: Launcher,
    grad: Operand,
    x: Operand,
    weight: Operand | None,
    mean: Operand | None,
    rstd: Operand,
    x_grad: Operand | None,
    parameter_grads: Sequence[Operand | None],
) -> None:
    batch, groups, channels, space = x.shape
    size, per_element = channels * space, space == 1
    weight = weight and weight.repeated(2, space)
    length = shared_run(-2 if per_element else -1, (grad, x, x_grad, weight))
    runs, height = size // length, ceil_div(launcher.target.grain, size)
    if per_element and any(parameter_grads):
        height = max(height, min(max(batch // 32, 8), 256))
    blocks = ceil_div(batch, height)

    def cut(whole: Operand) -> Operand:
        rank = len(whole.shape)
        return whole.grouped(*range(rank - 2), (rank - 2, rank - 1)).split(rank - 2, runs, length)

    shape = (blocks, groups, runs, length) if per_element else (batch, groups, runs, 1)
    sums = tuple(out and launcher.temporary(shape, grad.dtype) for out in parameter_grads)
    cached = size if x_grad and not grad.is_plain else 0
    capacity = capacity_for(launcher.target, cached, grad.dtype) if cached else Fixed(0)
    inputs = cut(grad), cut(x), weight and cut(weight), mean, rstd
    options = height, per_element, capacity
    launcher.wide(length).launch(
        norm_backward, (blocks, groups), *inputs, x_grad and cut(x_grad), sums, *options
    )
    for parts, out in zip(sums, parameter_grads):
        if parts is not None and out is not None:
            parts = parts.grouped(0, 1, (2, 3))
            parts = parts.split(2, channels, parts.shape[2] // channels)
            lower_reduce(launcher, parts, out, "add", (0, 3))


def channel_sums(
    k: Program, tiling: RowTiling, grad: Access, unit: Access, kept: Access | None, sums: Access
) -> None:
    """`sums[part, outer, :, inner]` adds up `grad * unit` and `grad`, which is stored in `kept`."""

    def terms(row: Row, i: Value) -> list[Value]:
        change = grad[row(i)]
        if kept is not None:
            kept[row(i)] = change
        return [change * unit[row(i)], change]

    for row in each_row(k, tiling, grad):
        for which, total in enumerate(row.sums(partial(terms, row), [grad.dtype] * 2)):
            sums[k.position[1], row.at[0], which, row.at[1]] = total


def band_sums(k: Program, tiling: RowTiling, grad: Access, unit: Access, sums: Access) -> None:
    """As `channel_sums`, where a GPU's lanes lie across the channels."""
    band = Band(k, tiling, grad)
    tilt, level = k.variable(0, grad.dtype), k.variable(0, grad.dtype)
    for at, is_inside in band.elements():
        change = grad[at]
        tilt.set(where(is_inside, fma(change, unit[at], tilt), tilt))
        level += where(is_inside, change, 0)
    for (part, outer, channel), totals in band.gathered(tilt, level):
        for which, total in enumerate(totals):
            sums[part, outer, which, channel] = k.sum(map(total, k.range(band.depth)))


def _sums_of_pieces(
    launcher: Launcher, grad: Operand, unit: Operand, kept: Operand | None, across: bool
) -> Operand:
    """The `sums` of `channel_sums`."""
    wide, tiling = in_pieces(launcher, grad, across)
    grid = outer, parts, _ = grid_of(grad, tiling)
    sums = launcher.temporary((parts, outer, 2, grad.shape[1]), grad.dtype)
    if across and launcher.target.is_gpu:
        wide.launch(band_sums, grid, tiling, grad, unit, sums)
    else:
        wide.launch(channel_sums, grid, tiling, grad, unit, kept, sums)
    return sums


def _normalised(x: Operand, mean: Operand | None, rstd: Operand, dtype: DType) -> Operand:
    if mean is None:
        return combined(lambda a, s: cast(a, dtype) * s, dtype, x, rstd)
    return combined(lambda a, m, s: (cast(a, dtype) - m) * s, dtype, x, mean, rstd)


def _backward_by_rows_and_columns(
    launcher: Launcher,
    grad: Operand,
    x: Operand,
    weight: Operand | None,
    mean: Operand | None,
    rstd: Operand,
    x_grad: Operand | None,
    parameter_grads: Sequence[Operand | None],
) -> None:
    """For a norm without space on a GPU, which is filled only if each row gets a program."""
    _, groups, channels, _ = x.shape
    if x_grad is not None:
        _backward_by_groups(launcher, grad, x, weight, mean, rstd, x_grad, (None, None))
    if not any(parameter_grads):
        return
    statistics: list[Any] = [s and s.repeated(2, channels).repeated(3, 1) for s in (mean, rstd)]
    unit = _normalised(x, statistics[0], statistics[1], grad.dtype)
    grad, unit = (each.grouped((), (1, 2), (0, 3)) for each in (grad, unit))
    sums = _sums_of_pieces(launcher, grad, unit, None, True).split(3, groups, channels)
    for which, out in enumerate(parameter_grads):
        if out is not None:
            lower_reduce(launcher, sums.select(2, which), out, "add", (0, 1))


def _backward_by_channels(
    launcher: Launcher,
    grad: Operand,
    x: Operand,
    weight: Operand | None,
    mean: Operand,
    rstd: Operand,
    x_grad: Operand | None,
    parameter_grads: Sequence[Operand | None],
) -> None:
    """Two passes, each shared out freely: sums for each channel, then an elementwise formula."""
    batch, groups, channels, space = x.shape
    dtype, across, is_gpu = grad.dtype, channels_last(x), launcher.target.is_gpu

    def everywhere(per_group: Operand) -> Operand:
        """A copy for each channel lets lanes load it, where they would have to gather."""
        if across and channels > 1 and not is_gpu:
            spread = launcher.temporary((*per_group.shape, channels), dtype)
            copy(launcher, per_group.repeated(2, channels), spread)
            return spread.repeated(3, space)
        return per_group.repeated(2, channels).repeated(3, space)

    scale = everywhere(rstd)
    unit = _normalised(x, everywhere(mean), scale, dtype)
    kept = None
    # A GPU computes a fused gradient twice sooner than it moves it.
    if x_grad and not grad.is_plain and not is_gpu:
        order = (0, 3, 1, 2) if across else (0, 1, 2, 3)
        kept = launcher.temporary(tuple(x.shape[axis] for axis in order), dtype)
        kept = kept.grouped(*map(order.index, range(4)))
    run = shared_run(3, (grad, unit))

    def as_pieces(whole: Operand) -> Operand:
        if across:
            return whole.grouped(0, (1, 2), 3)
        return whole.split(3, space // run, run).grouped((3, 0), (1, 2), 4)

    sums = _sums_of_pieces(
        launcher, as_pieces(grad), as_pieces(unit), kept and as_pieces(kept), across
    )
    totals = launcher.temporary((batch, 2, groups, channels), dtype)
    sums = sums.split(3, groups, channels).split(1, sums.shape[1] // batch, batch)
    lower_reduce(launcher, sums, totals, "add", (0, 1))
    for which, out in enumerate(parameter_grads):
        if out is not None:
            lower_reduce(launcher, totals.select(1, which), out, "add", (0,))
    if x_grad is None:
        return
    changes = kept or grad
    if weight is not None:
        totals = _times(totals, weight.repeated(0, 2).repeated(0, batch))
        changes = _times(changes, weight.repeated(0, batch).repeated(3, space))
    if is_gpu and channels == 1:
        # A launch would cost more. The count is a position, so that a new size compiles nothing.
        count = launcher.positions(totals.shape, (0,) * 4, space)
        per_group = combined(lambda a, n: a * (1 / cast(n, dtype)), dtype, totals, count)
        per_group = per_group.select(3, 0)
    else:
        per_group = launcher.temporary((batch, 2, groups), dtype)
        grid = batch, 2, ceil_div(groups, launcher.target.lanes)
        launcher.launch(average_channels, grid, totals, per_group, channels * space)
    slope, offset = (everywhere(per_group.select(1, which)) for which in range(2))
    result = combined(_input_gradient, dtype, changes, unit, slope, offset, scale)
    copy(launcher, result, x_grad)


def average_channels(k: Program, totals: Access, out: Access, count: Value) -> None:
    *at, block = k.position
    for group in k.lanes(*k.span(block, k.width, totals.shape[2])):
        terms = (totals[(*at, group, channel)] for channel in k.range(totals.shape[3]))
        out[(*at, group)] = k.sum(terms) / count


def _times(a: Operand, b: Operand) -> Operand:
    return combined(lambda x, y: x * y, a.dtype, a, b)


def _input_gradient(change: Any, unit: Any, slope: Any, offset: Any, rstd: Any) -> Any:
    return fma(unit, -slope, change - offset) * rstd


@lowering(loads=[0], stores=[0, 1, 2], prefers_prologue=True)
def lower_norm_backward(
    launcher: Launcher,
    grad: Operand,
    x: Operand,
    weight: Operand | None,
    mean: Operand | None,
    rstd: Operand,
    x_grad: Operand | None,
    weight_grad: Operand | None,
    bias_grad: Operand | None,
    roles: Roles,
    dtype: DType,
) -> None:
    """Every operand has an axis for each of `x`. The arithmetic is in `dtype`."""
    batch, group, channel, _ = roles
    parameter_grads = [out and out.grouped(group, channel) for out in (weight_grad, bias_grad)]
    if not x.numel:
        for out in filter(None, parameter_grads):
            fill(launcher, out, 0)
        return
    grad, x_grad = by_role(grad, roles, x), x_grad and by_role(x_grad, roles, x)
    if grad.dtype is not dtype:
        grad = combined(lambda value: cast(value, dtype), dtype, grad)
    grad, x = (with_adjacent_rows(launcher, each) for each in (grad, by_role(x, roles, x)))
    wanted = x_grad
    if x_grad is not None and has_scattered_rows(launcher, x_grad):
        x_grad = launcher.temporary(x.shape, dtype).as_sink()
    count, size = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]
    too_large = size > (_LARGE_GROUP if count >= _FEW_GROUPS else _LARGE_GROUP // _FEW_GROUPS)
    by_channels = x.shape[3] > 1 and (too_large or channels_last(x))
    lower: Any = _backward_by_channels if by_channels else _backward_by_groups
    if launcher.target.is_gpu:
        lower = _backward_by_channels if x.shape[3] > 1 else _backward_by_rows_and_columns
    statistics = mean and mean.grouped(batch, group), rstd.grouped(batch, group)
    weight = weight and weight.grouped(group, channel)
    lower(launcher, grad, x, weight, *statistics, x_grad, parameter_grads)
    if x_grad is not None and wanted is not None and x_grad is not wanted:
        copy(launcher, x_grad, wanted)
