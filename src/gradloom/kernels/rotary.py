"""Turning pairs of features."""

from gradloom.graph.scalar import ceil_div
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand


def rotate(
    k: Program, x: Access, cos: Access, sin: Access, out: Access, height: Value, interleaved: bool
) -> None:
    (block,), (rows, features), pairs = k.position, x.shape, cos.shape[1]
    for row in k.range(*k.span(block, height, rows)):
        for i in k.lanes(pairs):
            first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)
            a, b, cosine, sine = x[row, first], x[row, second], cos[row, i], sin[row, i]
            out[row, first], out[row, second] = a * cosine - b * sine, b * cosine + a * sine
        for feature in k.lanes(2 * pairs, features):
            out[row, feature] = x[row, feature]


@lowering(loads=[0], stores=[0])
def lower_rotate(
    launcher: Launcher, x: Operand, cos: Operand, sin: Operand, out: Operand, interleaved: bool
) -> None:
    """`cos` and `sin` have the leading axes of `x` and an entry for each pair that turns."""
    if not out.numel:
        return
    last = len(out.shape) - 1
    operands = [each.grouped(out.in_memory_order(range(last)), last) for each in (x, cos, sin, out)]
    rows, features = operands[0].shape
    height = ceil_div(launcher.target.grain, features)
    launcher.launch(rotate, (ceil_div(rows, height),), *operands, height, interleaved)
