"""Attention as products over blocks of queries. Scores exist for one block at a time.

Operands are `[head, token, feature]`, as in `kernels.attention`. Sinks have one run along tokens.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from gradloom.graph.dtypes import DType, bool_, int32
from gradloom.graph.expr import literal
from gradloom.graph.scalar import cast, exp, where
from gradloom.kernels.access import Access
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher
from gradloom.kernels.matmul import lower_matmul
from gradloom.kernels.operand import Operand, combined
from gradloom.kernels.pointwise import PointwiseBuilder, copy, fill
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.rows import Row, RowTiling, as_rows, each_row, grid_of

_BLOCK_SCORES = 1 << 24
_SHORTEST_BLOCK = 128


def reciprocal_or_zero(total: Any) -> Any:
    return where(total == 0, 0, 1 / total)


def finite(top: Any) -> Any:
    """What to subtract from the scores. A query that sees no key has a maximum of -inf."""
    return where(top == -inf, 0, top)


def weigh(
    k: Program,
    tiling: RowTiling,
    scores: Access,
    keep: Access | None,
    weights: Access,
    shifts: Access | None,
    reciprocals: Access | None,
) -> None:
    def normalise(row: Row) -> None:
        shift = finite(k.max(scores[row(i)] for i in row.columns()))
        reciprocal = reciprocal_or_zero(row.sum(lambda i: exp(scores[row(i)] - shift), shift.dtype))
        if shifts is not None and reciprocals is not None:
            shifts[row.at], reciprocals[row.at] = shift, reciprocal
        for i in row.columns():
            weight = exp(scores[row(i)] - shift) * reciprocal
            weights[row(i)] = weight if keep is None else weight * keep[row(i)]

    for row in each_row(k, tiling, scores):
        normalise(row)


@dataclass(frozen=True)
class _QueryChunk:
    """`count` queries from `first`, and the `seen` keys that any of them sees."""

    launcher: Launcher
    heads: int
    first: int
    count: int
    seen: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.heads, self.count, self.seen

    def queries(self, x: Operand) -> Operand:
        return x.narrow(1, self.first, self.count)

    def pairs(self, x: Operand) -> Operand:
        return self.queries(x).narrow(2, 0, self.seen)

    def keys(self, x: Operand) -> Operand:
        """With each head repeated for the query heads that it serves."""
        return x.narrow(1, 0, self.seen).repeated(1, self.heads // x.shape[0]).grouped((0, 1), 2, 3)

    def products(self, queries: Operand, keys: Operand) -> Operand:
        out = self.launcher.temporary(self.shape, queries.dtype.compute)
        factors = self.queries(queries), self.keys(keys).grouped(0, 2, 1)
        lower_matmul(self.launcher, *factors, None, out.as_sink())
        return out

    def scores(self, inputs: tuple[Any, ...], scale: float, causal: bool) -> Operand:
        query, key, _, mask, _ = inputs
        x = _scaled(self.products(query, key), scale)
        if mask is not None:
            hides = mask.dtype is bool_
            x = combined(
                lambda a, m: where(m, a, -inf) if hides else a + m, x.dtype, x, self.pairs(mask)
            )
        if causal:
            ahead = self.launcher.positions(self.shape, (0, -1, 1), -self.first)
            x = combined(lambda a, by: where(cast(by, int32) > 0, -inf, a), x.dtype, x, ahead)
        return x


def _scaled(x: Operand, scale: float) -> Operand:
    return combined(lambda value: value * literal(scale, x.dtype.compute), x.dtype.compute, x)


def _scaling(out: Operand, scale: float) -> Operand:
    return out.storing(lambda value: value * literal(scale, out.dtype.compute))


def _blocks(
    launcher: Launcher, query: Operand, key: Operand, causal: bool
) -> Iterator[_QueryChunk]:
    (heads, queries, _), keys = query.shape, key.shape[1]
    height = max(_BLOCK_SCORES // (heads * keys) // _SHORTEST_BLOCK, 1) * _SHORTEST_BLOCK
    for first in range(0, queries, height):
        count = min(height, queries - first)
        yield _QueryChunk(
            launcher, heads, first, count, min(first + count, keys) if causal else keys
        )


def attend(
    launcher: Launcher,
    inputs: tuple[Any, ...],
    out: Operand,
    statistics: Operand | None,
    scale: float,
    causal: bool,
) -> None:
    query, key, value, _, keep = inputs
    for block in _blocks(launcher, query, key, causal):
        weights = launcher.temporary(block.shape, value.dtype)
        saved = [statistics and block.queries(statistics.select(1, n)) for n in range(2)]
        scores = block.scores(inputs, scale, causal)
        rows, tiling, operands = as_rows(
            launcher, 2, scores, keep and block.pairs(keep), weights, *saved
        )
        rows.launch(weigh, grid_of(operands[0], tiling), tiling, *operands)
        lower_matmul(launcher, weights, block.keys(value), None, block.queries(out))


class _KeyGradient:
    """Sums `left.T @ right` over blocks, and over the query heads that share a key head."""

    def __init__(self, launcher: Launcher, out: Operand, blocks: list[_QueryChunk]) -> None:
        self.launcher, self.out, self.totals = launcher, out, None
        if len(blocks) > 1 or blocks[0].seen < out.shape[1]:
            self.totals = launcher.temporary(out.shape, out.dtype.compute)
            fill(launcher, self.totals, 0)

    def add(self, left: Operand, right: Operand) -> None:
        heads = self.out.shape[0]
        left, right = (x.split(0, heads, x.shape[0] // heads) for x in (left, right))
        so_far = self.totals and self.totals.narrow(1, 0, left.shape[3])
        factors = left.grouped(0, 3, (1, 2)), right.grouped(0, (1, 2), 3)
        lower_matmul(self.launcher, *factors, so_far, so_far or self.out)

    def finish(self) -> None:
        if self.totals is not None:
            copy(self.launcher, self.totals, self.out)


def _row_means(launcher: Launcher, out: Operand, d_out: Operand, dtype: DType) -> Operand:
    """For each query, the mean of its weights' gradients under its weights."""
    means = launcher.temporary(out.shape[:2], dtype)
    lower_reduce(launcher, combined(lambda a, b: a * b, dtype, out, d_out), means, "add", (2,))
    return means


def attend_backward(
    launcher: Launcher,
    inputs: tuple[Any, ...],
    results: tuple[Operand, ...],
    gradients: tuple[Operand | None, ...],
    scale: float,
    causal: bool,
) -> None:
    (query, key, value, _, keep), (out, statistics, d_out) = inputs, results
    d_query, d_key, d_value, d_mask = gradients
    blocks = list(_blocks(launcher, query, key, causal))
    means = (d_query or d_key or d_mask) and _row_means(launcher, out, d_out, query.dtype.compute)
    key_sums = _KeyGradient(launcher, _scaling(d_key, scale), blocks) if d_key else None
    value_sums = _KeyGradient(launcher, d_value, blocks) if d_value else None
    for block in blocks:
        each = PointwiseBuilder(launcher, block.shape)
        shift, reciprocal, mean = (
            x and each.load(block.queries(x).repeated(2, block.seen))
            for x in (statistics.select(1, 0), statistics.select(1, 1), means)
        )
        weight = exp(each.load(block.scores(inputs, scale, causal)) - shift) * reciprocal
        kept = 1 if keep is None else each.load(block.pairs(keep))
        weights, d_scores = (launcher.temporary(block.shape, query.dtype) for _ in range(2))
        if value_sums:
            each.store(weights, weight * kept)
        if means:
            d_score = weight * (each.load(block.products(d_out, value)) * kept - mean)
            for sink in filter(None, (d_scores, d_mask and block.pairs(d_mask))):
                each.store(sink, d_score)
        each.launch()
        if d_query:
            lower_matmul(
                launcher, d_scores, block.keys(key), None, _scaling(block.queries(d_query), scale)
            )
        if key_sums:
            key_sums.add(d_scores, block.queries(query))
        if value_sums:
            value_sums.add(weights, block.queries(d_out))
    for sums in filter(None, (key_sums, value_sums)):
        sums.finish()
