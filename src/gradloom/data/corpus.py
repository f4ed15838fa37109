"""Text files as one array of ids, tokenised once into a memory-mapped cache.

An entry is the ids, then a JSON object that describes them, then that object's CRC-32 and length.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from gradloom.backends.code_cache import default_directory
from gradloom.data.bpe import AnyTokenizer, BytePairs, from_config, to_config
from gradloom.data.reading import read_pieces
from gradloom.data.text import Tokenizer
from gradloom.io.atomic import atomic_path

FORMAT_VERSION = 1
# A smaller text takes too little time to be worth an entry or a progress bar.
MIN_CACHED_BYTES = 2**22
_PIECES_AT_ONCE, _READ_BYTES = 16, 2**20
_TRAILER = struct.Struct("<IQ")

# What is being done, and the bytes of text that are done and in all.
ProgressCallback = Callable[[str, int, int], None]


class Corpus(NamedTuple):
    ids: np.ndarray
    tokenizer: AnyTokenizer
    text_sha256: str


def load_corpus(
    files: Sequence[Path],
    encoding: str,
    kind: str,
    vocab_size: int,
    tokenizer: BytePairs | None,
    report: ProgressCallback,
) -> Corpus:
    """The files' text, each ending its last line. Without `tokenizer`, one is made from it."""
    with ExitStack() as cleanup:
        paths = [_rereadable(file, cleanup) for file in files]
        job = _Job(list(zip(map(str, files), paths)), encoding, kind, vocab_size, tokenizer, report)
        if job.size >= MIN_CACHED_BYTES:
            # Named by the paths, so that an edited text replaces its entry and does not add one.
            label = json.dumps([kind, vocab_size, *map(os.path.abspath, files)])
            entry = default_directory() / "tokens" / hashlib.sha256(label.encode()).hexdigest()
            with suppress(OSError, ValueError, KeyError), entry.open("rb") as file:
                return job.read(file)
            # A cache that cannot be written only costs time.
            with suppress(OSError):
                entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with atomic_path(entry) as temporary, temporary.open("wb") as fresh:
                    job.write(fresh)
                with entry.open("rb") as file:
                    return job.read(file)
        with TemporaryFile() as scratch:
            job.write(scratch)
            return job.read(scratch)


def _rereadable(path: Path, cleanup: ExitStack) -> Path:
    """`path`, or a copy of it if it is a pipe."""
    if path.is_file():
        return path
    copy = Path(cleanup.enter_context(TemporaryDirectory()), "text")
    with path.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
    return copy


@dataclass
class _Job:
    files: list[tuple[str, Path]]
    encoding: str
    kind: str
    vocab_size: int
    tokenizer: BytePairs | None
    report: ProgressCallback

    def __post_init__(self) -> None:
        self.size = sum(path.stat().st_size for _, path in self.files)
        self.source = self._fingerprint()

    def _fingerprint(self) -> list[Any]:
        """By content, since a copy or a quick edit can leave a file's size and time alone."""
        source: list[Any] = [FORMAT_VERSION, self.encoding]
        for _, path in self.files:
            with path.open("rb") as file:
                source.append(hashlib.file_digest(file, "sha256").hexdigest())
        return source

    def _pieces(self, stage: str) -> Iterator[str]:
        done = 0
        for name, path in self.files:
            with path.open("rb") as file:
                for piece in read_pieces(file, name, self.encoding, ending="\n"):
                    yield piece
                    if self.size >= MIN_CACHED_BYTES:
                        self.report(stage, done + file.tell(), self.size)
                done += file.tell()

    def _learn(self) -> AnyTokenizer:
        pieces = self._pieces("finding the tokens")
        if self.kind == "bpe":
            return BytePairs.learn(pieces, self.vocab_size)
        return Tokenizer._from_pieces(pieces, self.kind)

    def write(self, file: IO[bytes]) -> None:
        tokenizer = self.tokenizer or self._learn()
        dtype = np.min_scalar_type(len(tokenizer.vocabulary) - 1).newbyteorder("<")
        pieces, text, checksum = self._pieces("tokenising"), hashlib.sha256(), 0
        while batch := list(islice(pieces, _PIECES_AT_ONCE)):
            text.update("".join(batch).encode())
            if isinstance(tokenizer, BytePairs):
                ids = tokenizer.encode_pieces(batch)
            else:
                ids = np.concatenate([tokenizer.encode(piece) for piece in batch])
            file.write(data := ids.astype(dtype).tobytes())
            checksum = zlib.crc32(data, checksum)
        for (name, _), *digests in zip(self.files, self.source[2:], self._fingerprint()[2:]):
            if digests[0] != digests[1]:
                raise ValueError(f"{name} changed while it was being read")
        facts = {
            "source": self.source,
            "learnt": self.tokenizer is None,
            "dtype": dtype.str,
            "crc32": checksum,
            "text_sha256": text.hexdigest(),
            "tokens": to_config(tokenizer),
        }
        footer = json.dumps(facts).encode()
        file.write(footer + _TRAILER.pack(zlib.crc32(footer), len(footer)))

    def read(self, file: IO[bytes]) -> Corpus:
        """Raises `ValueError` or `OSError` unless the entry is whole and is this job's."""
        end = file.seek(-_TRAILER.size, os.SEEK_END)
        checksum, length = _TRAILER.unpack(file.read())
        size = file.seek(end - min(length, end))
        if _crc32(file, size, end) != checksum:
            raise ValueError("the description of the tokens is damaged")
        file.seek(size)
        facts = json.loads(file.read(length))
        fits = facts["tokens"] == to_config(self.tokenizer) if self.tokenizer else facts["learnt"]
        if not fits or facts["source"] != self.source or facts["crc32"] != _crc32(file, 0, size):
            raise ValueError("the tokens are damaged, or are those of another text")
        dtype = np.dtype(facts["dtype"])
        ids = np.memmap(file, dtype, "r", shape=size // dtype.itemsize)
        tokenizer = self.tokenizer or from_config(self.kind, facts["tokens"])
        return Corpus(ids, tokenizer, facts["text_sha256"])


def _crc32(file: IO[bytes], start: int, end: int) -> int:
    checksum = 0
    for at in range(file.seek(start), end, _READ_BYTES):
        checksum = zlib.crc32(file.read(min(_READ_BYTES, end - at)), checksum)
    return checksum
