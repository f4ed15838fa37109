"""Loss scaling, decided on the device so that it works inside a compiled step."""

from __future__ import annotations

from functools import partial, reduce
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from gradloom.graph.device import CPU
from gradloom.graph.dtypes import bool_, float16, float32, int32
from gradloom.graph.spec import dense
from gradloom.nn.utils.clip import gradients_of, scale_in_place, total_norm
from gradloom.optim.fused import FusedOptimizer
from gradloom.optim.optimizer import Optimizer
from gradloom.tensor.compile.trace import guard, host_effect, refuse_replay
from gradloom.tensor.core import DTypeError, Tensor
from gradloom.tensor.mode import eagerly, no_grad
from gradloom.tensor.ops.writes import filled

_POLICY_KEYS = "growth_factor", "backoff_factor", "growth_interval"


class GradScaler:
    """Scales the loss up so that float16 gradients do not underflow, and skips steps that overflow.

    Each iteration calls `scale(loss).backward()`, `step(optimizer)` and `update()`. The scale is
    multiplied by `backoff_factor` after an overflow, and by `growth_factor` after `growth_interval`
    iterations without one. It lives on the loss's device, whatever `device` says.
    """

    def __init__(
        self,
        device: Any = "cpu",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        refuse_replay("a replay would not build GradScaler again; build it outside")
        if isinstance(device, int | float):
            raise TypeError(f"GradScaler: expected a device first, got {device}; pass init_scale=")
        self._enabled = enabled
        self._set(init_scale, growth_factor, backoff_factor, growth_interval)
        self._scale = filled(dense(CPU, float32, ()), init_scale)
        self._streak = filled(dense(CPU, int32, ()), 0)
        self._finite: WeakKeyDictionary[Optimizer, Tensor] = WeakKeyDictionary()
        # The last of "unscale_" and "step" that each optimizer has been through since `update`.
        self._stages: dict[Optimizer, str] = {}

    def _set(self, scale: float, growth: float, backoff: float, interval: int) -> None:
        if not (0 < scale < inf and growth > 1 and 0 < backoff < 1 and interval > 0):
            raise ValueError(
                "GradScaler: expected a positive scale, growth_factor > 1, backoff_factor in "
                f"(0, 1) and growth_interval > 0, got {scale}, {growth}, {backoff} and {interval}"
            )
        self._policy = float(growth), float(backoff), int(interval)

    def _guarded_stages(self) -> dict[Optimizer, str]:
        guard(self, "the GradScaler's state", lambda s: (s._stages, s._policy))
        return self._stages

    def _note(self, stages: dict[Optimizer, str]) -> None:
        """Replays repeat the bookkeeping, so an iteration may be compiled in part."""
        assign = partial(setattr, self, "_stages")
        host_effect(partial(assign, stages), partial(assign, self._stages))

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each in a list or tuple, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, list | tuple):
            return type(outputs)(map(self.scale, outputs))
        if not isinstance(outputs, Tensor):
            raise TypeError(f"GradScaler.scale: expected tensors, got {type(outputs).__name__}")
        if self._scale.device != outputs.device:
            with eagerly():
                for kept in (self._scale, self._streak):
                    kept.data = kept.to(device=outputs.device)
        return outputs.to(outputs.dtype.compute) * self._scale

    @no_grad()
    def _inspect(self, op: str, optimizer: Optimizer, leave_float16: bool) -> None:
        parameters = [each for each in optimizer._parameters() if each.grad is not None]
        grads = gradients_of(parameters)
        optimizer._guard_parameters()
        wide = [grad for grad in grads if grad.dtype is not float16]
        if len(wide) < len(grads) and not leave_float16:
            raise DTypeError(
                f"GradScaler.{op}: float16 gradients would underflow; keep the parameters in "
                "float32 under autocast, or call only step(), with a built-in optimizer"
            )
        if optimizer not in self._finite:
            with eagerly():
                self._finite[optimizer] = filled(dense(self._scale.device, bool_, ()), True)
        scale_in_place("unscale_", wide, 1 / self._scale)
        self._finite[optimizer].copy_(total_norm(parameters, grads, inf) < inf)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale now, so that they can be clipped."""
        if not self._enabled:
            return
        if stage := self._guarded_stages().get(optimizer):
            raise RuntimeError(f"GradScaler.unscale_: expected update() after {stage}()")
        self._inspect("unscale_", optimizer, leave_float16=False)
        self._note({**self._stages, optimizer: "unscale_"})

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, if that is still to do, and step unless one is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs or any(map(callable, args)):
            raise RuntimeError("GradScaler.step: a closure's gradients would not be unscaled")
        if (stage := self._guarded_stages().get(optimizer)) == "step":
            raise RuntimeError("GradScaler.step: expected update() after step()")
        # A `step` or a hook of the user's own may do anything, so only the host can skip it.
        step = getattr(optimizer.step, "__func__", None)
        gates = step is FusedOptimizer.step and not any(optimizer._step_hooks())
        if not gates:
            refuse_replay(f"GradScaler cannot skip {type(optimizer).__name__}.step() in a replay")
        if stage is None:
            self._inspect("step", optimizer, leave_float16=gates)
        self._note({**self._stages, optimizer: "step"})
        if not gates:
            return optimizer.step(*args, **kwargs) if self._finite[optimizer].item() else None
        assert isinstance(optimizer, FusedOptimizer)
        with optimizer._gated(self._finite[optimizer], self._scale):
            return optimizer.step(*args, **kwargs)

    @no_grad()
    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the iteration: adjust the scale, or set it to `new_scale`."""
        if not self._enabled:
            return
        stages = self._guarded_stages()
        if new_scale is not None:
            self._scale.copy_(new_scale.reshape(()) if isinstance(new_scale, Tensor) else new_scale)
        elif not stages:
            raise RuntimeError("GradScaler.update: expected step() or unscale_() before it")
        else:
            growth, backoff, interval = self._policy
            finite = reduce(lambda a, b: a & b, (self._finite[each] for each in stages))
            streak, grown = self._streak + 1, self._scale * growth
            due = streak >= interval
            kept = grown.where(due & (grown < inf), self._scale)
            self._scale.copy_(kept.where(finite, self._scale * backoff))
            self._streak.copy_(streak.where(finite & ~due, 0))
        self._note({})

    def get_scale(self) -> float:
        return self._scale.item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._policy[0]

    def set_growth_factor(self, new_factor: float) -> None:
        self._change(0, new_factor)

    def get_backoff_factor(self) -> float:
        return self._policy[1]

    def set_backoff_factor(self, new_factor: float) -> None:
        self._change(1, new_factor)

    def get_growth_interval(self) -> int:
        return self._policy[2]

    def set_growth_interval(self, new_interval: int) -> None:
        self._change(2, new_interval)

    def _change(self, place: int, value: Any) -> None:
        refuse_replay("a replay would not change GradScaler's options; do it outside")
        policy: list[Any] = [*self._policy]
        policy[place] = value
        self._set(1, *policy)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_finite": dict(self._finite) if self._stages else {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _finite=WeakKeyDictionary(state["_finite"]))

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        policy = dict(zip(_POLICY_KEYS, self._policy))
        return {"scale": self.get_scale(), **policy, "_growth_tracker": self._streak.item()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        refuse_replay("a replay would not repeat GradScaler.load_state_dict; call it outside")
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("GradScaler.load_state_dict: got the state of a disabled scaler")
        self._set(state_dict["scale"], *(state_dict[key] for key in _POLICY_KEYS))
        self._scale.fill_(state_dict["scale"])
        self._streak.fill_(state_dict["_growth_tracker"])
