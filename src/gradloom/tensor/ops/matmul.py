"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from gradloom.backends import cpu, cuda
from gradloom.graph.dtypes import bool_, float32
from gradloom.graph.spec import ShapeError, Spec, broadcast, broadcast_shapes, dense
from gradloom.kernels.matmul import lower_matmul
from gradloom.tensor.batching import aligned, first, is_shared, live_levels
from gradloom.tensor.compile.trace import guard
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor, wrap
from gradloom.tensor.dispatch import cell_of, launch, lock
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.mixed_precision import autocast_type
from gradloom.tensor.primitive import Grads, Needs, Primitive, record

__all__ = ["matmul"]

# Attention that is spelled in primitives gains from the fused op at these sizes.
_LEAST_QUERIES, _LEAST_KEYS, _MOST_FEATURES = 128, 256, 128


def _precision_of(switches: Any) -> str:
    """Turning `allow_tf32` off goes back to "highest", on every device."""
    return switches.matmul_precision if cuda.matmul.allow_tf32 else "highest"


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of matrix work, in the type that `gl.autocast` asks for. Float64 stays."""
    if mode.autocast is None:
        return tensors
    operands = []
    for x in tensors:
        if isinstance(x, Tensor) and (spec := x._spec).dtype.compute is float32:
            dtype = autocast_type(spec.device.type)
            x = x if dtype is None or dtype is spec.dtype else x.to(dtype)
        operands.append(x)
    return tuple(operands)


def _transposed(spec: Spec) -> Spec:
    (*batch, rows, columns), (*steps, down, across) = spec.shape, spec.strides
    return spec.viewed((*batch, columns, rows), (*steps, across, down))


def _is_column_major(spec: Spec) -> bool:
    return spec.strides[-2] == 1 and spec.strides[-1] > 1 and spec.shape[-2] > 1


class _Matmul(Primitive):
    """`a @ b + addend`. It transposes a factor itself, which spares the graph a view."""

    lowering = lower_matmul

    def __init__(
        self, label: str, a: Spec, b: Spec, addend: Spec | None, flip_a: bool, flip_b: bool
    ) -> None:
        self.label, self.flips = label, (flip_a, flip_b)
        left, right = _transposed(a) if flip_a else a, _transposed(b) if flip_b else b
        batch = broadcast_shapes(label, [left.shape[:-2], right.shape[:-2]])
        spec = dense(a.device, a.dtype, (*batch, left.shape[-2], right.shape[-1]))
        self.specs, self.column_major = (spec,), (_is_column_major(left), _is_column_major(right))
        self.has_precision = a.dtype is float32 and a.device.type == "cpu"
        (queries, keys), is_plain = a.shape[-2:], not (addend or flip_a or flip_b)
        self.may_end_attention = (
            (is_plain and batch == a.shape[:-2] == b.shape[:-2] != () and spec.numel > 0)
            and (queries >= _LEAST_QUERIES and keys >= _LEAST_KEYS)
            and b.shape[-1] <= _MOST_FEATURES
        )
        if batch:
            left, right = (broadcast(each, batch + each.shape[-2:]) for each in (left, right))
        # How the kernel sees each operand, unless that is as it is.
        seen = left, right, addend and broadcast(addend, spec.shape)
        self.seen = [None if new == old else new for new, old in zip(seen, (a, b, addend))]

    def apply(self, a: Tensor, b: Tensor, addend: Any) -> Tensor:
        if self.may_end_attention and (found := self._as_attention(a, b)) is not None:
            return found
        out = self.run(a, b, addend) if live_levels else self.forward(a, b, addend)
        return record(self, out, (a, b, addend)) if mode.grad_enabled else out

    def _as_attention(self, weights: Tensor, value: Tensor) -> Tensor | None:
        """A tape or a transform would have to know of both ways to the result."""
        if mode.graph is None or mode.tape is not None or mode.transforms or live_levels:
            return None
        # That module is built on this one.
        from gradloom.tensor.ops.layers.recognition import attention_in

        with lock:
            return attention_in(mode.graph, self, weights, value)

    def forward(self, a: Tensor, b: Tensor, addend: Any) -> Tensor:
        left, right, spread = self.seen
        if left is not None:
            a = wrap(cell_of(a), left, a._offset)
        if right is not None:
            b = wrap(cell_of(b), right, b._offset)
        if spread is not None:
            addend = wrap(cell_of(addend), spread, addend._offset)
        return launch(self.label, self.lowering, self._precision(), (a, b, addend), self.specs)[0]

    def _precision(self) -> tuple[str, ...]:
        if not self.has_precision or mode.exact_products:
            return ()
        guard(cpu, "the float32 matmul precision", _precision_of)
        return (_precision_of(cpu),)

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[0] if needs[1] else None, inputs[1] if needs[0] else None

    def _gradient(self, place: int, grad: Tensor, other: Tensor, multiply: Any) -> Tensor:
        """It is made in its operand's layout, so that a weight's needs no copy."""
        flip, by_columns = self.flips[1 - place], self.column_major[place]
        other = other.conj() if other._spec.dtype.is_complex else other
        if place == 0 and by_columns:
            found = multiply(self.backward_label, other, grad, None, flip, True)
        elif place == 0:
            found = multiply(self.backward_label, grad, other, None, False, not flip)
        elif by_columns:
            found = multiply(self.backward_label, grad, other, None, True, flip)
        else:
            found = multiply(self.backward_label, other, grad, None, not flip, False)
        return found if by_columns == self.flips[place] else found.mT

    def vjp(self, grad: Tensor, needs: Needs, a: Tensor, b: Tensor) -> Grads:
        return (
            self._gradient(0, grad, b, product) if needs[0] else None,
            self._gradient(1, grad, a, product) if needs[1] else None,
            grad,
        )

    def shared_vjp(self, place: int, grad: Tensor, gather: Any, *factors: Any) -> Tensor | None:
        def over_examples(label: str, a: Tensor, b: Tensor, _: None, *flips: bool) -> Tensor:
            a, b = (gather(x.mT if flip else x) for x, flip in zip((a, b), flips))
            return product(label, a.movedim(0, -2).flatten(-2), b.movedim(0, -3).flatten(-3, -2))

        return self._gradient(place, grad, factors[1 - place], over_examples) if place < 2 else None

    def jvp(self, tangents: Grads, a: Tensor, b: Tensor) -> Tensor:
        da, db, total = tangents
        for left, right in [(da, b)] * (da is not None) + [(a, db)] * (db is not None):
            total = product(self.label, left, right, total, *self.flips)
        return total

    def batch(self, a: Tensor, b: Tensor, addend: Any) -> Tensor:
        a, b = (x.mT if flip else x for x, flip in zip((a, b), self.flips))
        if (
            b.ndim == 3
            and is_shared(b)
            and is_shared(addend)
            and (addend is None or addend.ndim < 3)
        ):
            return _rows_times(self.label, a, first(b), None if addend is None else first(addend))
        rank = max(a.ndim, b.ndim) - 1
        addend = None if addend is None else aligned(addend, rank)
        return product(self.label, aligned(a, rank), aligned(b, rank), addend)


_matmul = lru_cache(maxsize=4096)(_Matmul)


def product(
    label: str,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    flip_a: bool = False,
    flip_b: bool = False,
) -> Tensor:
    """`a @ b + addend` in one kernel, for operands of at least two dimensions and one type.

    A factor that is to be flipped is transposed first.
    """
    spread = None if addend is None else addend._spec
    return _matmul(label, a._spec, b._spec, spread, flip_a, flip_b).apply(a, b, addend)


def check_factors(op: str, a: Tensor, b: Tensor, depth_axis: int) -> None:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        require_tensor(op, a, b)
    (_, dtype, left, _), (_, other_dtype, right, _) = a._spec, b._spec
    if dtype is not other_dtype or dtype is bool_:
        raise DTypeError(
            f"{op}: expected operands of one numeric type, got {a.dtype} and {b.dtype}"
        )
    if not left or not right or left[-1] != right[depth_axis if len(right) > 1 else 0]:
        raise ShapeError(
            f"{op}: expected equal inner sizes, got shapes {list(a.shape)} and {list(b.shape)}"
        )


def _rows_times(
    label: str, x: Tensor, matrix: Tensor, addend: Tensor | None = None, flip: bool = False
) -> Tensor:
    """All leading axes of `x` as the rows of one product."""
    if len(shape := x._spec.shape) == 2:
        return product(label, x, matrix, addend, False, flip)
    out = product(label, x.reshape(prod(shape[:-1]), shape[-1]), matrix, addend, False, flip)
    return out.view(*shape[:-1], out._spec.shape[1])


@method
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product over the last two dimensions, with the others broadcast."""
    if mode.autocast is not None:
        input, other = autocast(input, other)
    check_factors("matmul", input, other, -2)
    if (rank := len(other._spec.shape)) == 1:
        return _rows_times("matmul", input, other.unsqueeze(1)).squeeze(-1)
    if rank == 2:
        return _rows_times("matmul", input, other)
    if input.ndim == 1:
        return product("matmul", input.unsqueeze(0), other).squeeze(-2)
    return product("matmul", input, other)


method(matmul, "__matmul__")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for `input` of `[..., in]` and `weight` of `[out, in]`."""
    if mode.autocast is not None:
        input, weight, bias = autocast(input, weight, bias)
    check_factors("linear", input, weight, -1)
    _, dtype, shape, _ = weight._spec
    if len(shape) > 2:
        raise ShapeError(f"linear: expected a weight of [out, in], got {list(weight.shape)}")
    if bias is not None and not (isinstance(bias, Tensor) and bias._spec.dtype is dtype):
        require_tensor("linear", bias)
        raise DTypeError(f"linear: expected a bias of {weight.dtype}, got {bias.dtype}")
    if len(shape) == 1:
        return matmul(input, weight) if bias is None else matmul(input, weight) + bias
    if bias is not None and bias._spec.shape not in (shape[:1], (1,), ()):
        raise ShapeError(f"linear: expected a bias of [{len(weight)}], got {list(bias.shape)}")
    return _rows_times("linear", input, weight, bias, True)
