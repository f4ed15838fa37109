"""Schedules whose rate rises as well as falls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.optim.lr_scheduler.base import LRScheduler, half_cosine
from gradloom.optim.optimizer import Optimizer


class CosineAnnealingWarmRestarts(LRScheduler):
    """Cosines down to `eta_min`. The first takes `T_0` steps, each other `T_mult` times the last.

    `step(epoch)` takes fractions, to move within an epoch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            self._require(isinstance(value, int) and value > 0, f"a positive integer {name}", value)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        self._require(self.last_epoch >= 0, "an epoch of at least 0", self.last_epoch)
        position, period = self.last_epoch, self.T_0
        while self.T_mult > 1 and position >= period:
            position, period = position - period, period * self.T_mult
        factor = half_cosine(position % period / period)
        return [self.eta_min + (base - self.eta_min) * factor for base in self.base_lrs]


class OneCycleLR(LRScheduler):
    """Rises from `start = max_lr / div_factor` to `max_lr`; falls to `start / final_div_factor`.

    The rise takes `pct_start` of `total_steps` (or of `epochs * steps_per_epoch`). Momentum, or
    Adam's first beta, moves the opposite way. With `three_phase` the fall first mirrors the rise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        self._require(total > 0, "positive total_steps, or epochs and steps_per_epoch", total_steps)
        self._require(0 <= pct_start <= 1, "pct_start in [0, 1]", pct_start)
        self._require(anneal_strategy in ("cos", "linear"), "'cos' or 'linear'", anneal_strategy)
        self._require(
            not cycle_momentum or not optimizer.defaults.keys().isdisjoint(["momentum", "betas"]),
            "an optimizer with momentum or betas, or cycle_momentum=False",
            type(optimizer).__name__,
        )
        self.total_steps, self.anneal_strategy = total, anneal_strategy
        self.cycle_momentum = cycle_momentum
        # Each corner is a step, and the options of a group that hold its rate and momentum there.
        rise = pct_start * total
        self._corners: list[Any] = [
            [0, "initial_lr", "max_momentum"],
            [rise - 1, "max_lr", "base_momentum"],
            *[[2 * rise - 2, "initial_lr", "max_momentum"]] * three_phase,
            [total - 1, "min_lr", "max_momentum"],
        ]
        if last_epoch == -1:
            for group, peak, low, high in zip(
                optimizer.param_groups,
                self._per_group("max_lr", max_lr),
                self._per_group("base_momentum", base_momentum),
                self._per_group("max_momentum", max_momentum),
            ):
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
                if cycle_momentum:
                    group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        step, total = self.last_epoch, self.total_steps
        self._require(step <= total, f"at most {total} steps", step)
        phases = list(zip(self._corners, self._corners[1:]))
        start, end = next((phase for phase in phases if step <= phase[1][0]), phases[-1])
        progress = (step - start[0]) / (end[0] - start[0]) if end[0] != start[0] else 1.0
        left = half_cosine(progress) if self.anneal_strategy == "cos" else 1 - progress

        def between(group: dict[str, Any], which: int) -> float:
            return group[end[which]] + (group[start[which]] - group[end[which]]) * left

        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            if "betas" in group:
                group["betas"] = (between(group, 2), *group["betas"][1:])
            else:
                group["momentum"] = between(group, 2)
        return [between(group, 1) for group in self.optimizer.param_groups]
