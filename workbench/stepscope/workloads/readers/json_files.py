"""JSON Lines and JSON arrays, taken apart into objects."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

from stepscope.errors import InputError
from stepscope.workloads.readers.json_layouts import Layout, find_layout
from stepscope.workloads.readers.records import Reading, Record
from stepscope.workloads.source import faults_at

_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_SPREAD_OVER_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")

Objects = Iterator[tuple[int, Any]]


def looks_like_json(head: str) -> bool:
    return _OPENING.match(head) is not None


def read_json(file: TextIO, head: str) -> Reading:
    by_line = _SPREAD_OVER_LINES.match(head) is None
    objects = _line_objects(file) if by_line else _spread_objects(file.read())
    first = next(objects, None)
    if first is None:
        raise InputError("It holds no requests.")
    with faults_at(f"line {first[0]}"):
        layout = find_layout(_fields(first[1]))
    return Reading(layout.name, _records(chain([first], objects), layout), by_line)


def _records(objects: Objects, layout: Layout) -> Iterator[Record]:
    for line, value in objects:
        place = f"line {line}"
        with faults_at(place):
            record = Record(place, *layout.read(_fields(value)))
        yield record


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError('A request must be a JSON object, such as {"prompt": "Hello"}.')
    return value


def _line_objects(file: TextIO) -> Objects:
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                value = json.loads(line.rstrip())
            except (ValueError, RecursionError) as error:
                raise _broken(error, number) from None
            yield number, value


def _spread_objects(text: str) -> Objects:
    """The items of an array, or indented objects one after another, each with its first line."""
    text = text.rstrip()
    is_array = text.lstrip().startswith("[")
    position = text.index("[") + 1 if is_array else 0
    end = len(text) - (is_array and text.endswith("]"))
    line, counted_to = 1, 0
    decoder = json.JSONDecoder()
    while (position := _next_record(text, position)) < end:
        line += text.count("\n", counted_to, position)
        counted_to = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise _broken(error, getattr(error, "lineno", line)) from None
        yield line, value
    if is_array and position == len(text):
        raise InputError("Its array is never closed, so the file may be cut short. Copy it again.")


def _next_record(text: str, position: int) -> int:
    gap = _BETWEEN_RECORDS.match(text, position)
    return gap.end() if gap else position


def _broken(error: Exception, line: int) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    else:
        cause = "a number is too long, or the nesting too deep"
    return InputError(f"line {line}: This is not valid JSON ({cause}). Mend or remove the line.")
