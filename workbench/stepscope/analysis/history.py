"""Searching, filtering and sorting runs by any setting, tag or result."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from datetime import datetime
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from stepscope.analysis.comparison.settings import SETTING_DEFAULTS
from stepscope.analysis.results import Summary, result_reader
from stepscope.errors import InputError
from stepscope_storage.catalog.records import RunInfo

FieldReader = Callable[[RunInfo], Any]


def _setting(name: str) -> FieldReader:
    default = SETTING_DEFAULTS[name]
    return lambda run: run.config.get(name, default)


FIELDS: dict[str, FieldReader] = {
    **{name: operator.attrgetter(name) for name in ("id", "name", "status", "notes", "warmup")},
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
_DATE = re.compile(r"\d{4}-\d\d-\d\d.*")
# pydantic would take the leading digits of any other text for a size: 1,000 for one byte.
_QUANTITY = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)? ?[a-z]*", re.IGNORECASE)


def find_runs(
    runs: Iterable[RunInfo],
    *,
    search: str = "",
    conditions: Sequence[str] = (),
    sort: str = "created",
    descending: bool = True,
) -> list[RunInfo]:
    """The runs that hold every word of `search` and meet every condition, such as `steps>100`."""
    tests = [_condition(text) for text in conditions]
    if words := search.casefold().split():
        tests.append(lambda run: all(map(_searched_text(run).__contains__, words)))
    found = list(runs)
    for test in tests:
        found = list(filter(test, found))
    return _sorted(found, field_reader(sort), descending)


def field_reader(name: str) -> FieldReader:
    try:
        return FIELDS[name.replace("-", "_")]
    except KeyError:
        known = ", ".join(sorted(FIELDS))
        raise InputError(f"Runs have nothing called {name!r}. Choose from {known}.") from None


def _searched_text(run: RunInfo) -> str:
    settings = [value for value in run.config.values() if isinstance(value, str)]
    labels = [run.id, run.name or "", run.notes, run.status, *run.tags]
    hardware = str(run.environment.get("device_name", ""))
    return "\n".join([*labels, hardware, *settings, *_prompts(run)]).casefold()


def _prompts(run: RunInfo) -> Iterator[str]:
    yield from run.config.get("prompts", ())
    for request in run.config.get("requests", ()):
        yield request.get("prompt") or ""
        yield from (str(message["content"]) for message in request.get("messages") or ())


def _condition(text: str) -> Callable[[RunInfo], bool]:
    match = _CONDITION.fullmatch(text)
    if not match:
        raise InputError(
            f"Cannot read the filter {text!r}. Write it like cache=static, tag!=old, "
            "model~llama or output_tokens_per_s>50."
        )
    name, sign, wanted = match.groups()
    read = field_reader(name)
    test = _value_test(sign.removeprefix("!"), wanted)

    def holds(run: RunInfo) -> bool:
        value = read(run)
        found = any(map(test, value or [None])) if isinstance(value, list) else test(value)
        return found != (sign == "!=")

    return holds


def _value_test(sign: str, wanted: str) -> Callable[[Any], bool]:
    number = _number(wanted)
    if sign == "~":
        return lambda value: value is not None and wanted.casefold() in str(value).casefold()
    if sign == "=":
        candidates = [wanted, _WORDS.get(wanted, wanted), wanted if number is None else number]
        return candidates.__contains__
    if number is None:
        raise InputError(
            f"{sign} needs a number or a date, such as 1500, 2GiB or 2026-03-01, "
            f"and {wanted!r} is neither."
        )
    return lambda value: isinstance(value, _NUMBER) and _COMPARISONS[sign](value, number)


def _number(text: str) -> float | None:
    """The number, size or date in `text`. A date is Unix seconds, local unless it names a zone."""
    if _DATE.fullmatch(text):
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(text).timestamp()
    elif _QUANTITY.fullmatch(text):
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
