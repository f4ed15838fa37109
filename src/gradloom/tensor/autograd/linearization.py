"""A function's derivative at a point: its graph, which can be walked backward or forward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.tensor.autograd.engine import propagate, push_forward, reachable
from gradloom.tensor.autograd.graph import Edge, GradNode, edge_of, sequence, tracks
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.primitive import IdentityOp

_VARIABLE = IdentityOp("variable")


def variable(x: Tensor) -> Tensor:
    """A copy of `x` with a node of its own, so that only the uses of the copy count."""
    copy = _VARIABLE.apply(x)
    if copy._node is None:
        copy._node, copy._slot = GradNode(_VARIABLE, (), (copy._spec,)), 0
    return copy


class Linearization:
    """Runs `function(*primals)`, which returns a list of tensors, and keeps its graph.

    Outputs and derivatives have history only if something outside requires grad and gradients are
    being recorded: an outer transform's variable, say, or a module's parameter.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], primals: Sequence[Tensor]) -> None:
        self.floor = next(sequence)
        variables = [variable(x) for x in primals]
        self.inputs: list[Any] = [edge_of(x) for x in variables]
        with switched(grad_enabled=True, transforms=(*mode.transforms, "derivative")):
            outputs = function(*variables)
        self.roots = [edge_of(y) for y in outputs]
        nodes = reachable([edge[0] for edge in self.roots if edge], self.floor)
        self.nested = mode.grad_enabled and bool(nodes) and nodes[0].number < self.floor
        self.outputs = [
            y if edge is None or self.nested else y.detach() for y, edge in zip(outputs, self.roots)
        ]

    def _creates_graph(self, seeds: Sequence[Tensor | None]) -> bool:
        return (self.nested and mode.grad_enabled) or tracks(*seeds)

    def vjp(self, cotangents: Sequence[Tensor | None], retain: bool = False) -> list[Any]:
        """The primals' gradients, from those of the first outputs. None stands for zeros."""
        seeds = [(edge, x) for edge, x in zip(self.roots, cotangents) if edge and x is not None]
        found: dict[Edge, Tensor] = {}
        create_graph, retain = self._creates_graph(cotangents), retain or self.nested
        propagate(
            seeds, self.inputs, found.__setitem__, retain or create_graph, create_graph, self.floor
        )
        return [found.get(edge) for edge in self.inputs]

    def jvp(self, tangents: Sequence[Tensor], count: int | None = None) -> list[Any]:
        """The tangents of the first `count` outputs, or of all. None stands for zeros."""
        seeds = list(zip(self.inputs, tangents))
        return push_forward(seeds, self.roots[:count], self._creates_graph(tangents), self.floor)
