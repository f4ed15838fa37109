"""Adafactor: second moments kept for a matrix's rows and columns, and not for each element."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import float64
from gradloom.nn.parameter import refuse_shard
from gradloom.optim.fused import FusedOptimizer, Rule, State, Update
from gradloom.optim.optimizer import Options, Params, defaults_of, require_range
from gradloom.tensor.core import Tensor


def _adafactor(
    weight: Any, grad: Any, state: State, change: Any, lr: Any, weight_decay: Any
) -> Any:
    return weight * (1.0 - lr * weight_decay) - change


def _root_mean_square(x: Tensor) -> Tensor:
    return x.square().mean().sqrt()


class Adafactor(FusedOptimizer):
    """Steps of at most `min(lr, step ** -0.5)` times the parameter, in root mean square.

    `eps` holds the floors of the gradient's size and of the parameter's. `d` clips the update.
    """

    _small_state = ("step", "row_var", "col_var")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, defaults_of(locals()))

    def _check_group(self, group: Options) -> None:
        eps1, eps2 = group["eps"]
        require_range("Adafactor", lr=group["lr"], weight_decay=group["weight_decay"])
        require_range("Adafactor", eps1=eps1 or 0, eps2=eps2)
        if not (group["beta2_decay"] <= 0 and group["d"] >= 1):
            raise ValueError(
                "Adafactor: expected beta2_decay <= 0 and d >= 1, "
                f"got {group['beta2_decay']} and {group['d']}"
            )
        for parameter in group["params"]:
            refuse_shard("Adafactor", parameter)

    def _rule(self, options: Options) -> Rule:
        decay = float(options["weight_decay"])
        return Rule(_adafactor, {}, counts_steps=True, lr=options["lr"], weight_decay=decay)

    def _structure(self, options: Options) -> Any:
        return *options["eps"], *(options[name] for name in ("beta2_decay", "d", "maximize"))

    def _extras(self, update: Update) -> dict[str, Tensor]:
        options, dtype = update.options, update.weight.dtype.compute
        grad, step = update.grad.to(dtype), update.state["step"].to(dtype)
        eps1, eps2 = options["eps"]
        eps1 = 2.0 ** (-52 if dtype is float64 else -23) if eps1 is None else eps1
        rate, square = step ** options["beta2_decay"], grad.square()

        def averaged(name: str, value: Tensor) -> Tensor:
            return update.advance(name, value.shape, lambda old: old.lerp(value, rate))

        if grad.ndim > 1:
            rows = averaged("row_var", square.mean(-1, True))
            columns = averaged("col_var", square.mean(-2, True))
            variance = rows * columns / rows.mean(-2, True).clamp(min=eps1)
        else:
            variance = averaged("variance", square)
        heading = grad * variance.clamp(min=eps1 * eps1).rsqrt()
        size = _root_mean_square(update.weight.to(dtype)).clamp(min=eps2)
        size = size * update.numbers["lr"].minimum(step.rsqrt())
        size = size / (_root_mean_square(heading) / options["d"]).clamp(min=1)
        return {"change": heading * (-size if options["maximize"] else size)}
