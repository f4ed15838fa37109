"""RMSprop, Adagrad and Adadelta: steps divided by the size of past gradients."""

from __future__ import annotations

from typing import Any

from gradloom.graph.scalar import sqrt
from gradloom.optim.fused import FusedOptimizer, Rule, State, descent_gradient, moving_average
from gradloom.optim.optimizer import Options, Params, defaults_of, require_range
from gradloom.tensor.core import Tensor


def _common(options: Options) -> Options:
    return {
        "counts_steps": True,
        "lr": options["lr"],
        "eps": options["eps"],
        "weight_decay": options["weight_decay"] or None,
        "maximize": bool(options["maximize"]),
    }


def _check(op: str, group: Options, *names: str) -> None:
    require_range(op, **{name: group[name] for name in ("lr", "eps", "weight_decay", *names)})


def _rmsprop(
    weight: Any, grad: Any, state: State, lr: Any, eps: Any, rate: Any, momentum: Any, **goal: Any
) -> Any:
    grad = descent_gradient(weight, grad, **goal)
    square = state["square_avg"] = moving_average(state["square_avg"], grad * grad, rate)
    if "grad_avg" in state:
        mean = state["grad_avg"] = moving_average(state["grad_avg"], grad, rate)
        square = square - mean * mean
    change = grad / (sqrt(square) + eps)
    if momentum is not None:
        change = state["momentum_buffer"] = momentum * state["momentum_buffer"] + change
    return weight - lr * change


class RMSprop(FusedOptimizer):
    """`p -= lr * g / (sqrt(v) + eps)`, with `v` the moving average of `g ** 2`.

    With `centered`, `v` is the variance of `g`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        _check("RMSprop", group, "alpha", "momentum")

    def _rule(self, options: Options) -> Rule:
        momentum = options["momentum"] or None
        kept = {"square_avg": True, "momentum_buffer": momentum, "grad_avg": options["centered"]}
        state = {name: 0.0 for name, needed in kept.items() if needed}
        rate = 1 - options["alpha"]
        return Rule(_rmsprop, state, rate=rate, momentum=momentum, **_common(options))


def _adagrad(
    weight: Any, grad: Any, state: State, lr: Any, eps: Any, lr_decay: Any, **goal: Any
) -> Any:
    grad = descent_gradient(weight, grad, **goal)
    total = state["sum"] = state["sum"] + grad * grad
    return weight - lr / (1.0 + (state["step"] - 1.0) * lr_decay) * (grad / (sqrt(total) + eps))


class Adagrad(FusedOptimizer):
    """`p -= lr * g / (sqrt(sum of g ** 2) + eps)`, with `lr` over `1 + (step - 1) * lr_decay`."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        _check("Adagrad", group, "lr_decay", "initial_accumulator_value")

    def _rule(self, options: Options) -> Rule:
        state = {"sum": options["initial_accumulator_value"]}
        return Rule(_adagrad, state, lr_decay=options["lr_decay"], **_common(options))


def _adadelta(
    weight: Any, grad: Any, state: State, lr: Any, eps: Any, rate: Any, **goal: Any
) -> Any:
    grad = descent_gradient(weight, grad, **goal)
    square = state["square_avg"] = moving_average(state["square_avg"], grad * grad, rate)
    change = sqrt((state["acc_delta"] + eps) / (square + eps)) * grad
    state["acc_delta"] = moving_average(state["acc_delta"], change * change, rate)
    return weight - lr * change


class Adadelta(FusedOptimizer):
    """`p -= lr * d`, where `d = g * sqrt((u + eps) / (v + eps))`.

    `u` and `v` are the moving averages of `d ** 2` and `g ** 2`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        _check("Adadelta", group, "rho")
        if group["rho"] > 1:
            raise ValueError(f"Adadelta: expected rho in [0, 1], got {group['rho']}")

    def _rule(self, options: Options) -> Rule:
        state = {"square_avg": 0.0, "acc_delta": 0.0}
        return Rule(_adadelta, state, rate=1 - options["rho"], **_common(options))
