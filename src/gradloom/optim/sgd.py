"""Stochastic gradient descent: plain, averaged, and by the sign alone."""

from __future__ import annotations

from typing import Any

from gradloom.graph.scalar import at_least, clamp, where
from gradloom.optim.fused import FusedOptimizer, Rule, State, descent_gradient
from gradloom.optim.optimizer import Options, Params, defaults_of, require_range
from gradloom.tensor.core import Tensor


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
        lr: float | Tensor = 1e-3,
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


def _asgd(
    weight: Any, grad: Any, state: State, lr: Any, lambd: Any, alpha: Any, t0: Any, **goal: Any
) -> Any:
    eta, mu, step = state["eta"], state["mu"], state["step"]
    weight = weight * (1.0 - lambd * eta) - eta * descent_gradient(weight, grad, **goal)
    state["ax"] = where(mu == 1.0, weight, state["ax"] + (weight - state["ax"]) * mu)
    state["eta"] = lr / (1.0 + lambd * lr * step) ** alpha
    state["mu"] = 1.0 / at_least(step - t0, 1.0)
    return weight


class ASGD(FusedOptimizer):
    """SGD at the rate `lr / (1 + lambd * lr * step) ** alpha`.

    The state `ax` is the mean of the weights since step `t0`.
    """

    _small_state = ("step", "eta", "mu")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        require_range("ASGD", lr=group["lr"], weight_decay=group["weight_decay"])

    def _rule(self, options: Options) -> Rule:
        return Rule(
            _asgd,
            {"ax": 0.0},
            counts_steps=True,
            scalars={"eta": options["lr"], "mu": 1.0},
            weight_decay=options["weight_decay"] or None,
            maximize=bool(options["maximize"]),
            **{name: options[name] for name in ("lr", "lambd", "alpha", "t0")},
        )


def _rprop(weight: Any, grad: Any, state: State, maximize: bool, **limits: Any) -> Any:
    grad = descent_gradient(weight, grad, maximize, None)
    agreement = grad * state["prev"]
    factor = where(agreement > 0.0, limits["up"], where(agreement < 0.0, limits["down"], 1.0))
    size = state["step_size"] = clamp(state["step_size"] * factor, limits["low"], limits["high"])
    grad = state["prev"] = where(agreement < 0.0, 0.0, grad)
    return weight - where(grad > 0.0, size, where(grad < 0.0, -size, 0.0))


class Rprop(FusedOptimizer):
    """Each element steps against its gradient's sign, by a size of its own that starts at `lr`.

    The size is multiplied by `etas[0]` when the sign flips and by `etas[1]` while it holds.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        require_range("Rprop", lr=group["lr"])
        if not 0 < group["etas"][0] < 1 < group["etas"][1]:
            raise ValueError(f"Rprop: expected 0 < etas[0] < 1 < etas[1], got {group['etas']}")

    def _rule(self, options: Options) -> Rule:
        limits = zip(("down", "up", "low", "high"), (*options["etas"], *options["step_sizes"]))
        state = {"prev": 0.0, "step_size": options["lr"]}
        return Rule(_rprop, state, True, maximize=bool(options["maximize"]), **dict(limits))
