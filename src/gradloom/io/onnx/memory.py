"""From buffers and strides, which ONNX lacks, to values that are sliced, transposed and joined."""

from __future__ import annotations

from itertools import combinations_with_replacement
from math import prod
from operator import ge, le
from typing import Any

import numpy as np

from gradloom.graph.dtypes import float64, int64, position
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import dense
from gradloom.io.onnx.builder import OnnxBuilder, OnnxValue
from gradloom.io.onnx.errors import Unfaithful
from gradloom.io.onnx.lockstep import Buffers, Lockstep, TracedOp, View
from gradloom.io.onnx.sizes import Size, Sizes, across, always, sample
from gradloom.tensor.core import Cell, wrap
from gradloom.tensor.dispatch import to_host

_ROUNDING = 2e-7
# A constant that differs between traces is worked out element by element, if it is this short.
_MOST_NUMBERS = 8


def contents(buffer: Buffer) -> np.ndarray:
    spec = dense(buffer.device, buffer.dtype, (buffer.size,))
    return to_host("export_onnx", wrap(Cell(buffer), spec))


def _moving(view: View) -> list[int]:
    """The axes along which the element changes, from outermost to innermost in memory."""
    axes = [a for a, pair in enumerate(zip(view.shape, view.strides)) if pair[0] != 1 and pair[1]]
    return sorted(axes, key=lambda axis: -sample(view.strides[axis]))


def _box(view: View, whole: Sizes, hints: bool) -> list[tuple[Any, Size, Size, Size]] | None:
    """`view` as a box in a reshaping of `whole`: each side's axis, extent, start and length.

    With `hints`, the axes of `whole` stay apart where they can, which keeps the starts simple.
    """
    levels: dict[Size, tuple[Any, Size]] = {1: (None, 1)}
    runs = {view.strides[axis]: (axis, view.shape[axis]) for axis in _moving(view)}
    for cut in (prod(whole[axis:]) for axis in range(1, len(whole) * hints)):
        if all(always(le, cut, s) or always(ge, cut, s * n) for s, (_, n) in runs.items()):
            levels[cut] = None, 1
    outer, offset, sides = prod(whole), view.offset, []
    for stride, (axis, length) in sorted((levels | runs).items(), key=lambda x: -sample(x[0])):
        extent, start = outer // stride, offset // stride
        if outer % stride != 0 or not always(le, start + length, extent):
            return None
        sides += [(axis, extent, start, length)] * (extent != 1)
        outer, offset = stride, offset % stride
    return sides if len(runs) == len(_moving(view)) else None


class BufferValues:
    def __init__(self, builder: OnnxBuilder, trace: Lockstep, names: dict[Buffer, str]) -> None:
        self.g, self._names = builder, names
        # The values that hold each buffer's elements in order, and where each starts.
        self._pieces: dict[Buffers, list[tuple[Size, OnnxValue]]] = {}
        self._written: dict[View, OnnxValue] = {}
        self._parts: dict[Buffers, list[OnnxValue]] = {}
        self.producers: dict[Buffers, TracedOp] = {
            view.buffers: step for step in trace.steps for view in step.outputs if view
        }
        self._defined = {b for buffers in self.producers for b in buffers}
        self._defined.update(b for view in trace.inputs.values() for b in view.buffers)

    def read(self, view: View) -> OnnxValue:
        return self.g.expand(self.compact(view), view.shape)

    def compact(self, view: View) -> OnnxValue:
        """The view's elements, with one along each axis that it is broadcast along."""
        g, moving = self.g, _moving(view)
        if view in self._written:
            return self._written[view]
        if 0 in view.shape:
            return g.zeros(int64 if view.dtype is position else view.dtype, view.shape)
        if view.dtype is position:
            return self._offsets(view)
        whole, view = self._holder(view)
        shape = [size if axis in moving else 1 for axis, size in enumerate(view.shape)]
        if (sides := _box(view, whole.shape, True) or _box(view, whole.shape, False)) is None:
            return g.take(g.reshape(whole, [prod(whole.shape)]), self._offsets(view), 0)
        x = g.reshape(whole, [extent for _, extent, _, _ in sides])
        for place, (_, _, start, length) in enumerate(sides):
            x = g.narrow(x, place, start, length)
        x = g.reshape(x, [view.shape[axis] for axis in moving])
        return g.reshape(g.transpose(x, [moving.index(axis) for axis in sorted(moving)]), shape)

    def _offsets(self, view: View) -> OnnxValue:
        g, total = self.g, self.g.size(view.offset)
        for place, axis in enumerate(_moving(view)):
            term = g.count(view.shape[axis], len(view.shape) - axis - 1)
            term = term if view.strides[axis] == 1 else g("Mul", term, g.size(view.strides[axis]))
            total = g("Add", total, term) if place or view.offset != 0 else term
        return g.reshape(total, (1,) * (len(view.shape) - len(total.shape)) + total.shape)

    def _holder(self, view: View) -> tuple[OnnxValue, View]:
        """The piece that has all of `view`, and the view from that piece's start."""
        stop = view.offset + sum((n - 1) * s for n, s in zip(view.shape, view.strides)) + 1
        for start, piece in self._pieces_of(view.buffers):
            if always(le, start, view.offset) and always(le, stop, start + prod(piece.shape)):
                return piece, view._replace(offset=view.offset - start)
        raise Unfaithful(f"{self.g.label} reads other elements at other sizes")

    def _pieces_of(self, buffers: Buffers) -> list[tuple[Size, OnnxValue]]:
        if buffers not in self._pieces:
            if all(buffer.memory is not None for buffer in buffers):
                whole = self._constant(buffers)
            elif any(buffer.memory is not None or buffer in self._defined for buffer in buffers):
                raise Unfaithful(f"{self.g.label} reads another tensor at other sizes")
            else:
                whole = self.g.zeros(buffers[0].dtype, [across(each.size for each in buffers)])
            self._pieces[buffers] = [(0, whole)]
        return self._pieces[buffers]

    def _constant(self, buffers: Buffers) -> OnnxValue:
        g, dtype = self.g, buffers[0].dtype
        arrays = {buffer: contents(buffer) for buffer in dict.fromkeys(buffers)}
        first, *others = arrays.values()
        if not others or all(each.tobytes() == first.tobytes() for each in others):
            return g.constant(first, dtype, "" if others else self._names.get(buffers[0], ""))
        if any(each.size != first.size for each in others) or first.size > _MOST_NUMBERS:
            raise Unfaithful(f"{g.label} uses a table that Python works out for each size")
        columns = np.stack([arrays[buffer] for buffer in buffers], 1)
        return g.concat([g.reshape(g.cast(self._number(x), dtype), [1]) for x in columns], 0)

    def _number(self, values: np.ndarray) -> OnnxValue:
        """A number that Python made from a size: a multiple, its root, or an inverse."""
        g = self.g
        if len(set(values)) == 1:
            return g.constant(values[0], float64 if values.dtype.kind == "f" else int64)
        if values.dtype.kind == "f":
            # A float rounds a large count, so the exact search for a formula would find none.
            products = (a * b for a, b in combinations_with_replacement(g.sizes, 2))
            for count in (*g.sizes, *(known - 1 for known in g.sizes), *products):
                counts = np.array(count.values, np.float64)
                factor = values[counts.argmin()] / (counts.min() or 1)
                if np.allclose(counts * factor, values, rtol=_ROUNDING, atol=0):
                    number = g.cast(g.size(count), float64)
                    return number if factor == 1 else g("Mul", number, factor)
        for power in (1, -1, 2, -2):
            with np.errstate(all="ignore"):
                raised = values.astype(np.float64) ** power
                size = np.rint(raised)
                exact = np.allclose(size ** (1 / power), values, rtol=_ROUNDING, atol=0)
            if exact and (abs(size) < 2**63).all() and len(set(size)) > 1:
                number = g.size(across(size))
                return number if power == 1 else g("Pow", g.cast(number, float64), 1 / power)
        raise Unfaithful(f"a number in {g.label} follows no simple rule")

    def place(self, view: View, pieces: list[tuple[Size, OnnxValue]]) -> None:
        """Say what parts of a buffer hold. A read takes the first that has all it needs."""
        self._pieces[view.buffers] = [(at, self.g.cast(x, view.dtype)) for at, x in pieces]

    def write(self, view: View, x: OnnxValue, joins: bool = False) -> None:
        """Store `x`, cast and broadcast. With `joins` it is the next operand of a `cat`."""
        g, moving = self.g, _moving(view)
        x, total = g.cast(x, view.dtype), across(buffer.size for buffer in view.buffers)
        x = g.measured(g.expand(x, view.shape))
        if prod(view.shape) == total:
            self._written[view] = x
            if moving != sorted(moving):
                x = g.reshape(x, [view.shape[axis] for axis in sorted(moving)])
                x = g.transpose(x, [sorted(moving).index(axis) for axis in moving])
            self.place(view, [(0, x)])
            return
        replaced: list[Any] = [buffer.replaces for buffer in view.buffers]
        before = tuple(replaced)
        if joins:
            self._join(view, x, before, total)
            return
        ((_, old),) = self._pieces_of(before)
        if not self._pad(view, x, old):
            ids = g.reshape(self._offsets(view), [prod(view.shape)])
            flat = g.reshape(old, [total]), ids, g.reshape(x, ids.shape)
            self.place(
                view, [(0, g.reshape(g("ScatterElements", *flat, shape=[total]), old.shape))]
            )

    def _join(self, view: View, x: OnnxValue, before: Buffers, total: Size) -> None:
        parts = self._parts[view.buffers] = self._parts.pop(before, []) + [x] * (0 not in x.shape)
        if parts and sum(prod(part.shape) for part in parts) == total:
            shape = [outer // inner for outer, inner in zip((total, *view.strides), view.strides)]
            axis = next(axis for axis, size in enumerate(shape) if size != view.shape[axis])
            self.place(view, [(0, self.g.measured(self.g.concat(parts, axis)))])

    def _pad(self, view: View, x: OnnxValue, old: OnnxValue) -> bool:
        """Store `x` as padding does, if `old` is one number all over and `view` a box in it."""
        g, moving = self.g, _moving(view)
        if old.op != "Expand" or prod(old.inputs[0].shape) != 1 or moving != sorted(moving):
            return False
        if not (sides := _box(view, old.shape, True)):
            return False
        _, extents, starts, lengths = zip(*sides)
        margins = [*starts, *(n - a - b for n, a, b in zip(extents, starts, lengths))]
        operands = g.reshape(x, lengths), margins, g.reshape(old.inputs[0], [])
        self.place(view, [(0, g("Pad", *operands, shape=extents))])
        return True
