"""Liveness of the processes that execute runs. Each holds a file lock, which its death frees.

Unlike a heartbeat, a lock cannot be late: a busy process is never taken for a dead one.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from stepscope_storage.catalog.records import new_id
from stepscope_storage.database import cannot_write
from stepscope_storage.privacy import PRIVATE_FILE


class Owners:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def hold(self, owner: str | None = None) -> Iterator[str]:
        """A new owner, alive until the block or the process ends."""
        owner = owner or new_id()
        path = self._path(owner)
        try:
            held = FileLock(path, mode=PRIVATE_FILE, thread_local=False).acquire()
        except OSError as error:
            raise cannot_write(path, error) from error
        try:
            with held:
                yield owner
        finally:
            path.unlink(missing_ok=True)

    def alive(self, owner: str) -> bool:
        """FileLock takes the same lock, but cannot try it without writing to the file."""
        path = self._path(owner)
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                with suppress(OSError):
                    path.unlink()
        except FileNotFoundError:
            return False
        except (BlockingIOError, PermissionError):  # another user's lock cannot be tested
            return True
        return False

    def _path(self, owner: str) -> Path:
        return self._folder / f"{owner}.lock"
