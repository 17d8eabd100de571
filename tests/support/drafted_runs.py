"""Runs that speculate, with planted trees, written through the real recorder."""

from recorded_runs import record, step_row
from stepscope_storage.run_file.rows import (
    Drafts,
    RequestEnd,
    RequestEvent,
    RequestRow,
    StepRecord,
    TokenRow,
)

PROMPT_TOKENS = 10
OFF, NO_DRAFT = None, ((-1,), [0])


def chain(drafts, accepted):
    """A tree as (each node's parent, the nodes on the accepted path)."""
    return tuple(range(-1, drafts)), list(range(accepted + 1))


def record_drafts(trees, *, step_ms=10.0, words=("a", " b", " c"), idle=0, rows=(), **settings):
    """Request 0 reads its prompt in step 0, and then has a step for each of `trees`.

    Node n holds token n, whose text is the n-th of `words`, cyclically; so is output n.
    `rows` holds values for steps' rows and their draft_ms, by step. `idle` requests never run.
    """

    def write(sink):
        for request in range(1 + idle):
            sink.add_request(RequestRow(request, None, "Hello", [1] * PROMPT_TOKENS, {}))
        sink.add_event(RequestEvent(0, "admitted", 0, 0.0))
        made, texts = [], {}
        for step, tree in enumerate([NO_DRAFT, *trees]):
            parents, path = tree or NO_DRAFT
            start = PROMPT_TOKENS + len(made) - 1
            span = [0, start, len(parents)] if step else [0, 0, PROMPT_TOKENS]
            tokens = [
                TokenRow(0, n, step, n, -0.5, 2.0, words[n % len(words)], None)
                for n in range(len(made), len(made) + len(path))
            ]
            made += tokens
            values = _row(step, step_ms, span, len(path)) | dict(rows).get(step, {})
            nodes = [v for n, parent in enumerate(parents) for v in (0, parent, n, n in path)]
            new = {n: words[n % len(words)] for n in range(len(parents)) if n not in texts}
            draft_ms = values.pop("draft_ms", 0.5)
            drafts = tree and Drafts(draft_ms, nodes if len(parents) > 1 else [], new)
            texts |= new
            sink.add_step(StepRecord(step_row(step, **values), span, [], tokens, drafts))
        text, times = "".join(token.text for token in made), (step_ms / 1000, values["time_s"])
        sink.end_request(RequestEnd(0, "length", None, text, len(made), 0.0, *times, None))

    return record(write, **{"speculate": "ngram"} | settings)


def _row(step, step_ms, span, tokens):
    _, start, count = span
    work = {"decode_tokens": 1, "drafted_tokens": count - 1} if step else {"prefill_tokens": count}
    return work | {
        "time_s": (step + 1) * step_ms / 1000,
        "step_ms": step_ms,
        "device_ms": step_ms - 1,
        "host_cpu_ms": step_ms,
        "output_tokens": tokens,
        "accepted_tokens": tokens - 1,
        "running": 1,
        "kv_read_tokens": start + count,
        "kv_capacity_tokens": 1024,
        "memory_bytes": 2**30,
    }
