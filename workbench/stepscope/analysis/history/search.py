"""Finding words in runs: in their labels and settings, then in their recorded prompts and answers.

No index is stored, so any release's runs are searched, and a deleted run leaves no text behind.
A process reads each run's file once, and remembers its distinct words.
"""

import math
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError
from stepscope_storage.home import default_home, run_path, runs_folder
from stepscope_storage.run_file.texts import read_texts

MAX_REMEMBERED_CHARACTERS = 2**27
MAX_REMEMBERED_RESULTS = 16
# A live run is read again after this many times as long as its reading took.
LIVE_PAUSE_FACTOR = 10


def search_runs(runs: Iterable[RunInfo], search: str) -> list[RunInfo]:
    """The runs of the data folder that hold every word, in any case, even as part of another."""
    if not (words := search.casefold().split()):
        return list(runs)
    found, recorded = [], _recorded_words(default_home())
    with recorded.lock:
        recorded.forget_deleted()
        for run in runs:
            listed = _catalog_text(run)
            missing = [word for word in words if word not in listed]
            if not missing or recorded.has_all(run, missing):
                found.append(run)
    return found


def _catalog_text(run: RunInfo) -> str:
    settings = [value for value in run.config.values() if isinstance(value, str)]
    labels = [run.id, run.name or "", run.notes, run.status, *run.tags]
    hardware = str(run.environment.get("device_name", ""))
    return "\n".join([*labels, hardware, *settings, *_given_prompts(run)]).casefold()


def _given_prompts(run: RunInfo) -> Iterator[str]:
    yield from run.config.get("prompts", ())
    for request in run.config.get("requests", ()):
        yield request.get("prompt") or ""
        yield from (str(message["content"]) for message in request.get("messages") or ())


@dataclass
class _Reading:
    expires_at: float
    words: str = ""
    """The run's distinct words, a line each. Empty if memory was short."""
    results: dict[tuple[str, ...], bool] = field(default_factory=dict)
    """Of the latest searches, which the page repeats on each rerun."""


class _RecordedWords:
    """What this process has read of a data folder's run files. Hold `lock` to use it."""

    def __init__(self, home: Path) -> None:
        self.lock = threading.Lock()
        self._home = home
        self._readings: dict[str, _Reading] = {}
        self._characters = 0

    def forget_deleted(self) -> None:
        with suppress(OSError):
            files = os.listdir(runs_folder(self._home))  # noqa: PTH208 (paths are slow to make)
            for run_id in self._readings.keys() - {name.removesuffix(".db") for name in files}:
                self._forget(run_id)

    def has_all(self, run: RunInfo, wanted: Sequence[str]) -> bool:
        if run.config.get("private") or run.status == "queued":
            return False
        key, reading = tuple(wanted), self._readings.get(run.id)
        if reading and reading.expires_at < (math.inf if run.ended else time.monotonic()):
            reading = None
        if reading and key in reading.results:
            return reading.results[key]
        words = reading.words if reading else ""
        if not (reading and words):
            try:
                reading, words = self._read(run)
            except StoreError:  # a lost or damaged file must not stop the search of the others
                return False
        if len(reading.results) == MAX_REMEMBERED_RESULTS:
            del reading.results[next(iter(reading.results))]
        reading.results[key] = all(word in words for word in wanted)
        return reading.results[key]

    def _read(self, run: RunInfo) -> tuple[_Reading, str]:
        began, distinct = time.monotonic(), set()
        for text in read_texts(run_path(self._home, run.id), ended=run.ended):
            distinct.update(text.casefold().split())
        words = "\n".join(distinct) + "\n"
        pause_s = LIVE_PAUSE_FACTOR * (time.monotonic() - began)
        self._forget(run.id)
        reading = self._readings[run.id] = _Reading(math.inf if run.ended else began + pause_s)
        if self._characters + len(words) <= MAX_REMEMBERED_CHARACTERS:
            reading.words = words
            self._characters += len(words)
        return reading, words

    def _forget(self, run_id: str) -> None:
        if reading := self._readings.pop(run_id, None):
            self._characters -= len(reading.words)


_recorded_words = cache(_RecordedWords)
