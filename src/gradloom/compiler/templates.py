"""Templates: a step's work, with placeholders for its buffers.

The layers of a model share templates, and so do the graphs of one model at different sizes wherever
a step does not feel the size. Whatever the compiler works out from a template is remembered.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import DType
from gradloom.graph.expr import Expr
from gradloom.graph.nodes import Buffer, Ref
from gradloom.graph.spec import Shape, broadcast, broadcast_shapes
from gradloom.kernels.launch import Lowering
from gradloom.kernels.operand import Operand, StridedView, axes_of
from gradloom.kernels.pointwise import lower_map
from gradloom.kernels.reduce import lower_reduce

# Enough for the distinct steps of a large model, its parameters' updates included.
remembered = lru_cache(maxsize=2048)


class Placeholder(Buffer):
    """Stands for buffer number `index` of a step."""

    __slots__ = ("index", "is_element")

    def __init__(self, index: int, device: Device, dtype: DType, size: int, is_element: bool):
        super().__init__(device, dtype, size)
        self.index = index
        # Whether it is one element of a larger buffer, which other placeholders may be in too.
        self.is_element = is_element


def index_of(view: StridedView) -> int:
    return view.buffer.index  # type: ignore[attr-defined]


class Outline(NamedTuple):
    """All that the passes over a graph see of a template. It holds no size."""

    op: Lowering
    # Where its results go.
    device: Device
    # Placeholders, by index. `updates` are those whose contents its results start from.
    loads: Shape
    writes: Shape
    updates: Shape


class StepTemplate:
    """Never changed, and compared by identity."""

    __slots__ = ("attributes", "buffers", "op", "outline", "results", "sinks", "sources")

    def __init__(
        self,
        op: Lowering,
        attributes: tuple[Any, ...],
        buffers: Sequence[Placeholder],
        sources: Sequence[Operand | None],
        sinks: Sequence[Operand | None],
        results: Sequence[Operand | None],
    ) -> None:
        self.op, self.attributes, self.buffers = op, attributes, buffers
        self.sources, self.sinks = sources, sinks
        # The sinks as they were before any fusion.
        self.results = results
        loads: dict[Any, None] = {}
        writes: dict[Any, None] = {}
        for operand in self.operands:
            for view in operand.views:
                loads[view.buffer] = None
            for view in operand.targets:
                writes[view.buffer] = None
        self.outline = Outline(
            op,
            next(iter(writes or loads)).device if writes or loads else CPU,
            tuple([buffer.index for buffer in loads]),
            tuple([buffer.index for buffer in writes]),
            tuple([buffer.replaces.index for buffer in writes if buffer.replaces]),
        )

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand in (*self.sources, *self.sinks) if operand is not None]

    def with_sink(
        self, place: int, sink: Operand, buffers: Sequence[Placeholder] | None = None
    ) -> StepTemplate:
        sinks = (*self.sinks[:place], sink, *self.sinks[place + 1 :])
        buffers = buffers or self.buffers
        return StepTemplate(self.op, self.attributes, buffers, self.sources, sinks, self.results)


def template_of(
    op: Lowering,
    attributes: tuple[Any, ...],
    buffers: Sequence[Placeholder],
    inputs: Sequence[Ref | None],
    outputs: Sequence[Ref | None],
) -> StepTemplate:
    """Two ops carry formulas over their broadcast inputs.

    - `lower_map`: the attributes are one formula for each output.
    - `lower_reduce`: the attributes are a formula that ends in a cast, the operation and the axes.
    """
    if op is lower_map:
        assert outputs[0] is not None
        sink = _formula_operand(attributes, inputs, outputs[0].spec.shape, outputs)
        return StepTemplate(op, (), buffers, (), (sink,), ())
    sinks = [ref and Operand.sink(ref) for ref in outputs]
    if op is lower_reduce:
        shape = broadcast_shapes("reduce", [ref.spec.shape for ref in inputs if ref])
        source = _formula_operand(attributes[:1], inputs, shape, ())
        return StepTemplate(op, attributes[1:], buffers, (source,), sinks, sinks)
    sources = [ref and Operand.source(ref) for ref in inputs]
    return StepTemplate(op, attributes, buffers, sources, sinks, sinks)


def _formula_operand(
    formulas: tuple[Expr, ...], inputs: Sequence[Any], shape: Shape, outputs: Sequence[Any]
) -> Operand:
    views = [
        StridedView(buffer, at, axes_of(shape, broadcast(spec, shape).strides))
        for buffer, spec, at in inputs
    ]
    dtype = outputs[0].spec.dtype if outputs else formulas[0].attribute
    return Operand(
        shape, dtype, tuple(views), formulas, tuple(map(StridedView.of, outputs))
    ).pruned()
