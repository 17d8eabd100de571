"""The settings in which runs differ."""

import json
from collections.abc import Sequence
from typing import Any

from stepscope.analysis.comparison.labels import shortened
from stepscope.config import RunConfig
from stepscope.config.groups import ENGINE_SETTINGS, OFF_BY_DEFAULT, LabelSettings, RepeatSettings
from stepscope.formatting import format_bytes
from stepscope_storage.catalog.records import RunInfo

MAX_TEXT_LENGTH = 200
NOT_KNOWN = "not known"
_OF_IMPORTS = ("imported", "model", "rate", "burstiness", "concurrency")
SETTING_DEFAULTS = RunConfig.model_construct().model_dump(
    mode="json", exclude={*LabelSettings.model_fields, *RepeatSettings.model_fields}
)


def has_setting(run: RunInfo, name: str) -> bool:
    """A server's own settings are not known, and nor is most of what another tool was told."""
    if (kind := run.kind) == "imported":
        return name in _OF_IMPORTS
    return kind != "remote" or name not in ENGINE_SETTINGS


def differing_settings(runs: Sequence[RunInfo]) -> dict[str, list[Any]]:
    """Each run's value of the settings that differ. A missing one counts as its default.

    SLOs are left out: they judge a run, and change nothing in it.
    """
    differing, all_known = {}, not any(run.over_http for run in runs)
    for name, default in SETTING_DEFAULTS.items():
        known = values = [run.config.get(name, default) for run in runs]
        if not all_known:
            pairs = zip(runs, values, strict=True)
            values = [value if has_setting(run, name) else NOT_KNOWN for run, value in pairs]
            known = [value for value in values if value is not NOT_KNOWN]
        if name != "slo" and any(value != known[0] for value in known):
            differing[name] = values
    return differing


def changed_settings(run: RunInfo) -> dict[str, Any]:
    """The settings that are not at their defaults, and any that only a later release knows."""
    changed = {
        name: run.config[name]
        for name, default in SETTING_DEFAULTS.items()
        if run.config.get(name, default) != default
    }
    return changed | {
        name: value for name, value in run.config.items() if name not in RunConfig.model_fields
    }


def setting_text(name: str, value: Any) -> str:
    return setting_texts(name, [value])[0]


def setting_texts(name: str, values: Sequence[Any]) -> list[str]:
    """Values that stand side by side. Long ones keep the part in which they differ."""
    return shortened([_whole_text(name, value) for value in values], MAX_TEXT_LENGTH)


def _whole_text(name: str, value: Any) -> str:
    if value is None or value == []:
        return "default" if value is None and name not in OFF_BY_DEFAULT else "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if name == "kv_memory":
        return format_bytes(value)
    if name == "profile":
        return ":".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
