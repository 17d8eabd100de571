"""CSV files: a prompt column, and the Azure and BurstGPT traces."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple, TextIO

from stepscope.errors import InputError
from stepscope.workloads.readers import cells
from stepscope.workloads.readers.records import (
    OUTPUT_NAMES,
    Reading,
    Record,
    length_request,
    own_request,
)
from stepscope.workloads.source import faults_at

DELIMITERS = ",;\t|"
MOST_TITLE_LINES = 50
LONGEST_CELL = 2**26
DECIMAL_SETTINGS = ("arrival_s", "temperature", "top_p", "min_p")
COUNT_SETTINGS = ("max_tokens", "output_length", "top_k", "logprobs")

Row = dict[str, str]


def _prompt_row(place: str, row: Row) -> Record:
    fields: dict[str, str | float] = {"prompt": row["prompt"]}
    for name, cell in row.items():
        if cell:
            read = cells.decimal if name in DECIMAL_SETTINGS else cells.count
            fields[name] = read(name, cell) if name in DECIMAL_SETTINGS + COUNT_SETTINGS else cell
    return Record(place, own_request(fields))


def _azure_row(place: str, row: Row) -> Record:
    lengths = (cells.count(name, row[name]) for name in ("ContextTokens", "GeneratedTokens"))
    return Record(place, length_request(*lengths), cells.moment("TIMESTAMP", row["TIMESTAMP"]))


def _burstgpt_row(place: str, row: Row) -> Record:
    lengths = (cells.count(name, row[name]) for name in ("Request tokens", "Response tokens"))
    return Record(place, length_request(*lengths), cells.decimal("Timestamp", row["Timestamp"]))


class Layout(NamedTuple):
    name: str
    required: tuple[str, ...]
    read: Callable[[str, Row], Record]
    optional: tuple[str, ...] = ()


PROMPTS = Layout(
    "CSV of prompts", ("prompt",), _prompt_row, ("arrival_s", "output_length", *OUTPUT_NAMES)
)
LAYOUTS = (
    PROMPTS,
    Layout("Azure trace", ("TIMESTAMP", "ContextTokens", "GeneratedTokens"), _azure_row),
    Layout("BurstGPT trace", ("Timestamp", "Request tokens", "Response tokens"), _burstgpt_row),
)


class Header(NamedTuple):
    layout: Layout
    line: int
    delimiter: str
    names: list[str]


def find_header(head: str, is_surely_table: bool) -> Header | None:
    """The first line that names a layout's columns. Titles may stand above it."""
    for number, line in enumerate(head.split("\n")[:MOST_TITLE_LINES], 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            names = [_key(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
            for layout in LAYOUTS:
                # Deep in a text file, a line that mentions a prompt is no header.
                is_plausible = is_surely_table or layout is not PROMPTS or number == 1
                if is_plausible and all(_key(name) in names for name in layout.required):
                    return Header(layout, number, delimiter, names)
    if is_surely_table:
        expected = "; ".join(", ".join(layout.required) for layout in LAYOUTS)
        raise InputError(f"No line names the columns. Add a header with one of these: {expected}.")
    return None


def read_table(file: TextIO, header: Header) -> Reading:
    return Reading(header.layout.name, _records(file, header))


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _columns(header: Header) -> dict[str, int]:
    columns = {}
    for name in header.layout.required + header.layout.optional:
        if header.names.count(_key(name)) > 1:
            raise InputError(f"line {header.line}: Two columns are called {name}. Keep one.")
        if _key(name) in header.names:
            columns[name] = header.names.index(_key(name))
    return columns


def _records(file: TextIO, header: Header) -> Iterator[Record]:
    columns = _columns(header)
    width = max(number for number, name in enumerate(header.names, 1) if name)
    for line, row in _rows(file, header):
        place = f"line {line}"
        with faults_at(place):
            if any(row[width:]):
                raise InputError(
                    f"There are {len(row)} cells, but the header has {width}. "
                    f"Put text that holds {header.delimiter!r} in double quotes."
                )
            row += [""] * (width - len(row))
            record = header.layout.read(place, {name: row[at] for name, at in columns.items()})
        yield record


def _rows(file: TextIO, header: Header) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the line on which it starts."""
    csv.field_size_limit(LONGEST_CELL)
    reader = csv.reader(
        islice(file, header.line, None),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    line = header.line + 1
    try:
        for row in reader:
            row = [cell.strip() for cell in row]
            if any(row):
                yield line, row
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"line {line}: A quoted cell is broken ({error}). "
            "Close its quotes, and double any inside it."
        ) from None
