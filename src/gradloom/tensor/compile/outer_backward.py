"""Backward through a compiled call, from outside it.

The traced autograd graph is kept, emptied of its saved tensors, which each replay returns instead.
Backward over that graph is itself a compiled function of those tensors and the gradients.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from gradloom.tensor.autograd.engine import propagate, reachable
from gradloom.tensor.autograd.graph import AccumulateGrad, Edge, GradNode, Saved, edge_of
from gradloom.tensor.autograd.recompute import drop_cheap_saved, places_of_values
from gradloom.tensor.compile.trace import Trace
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import is_constant
from gradloom.tensor.mode import mode
from gradloom.tensor.primitive import Primitive, record


class _Spent(Primitive):
    label = "compiled"

    def vjp(self, *_: Any) -> Any:
        raise RuntimeError(
            "backward: the compiled function has already run backward through this result"
        )


class OuterBackward(Primitive):
    """Gradients end at inputs, and at the results that the function itself made to require one."""

    label = "compiled"

    def __init__(
        self, trace: Trace, results: Sequence[Tensor], compile: Callable[[Any], Any]
    ) -> None:
        self._floor = floor = trace.first_node
        # By the result's number.
        self._roots: dict[int, Edge] = {}
        self._leaves: dict[int, Edge] = {}
        self._spent: list[int] = []
        spent_roots = []
        for number, tensor in enumerate(results):
            if (edge := edge_of(tensor)) is None or trace.number(tensor) is not None:
                continue
            if type(edge[0]) is AccumulateGrad:
                self._leaves[number] = edge
            elif any(node.saved is None for node in reachable([edge[0]], floor)):
                self._spent.append(number)
                spent_roots.append(edge[0])
            else:
                self._roots[number] = edge
        nodes = reachable((node for node, _ in self._roots.values()), floor)
        self._inner = [node for node in nodes if node.number >= floor]
        self._leftovers = [node for node in reachable(spent_roots, floor) if node.number >= floor]
        if trace.graph.recomputes:
            drop_cheap_saved(trace.graph, self._inner)
        self.saved: list[Saved] = [entries[n] for entries, n in places_of_values(self._inner)]
        # Numbered as in `attach`: the inputs, and then the leaves among the results.
        sources = [edge_of(x.tensor) or x.edge for x in trace.inputs] + [*self._leaves.values()]
        reached = set(nodes)
        self._ends = {edge: n for n, edge in enumerate(sources) if edge and edge[0] in reached}
        self._anchors = [n for n, each in enumerate(trace.inputs) if edge_of(each.tensor)]
        self._anchors += range(len(trace.inputs), len(sources))
        # Backward may read them too, through what a `Function` has put on its context.
        self._known = list(trace.reads.known.values()) if self._roots else []
        self._compiled, self._lock = compile(self._backward), threading.RLock()

    def problem(self, trace: Trace) -> str | None:
        """Why the traced graph could not serve other calls, if so."""
        waiting: list[Any] = [part for node in self._inner for part in (node.op, node.hooks)]
        seen = set(trace.reads.known)
        while waiting:
            if id(each := waiting.pop()) in seen or isinstance(each, type | ModuleType | GradNode):
                continue
            seen.add(id(each))
            if isinstance(each, Tensor):
                if not is_constant(each._cell):
                    return "a hook or a Function keeps a tensor of this call for backward"
            elif isinstance(each, FunctionType):
                waiting += each.__closure__, each.__defaults__
            elif isinstance(each, weakref.ref):
                waiting.append(each())
            elif not isinstance(each, OuterBackward):
                waiting += gc.get_referents(each)
        return None

    def spare_values(self) -> list[Tensor]:
        """What is still saved behind results that can no longer be differentiated."""
        return [entries[n].value for entries, n in places_of_values(self._leftovers)]

    def take_saved(self) -> None:
        self._leftovers = []
        for each in self.saved:
            each.value = None

    def _backward(self, grads: list[Any], needs: tuple[bool, ...], saved: Any) -> list[Any]:
        for each in self._known if mode.trace is not None else ():
            if not isinstance(each, Tensor):
                mode.trace.reads.learn(each)  # type: ignore[union-attr]
        found: dict[Edge, Tensor] = {}
        with self._lock:
            for each, value in zip(self.saved, saved):
                each.value = value
            try:
                seeds = [pair for pair in zip(self._roots.values(), grads) if pair[1] is not None]
                targets = [edge for edge, need in zip(self._ends, needs) if need]
                propagate(seeds, targets, found.__setitem__, True, False, self._floor)
            finally:
                self.take_saved()
        return [found.get(edge) for edge in self._ends]

    def vjp(self, grads: list[Any], needs: Any, *saved: Tensor) -> list[Any]:
        if mode.grad_enabled:
            raise RuntimeError(
                "backward: create_graph=True cannot pass through a compiled function; "
                "compile the function that takes the derivative instead"
            )
        return self._compiled(grads, needs, saved)

    def attach(self, inputs: list[Tensor], results: list[Tensor], saved: list[Tensor]) -> None:
        if self._leaves:
            inputs = inputs + [results[n].requires_grad_() for n in self._leaves]
        if self._roots:
            outputs = [results[n] for n in self._roots]
            record(self, outputs, [inputs[n] for n in self._ends.values()], saved)
        if self._spent:
            anchors = [inputs[n] for n in self._anchors[:1]]
            record(_Spent(), [results[n] for n in self._spent], anchors)
