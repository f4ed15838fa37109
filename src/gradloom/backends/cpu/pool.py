"""The thread pool's Python side. Its workers live in the native loop of `pool.ll`."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import threading
from ctypes import c_char_p, c_int, c_int64, c_void_p
from importlib.resources import files

import numpy as np

from gradloom.backends.cpu.allocator import aligned_bytes
from gradloom.backends.cpu.jit import Jit, keep_forever
from gradloom.backends.cpu.machine import Machine, is_rationed

MAX_THREADS = 1024
# About half a millisecond: long enough to bridge the Python between two eager ops.
_SPINS_BEFORE_SLEEP = 16384
# Where processor time is scarce, only long enough to bridge two launches of a replay.
_RATIONED_SPINS = 1024
# Offsets, in words, into `%Pool` and `%Seat`.
_THREADS, _SEATS, _SEAT_WORDS, _LOCK, _SCRATCH, _SPINS = 3, 48, 32, 17, 18, 19
_HEAD_START, _HEAD_START_DONE = slice(32, 36), 33


def pool_source(machine: Machine) -> str:
    pause, argument = ("x86.sse2.pause", "") if machine.is_x86 else ("aarch64.hint", "i32 1")
    source = files(__package__).joinpath("pool.ll").read_text()
    source = source.replace("PAUSE_DECLARATION", f"declare void @llvm.{pause}({argument[:3]})")
    return source.replace("PAUSE_CALL", f"call void @llvm.{pause}({argument})")


def _system_functions() -> dict[str, int]:
    if sys.platform == "win32":
        yield_thread = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_thread = ctypes.CDLL(None).sched_yield
    # CPython's own locks are portable, and native code may use them without the GIL.
    functions = {
        "acquire_lock": ctypes.pythonapi.PyThread_acquire_lock,
        "release_lock": ctypes.pythonapi.PyThread_release_lock,
        "yield_thread": yield_thread,
    }
    return {name: ctypes.cast(each, c_void_p).value or 0 for name, each in functions.items()}


def _held_lock() -> int:
    api = ctypes.pythonapi
    lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", api))()
    ctypes.PYFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", api))(lock, 0)
    return lock


class Pool:
    """Whoever calls `replay` holds `lock`, and works as thread 0."""

    def __init__(self, jit: Jit, threads: int, scratch_bytes: int) -> None:
        names = "replay", "work", "allow_head_start", "pause_head_start", "wave"
        loaded = jit.load(pool_source(jit.machine), names, _system_functions())
        replay, work, allow, pause, self.wave = loaded
        signature = c_int64, c_char_p
        self.replay = ctypes.CFUNCTYPE(*signature)(replay)
        # For short work: winning the GIL back from a busy thread takes milliseconds.
        self.replay_keeping_gil = ctypes.PYFUNCTYPE(*signature)(replay)
        self._work = ctypes.CFUNCTYPE(None, c_void_p, c_int64)(work)
        self._allow = ctypes.PYFUNCTYPE(None, c_void_p, c_int64)(allow)
        self._pause = ctypes.CFUNCTYPE(None, c_void_p)(pause)
        self._scratch_bytes = scratch_bytes
        self.threads = threads
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)
        atexit.register(self._shut_down)

    def _shut_down(self) -> None:
        """Memory must not be torn down under a daemon thread's replay, or under a head start."""
        if self.lock.acquire(timeout=10):
            self.pause()

    def _start_afresh(self) -> None:
        self.lock = threading.RLock()
        # The head start that the workers serve, which keeps its memory alive.
        self.borrower: object = None
        self._words = aligned_bytes(8 * (_SEATS + MAX_THREADS * _SEAT_WORDS)).view(np.int64)
        self._words[:] = 0
        keep_forever(self._words)
        self.address = self._words.ctypes.data
        self._words[_THREADS] = self.staffed = 1
        self._seated = 0
        self._add_seat()

    def _add_seat(self) -> None:
        scratch = aligned_bytes(self._scratch_bytes)
        scratch[:64] = 0
        keep_forever(scratch)
        seat = self._words[_SEATS + self._seated * _SEAT_WORDS :]
        seat[_LOCK], seat[_SCRATCH] = _held_lock(), scratch.ctypes.data
        self._seated += 1

    def staff(self) -> None:
        """Bring the workers to `threads`. They start only when there is work to share."""
        self.pause()
        spins = _RATIONED_SPINS if is_rationed(self.threads) else _SPINS_BEFORE_SLEEP
        self._words[_SEATS + _SPINS :: _SEAT_WORDS] = spins
        while (thread := self._seated) < self.threads:
            self._add_seat()
            arguments = self.address, thread
            threading.Thread(None, self._work, f"gradloom-{thread}", arguments, daemon=True).start()
        self._words[_THREADS] = self.staffed = self.threads

    def lend(self, borrower: object, launches: int = 0, slots: int = 0) -> None:
        """End the head start, and begin one with these addresses. A replay only pauses it."""
        self.pause()
        # First, so that after Ctrl-C the old one cannot take the new count for its own.
        self.borrower = None
        self._words[_HEAD_START] = 0, 0, launches, slots
        self.borrower = borrower

    def allow(self, count: int) -> None:
        self._allow(self.address, count)

    def pause(self) -> None:
        self._pause(self.address)

    @property
    def done(self) -> int:
        """How many launches of the head start have finished."""
        return int(self._words[_HEAD_START_DONE])
