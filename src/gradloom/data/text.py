"""Text for language models: reading, tokens and batches."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.exchange import from_numpy

__all__ = ["RandomWindows", "Tokenizer", "consecutive_windows", "read_text", "split"]

Batch = tuple[Tensor, Tensor]

_IGNORE_INDEX = -100
_OPENERS, _CLOSERS = "([{«“¿¡", ")]}»”.,;:!?…"
_PUNCTUATION = re.escape(_OPENERS + _CLOSERS + "\"'-\u2018\u2019\u2013\u2014")
_LETTERS = rf"[^\s{_PUNCTUATION}]+"
# A word keeps the marks inside it, as in "don't", "peut-être" and "3.14".
_WORD = re.compile(rf"{_LETTERS}(?:['\u2019.-]{_LETTERS})*|-+|[{_PUNCTUATION}\n]")
_NEEDLESS_SPACE = re.compile(
    rf"(?<=[\n{re.escape(_OPENERS)}]) | (?=[\n{re.escape(_CLOSERS)}](?!\w))| (?=\n)"
)


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def read_text(path: str | os.PathLike[str], encoding: str = "utf-8") -> str:
    """The file's text with no byte-order mark, with `\\n` line ends and composed accents."""
    try:
        text = Path(path).read_text(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnicodeError(
            f"{path} is not {encoding} text: byte 0x{error.object[error.start]:02x} on line {line}"
        ) from None
    except UnicodeError as error:
        raise UnicodeError(f"{path} is not {encoding} text: {error}") from None
    except LookupError:
        raise ValueError(f"{encoding!r} is not a known text encoding") from None
    if "\0" in text:
        raise UnicodeError(f"{path} is not {encoding} text: it holds NUL bytes, as UTF-16 does")
    if not text or text.isspace():
        raise ValueError(f"{path} is empty")
    return _normalised(text)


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
        return cls(kind, sorted(set(cls(kind, ())._tokens(text))))

    def _tokens(self, text: str) -> Sequence[str]:
        text = _normalised(text)
        return text if self.kind == "char" else _WORD.findall(text)

    def encode(self, text: str) -> np.ndarray:
        tokens = self._tokens(text)
        try:
            return np.fromiter(map(self._ids.__getitem__, tokens), np.int32, len(tokens))
        except KeyError:
            unknown = [repr(token) for token in dict.fromkeys(tokens) if token not in self._ids]
            more = f" and {len(unknown) - 5} more" if len(unknown) > 5 else ""
            raise ValueError(f"unknown tokens: {', '.join(unknown[:5])}{more}") from None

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
    if batch_size < 1 or context < 1:
        raise ValueError(
            f"{op}: expected a positive batch_size and context, got {batch_size} and {context}"
        )


class RandomWindows:
    """Endless `(ids, targets)` batches `[batch_size, context]` from random places in `ids`.

    A batch depends on the seed and its own number alone, so the state is that number.
    """

    def __init__(self, ids: np.ndarray, batch_size: int, context: int, seed: int = 0) -> None:
        _require_sizes("RandomWindows", batch_size, context)
        if len(ids) <= context:
            raise ValueError(f"RandomWindows: expected more than {context} ids, got {len(ids)}")
        self._windows = np.lib.stride_tricks.sliding_window_view(ids, context + 1)
        self._batch_size, self._seed, self._drawn = batch_size, seed % 2**64, 0

    def __iter__(self) -> Iterator[Batch]:
        while True:
            # NumPy keeps a bit generator's raw stream the same from one release to the next.
            bits = np.random.PCG64([self._seed, self._drawn]).random_raw(self._batch_size)
            rows = self._windows[bits % len(self._windows)].astype(np.int64)
            self._drawn += 1
            yield from_numpy(rows[:, :-1]), from_numpy(rows[:, 1:])

    def state_dict(self) -> dict[str, int]:
        return {"drawn": self._drawn}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self._drawn = state_dict["drawn"]


def consecutive_windows(ids: np.ndarray, batch_size: int, context: int) -> list[Batch]:
    """Batches of one shape in which each id but the first is a target once; padding is -100."""
    _require_sizes("consecutive_windows", batch_size, context)
    padding = 0, -len(ids[1:]) % (batch_size * context)
    inputs, targets = (
        np.pad(part.astype(np.int64), padding, constant_values=fill).reshape(
            -1, batch_size, context
        )
        for part, fill in ((ids[:-1], 0), (ids[1:], _IGNORE_INDEX))
    )
    return [(from_numpy(x), from_numpy(y)) for x, y in zip(inputs, targets)]
