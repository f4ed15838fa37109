"""Batches of sequences of unequal lengths."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import numpy as np

from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import float16, float32, float64, int64
from gradloom.graph.spec import ShapeError
from gradloom.tensor.compile.trace import guarded_read, must_replay
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.dispatch import from_host, to_host
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.joining import cat, stack
from gradloom.tensor.ops.layers.recurrent import zero_padding
from gradloom.tensor.ops.lookup import CheckRange, check_range, scatter_rows, take_rows
from gradloom.tensor.ops.writes import filled

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


def _integers(values: Any, device: Device) -> Tensor:
    return from_host(np.ascontiguousarray(values, np.int64), int64, device)


def _packed_places(batch_sizes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Where each row of PyTorch's packed data lies among the flattened `[steps, batch]`."""
    time, rank = np.nonzero(np.arange(len(order)) < batch_sizes[:, None])
    return time * len(order) + order[rank]


@dataclass(init=False, eq=False)
class PackedSequence:
    """A batch of sequences with their lengths, which a recurrent layer takes and returns.

    It stays padded inside, so its shapes do not depend on the lengths and a compiled step serves
    them all. `data`, `batch_sizes` and the two orders are worked out when asked for, in eager mode.
    """

    # `[steps, batch, ...]` in the caller's order, with zeros past each length.
    padded: Tensor
    lengths: Tensor
    is_sorted: bool
    _fields = ("data", "batch_sizes", "sorted_indices", "unsorted_indices")

    def __init__(
        self,
        data: Tensor,
        batch_sizes: Tensor,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> None:
        require_tensor("PackedSequence", data, batch_sizes)
        sizes = to_host("PackedSequence", batch_sizes)
        is_valid = sizes.ndim == 1 and sizes.size and sizes[-1] > 0 and all(np.diff(sizes) <= 0)
        if not is_valid or data.shape[:1] != (sizes.sum(),):
            raise ValueError(
                "PackedSequence: expected positive batch sizes that never rise and that add up to "
                f"the rows of data {list(data.shape)}, got {sizes.tolist()}"
            )
        order = ranks = np.arange(sizes[0])
        if sorted_indices is not None:
            order = to_host("PackedSequence", sorted_indices)
        if not np.array_equal(np.sort(order), ranks) or (
            unsorted_indices is not None
            and not np.array_equal(to_host("PackedSequence", unsorted_indices), np.argsort(order))
        ):
            raise ValueError(
                f"PackedSequence: expected an order of {len(ranks)} sequences and its inverse, "
                f"got the order {order.tolist()}"
            )
        places = _integers(_packed_places(sizes, order), data.device)
        rows = scatter_rows("pack", data, places, len(sizes) * len(order))
        self.padded = rows.unflatten(0, (len(sizes), len(order)))
        self.lengths = _integers((ranks < sizes[:, None]).sum(0)[np.argsort(order)], data.device)
        self.is_sorted = sorted_indices is None

    @classmethod
    def _of(cls, padded: Tensor, lengths: Tensor, is_sorted: bool) -> PackedSequence:
        packed = cls.__new__(cls)
        packed.padded, packed.lengths, packed.is_sorted = padded, lengths, is_sorted
        return packed

    def _order(self) -> np.ndarray:
        return np.argsort(-to_host("PackedSequence", self.lengths), kind="stable")

    def _batch_sizes(self) -> np.ndarray:
        lengths = to_host("PackedSequence", self.lengths)
        return (np.arange(lengths.max())[:, None] < lengths).sum(1)

    @property
    def data(self) -> Tensor:
        """Step 0 of every sequence from the longest down, then step 1 of those that have one..."""
        places = _integers(_packed_places(self._batch_sizes(), self._order()), self.padded.device)
        return take_rows("pack", self.padded.flatten(0, 1), places)

    @property
    def batch_sizes(self) -> Tensor:
        return _integers(self._batch_sizes(), CPU)

    @property
    def sorted_indices(self) -> Tensor | None:
        return None if self.is_sorted else _integers(self._order(), self.padded.device)

    @property
    def unsorted_indices(self) -> Tensor | None:
        return None if self.is_sorted else _integers(np.argsort(self._order()), self.padded.device)

    def __iter__(self) -> Any:
        return iter(self._asdict().values())

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, index: int | slice) -> Any:
        return (
            tuple(self)[index] if isinstance(index, slice) else getattr(self, self._fields[index])
        )

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def _replace(self, **fields: Any) -> PackedSequence:
        return PackedSequence(**self._asdict() | fields)

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        padded = self.padded.to(*args, **kwargs)
        return self._of(padded, self.lengths.to(padded.device), self.is_sorted)

    cpu, cuda = partialmethod(to, "cpu"), partialmethod(to, "cuda")
    half, float, double = (
        partialmethod(to, float16),
        partialmethod(to, float32),
        partialmethod(to, float64),
    )
    long = partialmethod(to, int64)

    @property
    def is_cuda(self) -> bool:
        return self.padded.is_cuda


def _require(values: Tensor, low: int, high: int, message: str) -> None:
    """Raise on the device, with `message` formatted with the first value outside [low, high]."""
    CheckRange("check_lengths", low, high + 1, low, ValueError, message).run(values)


def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Pair `input[steps, batch, ...]` with each sequence's length, from 1 to `steps`.

    Lengths in a tensor are never read by Python, so new ones cause no new trace.
    """
    op = "pack_padded_sequence"
    require_tensor(op, input)
    if input.ndim < 2 or 0 in input.shape[:2]:
        raise ShapeError(
            f"{op}: expected at least one step of one sequence, got {list(input.shape)}"
        )
    input = input.transpose(0, 1) if batch_first else input
    steps, batch = input.shape[:2]
    if not isinstance(lengths, Tensor):
        listed = list(map(operator.index, lengths))
        input, lengths = input[: max([1, *listed])], _integers(listed, input.device)
    if lengths.dtype.kind != "int":
        raise DTypeError(f"{op}: expected integer lengths, got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ShapeError(f"{op}: expected lengths of shape [{batch}], got {list(lengths.shape)}")
    lengths = lengths.to(input.device, int64).clone()
    check_range(op, lengths, 1, steps + 1, what="length", error=ValueError)
    if enforce_sorted:
        message = (
            f"{op}: expected lengths that never rise, got a rise of {{}}; pass enforce_sorted=False"
        )
        _require(lengths[1:] - lengths[:-1], -steps, 0, message)
    return PackedSequence._of(zero_padding(input, lengths), lengths, bool(enforce_sorted))


def _padded_to(x: Tensor, steps: int, value: float, side: str = "right") -> Tensor:
    if len(x) >= steps:
        return x if len(x) == steps else x[:steps]
    padding = filled(x._spec.like((steps - len(x), *x.shape[1:])), value)
    return cat([x, padding] if side == "right" else [padding, x])


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The sequences as `[steps, batch, ...]`, and their lengths.

    `steps` is `total_length`, or else the longest length. Under `fullgraph=True`, which cannot
    read that, it takes `total_length` unless the longest sequence fills the batch that was packed.
    """
    op = "pad_packed_sequence"
    if not isinstance(sequence, PackedSequence):
        raise TypeError(f"{op}: expected a PackedSequence, got {type(sequence).__name__}")
    padded, lengths = sequence.padded, sequence.lengths
    if total_length is not None:
        steps = operator.index(total_length)
        message = f"{op}: expected a total_length of at least {{}}, got {steps}"
        _require(lengths, min(steps, 0), steps, message)
    elif not must_replay():
        steps = guarded_read(op, lengths, lambda array: int(array.max()))
    else:
        steps = len(padded)
        message = (
            f"{op}: the longest sequence has {{}} of {steps} steps, "
            f"and a compiled step cannot trim the rest; pass total_length={steps}"
        )
        _require(lengths.amax().view(1), steps, steps, message)
    padded = _padded_to(padded, steps, 0)
    if padding_value:
        ones = filled(lengths._spec.like((steps, len(lengths), *[1] * (padded.ndim - 2))), 1)
        padded = where(
            zero_padding(ones, lengths) > 0, padded, filled(padded._spec.like(()), padding_value)
        )
    return (padded.transpose(0, 1) if batch_first else padded).clone(), lengths.to(CPU).clone()


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack tensors of `[length, ...]` as `[longest, batch, ...]`, padded with `padding_value`."""
    parts = list(sequences)
    require_tensor("pad_sequence", *parts)
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: expected the side 'left' or 'right', got {padding_side!r}")
    if len({x.shape[1:] for x in parts}) != 1 or not all(x.ndim for x in parts):
        raise ShapeError(
            "pad_sequence: expected one or more tensors that differ only in dimension 0, "
            f"got shapes {[list(x.shape) for x in parts]}"
        )
    steps = max(map(len, parts))
    padded = [_padded_to(x, steps, padding_value, padding_side) for x in parts]
    return stack(padded, 0 if batch_first else 1)


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    """Each sequence of a padded batch, cut to its length."""
    rows = padded_sequences.unbind(0 if batch_first else 1)
    return [x.narrow(0, 0, int(length)) for x, length in zip(rows, lengths, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Pack tensors of `[length, ...]`."""
    padded = pad_sequence(sequences)
    return pack_padded_sequence(padded, [len(x) for x in sequences], enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
