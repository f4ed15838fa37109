"""Text for language models: reading, tokens and batches."""

from __future__ import annotations

import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from gradloom.data.reading import normalised, read_pieces
from gradloom.data.samplers import require_count
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.exchange import tensor

__all__ = ["RandomWindows", "Tokenizer", "consecutive_windows", "read_text", "split"]

TokenBatch = tuple[Tensor, Tensor]

IGNORE_INDEX = -100
_OPENERS, _CLOSERS = "([{«“¿¡", ")]}»”.,;:!?…"
_PUNCTUATION = re.escape(_OPENERS + _CLOSERS + "\"'-\u2018\u2019\u2013\u2014")
_LETTERS = rf"[^\s{_PUNCTUATION}]+"
# A word keeps the marks inside it, as in "don't", "peut-être" and "3.14".
WORD = re.compile(rf"{_LETTERS}(?:['\u2019.-]{_LETTERS})*|-+|[{_PUNCTUATION}\n]")
_NEEDLESS_SPACE = re.compile(
    rf"(?<=[\n{re.escape(_OPENERS)}]) | (?=[\n{re.escape(_CLOSERS)}](?!\w))| (?=\n)"
)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """The file's text with no byte-order mark, with `\\n` line ends and composed accents."""
    with open(path, "rb") as file:
        return "".join(read_pieces(file, os.fspath(path), encoding))


class Tokenizer:
    """Numbers the tokens in `vocabulary`: characters (`"char"`), or words and marks (`"word"`)."""

    def __init__(self, kind: str, vocabulary: Sequence[str]) -> None:
        if kind not in ("char", "word"):
            raise ValueError(f"Tokenizer: expected 'char' or 'word', got {kind!r}")
        self.kind, self.vocabulary = kind, list(vocabulary)
        self._ids = {token: number for number, token in enumerate(self.vocabulary)}

    @classmethod
    def from_text(cls, text: str, kind: str = "char") -> Tokenizer:
        """A tokenizer for every token in `text`, in sorted order."""
        return cls._from_pieces([normalised(text)], kind)

    @classmethod
    def _from_pieces(cls, pieces: Iterable[str], kind: str) -> Tokenizer:
        if kind != "char":
            words: set[str] = set()
            for piece in pieces:
                words.update(WORD.findall(piece))
            return cls(kind, sorted(words))
        seen = np.zeros(sys.maxunicode + 1, bool)
        for piece in pieces:
            seen[_code_points(piece)] = True
        return cls(kind, list(map(chr, np.flatnonzero(seen))))

    @cached_property
    def _ids_by_code_point(self) -> np.ndarray:
        table = np.full(sys.maxunicode + 1, -1, np.int32)
        for token, number in self._ids.items():
            if len(token) == 1:
                table[ord(token)] = number
        return table

    def encode(self, text: str) -> np.ndarray:
        tokens: Sequence[str]
        if self.kind == "char":
            ids = self._ids_by_code_point.take(_code_points(tokens := normalised(text)))
        else:
            tokens = WORD.findall(normalised(text))
            ids = np.fromiter(map(self._ids.get, tokens, repeat(-1)), np.int32, len(tokens))
        if ids.min(initial=0) < 0:
            unknown = [repr(token) for token in dict.fromkeys(tokens) if token not in self._ids]
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            raise ValueError(f"unknown tokens: {', '.join(unknown[:5])}{more}")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        for number in ids:
            if not 0 <= number < len(self.vocabulary):
                raise IndexError(f"decode: id {number} is outside {len(self.vocabulary)} tokens")
        tokens = [self.vocabulary[number] for number in ids]
        return "".join(tokens) if self.kind == "char" else _NEEDLESS_SPACE.sub("", " ".join(tokens))


def split(ids: np.ndarray, fraction: float = 0.1) -> tuple[np.ndarray, np.ndarray]:
    """Training ids, and for validation the last `fraction`: at least the two that make a target."""
    if not 0 < fraction < 1:
        raise ValueError(f"split: expected a fraction between 0 and 1, got {fraction}")
    held = max(2, round(len(ids) * fraction))
    return ids[:-held], ids[-held:]


def _require_sizes(op: str, batch_size: int, context: int) -> None:
    require_count(op, "batch_size", batch_size)
    require_count(op, "context", context)


def _release(ids: np.ndarray) -> None:
    """Hand the pages of a read-only memory map back, or they would add up to the whole file."""
    # Windows has no such call, and takes idle pages back by itself.
    if isinstance(ids, np.memmap) and ids.mode == "r" and sys.platform != "win32":
        owner: Any = ids
        while isinstance(owner, np.ndarray):
            owner = owner.base
        owner.madvise(mmap.MADV_DONTNEED)


class RandomWindows:
    """Endless `(ids, targets)` batches `[batch_size, context]` from random places in `ids`.

    A batch depends on the seed and its own number alone, so the state is that number.
    """

    def __init__(
        self, ids: np.ndarray, batch_size: int, context: int, seed: int = 0, device: Any = None
    ) -> None:
        _require_sizes("RandomWindows", batch_size, context)
        if len(ids) <= context:
            raise ValueError(f"RandomWindows: expected more than {context} ids, got {len(ids)}")
        self._windows = np.lib.stride_tricks.sliding_window_view(ids, context + 1)
        self._batch_size, self._seed, self._drawn = batch_size, seed % 2**64, 0
        self._ids, self._device = ids, device

    def __iter__(self) -> Iterator[TokenBatch]:
        while True:
            # NumPy keeps a bit generator's raw stream the same from one release to the next.
            bits = np.random.PCG64([self._seed, self._drawn]).random_raw(self._batch_size)
            rows = self._windows[bits % len(self._windows)].astype(np.int64)
            _release(self._ids)
            self._drawn += 1
            yield (
                tensor(rows[:, :-1], device=self._device),
                tensor(rows[:, 1:], device=self._device),
            )

    def state_dict(self) -> dict[str, int]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._drawn = state_dict["drawn"]


def consecutive_windows(
    ids: np.ndarray, batch_size: int, context: int, device: Any = None
) -> Sequence[TokenBatch]:
    """Batches of one shape in which each id but the first is a target once; padding is -100.

    Each is made when it is asked for, so `ids` may be a memory map of any size.
    """
    _require_sizes("consecutive_windows", batch_size, context)
    return _ConsecutiveWindows(ids, (batch_size, context), device)


class _ConsecutiveWindows(Sequence[TokenBatch]):
    def __init__(self, ids: np.ndarray, shape: tuple[int, int], device: Any) -> None:
        self._ids, self._shape, self._device = ids, shape, device
        self._starts = range(0, len(ids) - 1, shape[0] * shape[1])

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        start, size = self._starts[index], self._starts.step
        ids = self._ids[start : start + size + 1].astype(np.int64)
        _release(self._ids)
        inputs, targets = np.zeros(size, np.int64), np.full(size, IGNORE_INDEX, np.int64)
        inputs[: len(ids) - 1], targets[: len(ids) - 1] = ids[:-1], ids[1:]
        return tuple(tensor(x.reshape(self._shape), device=self._device) for x in (inputs, targets))
