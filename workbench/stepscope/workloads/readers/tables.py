"""CSV files: finding the header, and reading the rows below it."""

import csv
import difflib
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from stepscope.errors import InputError
from stepscope.request import LONGEST_REQUEST
from stepscope.workloads.readers.cells import Row, find_decimal_mark
from stepscope.workloads.readers.pieces import lines_of
from stepscope.workloads.readers.records import Reading, Record
from stepscope.workloads.readers.table_layouts import LAYOUTS, PROMPTS, Layout
from stepscope.workloads.source import Skip, faults_at

DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so its text may hold any of them unquoted.
NO_DELIMITER = "\x1f"
MOST_TITLE_LINES = 50
MISSPELLING_LIKENESS = 0.85
# What Markdown leaves in a table that was copied from a chat: a closing fence, the header's rule.
_NO_DATA = re.compile(r"(`{3,}|~{3,}|:?-{3,}:?)?")
_TOTALS = re.compile(r"(grand )?totals?:?(\n[\d\W]*)?", re.IGNORECASE)


class Header(NamedTuple):
    layout: Layout
    line: int
    delimiter: str
    names: list[str]


def find_header(head: str, is_surely_table: bool) -> Header | None:
    """The first line that names a layout's columns. Titles may stand above it."""
    lines = head.split("\n")[:MOST_TITLE_LINES]
    for number, line in enumerate(lines, 1):
        delimiter = max(NO_DELIMITER + DELIMITERS, key=line.count)
        names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        keys, is_bare = set(map(_key, names)), _is_bare(names, above=lines[: number - 1])
        for layout in LAYOUTS:
            is_plausible = is_surely_table or layout is not PROMPTS or is_bare
            if is_plausible and keys.issuperset(map(_key, layout.required)):
                return Header(layout, number, delimiter, names)
    if is_surely_table:
        expected = "; or ".join(", ".join(layout.required) for layout in LAYOUTS)
        raise InputError(f"No line names the columns. Add a header with {expected}.")
    return None


def read_table(file: TextIO, head: str, header: Header) -> Reading:
    with faults_at(f"line {header.line}"):
        columns = _columns(header)
    sample = csv.reader(head.split("\n")[header.line :], delimiter=header.delimiter)
    cells = [cell for row in sample for at, cell in enumerate(row) if at in columns.values()]
    records = _records(file, header, columns, find_decimal_mark(cells, header.delimiter))
    unused = [name for at, name in enumerate(header.names) if name and at not in columns.values()]
    return Reading(header.layout.name, records, unused=unused if header.layout is PROMPTS else ())


def _is_bare(names: list[str], above: list[str]) -> bool:
    """In a text file, a sentence that mentions a prompt is no header."""
    return not "".join(above).strip() and all(re.fullmatch(r"\w*", name) for name in names)


def _key(name: str) -> str:
    """Case, spaces and punctuation make no difference."""
    return re.sub(r"[\W_]", "", name).casefold()


def _columns(header: Header) -> dict[str, int]:
    known = {_key(name): name for name in header.layout.required + header.layout.optional}
    columns: dict[str, int] = {}
    for at, key in enumerate(map(_key, header.names)):
        if key not in known:
            continue
        if known[key] in columns:
            raise InputError(f"Two columns are called {known[key]}. Keep one of them.")
        columns[known[key]] = at
    absent = [key for key, name in known.items() if name not in columns]
    for name in header.names:
        alike = difflib.get_close_matches(_key(name), absent, 1, MISSPELLING_LIKENESS)
        if alike and _key(name) not in known:
            raise InputError(f"The column {name!r} looks like {known[alike[0]]}. Rename it.")
    return columns


def _records(
    file: TextIO, header: Header, columns: dict[str, int], decimal_mark: str | None
) -> Iterator[Record]:
    width = max(number for number, name in enumerate(header.names, 1) if name)
    for line, cells, is_totals in _marking_totals(_rows(file, header)):
        place = f"line {line}"
        if width > 1 and is_totals:
            yield Record(place, Skip(f"the table's totals, on {place}"))
            return
        with faults_at(place):
            if any(cells[width:]):
                raise InputError(
                    f"There are {len(cells)} cells, but the header has {width}. "
                    f"Put text that holds {header.delimiter!r} in double quotes."
                )
            cells += [""] * (width - len(cells))
            row = Row({name: cells[at] for name, at in columns.items()}, decimal_mark)
            record = Record(place, *header.layout.read(row))
        yield record


def _marking_totals(rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str], bool]]:
    """Only a last row can be the totals. No other is read past, since a limit may end there."""
    row = next(rows, None)
    while row:
        if _TOTALS.fullmatch("\n".join(filter(None, row[1]))):
            following = next(rows, None)
            yield *row, following is None
            row = following
        else:
            yield *row, False
            row = next(rows, None)


def _rows(file: TextIO, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold data, and not the header again, each with the line on which it starts."""
    csv.field_size_limit(LONGEST_REQUEST)
    reader = csv.reader(
        islice(lines_of(file), header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    line = header.line + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not all(map(_NO_DATA.fullmatch, cells)) and cells != header.names:
                yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line}: A quoted cell is broken ({error}). "
            "Close its quotes, and double any inside it."
        ) from None
