"""A download's process: `python -m stepscope.models.loading.downloader JOB`, where JOB is JSON.

Neither huggingface_hub nor hf_xet can be told to stop, but a process can. This one writes a line of
JSON every tick: the fraction done, and at last the folder or the error. It ends when nobody reads.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock
from huggingface_hub import constants, get_cached_repo_tree, set_client_factory, snapshot_download
from huggingface_hub.utils import filter_repo_objects, httpx
from tqdm import tqdm

from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.models.loading.hub_client import HubClient

TICK_S = 0.1
PARTS = "*.*.incomplete"


class Download:
    def __init__(
        self, model: str, repo: str, revision: str | None, files: list[str], timeout_s: float
    ) -> None:
        self._model, self._repo, self._revision, self._files = model, repo, revision, files
        self._timeout_s = timeout_s
        self._done_bytes = self._total_bytes = 0
        self._last_activity = time.monotonic()

    def run(self) -> Path:
        fetching = ThreadPoolExecutor(1).submit(self._fetch)
        while not wait([fetching], TICK_S).done:
            _emit(fraction=min(self._done_bytes / max(self._total_bytes, 1), 1.0))
            if time.monotonic() - self._last_activity > self._timeout_s:
                raise self._timeout_error()
        try:
            return fetching.result()
        except InputError:
            raise
        except httpx.TimeoutException:
            raise self._timeout_error() from None
        except Exception as error:  # those of HTTP, JSON, Xet and the disk
            raise InputError(
                f"{self._model} could not be downloaded ({one_line(error)}). "
                "Check the network and the free disk space, then run it again."
            ) from None

    def _fetch(self) -> Path:
        set_client_factory(lambda: HubClient(self._model, self._timeout_s, self._note_activity))
        # Else a slow link would show no progress for minutes, and be taken for silent.
        constants.DOWNLOAD_CHUNK_SIZE = None  # type: ignore[assignment]
        logging.getLogger("filelock").setLevel(logging.DEBUG)
        logging.getLogger("filelock").addFilter(self._hide_lock_poll)

        folder = Path(snapshot_download(self._repo, revision=self._revision, allow_patterns=[]))
        _remove_abandoned_parts(folder.parents[1])
        sizes = {f.path: f.size for f in get_cached_repo_tree(self._repo, revision=folder.name)}
        wanted = filter_repo_objects(sizes, allow_patterns=self._files)
        self._total_bytes = sum(sizes[name] for name in wanted if not (folder / name).exists())
        snapshot_download(
            self._repo,
            revision=folder.name,
            allow_patterns=self._files,
            tqdm_class=_hidden_bar(self._count),
        )
        return folder

    def _count(self, done_bytes: int) -> None:
        """One bar counts the bytes received, and one those written. Either may be ahead."""
        self._done_bytes = max(self._done_bytes, done_bytes)
        self._note_activity()

    def _hide_lock_poll(self, _: logging.LogRecord) -> bool:
        """Waiting for another process's download of the same file counts as activity."""
        self._note_activity()
        return False

    def _note_activity(self, pause_s: float = 0) -> None:
        self._last_activity = max(self._last_activity, time.monotonic() + pause_s)

    def _timeout_error(self) -> InputError:
        return InputError(
            f"The download of {self._model} timed out: the model hub sent nothing for "
            f"{self._timeout_s:g} s. Check the network, or raise HF_HUB_DOWNLOAD_TIMEOUT."
        )


def _hidden_bar(on_bytes: Callable[[int], None]) -> Any:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})
            self._counts_bytes = options.get("unit") == "B"

        def update(self, n: int = 1) -> None:
            self.n += n
            if self._counts_bytes:
                on_bytes(self.n)

    return Bar


def _emit(**message: float | str) -> None:
    print(json.dumps(message), flush=True)


def _remove_abandoned_parts(repo: Path) -> None:
    """huggingface_hub never resumes or removes what a killed process had fetched of a file."""
    for part in (repo / "blobs").glob(PARTS):
        lock = repo.parent / ".locks" / repo.name / f"{part.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):  # Timeout is an OSError
            part.unlink()


def _remove_own_parts() -> None:
    for file in psutil.Process().open_files():
        if (path := Path(file.path)).match(PARTS):
            path.unlink(missing_ok=True)


def main(job: str) -> None:
    with suppress(BrokenPipeError):
        try:
            _emit(folder=str(Download(**json.loads(job)).run()))
        except InputError as error:
            _emit(error=str(error))
    _remove_own_parts()
    os._exit(0)  # without waiting for the threads that download


if __name__ == "__main__":
    main(*sys.argv[1:])
