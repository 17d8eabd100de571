"""What every container gives."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepscope.workloads.sources.source import Skip


class Record(NamedTuple):
    place: str
    values: Mapping[str, Any]
    """By the file's own names for its columns."""


@dataclass
class Container:
    format: str
    records: Iterator[Record | Skip]
    decimal_mark: str | None = "."
    """What tells 1.250 from 1,250 in this file, if anything does."""
    header: list[str] | None = None
    """A table's names. They come from a row, which may have been meant as data."""
    notes: list[str] = field(default_factory=list)
    encoding: str | None = None
