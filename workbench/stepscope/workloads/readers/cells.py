"""Numbers and times as people and spreadsheets write them in a table's cells."""

import math
import re
from datetime import UTC, datetime

from dateutil import parser as date_parser

from stepscope.errors import InputError

_GROUPED = re.compile(r"[1-9]\d{0,2}([,. '’_\u00a0\u202f])\d{3}(\1\d{3})*")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2},\d{3}")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_HAS_SECONDS = re.compile(r"\d:\d\d:\d\d")


def decimal(column: str, cell: str) -> float:
    """A number with a decimal point or a decimal comma."""
    if _EITHER_MARK.fullmatch(cell):
        raise InputError(
            f"{column} is {cell!r}, which could be {cell.replace(',', '')} or "
            f"{cell.replace(',', '.')}. Write it one of those ways."
        )
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise _unreadable(column, cell, "a number, such as 12.5")
    return value


def count(column: str, cell: str) -> int:
    """A whole number. Tokens come whole, so three digits after a mark are thousands."""
    if _GROUPED.fullmatch(cell):
        return int(re.sub(r"\D", "", cell))
    value = decimal(column, cell)
    if value < 0 or not value.is_integer():
        raise _unreadable(column, cell, "a whole number of tokens")
    return int(value)


def moment(column: str, cell: str) -> float:
    """A date and time, in seconds since 1970. Without an offset it is taken as UTC."""
    if not _HAS_SECONDS.search(cell):
        raise _unreadable(column, cell, "a date and a time with seconds: 2023-11-16 18:15:46.68")
    try:
        time = datetime.fromisoformat(cell)
    except ValueError:
        time = _spelled_time(column, cell)
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _spelled_time(column: str, cell: str) -> datetime:
    date = _DAY_AND_MONTH.match(cell)
    if date and date[2] != "." and int(date[1]) != int(date[3]) <= 12 >= int(date[1]):
        raise InputError(
            f"{column} is {cell!r}, where the day and the month could be either way round. "
            "Write dates like 2023-11-16."
        )
    try:
        return date_parser.parse(cell, dayfirst=bool(date and date[2] == "."))
    except (ValueError, OverflowError):
        raise _unreadable(column, cell, "a date and a time: 2023-11-16 18:15:46.68") from None


def _unreadable(column: str, cell: str, expected: str) -> InputError:
    return InputError(f"{column} is {repr(cell[:40]) if cell else 'empty'}. Give {expected}.")
