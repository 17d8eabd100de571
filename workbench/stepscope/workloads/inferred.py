"""The workload behind a finished run, for records before run_file_4, which did not keep it."""

from typing import Any

from stepscope.config import RunConfig
from stepscope.request import DEFAULT_MAX_TOKENS, OutputSettings, RequestSpec
from stepscope.workloads.source import Entry
from stepscope_storage.reader import RunReader
from stepscope_storage.rows import RequestEnd, RequestRow


def inferred_entries(reader: RunReader, config: RunConfig, repeat: RunConfig) -> list[Entry]:
    """Empty if the repeat needs what the requests do not show: more turns, the file's own
    times, or made-up prompts for another vocabulary. Rejected lengths left nothing to repeat."""
    if repeat.turns > config.turns or (_keeps_times(repeat) and not _keeps_times(config)):
        return []
    conversations: list[list[RequestRow]] = []
    for row in reader.requests():
        if config.turns > 1 and conversations and _follows(row, conversations[-1][-1]):
            conversations[-1].append(row)
        elif row.prompt_token_ids:
            conversations.append([row])
    del conversations[repeat.limit or len(conversations) :]
    if repeat.model != config.model and any(rows[0].prompt is None for rows in conversations):
        return []
    due = _due_times(reader.request_ends(), config) if _keeps_times(config) else {}
    return [
        Entry(f"request {first.request}", _spec(first, later, config), due.get(first.request))
        for first, *later in conversations
    ]


def _keeps_times(config: RunConfig) -> bool:
    return bool(config.time_scale and not config.rate)


def _follows(row: RequestRow, before: RequestRow) -> bool:
    if row.messages is None:  # a turn after a rejected one has its text alone
        return row.prompt is not None and not row.prompt_token_ids
    return row.messages[:-2] == before.messages


def _spec(row: RequestRow, later: list[RequestRow], config: RunConfig) -> RequestSpec:
    """A setting in which the request differs from its run was its own."""
    usual = config.model_dump(mode="json") | {"max_tokens": config.max_tokens or DEFAULT_MAX_TOKENS}
    names = OutputSettings.model_fields.keys() & row.settings.keys()
    output = {name: row.settings[name] for name in names if row.settings[name] != usual[name]}
    spec: dict[str, Any] = {"output": output, "later_turns": [turn.prompt for turn in later]}
    if output.get("ignore_eos"):
        spec["output_length"] = row.settings["max_tokens"]
        output.pop("max_tokens", None)
    if row.messages:
        run_s_own = row.messages[0] == {"role": "system", "content": config.system}
        spec["messages"] = row.messages[run_s_own:]
    elif row.prompt is not None:
        spec |= {"prompt": row.prompt, "raw": True}
    else:
        spec["prompt_token_ids"] = row.prompt_token_ids
    return RequestSpec.parse(spec)


def _due_times(ends: dict[int, RequestEnd], config: RunConfig) -> dict[int, float]:
    """One that arrived just as another ended had waited for its place, and was due before."""
    freed = {end.last_token_s for end in ends.values()}
    due, latest_s = {}, 0.0
    for arrival_s, request in sorted((end.arrival_s or 0.0, end.request) for end in ends.values()):
        latest_s = latest_s if arrival_s in freed else arrival_s
        due[request] = latest_s / config.time_scale
    return due
