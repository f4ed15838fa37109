"""Classes: drawing them by weight, and counting them."""

from __future__ import annotations

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import float32, float64, int64
from gradloom.graph.expr import argument
from gradloom.graph.spec import ShapeError
from gradloom.tensor.batching import require_unbatched
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import DTypeError, Tensor, method
from gradloom.tensor.dispatch import constant
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.lookup import CheckRange, check_range, require_ids, scatter_rows
from gradloom.tensor.ops.pointwise import apply_formula
from gradloom.tensor.ops.random import Generator, random_bits
from gradloom.tensor.ops.reductions import reduce_formula
from gradloom.tensor.ops.sampling import random_operands
from gradloom.tensor.ops.scans import cumsum
from gradloom.tensor.ops.sorting import searchsorted, topk
from gradloom.tensor.ops.writes import cast_to

__all__ = ["bincount", "multinomial"]

# Weights become whole shares of this total, whose running sums are exact: a weight of zero can
# never be drawn.
_SHARES = 2.0**40


def _check_weights(weights: Tensor, total: Tensor, needed: int) -> None:
    usable = (weights > 0).sum(-1, keepdim=True)
    sound = ((weights >= 0).sum(-1, keepdim=True) == weights.shape[-1]) * (total < float("inf"))
    bad_row = where(sound * (usable >= needed), -1, counting(weights, len(weights)).unsqueeze(1))
    message = (
        f"multinomial: expected finite weights, none negative and at least {needed} positive, "
        "got others in row {}"
    )
    CheckRange("multinomial", -1, 0, -1, RuntimeError, message).run(bad_row)


@method
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draw indices from each row of weights: `[rows, classes]` gives `[rows, num_samples]`."""
    if not input.is_floating_point():
        raise DTypeError(f"multinomial: expected weights of a floating type, got {input.dtype}")
    if input.ndim not in (1, 2) or num_samples < 1 or not input.shape[-1]:
        raise ShapeError(
            "multinomial: expected [classes] or [rows, classes] and at least one sample, "
            f"got {list(input.shape)} and {num_samples}"
        )
    weights = input.detach().to(input.dtype.compute)
    weights = weights if input.ndim == 2 else weights.unsqueeze(0)
    total = weights.sum(-1, keepdim=True)
    _check_weights(weights, total, 1 if replacement else num_samples)
    high, low = random_bits(argument(0), argument(1))
    if replacement or num_samples == 1:
        ends = cumsum((weights / total * _SHARES).to(int64), -1)
        spec = ends._spec.like((len(ends), num_samples))
        point = (s.cast(high >> 1, int64) << 32 | s.cast(low, int64)) % argument(2)
        operands = [*random_operands(spec.device, spec.shape, generator), ends[:, -1:]]
        points = apply_formula("multinomial", s.cast(point, int64), spec, operands)
        drawn = searchsorted(ends, points, right=True)
    else:
        # A race: each class arrives after an exponential time, at the rate of its weight.
        spec, dtype = weights._spec.like(), weights.dtype
        time = -s.log1p(-(s.cast(s.cast(high >> 9, int64), dtype) + 0.5) * 2.0**-23)
        lead = s.cast(s.log(argument(2)) - s.log(time), dtype)
        operands = [*random_operands(spec.device, spec.shape, generator), weights]
        drawn = topk(apply_formula("multinomial", lead, spec, operands), num_samples).indices
    return drawn if input.ndim == 2 else drawn.squeeze(0)


def class_count(op: str, ids: Tensor) -> int:
    """One more than the largest of `ids`."""
    refuse_replay(f"{op} has a result whose shape depends on the data")
    require_unbatched(op, ids, "the shape of a result cannot depend on the data")
    if not ids.numel():
        return 0
    axes = tuple(range(ids.ndim))
    return max(reduce_formula(op, "max", cast_to(int64), [ids], axes, False).item() + 1, 0)


@method
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer occurs in the 1-D `input`, or the sum of its `weights`."""
    if input.dtype.kind == "int" and input.dtype.itemsize < 4:
        input = input.to(int64)
    require_ids("bincount", input)
    if input.ndim != 1 or (weights is not None and weights.shape != input.shape):
        raise ShapeError(
            f"bincount: expected a vector and as many weights, got shape {list(input.shape)}"
        )
    check_range("bincount", input, 0, count := max(class_count("bincount", input), minlength))
    if weights is None:
        terms = constant(1, int64, input.device).expand(input.shape)
    else:
        terms = weights.to(float32 if weights.dtype is float32 else float64)
    return scatter_rows("bincount", terms, input, count)
