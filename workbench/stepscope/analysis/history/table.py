"""Runs as a table, with any of their settings, tags and results for columns."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from stepscope.analysis.history.filters import FIELDS, field_reader
from stepscope.analysis.naming import run_title
from stepscope.analysis.results import HEADLINE_RESULTS, MEANINGS, RESULTS, SLO_VERDICTS
from stepscope.config import RunConfig
from stepscope_storage.catalog.records import RunInfo


def history_table(runs: Sequence[RunInfo], names: Sequence[str]) -> pd.DataFrame:
    """A row for each run: its title, then the named fields, with results in readable units."""
    results = {result.key: result for result in RESULTS}
    columns: dict[str, Any] = {"run": list(map(run_title, runs))}
    for name in names:
        values = list(map(field_reader(name), runs))
        if name in results:
            title, size = results[name].axis(max(filter(None, values), default=0))
            columns[title] = pd.Series(values, dtype=float) / size
        elif name == "slo_met":
            columns["SLOs"] = pd.Series(list(map(SLO_VERDICTS.get, values)), dtype="string")
        elif name == "created":
            columns[name] = pd.to_datetime(list(map(round, values)), unit="s", utc=True)
        else:
            columns[name] = pd.Series(list(map(_cell, values))).convert_dtypes()
    return pd.DataFrame(columns)


def runs_frame(runs: Sequence[RunInfo]) -> pd.DataFrame:
    """Every field that runs can be filtered by, under that name and in its own unit."""
    first = "id", "name", "kind", "status", "created", "tag", "model"
    names = dict.fromkeys([*first, *(result.key for result in HEADLINE_RESULTS), *FIELDS])
    frame = pd.DataFrame({name: list(map(FIELDS[name], runs)) for name in names})
    return frame.assign(created=pd.to_datetime(frame["created"], unit="s", utc=True))


def meaning_of(name: str) -> str | None:
    """The help text of a result or a setting."""
    setting = RunConfig.model_fields.get(name)
    return MEANINGS.get(name) or (setting.description if setting else None)


def _cell(value: Any) -> Any:
    return ", ".join(map(str, value)) if isinstance(value, list) else value
