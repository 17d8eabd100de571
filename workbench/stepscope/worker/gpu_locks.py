"""File locks on GPUs. A worker holds a GPU's lock for as long as it keeps weights there."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout


class GpuLocks:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: dict[str, FileLock] = {}

    @property
    def held(self) -> list[str]:
        return list(self._locks)

    def hold(self, gpus: Sequence[str], wait: bool = True) -> None:
        """Hold exactly these. Every worker takes them in rising order, so none can deadlock."""
        self.release()
        with suppress(Timeout):
            for gpu in gpus:
                lock = FileLock(self._folder / f"{gpu.replace(':', '-')}.gpu")
                lock.acquire(blocking=wait)
                self._locks[gpu] = lock

    def release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()
