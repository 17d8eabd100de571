"""JSON Lines and JSON arrays, read in the layout of their first object."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

from stepscope.errors import InputError
from stepscope.workloads.readers.json_layouts import Layout, find_layout
from stepscope.workloads.readers.pieces import Values, line_values, spread_values
from stepscope.workloads.readers.records import Reading, Record
from stepscope.workloads.source import faults_at

_OPENING = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SPREAD_OVER_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")


def looks_like_json(head: str) -> bool:
    return _OPENING.match(head) is not None


def read_json(file: TextIO, head: str) -> Reading:
    by_line = _SPREAD_OVER_LINES.match(head) is None
    objects = line_values(file) if by_line else spread_values(file)
    first = next(objects, None)
    if first is None:
        raise InputError("It holds no requests.")
    with faults_at(f"line {first[0]}"):
        layout = find_layout(_fields(first[1]))
    return Reading(layout.name, _records(chain([first], objects), layout), by_line)


def _records(objects: Values, layout: Layout) -> Iterator[Record]:
    for line, value in objects:
        place = f"line {line}"
        with faults_at(place):
            record = Record(place, *layout.read(_fields(value)))
        yield record


def _fields(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError('A request must be a JSON object, such as {"prompt": "Hello"}.')
    return value
