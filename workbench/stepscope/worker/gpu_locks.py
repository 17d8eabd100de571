"""Whose weights are on which GPU. A worker has a card's file lock while it keeps anything there."""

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

    def hold(self, cards: Sequence[str], wait: bool = True) -> None:
        """These and no others. All take them in rising order, so no two wait for each other."""
        self.release()
        with suppress(Timeout):
            for card in cards:
                lock = FileLock(self._folder / f"{card.replace(':', '-')}.card")
                lock.acquire(blocking=wait)
                self._locks[card] = lock

    def release(self) -> None:
        while self._locks:
            self._locks.popitem()[1].release()
