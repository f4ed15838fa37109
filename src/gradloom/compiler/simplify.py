"""Dead-code removal and common subexpressions."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from gradloom.graph.nodes import Buffer, Node, Ref


def without_dead_code(nodes: Sequence[Node], outputs: Collection[Buffer]) -> list[Node]:
    needed, kept = set(outputs), []
    for node in reversed(nodes):
        written = [ref.buffer for ref in node.outputs if ref]
        if node.op.effect or not needed.isdisjoint(written):
            kept.append(node)
            needed.update(ref.buffer for ref in node.inputs if ref)
            needed.update(buffer.replaces for buffer in written if buffer.replaces)
    return kept[::-1]


def without_repeats(nodes: Sequence[Node]) -> tuple[list[Node], dict[Buffer, Buffer]]:
    """The nodes that compute something new, and the buffer that stands in for each dropped one."""
    stand_ins: dict[Buffer, Buffer] = {}
    seen: dict[Any, Node] = {}
    kept = []

    def renamed(ref: Ref | None) -> Ref | None:
        return (
            ref._replace(buffer=stand_ins[ref.buffer]) if ref and ref.buffer in stand_ins else ref
        )

    for node in nodes:
        node = replace(node, inputs=tuple(map(renamed, node.inputs)))
        updated = [ref.buffer for ref in node.outputs if ref and ref.buffer.replaces]
        for buffer in updated:
            assert buffer.replaces is not None
            buffer.replaces = stand_ins.get(buffer.replaces, buffer.replaces)
        specs = tuple(ref and ref.spec for ref in node.outputs)
        key = node.op, node.attributes, node.inputs, specs, node.barrier
        if updated or node.op.effect or seen.setdefault(key, node) is node:
            kept.append(node)
            continue
        for repeat, original in zip(node.outputs, seen[key].outputs):
            if repeat and original:
                stand_ins[repeat.buffer] = original.buffer
    return kept, stand_ins
