"""Replacing a file so that a crash or a full disk leaves either the old one or the new one."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path to write to, which becomes `destination` if the block succeeds."""
    target = Path(os.path.realpath(destination))
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else OSError
        raise error(f"cannot write {os.fspath(destination)!r}: it is not a regular file")
    temporary = target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        temporary.touch(exist_ok=False)
        permissions = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
        yield temporary
        _flush(temporary, os.O_RDWR)
        temporary.chmod(permissions)
        temporary.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(destination)) from None
    finally:
        with suppress(OSError):
            temporary.unlink()
    # Makes the rename itself durable. Some systems cannot open or flush a directory.
    with suppress(OSError):
        _flush(target.parent, os.O_RDONLY)
