"""Sinks between the engine and the recorder: one relays to the API, one withholds text."""

from math import nan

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


class Relay:
    """Sends each step's tokens to the API before the recorder has them."""

    def __init__(self, link: LinkToApi, record: Sink) -> None:
        self._link, self._record = link, record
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
        self._link.send(Stepped(record.row, self._events, list(map(tuple, record.tokens)), trees))
        self._events = []
        return self._record.add_step(record)


class Private:
    """Passes on lengths and times only. Log-probabilities and experts can betray a text too."""

    def __init__(self, record: Sink) -> None:
        self._record = record

    def add_request(self, request: RequestRow) -> None:
        token_ids = [WITHHELD_TOKEN] * len(request.prompt_token_ids)
        settings = request.settings | {"stop": (), "logprobs": None}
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
        return self._record.add_step(
            record._replace(tokens=tokens, drafts=drafts, expert_tokens=None)
        )
