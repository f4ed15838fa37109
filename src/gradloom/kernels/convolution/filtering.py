"""The arithmetic of Winograd's minimal filtering, for three taps.

Convolution is a product of polynomials, so it can be done on their values at a few *points*: zero,
infinity, and pairs of opposite numbers. One pair gives 2 results for 4 multiplications, and two
pairs give 4 for 6.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isqrt, prod
from typing import Any

import numpy as np

from gradloom.graph.scalar import fma

Line = Sequence[Any]


def _weighted(factors: Sequence[float], terms: Line) -> Any:
    """A factor of 1 goes first, since it needs no multiplication."""
    (factor, total), *others = sorted(
        zip(map(float, factors), terms), key=lambda each: each[0] != 1
    )
    total = total * factor
    for factor, term in others:
        total = total + term if factor == 1 else fma(term, factor, total)
    return total


def _both_signs(even: Any, odd: Any, point: float) -> Line:
    return _weighted((1, point), (even, odd)), _weighted((1, -point), (even, odd))


def both_ways(transform: Callable[[Line], Line], square: Line) -> list[Any]:
    """Transform the columns, then the rows, of a row-major square."""
    side = isqrt(len(square))
    columns = [transform(square[column::side]) for column in range(side)]
    return [value for row in zip(*columns) for value in transform(row)]


@dataclass(frozen=True)
class Filtering:
    # The positive point of each pair.
    pairs: tuple[float, ...]

    @property
    def patch(self) -> int:
        """The side of a square of results."""
        return 2 * len(self.pairs)

    @property
    def points(self) -> int:
        return (self.patch + 2) ** 2

    def inputs_to_points(self, inputs: Line) -> Line:
        values = [_weighted(self._vanishing(), inputs[::2])]
        for point in self.pairs:
            even, odd = (_weighted(self._vanishing(point), inputs[n::2]) for n in (2, 1))
            values += _both_signs(even, odd, point)
        return [*values, _weighted(self._vanishing(), inputs[1::2])]

    def taps_to_points(self, taps: Line) -> Line:
        return self._scaled(self.results_to_points(taps))

    def points_to_results(self, values: Line) -> Line:
        return self._moments(self.patch, values)

    # The weight gradient takes the last two backwards.

    def results_to_points(self, coefficients: Line) -> Line:
        values = [coefficients[0]]
        for point in self.pairs:
            even, odd = (_weighted((1, point**2), coefficients[n::2]) for n in (0, 1))
            values += _both_signs(even, odd, point)
        return [*values, coefficients[-1]]

    def points_to_taps(self, values: Line) -> Line:
        return self._moments(3, self._scaled(values))

    def _vanishing(self, but: float = 0) -> list[float]:
        """The polynomial in `x**2` that is zero at every pair `but` one, lowest power first."""
        return [*np.polynomial.polynomial.polyfromroots([x * x for x in self.pairs if x != but])]

    def _scaled(self, values: Line) -> Line:
        """Each value over the product of its point's distances from the others."""
        points = [0, *(sign * point for point in self.pairs for sign in (1, -1))]
        spans = [prod(point - other for other in points if other != point) for point in points]
        return [value * (1 / span) for value, span in zip(values, [*spans, 1])]

    def _moments(self, count: int, values: Line) -> Line:
        """The transpose of `results_to_points`."""
        pairs = list(zip(values[1:-1:2], values[2:-1:2]))
        sums_and_differences = [a + b for a, b in pairs], [a - b for a, b in pairs]
        moments = []
        for power in range(count):
            end = {0: [values[0]], count - 1: [values[-1]]}.get(power, [])
            factors = [1.0] * len(end) + [point**power for point in self.pairs]
            moments.append(_weighted(factors, end + sums_and_differences[power % 2]))
        return moments


# Points near each other's reciprocals round far less than the usual 1 and 2, and these are exact.
FILTERINGS = Filtering((1,)), Filtering((0.625, 1.5))
