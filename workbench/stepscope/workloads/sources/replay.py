"""A server's traffic, or an imported run's, as a workload to run again."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from stepscope.config import RunConfig
from stepscope.config.groups import ServingSettings
from stepscope.config.requests.chat import ChatSettings
from stepscope.config.requests.openai_messages import openai_message
from stepscope.config.requests.output import PENALTIES
from stepscope.errors import InputError
from stepscope.workloads.sources.uploads import replay_name, store_upload
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestRow, RunSetup
from stepscope_storage.store import Store

# A night's silence teaches nothing, but a replay that is slower needs some time to catch up.
LONGEST_IDLE_S = 10.0
SAMPLING_SETTINGS = ("temperature", "top_k", "top_p", "min_p")
# These have had their effect on the recorded requests.
SPENT_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("system", "max_tokens", "stop_token_ids", "json_schema", "logit_bias")),
    "stop": (),
    "min_tokens": 0,
}
OTHER_SETTINGS = (
    *("logprobs", "prompt_logprobs", "prefill_only", "priority", "min_tokens", "json_schema"),
    *PENALTIES,
    "logit_bias",
)


def replay_config(store: Store, run: RunInfo, config: RunConfig) -> RunConfig:
    """The settings that send a served run's requests again."""
    config = config.changed(**SPENT_SETTINGS, **(run.environment or {}).get("default_sampling", {}))
    lines = "".join(f"{json.dumps(line)}\n" for line in _lines(store.reader(run.id), config))
    if not (lines and run.setup):
        raise InputError(f"Server {run.id} has answered no request, so there is nothing to replay.")
    return config.changed(
        **dict(ServingSettings()),
        **_same_cache(config, run.setup),
        workload=store_upload(store.home, replay_name(run.id), lines.encode()),
        name=None,
        tag=(),
    )


def imported_config(store: Store, run: RunInfo, config: RunConfig) -> RunConfig:
    """The settings that send requests with the lengths and times of those that completed."""
    reader, lines = store.reader(run.id), []
    ends = reader.request_ends()
    # Under concurrency alone the times were the old server's doing. Some files list none, or few.
    is_whole = len(ends) == (run.summary or {}).get("requests")
    has_times = is_whole and any(end.arrival_s for end in ends.values())
    keeps_times = has_times and (config.rate or not config.concurrency)
    for response in reader.responses():
        end = ends.get(response.request)
        if end and not end.error and end.output_tokens and response.prompt_tokens:
            lengths = {"prompt_length": response.prompt_tokens, "output_length": end.output_tokens}
            timed = {"arrival_s": end.arrival_s} if keeps_times else {}
            lines.append(f"{json.dumps(lengths | timed)}\n")
    if not lines:
        raise InputError(f"Run {run.id} lists no request's lengths, so there is nothing to send.")
    workload = store_upload(store.home, replay_name(run.id), "".join(lines).encode())
    rate = None if keeps_times else config.rate
    return config.changed(imported=None, workload=workload, rate=rate, name=None, tag=())


def _same_cache(config: RunConfig, setup: RunSetup) -> dict[str, int]:
    """Left unset, the cache would be fitted to the workload, which the server could not know."""
    sizes = {"kv_tokens": setup.kv_tokens} if setup.blocks and not config.kv_memory else {}
    follows_length = config.cache == "static" or config.pressure == "reserve"
    return sizes | {"max_length": setup.max_length} if follows_length else sizes


def _lines(reader: RunReader, config: RunConfig) -> Iterator[dict[str, Any]]:
    """The requests that have ended, each with the length that its answer reached."""
    ends = reader.request_ends()
    skipped_s = busy_until_s = None
    for request in reader.requests():
        if (end := ends.get(request.request)) is None or end.arrival_s is None:
            continue
        if not request.prompt_token_ids:  # rejected as far too long, and so not kept
            continue
        if skipped_s is None or busy_until_s is None:
            skipped_s = busy_until_s = end.arrival_s
        skipped_s += max(end.arrival_s - busy_until_s - LONGEST_IDLE_S, 0)
        busy_until_s = max(busy_until_s, end.last_token_s or end.arrival_s)
        length = request.settings["max_tokens"] if end.error else max(end.output_tokens, 1)
        yield {
            "arrival_s": max(round(end.arrival_s - skipped_s, 6), 0),
            "output_length": length,
            **_sampling(request.settings, config),
            **_prompt(request, config),
        }


def _sampling(settings: dict[str, Any], config: RunConfig) -> dict[str, Any]:
    names: tuple[str, ...] = SAMPLING_SETTINGS if settings["temperature"] else ("temperature",)
    names += ("stop_token_ids",) if settings.get("min_tokens") else ()  # which bans them
    own = _departures(settings, (*names, *OTHER_SETTINGS), config)
    return own | {"seed": settings["seed"]} if settings["temperature"] else own


def _departures(
    settings: dict[str, Any], names: Iterable[str], config: RunConfig
) -> dict[str, Any]:
    return {n: settings[n] for n in names if settings.get(n) not in (None, getattr(config, n))}


def _prompt(request: RequestRow, config: RunConfig) -> dict[str, Any]:
    """Text where there is any: it gives the same tokens, and another model can read it too."""
    chat, settings = request.messages or [], request.settings
    if config.private or any("images" in message for message in chat):
        return {"prompt_length": len(request.prompt_token_ids)}
    cut = settings.get("cut")
    if request.prompt is None or (cut and not (chat and cut["kept"])):
        return {"prompt_token_ids": request.prompt_token_ids}
    if not chat:
        return {"prompt": request.prompt, "raw": True}
    if cut:
        spans = zip(chat, cut["kept"], strict=True)
        chat = [m | {"content": m["content"][slice(*span)]} for m, span in spans if span]
    own = _departures(settings, ChatSettings.model_fields, config)
    if chat[-1]["role"] == "assistant":  # or it would be taken for a reference, and left out
        own["add_generation_prompt"] = True
    return {"messages": list(map(openai_message, chat)), **own}
