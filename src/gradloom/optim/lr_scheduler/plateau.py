"""The schedule that watches a metric."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.optim.lr_scheduler.base import LRScheduler
from gradloom.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has not improved for over `patience` steps.

    An improvement beats the best so far by `threshold`, a share of it ("rel") or an amount ("abs").
    The `cooldown` steps after a cut do not count. A cut smaller than `eps` is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self._require(mode in ("min", "max"), "mode 'min' or 'max'", mode)
        self._require(0 <= factor < 1, "a factor in [0, 1)", factor)
        self._require(threshold_mode in ("rel", "abs"), "'rel' or 'abs'", threshold_mode)
        self._per_group("min_lr", min_lr)
        self.mode, self.factor, self.patience, self.cooldown = mode, factor, patience, cooldown
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lr, self.eps = min_lr, eps
        self.best = float("inf" if mode == "min" else "-inf")
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0

    @property
    def min_lrs(self) -> list[float]:
        return self._per_group("min_lr", self.min_lr)

    @min_lrs.setter
    def min_lrs(self, floors: Sequence[float]) -> None:
        self.min_lr = floors

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # PyTorch saves the floor of each group, and the one for all if there is one.
        floors, common = (
            vars(self).pop("min_lrs", self.min_lr),
            vars(self).pop("default_min_lr", None),
        )
        self.min_lr = floors if common is None else common

    def _improves(self, value: float) -> bool:
        sign = 1 if self.mode == "max" else -1
        margin = sign * self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return sign * value > sign * bar

    def step(self, metrics: Any, epoch: Any = None) -> None:  # type: ignore[override]
        """Take note of the metric's latest value."""
        self._refuse_replay()
        value, rates = float(metrics), self._rates()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._improves(value):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            cut = [max(rate * self.factor, floor) for rate, floor in zip(rates, self.min_lrs)]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, cut)]
        self._set_rates(rates)
