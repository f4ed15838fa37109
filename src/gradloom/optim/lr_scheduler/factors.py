"""Schedules that are a factor on the initial rate."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradloom.optim.lr_scheduler.base import (
    LRScheduler,
    attributes_of,
    half_cosine,
    restore_attributes,
)
from gradloom.optim.optimizer import Optimizer


class _FactorLR(LRScheduler):
    """`lr = eta_min + (base - eta_min) * factor(epoch)`.

    A step applies the factor's change to the rate as it finds it, so that several schedules on one
    optimizer, and rates set by hand, compound.
    """

    eta_min = 0.0

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def _begin(self) -> None:
        self.step(None if self.last_epoch == -1 else self.last_epoch + 1)

    def _scaled(self, rates: list[float], factor: float) -> list[float]:
        return [self.eta_min + (rate - self.eta_min) * factor for rate in rates]

    def _get_closed_form_lr(self) -> list[float]:
        return self._scaled(self.base_lrs, self._factor(self.last_epoch))

    def get_lr(self) -> list[float]:
        before = self._factor(self.last_epoch - 1) if self.last_epoch else 1.0
        if not before:
            return self._absolute_rates()
        return self._scaled(self._rates(), self._factor(self.last_epoch) / before)


class StepLR(_FactorLR):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self._require(step_size > 0, "a positive step_size", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** (epoch // self.step_size)


class MultiStepLR(_FactorLR):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = sorted(map(float, milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** bisect_right(self.milestones, epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch saves how often each is listed, in a dict.
        self.milestones = sorted(map(float, Counter(self.milestones).elements()))


class PolynomialLR(_FactorLR):
    """The factor `(1 - epoch / total_iters) ** power`, which ends at 0."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self._require(total_iters > 0, "positive total_iters", total_iters)
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return (1 - min(epoch, self.total_iters) / self.total_iters) ** self.power


class ExponentialLR(_FactorLR):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma**epoch


class ConstantLR(_FactorLR):
    """Keeps the rate at `factor` times its own for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 <= factor <= 1, "a factor in [0, 1]", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1.0


class LinearLR(_FactorLR):
    """Moves the factor in a line from `start_factor` to `end_factor` over `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._require(0 < start_factor <= 1, "a start_factor in (0, 1]", start_factor)
        self._require(0 <= end_factor <= 1, "an end_factor in [0, 1]", end_factor)
        self.start_factor, self.end_factor = start_factor, end_factor
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        if epoch >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / self.total_iters


class CosineAnnealingLR(_FactorLR):
    """Follows a cosine that reaches `eta_min` after `T_max` steps, and rises again from there."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._require(T_max > 0, "a positive T_max", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return half_cosine(epoch / self.T_max)


class WarmupCosineLR(_FactorLR):
    """A linear warm-up, then a cosine down to `min_factor` times the rate, where it stays.

    Update `n`, counted from 0, has the factor `(n + 1) / warmup_steps` during the warm-up. The
    cosine starts at `warmup_steps` and ends at `total_steps`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        total_steps: int,
        min_factor: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self._require(warmup_steps >= 0, "warmup_steps of at least 0", warmup_steps)
        self._require(total_steps > 0, "positive total_steps", total_steps)
        self._require(0 <= min_factor <= 1, "a min_factor in [0, 1]", min_factor)
        self.warmup_steps, self.total_steps, self.min_factor = warmup_steps, total_steps, min_factor
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        if epoch < self.warmup_steps:
            return (epoch + 1) / self.warmup_steps
        progress = (epoch - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        return self.min_factor + (1 - self.min_factor) * half_cosine(min(progress, 1))


class _FunctionLR(LRScheduler):
    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        """Functions are not saved; the attributes of callable objects are."""
        return {**super().state_dict(), "lr_lambdas": list(map(attributes_of, self.lr_lambdas))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for each, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"]):
            restore_attributes(each, attributes)


class LambdaLR(_FunctionLR):
    """`lr = base * lr_lambda(epoch)`, with one function for all groups or one for each."""

    def get_lr(self) -> list[float]:
        return [base * each(self.last_epoch) for base, each in zip(self.base_lrs, self.lr_lambdas)]


class MultiplicativeLR(_FunctionLR):
    """Each step multiplies the rate by `lr_lambda(epoch)`."""

    _can_jump = False

    def get_lr(self) -> list[float]:
        if self._is_initial or not self.last_epoch:
            return self._rates()
        return [rate * each(self.last_epoch) for rate, each in zip(self._rates(), self.lr_lambdas)]
