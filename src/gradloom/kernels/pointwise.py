"""The elementwise kernel. All of its work is in the formulas of its sink."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from gradloom.graph.dtypes import position
from gradloom.graph.expr import RESULT, Expr, as_expr, literal
from gradloom.graph.scalar import ceil_div, round_up
from gradloom.graph.spec import Shape, coalesce
from gradloom.kernels.access import Access, BoundView
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand, StridedView
from gradloom.kernels.target import Target
from gradloom.kernels.tile import Tile

# The side of the square blocks that keep a transposing pass within the cache.
_TRANSPOSE_BLOCK = 64


def pointwise(k: Program, out: Access, height: Value, width: Value) -> None:
    (row_block, column_block), k.has_short_loops = k.position, True
    for row in k.range(*k.span(row_block, height, out.shape[0])):
        for column in k.lanes(*k.span(column_block, width, out.shape[1])):
            out[row, column] = None


def pointwise_stacked(k: Program, out: Access, block: tuple[Value, ...]) -> None:
    """For a CPU, over `[matrix, row, column]`. It divides to find a matrix, but not a row."""
    matrices, rows, columns = map(k.span, k.position, block, out.shape)
    for matrix in k.range(*matrices):
        for row in k.range(*rows):
            for column in k.lanes(*columns):
                out[matrix, row, column] = None


def pointwise_pairs(
    k: Program, out: Access, height: Value, width: Value, alternating: tuple[bool, ...]
) -> None:
    """For a CPU, where each two targets interleave, as the parts of complex numbers do.

    The views that are `alternating` take every other element. Knowing so, it moves whole vectors.
    """
    views = [
        replace(view, axes=[view.axes[0], [(None, 2)]]) if alternates else view
        for view, alternates in zip(out.views, alternating)
    ]
    (row_block, column_block), out = k.position, replace(out, views=views)
    start, stop = k.span(column_block, width, out.shape[1])
    rest = stop - (stop - start) % k.width
    for row in k.range(*k.span(row_block, height, out.shape[0])):
        for column in k.range(start, rest, k.width):
            values = out.evaluate((row, column + k.lane))
            for target, a, b in zip(out.targets[::2], values[::2], values[1::2]):
                assert target.memory is not None
                at = target.index((row, column)) + k.lane
                for half, vector in enumerate(k.interleaved(a, b, target.memory.dtype.compute)):
                    k.store(target.memory, at + half * k.width, vector)
        for column in k.lanes(rest, stop):
            out[row, column] = None


def pointwise_transposing(
    k: Program, out: Access, height: Value, width: Value, turned: tuple[bool, ...]
) -> None:
    """For a CPU, over `[matrix, row, column]`. The `turned` views have adjacent rows.

    A block of each is transposed in registers, which beats gathering its columns lane by lane.
    """
    (matrix, row_block, column_block), views = k.position, list(out.views)
    top, bottom = k.span(row_block, height, out.shape[1])
    left, right = k.span(column_block, width, out.shape[2])
    # A block has a grain of elements, before its rows are rounded up to whole panels.
    room = k.target.grain + _TRANSPOSE_BLOCK * k.target.panel
    for place, view in enumerate(out.views):
        if turned[place] and view.memory is not None:
            source = Tile(k, view.memory, view.index((matrix, top, left)), 1, view.axes[2][0][1])
            stage = k.flat_scratch(room, view.memory.dtype.compute)
            k.copy(Tile(k, stage, 0, width, 1), source, bottom - top, right - left)
            axes = [[(None, stride)] for stride in (0, width, 1)]
            views[place] = BoundView(stage, -top * width - left, axes)
    out = replace(out, views=views)
    for row in k.range(top, bottom):
        for column in k.lanes(left, right):
            out[matrix, row, column] = None


def elementwise(k: Program, out: Access, size: Value) -> None:
    """A GPU's threads find their elements by division, which keeps all lanes busy on any shape."""
    k.has_short_loops = True
    for place in k.lanes(*k.span(k.position[0], size, out.shape[0])):
        out[place] = None


@lowering(stores=[0])
def lower_map(launcher: Launcher, out: Operand) -> None:
    if not out.numel:
        return
    out = _as_matrix(out, launcher.target)
    rows, columns = out.shape
    if launcher.target.is_gpu:
        _map_on_gpu(launcher, out)
        return
    if _stores_pairs(out):
        width = min(columns, launcher.target.grain)
        height = launcher.target.grain // width
        alternating = tuple(view.axes[1] == ((columns, 2),) for view in out.views)
        grid = ceil_div(rows, height), ceil_div(columns, width)
        launcher.launch(pointwise_pairs, grid, out, height, width, alternating)
        return
    transposes = rows > 1 and any(view.strides[1] > 1 for view in out.all_views)
    if transposes and _try_transposing(launcher, out):
        return
    widest = max(launcher.target.grain // rows, _TRANSPOSE_BLOCK)
    width = min(columns, widest if transposes else launcher.target.grain)
    height = max(launcher.target.grain // width, 1)
    launcher = launcher if transposes else launcher.wide_for(out, width)
    if 1 < (run := out.straight_run(0)) < rows:
        out, block = out.split(0, rows // run, run), (ceil_div(height, run), height, width)
        launcher.launch(pointwise_stacked, [*map(ceil_div, out.shape, block)], out, block)
        return
    grid = ceil_div(rows, height), ceil_div(columns, width)
    launcher.launch(pointwise, grid, out, height, width)


def _try_transposing(launcher: Launcher, out: Operand) -> bool:
    """If a source whose columns are apart has whole vectors along some run of the rows."""
    target, out = launcher.target, out.grouped(0, (), 1)
    while out.shape[2] >= target.lanes and (run := out.straight_run(0)) > 1:
        split = out.split(0, out.shape[0] // run, run)
        matrices, out = split.grouped((0, 2), 1, 3), split.grouped(0, (1, 2), 3)
        turned = tuple(
            view.buffer.dtype.is_floating_point and view.strides[1] == 1 < view.strides[2]
            for view in matrices.views
        )
        if any(turned) and run >= target.lanes:
            count, rows, columns = matrices.shape
            height = min(rows, _TRANSPOSE_BLOCK)
            width = round_up(min(columns, target.grain // height), target.panel)
            grid = count, ceil_div(rows, height), ceil_div(columns, width)
            launcher.launch(pointwise_transposing, grid, matrices, height, width, turned)
            return True
    return False


def _stores_pairs(out: Operand) -> bool:
    firsts, seconds = out.targets[::2], out.targets[1::2]
    return len(firsts) == len(seconds) and all(
        a.axes[1] == ((out.shape[1], 2),) and b == a._replace(offset=a.offset + 1)
        for a, b in zip(firsts, seconds)
    )


def _map_on_gpu(launcher: Launcher, out: Operand) -> None:
    target: Any = launcher.target
    rows, columns = out.shape
    if halves := _bindable_halves(launcher, out):
        for half in halves:
            lower_map(launcher, half)
    elif rows > 1 and any(view.strides[0] == 1 < view.strides[1] for view in out.all_views):
        height, width = _TRANSPOSE_BLOCK // 4, _TRANSPOSE_BLOCK
        grid = ceil_div(rows, height), ceil_div(columns, width)
        launcher.launch(pointwise, grid, out, height, width)
    else:
        target = target.for_elements(out)
        size = max(target.grain, target.lanes)
        launcher.on(target).launch(
            elementwise, (ceil_div(out.numel, size),), out.grouped((0, 1)), size
        )


def _as_matrix(out: Operand, target: Target) -> Operand:
    """With rows that are as long as one stride allows, in memory order."""
    numel, axes = out.numel, out.targets[0].axes
    if all(view.axes == axes for view in out.layouts) and coalesce(chain(*axes)) == ((numel, 1),):
        # All contiguous, as in most eager ops, for which a new shape should be cheap.
        row = ((1, 1),), ((numel, 1),)
        return out.mapped((1, numel), lambda view: StridedView(view.buffer, view.offset, row))
    flat = out.grouped(out.in_memory_order(range(len(out.shape))))
    columns = flat.straight_run(0)
    matrix = flat.split(0, numel // columns, columns)
    if columns >= target.lanes // 2:
        return matrix
    while not target.is_gpu and (run := matrix.straight_run(0)) > 1:
        block = matrix.split(0, matrix.shape[0] // run, run)
        if run >= target.lanes:
            # Lanes that stride along an outer axis need no division to find their elements.
            return block.grouped((0, 2), 1)
        matrix = block.grouped(0, (1, 2))
    # Gathering into full vectors beats a loop over rows that leave most lanes idle.
    return flat.split(0, 1, numel)


def _bindable_halves(launcher: Launcher, out: Operand) -> list[Operand]:
    """The halves of a matrix along its leading axis, if each needs fewer bindings than it does."""

    def pages(x: Operand) -> int:
        stored = (view for view in x.all_views if view.buffer.dtype is not position)
        sizes = (view.reach[1] * view.buffer.dtype.itemsize for view in stored)
        return sum(size // launcher.target.binding_bytes for size in sizes)

    axis = int(out.shape[0] == 1)
    size = out.shape[axis]
    if not pages(out) or out.straight_run(axis) != size:
        return []
    halves = [out.narrow(axis, 0, size - size // 2), out.narrow(axis, size - size // 2, size // 2)]
    return halves if pages(halves[0]) < pages(out) else []


class PointwiseBuilder:
    """Builds one elementwise launch that stores several results."""

    def __init__(self, launcher: Launcher, shape: Shape) -> None:
        self.launcher, self.shape = launcher, shape
        self._views: list[StridedView] = []
        self._stores: list[tuple[Expr, StridedView]] = []

    def load(self, source: Operand) -> Expr:
        return source.loaded_into(self._views)

    def store(self, plain: Operand, value: Expr | float) -> None:
        self._stores.append((as_expr(value), plain.all_views[0]))

    def launch(self) -> None:
        formulas, targets = zip(*self._stores)
        out = Operand(self.shape, targets[0].buffer.dtype, tuple(self._views), formulas, targets)
        lower_map(self.launcher, out.pruned())


@contextmanager
def sliceable(launcher: Launcher, out: Operand | None) -> Iterator[Any]:
    """A sink with one run along each axis: `out`, or a temporary that is then copied to it."""
    if out is None or all(len(runs) == 1 for view in out.layouts for runs in view.axes):
        yield out
        return
    yield (whole := launcher.temporary(out.shape, out.dtype.compute)).as_sink()
    copy(launcher, whole, out)


@contextmanager
def plain_result(
    launcher: Launcher, out: Operand, spare: Operand, is_usable: Callable[[Operand], bool]
) -> Iterator[Operand]:
    """Memory for a library to put the result of `out` in: one of its targets, or else `spare`.

    Whatever else `out` stores then takes one elementwise pass.
    """
    sink = out if out.targets else out.as_sink()
    stores, result = list(zip(sink.formulas, sink.targets)), spare
    for place, (formula, target) in enumerate(stores):
        own = Operand.of(sink.shape, target)
        # The other stores may need what an update in place overwrites.
        is_free = len(stores) == 1 or target.buffer.replaces is None
        if formula is RESULT and is_free and own.dtype is spare.dtype and is_usable(own):
            result = own
            del stores[place]
            break
    yield result
    if stores:
        formulas, targets = zip(*stores)
        copy(launcher, result, Operand(sink.shape, sink.dtype, sink.views, formulas, targets))


@contextmanager
def accumulating(
    launcher: Launcher, start: Operand | None, out: Operand, widened: bool = True
) -> Iterator[Operand]:
    """Plain memory that holds `start` or zeros, for kernels to change. It ends up in `out`."""
    dtype = out.dtype.compute if widened else out.dtype
    totals = out if out.is_plain and dtype is out.dtype else launcher.temporary(out.shape, dtype)
    if start is None:
        fill(launcher, totals, 0)
    elif not is_same_memory(start, totals):
        copy(launcher, start, totals)
    yield totals
    if totals is not out:
        copy(launcher, totals, out)


def is_same_memory(a: Operand | None, b: Operand) -> bool:
    return a is not None and a.is_plain and b.is_plain and a.all_views == b.all_views


def with_single_runs(launcher: Launcher, x: Operand) -> Operand:
    """A plain source with one run along each axis: `x`, or a copy of it."""
    if x.is_plain and all(len(runs) == 1 for runs in x.all_views[0].axes):
        return x
    copy(launcher, x, whole := launcher.temporary(x.shape, x.dtype))
    return whole


def flipped(x: Operand, axes: Sequence[int]) -> Operand:
    for axis in axes if x.numel else ():
        x = x.narrow(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowering(stores=[0])
def lower_flip(launcher: Launcher, x: Operand, out: Operand, axes: Shape) -> None:
    copy(launcher, flipped(x, axes), out)


def copy(launcher: Launcher, source: Operand, out: Operand) -> None:
    lower_map(launcher, out.storing(lambda _, value: value, source))


def fill(launcher: Launcher, out: Operand, number: float) -> None:
    lower_map(launcher, out.storing(lambda _: literal(number, out.dtype)))
