"""A dataset: a run's requests as they were read, before any model is involved."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope.config.requests.spec import RequestSpec
from stepscope.errors import InputError
from stepscope.models.vision.image_files import ImageFile

MAX_REQUESTS = 2_000_000


class Entry(NamedTuple):
    location: str
    """Its position in its file, such as "line 3"."""
    spec: RequestSpec
    arrival_s: float | None


class Skip(NamedTuple):
    """A record that its layout allows, but that holds nothing to run."""

    reason: str


class FileInfo(NamedTuple):
    """How a workload file was read."""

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
class Dataset:
    name: str
    layout: str
    entries: list[Entry]
    skipped: Counter[str] = field(default_factory=Counter)
    """How many records were left out for each reason."""
    unused_columns: Sequence[str] = ()
    images: Sequence[ImageFile] = ()
    file_info: FileInfo | None = None

    @property
    def has_images(self) -> bool:
        return bool(self.images) or any(entry.spec.has_images for entry in self.entries)

    def log_omissions(self) -> None:
        for omission in self.omissions():
            logging.getLogger(__name__).warning("%s: %s", self.name, omission)

    def omissions(self) -> Iterator[str]:
        """Sentences on what the file holds that the run will not use."""
        yield from self.file_info.choices if self.file_info else ()
        for reason, count in self.skipped.items():
            yield f"Skipped {count:,} with {reason}."
        if self.unused_columns:
            yield f"These columns are not used: {', '.join(map(repr, self.unused_columns))}."


class errors_at:
    """Prefixes an InputError with its location. A class, for speed: it runs for every line."""

    def __init__(self, *locations: str) -> None:
        self._locations = locations

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, InputError) and any(self._locations):
            raise InputError(f"{', '.join(filter(None, self._locations))}: {error}") from None
