"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.expr import argument
from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor import dispatch
from gradloom.tensor.autograd.graph import record, tracks
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.pointwise import Elementwise, apply_formula

__all__ = ["rotary_embedding"]

_NAME = "rotary_embedding"
_shifted = Elementwise(_NAME, lambda position, offset: position + offset)
_frequency = Elementwise(_NAME, lambda pair, base, pairs: base ** (-pair / pairs))


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, axis: int, sign: int = 1) -> Tensor:
    """Turn the pairs that lie along `axis`. The gradient turns them back."""
    a, b, member, cosine, sine = map(argument, range(5))
    sine = sine if sign > 0 else -sine
    formula = s.cast(s.where(member == 0, a * cosine - b * sine, b * cosine + a * sine), x.dtype)
    members = dispatch.positions(x.device, (2, 1)[:-axis])
    out = apply_formula(
        _NAME, formula, x._spec.packed(), [*x.detach().split(1, axis), members, cos, sin]
    )

    def rule(grad: Tensor, needs: Any, cos: Tensor, sin: Tensor) -> list[Tensor]:
        return [_rotated(grad, cos, sin, axis, -sign)]

    return record(_NAME, out, [x], rule, [cos, sin])


def rotary_embedding(
    input: Tensor,
    positions: Tensor | None = None,
    *,
    offset: Tensor | int = 0,
    base: float = 10000.0,
    interleaved: bool = False,
    dim: int | None = None,
) -> Tensor:
    """Turn pair `i` of each token's features by the angle `position * base ** (-2 * i / dim)`.

    `input` is `[..., tokens, features]`, and its first `dim` features turn: all, by default. Pair
    `i` is features `i` and `i + dim / 2` or, if `interleaved`, `2 * i` and `2 * i + 1`.

    `positions`, which count up from 0 by default, and `offset`, which is added to them, broadcast
    to `[..., tokens]`. Given as tensors, they may change between calls of a compiled step.
    """
    require_tensor(_NAME, input, *[positions] * (positions is not None))
    if not input.is_floating_point():
        raise DTypeError(f"{_NAME}: expected a floating type, got {input.dtype}")
    if input.ndim < 2:
        raise ShapeError(f"{_NAME}: expected [..., tokens, features], got {list(input.shape)}")
    *tokens, features = input.shape
    dim = features if dim is None else dim
    if dim % 2 or not 0 < dim <= features:
        raise ShapeError(
            f"{_NAME}: expected to turn an even number of {features} features, got {dim}"
        )
    if not base > 0:
        raise ValueError(f"{_NAME}: expected a positive base, got {base}")
    device, dtype = input.device, input.dtype.compute
    counted = dispatch.positions(device, (tokens[-1],))
    places = _shifted(counted if positions is None else positions, offset)
    if tracks(places):
        raise NotImplementedError(f"{_NAME}: expected positions that need no gradient")
    if broadcast_shapes(_NAME, [tuple(places.shape), tuple(tokens)]) != tuple(tokens):
        raise ShapeError(
            f"{_NAME}: expected positions that broadcast to {tokens}, got {list(places.shape)}"
        )
    axis, pairs = -1 if interleaved else -2, dim // 2
    exact_base = dispatch.constant(float(base), dtype, device)
    frequencies = _frequency(dispatch.positions(device, (pairs,)), exact_base, pairs)
    angles = (places.to(dtype).unsqueeze(-1) * frequencies).unsqueeze(axis)
    parts = [input] if dim == features else input.split([dim, features - dim], -1)
    paired = parts[0].unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    turned = _rotated(paired, angles.cos(), angles.sin(), axis).flatten(-2)
    return turned if dim == features else cat([turned, parts[1]], -1)
