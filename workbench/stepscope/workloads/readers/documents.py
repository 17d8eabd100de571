"""JSON Lines, JSON and YAML."""

import json
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any, TextIO

import ijson
import yaml

from stepscope.errors import InputError, one_line
from stepscope.request import LONGEST_REQUEST
from stepscope.workloads.readers.layouts import find_layout
from stepscope.workloads.readers.records import Container, Record
from stepscope.workloads.readers.text import numbered_lines, too_long

CHUNK_CHARACTERS = 2**20
MAX_DEPTH = 100
DEPTH_CHANGES = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
# It is parsed whole, and slowly.
MAX_YAML_CHARACTERS = 4_000_000
# Its C backend is faster, but alters a lone surrogate and refuses a 64-bit hash.
_IJSON = ijson.get_backend("python")

Items = Iterator[tuple[str, Any]]
"""Each with its place."""


def read_json_lines(text: TextIO) -> Container:
    return Container("JSON Lines", _records(_line_items(text)))


def read_json(text: TextIO, is_array: bool) -> Container:
    """The items of an array, or indented objects one after another."""
    return Container("JSON", _records(_streamed_items(text, is_array)))


def read_yaml(text: TextIO) -> Container:
    content = text.read(MAX_YAML_CHARACTERS + 1)
    if len(content) > MAX_YAML_CHARACTERS:
        raise InputError(f"YAML may have {MAX_YAML_CHARACTERS:,} characters. Use JSON Lines.")
    try:
        documents = [each for each in yaml.safe_load_all(content) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _invalid(f"line {line}", "YAML", str(error.problem)) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"It is not valid YAML ({one_line(error)}). Mend it.") from None
    if any(isinstance(document, str) for document in documents):  # YAML joins such lines into one
        raise InputError("It holds text, and no list. Put '- ' before each prompt.")
    items = (item for each in documents for item in (each if isinstance(each, list) else [each]))
    return Container("YAML", _records(_numbered(items, "item")))


def _records(items: Items) -> Iterator[Record]:
    for place, item in items:
        if isinstance(item, dict) and len(item) == 1 and _is_wrapper(*item.keys(), *item.values()):
            [wrapped] = item.values()
            yield from starmap(_record, _numbered(wrapped, f"{place}, entry"))
        else:
            yield _record(place, item)


def _record(place: str, item: Any) -> Record:
    if isinstance(item, str):
        return Record(place, {"prompt": item})
    if isinstance(item, dict) and all(isinstance(key, str) for key in item):
        return Record(place, item)
    raise InputError(f'{place}: A request must be text or an object, such as {{"prompt": "Hi"}}.')


def _is_wrapper(key: Any, value: Any) -> bool:
    """As in {"data": [...]}. A list of messages, or of token ids, is one request."""
    if not (isinstance(key, str) and isinstance(value, list) and value) or find_layout([key]):
        return False
    if isinstance(value[0], dict):
        return find_layout(map(str, value[0])) is not None or key.lower() == "data"
    return key.lower() in ("prompts", "questions")


def _numbered(items: Iterable[Any], label: str) -> Items:
    return ((f"{label} {number}", item) for number, item in enumerate(items, 1))


def _line_items(text: TextIO) -> Items:
    for number, line in numbered_lines(text):
        if line.strip():
            place = f"line {number}"
            try:
                item = json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                raise _invalid(place, "JSON", fault) from None
            except (ValueError, RecursionError):
                raise _invalid(
                    place, "JSON", "a number is too long, or the nesting too deep"
                ) from None
            yield place, item


def _streamed_items(text: TextIO, is_array: bool) -> Items:
    feed = _Feed(text)
    events = _IJSON.basic_parse(
        feed, CHUNK_CHARACTERS, use_float=True, multiple_values=not is_array
    )
    try:
        for item in _IJSON.items(_IJSON.parse(feed.shallow(events)), "item" if is_array else ""):
            yield feed.place, item
            feed.next_item()
    except ijson.IncompleteJSONError:
        raise _invalid(feed.place, "JSON", "it is never closed, and may be cut short") from None
    except (ijson.JSONError, json.JSONDecodeError) as error:
        raise _invalid(feed.place, "JSON", one_line(error)[:80]) from None


class _Feed:
    """Gives ijson its bytes, and bounds the size and depth of an item, which it does not."""

    def __init__(self, text: TextIO) -> None:
        self._text, self._number, self._characters = text, 1, 0

    @property
    def place(self) -> str:
        return f"item {self._number}"

    def next_item(self) -> None:
        self._number, self._characters = self._number + 1, 0

    def read(self, size: int) -> bytes:
        if self._characters > LONGEST_REQUEST:
            raise too_long(self.place)
        chunk = self._text.read(size)
        self._characters += len(chunk)
        return chunk.encode()

    def shallow(self, events: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        depth = 0
        for event in events:
            depth += DEPTH_CHANGES.get(event[0], 0)
            if depth > MAX_DEPTH:
                raise _invalid(self.place, "JSON", "the nesting is too deep")
            yield event


def _invalid(place: str, language: str, cause: str) -> InputError:
    return InputError(f"{place}: This is not valid {language} ({cause}). Mend or remove it.")
