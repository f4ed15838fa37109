"""`DataLoader`: batches in an order, and with random draws, that one seed per epoch decides."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from gradloom.data.collate import default_collate, default_convert
from gradloom.data.datasets import IterableDataset, Sample, fetch_batch
from gradloom.data.samplers import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    draw_seed,
    require_count,
)
from gradloom.graph.dtypes import int64
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.dispatch import end_of_step
from gradloom.tensor.mode import eagerly, switched
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.ops.random import Generator

_END = object()
NO_REPLAY = "a replay would not load another batch; pass the batch as an argument"


def get_worker_info() -> None:
    """Always None: one thread reads a whole stream, so a data set has nothing to share out."""


def _stream(seed: int) -> Generator:
    """A generator that costs nothing until it is drawn from."""
    generator = Generator()
    generator._seed = seed
    return generator


def _drawing_from(generator: Generator, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` under the same modes in any thread."""
    with eagerly(), switched(generator=generator, grad_enabled=True, autocast=None):
        return function(*args)


def require_consistent(
    dataset: Any,
    batch_size: int | None,
    shuffle: bool | None,
    sampler: Any,
    batch_sampler: Any,
    drop_last: bool,
    timeout: float,
) -> None:
    """Refuse a loader's arguments if they contradict each other."""
    samples, batches = sampler is not None, batch_sampler is not None
    for clash, problem in (
        (
            isinstance(dataset, IterableDataset) and (shuffle or samples or batches),
            "an IterableDataset sets its order",
        ),
        (samples and shuffle, "expected a sampler or shuffle=True, got both"),
        (
            batches and (batch_size != 1 or shuffle or samples or drop_last),
            "a batch_sampler takes the place of batch_size, shuffle, sampler and drop_last",
        ),
        (batch_size is None and drop_last, "drop_last expects a batch_size"),
        (timeout < 0, f"expected a timeout of at least 0, got {timeout}"),
    ):
        if clash:
            raise ValueError(f"DataLoader: {problem}")


@dataclass
class _Epoch:
    """What it takes to repeat an epoch, and how far it has got."""

    seed: int
    # The states that the samplers' own generators had at its start.
    sampler_states: list[int]
    batches_done: int = 0
    finished: bool = False


class DataLoader(Generic[Sample]):
    """Iterates over a data set in batches.

    `num_workers` threads prepare up to `prefetch_factor` batches each. Their number changes neither
    the order nor what `gl.rand` and the random transforms draw inside the data set.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        self._is_stream = isinstance(dataset, IterableDataset)
        if not hasattr(dataset, "__getitem__"):
            raise TypeError(
                "DataLoader: expected a data set with __getitem__ or an IterableDataset, "
                f"got {type(dataset).__name__}"
            )
        require_consistent(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last, timeout)
        if sampler is None and not self._is_stream:
            sampler = RandomSampler(dataset) if shuffle else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_size = require_count("DataLoader", "batch_size", batch_size)
            batch_sampler = BatchSampler(
                dataset if sampler is None else sampler, batch_size, drop_last
            )
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.generator = batch_size, drop_last, generator
        self.collate_fn = collate_fn or (
            default_convert if batch_sampler is None else default_collate
        )
        self.num_workers = require_count("DataLoader", "num_workers", num_workers, least=0)
        ahead = 2 if prefetch_factor is None else prefetch_factor
        self.prefetch_factor = require_count("DataLoader", "prefetch_factor", ahead)
        self.timeout, self.worker_init_fn, self.pin_memory = timeout, worker_init_fn, pin_memory
        self._epoch: _Epoch | None = None
        self._resumes = False

    def _source(self) -> Any:
        """Yields, for each batch, its indices or, from a stream, its samples."""
        if self.batch_sampler is not None:
            return self.batch_sampler
        return self.dataset if self._is_stream else self.sampler

    def __len__(self) -> int:
        return len(self._source())

    def _sampler_generators(self) -> list[Generator]:
        owners = self.sampler, self.batch_sampler, getattr(self.batch_sampler, "sampler", None)
        found = dict.fromkeys(getattr(owner, "generator", None) for owner in owners)
        return [each for each in found if isinstance(each, Generator)]

    def __iter__(self) -> Iterator[Any]:
        refuse_replay(NO_REPLAY)
        if self._epoch is None or not self._resumes:
            self._epoch = _Epoch(draw_seed(self.generator), _states(self._sampler_generators()))
        else:
            _restore(self._sampler_generators(), self._epoch.sampler_states)
        self._resumes = False
        return _Batches(self, self._epoch)

    def _fetch(self, key: Any) -> Any:
        if self.batch_sampler is None:
            return self.collate_fn(self.dataset[key])
        return fetch_batch(self.dataset, key, self.collate_fn, self.collate_fn is default_collate)

    def _jobs(self, seed: int, done: int) -> Iterator[Callable[[], Any]]:
        """A call for each batch that is left. Those of a stream must run in order."""
        source = _stream(seed)
        keys = _skipping(self._source(), done)
        if self._is_stream:
            batches = map(self.collate_fn, keys)
            yield from itertools.repeat(partial(_drawing_from, source, next, batches, _END))
        seed += done
        while (key := _drawing_from(source, next, keys, _END)) is not _END:
            yield partial(_drawing_from, _stream(seed := seed + 1), self._fetch, key)

    def _own_generators(self) -> list[Generator]:
        return [each for each in (self.generator, *self._sampler_generators()) if each is not None]

    def state_dict(self) -> dict[str, Any]:
        """Plain values that say where the latest iteration stands."""
        running = self._epoch is not None and not self._epoch.finished
        return {
            "epoch": dict(vars(self._epoch)) if running else None,
            "generators": _states(self._own_generators()),
            "layout": self._layout(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Let the next iteration go on from where `state_dict` was taken."""
        if state_dict.get("layout") != self._layout():
            raise ValueError(
                f"DataLoader.load_state_dict: expected a loader with {self._layout()}, "
                f"got {state_dict.get('layout')}"
            )
        _restore(self._own_generators(), state_dict["generators"])
        self._epoch = state_dict["epoch"] and _Epoch(**state_dict["epoch"])
        self._resumes = True

    def _layout(self) -> dict[str, Any]:
        return {
            "samples": len(self.dataset) if hasattr(self.dataset, "__len__") else None,
            "batch_size": self.batch_size,
            "sampler": type(self.sampler).__name__,
            "generators": len(self._own_generators()),
        }


def _skipping(source: Iterable[Any], count: int) -> Iterator[Any]:
    """Lazy, so that `iter(source)` too runs inside the first `next`, under its generator."""
    yield from itertools.islice(source, count, None)


def _states(generators: list[Generator]) -> list[int]:
    return [generator.get_state().item() for generator in generators]


def _restore(generators: list[Generator], states: list[int]) -> None:
    for generator, state in zip(generators, states):
        generator.set_state(tensor(state, dtype=int64, device="cpu"))


class _Batches:
    """One epoch's batches, in order. Its threads end with the epoch, or when it is dropped."""

    def __init__(self, loader: DataLoader[Any], epoch: _Epoch) -> None:
        self._pool: ThreadPoolExecutor | None = None
        self._loader, self._epoch, self._jobs = (
            loader,
            epoch,
            loader._jobs(epoch.seed, epoch.batches_done),
        )
        self._pending: deque[Future[Any]] = deque()
        if loader.num_workers:
            threads = 1 if loader._is_stream else loader.num_workers
            self._pool = ThreadPoolExecutor(threads, "gradloom-loader")
            self._run = _initialising(loader.worker_init_fn, epoch.seed)

    def __iter__(self) -> _Batches:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        refuse_replay(NO_REPLAY)
        end_of_step()
        job = None if self._epoch.finished else self._next_job()
        # Counted first, so that a batch which fails is passed over by a resume as well.
        self._epoch.batches_done += 1
        try:
            batch = _END if job is None else job()
        except StopIteration as error:
            raise RuntimeError("DataLoader: the data set raised StopIteration") from error
        except KeyboardInterrupt:
            self._epoch.batches_done -= 1
            raise
        if batch is _END:
            self._epoch.finished = True
            self.__del__()
            raise StopIteration
        return batch

    def _next_job(self) -> Callable[[], Any] | None:
        if self._pool is None:
            return next(self._jobs, None)
        room = self._loader.num_workers * self._loader.prefetch_factor + 1 - len(self._pending)
        jobs = itertools.islice(self._jobs, room)
        self._pending.extend(self._pool.submit(self._run, job) for job in jobs)
        return partial(self._result, self._pending.popleft()) if self._pending else None

    def _result(self, future: Future[Any]) -> Any:
        if (timeout := self._loader.timeout) and not wait([future], timeout).done:
            raise TimeoutError(f"DataLoader: no batch after {timeout} seconds")
        return future.result()

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)


def _initialising(initialise: Callable[[int], None] | None, seed: int) -> Callable[[Any], Any]:
    """Runs jobs, after `initialise` in each new thread, whose errors reach the caller as theirs."""
    thread, numbers = threading.local(), itertools.count()

    def run(job: Callable[[], Any]) -> Any:
        if initialise is not None and not vars(thread):
            # A seed for each worker and epoch. Those above the epoch's belong to its batches.
            worker = next(numbers)
            _drawing_from(_stream((seed - 1 - worker) % 2**64), initialise, worker)
            thread.is_ready = True
        return job()

    return run
