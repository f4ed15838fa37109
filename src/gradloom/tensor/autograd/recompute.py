"""Saved tensors that are let go, and made again in backward by repeating ops rather than Python."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gradloom.compiler.recompute import Producers, cheap_to_repeat, producers_of
from gradloom.graph.nodes import Buffer, Node, Ref
from gradloom.graph.spec import dense
from gradloom.tensor.autograd.graph import GradNode, Saved
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.dispatch import empty, launch, new_cell, update
from gradloom.tensor.mode import mode

if TYPE_CHECKING:
    from gradloom.tensor.lazy.graph import LazyGraph

# Gives the tensor that a repeated op reads but none makes, or None if that is uninitialised.
Sources = Callable[[Ref], Tensor | None]


class _Dropped(Saved):
    """Takes the place of a `Saved`, with the same history but no value."""

    __slots__ = ("place", "recipe")

    def __init__(self, saved: Saved, recipe: _Recipe, place: int) -> None:
        self.node, self.slot, self.recipe, self.place = saved.node, saved.slot, recipe, place

    def unpack(self, owner: GradNode) -> Tensor:
        self.value = _value_of(self)
        try:
            return super().unpack(owner)
        finally:
            del self.value


def _value_of(saved: Saved) -> Tensor:
    return saved.recipe.make(saved.place) if isinstance(saved, _Dropped) else saved.value


def places_of_values(nodes: Iterable[GradNode]) -> Iterator[tuple[list[Any], int]]:
    """A list and an index for every saved tensor that has its value, those of recipes included."""
    lists: list[list[Any]] = [node.saved for node in nodes if node.saved]
    recipes = set()
    for entries in lists:
        for index, saved in enumerate(entries):
            if type(saved) is Saved:
                yield entries, index
            elif saved is not None and saved.recipe not in recipes:
                recipes.add(saved.recipe)
                lists.append(saved.recipe.kept)


def whole_ref(buffer: Buffer) -> Ref:
    return Ref(buffer, dense(buffer.device, buffer.dtype, (buffer.size,)))


def _reads(node: Node) -> list[Ref]:
    replaced = (ref.buffer.replaces for ref in node.outputs if ref)
    return [*filter(None, node.inputs), *map(whole_ref, filter(None, replaced))]


def _ancestry(producers: Producers, refs: Iterable[Ref], made: Collection[Buffer]) -> set[Node]:
    found, waiting = set[Node](), list(refs)
    while waiting:
        node = producers.get(buffer := waiting.pop().buffer)
        if node is not None and node not in found and buffer not in made:
            found.add(node)
            waiting += _reads(node)
    return found


class _Recipe:
    """The ops that make `wanted` again, and the tensors that they start from."""

    def __init__(self, producers: Producers, wanted: Sequence[Ref], sources: Sources) -> None:
        needed = _ancestry(producers, wanted, ())
        originals = [node for node in dict.fromkeys(producers.values()) if node in needed]
        # Buffers of its own, so that it keeps nobody's memory.
        names: dict[Buffer, Buffer] = {}
        for node in originals:
            for old in (ref.buffer for ref in (*_reads(node), *node.outputs) if ref):
                if old not in names:
                    start = names.get(old.replaces) if old in producers else None  # type: ignore[arg-type]
                    names[old] = Buffer(old.device, old.dtype, old.size, None, start)

        def renamed(refs: Iterable[Ref | None]) -> tuple[Any, ...]:
            return tuple(ref and ref._replace(buffer=names[ref.buffer]) for ref in refs)

        nodes = [
            Node(x.op, x.attributes, renamed(x.inputs), renamed(x.outputs), x.label)
            for x in originals
        ]
        self._order = {node: number for number, node in enumerate(nodes)}
        chosen = {names[buffer] for buffer in producers if buffer in names}
        self._producers = {b: node for b, node in producers_of(nodes).items() if b in chosen}
        self._wanted = renamed(wanted)
        reads = dict.fromkeys(ref for node in originals for ref in _reads(node))
        found = {ref: sources(ref) for ref in reads if ref.buffer not in producers}
        found = {ref: x for ref, x in found.items() if x is not None}
        self._sources = {ref: place for place, ref in enumerate(renamed(found))}
        self.kept: list[Saved] = [Saved(x, None) for x in found.values()]  # type: ignore[arg-type]
        self._ready: dict[int, Tensor] = {}
        # Stands for it in a graph, which must not keep its tensors alive.
        self._key = object()

    def make(self, place: int) -> Tensor:
        """A lazy graph gets only the ops that it lacks. Eager mode makes all the values at once."""
        if (graph := mode.graph) is None:
            if place not in self._ready:
                self._ready = dict(enumerate(self._repeat(self._wanted, {})))
            return self._ready.pop(place)
        made = graph.recomputed.setdefault(self._key, {})
        outer, graph.barrier = graph.barrier, 1 + list(graph.recomputed).index(self._key)
        try:
            return self._repeat([self._wanted[place]], made)[0]
        finally:
            graph.barrier = outer

    def _repeat(self, wanted: Sequence[Ref], made: dict[Buffer, Buffer]) -> list[Tensor]:
        nodes = sorted(_ancestry(self._producers, wanted, made), key=self._order.__getitem__)
        last_use = {ref.buffer: node for node in nodes for ref in _reads(node)}
        last_use |= dict.fromkeys(ref.buffer for ref in wanted)  # type: ignore[arg-type]
        cells = {name: new_cell(made[name]) for name in last_use if name in made}
        given: dict[Ref, Tensor] = {}

        def tensor(ref: Ref) -> Tensor:
            if ref in self._sources:
                if ref not in given:
                    given[ref] = _value_of(self.kept[self._sources[ref]])
                return given[ref]
            if ref.buffer not in cells:
                cells[ref.buffer] = empty(whole_ref(ref.buffer).spec)._cell
            return wrap(cells[ref.buffer], ref.spec, ref.offset)

        for node in nodes:
            results = _run_again(node, tensor, lambda name: last_use[name] is node, cells)  # noqa: B023
            for name, cell in results.items():
                if name in last_use:
                    cells[name] = cell
                if mode.graph is not None:
                    made[name] = cell.buffer
        return [wrap(new_cell(cells[ref.buffer].buffer), ref.spec, ref.offset) for ref in wanted]


def _run_again(
    node: Node,
    tensor: Callable[[Ref], Tensor],
    is_spent: Callable[[Buffer], bool],
    cells: dict[Buffer, Cell],
) -> dict[Buffer, Cell]:
    """The cells of a node's outputs. `cells` loses those that no later node reads."""
    label = f"{node.label.removesuffix('_again')}_again"
    inputs = [ref and tensor(ref) for ref in node.inputs]
    outputs = [ref for ref in node.outputs if ref]
    starts = {
        name: new_cell(tensor(whole_ref(name.replaces))._cell.buffer)
        for name in dict.fromkeys(ref.buffer for ref in outputs)
        if name.replaces is not None
    }
    for ref in _reads(node):
        if is_spent(ref.buffer):
            cells.pop(ref.buffer, None)
    if starts:
        targets = [wrap(starts[ref.buffer], ref.spec, ref.offset) for ref in outputs]
        update(label, node.op, node.attributes, inputs, targets)
        return starts
    specs = [ref and ref.spec for ref in node.outputs]
    results = launch(label, node.op, node.attributes, inputs, specs)
    return {ref.buffer: y._cell for ref, y in zip(node.outputs, results) if ref}


def drop_saved(
    nodes: Iterable[GradNode],
    producers: Producers,
    name_of: Callable[[Buffer], Buffer | None],
    sources: Sources,
) -> None:
    """Let go of what `nodes` saved, where `producers` can make it again."""
    places, wanted = [], []
    for entries, index in places_of_values(nodes):
        value = entries[index].value
        if (name := name_of(value._cell.buffer)) in producers:
            places.append((entries, index))
            wanted.append(Ref(name, value._spec, value._offset))
    if places:
        recipe = _Recipe(producers, wanted, sources)
        for place, (entries, index) in enumerate(places):
            entries[index] = _Dropped(entries[index], recipe, place)


def drop_cheap_saved(graph: LazyGraph, nodes: Sequence[GradNode]) -> None:
    """What `recompute="balanced"` does to a backward graph before it is run."""
    saved = {entries[n].value._cell.buffer for entries, n in places_of_values(nodes)}
    producers = cheap_to_repeat(graph.nodes(), saved)
    drop_saved(nodes, producers, lambda buffer: buffer, tensor_at)


def tensor_at(ref: Ref) -> Tensor:
    return wrap(new_cell(ref.buffer), ref.spec, ref.offset)
