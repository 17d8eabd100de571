"""Infers a finished run's dataset from its requests, since run_file_3 kept no copy."""

import re
from math import inf
from typing import Any

from stepscope.config import RunConfig
from stepscope.config.requests.output import DEFAULT_MAX_TOKENS, OutputSettings
from stepscope.config.requests.spec import RequestSpec
from stepscope.workloads.sources.dataset import Entry
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestEnd, RequestRow

# These shaped the recorded requests, which do not show what another value would have given.
SHAPING_SETTINGS = (
    "model",
    "raw",
    "system",
    "turns",
    "clip",
    "clip_side",
    "ignore_eos",
    "prefill_only",
)
CAPACITY_SETTINGS = ("max_length", "kv_tokens", "kv_memory")


def inferred_entries(reader: RunReader, config: RunConfig, repeat: RunConfig) -> list[Entry]:
    """Empty if the repeat changes a setting whose effect only the original file could show."""
    rows, ends = reader.requests(), reader.request_ends()
    clipped = any(row.settings.get("clipped") for row in rows)
    fixed = SHAPING_SETTINGS + (CAPACITY_SETTINGS if clipped else ())
    if (
        any(getattr(repeat, name) != getattr(config, name) for name in fixed)
        or (repeat.max_tokens or inf) > (config.max_tokens or inf)
        or (_keeps_times(repeat) and not _keeps_times(config))
    ):
        return []
    conversations: list[list[RequestRow]] = []
    for row in rows:
        if config.turns > 1 and conversations and _follows(row, conversations[-1][-1]):
            conversations[-1].append(row)
        else:
            conversations.append([row])
    due = _due_times(ends, config) if _keeps_times(config) else {}
    return [
        Entry(
            f"request {first.request}",
            _spec(first, later, ends[first.request], config),
            due.get(first.request),
        )
        for first, *later in conversations[: repeat.limit]
    ]


def _keeps_times(config: RunConfig) -> bool:
    return bool(config.time_scale and not config.rate)


def _follows(row: RequestRow, before: RequestRow) -> bool:
    if row.messages is None:  # a turn after a rejected one has its text alone
        return row.prompt is not None and not row.prompt_token_ids
    return row.messages[:-2] == before.messages


def _spec(
    row: RequestRow, later: list[RequestRow], end: RequestEnd, config: RunConfig
) -> RequestSpec:
    """A setting in which the request differs from its run was its own."""
    defaults = config.model_dump(mode="json") | {
        "max_tokens": config.max_tokens or DEFAULT_MAX_TOKENS
    }
    names = OutputSettings.model_fields.keys() & row.settings.keys()
    output = {name: row.settings[name] for name in names if row.settings[name] != defaults[name]}
    spec: dict[str, Any] = {"output": output, "later_turns": [turn.prompt for turn in later]}
    if output.get("ignore_eos"):
        spec["output_length"] = row.settings["max_tokens"]
        output.pop("max_tokens", None)
    if row.messages:
        spec["messages"] = row.messages
    elif row.prompt is not None:
        spec |= {"prompt": row.prompt, "raw": True}
    elif row.prompt_token_ids:
        spec["prompt_token_ids"] = row.prompt_token_ids
    elif length := re.search(r"([\d,]+) tokens", end.error or ""):  # rejected, so never generated
        spec["prompt_length"] = int(length[1].replace(",", ""))
    return RequestSpec.parse(spec)


def _due_times(ends: dict[int, RequestEnd], config: RunConfig) -> dict[int, float]:
    """A request that arrived just as another ended had waited for a slot, and was due earlier."""
    freed = {end.last_token_s for end in ends.values()}
    due, latest_s = {}, 0.0
    for arrival_s, request in sorted((end.arrival_s or 0.0, end.request) for end in ends.values()):
        latest_s = latest_s if arrival_s in freed else arrival_s
        due[request] = latest_s / config.time_scale
    return due
