"""The backward graph: what an op leaves behind so that it can be differentiated."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gradloom.graph.spec import Spec
from gradloom.tensor.batching import live_levels
from gradloom.tensor.core import Tensor, require_tensor, wrap
from gradloom.tensor.dispatch import snapshot
from gradloom.tensor.mode import mode, switched

if TYPE_CHECKING:
    from gradloom.tensor.primitive import Primitive

Edge = tuple["GradNode", int]

sequence = itertools.count()
# Each is told of every new node. There is one during anomaly detection.
observers: list[Callable[[GradNode], None]] = []
# In `GradNode.hooks`, the slot of those that run once a leaf's `.grad` has been updated.
AFTER_ACCUMULATING = -1


class GradNode:
    """One use of an op: where its inputs' gradients go, and what it saved."""

    __slots__ = ("edges", "hooks", "line", "number", "op", "saved", "several", "specs")
    # Where the user called the op. Only anomaly detection sets it.
    line: str

    def __init__(self, op: Any, edges: Sequence[Edge | None], specs: Sequence[Any]) -> None:
        self.op: Primitive = op
        self.edges = edges
        self.specs: Sequence[Spec] = specs
        # Nodes only point at nodes with lower numbers.
        self.number = next(sequence)
        self.several = False
        # A list of `Saved` and None, if there are any. None once backward has freed them.
        self.saved: Any = ()
        self.hooks: dict[object, tuple[int, Callable[[Tensor], Tensor | None]]] | None = None
        if observers:
            for observer in observers:
                observer(self)

    @property
    def next_functions(self) -> tuple[tuple[GradNode | None, int], ...]:
        """For each input, the node that gets its gradient, and as which of its outputs."""
        return tuple(edge or (None, 0) for edge in self.edges)

    @property
    def label(self) -> str:
        return self.op.label

    def name(self) -> str:
        return "".join(map(str.capitalize, self.label.split("_"))) + "Backward"

    def __repr__(self) -> str:
        return f"<{self.name()}>"


class AccumulateGrad(GradNode):
    """Where a gradient ends: in the `.grad` of a tensor, if that is still alive."""

    __slots__ = ("tensor",)
    label = "leaf"

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(None, (), (tensor._spec,))
        self.tensor = weakref.ref(tensor)

    @property
    def variable(self) -> Tensor | None:
        return self.tensor()

    def name(self) -> str:
        return "AccumulateGrad"


class Packing(NamedTuple):
    """In `mode.transforms`: what is to be kept in place of a saved tensor, and the way back."""

    pack: Callable[[Tensor], Any]
    unpack: Callable[[Any], Tensor]


class Saved:
    """A tensor's value and history as they were, whatever is written to it later."""

    __slots__ = ("node", "slot", "value")

    def __init__(self, tensor: Tensor, owner: GradNode) -> None:
        self.value: Any = snapshot(tensor)
        node = tensor._node if tensor._base is None else node_of(tensor)
        # An output has a slot but no node, since pointing at its owner would be a cycle.
        self.node = None if node is owner else node
        self.slot = -1 if node is None else tensor._slot
        if mode.transforms and owner is not None and mode.tape is None and not live_levels:
            self._pack()

    def _pack(self) -> None:
        if packings := [each for each in mode.transforms if type(each) is Packing]:
            with switched(grad_enabled=False):
                self.value = packings[-1].unpack, packings[-1].pack(self.value)
            self.__class__ = _Packed

    def unpack(self, owner: GradNode) -> Tensor:
        return self._with_history(self.value, owner)

    def _with_history(self, value: Tensor, owner: GradNode) -> Tensor:
        if self.slot < 0 or not mode.grad_enabled:
            return value
        tensor = wrap(value._cell, value._spec, value._offset)
        tensor._node, tensor._slot = self.node or owner, self.slot
        return tensor


class _Packed(Saved):
    __slots__ = ()

    def unpack(self, owner: GradNode) -> Tensor:
        unpack, packed = self.value
        require_tensor("unpack_hook", value := unpack(packed))
        return self._with_history(snapshot(value), owner)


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


def with_history(tensor: Tensor, edge: Edge | None) -> Tensor:
    alias = wrap(tensor._cell, tensor._spec, tensor._offset)
    if edge is not None:
        alias._node, alias._slot = edge
    return alias
