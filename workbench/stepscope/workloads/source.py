"""Requests as they were read, before any model is involved."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope.errors import InputError
from stepscope.request import RequestSpec

MOST_REQUESTS = 2_000_000


class Entry(NamedTuple):
    place: str
    """Where it stands in its file, such as "line 3"."""
    spec: RequestSpec


class Skip(NamedTuple):
    """A record that its layout allows, but that holds nothing to run."""

    reason: str


@dataclass(frozen=True)
class Source:
    name: str
    layout: str
    entries: list[Entry]
    skipped: Counter[str] = field(default_factory=Counter)
    """How many records were left out for each reason."""
    unused_columns: Sequence[str] = ()


@contextmanager
def faults_at(*places: str) -> Iterator[None]:
    """Say where an InputError arose."""
    try:
        yield
    except InputError as error:
        where = ", ".join(filter(None, places))
        raise InputError(f"{where}: {error}" if where else str(error)) from None
