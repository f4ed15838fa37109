"""Steps: nodes as the compiler rewrites them, each a template and the numbers of its buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.compiler.templates import Placeholder, StepTemplate, remembered, template_of
from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.kernels.launch import Lowering


class Step:
    __slots__ = ("barrier", "buffers", "loads", "op", "origins", "template", "updates", "writes")

    def __init__(
        self, template: StepTemplate, buffers: Sequence[int], origins: list[int], barrier: int = 0
    ) -> None:
        self.op = template.op
        # The nodes that it does the work of, by their place in `Graph.nodes`.
        self.origins = origins
        self.barrier = barrier
        self.become(template, buffers)

    def become(self, template: StepTemplate, buffers: Sequence[int]) -> None:
        self.template, self.buffers = template, buffers
        _, _, loads, writes, updates = template.outline
        self.loads = [buffers[index] for index in loads]
        self.writes = [buffers[index] for index in writes]
        # The buffers whose contents its own start from.
        self.updates = [buffers[index] for index in updates]

    @property
    def reads(self) -> list[int]:
        return self.loads + self.updates


# A node without its sizes: its template's place in `Graph.templates`, the numbers of its buffers,
# its barrier's number or 0, and its label.
Wiring = tuple[int, tuple[int, ...], int, str]


class Graph:
    """Nodes that each compute something new, over numbered buffers. The inputs come first."""

    def __init__(self, nodes: Sequence[Node], inputs: Sequence[Buffer]) -> None:
        self.buffers, self.inputs = list(inputs), len(inputs)
        # A repeated node is dropped, and its results take the numbers of the first one's.
        self.numbers = {buffer: number for number, buffer in enumerate(inputs)}
        # A single element of a buffer that no node changes has a number of its own. Steps that
        # differ only in which element they read then share a template.
        self.elements: dict[tuple[int, int], int] = {}
        self.templates: dict[StepTemplate, int] = {}
        self.nodes: list[Wiring] = []
        # The place of each of those among the nodes that were given.
        self.places: list[int] = []
        results = [ref.buffer for node in nodes for ref in node.outputs if ref]
        self._changing = {*results, *[buffer.replaces for buffer in results]}
        self._barriers: dict[object, int] = {None: 0}
        self._seen: dict[Any, list[int]] = {}
        for place, node in enumerate(nodes):
            self._add(node, place)

    def number(self, buffer: Buffer) -> int:
        if (number := self.numbers.get(buffer)) is None:
            number = self.numbers[buffer] = len(self.buffers)
            self.buffers.append(buffer)
        return number

    def _element(self, number: int, offset: int) -> int:
        if (number, offset) not in self.elements:
            self.elements[number, offset] = len(self.buffers)
            self.buffers.append(self.buffers[number])
        return self.elements[number, offset]

    def _add(self, node: Node, place: int) -> None:
        """This runs for every node at every new size, so it avoids calls."""
        numbers, buffers = self.numbers, self.buffers
        own: list[int] = []
        inputs: list[Any] = []
        for ref in node.inputs:
            if ref is None:
                inputs.append(None)
                continue
            buffer, spec, offset = ref
            number = numbers[buffer] if buffer in numbers else self.number(buffer)
            size, is_element = buffer.size, False
            if buffer not in self._changing and size > 1 and not any(spec.strides):
                number, offset, size, is_element = self._element(number, offset), 0, 1, True
            if number not in own:
                own.append(number)
            inputs.append((own.index(number), spec, offset, buffer.dtype, size, is_element))
        read, is_pure = tuple(own), not node.op.effect
        outputs: list[Any] = []
        for ref in node.outputs:
            if ref is None:
                outputs.append(None)
                continue
            buffer, spec, offset = ref
            old = None
            if buffer.replaces is not None:
                if (number := self.number(buffer.replaces)) not in own:
                    own.append(number)
                old, is_pure = own.index(number), False
            if buffer not in numbers:
                own.append(numbers.setdefault(buffer, len(buffers)))
                buffers.append(buffer)
            outputs.append(
                (own.index(numbers[buffer]), spec, offset, buffer.dtype, buffer.size, old)
            )
        template = _template(node.op, node.attributes, tuple(inputs), tuple(outputs))
        barrier = self._barriers.setdefault(node.barrier, len(self._barriers))
        if is_pure and (first := self._seen.setdefault((template, read, barrier), own)) is not own:
            for repeat, original in zip(own[len(read) :], first[len(read) :]):
                numbers[buffers[repeat]] = original
            return
        kind = self.templates.setdefault(template, len(self.templates))
        self.nodes.append((kind, tuple(own), barrier, node.label))
        self.places.append(place)


@remembered
def _template(op: Lowering, attributes: tuple[Any, ...], inputs: Any, outputs: Any) -> StepTemplate:
    """The operands are as `Graph` describes them."""
    buffers: list[Placeholder] = []

    def placeholder(index: int, *facts: Any) -> Placeholder:
        if index == len(buffers):
            buffers.append(Placeholder(index, *facts))
        return buffers[index]

    def source(index: int, spec: Any, offset: int, dtype: Any, size: int, is_element: bool) -> Ref:
        return Ref(placeholder(index, spec.device, dtype, size, is_element), spec, offset)

    def sink(index: int, spec: Any, offset: int, dtype: Any, size: int, old: int | None) -> Ref:
        replaces = None if old is None else placeholder(old, spec.device, dtype, size, False)
        buffer = placeholder(index, spec.device, dtype, size, False)
        buffer.replaces = replaces
        return Ref(buffer, spec, offset)

    sources = [each and source(*each) for each in inputs]
    sinks = [each and sink(*each) for each in outputs]
    return template_of(op, attributes, buffers, sources, sinks)
