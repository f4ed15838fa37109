"""Traces of one model at several sizes, read side by side as one trace whose sizes vary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gradloom.graph.dtypes import DType
from gradloom.graph.expr import Expr
from gradloom.graph.nodes import Buffer, Ref
from gradloom.io.onnx.sizes import Size, Sizes, across
from gradloom.io.onnx.subject import Traced

Buffers = tuple[Buffer, ...]


class View(NamedTuple):
    """A `Ref` of every trace."""

    buffers: Buffers
    dtype: DType
    shape: Sizes
    strides: Sizes
    offset: Size


class TracedOp(NamedTuple):
    """A `Node` of every trace."""

    op: Any
    label: str
    attributes: tuple[Any, ...]
    inputs: list[Any]
    outputs: list[Any]


def _form(ref: Ref | None) -> Any:
    # Ops take shortcuts along an axis of one element, and its stride means nothing.
    return ref and (ref.spec.dtype, tuple(min(size, 2) for size in ref.spec.shape))


def _outline(traced: Traced) -> Iterator[tuple[Any, ...]]:
    for node in traced.nodes:
        attributes = [id(each) if isinstance(each, Expr) else each for each in node.attributes]
        yield node.label, node.op, attributes, [*map(_form, node.inputs + node.outputs)]
    yield "the end", {name: _form(ref) for name, ref in traced.outputs.items()}


def divergence(a: Traced, b: Traced) -> str | None:
    """The first op at which two traces differ by more than sizes."""
    return next((ours[0] for ours, theirs in zip(_outline(a), _outline(b)) if ours != theirs), None)


class Lockstep:
    """Of traces that have no `divergence`."""

    def __init__(self, traces: Sequence[Traced]) -> None:
        first = traces[0]
        self.inputs = {n: self._view([each.inputs[n] for each in traces]) for n in first.inputs}
        self.outputs = {n: self._view([each.outputs[n] for each in traces]) for n in first.outputs}
        self.steps = [
            TracedOp(
                nodes[0].op,
                nodes[0].label,
                nodes[0].attributes,
                [refs[0] and self._view(refs) for refs in zip(*(node.inputs for node in nodes))],
                [refs[0] and self._view(refs) for refs in zip(*(node.outputs for node in nodes))],
            )
            for nodes in zip(*(each.nodes for each in traces))
        ]

    def _view(self, refs: Sequence[Any]) -> View:
        buffers, specs, offsets = zip(*refs)
        _, dtypes, shapes, strides = zip(*specs)
        return View(
            buffers,
            dtypes[0],
            tuple(map(across, zip(*shapes))),
            tuple(map(across, zip(*strides))),
            across(offsets),
        )
