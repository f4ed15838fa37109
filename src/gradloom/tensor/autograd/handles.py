"""Tables of hooks, and the handles that take a hook out again."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Self

HookTable = dict[int, Any]


class RemovableHandle:
    """Takes off the hook that is stored under `id` in `hooks_dict`, and in each `extra_dict`."""

    _ids: ClassVar = itertools.count()

    def __init__(self, hooks_dict: HookTable, *, extra_dict: Any = None) -> None:
        extra = [extra_dict] if isinstance(extra_dict, dict) else extra_dict or []
        self.id, self._tables = next(self._ids), (hooks_dict, *extra)

    def remove(self) -> None:
        for table in self._tables:
            table.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __getstate__(self) -> tuple[Any, ...]:
        return self._tables[0], self.id, self._tables[1:]

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            # From the first release, where a handle was its own key.
            state = state["_hooks"], self
        table, self.id, *extra = state
        self._tables = table, *itertools.chain(*extra)


def add_hook(
    table: HookTable, hook: Callable[..., Any], prepend: bool = False, *marked_in: HookTable
) -> RemovableHandle:
    """Put `hook` last or first in `table`, and its id into the tables that stand for options."""
    if not callable(hook):
        raise TypeError(f"hook: expected a function, got {type(hook).__name__}")
    # A table that was unpickled may hold ids that this process has yet to give out.
    while (handle := RemovableHandle(table, extra_dict=marked_in)).id in table:
        pass
    table[handle.id] = hook
    for marks in marked_in:
        marks[handle.id] = True
    for other in list(table)[:-1] if prepend else ():
        table[other] = table.pop(other)
    return handle
