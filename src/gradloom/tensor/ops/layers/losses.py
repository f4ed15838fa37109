"""Losses that compare a prediction with a target, element by element."""

from __future__ import annotations

import warnings
from math import log, pi
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import DType, int32
from gradloom.graph.expr import Expr
from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.layers.fused import mapped, require_floats
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.lookup import CheckRange
from gradloom.tensor.ops.pointwise import Elementwise, common_type

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss", "huber_loss",
    "kl_div", "l1_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss",
]  # fmt: skip

REDUCTIONS: tuple[str, ...] = ("none", "mean", "sum")


def reduction_from_flags(size_average: bool | None, reduce: bool | None) -> str:
    averages, reduces = (flag is None or flag for flag in (size_average, reduce))
    return ("mean" if averages else "sum") if reduces else "none"


def chosen_reduction(
    op: str,
    reduction: str,
    size_average: bool | None = None,
    reduce: bool | None = None,
    allowed: tuple[str, ...] = REDUCTIONS,
) -> str:
    """`reduction`, unless one of the two flags that it replaced is given."""
    if size_average is not None or reduce is not None:
        reduction = reduction_from_flags(size_average, reduce)
        message = f"{op}: size_average and reduce are deprecated; pass reduction={reduction!r}"
        warnings.warn(message, stacklevel=4)
    if reduction not in allowed:
        raise ValueError(f"{op}: expected a reduction in {list(allowed)}, got {reduction!r}")
    return reduction


def loss_type(dtype: DType) -> DType:
    return dtype if mode.autocast is None else dtype.compute


def widened(op: str, input: Tensor, *others: Tensor) -> tuple[Tensor, DType]:
    """`input` in the type of the arithmetic, and the type of the loss."""
    require_tensor(op, input, *others)
    dtype = common_type([x._spec for x in (input, *others)])
    if not dtype.is_floating_point:
        require_floats(op, input=input)
    return input.to(dtype.compute), loss_type(dtype)


def reduce_losses(losses: Tensor, reduction: str, dtype: DType) -> Tensor:
    if reduction != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return losses.to(dtype)


def _require_broadcast(op: str, input: Tensor, **tensors: Tensor | None) -> None:
    shape = input._spec.shape
    for name, tensor in tensors.items():
        if tensor is not None:
            require_tensor(op, tensor)
            if broadcast_shapes(op, [shape, tensor._spec.shape]) != shape:
                raise ShapeError(
                    f"{op}: expected {name} that broadcasts to {list(shape)}, "
                    f"got {list(tensor.shape)}"
                )


def _distance(
    formula: Elementwise,
    input: Tensor,
    target: Tensor,
    reduction: str,
    weight: Tensor | None,
    *numbers: float,
    by_count: bool = False,
) -> Tensor:
    """A weighted mean divides by the sum of the weights, unless it goes `by_count`."""
    op = formula.name
    wide, dtype = widened(op, input, target)
    if input._spec.shape != target._spec.shape:
        shapes = f"input of {list(input.shape)} and target of {list(target.shape)}"
        message = f"{op}: {shapes} differ in shape and are broadcast, which is probably a mistake"
        warnings.warn(message, stacklevel=4)
    losses = formula(wide, target, *numbers)
    if weight is None:
        return reduce_losses(losses, reduction, dtype)
    require_tensor(op, weight)
    if weight._spec.shape != input._spec.shape:
        raise ShapeError(
            f"{op}: expected weight of shape {list(input.shape)}, got {list(weight.shape)}"
        )
    if reduction == "mean" and not by_count:
        return ((losses * weight).sum() / weight.sum(dtype=losses.dtype)).to(dtype)
    return reduce_losses(losses * weight, reduction, dtype)


def _huber(x: Expr, y: Expr, delta: Expr) -> Expr:
    gap = x - y
    return s.where(abs(gap) < delta, 0.5 * gap * gap, delta * (abs(gap) - 0.5 * delta))


_squared = Elementwise("mse_loss", lambda x, y: (x - y) * (x - y))
_absolute = Elementwise("l1_loss", lambda x, y: abs(x - y))
_huber_loss = Elementwise("huber_loss", _huber)
_smooth_l1 = Elementwise("smooth_l1_loss", lambda x, y, beta: _huber(x, y, beta) / beta)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`(input - target) ** 2`. Shapes that differ, such as `[N, 1]` and `[N]`, get a warning."""
    reduction = chosen_reduction("mse_loss", reduction, size_average, reduce)
    return _distance(_squared, input, target, reduction, weight)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`abs(input - target)`."""
    reduction = chosen_reduction("l1_loss", reduction, size_average, reduce)
    return _distance(_absolute, input, target, reduction, weight)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss(delta=beta) / beta`, which is `l1_loss` at a `beta` of 0."""
    reduction = chosen_reduction("smooth_l1_loss", reduction, size_average, reduce)
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: expected a beta of at least 0, got {beta}")
    if beta == 0:
        return _distance(_absolute, input, target, reduction, None)
    return _distance(_smooth_l1, input, target, reduction, None, beta)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """`d ** 2 / 2` for `d = abs(input - target)` below `delta`, then `delta * (d - delta / 2)`."""
    reduction = chosen_reduction("huber_loss", reduction)
    if not delta > 0:
        raise ValueError(f"huber_loss: expected a positive delta, got {delta}")
    return _distance(_huber_loss, input, target, reduction, weight, delta, by_count=True)


def _require_equal_shapes(op: str, input: Tensor, target: Tensor) -> None:
    if input._spec.shape != target._spec.shape:
        raise ShapeError(
            f"{op}: expected target of shape {list(input.shape)}, got {list(target.shape)}"
        )


def _is_improper(x: Expr) -> Expr:
    return ~((x >= 0) & (x <= 1))


def _require_probabilities(op: str, name: str, x: Tensor) -> None:
    """The check runs on the device, so it works in a compiled step."""
    improper = mapped(op, _is_improper, x._spec.like(dtype=int32), x)
    message = f"{op}: expected every element of {name} in [0, 1], got one outside it or NaN"
    CheckRange(op, 0, 1, 0, ProbabilityError, message).run(improper)


class ProbabilityError(RuntimeError, ValueError):
    """A value that should be a probability is none."""


def _binary(p: Expr, y: Expr) -> Expr:
    yes, no = s.at_least(s.log(p), -100), s.at_least(s.log1p(-p), -100)
    return with_derivative(
        (y - 1) * no - y * yes,
        (p, lambda d: d * (p - y) / s.at_least(p * (1 - p), 1e-12)),
        (y, lambda d: d * (no - yes)),
    )


def _binary_from_logit(x: Expr, y: Expr, positive: Any = None) -> Expr:
    """A term for each outcome, so that a confident prediction's loss and slope do not cancel."""
    rest = s.log1p(s.exp(-abs(x)))
    if_no = with_derivative(s.at_least(x, 0) + rest, (x, lambda d: d * s.sigmoid(x)))
    if_yes = with_derivative(s.at_least(-x, 0) + rest, (x, lambda d: -d * s.sigmoid(-x)))
    return (1 - y) * if_no + (y if positive is None else y * positive) * if_yes


_binary_loss = Elementwise("binary_cross_entropy", _binary)
_logit_loss = Elementwise("binary_cross_entropy_with_logits", _binary_from_logit)


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-weight * (target * log(input) + (1 - target) * log(1 - input))`, with logs of -100 or more.

    A value outside [0, 1] raises.
    """
    op = "binary_cross_entropy"
    reduction = chosen_reduction(op, reduction, size_average, reduce)
    wide, dtype = widened(op, input, target)
    _require_equal_shapes(op, input, target)
    _require_broadcast(op, input, weight=weight)
    _require_probabilities(op, "input", input)
    _require_probabilities(op, "target", target)
    losses = _binary_loss(wide, target)
    return reduce_losses(losses if weight is None else losses * weight, reduction, dtype)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, stably. `pos_weight` scales the positive term."""
    op = "binary_cross_entropy_with_logits"
    reduction = chosen_reduction(op, reduction, size_average, reduce)
    wide, dtype = widened(op, input, target)
    _require_equal_shapes(op, input, target)
    _require_broadcast(op, input, weight=weight, pos_weight=pos_weight)
    losses = _logit_loss(wide, target, *([] if pos_weight is None else [pos_weight]))
    return reduce_losses(losses if weight is None else losses * weight, reduction, dtype)


_divergence = Elementwise("kl_div", lambda x, y: s.where(y == 0, 0, y * s.log(y)) - y * x)
_log_divergence = Elementwise("kl_div", lambda x, y: s.exp(y) * (y - x))


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, where `input` holds log-probabilities.

    The reduction "batchmean" gives the divergence of a sample; "mean" divides by every element.
    """
    allowed = (*REDUCTIONS, "batchmean")
    reduction = chosen_reduction("kl_div", reduction, size_average, reduce, allowed)
    wide, dtype = widened("kl_div", input, target)
    losses = (_log_divergence if log_target else _divergence)(wide, target)
    if reduction == "batchmean":
        return (losses.sum() / (len(input) if input.ndim else 1)).to(dtype)
    return reduce_losses(losses, reduction, dtype)


def _poisson(x: Expr, y: Expr, eps: Expr, log_input: bool, full: bool) -> Expr:
    loss = s.exp(x) - y * x if log_input else x - y * s.log(x + eps)
    return loss + s.where(y <= 1, 0, y * s.log(y) - y + 0.5 * s.log(2 * pi * y)) if full else loss


def _gaussian(x: Expr, y: Expr, given: Expr, eps: Expr, constant: Expr) -> Expr:
    # The floor passes the gradient on, so that a variance below it can still grow.
    variance = with_derivative(s.at_least(given, eps), (given, lambda d: d))
    return 0.5 * (s.log(variance) + (x - y) * (x - y) / variance) + constant


_poisson_loss = Elementwise("poisson_nll_loss", _poisson)
_gaussian_loss = Elementwise("gaussian_nll_loss", _gaussian)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`rate - target * log(rate)`, for a rate of `exp(input)` or, without `log_input`, `input`.

    `full` adds Stirling's approximation of `log(target!)`.
    """
    reduction = chosen_reduction("poisson_nll_loss", reduction, size_average, reduce)
    wide, dtype = widened("poisson_nll_loss", input, target)
    losses = _poisson_loss(wide, target, eps, log_input=bool(log_input), full=bool(full))
    return reduce_losses(losses, reduction, dtype)


def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """`(log(var) + (input - target) ** 2 / var) / 2`, where `var` counts as at least `eps`.

    `var` broadcasts to `input`, or lacks its last dimension. `full` adds `log(2 pi) / 2`.
    """
    op = "gaussian_nll_loss"
    reduction = chosen_reduction(op, reduction)
    wide, dtype = widened(op, input, target, *([var] if isinstance(var, Tensor) else []))
    if not isinstance(var, Tensor):
        var = wide.new_full((), var)
    elif input.ndim and var.shape == input.shape[:-1]:
        var = var.unsqueeze(-1)
    _require_broadcast(op, input, var=var)
    refuse_any(op, var < 0, ValueError, f"{op}: expected variances of at least 0, got one below")
    losses = _gaussian_loss(wide, target, var, eps, log(2 * pi) / 2 * bool(full))
    return reduce_losses(losses, reduction, dtype)
