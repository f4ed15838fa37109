"""The autograd side of `Tensor`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from gradloom.graph.spec import ShapeError
from gradloom.tensor.autograd import engine
from gradloom.tensor.autograd.graph import AFTER_ACCUMULATING, AccumulateGrad, GradNode, node_of
from gradloom.tensor.autograd.handles import RemovableHandle
from gradloom.tensor.batching import levels_of, require_room
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor, wrap
from gradloom.tensor.dispatch import cell_of
from gradloom.tensor.mode import mode


@method
def detach(input: Tensor) -> Tensor:
    """The same elements, shared, without history."""
    return wrap(cell_of(input), input._spec, input._offset)


@method
def detach_(self: Tensor) -> Tensor:
    """Drop this tensor's history, which makes it a leaf that does not require grad."""
    if not self.is_leaf:
        if mode.trace is not None:
            mode.trace.before_history_change(self)
        self._node = self._base = None
    return self.requires_grad_(False)


@method
def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Set whether backward gives this leaf a gradient, and return it."""
    cell_of(self)
    node = node_of(self)
    if node is None and requires_grad:
        if not self.dtype.is_inexact:
            raise DTypeError(f"requires_grad: expected a floating type, got {self.dtype}")
        # The same leaf again, so that its hooks survive a spell of being frozen.
        self._node = getattr(self, "_frozen_leaf", None) or AccumulateGrad(self)
        self._slot, self._base = 0, None
    elif node is not None and not requires_grad:
        if type(node) is not AccumulateGrad:
            raise RuntimeError("requires_grad: only a leaf's flag can change; use detach()")
        self._node, self._frozen_leaf = None, node
    return self


@method
def backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """Add this tensor's gradient to the `.grad` of each leaf that it depends on."""
    engine.backward(self, gradient, retain_graph, create_graph, inputs)


@method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook` with this tensor's gradient; what it returns, if anything, replaces that."""
    handle = RemovableHandle(hooks := _hooks_of("register_hook", self))
    hooks[handle.id] = self._slot, hook
    return handle


@method
def register_post_accumulate_grad_hook(
    self: Tensor, hook: Callable[[Tensor], None]
) -> RemovableHandle:
    """Call `hook` with this leaf each time that backward has updated its `.grad`."""
    if not self.is_leaf:
        raise RuntimeError("register_post_accumulate_grad_hook: expected a leaf tensor")
    handle = RemovableHandle(hooks := _hooks_of("register_post_accumulate_grad_hook", self))
    hooks[handle.id] = AFTER_ACCUMULATING, hook
    return handle


def _hooks_of(op: str, tensor: Tensor) -> dict[Any, Any]:
    if (node := node_of(tensor)) is None:
        raise RuntimeError(f"{op}: the tensor does not require grad")
    if mode.trace is not None and node.number < mode.trace.first_node:
        mode.trace.refuse(f"{op} changes a tensor from outside; call it outside")
    if node.hooks is None:
        node.hooks = {}
    return node.hooks


@method
def retain_grad(self: Tensor) -> None:
    """Let backward fill this tensor's `.grad` although it is no leaf."""
    if type(node_of(self)) is AccumulateGrad:
        return
    reference = weakref.ref(self)

    def keep(grad: Tensor) -> None:
        if (tensor := reference()) is not None:
            engine.accumulate(tensor, grad)

    hooks = _hooks_of("retain_grad", self)
    # After a write, the gradient to keep is that of the new value.
    getattr(self, "_retained_by", {}).pop(str(id(self)), None)
    hooks[str(id(self))], self._retained_by = (self._slot, keep), hooks


@method
def is_inference(self: Tensor) -> bool:
    """False: a tensor that was made in `inference_mode` is an ordinary one."""
    return False


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """From before tensors had gradients: `data.detach().requires_grad_(requires_grad)`."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        require_tensor("Variable", data)
        return data.detach().requires_grad_(requires_grad)


def _retains_grad(self: Tensor) -> bool:
    """Whether `retain_grad` has been called on this tensor, which is no leaf."""
    return hasattr(self, "_retained_by")


def _requires_grad(self: Tensor) -> bool:
    """Whether ops on this tensor are recorded for backward. Only a leaf's can be set."""
    cell_of(self)
    return node_of(self) is not None


def _grad_fn(self: Tensor) -> GradNode | None:
    """The node of the autograd graph that made this tensor, or None for a leaf."""
    node = node_of(self)
    return None if type(node) is AccumulateGrad else node


def _is_leaf(self: Tensor) -> bool:
    """Whether no recorded op made this tensor. Backward fills the `.grad` of leaves."""
    return _grad_fn(self) is None


def _grad(self: Tensor) -> Tensor | None:
    """The sum of the gradients that backward has left here, or None before the first."""
    if mode.trace is not None:
        mode.trace.before_grad_read(self)
    return self._grad


def _set_grad(self: Tensor, grad: Tensor | None) -> None:
    if grad is not None:
        require_tensor("grad", grad)
        require_room("grad", self, levels_of(grad))
        if grad._spec[:3] != self._spec[:3]:
            raise ShapeError(
                f"grad: expected {list(self.shape)} of {self.dtype} on {self.device}, "
                f"got {list(grad.shape)} of {grad.dtype} on {grad.device}"
            )
    if mode.trace is not None:
        mode.trace.before_grad_write(self)
    self._grad = grad


def _set_data(self: Tensor, data: Tensor) -> None:
    require_tensor("data", data)
    require_room("data", self, levels_of(data))
    if self._node is not None and not data.dtype.is_inexact:
        raise DTypeError(
            f"data: a tensor that requires grad needs a floating type, got {data.dtype}"
        )
    cell_of(self)
    self._cell, self._spec, self._offset, self._base = cell_of(data), data._spec, data._offset, None


method(property(_requires_grad, requires_grad_), "requires_grad")  # type: ignore[arg-type]
method(property(_grad, _set_grad, lambda self: _set_grad(self, None)), "grad")
method(property(detach, _set_data, doc="As `detach()`. Assigning swaps the elements."), "data")
method(property(_grad_fn), "grad_fn")
method(property(_is_leaf), "is_leaf")
method(property(_retains_grad), "retains_grad")
