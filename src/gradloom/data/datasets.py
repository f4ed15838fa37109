"""Data sets, and ways to cut and join them."""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from math import isclose
from typing import Any, Generic, TypeVar

import numpy as np

from gradloom.data.samplers import host_random
from gradloom.graph.dtypes import int64
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.dispatch import from_host
from gradloom.tensor.ops.lookup import take_rows
from gradloom.tensor.ops.random import Generator

Sample = TypeVar("Sample", covariant=True)


class Dataset(Generic[Sample]):
    """Samples by index. A subclass defines `__getitem__` and `__len__`.

    It may also define `__getitems__(indices)`, which returns the samples of a batch as a list.
    """

    def __getitem__(self, index: Any) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__()")

    def __add__(self, other: Dataset[Sample]) -> ConcatDataset[Sample]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Sample]):
    """A stream of samples. A subclass defines `__iter__`."""

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__()")

    def __add__(self, other: Any) -> Any:
        return ChainDataset([self, other])


class ChainDataset(IterableDataset[Any]):
    """The samples of each of the streams `datasets` in turn."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = datasets

    def __iter__(self) -> Iterator[Any]:
        for each in self.datasets:
            if not isinstance(each, IterableDataset):
                raise TypeError(f"ChainDataset: expected streams, got {type(each).__name__}")
            yield from each

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


class StackDataset(Dataset[Any]):
    """Sample `i` is that of each data set: in a tuple or, if they are given by name, in a dict."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if bool(args) == bool(kwargs):
            raise ValueError("StackDataset: expected data sets either by position or by name")
        self.datasets: Any = args or kwargs
        if len(lengths := {len(each) for each in self._parts()}) > 1:
            raise ValueError(f"StackDataset: expected one length, got {sorted(lengths)}")

    def _parts(self) -> Iterable[Any]:
        return self.datasets.values() if isinstance(self.datasets, dict) else self.datasets

    def _joined(self, parts: Iterable[Any]) -> Any:
        return dict(zip(self.datasets, parts)) if isinstance(self.datasets, dict) else tuple(parts)

    def __getitem__(self, index: Any) -> Any:
        return self._joined([each[index] for each in self._parts()])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if type(self).__getitem__ is not StackDataset.__getitem__:
            return [self[index] for index in indices]
        columns = [_samples(each, indices) for each in self._parts()]
        return [self._joined(row) for _, *row in zip(indices, *columns, strict=True)]

    def __len__(self) -> int:
        return min(map(len, self._parts()))


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample `i` is row `i` of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        require_tensor("TensorDataset", *tensors)
        if len({tensor.shape[:1] for tensor in tensors}) != 1 or not tensors[0].ndim:
            raise ShapeError(
                "TensorDataset: expected tensors of one length, "
                f"got shapes {[list(tensor.shape) for tensor in tensors]}"
            )
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[Sample], indices: Any) -> None:
        self.dataset = dataset
        self.indices = indices.tolist() if isinstance(indices, Tensor) else indices

    def __getitem__(self, index: Any) -> Sample:
        if isinstance(index, list):
            return self.dataset[[self.indices[each] for each in index]]
        return self.dataset[self.indices[index]]

    def __getitems__(self, indices: Sequence[Any]) -> list[Sample]:
        if type(self).__getitem__ is not Subset.__getitem__:
            return [self[index] for index in indices]
        return _samples(self.dataset, [self.indices[index] for index in indices])

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Sample]):
    """The samples of each of `datasets` in turn."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: expected at least one data set")
        if any(isinstance(each, IterableDataset) for each in self.datasets):
            raise TypeError("ConcatDataset: expected data sets with an index, got a stream")
        self.cumulative_sizes = self.cumsum(self.datasets)

    @staticmethod
    def cumsum(sequence: Iterable[Any]) -> list[int]:
        """Where each data set ends."""
        return list(accumulate(map(len, sequence)))

    def __getitem__(self, index: int) -> Sample:
        index = _position("ConcatDataset", index, len(self))
        part = bisect_right(self.cumulative_sizes, index)
        return self.datasets[part][index - (self.cumulative_sizes[part - 1] if part else 0)]

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def _position(op: str, index: Any, size: int) -> int:
    if not -size <= (index := operator.index(index)) < size:
        raise IndexError(f"{op}: index {index} is out of range for {size} samples")
    return index % size


def random_split(
    dataset: Any, lengths: Sequence[float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Disjoint random subsets, of `lengths` that add up to the data set's length or to 1."""
    total, sizes = len(dataset), [int(length) for length in lengths]
    if isclose(sum(lengths), 1):
        sizes = [int(total * share) for share in lengths]
        for extra in range(total - sum(sizes)):
            sizes[extra % len(sizes)] += 1
    if sum(sizes) != total or min(lengths, default=0) < 0:
        raise ValueError(
            f"random_split: expected lengths that add up to {total} or to 1, got {list(lengths)}"
        )
    order = host_random(generator).permutation(total).tolist()
    return [Subset(dataset, order[a:b]) for a, b in pairwise(accumulate(sizes, initial=0))]


def _indexes_like(dataset: Any, kind: type[Any]) -> bool:
    """Whether `dataset` is a `kind` whose subclass, if any, leaves the samples as they are."""
    return all(
        getattr(type(dataset), name, None) is getattr(kind, name, None)
        for name in ("__getitem__", "__getitems__")
    )


def _samples(dataset: Any, indices: Sequence[Any]) -> Any:
    several = getattr(dataset, "__getitems__", None)
    return several(indices) if several else [dataset[index] for index in indices]


def fetch_batch(dataset: Any, indices: Sequence[Any], collate: Any, stacks: bool) -> Any:
    """The collated samples. Where `collate` just `stacks`, tensors give all rows at once."""
    while _indexes_like(dataset, Subset):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    if stacks and _indexes_like(dataset, TensorDataset):
        ids, size = np.asarray(indices), len(dataset.tensors[0])
        if ids.ndim == 1 and ids.dtype.kind == "i":
            for extreme in (ids.min(), ids.max()):
                _position("TensorDataset", extreme, size)
            ids = ids.astype(np.int64) % size
            return [take_rows("batch", x, from_host(ids, int64, x.device)) for x in dataset.tensors]
    return collate(_samples(dataset, indices))
