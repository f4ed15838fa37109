"""Turns a formula into a function, a method, an in-place method and a Python operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from gradloom.tensor.core import Tensor, method
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.writes import in_place
from gradloom.tensor.overriding import hand_over, overriders

NUMERIC = ("int", "float")
_OPERANDS = (Tensor, int, float, complex, np.generic)
Op = TypeVar("Op", bound=Callable[..., Tensor])


class UnaryFunction(Protocol):
    __name__: str

    def __call__(self, input: Tensor) -> Tensor: ...


class BinaryFunction(Protocol):
    __name__: str

    def __call__(self, input: Any, other: Any) -> Tensor: ...


def published(function: Op, *aliases: str) -> Op:
    """Attach `function` as a method and as an in-place method, under `aliases` too."""
    method(function, function.__name__, *aliases)
    in_place(function, *(f"{alias}_" for alias in aliases))
    return function


def _named(function: Op, name: str, doc: str) -> Op:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return published(function)


def unary(name: str, formula: Any, doc: str, *args: Any, **options: Any) -> UnaryFunction:
    """A published function of one tensor. Further arguments are those of `Elementwise`."""
    op = Elementwise(name, formula, *args, **options)

    def function(input: Tensor) -> Tensor:
        if isinstance(input, Tensor):
            return op.prepared(input._spec)[0].apply(input)
        return op(input)

    return _named(function, name, doc)


def binary(name: str, formula: Any, doc: str, *args: Any, **options: Any) -> BinaryFunction:
    """As `unary`, for two operands, of which one may be a number."""
    op = Elementwise(name, formula, *args, **options)

    def function(input: Any, other: Any) -> Tensor:
        return op.binary(input, other)

    return _named(function, name, doc)


def as_operator(
    name: str, function: Callable[..., Tensor], reflects: bool = True, plain: Any = None
) -> None:
    """Attach `__name__` and, if it `reflects`, `__rname__` and `__iname__`.

    `plain` is the `Elementwise` that `function` is for two tensors, to go there directly.
    """

    def operand(self: Tensor, other: Any) -> Any:
        if isinstance(other, _OPERANDS):
            return other
        return tensor(other, device=self.device) if isinstance(other, np.ndarray) else None

    def calling(op: Callable[..., Tensor], doc: str | None) -> Callable[[Tensor, Any], Tensor]:
        def call(self: Tensor, other: Any) -> Tensor:
            if type(other) is Tensor:
                return op(self, other)
            if (known := operand(self, other)) is not None:
                return op(self, known)
            found = overriders([other]) if op is function else []
            told = getattr(Tensor, function.__name__)
            return hand_over(told, found, (self, other), {}) if found else NotImplemented

        call.__doc__ = doc
        return call

    general = calling(function, f"`{function.__name__}(self, other)`.")

    def direct(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, Tensor):
            return plain.prepared(self._spec, other._spec)[0].apply(self, other)
        return plain.binary(self, other) if type(other) is float else general(self, other)

    direct.__doc__ = general.__doc__
    method(general if plain is None else direct, f"__{name}__")
    if reflects:
        swapped = f"`{function.__name__}(other, self)`."
        method(calling(lambda self, other: function(other, self), swapped), f"__r{name}__")
        method(calling(in_place(function), f"`{function.__name__}_(other)`."), f"__i{name}__")
