"""Making a value a second time, so that it need not be kept in between."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.graph.spec import dense
from gradloom.kernels.pointwise import lower_map

Producers = dict[Buffer, Node]
# Longer chains are cut by a kept value, or backward would begin by bringing all of them back.
_MAX_CHAIN = 8
# Below this a launch costs more than the memory is worth.
_MIN_BYTES = 1024


def producers_of(nodes: Iterable[Node]) -> Producers:
    """The node behind each buffer that can be made again, oldest first. Effects happen once."""
    return {ref.buffer: node for node in nodes if not node.op.effect for ref in node.outputs if ref}


def cheap_to_repeat(nodes: Sequence[Node], saved: Collection[Buffer]) -> Producers:
    """The elementwise work that makes `saved` buffers again from what is kept in any case.

    Norms belong here: given their statistics, which are small, they are elementwise.
    """
    written = {ref.buffer for node in nodes for ref in node.outputs if ref}
    cheap = {
        buffer: node
        for buffer, node in producers_of(nodes).items()
        if node.op is lower_map and node.barrier is None and buffer.replaces is None
    }
    kept, chosen = set(saved), set[Buffer]()
    for buffer in cheap:
        if buffer not in saved or buffer.nbytes < _MIN_BYTES:
            continue
        chain, extra = [buffer], set()
        for link in chain:
            for source in (ref.buffer for ref in cheap[link].inputs if ref):
                if source in kept or source in chain or source not in written:
                    continue
                repeatable = source in chosen or (source in cheap and source.nbytes >= _MIN_BYTES)
                if repeatable and len(chain) < _MAX_CHAIN:
                    chain.append(source)
                else:
                    extra.add(source)
        if 2 * sum(each.nbytes for each in extra) < buffer.nbytes:
            kept = (kept | extra) - {buffer}
            chosen = chosen.union(chain) - extra
    return {buffer: node for buffer, node in cheap.items() if buffer in chosen}


def _whole(buffer: Buffer) -> Ref:
    return Ref(buffer, dense(buffer.device, buffer.dtype, (buffer.size,)))


class Recipe:
    """How to make the `wanted` buffers again, in this graph or another, from `sources`."""

    def __init__(self, producers: Producers, wanted: Iterable[Buffer]) -> None:
        self._producers = producers
        self._order = {node: number for number, node in enumerate(producers.values())}
        self._replaces = {buffer: buffer.replaces for buffer in producers if buffer.replaces}
        reads = (ref for node in self._ancestry(wanted, ()) for ref in self._reads(node))
        self.sources = [
            ref
            for ref in dict.fromkeys(reads)
            if ref.buffer not in producers and ref.buffer.memory is None
        ]

    def _reads(self, node: Node) -> Iterator[Ref]:
        yield from filter(None, node.inputs)
        for ref in node.outputs:
            if ref and ref.buffer in self._replaces:
                yield _whole(self._replaces[ref.buffer])

    def _ancestry(self, buffers: Iterable[Buffer], made: Collection[Buffer]) -> list[Node]:
        found, stack = set[Node](), list(buffers)
        while stack:
            node = self._producers.get(buffer := stack.pop())
            if node is not None and node not in found and buffer not in made:
                found.add(node)
                stack += [ref.buffer for ref in self._reads(node)]
        return sorted(found, key=self._order.__getitem__)

    def repeat(
        self, buffer: Buffer, sources: Mapping[Ref, Ref], made: dict[Buffer, Buffer]
    ) -> list[Node]:
        """New nodes, behind a barrier, after which `made[buffer]` holds what `buffer` did.

        `sources` says where each source is now. What is in `made` already is not made again.
        """

        def moved(ref: Ref) -> Ref:
            if ref.buffer in self._producers:
                return ref._replace(buffer=made[ref.buffer])
            return sources.get(ref, ref)

        def fresh(ref: Ref) -> Ref:
            if (old := ref.buffer) not in made:
                before = self._replaces.get(old)
                before = before and moved(_whole(before)).buffer
                made[old] = Buffer(old.device, old.dtype, old.size, replaces=before)
            return ref._replace(buffer=made[old])

        return [
            replace(
                node,
                inputs=tuple(ref and moved(ref) for ref in node.inputs),
                outputs=tuple(ref and fresh(ref) for ref in node.outputs),
                label=f"{node.label.removesuffix('_again')}_again",
                barrier=self,
            )
            for node in self._ancestry([buffer], made)
        ]
