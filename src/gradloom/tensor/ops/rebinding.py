"""In-place changes to what a tensor is a view of, and Python functions applied in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from gradloom.graph.formats import contiguous_format, laid_out, memory_format
from gradloom.graph.spec import ShapeError, Spec
from gradloom.tensor.autograd.graph import AccumulateGrad, node_of
from gradloom.tensor.batching import require_unbatched
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import DTypeError, Tensor, method, wrap
from gradloom.tensor.dispatch import cell_of, empty, lock, whole
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.creation import new_spec
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.ops.rearranging import as_strided
from gradloom.tensor.ops.views import integers, squeeze, t, transpose, unsqueeze
from gradloom.tensor.ops.writes import write

__all__: list[str] = []


def _before_rebinding(op: str, x: Tensor) -> None:
    cell_of(x)
    if mode.trace is not None and x._origin is not mode.graph.origin:  # type: ignore[union-attr]
        refuse_replay(f"{op} changes the shape of a tensor from outside; call it outside")


def _in_place_view(view_of: Callable[..., Tensor], *aliases: str) -> None:
    name = f"{view_of.__name__}_"

    @wraps(view_of)
    def become(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_leaf = type(node_of(self)) is AccumulateGrad
        if is_leaf and mode.grad_enabled:
            raise RuntimeError(
                f"{name}: cannot change a leaf that requires grad; do it under gl.no_grad()"
            )
        _before_rebinding(name, self)
        # Backward needs the change even if it is made under `no_grad`.
        enabled, mode.grad_enabled = mode.grad_enabled, not is_leaf
        try:
            view = view_of(self, *args, **kwargs)
        finally:
            mode.grad_enabled = enabled
        self._spec, self._offset = view._spec, view._offset
        if view._node is not None:
            self._node, self._slot = view._node, view._slot
        return self

    become.__name__ = become.__qualname__ = name
    become.__doc__ = f"Become what `{view_of.__name__}` gives."
    method(become, name, *aliases)


for _view_of in (as_strided, squeeze, t, unsqueeze):
    _in_place_view(_view_of)
_in_place_view(transpose, "swapaxes_", "swapdims_")


def _rebind(op: str, x: Tensor, source: Tensor, spec: Spec, offset: int) -> Tensor:
    """Make `x` a view of the cell of `source`, which grows if it has to."""
    require_unbatched(op, x, "a tensor cannot change its memory")
    _before_rebinding(op, x)
    with lock:
        cell = cell_of(source)
        if spec.span and offset + spec.span > (size := cell.buffer.size):
            _before_rebinding(op, source)
            grown = empty(spec.like((offset + spec.span,)))
            write(op, wrap(grown._cell, spec.like((size,))), whole(cell.buffer))
            cell.hold(grown._cell.buffer)
        x._cell, x._spec, x._offset, x._base = cell, spec, offset, None
    return x


@method
def resize_(self: Tensor, *sizes: Any, memory_format: memory_format | None = None) -> Tensor:
    """See the memory as a contiguous tensor of `sizes`. New elements are not initialised."""
    spec = new_spec("resize_", sizes, {}, self.dtype, self.device)
    if spec.shape == self._spec.shape and memory_format is None:
        return self
    if self.requires_grad:
        raise RuntimeError("resize_: cannot resize a tensor that requires grad")
    spec = laid_out("resize_", spec, memory_format or contiguous_format)
    return _rebind("resize_", self, self, spec, self._offset)


@method
def resize_as_(
    self: Tensor, the_template: Tensor, *, memory_format: memory_format | None = None
) -> Tensor:
    """`resize_(the_template.shape)`."""
    return resize_(self, the_template.shape, memory_format=memory_format)


@method
def set_(
    self: Tensor,
    source: Tensor | None = None,
    storage_offset: int = 0,
    size: Any = None,
    stride: Any = None,
) -> Tensor:
    """Share the elements of `source` from now on: as it has them, or in a shape and strides."""
    if self.requires_grad and mode.grad_enabled:
        raise RuntimeError("set_: cannot change a tensor that requires grad; use gl.no_grad()")
    source = empty(self._spec.like((0,))) if source is None else source
    if source._spec[:2] != self._spec[:2]:
        raise DTypeError(
            f"set_: expected {self.dtype} on {self.device}, got {source.dtype} on {source.device}"
        )
    if size is None:
        return _rebind("set_", self, source, source._spec, source._offset)
    spec = new_spec("set_", (size,), {}, self.dtype, self.device)
    strides = integers("set_", (stride,)) if stride else spec.strides
    if len(strides) != len(spec.shape) or min(storage_offset, 0, *strides) < 0:
        raise ShapeError(
            f"set_: expected a stride for each of {list(spec.shape)} and an offset, none negative, "
            f"got {list(strides)} and {storage_offset}"
        )
    offset = source._offset + storage_offset
    return _rebind("set_", self, source, spec.viewed(spec.shape, strides), offset)


@method
def is_set_to(self: Tensor, tensor: Tensor) -> bool:
    """Whether both are the same view of the same elements."""
    same_start = cell_of(self) is cell_of(tensor) and self._offset == tensor._offset
    return same_start and self._spec == tensor._spec


def _mapped(op: str, x: Tensor, function: Callable[..., Any], *others: Tensor) -> Tensor:
    if x.requires_grad or any(other.requires_grad for other in others):
        raise RuntimeError(f"{op}: expected tensors that do not require grad; use detach()")
    values = map(function, *(each.expand(x.shape).flatten().tolist() for each in (x, *others)))
    return write(op, x, tensor([*values], dtype=x.dtype, device=x.device).view(x.shape))


@method
def apply_(self: Tensor, callable: Callable[[Any], Any]) -> Tensor:
    """Replace each element with `callable` of it. This is a Python loop, and slow."""
    return _mapped("apply_", self, callable)


@method
def map_(self: Tensor, other: Tensor, callable: Callable[[Any, Any], Any]) -> Tensor:
    """As `apply_`, with the matching element of the broadcast `other` as a second argument."""
    return _mapped("map_", self, callable, other)


@method
def map2_(self: Tensor, x: Tensor, y: Tensor, callable: Callable[..., Any]) -> Tensor:
    """As `map_`, with two other tensors."""
    return _mapped("map2_", self, callable, x, y)
