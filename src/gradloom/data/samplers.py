"""The order in which samples are visited."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from gradloom.graph.scalar import ceil_div
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.random import Generator
from gradloom.tensor.ops.sampling import randint

Index = TypeVar("Index", covariant=True)


def draw_seed(generator: Generator | None) -> int:
    """One draw from `generator`, or from the default one."""
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator: expected a gl.Generator, got {type(generator).__name__}")
    return randint(1 << 62, (), generator=generator, device="cpu").item()


def host_random(generator: Generator | None) -> np.random.Generator:
    """A NumPy stream, for numbers that the host uses, seeded by one draw from `generator`."""
    return np.random.default_rng(draw_seed(generator))


def require_count(op: str, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{op}: expected {name} as an integer of at least {least}, got {value!r}")
    return int(value)


class Sampler(Generic[Index]):
    """The indices of one epoch. A subclass defines `__iter__`, and usually `__len__`."""

    def __iter__(self) -> Iterator[Index]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__()")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` indices: independent with `replacement`, and otherwise shuffle by shuffle."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        if not len(data_source):
            raise ValueError("RandomSampler: expected at least one sample, got an empty data set")
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        require_count("RandomSampler", "num_samples", self.num_samples)

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        random, size, count = host_random(self.generator), len(self.data_source), len(self)
        for start in range(0, count, size):
            left = min(size, count - start)
            yield from random.choice(size, left, replace=self.replacement).tolist()

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[Any]):
    """The given `indices`, shuffled."""

    def __init__(self, indices: Any, generator: Generator | None = None) -> None:
        self.indices = indices.tolist() if isinstance(indices, Tensor) else indices
        self.generator = generator

    def __iter__(self) -> Iterator[Any]:
        order = host_random(self.generator).permutation(len(self))
        return (self.indices[place] for place in order.tolist())

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn with a chance in proportion to its weight."""

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        op, self.weights = "WeightedRandomSampler", np.array(weights, np.float64)
        self.num_samples = require_count(op, "num_samples", num_samples)
        self.replacement, self.generator = replacement, generator
        if self.weights.ndim != 1:
            raise ValueError(f"{op}: expected 1-d weights, got shape {list(self.weights.shape)}")
        if (bad := self.weights[~np.isfinite(self.weights) | (self.weights < 0)]).size:
            raise ValueError(f"{op}: expected finite weights of at least 0, got {bad[0]}")
        needed, found = 1 if replacement else num_samples, np.count_nonzero(self.weights)
        if found < needed:
            raise ValueError(f"{op}: expected at least {needed} positive weights, got {found}")

    def __iter__(self) -> Iterator[int]:
        random, weights = host_random(self.generator), np.asarray(self.weights, np.float64)
        drawn = random.choice(len(weights), len(self), self.replacement, weights / weights.sum())
        return iter(drawn.tolist())

    def __len__(self) -> int:
        return self.num_samples


class DistributedSampler(Sampler[Index]):
    """The share of `rank`, one of `num_replicas` that are equally long.

    The first indices are repeated to fill them or, with `drop_last`, the last are left out. All
    ranks shuffle alike, by `seed` and the number that `set_epoch` was given.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        op = "DistributedSampler"
        self.num_replicas = require_count(op, "num_replicas", num_replicas)
        self.rank = require_count(op, "rank", rank, least=0)
        if self.rank >= self.num_replicas:
            raise ValueError(f"{op}: expected a rank below {num_replicas}, got {rank}")
        self.dataset, self.drop_last = dataset, drop_last
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0
        share, left_over = divmod(len(dataset), self.num_replicas)
        self.num_samples = share + (left_over > 0 and not drop_last)
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, or all have the same order."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Index]:
        order = np.arange(len(self.dataset))
        if self.shuffle:
            host_random(Generator().manual_seed(self.seed + self.epoch)).shuffle(order)
        return iter(np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist())

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """Lists of `batch_size` indices from `sampler`. With `drop_last`, no shorter one at the end."""

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler, self.drop_last = sampler, drop_last
        self.batch_size = require_count("BatchSampler", "batch_size", batch_size)

    def __iter__(self) -> Iterator[list[Any]]:
        indices, least = iter(self.sampler), self.batch_size if self.drop_last else 1
        while len(batch := list(islice(indices, self.batch_size))) >= least:
            yield batch

    def __len__(self) -> int:
        count = len(self.sampler)  # type: ignore[arg-type]
        return count // self.batch_size if self.drop_last else ceil_div(count, self.batch_size)
