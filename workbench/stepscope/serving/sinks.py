"""Sinks between the engine and the recorder: one relays to the API, one withholds text."""

from collections.abc import Callable
from math import nan
from typing import Any

from stepscope.config.requests.json_values import JSON_SETTINGS
from stepscope.engine.speculation.verifier import DRAFT_PARENT, DRAFT_TOKEN
from stepscope.scheduler.draft_tree import ROOT
from stepscope.serving.link import LinkToApi, Stepped
from stepscope_storage.run_file.rows import (
    WITHHELD_TOKEN,
    Drafts,
    RequestEnd,
    RequestEvent,
    RequestRow,
    Sink,
    StepRecord,
    TokenRow,
)

WITHHELD_SETTINGS: dict[str, Any] = {
    **dict.fromkeys((*JSON_SETTINGS, "logprobs", "prompt_logprobs", "reply_format")),
    "stop": (),
    "tool_choice": "auto",
}


class Relay:
    """Sends each step's tokens to the API before the recorder has them."""

    def __init__(self, link: LinkToApi, record: Sink, cached_blocks: Callable[[], int]) -> None:
        self._link, self._record, self._cached_blocks = link, record, cached_blocks
        self._events: list[RequestEvent] = []

    def add_request(self, request: RequestRow) -> None:
        self._record.add_request(request)

    def add_event(self, event: RequestEvent) -> None:
        if event.kind in ("arrived", "admitted", "evicted"):
            self._events.append(event)
        self._record.add_event(event)

    def end_request(self, end: RequestEnd) -> None:
        self._link.send(end)
        self._record.end_request(end)

    def add_step(self, record: StepRecord) -> float:
        trees = record.drafts.nodes[DRAFT_PARENT].count(ROOT) if record.drafts else 0
        tokens, cached = list(map(tuple, record.tokens)), self._cached_blocks()
        self._link.send(
            Stepped(record.row, self._events, tokens, trees, cached, record.scored_prompts)
        )
        self._events = []
        return self._record.add_step(record)


class Private:
    """Passes on lengths and times only. Log-probabilities and experts can betray a text too."""

    def __init__(self, record: Sink) -> None:
        self._record = record

    def add_request(self, request: RequestRow) -> None:
        token_ids = [WITHHELD_TOKEN] * len(request.prompt_token_ids)
        settings = request.settings | WITHHELD_SETTINGS
        if cut := settings.get("cut"):  # it would give the length of each message
            settings["cut"] = cut | {"kept": None}
        self._record.add_request(RequestRow(request.request, None, None, token_ids, settings))

    def add_event(self, event: RequestEvent) -> None:
        self._record.add_event(event)

    def end_request(self, end: RequestEnd) -> None:
        self._record.end_request(end._replace(text="", prompt_logprobs=None))

    def add_step(self, record: StepRecord) -> float:
        tokens = [
            TokenRow(each.request, each.position, each.step, WITHHELD_TOKEN, nan, nan, "", None)
            for each in record.tokens
        ]
        if drafts := record.drafts:
            nodes = drafts.nodes.copy()
            nodes[DRAFT_TOKEN] = [WITHHELD_TOKEN] * len(nodes[DRAFT_TOKEN])
            drafts = Drafts(drafts.draft_ms, nodes, {})
        matches = [
            m._replace(text_before="", text="", earlier_text="") for m in record.prefix_matches
        ]
        record = record._replace(tokens=tokens, drafts=drafts, prefix_matches=matches)
        return self._record.add_step(record._replace(expert_tokens=None, scored_prompts=()))
