"""Muon: momentum, made orthogonal by Newton-Schulz iteration."""

from __future__ import annotations

from math import sqrt
from typing import Any

from gradloom.graph.spec import ShapeError
from gradloom.nn.parameter import refuse_shard
from gradloom.optim.fused import FusedOptimizer, Rule, State, Update, moving_average
from gradloom.optim.optimizer import Options, Params, defaults_of, require_range
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.pointwise import Elementwise

_SHAPE_FACTORS = {
    "original": lambda rows, columns: sqrt(max(1, rows / max(columns, 1))),
    "match_rms_adamw": lambda rows, columns: 0.2 * sqrt(max(rows, columns)),
}


def _heading(average: Any, grad: Any, rate: Any, nesterov: bool) -> Any:
    average = moving_average(average, grad, rate)
    return moving_average(average, grad, rate) if nesterov else average


_headings = Elementwise("Muon", _heading)


def _orthogonalised(x: Tensor, coefficients: Any, steps: int, eps: float) -> Tensor:
    """`x` with its singular values moved towards 1."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalised(x.t(), coefficients, steps, eps).t()
    a, b, c = coefficients
    x = x / x.norm().clamp(min=eps)
    for _ in range(steps):
        gram = x @ x.t()
        x = ((gram @ gram * c).add(gram, alpha=b) @ x).add(x, alpha=a)
    return x


def _muon(
    weight: Any, grad: Any, state: State, direction: Any, lr: Any, rate: Any, weight_decay: Any
) -> Any:
    state["momentum_buffer"] = moving_average(state["momentum_buffer"], grad, rate)
    return weight * (1.0 - lr * weight_decay) - lr * direction


class Muon(FusedOptimizer):
    """For matrices: `p -= lr * (weight_decay * p + factor * orthogonalise(momentum))`.

    For `[rows, columns]` the factor is `sqrt(max(1, rows / columns))` or, with
    `adjust_lr_fn="match_rms_adamw"`, `0.2 * sqrt(max(rows, columns))`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        require_range("Muon", **{n: group[n] for n in ("lr", "weight_decay", "momentum", "eps")})
        require_range("Muon", below=100, ns_steps=group["ns_steps"])
        if len(coefficients := group["ns_coefficients"]) != 3:
            raise ValueError(f"Muon: expected three ns_coefficients, got {coefficients}")
        if (name := group["adjust_lr_fn"]) not in (None, *_SHAPE_FACTORS):
            raise ValueError(f"Muon: expected adjust_lr_fn in {list(_SHAPE_FACTORS)}, got {name!r}")
        for parameter in group["params"]:
            refuse_shard("Muon", parameter)
            if parameter.ndim != 2:
                raise ShapeError(
                    f"Muon: expected matrices, got a parameter of shape {list(parameter.shape)}; "
                    "give the others to AdamW"
                )

    def _rule(self, options: Options) -> Rule:
        return Rule(
            _muon,
            {"momentum_buffer": 0.0},
            lr=options["lr"],
            rate=1 - options["momentum"],
            weight_decay=options["weight_decay"],
        )

    def _structure(self, options: Options) -> Any:
        names = "nesterov", "eps", "ns_steps", "adjust_lr_fn"
        return *options["ns_coefficients"], *(options[name] for name in names)

    def _extras(self, update: Update) -> dict[str, Tensor]:
        _, grad, state, numbers, options, _ = update
        factor = _SHAPE_FACTORS[options["adjust_lr_fn"] or "original"](*grad.shape)
        iteration = options["ns_coefficients"], options["ns_steps"], options["eps"]
        heading = _headings(
            state["momentum_buffer"], grad, numbers["rate"], nesterov=bool(options["nesterov"])
        )
        return {"direction": _orthogonalised(heading, *iteration) * factor}
