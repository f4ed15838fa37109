"""What the fused layers share: unrecorded views and formulas, and checks."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.expr import Expr, argument
from gradloom.graph.scalar import cast
from gradloom.graph.spec import Shape, Spec, reshaped
from gradloom.tensor.core import DTypeError, Tensor, require_tensor, wrap
from gradloom.tensor.dispatch import cell_of
from gradloom.tensor.ops.pointwise import run_formula


def require_floats(op: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            require_tensor(op, tensor)
            if not tensor._spec.dtype.is_floating_point:
                raise DTypeError(f"{op}: expected {name} of a floating type, got {tensor.dtype}")


def shaped(x: Any, shape: Shape) -> Any:
    """An unrecorded view of `x`, or None, with axes split or with axes of size 1 added."""
    if x is None or x._spec.shape == shape:
        return x
    spec = reshaped(x._spec, shape)
    assert spec is not None
    return wrap(cell_of(x), spec, x._offset)


def mapped(label: str, formula: Callable[..., Any], spec: Spec, *operands: Tensor | None) -> Tensor:
    """`formula` of the broadcast operands, unrecorded. It is given None for those that are None."""
    traced = _traced(formula, spec.dtype, *[x is not None for x in operands])
    return run_formula(label, traced, spec, [x for x in operands if x is not None])


@lru_cache
def _traced(formula: Callable[..., Any], dtype: DType, *given: bool) -> Expr:
    arguments = [argument(sum(given[:n])) if here else None for n, here in enumerate(given)]
    return cast(formula(*arguments), dtype)
