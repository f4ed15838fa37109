"""Recomputation in a trace. Backward repeats recorded nodes, so no Python runs twice."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from gradloom.compiler.recompute import Producers, Recipe, cheap_to_repeat
from gradloom.graph.nodes import Buffer, Ref
from gradloom.tensor.autograd.dropped import Dropped, places_of_values, value_of
from gradloom.tensor.autograd.graph import GradNode, Saved
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import new_cell
from gradloom.tensor.mode import mode, switched

if TYPE_CHECKING:
    from gradloom.tensor.compile.trace import Trace


def _tensor(ref: Ref) -> Tensor:
    return wrap(new_cell(ref.buffer), ref.spec, ref.offset)


def _ref(tensor: Tensor) -> Ref:
    return Ref(tensor._cell.buffer, tensor._spec, tensor._offset)


class _Repeat:
    """Appends a recipe's nodes to the trace that runs backward, which may be a later one."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.kept = [Saved(_tensor(ref), None) for ref in recipe.sources]  # type: ignore[arg-type]
        self.begun: WeakKeyDictionary[Trace, tuple[Any, dict[Buffer, Buffer]]] = WeakKeyDictionary()

    def make(self, key: Ref) -> Tensor:
        trace = mode.trace
        assert trace is not None
        if trace not in self.begun:
            found = [trace.ref(value_of(saved)) for saved in self.kept]
            self.begun[trace] = dict(zip(self.recipe.sources, found)), {}
        sources, made = self.begun[trace]
        trace.nodes += self.recipe.repeat(key.buffer, sources, made)
        return _tensor(key._replace(buffer=made[key.buffer]))


def drop_saved(nodes: Iterable[GradNode], producers: Producers) -> None:
    """Let go of what `nodes` saved, where `producers` can make it again."""
    places = [(saved, n, _ref(saved[n].value)) for saved, n in places_of_values(nodes)]
    places = [place for place in places if place[2].buffer in producers]
    if places:
        source = _Repeat(Recipe(producers, [ref.buffer for *_, ref in places]))
        for saved, n, ref in places:
            saved[n] = Dropped(saved[n], source, ref)


def drop_cheap_saved(trace: Trace, nodes: Iterable[GradNode]) -> None:
    """What `recompute="balanced"` does to a backward graph before it is run."""
    nodes = [node for node in nodes if node.number >= trace.first_node]
    saved = {_ref(entries[n].value).buffer for entries, n in places_of_values(nodes)}
    with switched(trace=trace):
        drop_saved(nodes, cheap_to_repeat(trace.nodes, saved))
