"""`_foreach_add` and its kin: one op for each tensor of a list.

They are plain loops. Deferred and compiled, the compiler fuses what follows what.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, kind_of, require_tensor

__all__: list[str] = []

_WITH_IN_PLACE = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt
    sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
# PyTorch's keywords for the operands, in their order.
_OPERANDS = (
    "self other tensor1 tensor2 tensors1 mat2 src exponent weight weights scalar scalars value"
)


def _rows(op: str, columns: list[Any]) -> list[list[Any]]:
    """The operands of each call. What is no list goes to all of them."""
    lengths = [len(each) for each in columns if isinstance(each, list | tuple)]
    if not lengths:
        raise TypeError(
            f"{op}: expected a list of tensors, got {kind_of(next(iter(columns), None))}"
        )
    if not lengths[0] or len(set(lengths)) > 1:
        raise ShapeError(f"{op}: expected lists of one length, at least 1, got {lengths}")
    return [
        [each[n] if isinstance(each, list | tuple) else each for each in columns]
        for n in range(lengths[0])
    ]


def _for_each(name: str, function: Callable[..., Tensor] | None = None) -> None:
    op, is_scaled = f"_foreach_{name}", name.startswith("addc")

    def call(*args: Any, **options: Any) -> Any:
        columns = [*args, *(options.pop(key) for key in _OPERANDS.split() if key in options)]
        if is_scaled and isinstance(factors := columns[-1], Tensor) and factors.ndim:
            columns[-1] = factors.tolist()
        results, rows = [], _rows(op, columns)
        require_tensor(op, *(row[0] for row in rows if function is not _power))
        for row in rows:
            if is_scaled and len(row) > 3:
                options["value"] = row.pop()
            found = (
                function(*row, **options)
                if function
                else getattr(row[0], name)(*row[1:], **options)
            )
            results.append(found)
        return columns[0] if name.endswith("_") else tuple(results)

    call.__name__ = call.__qualname__ = op
    call.__doc__ = f"`{name}` for each tensor of a list. Other lists give an operand for each."
    globals()[op] = call
    __all__.append(op)


def _power(base: Any, exponent: Any) -> Tensor:
    return base**exponent


def _norm(x: Tensor, ord: float = 2, dtype: DType | None = None) -> Tensor:
    return x.norm(ord, dtype=dtype)


def _sum_of_powers(x: Tensor, ord: float = 2, dtype: DType | None = None) -> Tensor:
    x = x.to(dtype=dtype).abs()
    return (x.to(x.dtype.compute) ** ord).sum().to(x.dtype)


for _name in _WITH_IN_PLACE.split():
    _for_each(_name, _power if _name == "pow" else None)
    _for_each(f"{_name}_")
for _name in ("clone", "copy_", "max", "mm", "zero_"):
    _for_each(_name)
_for_each("norm", _norm)
_for_each("powsum", _sum_of_powers)
