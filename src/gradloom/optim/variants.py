"""Relatives of Adam: Adamax, NAdam, RAdam and SparseAdam."""

from __future__ import annotations

from math import inf, log
from typing import Any

from gradloom.graph.scalar import exp, expm1, log1p, maximum, sqrt, where
from gradloom.optim.adam import AdamFamily, bias_correction, update_moments
from gradloom.optim.fused import Rule, State, Update, descent_gradient, moving_average
from gradloom.optim.optimizer import Options, Params, defaults_of, require_range
from gradloom.tensor.core import Tensor

_MOMENTS = {"exp_avg": 0.0, "exp_avg_sq": 0.0}


def _adamax(
    weight: Any, grad: Any, state: State, lr: Any, rate1: Any, rate2: Any, eps: Any, **goal: Any
) -> Any:
    grad = descent_gradient(weight, grad, **goal)
    mean = state["exp_avg"] = moving_average(state["exp_avg"], grad, rate1)
    peak = state["exp_inf"] = maximum((1.0 - rate2) * state["exp_inf"], abs(grad) + eps)
    return weight - lr / bias_correction(rate1, state["step"]) * (mean / peak)


class Adamax(AdamFamily):
    """Adam that divides by a decaying maximum of `|g|`, in place of a root mean square."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _rule(self, options: Options) -> Rule:
        return Rule(_adamax, {"exp_avg": 0.0, "exp_inf": 0.0}, **self._settings(options))


def _nadam(weight: Any, grad: Any, state: State, eps: Any, warmup: Any, **settings: Any) -> Any:
    weight, grad, mean, square = update_moments(weight, grad, state, **settings)
    step, beta1 = state["step"], 1.0 - settings["rate1"]
    now, ahead = (beta1 * (1.0 - 0.5 * exp(warmup * t)) for t in (step, step + 1.0))
    product = state["mu_product"] = state["mu_product"] * now
    heading = ahead / (1.0 - product * ahead) * mean + (1.0 - now) / (1.0 - product) * grad
    spread = sqrt(square / bias_correction(settings["rate2"], step))
    return weight - settings["lr"] * (heading / (spread + eps))


class NAdam(AdamFamily):
    """Adam with Nesterov's momentum, which rises to the first beta at `momentum_decay`'s pace."""

    _small_state = ("step", "mu_product")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        super()._check_group(group)
        require_range("NAdam", momentum_decay=group["momentum_decay"])

    def _rule(self, options: Options) -> Rule:
        return Rule(
            _nadam,
            _MOMENTS,
            scalars={"mu_product": 1.0},
            warmup=options["momentum_decay"] * log(0.96),
            decoupled=bool(options["decoupled_weight_decay"]),
            **self._settings(options),
        )


def _radam(weight: Any, grad: Any, state: State, eps: Any, offset: Any, **settings: Any) -> Any:
    weight, grad, mean, square = update_moments(weight, grad, state, **settings)
    step, rate = state["step"], settings["rate2"]
    # The length of the equivalent simple average is `limit - 2 * step / expm1(x)`. Early on that is
    # a small difference of large numbers, so the host has taken the large part out, in `offset`.
    limit, decay = 2.0 / rate - 1.0, -log1p(-rate)
    x = step * decay
    series = x * (0.5 - x * (1 / 12 - x * x * (1 / 720 - x * x * (1 / 30240))))
    length = offset + 2.0 * where(x < 0.1, series, 1.0 - x / expm1(x)) / decay
    trust = (length - 4.0) * (length - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * length)
    adapted = sqrt(trust * bias_correction(rate, step)) / (sqrt(square) + eps)
    step_size = settings["lr"] / bias_correction(settings["rate1"], step)
    return weight - step_size * mean * where(length > 5.0, adapted, 1.0)


class RAdam(AdamFamily):
    """Adam that takes plain momentum steps at first, and adapts as its variance gets reliable."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _rule(self, options: Options) -> Rule:
        # With a second beta this small, the average never gets long enough.
        beta = float(options["betas"][1])
        return Rule(
            _radam,
            _MOMENTS,
            offset=2 / (1 - beta) - 1 + 2 / log(beta) if beta > 0.5 else -inf,
            decoupled=bool(options["decoupled_weight_decay"]),
            **self._settings(options),
        )


def _sparse_adam(weight: Any, grad: Any, state: State, used: Any, eps: Any, **settings: Any) -> Any:
    before, step = dict(state), state["step"]
    *_, mean, square = update_moments(weight, grad, state, decoupled=False, **settings)
    state.update({name: where(used, state[name], before[name]) for name in _MOMENTS})
    first, second = (bias_correction(settings[name], step) for name in ("rate1", "rate2"))
    step_size = settings["lr"] * sqrt(second) / first
    return where(used, weight - step_size * (mean / (sqrt(square) + eps)), weight)


class SparseAdam(AdamFamily):
    """Adam for embeddings: a row whose gradient is all zero keeps its weights and its moments."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _rule(self, options: Options) -> Rule:
        return Rule(_sparse_adam, _MOMENTS, **self._settings(options))

    def _extras(self, update: Update) -> dict[str, Tensor]:
        used = update.grad != 0
        return {"used": used.any(tuple(range(1, used.ndim)), True) if used.ndim > 1 else used}
