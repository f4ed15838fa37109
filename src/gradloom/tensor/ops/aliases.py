"""PyTorch's second names for operations, most of them NumPy's."""

from __future__ import annotations

from gradloom.tensor.core import Tensor, method, require_tensor
from gradloom.tensor.ops import arithmetic, elementary, logic, views

__all__ = [
    "absolute", "arccos", "arcsin", "arctan", "arctan2", "greater", "greater_equal", "less",
    "less_equal", "moveaxis", "multiply", "negative", "newaxis", "not_equal", "ravel", "subtract",
    "swapaxes",
]  # fmt: skip

newaxis = None

absolute = method(arithmetic.abs, "absolute")
multiply = method(arithmetic.mul, "multiply")
negative = method(arithmetic.neg, "negative")
subtract = method(arithmetic.sub, "subtract")
arccos = method(elementary.acos, "arccos")
arcsin = method(elementary.asin, "arcsin")
arctan = method(elementary.atan, "arctan")
arctan2 = method(elementary.atan2, "arctan2")
greater = method(logic.gt, "greater")
greater_equal = method(logic.ge, "greater_equal")
less = method(logic.lt, "less")
less_equal = method(logic.le, "less_equal")
not_equal = method(logic.ne, "not_equal")
moveaxis = method(views.movedim, "moveaxis")
swapaxes = method(views.transpose, "swapaxes")
method(Tensor.dim, "ndimension")
method(Tensor.numel, "nelement")


@method
def ravel(input: Tensor) -> Tensor:
    """All elements, as a contiguous vector."""
    require_tensor("ravel", input)
    return input.contiguous().view(input.numel())
