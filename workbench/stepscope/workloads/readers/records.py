"""A container is an open file of any format, which yields records."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stepscope.workloads.sources.dataset import Skip


class Record(NamedTuple):
    location: str
    values: Mapping[str, Any]
    """By the file's own names for its columns."""


@dataclass
class Container:
    format: str
    records: Iterator[Record | Skip]
    decimal_mark: str | None = "."
    """None if the file does not show whether 1.250 is a fraction or thousands."""
    header: list[str] | None = None
    """A table's names. They come from a row, which may have been meant as data."""
    notes: list[str] = field(default_factory=list)
    encoding: str | None = None
