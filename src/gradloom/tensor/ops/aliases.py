"""PyTorch's second names for operations, most of them NumPy's."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from gradloom.graph.formats import contiguous_format
from gradloom.tensor.autograd.methods import detach
from gradloom.tensor.core import Tensor, method
from gradloom.tensor.ops import (
    arithmetic,
    arrangements,
    elementary,
    joining,
    logic,
    products,
    rearranging,
    views,
)

__all__ = [
    "absolute",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "as_strided_copy",
    "detach",
    "detach_copy",
    "diagonal_copy",
    "expand_copy",
    "fix",
    "ger",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "moveaxis",
    "multiply",
    "narrow_copy",
    "negative",
    "newaxis",
    "not_equal",
    "permute_copy",
    "ravel",
    "row_stack",
    "select_copy",
    "slice_copy",
    "split_copy",
    "split_with_sizes_copy",
    "squeeze_copy",
    "subtract",
    "swapaxes",
    "swapdims",
    "t_copy",
    "transpose_copy",
    "unbind_copy",
    "unfold_copy",
    "unsafe_chunk",
    "unsafe_split",
    "unsqueeze_copy",
    "view_copy",
]  # fmt: skip

Function = TypeVar("Function", bound=Callable[..., Any])
newaxis = None


def _also(function: Function, name: str) -> Function:
    """Attach `function` under `name` too, and its in-place form if it has one."""
    if written := getattr(Tensor, f"{function.__name__}_", None):
        method(written, f"{name}_")
    return method(function, name)


absolute = _also(arithmetic.abs, "absolute")
multiply = _also(arithmetic.mul, "multiply")
negative = _also(arithmetic.neg, "negative")
subtract = _also(arithmetic.sub, "subtract")
arccos = _also(elementary.acos, "arccos")
arccosh = _also(elementary.acosh, "arccosh")
arcsin = _also(elementary.asin, "arcsin")
arcsinh = _also(elementary.asinh, "arcsinh")
arctan = _also(elementary.atan, "arctan")
arctan2 = _also(elementary.atan2, "arctan2")
arctanh = _also(elementary.atanh, "arctanh")
fix = _also(elementary.trunc, "fix")
greater = _also(logic.gt, "greater")
greater_equal = _also(logic.ge, "greater_equal")
less = _also(logic.lt, "less")
less_equal = _also(logic.le, "less_equal")
not_equal = _also(logic.ne, "not_equal")
ger = _also(products.outer, "ger")
moveaxis = _also(views.movedim, "moveaxis")
unsafe_chunk = _also(joining.chunk, "unsafe_chunk")
unsafe_split = _also(joining.split, "unsafe_split")
row_stack = joining.vstack
swapaxes = swapdims = views.transpose
method(arrangements.split_with_sizes, "unsafe_split_with_sizes")
method(views.reshape, "resize")
method(views.reshape_as, "resize_as")
method(Tensor.dim, "ndimension")
method(Tensor.numel, "nelement")


@method
def ravel(input: Tensor) -> Tensor:
    """All elements, as a contiguous vector."""
    return input.contiguous().view(input.numel())


def _copying(view_of: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(view_of)
    def copy(*args: Any, **kwargs: Any) -> Any:
        if isinstance(found := view_of(*args, **kwargs), Tensor):
            return found.clone(memory_format=contiguous_format)
        return tuple(each.clone(memory_format=contiguous_format) for each in found)

    copy.__name__ = copy.__qualname__ = f"{view_of.__name__.strip('_')}_copy"
    copy.__doc__ = f"A contiguous copy of what `{view_of.__name__}` gives."
    return copy


def _slice(
    input: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return input.movedim(dim, 0)[start:end:step].movedim(0, dim)


as_strided_copy = _copying(rearranging.as_strided)
detach_copy = _copying(detach)
diagonal_copy = _copying(rearranging.diagonal)
expand_copy = _copying(views.expand)
narrow_copy = method(_copying(views.narrow))
permute_copy = _copying(views.permute)
select_copy = _copying(views.select)
slice_copy = _copying(_slice)
split_copy = _copying(joining.split)
split_with_sizes_copy = _copying(arrangements.split_with_sizes)
squeeze_copy = _copying(views.squeeze)
t_copy = _copying(views.t)
transpose_copy = _copying(views.transpose)
unbind_copy = _copying(joining.unbind)
unfold_copy = _copying(rearranging.unfold)
unsqueeze_copy = _copying(views.unsqueeze)
view_copy = _copying(views.view)
