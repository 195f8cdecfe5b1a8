"""Writes that survive a crash, and the lock that gives a directory one writer."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

TEMPORARY_FILE_PATTERN = f".{'[0-9a-f]' * 32}.draft"  # what `write_atomically` leaves if it is killed


def sync_directory(directory: Path) -> None:
    """Make the renames and removals in `directory` durable. Windows cannot open a directory, so it is skipped."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash, `path` holds either all of `content` or what it lock before."""
    path = path.resolve()
    temporary_path = path.with_name(f".{uuid4().hex}.draft")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
        sync_directory(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it against other writers. The lock is released when the process ends."""
    from filelock import FileLock, Timeout

    if not (existing := next(path for path in (directory, *directory.absolute().parents) if path.exists())).is_dir():
        raise NotADirectoryError(f"{existing} is a file, not a directory")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(f"{directory} is in use: another run is writing to it") from None
    with lock:
        for temporary_path in directory.glob(TEMPORARY_FILE_PATTERN):  # of a writer that was killed
            temporary_path.unlink()
        yield
