"""The requests that one step scheduled, and the events that happened to requests in it."""

from typing import NamedTuple

from stepscope.analysis.causes.explanations import keeps_cache
from stepscope.analysis.causes.spans import span_work
from stepscope.analysis.latency.timeline import describe_eviction
from stepscope.analysis.speculation import accepted_drafts, trees_at
from stepscope.formatting import format_count
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RequestEvent

_ENDINGS = {
    "eos": "finished with an end-of-sequence token",
    "stop": "finished at a stop string or token",
    "length": "finished at its token limit",
    "rejected": "rejected",
    "cancelled": "cancelled",
    "failed": "failed",
}


class Participant(NamedTuple):
    request: int
    activity: str
    computed_tokens: int
    cache_tokens: int
    drafts: int = 0
    """Counted in `computed_tokens` and `cache_tokens` too, whether accepted or not."""
    accepted: int = 0


def participants(reader: RunReader, step: int) -> list[Participant]:
    """The requests that the step computed tokens for, largest first."""
    cached, trees = keeps_cache(reader), trees_at(reader, step)
    found = []
    spans = span_work(reader, [step]).drop(columns="step").to_numpy().tolist()
    for request, start, count, prompt, prefill, recomputed, longrope in spans:
        if not count:
            continue
        if not cached:
            activity = "computing all its tokens, as there is no cache"
        elif recomputed and longrope:
            activity = "recomputing its cache with LongRoPE's long frequencies"
        elif recomputed:
            activity = "recomputing what it lost when it was evicted"
        elif prefill:
            first, last = start + 1, start + prefill
            activity = f"prefill of prompt tokens {first:,} to {last:,} of {prompt:,}"
        else:
            activity = f"decoding output token {start - prompt + 2:,}"
        tree = trees.get(request, [])
        drafts = len(tree[1:]), accepted_drafts(tree)
        found.append(Participant(request, activity, count, start + count, *drafts))
    return sorted(found, key=lambda each: (-each.computed_tokens, each.request))


def changes(reader: RunReader, step: int) -> list[tuple[int, str]]:
    """The step's events in order, each as a request and a phrase."""
    return [(e.request, _describe(reader, e)) for e in reader.request_events(step, step + 1)]


def _describe(reader: RunReader, event: RequestEvent) -> str:
    if event.kind == "admitted" and event.tokens:
        return f"admitted, with {format_count(event.tokens, 'token')} from the prefix cache"
    if event.kind == "evicted":
        return f"evicted: {describe_eviction(event.request, event.tokens, event.because_of)}"
    if event.kind == "finished":
        end = reader.request_ends(event.request, event.request + 1).get(event.request)
        return _ENDINGS[end.finish_reason] if end else "finished"
    return event.kind
