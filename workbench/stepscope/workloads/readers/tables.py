"""Rows of cells as records: finding the header, and leaving out what is not data."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from stepscope.errors import InputError
from stepscope.workloads.readers.layouts import find_layout, key_of, match_columns
from stepscope.workloads.readers.records import Record
from stepscope.workloads.sources.dataset import Skip, errors_at

MAX_TITLE_ROWS = 50
_TOTALS = re.compile(r"(grand )?totals?:?(\n[\d\W]*)?", re.IGNORECASE)

Rows = Iterator[tuple[str, Sequence[Any]]]
"""Rows, each after its location. An empty cell is ""."""


class Header(NamedTuple):
    row: int
    """From 0. If the columns are numbered, it is the first row of data."""
    names: list[str]
    known: Sequence[str] = ()
    """The names that a layout reads."""
    is_numbered: bool = False

    @property
    def first_row(self) -> int:
        return self.row + (not self.is_numbered)

    @property
    def notes(self) -> list[str]:
        return [f"What stands above row {self.row + 1} is taken as a title."] * bool(self.row)


def is_column_number(prompt_column: str) -> bool:
    return re.fullmatch(r"[1-9][0-9]{0,3}", prompt_column) is not None


def find_header(top: Sequence[Sequence[Any]], prompt_column: str | None) -> Header:
    """The first row that names a layout's columns; or else, with none known, the first widest."""
    rows = [[str(cell).strip() for cell in row] for row in top] or [[]]
    widths = [sum(map(bool, row)) for row in rows]
    if prompt_column and is_column_number(prompt_column):
        first = next((index for index, width in enumerate(widths) if width), 0)
        numbers = [str(number) for number, _ in enumerate(rows[first], 1)]
        return Header(first, numbers, [prompt_column], is_numbered=True)
    for index, names in enumerate(rows):
        if layout := find_layout(names, prompt_column):
            known = [name for name in names if layout.field(name)]
            # Below other rows of cells, a lone "text" or "question" is a value in their table.
            is_weak = len(known) == 1 and not prompt_column and key_of(known[0]) != "prompt"
            if not (is_weak and max(takewhile(bool, reversed(widths[:index])), default=0) > 1):
                with errors_at(f"row {index + 1}"):
                    match_columns(layout, names)
                return Header(index, names, known)
    widest = widths.index(max(widths))
    return Header(widest, rows[widest])


def table_records(rows: Rows, header: Header) -> Iterator[Record | Skip]:
    """`rows` are those below the header."""
    width = max((number for number, name in enumerate(header.names, 1) if name), default=0)
    names = [name or f"column {number}" for number, name in enumerate(header.names[:width], 1)]
    blanks = {name: "" for name in header.names if name}
    filled = ((location, cells) for location, cells in rows if any(cell != "" for cell in cells))
    for location, cells, is_totals in _marking_totals(filled):
        if width > 1 and is_totals:
            yield Skip(f"the table's totals, on {location}")
        elif cells == header.names and not header.is_numbered:
            yield Skip("the header again")
        elif any(cell != "" for cell in cells[width:]) or (
            header.is_numbered and len(cells) < width
        ):
            raise InputError(
                f"{location}: There are {len(cells)} cells, but the table has {width} columns. "
                "Name each column, and put text that holds the delimiter in double quotes."
            )
        else:
            given = zip(names, cells, strict=False)
            yield Record(location, blanks | {name: cell for name, cell in given if cell != ""})


def _marking_totals(rows: Rows) -> Iterator[tuple[str, Sequence[Any], bool]]:
    """Only a last row can be the totals. No other is read past, since a limit may end there."""
    row = next(rows, None)
    while row:
        if _TOTALS.fullmatch("\n".join(str(cell) for cell in row[1] if cell != "")):
            following = next(rows, None)
            yield *row, following is None
            row = following
        else:
            yield *row, False
            row = next(rows, None)
