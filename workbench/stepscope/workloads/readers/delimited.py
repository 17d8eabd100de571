"""Tables in text: CSV with any usual delimiter, TSV and Markdown."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from io import StringIO
from itertools import islice
from typing import NamedTuple, TextIO

from stepscope.config.requests.spec import MAX_REQUEST_LENGTH
from stepscope.errors import InputError
from stepscope.workloads.readers.cells import find_decimal_mark
from stepscope.workloads.readers.layouts import key_of
from stepscope.workloads.readers.records import Container
from stepscope.workloads.readers.tables import (
    MAX_TITLE_ROWS,
    Header,
    Rows,
    find_header,
    table_records,
)
from stepscope.workloads.readers.text import numbered_lines

DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so its text may hold any of them unquoted.
NO_DELIMITER = "\x1f"
# What Markdown leaves in a table that was copied from a chat: a fence, the header's rule.
_NO_DATA = re.compile(r"\s*+(```+\w*|~~~+|(\|?\s*:?-{3,}:?\s*\|?)++|(\|\s*:?-+:?\s*)+\|)\s*")
_NAME = re.compile(r"[\w ()%/-]{0,40}")
_TEXT_AFTER_QUOTE = re.compile(r'"[^"]+" *[^\s"|]')
_QUOTED = re.compile(r'"[^"]*"')


class Dialect(NamedTuple):
    delimiter: str
    line_end: str
    is_markdown: bool

    @classmethod
    def of(cls, header: str) -> "Dialect":
        delimiter = max(NO_DELIMITER + DELIMITERS, key=_QUOTED.sub("", header).count)
        line_end = header[len(header.rstrip("\r\n")) :] or "\n"
        return cls(delimiter, line_end, is_markdown=header.lstrip().startswith("|"))


class Table(NamedTuple):
    header: Header
    dialect: Dialect
    top: list[str]
    """The file's first lines."""

    def is_unmistakable(self) -> bool:
        """Whether it is a table in a file of any name. A sentence may mention a prompt."""
        header, dialect, top = self
        is_ruled = dialect.delimiter == "\t" or dialect.is_markdown
        if is_ruled and "prompt" in map(key_of, header.known):
            return True
        if not all(map(_NAME.fullmatch, header.names)):
            return False
        if len(header.known) > 1:
            return True
        if any(line.strip() and not line.startswith("#") for line in top[: header.row]):
            return False
        rows = [line for line in top[header.row :] if line.strip()]
        if header.known:
            return is_ruled or " " not in "".join(header.names)
        is_bare = is_ruled or " " not in rows[0].strip()
        return is_bare and len(rows) > 1 and all(dialect.delimiter in row for row in rows)


def find_table(head: str, prompt_column: str | None) -> Table:
    top = list(islice(StringIO(head, newline=""), MAX_TITLE_ROWS))
    header = find_header([_lone_row(line) for line in top], prompt_column)
    return Table(header, Dialect.of(top[header.row]), top)


def read_table(text: TextIO, head: str, table: Table) -> Container:
    header, dialect, _ = table
    rows = _rows(islice(numbered_lines(text), header.first_row, None), dialect)
    return Container(
        "Markdown table" if dialect.is_markdown else "CSV",
        table_records(rows, header),
        find_decimal_mark(_known_cells(head, table), dialect.delimiter),
        header.names,
        header.notes,
    )


def _lone_row(line: str) -> list[str]:
    """The cells of a line that may be a title, and so may hold anything."""
    dialect = Dialect.of(line)
    if _NO_DATA.fullmatch(line):
        return []
    if dialect.is_markdown:
        return _markdown_cells(line)
    return next(csv.reader([line], delimiter=dialect.delimiter, skipinitialspace=True), [])


def _known_cells(head: str, table: Table) -> Iterator[str]:
    lines = islice(numbered_lines(StringIO(head, newline="")), table.header.first_row, None)
    with suppress(InputError):  # the head may end in the middle of a row
        for _, cells in _rows(lines, table.dialect):
            named = zip(table.header.names, cells, strict=False)
            yield from (cell for name, cell in named if name in table.header.known)


def _rows(lines: Iterator[tuple[int, str]], dialect: Dialect) -> Rows:
    csv.field_size_limit(MAX_REQUEST_LENGTH)
    for number, line in lines:
        if _NO_DATA.fullmatch(line):
            continue
        if dialect.is_markdown:
            if line.strip() and not line.lstrip().startswith("|"):
                raise InputError(f"line {number}: This is not a row of the table. Remove it.")
            cells = _markdown_cells(line)
        elif '"' not in line:
            cells = _bare_cells(line, dialect)
        else:
            cells = _quoted_cells(number, line, lines, dialect)
        yield f"line {number}", cells


def _markdown_cells(line: str) -> list[str]:
    cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|"))
    return [cell.strip().replace(r"\|", "|") for cell in cells[: None if cells[-1] else -1]]


def _bare_cells(line: str, dialect: Dialect) -> list[str]:
    return [cell.strip() for cell in line.split(dialect.delimiter)]


def _quoted_cells(
    number: int, first: str, later: Iterator[tuple[int, str]], dialect: Dialect
) -> list[str]:
    """Spaces around a cell are dropped, and those inside its quotes kept."""
    taken = [first]

    def lines() -> Iterator[str]:
        yield first
        for _, line in later:
            taken.append(line)
            yield line

    reader = csv.reader(lines(), delimiter=dialect.delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error as error:
        # Programs write TSV with no quoting, so a cell may open with a quotation and go on.
        if dialect.delimiter not in ",;" and len(taken) == 1 and _TEXT_AFTER_QUOTE.search(first):
            return _bare_cells(first, dialect)
        raise InputError(
            f"line {number}: A quoted cell is broken ({error}). "
            "Close its quotes, and double any inside it."
        ) from None
    written = "".join(taken)
    return [
        cell.replace(dialect.line_end, "\n")
        if '"' + cell.replace('"', '""') + '"' in written
        else cell.strip()
        for cell in cells
    ]
