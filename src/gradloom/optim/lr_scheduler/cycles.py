"""Schedules whose rate may rise as well as fall."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.optim.lr_scheduler.base import (
    LRScheduler,
    attributes_of,
    half_cosine,
    restore_attributes,
)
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

    def step(self, epoch: Any = None) -> None:
        position, period = self.last_epoch + 1 if epoch is None else epoch, self.T_0
        self._require(position >= 0, "an epoch of at least 0", position)
        while self.T_mult > 1 and position >= period:
            position, period = position - period, period * self.T_mult
        self.T_cur, self.T_i = position % period, period
        super().step(epoch)

    def get_lr(self) -> list[float]:
        factor = half_cosine(self.T_cur / self.T_i)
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
        _require_momentum(self, cycle_momentum)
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
            _set_momentum(group, between(group, 2))
        return [between(group, 1) for group in self.optimizer.param_groups]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch's names for the same things.
        self.anneal_strategy = vars(self).pop("_anneal_func_type", self.anneal_strategy)
        if phases := vars(self).pop("_schedule_phases", None):
            self._corners[1:] = [[p["end_step"], p["end_lr"], p["end_momentum"]] for p in phases]


def _set_momentum(group: dict[str, Any], momentum: float) -> None:
    if "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    else:
        group["momentum"] = momentum


class CyclicLR(LRScheduler):
    """Goes up and down in straight lines between `base_lr` and `max_lr`; momentum, the other way.

    The height halves with each cycle for "triangular2", and is `gamma ** step` for "exp_range".
    Or it is `scale_fn` of the cycle, counted from 1, or of the step if `scale_mode="iterations"`.
    """

    _unsaved = ("optimizer", "_scale_fn_custom")

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        modes = "triangular", "triangular2", "exp_range"
        self._require(scale_fn is not None or mode in modes, f"a mode in {modes}", mode)
        self._require(step_size_up > 0, "a positive step_size_up", step_size_up)
        _require_momentum(self, cycle_momentum)
        down = step_size_up if step_size_down is None else step_size_down
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self._scale_fn_custom = mode, gamma, scale_fn
        self.scale_mode = scale_mode if scale_fn else ("cycle", "iterations")[mode == "exp_range"]
        self.max_lrs, self.cycle_momentum = self._per_group("max_lr", max_lr), cycle_momentum
        self.base_momentums = self._per_group("base_momentum", base_momentum)
        self.max_momentums = self._per_group("max_momentum", max_momentum)
        self.base_lrs = self._per_group("base_lr", base_lr)
        if last_epoch == -1:
            self._set_rates(self.base_lrs)
        groups = optimizer.param_groups if cycle_momentum else ()
        for group, low, high in zip(groups, self.base_momentums, self.max_momentums):
            group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = self._per_group("base_lr", base_lr)

    def scale_fn(self, x: float) -> float:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        if self.mode == "exp_range":
            return self.gamma**x
        return 0.5 ** (x - 1) if self.mode == "triangular2" else 1.0

    def get_lr(self) -> list[float]:
        done, place = divmod(self.last_epoch / self.total_size, 1)
        ratio = self.step_ratio
        height = place / ratio if place <= ratio else (1 - place) / (1 - ratio)
        height *= self.scale_fn(int(done) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        groups = self.optimizer.param_groups if self.cycle_momentum else ()
        for group, low, high in zip(groups, self.base_momentums, self.max_momentums):
            _set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_scale_fn_custom": attributes_of(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        restore_attributes(self._scale_fn_custom, state_dict.get("_scale_fn_custom"))


def _require_momentum(schedule: LRScheduler, is_needed: bool) -> None:
    schedule._require(
        not is_needed or not schedule.optimizer.defaults.keys().isdisjoint(["momentum", "betas"]),
        "an optimizer with momentum or betas, or cycle_momentum=False",
        type(schedule.optimizer).__name__,
    )


class SWALR(LRScheduler):
    """Moves each rate from where it is to `swa_lr` in `anneal_epochs` steps, and keeps it there."""

    _can_jump = False

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self._require(anneal_strategy in ("cos", "linear"), "'cos' or 'linear'", anneal_strategy)
        self._require(anneal_epochs >= 0, "anneal_epochs of at least 0", anneal_epochs)
        for group, rate in zip(optimizer.param_groups, self._per_group("swa_lr", swa_lr)):
            group["swa_lr"] = rate
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    def _left(self, step: int) -> float:
        progress = min(max(step, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return half_cosine(progress) if self._anneal_strategy == "cos" else 1 - progress

    def get_lr(self) -> list[float]:
        before, now = self._left(self._step_count - 2), self._left(self._step_count - 1)
        share, groups = before and now / before, self.optimizer.param_groups
        return [g["swa_lr"] + (lr - g["swa_lr"]) * share for g, lr in zip(groups, self._rates())]
