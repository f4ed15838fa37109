"""Matrix products."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import bool_, float32
from gradloom.graph.spec import ShapeError, Spec, broadcast, broadcast_shapes, dense
from gradloom.kernels.matmul import lower_matmul
from gradloom.tensor.autograd.graph import record, tracks
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor, wrap
from gradloom.tensor.dispatch import cell_of, launch
from gradloom.tensor.mode import mode

__all__ = ["matmul"]


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The operands of matrix work, in the type that `gl.autocast` asks for. Float64 stays."""
    if (dtype := mode.autocast) is None:
        return tensors
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype.compute is float32 else x for x in tensors
    )


def _seen_as(x: Tensor, spec: Spec) -> Tensor:
    """An unrecorded view, for kernels."""
    return x if spec == x._spec else wrap(cell_of(x), spec, x._offset)


def _is_column_major(spec: Spec) -> bool:
    return spec.strides[-2] == 1 and spec.strides[-1] > 1 and spec.shape[-2] > 1


def product(label: str, a: Tensor, b: Tensor, addend: Tensor | None = None) -> Tensor:
    """`a @ b + addend` in one kernel, for operands of at least two dimensions and one type."""
    left, right = a._spec, b._spec
    batch = left.shape[:-2]
    if batch != right.shape[:-2]:
        batch = broadcast_shapes(label, [batch, right.shape[:-2]])
    spec = dense(left.device, left.dtype, (*batch, left.shape[-2], right.shape[-1]))
    operands = (
        _seen_as(a, broadcast(left, batch + left.shape[-2:])) if batch else a,
        _seen_as(b, broadcast(right, batch + right.shape[-2:])) if batch else b,
        None if addend is None else _seen_as(addend, broadcast(addend._spec, spec.shape)),
    )
    (out,) = launch(label, lower_matmul, (), operands, (spec,))
    if not tracks(a, b, addend):
        return out
    name = label if label.endswith("backward") else f"{label}_backward"

    def rule(grad: Tensor, needs: tuple[bool, ...], a: Tensor, b: Tensor) -> list[Any]:
        # Each gradient is made in its operand's layout, so that a weight's needs no copy.
        da = db = None
        if needs[0]:
            da = (
                product(name, b, grad.mT).mT
                if _is_column_major(left)
                else product(name, grad, b.mT)
            )
        if needs[1]:
            db = (
                product(name, grad.mT, a).mT
                if _is_column_major(right)
                else product(name, a.mT, grad)
            )
        return [da, db, grad]

    saved = a if tracks(b) else None, b if tracks(a) else None
    return record(label, out, (a, b, addend), rule, saved)


def check_factors(op: str, a: Tensor, b: Tensor, depth_axis: int) -> None:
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


def _rows_times(label: str, x: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
    """All leading axes of `x` as the rows of one product."""
    if x.ndim == 2:
        return product(label, x, matrix, addend)
    leading = x.shape[:-1]
    rows = x.reshape(leading.numel(), x._spec.shape[-1])
    return product(label, rows, matrix, addend).view(*leading, matrix._spec.shape[1])


@method
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product over the last two dimensions, with the others broadcast."""
    input, other = autocast(input, other)
    check_factors("matmul", input, other, -2)
    if other.ndim == 1:
        return _rows_times("matmul", input, other.unsqueeze(1)).squeeze(-1)
    if other.ndim == 2:
        return _rows_times("matmul", input, other)
    if input.ndim == 1:
        return product("matmul", input.unsqueeze(0), other).squeeze(-2)
    return product("matmul", input, other)


method(matmul, "__matmul__")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for `input` of `[..., in]` and `weight` of `[out, in]`."""
    input, weight, bias = autocast(input, weight, bias)
    check_factors("linear", input, weight, -1)
    if weight.ndim > 2:
        raise ShapeError(f"linear: expected a weight of [out, in], got {list(weight.shape)}")
    if bias is not None and getattr(bias, "dtype", None) is not weight.dtype:
        require_tensor("linear", bias)
        raise DTypeError(f"linear: expected a bias of {weight.dtype}, got {bias.dtype}")
    if weight.ndim == 1:
        return matmul(input, weight) if bias is None else matmul(input, weight) + bias
    if bias is not None and bias._spec.shape not in (weight._spec.shape[:1], (1,), ()):
        raise ShapeError(f"linear: expected a bias of [{len(weight)}], got {list(bias.shape)}")
    return _rows_times("linear", input, weight.mT, bias)
