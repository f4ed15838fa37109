"""Copies and writes, and the history that a write leaves in every alias of its target."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from gradloom.graph.dtypes import int64
from gradloom.graph.expr import argument
from gradloom.graph.formats import laid_out, memory_format
from gradloom.graph.scalar import cast
from gradloom.graph.spec import ShapeError, Spec, broadcast_shapes
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor.autograd.graph import Leaf, node_of, record, tracks
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor, wrap
from gradloom.tensor.dispatch import (
    COPY,
    cell_of,
    constant,
    launch,
    lock,
    positions,
    snapshot,
    update,
)
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.ops.pointwise import apply_formula, as_number

__all__ = ["clone"]

# The `_slot` of a view that `no_grad` has cut off from the history of its base.
_CUT_OFF = -1


def filled(spec: Spec, number: Any) -> Tensor:
    return launch("fill", lower_map, COPY, [constant(number, spec.dtype, spec.device)], [spec])[0]


def _fills_buffer(tensor: Tensor) -> bool:
    spec = tensor._spec
    return not tensor._offset and spec.numel == cell_of(tensor).buffer.size and spec.is_dense


def _same_layout(a: Spec, b: Spec) -> bool:
    if a[:3] != b[:3]:
        return False
    return a == b or all(x == y or size == 1 for x, y, size in zip(a.strides, b.strides, a.shape))


def converted(label: str, x: Tensor, spec: Spec) -> Tensor:
    """A copy of `x` with the type and layout of the dense `spec`."""
    if _same_layout(x._spec, spec) and _fills_buffer(x):
        copy = snapshot(x)
        copy._spec = spec
        return record(label, copy, [x], lambda grad, needs: [grad])
    return apply_formula(label, cast(argument(0), spec.dtype), spec, [x])


def arranged_like(x: Tensor, model: Tensor) -> Tensor:
    """A copy of `x` whose axes lie in memory as those of `model` do."""
    return converted("copy", x, model._spec.packed())


@method
def clone(input: Tensor, *, memory_format: memory_format | None = None) -> Tensor:
    """An independent tensor with the same elements. It is copied when either is first written."""
    return converted("clone", input, laid_out("clone", input._spec, memory_format))


def make_view(x: Tensor, spec: Spec, offset: int) -> Tensor:
    """An alias of `x` that follows later writes to it, in values and in history."""
    view = wrap(cell_of(x), spec, offset)
    base = x if x._base is None else x._base
    if mode.grad_enabled or base._node is None:
        view._base, view._base_node = base, base._node
    else:
        view._slot = _CUT_OFF
    return view


def _base_of(view: Tensor) -> Tensor | None:
    """The base of `view`, unless an assignment to the base's `.data` has parted the two."""
    if (base := view._base) is not None and (span := view._spec.span):
        within = 0 <= view._offset - base._offset <= base._spec.span - span
        # In a trace, a view of a captured tensor is on the cell that stands in for the base's.
        if not within or (base._cell is not view._cell and cell_of(base) is not cell_of(view)):
            view._base = None
    return view._base


def window(x: Tensor, spec: Spec, shift: int) -> Tensor:
    """The view of `x` that has `spec`'s shape and strides and starts `shift` elements in."""
    view = make_view(x, x._spec.viewed(spec.shape, spec.strides), x._offset + shift)
    return _record_window(view, x, shift)


def _frame(spec: Spec, like: Tensor) -> Tensor:
    """Flat zeros with room for `spec`, in the type of `like`."""
    return filled(like._spec.like((spec.span,)), 0)


def _record_window(view: Tensor, base: Tensor, shift: int) -> Tensor:
    inner, outer = view._spec, base._spec

    def rule(grad: Tensor, needs: Any) -> list[Tensor]:
        frame = _frame(outer, grad)
        if inner.overlaps_itself:
            offsets = positions(inner.device, inner.shape, inner.strides)
            ids = apply_formula(
                "offsets", cast(argument(0), int64), inner.like(dtype=int64), [offsets]
            )
            frame = frame.index_add(0, ids.flatten() + shift, grad.flatten())
        else:
            write("as_strided", window(frame, inner, shift), grad)
        return [window(frame, outer, 0)]

    return record("as_strided", view, [base], rule)


@method
def _follow_base(view: Tensor) -> None:
    """The base has a new history, so the view's own starts there again."""
    if (base := _base_of(view)) is None:
        return
    view._node, view._base_node = None, base._node
    with switched(grad_enabled=True):
        _record_window(view, base, view._offset - base._offset)
    _keep_retaining(view)


def _keep_retaining(tensor: Tensor) -> None:
    if hasattr(tensor, "_retained_by") and tensor._node is not None:
        tensor.retain_grad()


def _record_write(op: str, target: Tensor, value: Tensor, derived: bool) -> None:
    if (base := _base_of(target)) is None:
        base = target
    if getattr(base, "_slot", 0) == _CUT_OFF:
        raise RuntimeError(
            f"{op}: cannot record a write to a view that was made under gl.no_grad(); "
            "make the view and the write in the same mode"
        )
    if type(node_of(base)) is Leaf:
        raise RuntimeError(
            f"{op}: cannot write to a leaf that requires grad, or to a view of one; "
            "do it under gl.no_grad()"
        )
    if mode.trace is not None:
        mode.trace.before_history_change(base)
    if base._spec.overlaps_itself:
        raise RuntimeError(f"{op}: cannot record a write to part of a tensor that overlaps itself")
    inner, outer, shift = target._spec, base._spec, target._offset - base._offset

    def whole(grad: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
        return [filled(grad._spec.like(), 0) if needs[0] and not derived else None, grad]

    def part(grad: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
        frame = _frame(outer, grad)
        write(op, window(frame, outer, 0), grad)
        written = clone(window(frame, inner, shift)) if needs[1] else None
        if needs[0]:
            fill_(window(frame, inner, shift), 0)
        return [window(frame, outer, 0), written]

    record(op, base, [base, value], whole if base is target else part)
    _keep_retaining(base)


def write(op: str, target: Tensor, value: Tensor, derived: bool = False) -> Tensor:
    """Store `value`, broadcast and converted, in `target`. A `derived` one was made from it."""
    spec = target._spec
    if value._spec.shape != spec.shape and (
        broadcast_shapes(op, [spec.shape, value._spec.shape]) != spec.shape
    ):
        raise ShapeError(
            f"{op}: expected a value that broadcasts to {list(spec.shape)}, got {list(value.shape)}"
        )
    if not spec.is_dense and spec.overlaps_itself:
        raise RuntimeError(f"{op}: the target has elements that share memory; clone() it first")
    if spec.dtype.is_floating_point and tracks(target, value):
        _record_write(op, target, value, derived)
    if not _fills_buffer(target):
        if 0 not in spec.shape:
            update(op, lower_map, (cast(argument(0), spec.dtype),), [value], [target])
        return target
    # The whole cell changes, so it can simply hold another buffer.
    if not (_same_layout(value._spec, spec) and _fills_buffer(value)):
        (value,) = launch(op, lower_map, (cast(argument(0), spec.dtype),), [value], [spec])
    with lock:
        cell_of(target).hold(cell_of(value).buffer)
    return target


@method
def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(src, Tensor):
        return fill_(self, src)
    if src.device is not self.device:
        src = src.to(self.device, self.dtype)
    return write("copy_", self, src)


@method
def fill_(self: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = constant(as_number("fill_", value), self.dtype, self.device)
    elif value.ndim:
        raise ShapeError(f"fill_: expected a number or a 0-d tensor, got shape {list(value.shape)}")
    return write("fill_", self, value)


@method
def zero_(self: Tensor) -> Tensor:
    return fill_(self, 0)


def in_place(function: Callable[..., Tensor], *names: str) -> Callable[..., Tensor]:
    """Attach `function`'s in-place form as the method `name_`, and under `names`."""
    name = f"{function.__name__}_"

    @wraps(function)
    def written(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        require_tensor(name, self)
        with lock:
            result = function(self, *args, **kwargs)
            new, old = result.dtype, self.dtype
            if (new.kind, old.kind) in (("float", "int"), ("float", "bool"), ("int", "bool")):
                raise DTypeError(f"{name}: a result of {new} cannot be stored in {old}")
            return write(name, self, result, derived=True)

    written.__name__ = name
    return method(written, name, *names)
