"""`torch.utils.data.DataLoader`, whose workers are processes.

It is no subclass of gradloom's: libraries take a loader that has a `state_dict` for one that can be
resumed in the middle of an epoch, and the random state of these workers cannot be saved.
"""

from __future__ import annotations

import itertools
import multiprocessing
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, Generic

from gradloom.data.collate import default_collate, default_convert
from gradloom.data.datasets import IterableDataset, Sample
from gradloom.data.loader import NO_REPLAY, require_consistent
from gradloom.data.samplers import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    draw_seed,
    require_count,
)
from gradloom.graph.scalar import ceil_div
from gradloom.standin.workers import Exhausted, Fetcher, Workers
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.dispatch import end_of_step
from gradloom.tensor.mode import eagerly
from gradloom.tensor.ops.random import Generator

# The samplers were made from these, so a new value would be ignored.
_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


class _DatasetKind:
    Map, Iterable = 0, 1

    @staticmethod
    def create_fetcher(
        kind: int, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool
    ) -> Fetcher:
        (fetcher := Fetcher(dataset, auto_collation, collate_fn, drop_last)).restart()
        return fetcher


class _InfiniteConstantSampler(Sampler[None]):
    """A stream's sampler: it has no indices, and ends by itself."""

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)


class DataLoader(Generic[Sample]):
    """Iterates over a data set in batches, which `num_workers` processes prepare.

    Each worker has a copy of the data set, and its own seed for gradloom, Python and NumPy.
    """

    # Subclasses in other libraries switch this off by its mangled name.
    __initialized = False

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
        require_consistent(dataset, batch_size, shuffle, sampler, batch_sampler, drop_last, timeout)
        self.num_workers = require_count("DataLoader", "num_workers", num_workers, least=0)
        if num_workers:
            ahead = 2 if prefetch_factor is None else prefetch_factor
            prefetch_factor = require_count("DataLoader", "prefetch_factor", ahead)
        elif prefetch_factor is not None or persistent_workers:
            option = "persistent_workers" if persistent_workers else "prefetch_factor"
            raise ValueError(f"DataLoader: {option} expects num_workers > 0")
        self._dataset_kind = int(isinstance(dataset, IterableDataset))
        if self._dataset_kind == _DatasetKind.Iterable:
            sampler = _InfiniteConstantSampler()
        elif sampler is None and shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        elif sampler is None:
            sampler = SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate
        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.collate_fn = batch_size, drop_last, collate_fn
        self.generator, self.worker_init_fn, self.timeout = generator, worker_init_fn, timeout
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.multiprocessing_context, self.in_order = multiprocessing_context, in_order
        self._iterator: Any = None
        self._IterableDataset_len_called: int | None = None
        self.__initialized = True

    @property
    def multiprocessing_context(self) -> Any:
        return self.__multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        if context is not None and not self.num_workers:
            raise ValueError("DataLoader: multiprocessing_context expects num_workers > 0")
        if isinstance(context, str):
            context = multiprocessing.get_context(context)
        if context is not None and not isinstance(context, BaseContext):
            raise TypeError(
                f"DataLoader: expected a multiprocessing context or its name, got {context!r}"
            )
        self.__multiprocessing_context = context

    def __setattr__(self, name: str, value: Any) -> None:
        if self.__initialized and name in _FIXED:
            raise ValueError(f"DataLoader: {name} cannot be changed; make another loader")
        super().__setattr__(name, value)

    @property
    def _auto_collation(self) -> bool:
        return self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._auto_collation else self.sampler

    def __len__(self) -> int:
        if self._dataset_kind == _DatasetKind.Map:
            return len(self._index_sampler)
        count = self._IterableDataset_len_called = len(self.dataset)
        size = self.batch_size or 1
        return count // size if self.drop_last else ceil_div(count, size)

    def _get_iterator(self) -> _BaseDataLoaderIter:
        kind = _MultiProcessingDataLoaderIter if self.num_workers else _SingleProcessDataLoaderIter
        return kind(self)

    def __iter__(self) -> _BaseDataLoaderIter:
        if not (self.persistent_workers and self.num_workers):
            return self._get_iterator()
        if self._iterator is None or self._iterator._shutdown:
            self._iterator = self._get_iterator()
        else:
            self._iterator._reset(self)
        return self._iterator


class _BaseDataLoaderIter:
    """One epoch. It does not hold its loader, so that dropping both ends the workers at once."""

    _shutdown = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        refuse_replay(NO_REPLAY)
        self._dataset, self._collate_fn = loader.dataset, loader.collate_fn
        self._index_sampler, self._num_workers = loader._index_sampler, loader.num_workers
        self._dataset_fetcher = Fetcher(
            loader.dataset, loader._auto_collation, loader.collate_fn, loader.drop_last
        )
        _BaseDataLoaderIter._reset(self, loader)
        self._base_seed = draw_seed(loader.generator)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._sampler_iter, self._num_yielded = iter(self._index_sampler), 0

    def _next_index(self) -> Any:
        return next(self._sampler_iter)

    def _next_data(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> _BaseDataLoaderIter:
        return self

    def __next__(self) -> Any:
        refuse_replay(NO_REPLAY)
        end_of_step()
        # Random transforms vary their ops, so plans of whole batches would seldom be used twice.
        with eagerly():
            batch = self._next_data()
        self._num_yielded += 1
        return batch

    def __len__(self) -> int:
        return len(self._index_sampler)

    def __getstate__(self) -> Any:
        raise NotImplementedError("DataLoader: an epoch in progress cannot be pickled or copied")


class _SingleProcessDataLoaderIter(_BaseDataLoaderIter):
    def __init__(self, loader: DataLoader[Any]) -> None:
        if loader.timeout:
            raise ValueError("DataLoader: timeout expects num_workers > 0")
        super().__init__(loader)
        self._dataset_fetcher.restart()

    def _next_data(self) -> Any:
        if (batch := self._dataset_fetcher.fetch(self._next_index())) is Exhausted:
            raise StopIteration
        return batch


class _MultiProcessingDataLoaderIter(_BaseDataLoaderIter):
    """A slot that is emptied asks for the next batch, so the workers take turns."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        self._in_order, self._persistent_workers = loader.in_order, loader.persistent_workers
        self._pool = Workers(loader, self._dataset_fetcher, self._base_seed)
        self._workers = self._pool.processes
        weakref.finalize(self, self._pool.close)
        self._reset(loader, first_iter=True)

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return self._pool.is_closed

    def _shutdown_workers(self) -> None:
        self._requested.clear()
        self._pool.close()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if not first_iter:
            self._pool.restart()
            super()._reset(loader)
        self._requested = deque[tuple[int, int]]()
        for slot in self._pool.slots():
            self._request(slot)

    def _request(self, slot: tuple[int, int]) -> None:
        try:
            self._pool.request(*slot, self._next_index())
        except StopIteration:
            self._sampler_iter = iter(())
        else:
            self._requested.append(slot)

    def _next_data(self) -> Any:
        while self._requested:
            if self._shutdown:
                raise RuntimeError("DataLoader: an earlier error or Ctrl-C has ended the workers")
            awaited = [worker for worker, _ in self._requested]
            self._requested.remove(slot := self._pool.receive(awaited[: self._in_order or None]))
            batch = None
            try:
                batch = self._pool.take(*slot)
            finally:
                if batch is not Exhausted:
                    self._request(slot)
            if batch is not Exhausted:
                return batch
        if not self._persistent_workers:
            self._pool.close()
        raise StopIteration
