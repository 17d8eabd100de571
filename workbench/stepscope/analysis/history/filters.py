"""Searching, filtering and sorting runs by any setting, tag or result."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import datetime, timedelta
from math import inf
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from stepscope.analysis.comparison.settings import SETTING_DEFAULTS, has_setting
from stepscope.analysis.history.search import search_runs
from stepscope.analysis.results import Summary, result_reader
from stepscope.errors import InputError
from stepscope_storage.catalog.records import RunInfo

FieldReader = Callable[[RunInfo], Any]


def _setting(name: str) -> FieldReader:
    default = SETTING_DEFAULTS[name]
    return lambda run: run.config.get(name, default) if has_setting(run, name) else None


FIELDS: dict[str, FieldReader] = {
    **{
        name: operator.attrgetter(name)
        for name in ("id", "kind", "name", "status", "notes", "warmup")
    },
    "created": operator.attrgetter("created_at"),
    "tag": operator.attrgetter("tags"),
    "experiment": operator.attrgetter("experiment_id"),
    "hardware": lambda run: run.environment.get("device_name"),
    **{field.name: result_reader(field.name) for field in fields(Summary)},
    **{name: _setting(name) for name in SETTING_DEFAULTS},
    "requests": result_reader(
        "requests"
    ),  # their count is of more use than the setting of this name
}

_NUMBER = int | float
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*([\w-]+)\s*(!=|>=|<=|=|>|<|~)\s*(.*?)\s*", re.DOTALL)
_WORDS = {"on": True, "true": True, "off": False, "false": False, "default": None, "none": None}
# In these, the words above are text like any other. `tag=` asks for no value, in any field.
_FREE_TEXT = {
    *("name", "notes", "tag", "prompts", "system", "stop"),
    *("prompt_column", "wandb_project", "wandb_run"),
}
_DATE = re.compile(
    r"\d{4}-\d\d-\d\d(?P<hour>.\d\d)?(?P<minute>:?\d\d)?(?P<second>:?\d\d)?(?P<instant>[.,]\d+)?.*"
)
_SPAN_LENGTHS = {
    None: timedelta(days=1),
    "hour": timedelta(hours=1),
    "minute": timedelta(minutes=1),
    "second": timedelta(seconds=1),
    "instant": timedelta(microseconds=1),
}
# pydantic would take the leading digits of any other text for a size: 1,000 for one byte.
_QUANTITY = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)? ?[a-z]*", re.IGNORECASE)


def choose_runs(
    runs: Iterable[RunInfo], tag: str | None, limit: int | None, **criteria: Any
) -> list[RunInfo]:
    """The first `limit` of those with `tag` that `find_runs` gives."""
    if limit is not None and limit < 1:
        raise InputError(f"limit cannot be {limit}. Give 1 or more.")
    return find_runs((run for run in runs if tag in (None, *run.tags)), **criteria)[:limit]


def find_runs(
    runs: Iterable[RunInfo],
    *,
    search: str = "",
    conditions: Sequence[str] = (),
    sort: str = "created",
    descending: bool = True,
) -> list[RunInfo]:
    """The runs that hold every word of `search` and meet every condition, such as `steps>100`."""
    tests, read = [_condition(text) for text in conditions], field_reader(sort)
    for test in tests:
        runs = filter(test, runs)
    return _sorted(search_runs(runs, search), read, descending)  # last, as it may open files


def field_reader(name: str) -> FieldReader:
    try:
        return FIELDS[name.replace("-", "_")]
    except KeyError:
        known = ", ".join(sorted(FIELDS))
        raise InputError(f"Runs have nothing called {name!r}. Choose from {known}.") from None


def _condition(text: str) -> Callable[[RunInfo], bool]:
    match = _CONDITION.fullmatch(text)
    if not match:
        raise InputError(
            f"Cannot read the filter {text!r}. Write it like cache=static, tag!=old, "
            "model~llama or output_tokens_per_s>50."
        )
    name, sign, wanted = match.groups()
    read = field_reader(name)
    test = _value_test(name.replace("-", "_"), sign.removeprefix("!"), wanted)

    def holds(run: RunInfo) -> bool:
        value = read(run)
        found = any(map(test, value or [None])) if isinstance(value, list) else test(value)
        return found != (sign == "!=")

    return holds


def _value_test(name: str, sign: str, wanted: str) -> Callable[[Any], bool]:
    if sign == "~":
        return lambda value: value is not None and wanted.casefold() in str(value).casefold()
    if sign == "=" and not wanted:
        return lambda value: value in (None, "")
    if sign == "=" and name in _FREE_TEXT:
        return lambda value: value == wanted
    if name == "created" and (span := _time_span(wanted)):
        return _span_test(sign, *span)
    number = _number(wanted)
    if sign == "=" and (number is not None or name != "created"):
        candidates = [wanted, _WORDS.get(wanted, wanted), wanted if number is None else number]
        return candidates.__contains__
    if number is None:
        raise InputError(
            f"{name}{sign} needs a number or a date, such as 1500, 2GiB or, for created, "
            f"2026-03-01. It cannot take {wanted!r}."
        )
    return lambda value: isinstance(value, _NUMBER) and _COMPARISONS[sign](value, number)


def _span_test(sign: str, start: float, end: float) -> Callable[[float], bool]:
    first, stop = {
        "<": (-inf, start),
        "<=": (-inf, end),
        "=": (start, end),
        ">=": (start, inf),
        ">": (end, inf),
    }[sign]
    return lambda time: first <= time < stop


def _time_span(text: str) -> tuple[float, float] | None:
    """The day, hour, minute or second in `text`, as Unix seconds. Local unless it names a zone."""
    if match := _DATE.fullmatch(text):
        length = _SPAN_LENGTHS[match.lastgroup]
        with suppress(ValueError, OverflowError):
            start = datetime.fromisoformat(text)
            return start.timestamp(), (start + length).timestamp()
    return None


def _number(text: str) -> float | None:
    """The number or the size in `text`."""
    if _QUANTITY.fullmatch(text):
        for kind in (int, float, ByteSize):
            with suppress(ValidationError):
                number: float = TypeAdapter(kind).validate_python(text)
                return number
    return None


def _sorted(runs: list[RunInfo], read: FieldReader, descending: bool) -> list[RunInfo]:
    """Runs that lack the value come last, in either direction."""
    having = [run for run in runs if read(run) is not None]
    having.sort(key=lambda run: _sort_key(read(run)), reverse=descending)
    return having + [run for run in runs if read(run) is None]


def _sort_key(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, _NUMBER) else (0, str(value).casefold())
