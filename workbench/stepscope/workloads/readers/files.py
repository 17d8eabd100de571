"""Open a workload file, recognise its layout by its content, and read it."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from stepscope.errors import InputError
from stepscope.request import RequestSpec
from stepscope.workloads.builtin import BUILTINS
from stepscope.workloads.readers.json_files import looks_like_json, read_json
from stepscope.workloads.readers.pieces import lines_of
from stepscope.workloads.readers.records import Reading, Record
from stepscope.workloads.readers.tables import find_header, read_table
from stepscope.workloads.source import MOST_REQUESTS, Entry, Skip, Source, faults_at

LARGEST_FILE_BYTES = 2 * 2**30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
HEAD_CHARACTERS = 2**16
NOT_TEXT = "It is not UTF-8 text. Unpack it, or save it again as UTF-8 text, CSV or JSON."
_OBJECT = re.compile(rb'\{\s*"')


def read_file(path: Path, limit: int | None = None) -> Source:
    """The file's first `limit` requests, or an InputError that names the line and the cause."""
    if not os.access(path, os.F_OK):
        raise InputError(
            f"There is no workload file {str(path)!r}. Give a file, synthetic, or a built-in: "
            f"{', '.join(BUILTINS)}."
        )
    with faults_at(path.name):
        if not path.is_file():
            raise InputError("It is a folder or a stream. Give a file, which can be read again.")
        if path.stat().st_size > LARGEST_FILE_BYTES:
            raise InputError(f"It is over {LARGEST_FILE_BYTES >> 30} GiB. Use a part of it.")
        try:
            with path.open(encoding="utf-8-sig") as file:
                reading = _recognise(file, path.suffix.lower())
                if limit is None or limit > MOST_REQUESTS:
                    _refuse_too_many(path, reading.by_line)
                return _collect(path.name, reading, limit)
        except UnicodeDecodeError:
            raise InputError(f"line {_first_undecodable_line(path)}: {NOT_TEXT}") from None
        except OSError as error:
            raise InputError(f"It cannot be read: {error.strerror or error}.") from None


def _recognise(file: TextIO, suffix: str) -> Reading:
    head = file.read(HEAD_CHARACTERS)
    file.seek(0)
    if "\0" in head:
        raise InputError(NOT_TEXT)
    if not head.strip():
        raise InputError("It is empty. Write a prompt on each line.")
    if suffix in JSON_SUFFIXES or looks_like_json(head):
        return read_json(file, head)
    if header := find_header(head, is_surely_table=suffix in TABLE_SUFFIXES):
        return read_table(file, head, header)
    if head.lstrip().startswith("```"):
        raise InputError("It opens with a Markdown fence. Remove the lines that hold ```.")
    return Reading("plain text", _lines(file))


def _lines(file: TextIO) -> Iterator[Record]:
    for number, line in enumerate(lines_of(file), 1):
        if prompt := line.strip():
            yield Record(f"line {number}", RequestSpec(prompt=prompt))


def _first_undecodable_line(path: Path) -> int:
    with path.open(encoding="utf-8", errors="replace") as file:
        lines = enumerate(lines_of(file), 1)
        return next((number for number, line in lines if "\ufffd" in line), 1)


def _refuse_too_many(path: Path, by_line: bool) -> None:
    """By a count that takes a second, where reading the requests would take minutes."""
    count = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            count += max(map(chunk.count, b"\n\r")) if by_line else len(_OBJECT.findall(chunk))
            if count > MOST_REQUESTS:
                raise _too_many("lines" if by_line else "JSON objects")


def _too_many(things: str) -> InputError:
    return InputError(f"It has over {MOST_REQUESTS:,} {things}. Set limit to that many or fewer.")


def _collect(name: str, reading: Reading, limit: int | None) -> Source:
    skipped: Counter[str] = Counter()

    def usable() -> Iterator[Record]:
        for record in reading.records:
            if isinstance(record.request, Skip):
                skipped[record.request.reason] += 1
            else:
                yield record

    records = list(islice(usable(), min(limit or MOST_REQUESTS + 1, MOST_REQUESTS + 1)))
    if len(records) > MOST_REQUESTS:
        raise _too_many("requests")
    start = min((r.clock_s for r in records if r.clock_s is not None), default=0.0)
    entries = [_entry(record, start) for record in records]
    source = Source(name, reading.layout, entries, skipped, reading.unused)
    if not entries:
        raise InputError(" ".join(["It holds no requests.", *source.omissions()]))
    return source


def _entry(record: Record, start_s: float) -> Entry:
    spec = record.request
    assert isinstance(spec, RequestSpec)
    if record.clock_s is None:
        return Entry(record.place, spec, spec.arrival_s)
    return Entry(record.place, spec, round(record.clock_s - start_s, 6))
