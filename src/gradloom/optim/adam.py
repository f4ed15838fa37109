"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

from gradloom.graph.scalar import expm1, log1p, maximum, sqrt
from gradloom.optim.fused import FusedOptimizer, Rule, State, descent_gradient, moving_average
from gradloom.optim.optimizer import Options, Params, defaults_of, require_range
from gradloom.tensor.core import Tensor


def bias_correction(rate: Any, step: Any) -> Any:
    """`1 - (1 - rate) ** step`, without the cancellation."""
    return -expm1(step * log1p(-rate))


def update_moments(
    weight: Any,
    grad: Any,
    state: State,
    lr: Any,
    rate1: Any,
    rate2: Any,
    weight_decay: Any,
    decoupled: bool,
    maximize: bool,
) -> tuple[Any, ...]:
    """The weight and the gradient after weight decay, and the new averages of `g` and `g ** 2`."""
    grad = descent_gradient(weight, grad, maximize, None if decoupled else weight_decay)
    if decoupled and weight_decay is not None:
        weight = weight * (1.0 - lr * weight_decay)
    mean = state["exp_avg"] = moving_average(state["exp_avg"], grad, rate1)
    square = state["exp_avg_sq"] = moving_average(state["exp_avg_sq"], grad * grad, rate2)
    return weight, grad, mean, square


def _adam(weight: Any, grad: Any, state: State, eps: Any, **settings: Any) -> Any:
    weight, _, mean, square = update_moments(weight, grad, state, **settings)
    if "max_exp_avg_sq" in state:
        square = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], square)
    # Both corrections move into factors that are the same for every element.
    root = sqrt(bias_correction(settings["rate2"], state["step"]))
    step_size = settings["lr"] * root / bias_correction(settings["rate1"], state["step"])
    return weight - step_size * (mean / (sqrt(square) + eps * root))


class AdamFamily(FusedOptimizer):
    """The options that Adam shares with its relatives."""

    def _check_group(self, group: Options) -> None:
        op, betas = type(self).__name__, group["betas"]
        require_range(op, **{name: group.get(name, 0) for name in ("lr", "eps", "weight_decay")})
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"{op}: expected betas as a pair, got {betas!r}")
        require_range(op, below=1, beta1=betas[0], beta2=betas[1])

    def _settings(self, options: Options) -> Options:
        return {
            "counts_steps": True,
            "lr": options["lr"],
            "rate1": 1 - float(options["betas"][0]),
            "rate2": 1 - float(options["betas"][1]),
            "eps": options["eps"],
            "weight_decay": options.get("weight_decay") or None,
            "maximize": bool(options["maximize"]),
        }


class Adam(AdamFamily):
    """`p -= lr * m / (sqrt(v) + eps)`, with bias-corrected moving averages of `g` and `g ** 2`.

    With `amsgrad`, `v` is the largest that it has been.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _rule(self, options: Options) -> Rule:
        state = {"exp_avg": 0.0, "exp_avg_sq": 0.0}
        return Rule(
            _adam,
            {**state, "max_exp_avg_sq": 0.0} if options["amsgrad"] else state,
            decoupled=bool(options["decoupled_weight_decay"]),
            **self._settings(options),
        )


class AdamW(Adam):
    """Adam whose decay, `p *= 1 - lr * weight_decay`, stays out of the moving averages."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **defaults_of(locals()), decoupled_weight_decay=True)
