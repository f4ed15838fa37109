"""Copies and writes, and the history that a write leaves in every alias of its target."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

from gradloom.graph.device import CPU
from gradloom.graph.dtypes import DType, can_cast, int64
from gradloom.graph.expr import Expr, argument
from gradloom.graph.formats import laid_out, memory_format
from gradloom.graph.scalar import cast
from gradloom.graph.spec import ShapeError, Spec, broadcast_shapes, dense_size
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor.autograd.graph import AccumulateGrad, node_of, tracks
from gradloom.tensor.batching import (
    aligned,
    exposed,
    hidden,
    levels_of,
    live_levels,
    require_room,
    stacked,
)
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor, wrap
from gradloom.tensor.dispatch import (
    COPY,
    cell_of,
    constant,
    launch,
    lock,
    overwrite,
    positions,
    snapshot,
    update,
)
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.ops.pointwise import Map, apply_formula, as_number
from gradloom.tensor.pairs import as_pairs
from gradloom.tensor.primitive import Grads, Hide, IdentityOp, Needs, Primitive, record

__all__ = ["clone"]

# The `_slot` of a view that `no_grad` has cut off from the history of its base.
_CUT_OFF = -1


def filled(spec: Spec, number: Any, *models: Tensor) -> Tensor:
    """Inside `vmap` it has a value for each example if any of `models` has."""
    levels = levels_of(*models) if live_levels else ()
    for level in levels:
        spec = stacked(spec, level.size)
    (out,) = launch("fill", lower_map, COPY, [constant(number, spec.dtype, spec.device)], [spec])
    for level in reversed(levels):
        out = hidden(out, level)
    return out


def batched_as(x: Tensor, *models: Tensor) -> Tensor:
    """`x`, or a copy with a value for each example of `models`, so that it can take theirs."""
    if not live_levels or levels_of(x, *models) == levels_of(x):
        return x
    return write("copy", filled(x._spec.packed(), 0, x, *models), x)


@lru_cache
def cast_to(dtype: DType) -> Expr:
    return cast(argument(0), dtype)


def _fills_buffer(tensor: Tensor) -> bool:
    return not tensor._offset and dense_size(tensor._spec) == cell_of(tensor).buffer.size


@lru_cache(maxsize=4096)
def _same_layout(a: Spec, b: Spec) -> bool:
    if a[:3] != b[:3]:
        return False
    return a == b or all(x == y or size == 1 for x, y, size in zip(a.strides, b.strides, a.shape))


def converted(label: str, x: Tensor, spec: Spec) -> Tensor:
    """A copy of `x` with the type and layout of the dense `spec`."""
    if _same_layout(x._spec, spec) and _fills_buffer(x):
        copy = snapshot(x)
        copy._spec = spec
        return record(IdentityOp(label), copy, (x,), ()) if mode.grad_enabled else copy
    return apply_formula(label, cast_to(spec.dtype), spec, [x])


_packed = lru_cache(maxsize=4096)(Spec.packed)


@lru_cache(maxsize=4096)
def retyping(spec: Spec, dtype: DType) -> Map:
    """The op that gives a tensor another type, and keeps the order of its axes in memory."""
    return Map("to", cast_to(dtype), spec.packed(dtype), spec)


def arranged_like(x: Tensor, model: Tensor) -> Tensor:
    """A copy of `x` whose axes lie in memory as those of `model` do."""
    return converted("copy", x, _packed(model._spec))


@method
def clone(input: Tensor, *, memory_format: memory_format | None = None) -> Tensor:
    """An independent tensor with the same elements. It is copied when either is first written."""
    return converted("clone", input, laid_out("clone", input._spec, memory_format))


def make_view(x: Tensor, spec: Spec, offset: int, kind: type[Tensor] = Tensor) -> Tensor:
    """An alias of `x` that follows later writes to it, in values and in history."""
    view = wrap(cell_of(x), spec, offset, kind)
    base = x if x._base is None else x._base
    if mode.grad_enabled or base._node is None:
        view._base, view._base_node = base, base._node
    else:
        view._slot = _CUT_OFF
    return view


class ViewOp(Primitive):
    """An alias that has `spec` and starts `shift` elements later. A batch just stays hidden."""

    spec: Spec
    shift = 0

    def apply(self, x: Tensor) -> Tensor:
        view = make_view(x, self.spec, x._offset + self.shift)
        if x._node is not None or x._base is not None:
            record(self, view, (x,), ())
        return view


def _placement(view: Tensor, base: Tensor) -> tuple[Spec, Spec, int]:
    """The specs of `base` and `view`, and how far in that starts. If one is complex, as pairs."""
    if view._spec.dtype is not base._spec.dtype:
        view, base = (as_pairs(x) if x.dtype.is_complex else x for x in (view, base))
    return base._spec, view._spec, view._offset - base._offset


def _placed(op: Primitive, output: Tensor, *inputs: Tensor) -> Primitive:
    """`op`, which was made from a `_placement`, for these tensors themselves."""
    flags = [x._spec.dtype.is_complex for x in (output, *inputs)]
    return op if len(set(flags)) == 1 else output._over_pairs(op, *flags)


def base_of(view: Tensor) -> Tensor | None:
    """The base of `view`, unless an assignment to the base's `.data` has parted the two."""
    if (base := view._base) is not None and view._spec.span:
        outer, inner, shift = _placement(view, base)
        if not 0 <= shift <= outer.span - inner.span or base._cell is not view._cell:
            view._base = None
    return view._base


class _StridedView(ViewOp):
    label = "as_strided"

    def __init__(self, outer: Spec, inner: Spec, shift: int) -> None:
        self.outer, self.spec, self.shift = outer, outer.viewed(inner.shape, inner.strides), shift

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        inner, frame = self.spec, _frame(self.outer, grad)
        if inner.overlaps_itself:
            offsets = positions(inner.device, inner.shape, inner.strides)
            ids = apply_formula("offsets", cast_to(int64), inner.like(dtype=int64), [offsets])
            frame = frame.index_add(0, ids.flatten() + self.shift, grad.flatten())
        else:
            write(self.label, window(frame, inner, self.shift), grad)
        return [window(frame, self.outer, 0)]

    def jvp(self, tangents: Grads) -> Tensor:
        return window(_framed(self.label, self.outer, tangents[0]), self.spec, self.shift)


def window(x: Tensor, spec: Spec, shift: int) -> Tensor:
    """The view of `x` that has `spec`'s shape and strides and starts `shift` elements in."""
    return _StridedView(x._spec, spec, shift).apply(x)


def _frame(spec: Spec, like: Tensor, *others: Tensor) -> Tensor:
    """Flat zeros with room for `spec`, in the type of `like`."""
    return filled(like._spec.like((spec.span,)), 0, like, *others)


def _framed(op: str, spec: Spec, x: Tensor, *others: Tensor) -> Tensor:
    """A frame in which `x` lies as `spec` says."""
    frame = _frame(spec, x, *others)
    write(op, window(frame, spec, 0), x)
    return frame


@method
def _follow_base(view: Tensor) -> None:
    """The base has a new history, so the view's own starts there again."""
    if (base := base_of(view)) is None:
        return
    view._node, view._base_node = None, base._node
    with switched(grad_enabled=True):
        record(_placed(_StridedView(*_placement(view, base)), view, base), view, (base,))
    _keep_retaining(view)


def _keep_retaining(tensor: Tensor) -> None:
    if hasattr(tensor, "_retained_by") and tensor._node is not None:
        tensor.retain_grad()


class Overwrite(Primitive):
    """The history of a write to all of a tensor. The inputs are that tensor and the value."""

    def __init__(self, label: str, derived: bool) -> None:
        self.label, self.derived = label, derived

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [filled(grad._spec.like(), 0) if needs[0] and not self.derived else None, grad]

    def jvp(self, tangents: Grads) -> Any:
        return tangents[1]


class _WriteToView(Primitive):
    """The history of a write through a view. The inputs are its base and the value."""

    def __init__(self, label: str, outer: Spec, inner: Spec, shift: int) -> None:
        self.label, self.outer, self.inner, self.shift = label, outer, inner, shift

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        frame = _framed(self.label, self.outer, grad)
        written = clone(window(frame, self.inner, self.shift)) if needs[1] else None
        if needs[0]:
            fill_(window(frame, self.inner, self.shift), 0)
        return [window(frame, self.outer, 0), written]

    def jvp(self, tangents: Grads) -> Tensor:
        zero = constant(0, self.outer.dtype, self.outer.device)
        old, new = (zero if each is None else each for each in tangents)
        frame = _framed(self.label, self.outer, old, new)
        write(self.label, window(frame, self.inner, self.shift), new)
        return window(frame, self.outer, 0)


def _is_leaf(x: Tensor) -> bool:
    """Whether `x` is a leaf that requires grad, or the alias that `vmap` has made of one."""
    if (node := node_of(x)) is not None and type(node.op) is Hide:
        while node is not None and isinstance(node.op, Hide | ViewOp):
            node = node.edges[0][0]  # type: ignore[index]
    return type(node) is AccumulateGrad


def record_write(op: str, target: Tensor, value: Tensor, derived: bool) -> None:
    """Give `target` and its aliases the history that `write` would, and store nothing."""
    if (base := base_of(target)) is None:
        base = target
    if getattr(base, "_slot", 0) == _CUT_OFF:
        raise RuntimeError(
            f"{op}: cannot record a write to a view that was made under gl.no_grad(); "
            "make the view and the write in the same mode"
        )
    if _is_leaf(base):
        raise RuntimeError(
            f"{op}: cannot write to a leaf that requires grad, or to a view of one; "
            "do it under gl.no_grad()"
        )
    if mode.trace is not None:
        mode.trace.before_history_change(base)
    if not base._spec.is_dense and base._spec.overlaps_itself:
        raise RuntimeError(f"{op}: cannot record a write to part of a tensor that overlaps itself")
    if base is target:
        record(Overwrite(op, derived), base, (base, value))
    else:
        history = _placed(_WriteToView(op, *_placement(target, base)), base, base, target)
        record(history, base, (base, value))
    _keep_retaining(base)


def write(op: str, target: Tensor, value: Tensor, derived: bool = False) -> Tensor:
    """Store `value`, broadcast and converted, in `target`. A `derived` one was made from it."""
    spec = target._spec
    if value._spec.device is CPU and spec.device is not CPU and not value._spec.shape:
        value = value.to(spec.device, spec.dtype)
    if value._spec.shape != spec.shape and (
        broadcast_shapes(op, [spec.shape, value._spec.shape]) != spec.shape
    ):
        raise ShapeError(
            f"{op}: expected a value that broadcasts to {list(spec.shape)}, got {list(value.shape)}"
        )
    if not spec.is_dense and spec.overlaps_itself:
        raise RuntimeError(f"{op}: the target has elements that share memory; clone() it first")
    if levels := levels_of(target, value) if live_levels else ():
        require_room(op, target, levels)
    if spec.dtype.is_inexact and tracks(target, value):
        if value._spec.dtype.is_complex != spec.dtype.is_complex:
            value = value.to(spec.dtype)
        record_write(op, target, value, derived)
    if levels:
        write(op, exposed(target, levels[0]), aligned(exposed(value, levels[0]), len(spec.shape)))
        return target
    if not _fills_buffer(target):
        if 0 not in spec.shape:
            update(op, lower_map, (cast_to(spec.dtype),), [value], [target])
        return target
    # The whole cell changes, so it can simply hold another buffer.
    if not (_same_layout(value._spec, spec) and _fills_buffer(value)):
        (value,) = launch(op, lower_map, (cast_to(spec.dtype),), [value], [spec])
    overwrite(op, target, value)
    return target


@method
def copy_(self: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    """Overwrite the elements with `src`, broadcast and brought to this type and device."""
    if not isinstance(src, Tensor):
        return fill_(self, src)
    if src.device is not self.device:
        src = src.to(self.device, self.dtype)
    return write("copy_", self, src)


@method
def fill_(self: Tensor, value: Any) -> Tensor:
    """Set every element to `value`, a number or a 0-d tensor."""
    if not isinstance(value, Tensor):
        value = constant(as_number("fill_", value), self.dtype, self.device)
    elif value.ndim:
        raise ShapeError(f"fill_: expected a number or a 0-d tensor, got shape {list(value.shape)}")
    return write("fill_", self, value)


@method
def zero_(self: Tensor) -> Tensor:
    """Set every element to 0."""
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
            if new is not old and not can_cast(new, old):
                raise DTypeError(f"{name}: a result of {new} cannot be stored in {old}")
            return write(name, self, result, derived=True)

    written.__name__ = written.__qualname__ = name
    written.__doc__ = f"In place: {function.__doc__}"
    return method(written, name, *names)
