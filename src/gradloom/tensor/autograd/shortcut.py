"""A value with two histories: the ops that the program wrote, and a fused op that equals them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.tensor.autograd.engine import Subgraph, run_hooks
from gradloom.tensor.autograd.graph import Edge, GradNode
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.primitive import Grads


class Shortcut(Subgraph):
    """Its inputs are the fused result and the written one, which is never computed.

    The gradient takes the fused way, unless a hook or `grad` asks for that of a `skipped` node,
    or could ask later, as after `create_graph`.
    """

    def __init__(self, label: str, skipped: Sequence[GradNode]) -> None:
        self.label, self.skipped = label, skipped

    def backward(
        self,
        node: GradNode,
        grads: list[Any],
        needs: Any,
        retain_graph: bool,
        wanted: set[Edge],
        deliver: Callable[[Edge, Tensor], None],
    ) -> Sequence[Any]:
        run_hooks(node, grads)
        if (node, 0) in wanted:
            deliver((node, 0), grads[0])
        if needs is None:
            return ()
        if node.edges[0] and node.edges[1]:
            is_asked = any(each.hooks or (each, 0) in wanted for each in self.skipped)
            way = int(is_asked or mode.grad_enabled)
        else:
            way = int(node.edges[0] is None)
        if not retain_graph:
            # The other way goes, with all that it has saved. The engine is still reading this list.
            node.edges[1 - way], self.skipped = None, ()  # type: ignore[index]
        return [None, grads[0]] if way else [grads[0], None]

    def jvp(self, tangents: Grads) -> list[Tensor]:
        return [tangents[1] if tangents[0] is None else tangents[0]]
