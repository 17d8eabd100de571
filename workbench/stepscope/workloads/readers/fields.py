"""A record's values as a layout's fields: under our names, and of the right types."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from stepscope.config.requests.chat import ChatSettings
from stepscope.config.requests.output import PENALTIES
from stepscope.errors import InputError
from stepscope.workloads.readers.cells import Cells, is_date
from stepscope.workloads.readers.layouts import (
    DATES,
    MILLISECONDS,
    OWN,
    SECONDS,
    Layout,
    match_columns,
    refuse_nested_settings,
)

Fields = dict[str, Any]

# From 2001 to 2096. A time of this size counts from 1970, so its size gives its unit.
UNIX_TIMES = (1e9, 4e9)
PER_SECOND = {SECONDS: 1, MILLISECONDS: 1e3, "microseconds": 1e6, "nanoseconds": 1e9}


def _as_stored(cells: Cells, column: str, cell: Any) -> Any:
    return cell


def _prompt(cells: Cells, column: str, cell: Any) -> Any:
    return cell if isinstance(cell, list) else cells.text(column, cell)


def _switch(cells: Cells, column: str, cell: Any) -> bool:
    return ChatSettings.parse({"continue_final_message": cell}).continue_final_message


def _of(reader: Callable[[Cells, str, Any], Any], *fields: str) -> dict[str, Any]:
    return dict.fromkeys(fields, reader)


def _priority(cells: Cells, column: str, cell: Any) -> int | None:
    """None for a label such as "high": many datasets have such a column, for another purpose."""
    is_number = not isinstance(cell, str) or re.fullmatch(r"\s*[-+]?\d[\d.,]*\s*", cell)
    return cells.integer(column, cell) if is_number else None


# Any other field is read as a literal.
READERS = (
    _of(_prompt, "prompt")
    | _of(Cells.text, "context", "system", "recorded_answer", "url")
    | _of(_as_stored, "stop", "lookahead", "time", "raw", "ignore_eos", "prefill_only")
    | _of(Cells.decimal, "arrival_s", "temperature", "top_p", "min_p", *PENALTIES)
    | _of(_switch, "continue_final_message")
    | _of(_as_stored, "stop_token_ids", "json_schema", "tools", "logit_bias")
    | _of(Cells.integer, "seed", "top_k", "min_tokens", "prompt_logprobs")
    | _of(_priority, "priority")
    | _of(Cells.count, "prompt_length", "output_length", "max_tokens", "max_completion_tokens")
    | _of(Cells.structure, "messages", "conversations", "body", "turns", "later_turns")
    | _of(Cells.structure, "prompt_token_ids", "prefix_ids")
)


class FieldReader:
    """Reads one file, and learns which columns it ignores and in what unit its times are."""

    def __init__(self, layout: Layout, decimal_mark: str | None) -> None:
        self._layout, self._cells = layout, Cells(decimal_mark)
        self._columns: dict[tuple[str, ...], dict[str, str]] = {}
        self.unused: dict[str, None] = {}
        self.time_unit: str | None = None

    def read(self, values: Mapping[str, Any]) -> Fields:
        """An empty value is left out. `time` is in seconds, on the trace's own clock."""
        columns = self._columns.get(names := tuple(values)) or self._match(names)
        refuse_nested_settings(self._layout, values)
        fields = {
            field: READERS.get(field, Cells.literal)(self._cells, column, values[column])
            for field, column in columns.items()
            if not _is_empty(values[column])
        }
        if "priority" in fields and fields["priority"] is None:
            del fields["priority"]
            self.unused[columns["priority"]] = None
        if self._layout.time_unit:
            for field in ("prompt_length", "output_length"):
                fields[field] = self._cells.count(columns[field], values[columns[field]])
            if "time" in columns:
                fields["time"] = self._seconds(columns["time"], values[columns["time"]])
        elif "arrival_s" in fields:
            self.time_unit = SECONDS
        return fields

    def _match(self, names: tuple[str, ...]) -> dict[str, str]:
        layout = self._layout
        columns = self._columns[names] = match_columns(layout, names)
        self.unused |= dict.fromkeys(name for name in names if name not in columns.values())
        for name, field in layout.required.items():
            if field and field not in columns and layout.name != OWN:  # which has several forms
                raise InputError(f"{name} is missing, and the records before this one have it.")
        return columns

    def _seconds(self, column: str, cell: Any) -> float:
        self.time_unit = self.time_unit or self._unit_of(column, cell)
        if self.time_unit == DATES:
            return self._cells.timestamp(column, cell)
        return self._cells.decimal(column, cell) / PER_SECOND[self.time_unit]

    def _unit_of(self, column: str, first: Any) -> str:
        if is_date(first):
            return DATES
        time, (earliest, latest) = self._cells.decimal(column, first), UNIX_TIMES
        unix = (unit for unit, scale in PER_SECOND.items() if earliest <= time / scale < latest)
        return next(unix, str(self._layout.time_unit))


def _is_empty(cell: Any) -> bool:
    """pandas writes a missing number as NaN."""
    return cell is None or cell == "" or cell == [] or (type(cell) is float and math.isnan(cell))
