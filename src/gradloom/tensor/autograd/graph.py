"""The backward graph: what an op leaves behind so that it can be differentiated."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.graph.spec import Spec
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.mode import mode

# `rule(grad, needs, *saved)` returns a gradient or None for each input. `needs` says which are
# wanted. With several outputs `grad` is a list, with None for those that got no gradient.
# A result may be broadcast or of another floating type: the engine sums and casts it.
# A rule must not close over tensors: they come through `saved`.
Rule = Callable[..., Sequence[Tensor | None]]
Edge = tuple["GradNode", int]

sequence = itertools.count()


class GradNode:
    __slots__ = ("edges", "hooks", "label", "number", "rule", "saved", "several", "specs")

    def __init__(
        self, label: str, rule: Rule | None, edges: list[Edge | None], specs: list[Any]
    ) -> None:
        self.label, self.rule, self.edges = label, rule, edges
        self.specs: list[Spec] = specs
        # Nodes only point at nodes with lower numbers.
        self.number = next(sequence)
        self.several = False
        # None once backward has freed it.
        self.saved: list[Saved | None] | None = []
        self.hooks: dict[object, tuple[int, Callable[[Tensor], Tensor | None]]] | None = None

    def name(self) -> str:
        return "".join(map(str.capitalize, self.label.split("_"))) + "Backward"

    def __repr__(self) -> str:
        return f"<{self.name()}>"


class Leaf(GradNode):
    """Where a gradient ends: in the `.grad` of a tensor, if that is still alive."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__("leaf", None, [], [tensor._spec])
        self.tensor = weakref.ref(tensor)


class Saved:
    """A tensor's value and history as they were, whatever is written to it later."""

    __slots__ = ("node", "slot", "value")

    def __init__(self, tensor: Tensor, owner: GradNode) -> None:
        self.value: Any = snapshot(tensor)
        node = node_of(tensor)
        # An output has a slot but no node, since pointing at its owner would be a cycle.
        self.node, self.slot = None if node is owner else node, -1 if node is None else tensor._slot

    def unpack(self, owner: GradNode) -> Tensor:
        if self.slot < 0 or not mode.grad_enabled:
            return self.value
        tensor = snapshot(self.value)
        tensor._node, tensor._slot = self.node or owner, self.slot
        return tensor


def node_of(tensor: Tensor) -> GradNode | None:
    base = tensor._base
    if base is not None and base._node is not tensor._base_node:
        tensor._follow_base()
    return tensor._node


def edge_of(tensor: Tensor | None) -> Edge | None:
    node = None if tensor is None else tensor._node if tensor._base is None else node_of(tensor)
    return None if node is None else (node, tensor._slot)  # type: ignore[union-attr]


def tracks(*tensors: Tensor | None) -> bool:
    """Whether an op on these has to be recorded."""
    if mode.grad_enabled:
        for tensor in tensors:
            if tensor is not None and (tensor._node if tensor._base is None else node_of(tensor)):
                return True
    return False


def record(
    label: str,
    output: Any,
    inputs: Sequence[Tensor | None],
    rule: Rule,
    saved: Sequence[Tensor | None] = (),
) -> Any:
    """Give `output`, a tensor or a list of them, its history if it needs one, and return it."""
    if not tracks(*inputs):
        return output
    several = not isinstance(output, Tensor)
    outputs = output if several else (output,)
    specs = [None if tensor is None else tensor._spec for tensor in outputs]
    node = GradNode(label, rule, [edge_of(tensor) for tensor in inputs], specs)
    node.several = several
    for slot, tensor in enumerate(outputs):
        if tensor is not None and tensor._spec.dtype.is_floating_point:
            tensor._node, tensor._slot = node, slot
    if saved:
        node.saved = [None if tensor is None else Saved(tensor, node) for tensor in saved]
    return output


def with_history(tensor: Tensor, edge: Edge | None) -> Tensor:
    alias = wrap(tensor._cell, tensor._spec, tensor._offset)
    if edge is not None:
        alias._node, alias._slot = edge
    return alias
