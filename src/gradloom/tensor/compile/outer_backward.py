"""Backward through a compiled call, from outside it.

The traced autograd graph is kept, emptied of its saved tensors, which each replay returns instead.
Backward over that graph is itself a compiled function of those tensors and the gradients.
"""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from types import FunctionType, ModuleType
from typing import Any

from gradloom.tensor.autograd.engine import (
    Subgraph,
    already_freed,
    propagate,
    reachable,
    run_hooks,
    unpacked,
)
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


class OuterBackward(Subgraph):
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
        numbers = {id(each): n for n, each in enumerate(self.saved)}
        self._saved_by = {
            node: {numbers[id(entries[n])] for entries, n in places_of_values([node])}
            for node in self._inner
        }
        self._uses: dict[tuple[bool, ...], tuple[set[int], set[int] | None]] = {}
        # The slots of the results from which others are computed.
        used = {edge for node in self._inner for edge in node.edges}
        self._feeding = {slot: x for slot, x in enumerate(self._roots.values()) if x in used}
        # Numbered as in `attach`: the inputs, and then the leaves among the results.
        sources = [edge_of(x.tensor) or x.edge for x in trace.inputs] + [*self._leaves.values()]
        reached = set(nodes)
        self._ends = {edge: n for n, edge in enumerate(sources) if edge and edge[0] in reached}
        self._anchors = [n for n, each in enumerate(trace.inputs) if edge_of(each.tensor)]
        self._anchors += range(len(trace.inputs), len(sources))
        # Backward may read them too, through what a `Function` has put on its context.
        self._known = list(trace.reads.known.values()) if self._roots else []
        self._compiled, self._lock = compile(self._backward), threading.RLock()

    def problem(self, trace: Trace, passed: list[Any]) -> str | None:
        """Why the traced graph could not serve other calls, if so."""
        waiting: list[Any] = [part for node in self._inner for part in (node.op, node.hooks)]
        arguments = set(map(id, passed))
        seen = set(trace.reads.known) - arguments
        while waiting:
            if id(each := waiting.pop()) in seen or isinstance(each, type | ModuleType | GradNode):
                continue
            seen.add(id(each))
            if id(each) in arguments and not isinstance(each, tuple):
                return "a hook or a Function keeps an argument of this call for backward"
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

    def _backward(
        self, grads: list[Any], needs: tuple[bool, ...], saved: Any, taps: Any = ()
    ) -> list[Any]:
        """`taps` pair edges of the traced graph with hooks that hold for this pass alone."""
        for each in self._known if mode.trace is not None else ():
            if not isinstance(each, Tensor):
                mode.trace.reads.learn(each)  # type: ignore[union-attr]
        found: dict[Edge, Tensor] = {}
        with self._lock:
            for each, value in zip(self.saved, saved):
                each.value = value
            hooks = {node: node.hooks for (node, _), _ in taps}
            try:
                for (node, slot), tap in taps:
                    node.hooks = {**(node.hooks or {}), (slot,): (slot, tap)}
                seeds = [pair for pair in zip(self._roots.values(), grads) if pair[1] is not None]
                targets = [edge for edge, need in zip(self._ends, needs) if need]
                targets += [edge for edge, _ in taps]
                propagate(seeds, targets, found.__setitem__, True, False, self._floor)
            finally:
                self.take_saved()
                for node, before in hooks.items():
                    node.hooks = before
        return [found.get(edge) for edge in self._ends]

    def backward(
        self,
        node: GradNode,
        grads: list[Any],
        needs: Any,
        retain_graph: bool,
        wanted: set[Edge],
        deliver: Callable[[Edge, Tensor], None],
    ) -> Sequence[Any]:
        def settle(slot: int, grad: Tensor) -> Any:
            run_hooks(node, alone := [grad if n == slot else None for n in range(len(grads))])
            if (node, slot) in wanted:
                deliver((node, slot), alone[slot])  # type: ignore[arg-type]
            return alone[slot]

        # The gradient of a result that feeds another is whole only inside the traced graph.
        taps, hooked = [], {slot for slot, _ in (node.hooks or {}).values()}
        for slot, grad in enumerate(grads):
            if slot in hooked or (node, slot) in wanted:
                if slot in self._feeding:
                    taps.append((self._feeding[slot], partial(settle, slot)))
                elif grad is not None:
                    grads[slot] = settle(slot, grad)
        if needs is None and not taps:
            return ()
        used, spared = self._use_of(tuple(grad is not None for grad in grads))
        if node.saved and any(node.saved[n] is None for n in used):
            raise already_freed(node)
        frees = needs is not None and not retain_graph
        saved = unpacked(node, not frees or spared is not None, False)
        if frees and spared is not None and node.saved:
            node.saved = [each if n in spared else None for n, each in enumerate(node.saved)]
        return self.vjp(grads, needs or (), *saved, taps=taps)

    def _use_of(self, seeded: tuple[bool, ...]) -> tuple[set[int], set[int] | None]:
        """The saved tensors that backward from some results uses, and those of other ops if any."""
        if seeded not in self._uses:
            roots = (node for node, _ in compress(self._roots.values(), seeded))
            reached = set(reachable(roots, self._floor))
            used = [each for node, each in self._saved_by.items() if node in reached]
            others = [each for node, each in self._saved_by.items() if node not in reached]
            self._uses[seeded] = set().union(*used), set().union(*others) if others else None
        return self._uses[seeded]

    def vjp(self, grads: list[Any], needs: Any, *saved: Tensor, taps: Any = ()) -> list[Any]:
        if mode.grad_enabled:
            raise RuntimeError(
                "backward: create_graph=True cannot pass through a compiled function; "
                "compile the function that takes the derivative instead"
            )
        if taps:
            return self._backward(grads, needs, saved, taps)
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
