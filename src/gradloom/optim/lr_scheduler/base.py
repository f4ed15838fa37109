"""What all schedules share, and running several in turn."""

from __future__ import annotations

import copy
import types
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from math import cos, pi
from typing import Any

from gradloom.optim.optimizer import Optimizer
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor


def half_cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` goes from 0 to 1."""
    return (1 + cos(pi * progress)) / 2


def attributes_of(function: Any) -> Any:
    """What is saved of a callable: nothing of a function, and the attributes of an object."""
    is_function = isinstance(function, types.FunctionType | types.MethodType)
    return None if is_function else copy.deepcopy(getattr(function, "__dict__", None))


def restore_attributes(function: Any, attributes: Any) -> None:
    if attributes:
        vars(function).update(copy.deepcopy(attributes))


def _number(rate: Any) -> Any:
    return rate.item() if isinstance(rate, Tensor) else rate


class LRScheduler:
    """Sets each group's "lr" at every `step()`. A subclass defines `get_lr`.

    `last_epoch` counts the steps; `base_lrs` are the rates that the groups began with.
    """

    # Whether `step(epoch)` gives the rates that so many single steps would.
    _can_jump = True
    # Subclasses that were written for PyTorch read these.
    _step_count = 0
    _is_initial = _get_lr_called_within_step = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", _number(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"{type(self).__name__}: resuming at last_epoch={last_epoch} expects "
                    f"'initial_lr' in group {number}; load the optimizer's state first"
                )
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch: Any = last_epoch
        self._initial_step()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self._begin()
        self._is_initial = False

    def _attach(self, optimizer: Optimizer) -> None:
        self._require(isinstance(optimizer, Optimizer), "an Optimizer", type(optimizer).__name__)
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _begin(self) -> None:
        self.step()

    def _restart(self) -> None:
        self._set_rates(self.base_lrs)
        self.last_epoch, self._step_count = -1, 0
        self.step()

    def _restart_at(self, epoch: int) -> None:
        self._restart()
        if epoch and self._can_jump and type(self).__module__.startswith(__package__):
            self.step(epoch)
        else:
            # A schedule of the user's may build each rate on the one before.
            for _ in range(epoch):
                self.step()

    def _require(self, holds: bool, expected: str, got: Any) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: expected {expected}, got {got!r}")

    def _per_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._require(len(values) == count, f"one {name} or {count}", value)
        return values

    def _rates(self) -> list[float]:
        return [_number(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            if isinstance(group["lr"], Tensor):
                group["lr"].detach().fill_(float(rate))
            else:
                group["lr"] = float(rate)
        self._last_lr = self._rates()

    def _refuse_replay(self) -> None:
        refuse_replay("a replay would not advance the schedule; call scheduler.step() outside")

    def get_lr(self) -> list[float]:
        """The rate of each group at `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr()")

    def _absolute_rates(self) -> list[float]:
        """As `get_lr`, but whatever the rates were before."""
        return getattr(self, "_get_closed_form_lr", self.get_lr)()

    def get_last_lr(self) -> list[float]:
        """The rates that the latest step set."""
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Move on by one, or to `epoch`."""
        self._refuse_replay()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._step_count += 1
        self._get_lr_called_within_step = True
        rates = self.get_lr() if epoch is None else self._absolute_rates()
        self._get_lr_called_within_step = False
        self._set_rates(rates)

    def state_dict(self) -> dict[str, Any]:
        """Plain values. The current rates are part of the optimizer's state, not of this."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in self._unsaved})

    _unsaved: tuple[str, ...] = ("optimizer",)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = {k: v for k, v in state_dict.items() if k not in self._unsaved}
        vars(self).update(copy.deepcopy(state))


class _Composite(LRScheduler):
    _unsaved = ("optimizer", "_schedulers")

    def _take(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._schedulers = list(schedulers)
        for each in self._schedulers:
            name = type(each).__name__
            self._require(each.optimizer is optimizer, "schedules of the same optimizer", name)
            is_free = hasattr(each, "base_lrs") or isinstance(each, _Composite)
            self._require(is_free, "schedules that need no metric", name)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [s.state_dict() for s in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        parts, count = state_dict["_schedulers"], len(self._schedulers)
        self._require(len(parts) == count, f"the state of {count} schedules", len(parts))
        super().load_state_dict(state_dict)
        for scheduler, part in zip(self._schedulers, parts):
            scheduler.load_state_dict(part)


class ChainedScheduler(_Composite):
    """Steps all of `schedulers` each time, so that their effects compound."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        self._require(len(schedulers) > 0, "at least one schedule", schedulers)
        self._attach(optimizer or schedulers[0].optimizer)
        self._take(self.optimizer, schedulers)

    def _restart(self) -> None:
        self._schedulers[0]._restart()
        for each in self._schedulers[1:]:
            each.last_epoch = -1
            each.step()
        self._last_lr = self._rates()

    def _restart_at(self, epoch: int) -> None:
        self._restart()
        for _ in range(epoch):
            self.step()

    def step(self) -> None:  # type: ignore[override]
        for each in self._schedulers:
            each.step()
        self._last_lr = self._rates()


class SequentialLR(_Composite):
    """Runs `schedulers` in turn. At each of the `milestones` the next starts from its beginning."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._take(optimizer, schedulers)
        self._milestones = [int(each) for each in milestones]
        count = len(self._schedulers)
        self._require(len(milestones) == count - 1, f"{count - 1} milestones", milestones)
        self._require(self._milestones == sorted(milestones), "rising milestones", milestones)
        super().__init__(optimizer, last_epoch)

    def _begin(self) -> None:
        # Building the parts has moved the rates, so each that is due starts again.
        self._restart_at(self.last_epoch + 1)

    def _restart_at(self, epoch: int) -> None:
        self.last_epoch = epoch
        bounds = [0, *(min(max(each, 0), epoch + 1) for each in self._milestones), epoch + 1]
        for part, (start, stop) in zip(self._schedulers, pairwise(bounds)):
            if start < stop:
                part._restart_at(stop - 1 - start)
                self._last_lr = part.get_last_lr()

    def step(self) -> None:  # type: ignore[override]
        self._refuse_replay()
        self.last_epoch += 1
        current = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch == 0 or self.last_epoch in self._milestones:
            current._restart()
        else:
            current.step()
        self._last_lr = current.get_last_lr()
