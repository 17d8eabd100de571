"""Who was waiting, and what for. Requests are admitted strictly from the head of the queue."""

from typing import NamedTuple

import pandas as pd
from sqlalchemy import func, select

from stepscope_storage import schema
from stepscope_storage.reader import RunReader
from stepscope_storage.rows import RequestEventKind, StepRow

REASONS = {
    "no_blocks": "no blocks: too few were free for its tokens",
    "no_slot": "no slot: as many requests were running as the batch or the static cache holds",
    "step_budget": "step budget: the requests ahead used all the tokens that a step may compute",
    "static_batch": "static batch: nobody joins until the running batch has ended",
}
BEHIND = "behind others in the queue"
PAUSED = "paused: it needed another block, and those left were kept for older requests"


class Waiter(NamedTuple):
    request: int
    since_s: float
    evicted: bool
    cause: str


def queue_at(reader: RunReader, row: StepRow) -> list[Waiter]:
    """The queue that the step left unserved, head first."""
    if not row.waiting:
        return []
    queue = _queue(reader, row.step)
    return [
        Waiter(request, since_s, kind == "evicted", _cause(place, row.wait_reason))
        for place, (request, since_s, kind) in enumerate(
            queue[["request", "time_s", "kind"]].itertuples(index=False)
        )
    ]


def paused_at(reader: RunReader, row: StepRow) -> set[int]:
    return set(_latest_events(reader, row.step, "paused")["request"]) if row.paused else set()


def wait_causes(reader: RunReader, request: int, first: int, end: int) -> dict[str, float]:
    """Milliseconds by cause, longest first, for a request queued in steps first <= step < end."""
    queue = _queue(reader, first)["request"].tolist()
    if first >= end or request not in queue:
        return {}
    steps = reader.steps(first, end, ["step", "step_ms", "wait_reason"]).set_index("step")
    # An evicted request goes to the head; an admitted one came from there.
    moves = pd.Series(0, steps.index)
    for event in reader.request_events(first + 1, first + len(steps)):
        moves.at[event.step] += (event.kind == "evicted") - (event.kind == "admitted")
    ahead = queue.index(request) + moves.cumsum()
    causes = steps["wait_reason"].map(REASONS).where(ahead == 0, BEHIND)
    totals = steps["step_ms"].groupby(causes).sum().sort_values(ascending=False)
    return dict(zip(totals.index, totals, strict=True))


def _cause(place: int, reason: str | None) -> str:
    return BEHIND if place else REASONS.get(reason or "", "the record does not say")


def _queue(reader: RunReader, step: int) -> pd.DataFrame:
    """In the order of arrival, but behind the evicted, of whom the last leads."""
    queue = _latest_events(reader, step, "arrived", "evicted")
    return queue.iloc[queue["event"].where(queue["kind"] == "arrived", -queue["event"]).argsort()]


def _latest_events(reader: RunReader, step: int, *kinds: RequestEventKind) -> pd.DataFrame:
    """The latest event of each request under way at the step, if it is of one of these kinds."""
    events, ends = schema.request_events.c, schema.request_ends.c
    finished = select(events.request).where(events.kind == "finished", events.step < step)
    rejected = select(ends.request).where(ends.finish_reason == "rejected")
    # Beside max(), SQLite takes the other columns from the row that holds the maximum.
    latest = (
        select(events.request, events.kind, events.time_s, func.max(events.event).label("event"))
        .where(events.step <= step, events.kind != "finished")
        .where(events.request.not_in(finished.union_all(rejected)))
        .group_by(events.request)
        .having(events.kind.in_(kinds))
    )
    return reader.frame(latest)
