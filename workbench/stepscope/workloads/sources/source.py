"""Requests as they were read, before any model is involved."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope.config.request import RequestSpec
from stepscope.errors import InputError
from stepscope.models.vision.image_files import ImageFile

MAX_REQUESTS = 2_000_000


class Entry(NamedTuple):
    place: str
    """Where it stands in its file, such as "line 3"."""
    spec: RequestSpec
    arrival_s: float | None


class Skip(NamedTuple):
    """A record that its layout allows, but that holds nothing to run."""

    reason: str


class Reading(NamedTuple):
    """How a file was taken."""

    format: str
    encoding: str | None
    time_unit: str | None
    choices: Sequence[str] = ()
    """Whatever else the reader decided, in sentences."""

    @property
    def sentence(self) -> str:
        encoding = f" in {self.encoding}" if self.encoding else ""
        times = f", with {self.time_unit} for times" if self.time_unit else ""
        return f"Read as {self.format}{encoding}{times}."


@dataclass(frozen=True)
class Source:
    name: str
    layout: str
    entries: list[Entry]
    skipped: Counter[str] = field(default_factory=Counter)
    """How many records were left out for each reason."""
    unused_columns: Sequence[str] = ()
    images: Sequence[ImageFile] = ()
    reading: Reading | None = None

    def omissions(self) -> Iterator[str]:
        """What the file holds and the run will not use, in sentences."""
        yield from self.reading.choices if self.reading else ()
        for reason, count in self.skipped.items():
            yield f"Skipped {count:,} with {reason}."
        if self.unused_columns:
            yield f"These columns are not used: {', '.join(map(repr, self.unused_columns))}."


class faults_at:
    """Says where an InputError arose. A class, because a file enters it for every line."""

    def __init__(self, *places: str) -> None:
        self._places = places

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError) and any(self._places):
            raise InputError(f"{', '.join(filter(None, self._places))}: {error}") from None
