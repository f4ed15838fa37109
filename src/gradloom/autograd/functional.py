"""Derivatives of a function at given inputs: a tensor, or a tuple of them.

The results have history only with `create_graph=True`. With `strict=True`, an output that does not
depend on the inputs raises, and does not give zeros.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import switched
from gradloom.tensor.ops.creation import ones_like, zeros_like
from gradloom.tensor.ops.joining import stack
from gradloom.tensor.transforms.derivatives import Derivative, by_columns, by_rows
from gradloom.tensor.transforms.pytree import rebuilt

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

_Function = Callable[..., Any]
_STRATEGIES = ("reverse-mode", "forward-mode")


def _derivative(op: str, func: _Function, inputs: Any) -> Derivative:
    return Derivative(op, func, inputs if isinstance(inputs, tuple) else (inputs,))


def _nested_as(inputs: Any, results: Any) -> Any:
    return tuple(results) if isinstance(inputs, tuple) else results[0]


def _vector(op: str, v: Any, models: list[Tensor]) -> tuple[Any, ...]:
    if v is not None:
        return v if isinstance(v, tuple) else (v,)
    if len(models) != 1 or models[0].numel() != 1:
        raise ShapeError(f"{op}: expected a vector v, which may be left out only for one element")
    return (ones_like(models[0]),)


def _pull(at: Derivative, v: Any, strict: bool) -> list[Tensor]:
    vector = at.seeds("v", _vector(at.op, v, at.outputs), tuple(at.outputs))
    return at.pull(vector, retain=False, strict=strict)


def _push(at: Derivative, v: Any, strict: bool) -> list[Tensor]:
    """By differentiating backward, which is linear, so that a `Function` needs no `jvp`."""
    vector = at.seeds("v", _vector(at.op, v, at.inputs), tuple(at.inputs))
    zeros = tuple(zeros_like(y) if y.is_floating_point() else y.float() for y in at.outputs)
    transposed = Derivative(at.op, lambda *u: at.pull(u, retain=True, strict=strict), zeros)
    return transposed.pull(vector, retain=False, strict=strict)


def _gradient_of(op: str, func: _Function, strict: bool, values: list[Tensor]) -> _Function:
    """The function that gives the gradient as a tuple. It adds `func`'s value to `values`."""

    def gradient(*inputs: Tensor) -> tuple[Tensor, ...]:
        at = Derivative(op, func, inputs)
        if not isinstance(y := at.value, Tensor) or y.numel() != 1:
            got = f"shape {list(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise ShapeError(f"{op}: expected the function to return one element, got {got}")
        values.append(y)
        return tuple(_pull(at, None, strict))

    return gradient


def vjp(
    func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The outputs, and `v @ J` for their Jacobian `J`."""
    with switched(grad_enabled=create_graph):
        at = _derivative("vjp", func, inputs)
        return at.value, _nested_as(inputs, _pull(at, v, strict))


def jvp(
    func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The outputs, and `J @ v` for their Jacobian `J`. `gl.func.jvp` takes less work."""
    with switched(grad_enabled=create_graph):
        at = _derivative("jvp", func, inputs)
        return at.value, rebuilt(at.value, _push(at, v, strict))


def _row_by_row(at: Derivative, strict: bool) -> list[Any]:
    blocks = []
    for number, y in enumerate(at.outputs):
        rows = []
        for place in range(y.numel()):
            unit = y.new_zeros(y.numel())
            unit[place] = 1
            rows.append(at.pull([None] * number + [unit.view(y.shape)], True, strict))
        columns = [stack(each) for each in zip(*rows)] or [x.new_zeros(0) for x in at.inputs]
        blocks.append([each.view(y.shape + x.shape) for each, x in zip(columns, at.inputs)])
    return blocks


def _jacobian(
    op: str, func: _Function, inputs: Any, strict: bool, vectorize: bool, strategy: str
) -> Any:
    if strategy not in _STRATEGIES:
        raise ValueError(f"{op}: expected a strategy among {_STRATEGIES}, got {strategy!r}")
    if strict and (vectorize or strategy == "forward-mode"):
        raise ValueError(f"{op}: strict=True needs reverse mode and vectorize=False")
    at = _derivative(op, func, inputs)
    if strategy == "forward-mode":
        blocks = by_columns(at)
    else:
        blocks = by_rows(at) if vectorize else _row_by_row(at, strict)
    return rebuilt(at.value, [_nested_as(inputs, row) for row in blocks])


def jacobian(
    func: _Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """`result[i][j]` has the shape of output `i` followed by that of input `j`.

    It takes a backward pass for each element of the outputs. With `vectorize`, or with the strategy
    "forward-mode", it takes one batched pass.
    """
    with switched(grad_enabled=create_graph):
        return _jacobian("jacobian", func, inputs, strict, vectorize, strategy)


def hessian(
    func: _Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The `jacobian` of the gradient of `func`, which returns one element."""
    with switched(grad_enabled=create_graph):
        gradient = _gradient_of("hessian", func, strict, [])
        found = _jacobian("hessian", gradient, inputs, strict, vectorize, outer_jacobian_strategy)
        return _nested_as(inputs, found)


def _with_hessian(
    op: str, product: Any, func: _Function, inputs: Any, v: Any, create_graph: bool, strict: bool
) -> tuple[Any, Any]:
    values: list[Tensor] = []
    with switched(grad_enabled=create_graph):
        at = _derivative(op, _gradient_of(op, func, strict, values), inputs)
        value = values[0] if create_graph else values[0].detach()
        return value, _nested_as(inputs, product(at, v, strict))


def vhp(
    func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The output, of one element, and `v @ H` for its Hessian `H`."""
    return _with_hessian("vhp", _pull, func, inputs, v, create_graph, strict)


def hvp(
    func: _Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """The output, and `H @ v`. For a smooth function `vhp` gives the same with less work."""
    return _with_hessian("hvp", _push, func, inputs, v, create_graph, strict)
