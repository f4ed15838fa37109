"""Softmax and its logarithm along one axis, and their gradients."""

from functools import partial

from gradloom.graph.scalar import cast, exp, log1p
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Fixed, Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.rows import Row, Stash, Walk, as_rows, capacity_for, each_row, grid_of


def apart_from_top(power: Value, shifted: Value) -> list[Value]:
    """A power as two terms. The largest logits count apart, lest their 1 swallow a tiny rest."""
    is_top = cast(shifted == 0, power.dtype)
    return [power - is_top, is_top]


def log_of_sums(below: Value, ties: Value) -> Value:
    return log1p(below + (ties - 1))


def softmax(k: Program, walk: Walk, x: Access, out: Access, logarithm: bool, capacity: int) -> None:
    dtype = x.dtype.compute
    stash = Stash(k, capacity, dtype)

    def normalise(row: Row) -> None:
        top = k.max(stash.keep(row.slot(i), x[row(i)]) for i in row.columns())

        def shifted(i: Value) -> Value:
            return stash.get(row.slot(i), lambda: x[row(i)]) - top

        def power(i: Value) -> Value:
            row.look_ahead(i, x, out)
            return exp(shifted(i))

        if logarithm:
            sums = row.sums(lambda i: apart_from_top(power(i), shifted(i)), [dtype] * 2)
            for i in row.columns():
                out[row(i)] = shifted(i) - log_of_sums(*sums)
            return
        total = row.sum(lambda i: stash.keep(row.slot(i), power(i)), dtype)
        for i in row.columns():
            out[row(i)] = stash.get(row.slot(i), partial(power, i)) * (1 / total)

    for row in each_row(k, walk, x):
        normalise(row)


def softmax_backward(
    k: Program, walk: Walk, y: Access, grad: Access, out: Access, logarithm: bool, capacity: int
) -> None:
    dtype = y.dtype.compute
    stash = Stash(k, capacity, dtype)

    def pull_back(row: Row) -> None:
        def change(i: Value) -> Value:
            return grad[row(i)] if logarithm else grad[row(i)] * y[row(i)]

        total = row.sum(lambda i: stash.keep(row.slot(i), change(i)), dtype)
        for i in row.columns():
            chance = exp(y[row(i)]) if logarithm else y[row(i)]
            out[row(i)] = stash.get(row.slot(i), partial(change, i)) - chance * total

    for row in each_row(k, walk, y):
        pull_back(row)


def _capacity(launcher: Launcher, walk: Walk, x: Operand) -> Fixed:
    _, width, across = walk
    return capacity_for(
        launcher.target, width * (launcher.target.lanes if across else 1), x.dtype.compute
    )


@lowering(loads=[0], stores=[0])
def lower_softmax(launcher: Launcher, x: Operand, out: Operand, axis: int, logarithm: bool) -> None:
    if x.numel:
        launcher, walk, operands = as_rows(launcher, axis, x, out)
        grid = grid_of(operands[0], walk)
        capacity, cycles = _capacity(launcher, walk, x), x.cycles + out.cycles + 2 * x.numel
        launcher.launch(softmax, grid, walk, *operands, logarithm, capacity, cycles=cycles)


@lowering(loads=[1], stores=[0])
def lower_softmax_backward(
    launcher: Launcher, y: Operand, grad: Operand, out: Operand, axis: int, logarithm: bool
) -> None:
    """`y` is the result of the forward pass."""
    if y.numel:
        launcher, walk, operands = as_rows(launcher, axis, y, grad, out)
        grid = grid_of(operands[0], walk)
        launcher.launch(
            softmax_backward, grid, walk, *operands, logarithm, _capacity(launcher, walk, y)
        )
