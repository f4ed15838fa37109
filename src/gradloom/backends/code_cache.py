"""Machine code on disk. A damaged or unwritable cache only costs time."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def default_directory() -> Path:
    return Path(os.environ.get("GRADLOOM_CACHE_DIR") or platformdirs.user_cache_dir("gradloom"))


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


class CodeCache:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get(self, key: str) -> bytes | None:
        try:
            content = (self.directory / key).read_bytes()
        except OSError:
            return None
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        # The linker would crash on damaged code, or run it.
        return code if digest == _digest(key, code) else None

    def put(self, key: str, code: bytes) -> None:
        with suppress(OSError):
            self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            # In place, so that a kill leaves no temporary file. `get` rejects half an entry.
            (self.directory / key).write_bytes(_digest(key, code) + code)
