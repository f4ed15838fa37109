"""`torch.profiler`, over `gl.profile`. It times fused kernels, and not PyTorch's ops."""

from __future__ import annotations

import enum
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gradloom as gl
from gradloom.graph.device import CPU
from gradloom.standin import accelerator
from gradloom.standin.marks import block as record_function
from gradloom.standin.marks import no as kineto_available

__all__ = [
    "ProfilerAction", "ProfilerActivity", "kineto_available", "profile", "record_function",
    "schedule", "supported_activities", "tensorboard_trace_handler",
]  # fmt: skip

ProfilerActivity = enum.Enum("ProfilerActivity", "CPU XPU MTIA CUDA HPU PrivateUse1")
ProfilerAction = enum.Enum("ProfilerAction", "NONE WARMUP RECORD RECORD_AND_SAVE", start=0)


def supported_activities() -> set[Any]:
    return {ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * accelerator.is_available()}


def schedule(
    *, wait: int, warmup: int, active: int, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], Any]:
    """What to do at each step: cycles of waiting, warming up and recording."""
    if min(wait, warmup, active - 1, repeat, skip_first) < 0:
        raise ValueError("schedule: expected an active step, and no negative count")

    def action(step: int) -> Any:
        cycle, place = divmod(step - skip_first, wait + warmup + active)
        if cycle < 0 or 0 < repeat <= cycle or place < wait:
            return ProfilerAction.NONE
        if place < wait + warmup:
            return ProfilerAction.WARMUP
        is_last = place == wait + warmup + active - 1
        return ProfilerAction.RECORD_AND_SAVE if is_last else ProfilerAction.RECORD

    return action


def tensorboard_trace_handler(dir_name: str, worker_name: str | None = None) -> Any:
    def save(finished: profile) -> None:
        (folder := Path(dir_name)).mkdir(parents=True, exist_ok=True)
        name = f"{worker_name or os.getpid()}.{time.time_ns()}.pt.trace.json"
        finished.export_chrome_trace(folder / name)

    return save


class _Averages(list[SimpleNamespace]):
    """A count and a total time, in microseconds, for each fused op."""

    def __init__(self, recording: gl.profile, is_host: bool) -> None:
        self._recording, times = recording, defaultdict(list)
        for event in recording._events:
            times[event.launch.label].append(event.duration / 1e3)
        for key, each in times.items():
            totals = {
                f"{own}{where}_time_total": sum(each) * ((where == "cpu") == is_host)
                for own in ("", "self_")
                for where in ("cpu", "device")
            }
            self.append(SimpleNamespace(key=key, count=len(each), **totals))

    def table(self, sort_by: str | None = None, row_limit: int = 100, **layout: Any) -> str:
        """Always the slowest first."""
        return self._recording.table(rows=row_limit if row_limit > 0 else None)

    __str__ = table


class profile:
    """Records the GPU if there is one and `activities` allow it, and otherwise the CPU.

    Requests for more detail, such as `record_shapes` and `with_stack`, add nothing.
    """

    def __init__(
        self,
        *,
        activities: Iterable[Any] | None = None,
        schedule: Callable[[int], Any] | None = None,
        on_trace_ready: Callable[[profile], Any] | None = None,
        **details: Any,
    ) -> None:
        wants_gpu = activities is None or ProfilerActivity.CUDA in activities
        self._device = accelerator.chosen() if wants_gpu else CPU
        self.schedule = schedule or (lambda step: ProfilerAction.RECORD)
        self.on_trace_ready, self.step_num = on_trace_ready, 0
        self._recording, self._is_running = gl.profile(self._device), False

    def _is_due(self) -> bool:
        action = self.schedule(self.step_num)
        return action in (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)

    def start(self) -> None:
        if self._is_due() and not self._is_running:
            self._recording, self._is_running = gl.profile(self._device).__enter__(), True

    def stop(self) -> None:
        if self._is_running:
            self._is_running = False
            self._recording.__exit__()
            if self.on_trace_ready is not None:
                self.on_trace_ready(self)

    def step(self) -> None:
        ends_cycle = self.schedule(self.step_num) is ProfilerAction.RECORD_AND_SAVE
        self.step_num += 1
        if ends_cycle or not self._is_due():
            self.stop()
        self.start()

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def key_averages(self, *grouping: Any, **more_grouping: Any) -> _Averages:
        return _Averages(self._recording, self._device is CPU)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        self._recording.export_chrome_trace(path)


class _OlderProfile(profile):
    def __init__(
        self,
        enabled: bool = True,
        *,
        use_cuda: bool = False,
        use_device: Any = None,
        **details: Any,
    ) -> None:
        super().__init__(
            activities=None if use_cuda or use_device else [ProfilerActivity.CPU],
            schedule=None if enabled else lambda step: ProfilerAction.NONE,
        )

    function_events = property(profile.key_averages)

    def table(self, *args: Any, **options: Any) -> str:
        return self.key_averages().table(*args, **options)

    __str__ = table


OLDER = {"profile": _OlderProfile, "record_function": record_function}
