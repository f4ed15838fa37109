"""Backward through a compiled call, from outside it.

The traced autograd graph is kept, emptied of its saved tensors, which each replay returns instead.
Backward over that graph is itself a compiled function of those tensors and the gradients.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.tensor.autograd.dropped import places_of_values
from gradloom.tensor.autograd.engine import propagate, reachable
from gradloom.tensor.autograd.graph import AccumulateGrad, Edge, Saved, edge_of
from gradloom.tensor.compile.trace import Trace
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.primitive import Primitive, record


class _Spent(Primitive):
    label = "compiled"

    def vjp(self, *_: Any) -> Any:
        raise RuntimeError(
            "backward: the compiled function has already run backward through this result"
        )


class OuterBackward(Primitive):
    label = "compiled"

    def __init__(
        self, trace: Trace, results: Sequence[Tensor], compile: Callable[[Any], Any]
    ) -> None:
        self.floor = trace.first_node
        self.spent: list[int] = []
        # Results that the function itself made to require grad. Gradients end there too.
        leaves: dict[int, Edge] = {}
        self.roots: dict[int, Edge] = {}
        for number, tensor in enumerate(results):
            if (edge := edge_of(tensor)) is None or trace.is_input(tensor):
                continue
            if type(edge[0]) is AccumulateGrad:
                leaves[number] = edge
            elif any(node.saved is None for node in reachable([edge[0]], self.floor)):
                self.spent.append(number)
            else:
                self.roots[number] = edge
        nodes = reachable((node for node, _ in self.roots.values()), self.floor)
        inner = [node for node in nodes if node.number >= self.floor]
        trace.before_backward(inner)
        self.saved: list[Saved] = [entries[n] for entries, n in places_of_values(inner)]
        edges = {edge_of(each.seen) or each.edge: n for n, each in enumerate(trace.inputs)}
        edges.update({edge: ~n for n, edge in leaves.items()})
        self.leaves = list(leaves)
        reached = set(nodes) if self.roots else set()
        self.ends = {edge: n for edge, n in edges.items() if edge and edge[0] in reached}
        self.differentiable = [n for n, each in enumerate(trace.inputs) if edge_of(each.seen)]
        self.differentiable += [~n for n in leaves]
        self.compiled = compile(self._backward)

    def take_saved(self) -> list[Tensor]:
        values = [each.value for each in self.saved]
        for each in self.saved:
            each.value = None
        return values

    def _backward(self, grads: list[Any], needs: tuple[bool, ...], saved: Any) -> list[Any]:
        for each, value in zip(self.saved, saved):
            each.value = value
        found: dict[Edge, Tensor] = {}
        try:
            seeds = [pair for pair in zip(self.roots.values(), grads) if pair[1] is not None]
            targets = [edge for edge, need in zip(self.ends, needs) if need]
            propagate(seeds, targets, found.__setitem__, True, False, self.floor)
        finally:
            self.take_saved()
        return [found.get(edge) for edge in self.ends]

    def vjp(self, grads: list[Any], needs: Any, *saved: Tensor) -> list[Any]:
        if mode.grad_enabled:
            raise RuntimeError(
                "backward: create_graph=True cannot pass through a compiled function; "
                "compile the function that takes the derivative instead"
            )
        return self.compiled(grads, needs, saved)

    def attach(self, inputs: list[Tensor], results: list[Tensor], saved: list[Tensor]) -> None:
        for n in self.leaves:
            results[n].requires_grad_()
        if self.leaves:
            # So that `~n` names result `n`.
            inputs = inputs + results[::-1]
        if self.roots:
            outputs = [results[n] for n in self.roots]
            ends = [inputs[n] for n in self.ends.values()]
            record(self, outputs, ends, saved)
        if self.spent:
            anchors = [inputs[n] for n in self.differentiable[:1]]
            record(_Spent(), [results[n] for n in self.spent], anchors)
