"""Integers that differ from trace to trace, and the search for a formula that gives them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import repeat
from math import gcd
from typing import Any

# Neighbouring sizes are traced in runs longer than this, so they show where such a division rounds.
LARGEST_DIVISOR = 8


def _pairs(a: Size, b: Size) -> Iterable[tuple[int, int]]:
    if isinstance(a, int) and isinstance(b, int):
        return [(a, b)]
    return zip(*(repeat(x) if isinstance(x, int) else x.values for x in (a, b)))


def each(op: Callable[[int, int], int], a: Size, b: Size) -> Size:
    return across(op(x, y) for x, y in _pairs(a, b))


def always(op: Callable[[int, int], bool], a: Size, b: Size) -> bool:
    return all(op(x, y) for x, y in _pairs(a, b))


def _both_ways(op: Callable[[int, int], int]) -> tuple[Any, Any]:
    return lambda a, b: each(op, a, b), lambda a, b: each(op, b, a)


@dataclass(frozen=True)
class VaryingSize:
    """An integer for each trace. If they all agree it is a plain `int`, so `==` means "in all"."""

    values: tuple[int, ...]

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)


Size = int | VaryingSize
Sizes = tuple[Size, ...]
# A size that is already known, or an ONNX operator and two formulas.
Formula = Any


def across(values: Iterable[int]) -> Size:
    found = tuple(map(int, values))
    return found[0] if len(set(found)) == 1 else VaryingSize(found)


def sample(size: Size) -> int:
    """Its value in the first trace."""
    return size if isinstance(size, int) else size.values[0]


def formula_for(target: Size, known: Collection[VaryingSize]) -> Formula | None:
    """The simplest formula of `known` sizes that gives `target` in every trace."""
    if isinstance(target, int) or target in known:
        return target
    return next(_terms(target, known), None) or next(_sums(target, known), None)


def _affine(x: Formula, factor: int, shift: int, divisor: int = 1) -> Formula:
    for op, number, neutral in (("Mul", factor, 1), ("Add", shift, 0), ("Div", divisor, 1)):
        x = x if number == neutral else (op, x, number)
    return x


def _terms(target: Size, known: Collection[VaryingSize]) -> Iterator[Formula]:
    if isinstance(target, int) or target in known:
        yield target
        return
    values = target.values
    low, high = values.index(min(values)), values.index(max(values))
    for x in known:
        slope = Fraction(values[high] - values[low], x.values[high] - x.values[low] or 1)
        factor, divisor = slope.as_integer_ratio()
        if isinstance(shift := target * divisor - x * factor, int):
            yield _affine(x, factor, shift, divisor)
    parts: list[Size] = [*known, gcd(*values)]
    for part in parts:
        if part != 1 and always(operator.gt, part, 0) and target % part == 0:
            yield from (("Mul", rest, part) for rest in _terms(target // part, known))
    for x in known:
        if target == each(min, x, values[high]):
            yield "Min", x, values[high]
        if target == each(max, x + (shift := values[high] - x.values[high]), values[low]):
            yield "Max", _affine(x, 1, shift), values[low]
        # ONNX rounds a quotient towards zero.
        for divisor in range(2, LARGEST_DIVISOR + 1) if values[low] >= 0 else ():
            gaps = [t * divisor - n for t, n in zip(values, x.values)]
            if max(gaps) - min(gaps) == divisor - 1:
                yield _affine(x, 1, max(gaps), divisor)


def _sums(target: VaryingSize, known: Collection[VaryingSize]) -> Iterator[Formula]:
    for x in (1, *known):
        for op, rest in (("Add", target - x), ("Sub", target + x)):
            yield from ((op, term, x) for term in _terms(rest, known))
        yield from (("Sub", x, term) for term in _terms(x - target, known))
