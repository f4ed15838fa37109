"""`gl.profile()`: where the time of a step goes."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from gradloom.backends import backends
from gradloom.backends.base import Event
from gradloom.graph.device import Device
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.dispatch import flush

__all__ = ["profile"]


class profile:
    """Times every kernel that runs on `device` inside the block, in any mode.

    ```python
    with gl.profile() as profile:
        step(x, y)
    print(profile.table())
    profile.export_chrome_trace("step.json")
    ```
    """

    def __init__(self, device: Any = "cpu") -> None:
        self._backend = backends[Device(device)]
        self._events: list[Event] = []

    def __enter__(self) -> profile:
        refuse_replay("a replay would not profile; put gl.profile() around the call")
        flush()
        if self._backend.timeline is not None:
            raise RuntimeError("profile: another profile is already running on this device")
        self._backend.timeline = self._events
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            flush()
        finally:
            self._backend.timeline = None

    def table(self, by: str = "op", rows: int | None = 30) -> str:
        """The slowest first. `by` is "op" (a row for each op and kernel) or "kernel".

        GB/s counts each operand once, so it is the least traffic that a kernel can have caused.
        """
        if by not in ("op", "kernel"):
            raise ValueError(f"table: expected by='op' or by='kernel', got {by!r}")
        groups = defaultdict(list)
        for event in self._events:
            groups[event.launch.function.name, event.launch.label * (by == "op")].append(event)
        times = {key: sum(event.duration for event in group) for key, group in groups.items()}
        total = sum(times.values())
        lines = [f"{'ms':>9}{'share':>7}{'calls':>7}{'GFLOP/s':>9}{'GB/s':>7}  {'kernel':<24}op"]
        for key in sorted(times, key=times.__getitem__, reverse=True)[:rows]:
            time, launches = max(times[key], 1), [event.launch for event in groups[key]]
            flops = sum(launch.flops for launch in launches)
            speed = f"{flops / time:.1f}" if flops else ""
            traffic = sum(launch.moved_bytes for launch in launches) / time
            figures = (
                f"{time / 1e6:9.3f}{time / total:7.1%}{len(launches):7}{speed:>9}{traffic:7.1f}"
            )
            lines.append(f"{figures}  {key[0]:<24}{key[1]}".rstrip())
        return "\n".join([*lines, f"{total / 1e6:9.3f}{'':7}{len(self._events):7}{'':18}total"])

    __str__ = table

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file for chrome://tracing or Perfetto."""
        events = [
            {
                "name": launch.label,
                "cat": launch.function.name,
                "ph": "X",
                "pid": 0,
                "tid": 0,
                "ts": (start - self._events[0].start) / 1e3,
                "dur": duration / 1e3,
                "args": {"flops": launch.flops, "bytes": launch.moved_bytes},
            }
            for launch, start, duration in self._events
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")
