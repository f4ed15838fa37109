"""Softmax and its logarithm along one axis, and their gradients."""

from functools import partial

from gradloom.graph.scalar import cast, exp, log1p
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Fixed, Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.rows import Row, RowCache, RowTiling, as_rows, capacity_for, each_row, grid_of


def split_off_max(power: Value, shifted: Value) -> list[Value]:
    """A power as two terms. The largest logits count apart, lest their 1 swallow a tiny rest."""
    is_top = cast(shifted == 0, power.dtype)
    return [power - is_top, is_top]


def log_of_split_sum(below: Value, ties: Value) -> Value:
    return log1p(below + (ties - 1))


def softmax(
    k: Program, tiling: RowTiling, x: Access, out: Access, logarithm: bool, capacity: int
) -> None:
    dtype = x.dtype.compute
    cache = RowCache(k, capacity, dtype)

    def normalise(row: Row) -> None:
        top = k.max(cache.keep(row.slot(i), x[row(i)]) for i in row.columns())

        def shifted(i: Value) -> Value:
            return cache.get(row.slot(i), lambda: x[row(i)]) - top

        def power(i: Value) -> Value:
            row.look_ahead(i, x, out)
            return exp(shifted(i))

        if logarithm:
            sums = row.sums(lambda i: split_off_max(power(i), shifted(i)), [dtype] * 2)
            for i in row.columns():
                out[row(i)] = shifted(i) - log_of_split_sum(*sums)
            return
        total = row.sum(lambda i: cache.keep(row.slot(i), power(i)), dtype)
        for i in row.columns():
            out[row(i)] = cache.get(row.slot(i), partial(power, i)) * (1 / total)

    for row in each_row(k, tiling, x):
        normalise(row)


def softmax_backward(
    k: Program,
    tiling: RowTiling,
    y: Access,
    grad: Access,
    out: Access,
    logarithm: bool,
    capacity: int,
) -> None:
    dtype = y.dtype.compute
    cache = RowCache(k, capacity, dtype)

    def pull_back(row: Row) -> None:
        def change(i: Value) -> Value:
            return grad[row(i)] if logarithm else grad[row(i)] * y[row(i)]

        total = row.sum(lambda i: cache.keep(row.slot(i), change(i)), dtype)
        for i in row.columns():
            chance = exp(y[row(i)]) if logarithm else y[row(i)]
            out[row(i)] = cache.get(row.slot(i), partial(change, i)) - chance * total

    for row in each_row(k, tiling, y):
        pull_back(row)


def _capacity(launcher: Launcher, tiling: RowTiling, x: Operand) -> Fixed:
    _, width, across = tiling
    return capacity_for(
        launcher.target, width * (launcher.target.lanes if across else 1), x.dtype.compute
    )


@lowering(loads=[0], stores=[0])
def lower_softmax(launcher: Launcher, x: Operand, out: Operand, axis: int, logarithm: bool) -> None:
    if x.numel:
        launcher, tiling, operands = as_rows(launcher, axis, x, out)
        grid = grid_of(operands[0], tiling)
        capacity, cycles = _capacity(launcher, tiling, x), x.cycles + out.cycles + 2 * x.numel
        launcher.launch(softmax, grid, tiling, *operands, logarithm, capacity, cycles=cycles)


@lowering(loads=[1], stores=[0])
def lower_softmax_backward(
    launcher: Launcher, y: Operand, grad: Operand, out: Operand, axis: int, logarithm: bool
) -> None:
    """`y` is the result of the forward pass."""
    if y.numel:
        launcher, tiling, operands = as_rows(launcher, axis, y, grad, out)
        grid = grid_of(operands[0], tiling)
        launcher.launch(
            softmax_backward, grid, tiling, *operands, logarithm, _capacity(launcher, tiling, y)
        )
