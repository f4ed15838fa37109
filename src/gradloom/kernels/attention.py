"""Attention in blocks. The scores exist one tile at a time, and backward computes them again.

Operands are `[head, token, feature]`, where `head` runs over the batch too, and each key head
serves `group` consecutive query heads. A block is worked in strips one panel wide, so that causal
attention skips nearly all that lies above the diagonal. The last keys of a block are skipped too if
a mask hides them, as it does padding.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

from gradloom.graph.dtypes import DType, bool_, float32, int32
from gradloom.graph.expr import Expr
from gradloom.graph.scalar import at_least, at_most, ceil_div, clamp, exp, fma, round_up, where
from gradloom.kernels.access import Access
from gradloom.kernels.gpu import attention as on_gpu
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand, combined
from gradloom.kernels.pointwise import fill
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.rows import prefetch
from gradloom.kernels.scores import AttentionOperands, finite, masked, reciprocal_or_zero
from gradloom.kernels.target import Target

_BLOCK, _ROWS_AHEAD = 128, 4
# With fewer key heads than this, backward deals the keys of each out to several programs.
_ENOUGH_PROGRAMS = 32
# What an exponential and the arithmetic around it cost, for one score.
_SOFTMAX_CYCLES = 2
# So few queries would leave most of a tile idle.
_FEW_QUERIES, _MOST_UNROLLED = 2, 1024


class Blocking(NamedTuple):
    """What the kernels are specialised on."""

    features: int
    value_features: int
    # How many queries, and how many keys, make a tile of scores.
    block: int
    causal: bool
    # The type of the tiles of queries, keys and values.
    factors: DType = float32


def _is_after(k: Program, key: Value, query: Value) -> Value:
    """Narrow integers compare in one instruction."""
    return k.value(key, int32) > k.value(query, int32)


def _visible(
    k: Program, mask: Access, corner: tuple[Value, ...], rows: Value, keys: Value
) -> Value:
    """In the block of the plain `mask` at `corner`: one past the last key that any row may see."""
    (head, row, key), count = corner, k.variable(0, int32)
    (_, row_stride), *_ = mask.views[0].axes[1]
    for i in k.range(1 if type(row_stride) is int and not row_stride else rows):
        for j in k.lanes(keys):
            entry, place = mask[head, row + i, key + j], k.value(j - k.lane + 1, int32)
            is_open = entry if mask.dtype is bool_ else entry != -inf
            count.set(at_least(count, where(is_open, place + k.value(k.lane, int32), 0)))
    return k.value(k.across("max", count), k.target.index)


def attend(
    k: Program,
    inputs: AttentionOperands,
    out: Access,
    statistics: Access | None,
    scale: Value,
    group: Value,
    blocking: Blocking,
    turns_mask: bool,
) -> None:
    """A program owns a block of queries, one to a lane, so the softmax never crosses lanes."""
    query, key, value, mask, keep = inputs
    features, value_features, block, causal, factors = blocking
    (head, number), dtype, panel = k.position, query.dtype.compute, k.target.panel
    first, last = k.span(number, block, query.shape[1])
    queries = k.scratch(features, block, factors, packed=True)
    keys, values = k.scratch(block, features, factors), k.scratch(block, value_features, factors)
    results = values if factors is dtype else k.scratch(block, value_features, dtype)
    scores, running = k.scratch(block + 1, panel, dtype), k.scratch(2, max(block, panel), dtype)
    sums = k.scratch(value_features, max(block, panel), dtype)
    turned = k.scratch(block, panel, dtype) if turns_mask else None
    k.copy(queries, query.tile(head).at(first, 0).T, features, last - first)
    for i in k.lanes(round_up(last - first, k.width)):
        running[0, i], running[1, i] = -inf, 0
    k.barrier()
    stop = at_most(last, key.shape[1]) if causal else key.shape[1]
    for start in k.range(0, stop, block):
        size = at_most(block, stop - start)
        k.copy(keys, key.tile(head // group).at(start, 0), size, features)
        k.copy(values, value.tile(head // group).at(start, 0), size, value_features)
        for left in k.range(0, last - first, panel):
            width, origin = at_most(panel, last - first - left), first + left
            seen = clamp(origin + width - start, 0, size) if causal else size
            if mask is not None:
                # One key stays, so that the first block still sets the sums.
                seen = at_least(_visible(k, mask, (head, origin, start), width, seen), 1)
            k.dot(scores, keys, queries.at(0, left), seen, width, features)
            if mask is not None and turned is not None:
                k.copy(turned, mask.tile(head).at(origin, start).T, seen, width)
            for column in k.range(0, width, k.width):
                i = column + k.lane
                top = k.variable(earlier := running[0, left + i])
                for j in k.range(seen):
                    at = (j, i) if turns_mask else (head, origin, start + j)
                    score = masked(scores[j, i], scale, mask, at, turned)
                    if causal:
                        score = where(_is_after(k, start + j - origin, i), -inf, score)
                    scores[j, i] = score
                    top.set(at_least(top, score))
                shift = finite(top)
                decay = exp(earlier - shift)
                total = k.variable(running[1, left + i] * decay)
                for j in k.range(seen):
                    scores[j, i] = weight = exp(scores[j, i] - shift)
                    total.set(total + weight)
                # Random bits are a long chain of dependent steps, so two are drawn side by side.
                for j in k.range(0, seen, 2) if keep is not None else ():
                    for n in j, j + 1:
                        scores[n, i] *= keep[head, origin + i, start + n]  # type: ignore[index]
                running[0, left + i], running[1, left + i] = top, total
                with k.when(start > 0):
                    for feature in k.range(value_features):
                        sums[feature, left + i] *= decay
            k.dot(sums.at(0, left), values.T, scores, value_features, width, seen, add=start > 0)
    for i in k.lanes(last - first):
        running[1, i] = reciprocal = reciprocal_or_zero(running[1, i])
        if statistics is not None:
            statistics[head, 0, first + i] = finite(running[0, i])
            statistics[head, 1, first + i] = reciprocal
    k.copy(results, sums.T, last - first, value_features)
    for i in k.range(last - first):
        reciprocal = running[1, i]
        for feature in k.lanes(value_features):
            prefetch(out, head, first + i + _ROWS_AHEAD, feature)
            out[head, first + i, feature] = results[i, feature] * reciprocal


def attend_singly(
    k: Program,
    inputs: AttentionOperands,
    out: Access,
    latest: tuple[Access, Value] | None,
    scale: Value,
    group: Value,
    blocking: Blocking,
) -> None:
    """A program owns one query. It reads each key and value once, in place.

    `latest` has the last key that each head sees, and how many keys up to that one.
    """
    query, key, value, mask, keep = inputs
    features, value_features, block, causal, _ = blocking
    (head, row), dtype = k.position, query.dtype.compute
    key_head, stop = head // group, at_most(row + 1, key.shape[1]) if causal else key.shape[1]
    first = 0
    if latest is not None:
        stop = k.value(clamp(latest[0][head] + 1, 0, stop), k.target.index)
        first = at_least(stop - latest[1], 0)

    def vectors(count: int) -> Iterator[tuple[int, Value]]:
        """Unrolled, so that a sum can stay in a register."""
        for number, start in enumerate(range(0, count, k.width)):
            with k.when(start + k.width <= count or start + k.lane < count):
                yield number, start + k.lane

    weights, sums = (
        k.scratch(1, block, dtype),
        [k.variable(0, dtype) for _ in range(0, value_features, k.width)],
    )
    top, total = k.variable(-inf, dtype, uniform=True), k.variable(0, dtype, uniform=True)
    for start in k.range(first, stop, block):
        size, earlier = at_most(block, stop - start), top.get()
        # A GPU's lanes take a key each, since a sum across them would wait for all.
        for j in (k.lanes if k.target.is_gpu else k.range)(size):
            product = k.variable(0, dtype)
            for f in k.range(features) if k.target.is_gpu else (f for _, f in vectors(features)):
                product.set(fma(query[head, row, f], key[key_head, start + j, f], product))
            weights[0, j] = product if k.target.is_gpu else k.across("add", product)
        for j in k.lanes(size):
            weights[0, j] = masked(weights[0, j], scale, mask, (head, row, start + j))
        top.set(at_least(earlier, k.max(weights[0, j] for j in k.lanes(size))))
        shift, added = finite(top), k.variable(0, dtype)
        for j in k.lanes(size):
            added.set(added + (weight := exp(weights[0, j] - shift)))
            weights[0, j] = weight if keep is None else weight * keep[head, row, start + j]
        decay = exp(earlier - shift)
        total.set(total * decay + k.across("add", added))
        k.barrier()
        for each in sums:
            each.set(each * decay)
        for j in k.range(size):
            weight = weights[0, j]
            for n, f in vectors(value_features):
                sums[n].set(fma(weight, value[key_head, start + j, f], sums[n]))
        k.barrier()
    for n, f in vectors(value_features):
        out[head, row, f] = sums[n] * reciprocal_or_zero(total)


def attend_backward(
    k: Program,
    inputs: AttentionOperands,
    results: tuple[Access, Access, Access],
    gradients: tuple[Access | None, ...],
    scale: Value,
    group: Value,
    parts: Value,
    blocking: Blocking,
    accumulates: bool,
) -> None:
    """A program owns every `parts`-th block of one head's keys, with a key to a lane.

    It stores their gradients, and stores or `accumulates` their share of `d_query[part]`.
    """
    query, key, value, mask, keep = inputs
    features, value_features, block, causal, factors = blocking
    (out, statistics, d_out), (d_query, d_key, d_value, d_mask) = results, gradients
    (key_head, part), dtype = k.position, query.dtype.compute
    strip = k.target.panel if causal else block
    through_scores = bool(d_query or d_key or d_mask)
    turned_keys, turned_values = (k.scratch(n, block, factors, packed=True) for n in blocking[:2])
    queries, keys = (k.scratch(block, features, factors) for _ in range(2))
    query_sums, key_sums = (k.scratch(block, features, dtype) for _ in range(2))
    d_outs, value_sums = (k.scratch(block, value_features, each) for each in (factors, dtype))
    # The padding keeps a column's elements out of each other's cache sets.
    weights, d_scores = (k.scratch(block, block + k.width, dtype) for _ in range(2))
    totals = [
        (gradient, sums, left, right, width, factor)
        for gradient, sums, left, right, width, factor in (
            (d_key, key_sums, d_scores, queries, features, scale),
            (d_value, value_sums, weights, d_outs, value_features, 1),
        )
        if gradient is not None
    ]

    def score_row(head: Value, row: Value, i: Value, start: Value, seen: Value) -> None:
        """Turn row `i` of both tiles from products into weights and the scores' gradient."""
        shift, reciprocal = statistics[head, 0, row], statistics[head, 1, row]
        for f in k.lanes(value_features):
            prefetch(out, head, row + _ROWS_AHEAD, f)
        mean = k.sum(d_outs[i, f] * out[head, row, f] for f in k.lanes(value_features))
        for j in k.lanes(seen):
            score = masked(weights[i, j], scale, mask, (head, row, start + j))
            weight = exp(score - shift) * reciprocal
            if causal:
                weight = where(_is_after(k, j, row - start), 0, weight)
            kept = 1 if keep is None else keep[head, row, start + j]
            weights[i, j] = weight * kept
            if through_scores:
                d_scores[i, j] = d_score = weight * (d_scores[i, j] * kept - mean)
                if d_mask is not None:
                    d_mask[head, row, start + j] = d_score

    for start in k.range(part * block, key.shape[1], parts * block):
        size = at_most(block, key.shape[1] - start)
        k.copy(turned_keys, key.tile(key_head).at(start, 0).T, features, size)
        if through_scores:
            k.copy(turned_values, value.tile(key_head).at(start, 0).T, value_features, size)
        if d_query is not None:
            k.copy(keys, key.tile(key_head).at(start, 0), size, features)
        for _, sums, _, _, width, _ in totals:
            for j in k.range(size):
                for f in k.lanes(width):
                    sums[j, f] = 0
        for head in k.range(key_head * group, (key_head + 1) * group):
            for first in k.range(start if causal else 0, query.shape[1], block):
                count, visible = at_most(block, query.shape[1] - first), size
                if mask is not None and d_mask is None:
                    visible = _visible(k, mask, (head, first, start), count, size)
                    # A hidden block is passed over, unless it has to store the queries' zeros.
                    count = where(visible > 0, count, 0) if accumulates else count
                    visible = visible if accumulates else at_least(visible, 1)
                k.copy(queries, query.tile(head).at(first, 0), count, features)
                k.copy(d_outs, d_out.tile(head).at(first, 0), count, value_features)
                for top in k.range(0, count, strip):
                    rows = at_most(strip, count - top)
                    seen = at_most(first + top + strip - start, visible) if causal else visible
                    k.dot(weights.at(top, 0), queries.at(top, 0), turned_keys, rows, seen, features)
                    if through_scores:
                        tiles = d_scores.at(top, 0), d_outs.at(top, 0), turned_values
                        k.dot(*tiles, rows, seen, value_features)
                    for i in k.range(top, top + rows):
                        score_row(head, first + i, i, start, seen)
                    if d_query is not None:
                        tiles = query_sums.at(top, 0), d_scores.at(top, 0), keys
                        k.dot(*tiles, rows, features, seen)
                if d_query is not None:
                    for i in k.range(count):
                        for f in k.lanes(features):
                            at, share = (part, head, first + i, f), query_sums[i, f] * scale
                            d_query[at] = d_query[at] + share if accumulates else share
                for j in k.range(0, visible, strip):
                    skipped = clamp(start + j - first, 0, count) if causal else 0
                    for _, sums, left, right, width, _ in totals:
                        tiles = sums.at(j, 0), left.at(skipped, j).T, right.at(skipped, 0)
                        k.dot(*tiles, at_most(strip, visible - j), width, count - skipped, add=True)
        k.barrier()
        for gradient, sums, _, _, width, factor in totals:
            for j in k.range(size):
                for f in k.lanes(width):
                    gradient[key_head, start + j, f] = sums[j, f] * factor


def _blocking(target: Target, query: Operand, value: Operand, causal: bool) -> Blocking:
    """With the largest block at which backward's tiles fit in scratch memory."""
    features, value_features, block = query.shape[-1], value.shape[-1], _BLOCK
    widths = 5 * round_up(features, target.lanes) + 3 * round_up(value_features, target.lanes)
    room = target.scratch_bytes // query.dtype.compute.itemsize
    while block > 1 and max(block, target.panel) * (widths + 2 * (block + target.lanes)) > room:
        block //= 2
    reuse = min(*query.shape[1:], *value.shape[1:], target.panel)
    return Blocking(features, value_features, block, causal, target.factor_type(query.dtype, reuse))


def _by_head(x: Operand | None) -> Any:
    if x is None:
        return None
    rank = len(x.shape)
    return x.grouped(range(rank - 2), rank - 2, rank - 1)


def _inputs(operands: tuple[Any, ...], dropout: Callable[..., Expr]) -> tuple[Any, ...]:
    query, key, value, mask, *draw = map(_by_head, operands)
    return query, key, value, mask, draw[0] and combined(dropout, query.dtype.compute, *draw)


def _cost(inputs: tuple[Any, ...], blocking: Blocking, products: int) -> dict[str, Any]:
    query, key, *_ = inputs
    (heads, queries, _), keys = query.shape, key.shape[1]
    scores = heads * queries * (min(keys, (queries + 1) // 2) if blocking.causal else keys)
    flops = scores * products * (blocking.features + blocking.value_features)
    moved = sum(x.cycles for x in inputs if x is not None)
    return {"flops": flops, "cycles": flops // 32 + scores * _SOFTMAX_CYCLES + moved}


@lowering(stores=[0])
def lower_attention(launcher: Launcher, *args: Any) -> None:
    """The inputs are query, key, value, mask and the three operands of `dropout`, if it applies.

    `statistics[..., 2, queries]` gets each query's largest score, and the reciprocal of its sum of
    exponentials. They stay apart because a huge additive mask would swallow the second.
    """
    *operands, out, statistics, scale, causal, dropout = args
    query, key, value, mask, _ = inputs = _inputs(tuple(operands), dropout)
    if launcher.target.is_gpu:
        on_gpu.lower_forward(launcher, inputs, _by_head(out), _by_head(statistics), scale, causal)
        return
    wide = launcher.wide(query.shape[1])
    blocking = _blocking(wide.target, query, value, causal)
    (heads, queries, _), out, cost = query.shape, _by_head(out), _cost(inputs, blocking, 2)
    settings = scale, heads // key.shape[0], blocking
    # Backward needs statistics of scores that were rounded as it will round them.
    if queries <= _FEW_QUERIES and statistics is None and max(blocking[:2]) <= _MOST_UNROLLED:
        launcher.launch(attend_singly, (heads, queries), inputs, out, None, *settings, **cost)
        return
    grid, turns_mask = (heads, ceil_div(queries, blocking.block)), bool(mask and mask.strides[1])
    wide.launch(attend, grid, inputs, out, _by_head(statistics), *settings, turns_mask, **cost)


@lowering(stores=[0, 1, 2])
def lower_attention_backward(launcher: Launcher, *args: Any) -> None:
    """After the inputs of `lower_attention` come its outputs and the gradient of the first."""
    *operands, out, statistics, d_out, d_query, d_key, d_value, d_mask = args[:-3]
    scale, causal, dropout = args[-3:]
    query, key, value, _, _ = inputs = _inputs(tuple(operands), dropout)
    results = tuple(map(_by_head, (out, statistics, d_out)))
    if d_mask is not None and causal:
        fill(launcher, d_mask, 0)
    if launcher.target.is_gpu:
        gradients = tuple(map(_by_head, (d_query, d_key, d_value, d_mask)))
        on_gpu.lower_backward(launcher, inputs, results, gradients, scale, causal)
        return
    wide = launcher.wide(key.shape[1])
    blocking = _blocking(wide.target, query, value, causal)
    key_heads, key_blocks = key.shape[0], ceil_div(key.shape[1], blocking.block)
    parts, accumulates = min(key_blocks, ceil_div(_ENOUGH_PROGRAMS, key_heads)), key_blocks > 1
    d_query, d_key, d_value, d_mask = map(_by_head, (d_query, d_key, d_value, d_mask))
    shares = d_query and d_query.grouped((), 0, 1, 2)
    if d_query is not None and accumulates:
        fill(launcher, shares := launcher.temporary((parts, *query.shape), query.dtype.compute), 0)
    wide.launch(
        attend_backward,
        (key_heads, parts),
        inputs,
        results,
        (shares and (shares.as_sink() if accumulates else shares), d_key, d_value, d_mask),
        *(scale, query.shape[0] // key_heads, parts, blocking, accumulates),
        **_cost(inputs, blocking, 5),
    )
    if d_query is not None and accumulates:
        lower_reduce(launcher, shares, d_query, "add", (0,))
