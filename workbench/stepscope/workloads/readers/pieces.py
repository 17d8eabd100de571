"""A file's lines or JSON values, one at a time, so that its size never decides the memory used."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, TextIO

from stepscope.errors import InputError
from stepscope.request import LONGEST_REQUEST

CHUNK_CHARACTERS = 2**20
# A fault this near the end of what has been read may be a word or an escape that was cut in two.
_LONGEST_ATOM = 16
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()

Values = Iterator[tuple[int, Any]]
"""Each with the line on which it starts."""


def lines_of(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LONGEST_REQUEST + 1), ""), 1):
        if len(line) > LONGEST_REQUEST and not line.endswith("\n"):
            raise _too_long(number)
        yield line


def line_values(file: TextIO) -> Values:
    for number, line in enumerate(lines_of(file), 1):
        if line.strip():
            try:
                value = json.loads(line.rstrip())
            except json.JSONDecodeError as error:
                raise _broken(number, error.msg, error.colno) from None
            except (ValueError, RecursionError):
                raise _outlandish(number) from None
            yield number, value


def spread_values(file: TextIO) -> Values:
    """The items of an array, or indented objects one after another."""
    window = _Window(file)
    is_array = window.take("[")
    while window.peek() not in ("", "]"):
        yield window.line, window.value()
    if is_array and not window.take("]"):
        raise InputError("Its array is never closed, so the file may be cut short. Copy it again.")
    if window.peek():
        raise _broken(window.line, "Extra data", window.column)


class _Window:
    """The part of a file that is being parsed. `line` and `column` tell how far that has come."""

    def __init__(self, file: TextIO) -> None:
        self.line = self.column = 1
        self._file, self._text, self._position = file, "", 0

    def peek(self) -> str:
        """The next character after any space and commas; none at the end of the file."""
        while gap := _BETWEEN_VALUES.match(self._text, self._position):
            self._advance(gap.end() - self._position)
            if self._position < len(self._text) or not self._read_more():
                break
        return self._text[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._advance(1)
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                self._read_past(error)
            except (ValueError, RecursionError):
                raise _outlandish(self.line) from None
            else:
                if end - self._position > LONGEST_REQUEST:
                    raise _too_long(self.line)
                self._advance(end - self._position)
                return value

    def _read_past(self, error: json.JSONDecodeError) -> None:
        """Raises unless the error came of having read too little."""
        ahead, left = error.pos - self._position, len(self._text) - self._position
        is_cut = error.msg.startswith("Unterminated") or left - ahead < _LONGEST_ATOM
        if is_cut and left > LONGEST_REQUEST:
            raise _too_long(self.line) from None
        if not (is_cut and self._read_more()):
            self._advance(ahead)
            raise _broken(self.line, error.msg, self.column) from None

    def _read_more(self) -> bool:
        """Doubles what is held, since a long value is parsed again from its start."""
        held = self._text[self._position :]
        more = self._file.read(max(CHUNK_CHARACTERS, len(held)))
        self._text, self._position = held + more, 0
        return bool(more)

    def _advance(self, count: int) -> None:
        start, end = self._position, self._position + count
        if breaks := self._text.count("\n", start, end):
            self.line += breaks
            self.column = end - self._text.rindex("\n", start, end)
        else:
            self.column += count
        self._position = end


def _too_long(line: int) -> InputError:
    return InputError(
        f"line {line}: A request is over the limit of {LONGEST_REQUEST:,} characters. "
        "Shorten it, or give each request a line of its own."
    )


def _broken(line: int, fault: str, column: int) -> InputError:
    return _not_json(line, f"{fault.removesuffix(' at')} at column {column}")


def _outlandish(line: int) -> InputError:
    return _not_json(line, "a number is too long, or the nesting too deep")


def _not_json(line: int, cause: str) -> InputError:
    return InputError(f"line {line}: This is not valid JSON ({cause}). Mend or remove the line.")
