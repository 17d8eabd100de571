"""Numbers, times and lists, as they are stored or as people write them in a table's cells."""

import json
import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from dateutil import parser as date_parser

from stepscope.errors import InputError

_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '’\u00a0\u202f])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_FRACTION = re.compile(r"\d+([.,])\d+")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_HAS_SECONDS = re.compile(r"\d:\d\d:\d\d|\dT\d{6}")
_TIME_ALONE = re.compile(r"\d+:\d\d:[\d.,]+( ?[AP]M)?", re.IGNORECASE)
_DIGITS = re.compile(r"-?[0-9]{1,30}")


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark in the first number that can be read only one way."""
    for cell in map(str.strip, cells):
        if (fraction := _FRACTION.fullmatch(cell)) and not _AMBIGUOUS.fullmatch(cell):
            return fraction[1]
    # Spreadsheets separate cells with commas only where numbers have a decimal point.
    return "." if delimiter == "," else None


def is_date(cell: Any) -> bool:
    return isinstance(cell, datetime) or (isinstance(cell, str) and ":" in cell)


class Cells:
    """Each method reads one kind of value, or raises an InputError that names the column."""

    def __init__(self, decimal_mark: str | None) -> None:
        self._decimal_mark = decimal_mark

    def text(self, column: str, cell: Any) -> str:
        if not isinstance(cell, str):
            raise _unreadable(column, cell, "text: quote it, or format its cell as text")
        return cell

    def decimal(self, column: str, cell: Any) -> float:
        ambiguous = isinstance(cell, str) and _AMBIGUOUS.fullmatch(cell.strip())
        if ambiguous and self._decimal_mark is None:
            raise InputError(
                f"{column} is {cell!r}, which could be {cell.replace(ambiguous[1], '')} or "
                f"{cell.replace(',', '.')}0. Write it one of those ways."
            )
        if not math.isfinite(value := self._number(cell)):
            raise _unreadable(column, cell, "a number, such as 12.5")
        return value

    def integer(self, column: str, cell: Any) -> int:
        """Where no decimal mark is known, three digits after a mark are thousands."""
        if type(cell) is int or (isinstance(cell, str) and _DIGITS.fullmatch(cell)):
            return int(cell)
        if not (value := self._number(cell)).is_integer():
            raise _unreadable(column, cell, "a whole number")
        return int(value)

    def count(self, column: str, cell: Any) -> int:
        if (count := self.integer(column, cell)) < 0:
            raise _unreadable(column, cell, "a whole number, 0 or more")
        return count

    def timestamp(self, column: str, cell: Any) -> float:
        """A date and time, in seconds since 1970. Without an offset it is taken as UTC."""
        time = cell if isinstance(cell, datetime) else _parse_time(column, cell)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()

    def structure(self, column: str, cell: Any) -> Any:
        """A list or an object, which a table holds as JSON."""
        value = self.literal(column, cell)
        if not isinstance(value, list | dict):
            raise _unreadable(column, cell, "a list or an object, in JSON, or set prompt_column")
        return value

    def literal(self, column: str, cell: Any) -> Any:
        """The cell parsed as JSON, or unchanged if it is not JSON."""
        if not isinstance(cell, str):
            return cell
        try:
            return json.loads(cell.lower() if cell.isalpha() else cell)
        except (ValueError, RecursionError):
            return cell

    def _number(self, cell: Any) -> float:
        if isinstance(cell, str):
            cell = cell.strip()
            ambiguous = _AMBIGUOUS.fullmatch(cell)
            is_fraction = ambiguous and ambiguous[1] == self._decimal_mark
            grouped = None if is_fraction else _GROUPED.fullmatch(cell)
            cell = (cell.replace(grouped[1], "") if grouped else cell).replace(",", ".")
        elif type(cell) not in (int, float, Decimal):
            return math.nan
        try:
            return float(cell)
        except (ValueError, OverflowError):
            return math.nan


def _parse_time(column: str, cell: Any) -> datetime:
    if not (isinstance(cell, str) and _HAS_SECONDS.search(cell)) or _TIME_ALONE.fullmatch(cell):
        raise _unreadable(column, cell, "a date and a time with seconds: 2023-11-16 18:15:46")
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        return _parse_free_form_time(column, cell)


def _parse_free_form_time(column: str, cell: str) -> datetime:
    date = _DAY_AND_MONTH.match(cell.strip())
    has_dots = bool(date and date[2] == ".")  # with dots, the day always comes first
    numbers = {int(date[1]), int(date[3])} if date else set()
    if len(numbers) == 2 and max(numbers) <= 12 and not has_dots:
        raise InputError(
            f"{column} is {cell!r}, where the day and the month could be either way round. "
            "Write dates like 2023-11-16."
        )
    try:
        time: datetime = date_parser.parse(cell, dayfirst=has_dots)
        time.utcoffset()  # raises for an offset of a day or more
    except (ValueError, OverflowError):
        raise _unreadable(column, cell, "a date and a time: 2023-11-16 18:15:46") from None
    return time


def _unreadable(column: str, cell: Any, expected: str) -> InputError:
    shown = "empty" if cell in ("", None) else repr(cell)[:40]
    return InputError(f"{column} is {shown}. Give {expected}.")
