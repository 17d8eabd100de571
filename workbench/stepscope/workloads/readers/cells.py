"""Numbers and times as people and spreadsheets write them in a table's cells."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from dateutil import parser as date_parser

from stepscope.errors import InputError

_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '’\u00a0\u202f])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_FRACTION = re.compile(r"\d+([.,])\d+")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_HAS_SECONDS = re.compile(r"\d:\d\d:\d\d|\dT\d{6}")
_TIME_ALONE = re.compile(r"\d+:\d\d:[\d.,]+( ?[AP]M)?", re.IGNORECASE)


def find_decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """The mark in the first number that can be read only one way."""
    for cell in map(str.strip, cells):
        if (fraction := _FRACTION.fullmatch(cell)) and not _EITHER_WAY.fullmatch(cell):
            return fraction[1]
    # Spreadsheets part cells with commas only where numbers have a decimal point.
    return "." if delimiter == "," else None


@dataclass(frozen=True)
class Row:
    cells: Mapping[str, str]
    decimal_mark: str | None
    """What tells 1.250 from 1,250 in this file, if anything does."""

    def decimal(self, column: str) -> float:
        cell = self.cells[column]
        either_way = _EITHER_WAY.fullmatch(cell)
        if either_way and self.decimal_mark is None:
            raise InputError(
                f"{column} is {cell!r}, which could be {cell.replace(either_way[1], '')} or "
                f"{cell.replace(',', '.')}0. Write it one of those ways."
            )
        value = self._value(cell)
        if not math.isfinite(value):
            raise self._unreadable(column, "a number, such as 12.5")
        return value

    def count(self, column: str) -> int:
        """Tokens come whole, so where no decimal mark is known, three digits are thousands."""
        value = self._value(self.cells[column])
        if value < 0 or not value.is_integer():
            raise self._unreadable(column, "a whole number")
        return int(value)

    def moment(self, column: str) -> float:
        """A date and time, in seconds since 1970. Without an offset it is taken as UTC."""
        cell = self.cells[column]
        if not _HAS_SECONDS.search(cell) or _TIME_ALONE.fullmatch(cell):
            raise self._unreadable(column, "a date and a time with seconds: 2023-11-16 18:15:46")
        try:
            time = datetime.fromisoformat(cell)
        except ValueError:
            time = self._spelled_time(column)
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()

    def _value(self, cell: str) -> float:
        either_way = _EITHER_WAY.fullmatch(cell)
        is_fraction = either_way and either_way[1] == self.decimal_mark
        return _number(cell if is_fraction else _ungrouped(cell))

    def _spelled_time(self, column: str) -> datetime:
        cell = self.cells[column]
        date = _DAY_AND_MONTH.match(cell)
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
            raise self._unreadable(column, "a date and a time: 2023-11-16 18:15:46") from None
        return time

    def _unreadable(self, column: str, expected: str) -> InputError:
        cell = self.cells[column]
        return InputError(f"{column} is {repr(cell[:40]) if cell else 'empty'}. Give {expected}.")


def _ungrouped(cell: str) -> str:
    grouped = _GROUPED.fullmatch(cell)
    return cell.replace(grouped[1], "") if grouped else cell


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
