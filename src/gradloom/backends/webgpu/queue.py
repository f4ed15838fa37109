"""Collects dispatches into few command buffers, and their parameters into one upload.

A system's watchdog kills a command buffer that runs long, Metal's within a second, and wgpu then
hangs or reports success. So each is cut to the time that a weak GPU would take over it.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import wgpu

from gradloom.backends.webgpu.target import ALIGNMENT

_RING_BYTES = 4 << 20
_MOST_PARAMETER_BYTES = 4096
# The host waits after this many calls of `submit`, or bytes of uploads, lest they pile up.
_MOST_IN_FLIGHT, _MOST_STAGED_BYTES = 64, 256 << 20
_STAGING = wgpu.BufferUsage.MAP_WRITE | wgpu.BufferUsage.COPY_SRC

LONGEST_SUBMISSION_SECONDS = 0.05
# A weak integrated GPU computes about as fast as one CPU core, whose cycles a launch estimates.
_CYCLES_A_SECOND, _BYTES_A_SECOND, _SECONDS_A_COMMAND = 3e9, 10e9, 10e-6


def estimated_seconds(cycles: int, moved_bytes: int) -> float:
    return _SECONDS_A_COMMAND + max(cycles / _CYCLES_A_SECOND, moved_bytes / _BYTES_A_SECOND)


class _QueuedDispatch(NamedTuple):
    pipeline: Any
    group: Any
    parameters_at: int
    grid: tuple[int, int]
    seconds: float


class _Copy(NamedTuple):
    arguments: tuple[Any, ...]
    seconds: float


def _batches(commands: list[Any]) -> Iterator[list[Any]]:
    start, seconds = 0, 0.0
    for end, command in enumerate(commands):
        seconds += command.seconds
        if seconds > LONGEST_SUBMISSION_SECONDS and end > start:
            yield commands[start:end]
            start, seconds = end, command.seconds
    yield commands[start:]


@contextmanager
def as_memory_error() -> Iterator[None]:
    """wgpu reports a lack of memory as it does any other failure, such as a lost device."""
    try:
        yield
    except wgpu.GPUError as error:
        if isinstance(error, wgpu.GPUOutOfMemoryError) or "memory" in str(error).lower():
            # Its traceback is a cycle, which would keep the tensors of every caller alive.
            raise MemoryError from error.with_traceback(None)
        raise


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the end. Only the main thread gets it."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    presses = []
    signal.signal(signal.SIGINT, lambda *press: presses.append(press))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for press in presses:
            handler(*press)


class Queue:
    """`write` and `read` raise MemoryError if there is no room for the copy that they make."""

    def __init__(self, device: Any) -> None:
        self._device, self._queue = device, device.queue
        usage = wgpu.BufferUsage
        self._ring = device.create_buffer(
            size=_RING_BYTES + _MOST_PARAMETER_BYTES,
            usage=usage.UNIFORM | usage.COPY_DST | usage.COPY_SRC,
        )
        kind = {"type": "uniform", "has_dynamic_offset": True}
        self.parameter_layout = device.create_bind_group_layout(
            entries=[{"binding": 0, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind}]
        )
        resource = {"buffer": self._ring, "offset": 0, "size": _MOST_PARAMETER_BYTES}
        self._parameter_group = device.create_bind_group(
            layout=self.parameter_layout, entries=[{"binding": 0, "resource": resource}]
        )
        self._parameters = bytearray()
        # What is not yet submitted.
        self.waiting: list[_QueuedDispatch | _Copy] = []
        self.submissions = self._in_flight = self._staged_bytes = 0

    def dispatch(
        self, pipeline: Any, group: Any, words: bytes, grid: tuple[int, int], seconds: float
    ) -> None:
        if len(self._parameters) > _RING_BYTES:
            self.submit()
        start = len(self._parameters)
        self._parameters += words + bytes(-len(words) % ALIGNMENT)
        self.waiting.append(_QueuedDispatch(pipeline, group, start, grid, seconds))

    def copy(self, source: Any, start: int, out: Any, place: int, nbytes: int) -> None:
        seconds = estimated_seconds(0, 2 * nbytes)
        self.waiting.append(_Copy((source, start, out, place, nbytes), seconds))

    def submit(self) -> None:
        if not self.waiting:
            return
        # The commands are of ops that have returned, so none may be lost or run twice.
        with _uninterrupted():
            commands, parameters = self.waiting, self._parameters
            self.waiting, self._parameters = [], bytearray()
            if parameters:
                self._queue.write_buffer(self._ring, 0, parameters)
            for batch in _batches(commands):
                self._queue.submit([self._encoded(batch)])
                self.submissions += 1
        self._in_flight += 1
        if self._in_flight >= _MOST_IN_FLIGHT:
            self.wait()

    def _encoded(self, commands: list[Any]) -> Any:
        encoder = self._device.create_command_encoder()
        for kind, run in groupby(commands, type):
            if kind is not _QueuedDispatch:
                for copy in run:
                    encoder.copy_buffer_to_buffer(*copy.arguments)
                continue
            compute = encoder.begin_compute_pass()
            for pipeline, group, parameters_at, grid, _ in run:
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, group)
                compute.set_bind_group(1, self._parameter_group, (parameters_at,))
                compute.dispatch_workgroups(*grid)
            compute.end()
        return encoder.finish()

    def write(self, buffer: Any, start: int, data: Any) -> None:
        if self._staged_bytes >= _MOST_STAGED_BYTES:
            self.wait()
        # wgpu's own `write_buffer` loses the device for good if it runs out of memory.
        with as_memory_error():
            staged = self._device.create_buffer(
                size=data.nbytes, usage=_STAGING, mapped_at_creation=True
            )
        staged.write_mapped(data)
        staged.unmap()
        self._staged_bytes += data.nbytes
        self.copy(staged, 0, buffer, start, data.nbytes)

    def read(self, buffer: Any, start: int, nbytes: int) -> memoryview:
        self._in_flight = self._staged_bytes = 0
        self.submit()
        with as_memory_error():
            return self._queue.read_buffer(buffer, start, nbytes)

    def wait(self) -> None:
        self.read(self._ring, 0, 4)
