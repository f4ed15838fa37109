"""The elementwise kernel. All of its work is in the formulas of its sink."""

from gradloom.graph.expr import literal
from gradloom.graph.scalar import ceil_div
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand

# The side of the square blocks that keep a transposing pass within the cache.
_TRANSPOSE_BLOCK = 64


def pointwise(k: Program, out: Access, height: Value, width: Value) -> None:
    row_block, column_block = k.position
    for row in k.range(*k.span(row_block, height, out.shape[0])):
        for column in k.lanes(*k.span(column_block, width, out.shape[1])):
            out[row, column] = None


@lowering(stores=[0])
def lower_map(plan: Launcher, out: Operand) -> None:
    if not out.numel:
        return
    flat = out.grouped(out.in_memory_order(range(len(out.shape))))
    columns = flat.straight_run(0)
    if columns < plan.target.lanes // 2:
        # Gathering into full vectors beats a loop over rows that leave most lanes idle.
        columns = flat.numel
    rows = flat.numel // columns
    out = flat.split(0, rows, columns)
    transposes = rows > 1 and any(leaf.strides[1] > 1 for leaf in out.all_leaves)
    width = min(columns, _TRANSPOSE_BLOCK if transposes else plan.target.grain)
    height = max(plan.target.grain // width, 1)
    plan = plan if transposes else plan.paired_for(out, width)
    plan.launch(pointwise, (ceil_div(rows, height), ceil_div(columns, width)), out, height, width)


def copy(plan: Launcher, source: Operand, out: Operand) -> None:
    lower_map(plan, out.storing(lambda _, value: value, source))


def fill(plan: Launcher, out: Operand, number: float) -> None:
    lower_map(plan, out.storing(lambda _: literal(number, out.dtype)))
