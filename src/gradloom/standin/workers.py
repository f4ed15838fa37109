"""A loader's worker processes.

Each has a few mailboxes and a pipe. The parent puts a batch's indices in a mailbox and sends its
number; the worker puts the batch there and sends the number back.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import random
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from gradloom.data.collate import default_collate
from gradloom.data.datasets import IterableDataset, fetch_batch
from gradloom.standin.mailbox import Mailbox
from gradloom.tensor.dispatch import flush
from gradloom.tensor.lazy.switch import set_deferred
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.devices import set_num_threads
from gradloom.tensor.ops.random import manual_seed

_RESTART, _STOP = "restart", "stop"
_POLL_SECONDS = 0.5
# How long a worker may take to finish its batch, which may be writing a file, before it is killed.
GRACE_SECONDS = 2.0


class Exhausted:
    """Takes the place of a batch at the end of a stream."""


class Fetcher:
    """Makes the batch that has the given indices or, from a stream, as many samples."""

    def __init__(self, dataset: Any, is_batched: bool, collate_fn: Any, drop_last: bool) -> None:
        self.dataset, self.collate_fn = dataset, collate_fn
        self.is_batched, self.drop_last = is_batched, drop_last
        self._stream: Iterator[Any] | None = None

    def restart(self) -> None:
        if isinstance(self.dataset, IterableDataset):
            self._stream = iter(self.dataset)

    def fetch(self, key: Any) -> Any:
        if self._stream is not None:
            wanted = len(key) if self.is_batched else 1
            if len(samples := list(islice(self._stream, wanted))) < wanted:
                # A user's iterator may start over if it is asked again.
                self._stream = iter(())
                if self.drop_last or not samples:
                    return Exhausted
            return self.collate_fn(samples if self.is_batched else samples[0])
        if self.is_batched:
            stacks = self.collate_fn is default_collate
            return fetch_batch(self.dataset, key, self.collate_fn, stacks)
        return self.collate_fn(self.dataset[key])


@dataclass(frozen=True)
class WorkerInfo:
    """Which worker this is. `dataset` is its own copy."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """None outside a loader's worker."""
    return _info


class _Verbatim(str):
    """A `KeyError` shows the `repr` of its message, which would run the lines together."""

    def __repr__(self) -> str:
        return str(self)


class _Failure:
    """An exception as text, since its traceback, and often the exception itself, cannot be sent."""

    def __init__(self, error: BaseException, worker: int) -> None:
        self.message = (
            f"Caught {type(error).__name__} in DataLoader worker process {worker}.\n"
            f"Original {''.join(traceback.format_exception(error))}"
        )
        self._kind = b""
        with suppress(Exception):
            self._kind = pickle.dumps(type(error))

    def error(self) -> BaseException:
        with suppress(Exception):
            kind = pickle.loads(self._kind)
            return kind(_Verbatim(self.message) if kind is KeyError else self.message)
        return RuntimeError(self.message)


def _exit_with_parent() -> None:
    parent, first = multiprocessing.parent_process(), os.getppid()
    assert parent is not None
    # The parent's later children keep its end of the pipe open, so the pipe alone does not tell.
    while parent.is_alive() and os.getppid() == first:
        parent.join(_POLL_SECONDS)
    os._exit(1)


def _set_up(info: WorkerInfo) -> None:
    global _info
    _info = info
    # Ctrl-C reaches every process of the terminal, and is the parent's to act on.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # No two samples need the same ops, so plans of whole batches would seldom be used twice.
    set_deferred(False)
    set_num_threads(1)
    mode.generator = None
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(np.random.SeedSequence(info.seed).generate_state(4))


def _work(
    info: WorkerInfo, fetcher: Fetcher, initialise: Any, pipe: Any, mailboxes: list[Mailbox]
) -> None:
    def failure_of(function: Callable[..., Any], *args: Any) -> _Failure | None:
        try:
            function(*args)
        except Exception as error:
            return _Failure(error, info.id)
        return None

    def answer(mailbox: Mailbox) -> None:
        mailbox.put(fetcher.fetch(mailbox.take()))

    _set_up(info)
    unready = initialise and failure_of(initialise, info.id)
    broken, orders = unready or failure_of(fetcher.restart), deque[Any]()
    with suppress(EOFError, ConnectionError):
        while True:
            # All that has come is read first, so that batches which nobody wants are not made.
            while not orders or pipe.poll():
                orders.append(order := pipe.recv())
                if order in (_RESTART, _STOP):
                    orders = deque([order])
            if (order := orders.popleft()) == _STOP:
                return
            if order == _RESTART:
                broken = unready or failure_of(fetcher.restart)
            elif failure := broken or failure_of(answer, mailboxes[order]):
                mailboxes[order].put(failure)
            pipe.send(order)


class Workers:
    """The parent's side. A *slot* is a worker's number and that of one of its mailboxes."""

    def __init__(self, loader: Any, fetcher: Fetcher, seed: int) -> None:
        self.processes: list[Any] = []
        self._pipes: list[Any] = []
        self._mailboxes: list[list[Mailbox]] = []
        self._owner, self._timeout, self.is_closed = os.getpid(), loader.timeout, False
        context = loader.multiprocessing_context or multiprocessing
        # Or each child would run the pending work again, and fail where that needs a GPU.
        flush()
        try:
            for number in range(loader.num_workers):
                ours, theirs = context.Pipe()
                self._pipes.append(ours)
                self._mailboxes.append([Mailbox() for _ in range(loader.prefetch_factor or 2)])
                info = WorkerInfo(number, loader.num_workers, seed + number, fetcher.dataset)
                args = info, fetcher, loader.worker_init_fn, theirs, self._mailboxes[-1]
                with theirs:
                    (process := context.Process(target=_work, args=args, daemon=True)).start()
                self.processes.append(process)
        except BaseException:
            self.close(grace=0)
            raise

    def slots(self) -> list[tuple[int, int]]:
        """All of them, with the workers taking turns."""
        workers, mailboxes = range(len(self.processes)), range(len(self._mailboxes[0]))
        return [(worker, mailbox) for mailbox in mailboxes for worker in workers]

    def request(self, worker: int, mailbox: int, key: Any) -> None:
        self._mailboxes[worker][mailbox].put(key)
        self._send(worker, mailbox)

    def _send(self, worker: int, order: Any) -> None:
        # A worker that has died is reported when its answer is due.
        with suppress(OSError):
            self._pipes[worker].send(order)

    def restart(self) -> None:
        """Drop what has been requested, and start each stream anew."""
        for worker in range(len(self.processes)):
            self._send(worker, _RESTART)
        for worker in range(len(self.processes)):
            while self.receive([worker])[1] != _RESTART:
                pass

    def receive(self, workers: list[int]) -> tuple[int, Any]:
        """The slot of the next answer from one of `workers`. If none comes, all are ended."""
        try:
            return self._receive(workers)
        except BaseException:
            self.close(grace=0)
            raise

    def _receive(self, workers: list[int]) -> tuple[int, Any]:
        pipes = {self._pipes[worker]: worker for worker in workers}
        deadline = time.monotonic() + (self._timeout or float("inf"))
        while (left := deadline - time.monotonic()) > 0:
            ready = wait([*pipes, *(x.sentinel for x in self.processes)], min(left, _POLL_SECONDS))
            for pipe in filter(ready.__contains__, pipes):
                with suppress(EOFError, OSError):
                    return pipes[pipe], pipe.recv()
            for number, process in enumerate(self.processes):
                if not process.is_alive():
                    raise RuntimeError(
                        f"DataLoader worker {number} (pid {process.pid}) exited unexpectedly: "
                        f"{_cause(process.exitcode)}"
                    )
        raise RuntimeError(f"DataLoader timed out after {self._timeout} seconds")

    def take(self, worker: int, mailbox: int) -> Any:
        value = self._mailboxes[worker][mailbox].take()
        if isinstance(value, _Failure):
            raise value.error()
        return value

    def close(self, grace: float = GRACE_SECONDS) -> None:
        # A forked child has a copy of this object, and may collect it.
        if self.is_closed or os.getpid() != self._owner:
            return
        self.is_closed, deadline = True, time.monotonic() + grace
        try:
            for worker in range(len(self.processes)):
                self._send(worker, _STOP)
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            for each in (*self._pipes, *(box for boxes in self._mailboxes for box in boxes)):
                each.close()


def _cause(status: int) -> str:
    if status >= 0:
        return f"its exit status is {status}; with num_workers=0 the cause may show"
    hint = ", as when memory runs out" if -status == getattr(signal, "SIGKILL", None) else ""
    return f"it was killed by signal: {signal.strsignal(-status)}{hint}"
