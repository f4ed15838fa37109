"""Making a value a second time, so that it need not be kept in between."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from gradloom.graph.nodes import Buffer, Node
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
