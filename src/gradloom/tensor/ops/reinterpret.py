"""The same bytes as another type.

A buffer has one type, so such a view has a cell of its own, which keeps in step with its source's.
"""

from __future__ import annotations

from math import inf
from sys import getrefcount
from types import SimpleNamespace
from typing import Any, NamedTuple

from gradloom.graph.dtypes import DType, float32, float64, int32, int64
from gradloom.graph.expr import argument
from gradloom.graph.nodes import Buffer
from gradloom.graph.scalar import bitcast, round_up
from gradloom.graph.spec import ShapeError, Spec, dense
from gradloom.kernels.host import lower_transfer
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor import dispatch
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.conversion import checked_type
from gradloom.tensor.pairs import rescaled_offset
from gradloom.tensor.sharing import SharedMemory, is_shared, share

# The pairs of types that a kernel can turn into each other.
_BITCASTS = ({float32, int32}, {float64, int64})


def _retyped(buffer: Buffer, dtype: DType) -> Buffer:
    """The same bytes: in the same memory if they have some, and otherwise as a recorded copy."""
    size, graph = buffer.nbytes // dtype.itemsize, mode.graph
    if graph is None or not (buffer.graph is graph or graph.is_whole):
        memory = dispatch.materialised("view", buffer)
        if type(memory) is SharedMemory:
            raise RuntimeError(
                "view: a tensor is seen as another type, and has since come to share its memory "
                "with a NumPy array; make the view again"
            )
        twin = Buffer(buffer.device, dtype, size, memory)
        # Neither may be written in place.
        buffer.pin()
        twin.pin()
        return twin
    is_bitcast = {buffer.dtype, dtype} in _BITCASTS
    op: Any = lower_map if is_bitcast else lower_transfer
    formulas = (bitcast(argument(0), dtype),) if is_bitcast else ()
    # The graph may be halfway through another op, so it must not be cut here.
    due, graph._due = graph._due, inf  # type: ignore[assignment]
    try:
        spec = dense(buffer.device, dtype, (size,))
        (copy,) = dispatch.launch("view", op, formulas, [dispatch.whole(buffer)], [spec])
        return copy._cell.buffer
    finally:
        graph._due = due


class _Link(NamedTuple):
    """`buffer` has the bytes that `source` had when it held `seen`."""

    source: Cell
    seen: Buffer
    buffer: Buffer
    claims: tuple[object, object]


class _RetypedCell(Cell):
    """Its `claim` is a `_Link`. Once nothing else refers to the source, it becomes a plain cell."""

    __slots__ = ()
    claim: Any

    def link(self, source: Cell, buffer: Buffer) -> None:
        self.claim = _Link(source, source.buffer, buffer, (source.buffer.claim, buffer.claim))

    @property
    def buffer(self) -> Buffer:  # type: ignore[override]
        if self.claim.source.buffer is not self.claim.seen:
            self.link(
                self.claim.source, _retyped(self.claim.source.buffer, self.claim.buffer.dtype)
            )
        if getrefcount(self.claim.source) != _ALONE:
            return self.claim.buffer
        self.__class__ = Cell  # type: ignore[assignment]
        self.hold(self.claim.buffer)
        # safetensors loads weights this way, and their first update should not copy them all.
        if getrefcount(self.buffer) == getrefcount(self.buffer.memory) == _ALONE:
            self.buffer._pin = None
        return self.buffer

    def hold(self, buffer: Buffer) -> None:
        source = self.claim.source
        if type(buffer.memory) is SharedMemory:
            self.__class__ = Cell  # type: ignore[assignment]
            return self.hold(buffer)
        if type(source) is not Cell:
            # This raises, for a source that NumPy shares.
            _retyped(source.buffer, buffer.dtype)
        source.hold(_retyped(buffer, source.buffer.dtype))
        self.link(source, buffer)


_ALONE = (lambda owner: getrefcount(owner.source))(SimpleNamespace(source=object()))


def _cell_as(x: Tensor, dtype: DType) -> Cell:
    source = dispatch.cell_of(x)
    source = source.claim.source if isinstance(source, _RetypedCell) else source
    if (old := source.buffer).dtype is dtype:
        return source
    if is_shared(x):
        # Every op on shared memory goes to the memory itself, so two cells can simply lie over it.
        cell = Cell(Buffer(old.device, dtype, old.nbytes // dtype.itemsize))
        share(cell, old.memory)
        cell.buffer._pin = old.memory.root
        return cell
    if old.nbytes % dtype.itemsize:
        size = round_up(old.nbytes, dtype.itemsize) // old.dtype.itemsize
        padded = dispatch.empty(dense(old.device, old.dtype, (size,)))
        start = wrap(padded._cell, dense(old.device, old.dtype, (old.size,)))
        dispatch.update("view", lower_map, dispatch.COPY, [dispatch.whole(old)], [start])
        source.hold(padded._cell.buffer)
    cell = dispatch.new_cell(buffer := _retyped(source.buffer, dtype))
    cell.__class__ = _RetypedCell
    cell.link(source, buffer)  # type: ignore[attr-defined]
    return cell


def reinterpreted(x: Tensor, dtype: DType) -> Tensor:
    """An alias without history. If the types differ in size, so does the last dimension."""
    dtype, (device, old, shape, strides) = checked_type("view", dtype), x._spec

    def rescaled(count: int) -> int:
        if count * old.itemsize % dtype.itemsize:
            raise ShapeError(
                f"view: expected a last size, strides and an offset that hold whole elements of "
                f"{dtype}, got {list(shape)} of {old} with strides {strides}"
            )
        return count * old.itemsize // dtype.itemsize

    spec = Spec(device, dtype, shape, strides)
    if dtype.itemsize != old.itemsize:
        if not shape or (strides[-1] != 1 and shape[-1] > 1):
            raise ShapeError(
                f"view: expected a last dimension of stride 1 to see {old} as {dtype}, "
                f"got {list(shape)} with strides {strides}"
            )
        steps = [rescaled(step) if 0 not in shape else 0 for step in strides[:-1]]
        spec = spec.viewed((*shape[:-1], rescaled(shape[-1])), (*steps, 1))
    offset = rescaled_offset(x, rescaled)
    with dispatch.lock:
        return wrap(_cell_as(x, dtype.to_real()), spec, offset)
