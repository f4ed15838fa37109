"""One size or several, as a tuple. Code that builds on the layers imports these."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

__all__: list[str] = []


def tuple_maker(n: int, name: str = "parse") -> Callable[[Any], tuple[Any, ...]]:
    """A function that repeats one value `n` times, and leaves several as they are."""

    def as_tuple(x: Any) -> tuple[Any, ...]:
        return tuple(x) if isinstance(x, Iterable) else (x,) * n

    as_tuple.__name__ = as_tuple.__qualname__ = name
    return as_tuple


single, pair = tuple_maker(1, "single"), tuple_maker(2, "pair")
triple, quadruple = tuple_maker(3, "triple"), tuple_maker(4, "quadruple")


def reversed_and_repeated(t: Sequence[Any], n: int) -> tuple[Any, ...]:
    """With `n` of 2, a convolution's padding in the order that `pad` takes."""
    return tuple(value for value in t[::-1] for _ in range(n))
