"""Hooks around an optimizer's step and its state, and the end of a deferred step."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from gradloom.tensor.autograd.handles import HookTable, RemovableHandle, add_hook
from gradloom.tensor.compile.unwatched import watched_hooks
from gradloom.tensor.dispatch import end_of_step

__all__ = ["register_optimizer_step_post_hook", "register_optimizer_step_pre_hook"]

Function = Callable[..., Any]
TABLES = tuple(
    f"_optimizer_{action}_{when}_hooks"
    for action in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
)
_global_pre_hooks: HookTable = OrderedDict()
_global_post_hooks: HookTable = OrderedDict()


def register_optimizer_step_pre_hook(hook: Function) -> RemovableHandle:
    """`Optimizer.register_step_pre_hook`, for every optimizer."""
    return add_hook(_global_pre_hooks, hook)


def register_optimizer_step_post_hook(hook: Function) -> RemovableHandle:
    """`Optimizer.register_step_post_hook`, for every optimizer."""
    return add_hook(_global_post_hooks, hook)


class OptimizerHooks:
    """The part of `Optimizer` that calls hooks."""

    # The class whose `step` is called first. The hooks run there, and not again in `super().step`.
    _step_owner: type | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not hasattr(step := cls.step, "_ends_a_step") or "step" in vars(cls):  # type: ignore[attr-defined]
            cls.step, cls._step_owner = _ending_a_step(step, cls), cls  # type: ignore[attr-defined]

    def _add_hook(self, table: int, hook: Function, prepend: bool = False) -> RemovableHandle:
        return add_hook(getattr(self, TABLES[table]), hook, prepend)

    def register_step_pre_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` before `step`. It may return new ones, as a pair."""
        return self._add_hook(0, hook)

    def register_step_post_hook(self, hook: Function) -> RemovableHandle:
        """Call `hook(optimizer, args, kwargs)` after `step`."""
        return self._add_hook(1, hook)

    def register_state_dict_pre_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` before `state_dict`."""
        return self._add_hook(2, hook, prepend)

    def register_state_dict_post_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` on the result. It may return another."""
        return self._add_hook(3, hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer, state_dict)` before loading. It may return another."""
        return self._add_hook(4, hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Function, prepend: bool = False
    ) -> RemovableHandle:
        """Call `hook(optimizer)` after loading."""
        return self._add_hook(5, hook, prepend)

    def _run_hooks(self, event: str, *value: Any) -> Any:
        """Pass `value`, if there is one, through the hooks of an event such as "state_dict_pre"."""
        for hook in list(getattr(self, f"_optimizer_{event}_hooks", {}).values()):
            if (changed := hook(self, *value)) is not None and value:
                value = (changed,)
        return value and value[0]

    def _step_hooks(self) -> tuple[list[Function], list[Function]]:
        """Those before and after. A wrapper that skips `__init__` leaves them to what it wraps."""
        if (before := vars(self).get(TABLES[0])) is None:
            return [], []
        after = vars(self)[TABLES[1]]
        return watched_hooks(_global_pre_hooks, before), watched_hooks(after, _global_post_hooks)


def _ending_a_step(step: Function, owner: type) -> Function:
    """Deferred work runs after `step`, and a replay applies only while its state is the same."""

    @functools.wraps(step)
    def call(*args: Any, **kwargs: Any) -> Any:
        optimizer = args[0]
        before, after = optimizer._step_hooks() if optimizer._step_owner is owner else ((), ())
        for hook in before:
            if (changed := hook(optimizer, args, kwargs)) is not None:
                args, kwargs = changed
        result = step(*args, **kwargs)
        for hook in after:
            hook(optimizer, args, kwargs)
        optimizer._guard_state()
        end_of_step()
        return result

    call._ends_a_step = True  # type: ignore[attr-defined]
    return call
