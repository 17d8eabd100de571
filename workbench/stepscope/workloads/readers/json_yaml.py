"""JSON Lines, JSON and YAML."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import starmap
from typing import Any, TextIO

import ijson
import yaml

from stepscope.config.requests.spec import MAX_REQUEST_LENGTH
from stepscope.errors import InputError
from stepscope.formatting import one_line
from stepscope.workloads.readers.layouts import find_layout
from stepscope.workloads.readers.records import Container, Record
from stepscope.workloads.readers.text import numbered_lines, too_long

CHUNK_CHARACTERS = 2**20
MAX_DEPTH = 100
DEPTH_CHANGES = {"start_array": 1, "start_map": 1, "end_array": -1, "end_map": -1}
# YAML is parsed whole, and slowly.
MAX_YAML_CHARACTERS = 4_000_000
# ijson's C backend is faster, but alters a lone surrogate and refuses a 64-bit hash.
_IJSON = ijson.get_backend("python")

Event = tuple[str, Any]
Items = Iterator[tuple[str, Any]]
"""Items, each after its location."""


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
        raise InputError(f"It is not valid YAML ({one_line(error)}). Fix it.") from None
    if any(isinstance(document, str) for document in documents):  # YAML joins such lines into one
        raise InputError("It holds text, and no list. Put '- ' before each prompt.")
    items = (item for each in documents for item in (each if isinstance(each, list) else [each]))
    return Container("YAML", _records(_numbered(items, "item")))


def _records(items: Items) -> Iterator[Record]:
    for location, item in items:
        if isinstance(item, dict) and len(item) == 1 and _is_wrapper(*item.keys(), *item.values()):
            [wrapped] = item.values()
            yield from starmap(_record, _numbered(wrapped, f"{location}, entry"))
        else:
            yield _record(location, item)


def _record(location: str, item: Any) -> Record:
    if isinstance(item, str):
        return Record(location, {"prompt": item})
    if isinstance(item, dict) and all(isinstance(key, str) for key in item):
        return Record(location, item)
    raise InputError(
        f'{location}: A request must be text or an object, such as {{"prompt": "Hi"}}.'
    )


def _is_wrapper(key: Any, value: Any) -> bool:
    """Whether it wraps requests, as {"data": [...]} does. Messages or ids are one request."""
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
            location = f"line {number}"
            try:
                item = json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                fault = f"{error.msg.removesuffix(' at')} at column {error.colno}"
                raise _invalid(location, "JSON", fault) from None
            except (ValueError, RecursionError):
                raise _invalid(
                    location, "JSON", "a number is too long, or the nesting too deep"
                ) from None
            yield location, item


def _streamed_items(text: TextIO, is_array: bool) -> Items:
    number, characters = 1, 0

    def chunks() -> Iterator[bytes]:
        nonlocal characters
        while chunk := text.read(CHUNK_CHARACTERS):
            if characters > MAX_REQUEST_LENGTH:
                raise too_long(f"item {number}")
            characters += len(chunk)
            yield chunk.encode()

    events = _shallow(_events(chunks(), multiple_values=not is_array))
    try:
        for item in _IJSON.items(_IJSON.parse(events), "item" if is_array else ""):
            yield f"item {number}", item
            number, characters = number + 1, 0
    except (ijson.JSONError, json.JSONDecodeError) as error:
        is_cut = isinstance(error, ijson.IncompleteJSONError)
        cause = "it is never closed, and may be cut short" if is_cut else one_line(error, 80)
        raise _invalid(f"item {number}", "JSON", cause) from None


def _events(chunks: Iterator[bytes], multiple_values: bool) -> Iterator[Event]:
    events = ijson.sendable_list()
    parser = _IJSON.basic_parse_coro(events, use_float=True, multiple_values=multiple_values)
    try:
        for chunk in chunks:
            try:
                parser.send(chunk)
            finally:  # what precedes a fault is read first
                yield from events
                events.clear()
        parser.close()
        yield from events
    finally:  # left in the middle, as by a limit, it would complain when it is collected
        with suppress(ijson.JSONError):
            parser.close()


def _shallow(events: Iterator[Event]) -> Iterator[Event]:
    """Refuses deep nesting, since ijson's time grows with the square of the depth."""
    depth = 0
    for event in events:
        if (depth := depth + DEPTH_CHANGES.get(event[0], 0)) > MAX_DEPTH:
            raise ijson.JSONError("the nesting is too deep")
        yield event


def _invalid(location: str, language: str, cause: str) -> InputError:
    return InputError(f"{location}: This is not valid {language} ({cause}). Fix or remove it.")
