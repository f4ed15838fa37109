"""One writer for a directory."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

LOCK = ".lock"


def _quietly_remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


@contextmanager
def exclusive(directory: Path) -> Iterator[None]:
    """Hold the directory's lock, which the system releases if the process is killed.

    A directory that was made for this, and has stayed empty, is removed again.
    """
    missing = [each for each in (directory, *directory.parents) if not each.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        for made in reversed(missing):
            cleanup.callback(_quietly_remove, made.absolute())
        try:
            cleanup.enter_context(FileLock(path := directory.absolute() / LOCK, blocking=False))
        except Timeout:
            raise FileExistsError(
                f"{directory} is in use by a run that is still training; stop that one, or "
                "choose another directory"
            ) from None
        # While it is still held: filelock does not settle for a lock on a deleted file.
        cleanup.callback(_quietly_remove, path)
        yield
