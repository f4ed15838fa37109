"""The statistics and the gradients of every norm.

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
from functools import partial
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.scalar import at_least, at_most, cast, ceil_div, fma, sqrt
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Fixed, Launcher, lowering
from gradloom.kernels.operand import Operand, combined
from gradloom.kernels.pointwise import copy, fill
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.rows import (
    Row,
    Stash,
    Walk,
    capacity_for,
    each_row,
    grid_of,
    prefetch,
    shared_run,
    walk_of,
)

# The axes of the batch, the group, the channel and the space.
Roles = tuple[Sequence[int], Sequence[int], Sequence[int], Sequence[int]]

# A piece of this many elements stays in the first-level cache between two passes.
_PIECE = 4096
# One program takes whole groups up to this size, and smaller ones if there are few to share out.
_LARGE_GROUP, _FEW_GROUPS = 1 << 18, 8


def _by_role(x: Operand, roles: Roles, model: Operand) -> Operand:
    batch, group, channel, space = roles
    return x.grouped(batch, group, channel, model.in_memory_order(space))


def _channels_last(x: Operand) -> bool:
    """Whether lanes should lie across the channels of `x`, which is arranged by role."""
    _, groups, channels, space = x.shape
    _, channel_stride, space_stride = x.grouped(0, (1, 2), 3).strides
    return space > 1 and groups * channels > 1 and channel_stride < space_stride


def _in_pieces(plan: Launcher, x: Operand, across: bool) -> tuple[Launcher, Walk]:
    """The plan and the walk for sums over rows that are cut into pieces."""
    _, inner, width = x.shape
    plan = plan.paired(inner if across else width)
    if across:
        longest = min(max(2 * _PIECE // inner, 32), 256)
    else:
        longest = max(_PIECE, 64 * plan.target.lanes)
    return plan, walk_of(plan.target, min(width, longest), across)


def _store_statistics(
    outputs: Sequence[Access | None], at: Any, mean: Any, variance: Value, eps: Value
) -> None:
    for out, value in zip(outputs, (mean, variance, 1 / sqrt(variance + eps))):
        if out is not None:
            out[at] = value


def moments(
    k: Program, walk: Walk, x: Access, outputs: tuple[Any, ...], eps: Value, centred: bool
) -> None:
    """The mean, variance and reciprocal deviation of each piece, at `[part, outer, inner]`."""
    dtype = x.dtype.compute

    def measure(row: Row) -> None:
        share = 1 / k.value(row.stop - row.start, dtype)
        if centred:
            rough = row.sum(lambda i: x[row(i)], dtype) * share
            # The deviations' own sum corrects the rounding of the first one.
            error, squares = row.sums(lambda i: [d := x[row(i)] - rough, d * d], [dtype] * 2)
            error *= share
            mean, variance = rough + error, at_least(squares * share - error * error, 0)
        else:
            mean, variance = None, row.sum(lambda i: (value := x[row(i)]) * value, dtype) * share
        _store_statistics(outputs, (k.position[1], *row.at), mean, variance, eps)

    for row in each_row(k, walk, x):
        measure(row)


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

    def average(term: Any) -> Value:
        total = k.sum(
            k.sum(term(part, run) for run in k.range(runs))
            * k.value(at_most(piece, width - part * piece), dtype)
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
        for repeat in k.range(outputs[2].shape[1]):
            _store_statistics(outputs, (group, repeat), mean, variance, eps)

    for group in k.lanes(*k.span(block, k.width, groups)):
        merge(group)


@lowering(loads=[0])
def lower_statistics(
    plan: Launcher,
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
            fill(plan, out, 0)
        return
    x = _by_role(x, roles, x)
    batch, groups, channels, _ = x.shape
    kept, dtype, across = batch * groups, x.dtype.compute, _channels_last(x)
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
    paired, walk = _in_pieces(plan, x, across)
    grid = outer, parts, _ = grid_of(x, walk)
    cycles, centred = 2 * x.cycles + x.numel // 2, mean is not None
    if not across and outer * parts == 1 and rstd.numel == kept:
        whole = tuple(out and out.grouped(1, (), 0) for out in outputs)
        paired.launch(moments, grid, walk, x, whole, eps, centred, cycles=cycles)
        return
    pieces = [plan.temporary((parts, *x.shape[:2]), dtype) for _ in range(1 + centred)]
    means, variances = pieces if centred else (None, *pieces)
    paired.launch(moments, grid, walk, x, (means, variances, None), eps, centred, cycles=cycles)

    def by_group(piece: Operand) -> Operand:
        if across:
            return piece.split(2, groups, channels).grouped((1, 2), 0, 3)
        return piece.grouped(2, 0, 1)

    arguments = means and by_group(means), by_group(variances), outputs, eps, walk[1], x.shape[2]
    plan.launch(merge_moments, (ceil_div(kept, plan.target.lanes),), *arguments)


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
    stash, share = Stash(k, capacity, dtype), 1 / k.value(runs * length, dtype)
    if per_element:
        for run in k.range(runs):
            for i in k.lanes(length):
                for out in filter(None, sums):
                    out[block, group, run, i] = 0

    def normalised(*at: Value) -> Value:
        value = k.value(x[at], dtype)
        return (value if mean is None else value - mean[at[:2]]) * rstd[at[:2]]

    def weighted(value: Value, *at: Any) -> Value:
        return value if weight is None else value * weight[at]

    for sample in k.range(*k.span(block, height, batch)):
        totals = [k.variable(0, dtype, uniform=True) for _ in sums]
        for run in k.range(runs):
            tilt, level = k.variable(0, dtype), k.variable(0, dtype)
            for i in k.lanes(length):
                at = sample, group, run, i
                change, unit = stash.keep(run * length + i, grad[at]), normalised(*at)
                if x_grad is not None and capacity:
                    prefetch(x_grad, *at)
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
                change = stash.get(run * length + i, partial(grad.__getitem__, at))
                change = weighted(change, group, run, i)
                change = change if mean is None else change - offset
                x_grad[at] = fma(normalised(*at), -slope, change) * rstd[sample, group]


def _backward_by_groups(
    plan: Launcher,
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
    length = shared_run(2 if per_element else 3, (grad, x, x_grad))
    runs, height = size // length, ceil_div(plan.target.grain, size)
    if per_element and any(parameter_grads):
        height = max(height, min(max(batch // 32, 8), 256))
    blocks = ceil_div(batch, height)

    def cut(whole: Operand) -> Operand:
        rank = len(whole.shape)
        return whole.grouped(*range(rank - 2), (rank - 2, rank - 1)).split(rank - 2, runs, length)

    shape = (blocks, groups, runs, length) if per_element else (batch, groups, runs, 1)
    sums = tuple(out and plan.temporary(shape, grad.dtype) for out in parameter_grads)
    stashed = size if x_grad and not grad.is_plain else 0
    capacity = capacity_for(plan.target, stashed, grad.dtype) if stashed else Fixed(0)
    inputs = cut(grad), cut(x), weight and cut(weight.repeated(2, space)), mean, rstd
    options = height, per_element, capacity
    plan.paired(length).launch(
        norm_backward, (blocks, groups), *inputs, x_grad and cut(x_grad), sums, *options
    )
    for parts, out in zip(sums, parameter_grads):
        if parts is not None and out is not None:
            parts = parts.grouped(0, 1, (2, 3))
            parts = parts.split(2, channels, parts.shape[2] // channels)
            lower_reduce(plan, parts, out, "add", (0, 3))


def channel_sums(
    k: Program, walk: Walk, grad: Access, unit: Access, kept: Access | None, sums: Access
) -> None:
    """`sums[part, outer, :, inner]` adds up `grad * unit` and `grad`, which is stored in `kept`."""

    def terms(row: Row, i: Value) -> list[Value]:
        change = grad[row(i)]
        if kept is not None:
            kept[row(i)] = change
        return [change * unit[row(i)], change]

    for row in each_row(k, walk, grad):
        for which, total in enumerate(row.sums(partial(terms, row), [grad.dtype] * 2)):
            sums[k.position[1], row.at[0], which, row.at[1]] = total


def _backward_by_channels(
    plan: Launcher,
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
    dtype, across = grad.dtype, _channels_last(x)

    def everywhere(per_group: Operand) -> Operand:
        """A copy for each channel lets lanes load it, where they would have to gather."""
        if across and channels > 1:
            spread = plan.temporary((*per_group.shape, channels), dtype)
            copy(plan, per_group.repeated(2, channels), spread)
            return spread.repeated(3, space)
        return per_group.repeated(2, channels).repeated(3, space)

    scale = everywhere(rstd)
    unit = combined(lambda a, m, s: (cast(a, dtype) - m) * s, dtype, x, everywhere(mean), scale)
    kept = None
    if x_grad and not grad.is_plain:
        order = (0, 3, 1, 2) if across else (0, 1, 2, 3)
        kept = plan.temporary(tuple(x.shape[axis] for axis in order), dtype)
        kept = kept.grouped(*map(order.index, range(4)))
    run = shared_run(3, (grad, unit))

    def as_pieces(whole: Operand) -> Operand:
        if across:
            return whole.grouped(0, (1, 2), 3)
        return whole.split(3, space // run, run).grouped((3, 0), (1, 2), 4)

    changes = as_pieces(grad)
    paired, walk = _in_pieces(plan, changes, across)
    grid = outer, parts, _ = grid_of(changes, walk)
    sums = plan.temporary((parts, outer, 2, groups * channels), dtype)
    paired.launch(
        channel_sums, grid, walk, changes, as_pieces(unit), kept and as_pieces(kept), sums
    )
    totals = plan.temporary((batch, 2, groups, channels), dtype)
    sums = sums.split(3, groups, channels).split(1, outer // batch, batch)
    lower_reduce(plan, sums, totals, "add", (0, 1))
    for which, out in enumerate(parameter_grads):
        if out is not None:
            lower_reduce(plan, totals.select(1, which), out, "add", (0,))
    if x_grad is None:
        return
    changes = kept or grad
    if weight is not None:
        totals = _times(totals, weight.repeated(0, 2).repeated(0, batch))
        changes = _times(changes, weight.repeated(0, batch).repeated(3, space))
    per_group = plan.temporary((batch, 2, groups), dtype)
    # The count is a launch argument, so that a new size compiles nothing.
    plan.launch(average_channels, (batch, 2), totals, per_group, channels * space)
    slope, offset = (everywhere(per_group.select(1, which)) for which in range(2))
    result = combined(_input_gradient, dtype, changes, unit, slope, offset, scale)
    copy(plan, result, x_grad)


def average_channels(k: Program, totals: Access, out: Access, count: Value) -> None:
    for group in k.lanes(totals.shape[2]):
        at = (*k.position, group)
        out[at] = k.sum(totals[(*at, channel)] for channel in k.range(totals.shape[3])) / count


def _times(a: Operand, b: Operand) -> Operand:
    return combined(lambda x, y: x * y, a.dtype, a, b)


def _input_gradient(change: Any, unit: Any, slope: Any, offset: Any, rstd: Any) -> Any:
    return fma(unit, -slope, change - offset) * rstd


@lowering(loads=[0], stores=[0, 1, 2], draws=True)
def lower_norm_backward(
    plan: Launcher,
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
            fill(plan, out, 0)
        return
    grad, x_grad = _by_role(grad, roles, x), x_grad and _by_role(x_grad, roles, x)
    if grad.dtype is not dtype:
        grad = combined(lambda value: cast(value, dtype), dtype, grad)
    x = _by_role(x, roles, x)
    count, size = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]
    too_large = size > (_LARGE_GROUP if count >= _FEW_GROUPS else _LARGE_GROUP // _FEW_GROUPS)
    by_channels = x.shape[3] > 1 and (too_large or _channels_last(x))
    lower: Any = _backward_by_channels if by_channels else _backward_by_groups
    statistics = mean and mean.grouped(batch, group), rstd.grouped(batch, group)
    weight = weight and weight.grouped(group, channel)
    lower(plan, grad, x, weight, *statistics, x_grad, parameter_grads)
