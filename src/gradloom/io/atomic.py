"""Replacing a file so that a crash or a full disk leaves either the old one or the new one."""

from __future__ import annotations

import functools
import os
import platform
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# In a temporary folder: the file that is being written, and the lock that its writer holds.
_NEW, _LOCK = "new.tmp", "lock"


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_directory(path: Path) -> None:
    """Make the renames in it durable. Some systems cannot open or flush a directory."""
    with suppress(OSError):
        _flush(path, os.O_RDONLY)


def _suffix() -> str:
    """Marks this host's temporary folders: a shared disk may not show another host's locks."""
    return f".gradloom-{zlib.crc32(os.fsencode(platform.node())):08x}.tmp"


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Whether the folder's lock was free. The system releases that of a killed process."""
    # `FileLock` would add an audit hook, which slows the whole process down from then on.
    from filelock import lock_descriptor

    with (folder / _LOCK).open("ab") as file:
        yield lock_descriptor(file.fileno(), blocking=False)


@functools.cache
def _remove_abandoned(directory: Path) -> None:
    """Remove what killed writers left. Once in a process, since a directory may be huge."""
    # A writer takes its lock before it makes the file.
    for file in list(directory.glob(f".*{_suffix()}/{_NEW}")):
        with suppress(OSError):
            with _locked(file.parent) as is_abandoned:
                pass
            if is_abandoned:
                shutil.rmtree(file.parent)


@contextmanager
def _temporary_file(folder: Path) -> Iterator[Path]:
    """In a folder of its own, which also catches a writing library's temporary files."""
    with ExitStack() as cleanup:
        folder.mkdir()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        # Where the disk has no locks, saving still works, and nothing counts as abandoned.
        with suppress(OSError):
            _remove_abandoned(folder.parent)
            cleanup.enter_context(_locked(folder))
        (folder / _NEW).touch()
        yield folder / _NEW


@contextmanager
def atomic_path(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path to write to, which becomes `destination` if the block succeeds."""
    target = Path(os.path.realpath(destination))
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else OSError
        raise error(f"cannot write {os.fspath(destination)!r}: it is not a regular file")
    folder = target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}{_suffix()}")
    try:
        with _temporary_file(folder) as temporary:
            permissions = stat.S_IMODE((target if target.exists() else temporary).stat().st_mode)
            yield temporary
            _flush(temporary, os.O_RDWR)
            temporary.chmod(permissions)
            temporary.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(folder), str(folder / _NEW)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(destination)) from None
    flush_directory(target.parent)
