"""Stochastic gradient descent."""

from __future__ import annotations

from typing import Any

from gradloom.graph.scalar import where
from gradloom.optim.fused import FusedOptimizer, Rule, State, descent_gradient
from gradloom.optim.optimizer import Options, Params, defaults_of, require_range


def _sgd(
    weight: Any,
    grad: Any,
    state: State,
    lr: Any,
    momentum: Any,
    dampening: Any,
    weight_decay: Any,
    nesterov: bool,
    maximize: bool,
) -> Any:
    grad = descent_gradient(weight, grad, maximize, weight_decay)
    if momentum is None:
        return weight - lr * grad
    fed = grad if dampening is None else where(state["step"] > 1.0, 1.0 - dampening, 1.0) * grad
    velocity = state["momentum_buffer"] = momentum * state["momentum_buffer"] + fed
    return weight - lr * (grad + momentum * velocity if nesterov else velocity)


class SGD(FusedOptimizer):
    """`v = momentum * v + (1 - dampening) * g`, starting from `v = g`; then `p -= lr * v`.

    With `nesterov`, `p -= lr * (g + momentum * v)`.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        require_range("SGD", **{name: group[name] for name in ("lr", "momentum", "weight_decay")})
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError(
                "SGD: nesterov expects a momentum and no dampening, "
                f"got momentum={group['momentum']} and dampening={group['dampening']}"
            )

    def _rule(self, options: Options) -> Rule:
        momentum = options["momentum"] or None
        dampening = (momentum and options["dampening"]) or None
        return Rule(
            _sgd,
            {"momentum_buffer": 0} if momentum else {},
            counts_steps=dampening is not None,
            lr=options["lr"],
            momentum=momentum,
            dampening=dampening,
            weight_decay=options["weight_decay"] or None,
            nesterov=bool(options["nesterov"]),
            maximize=bool(options["maximize"]),
        )
