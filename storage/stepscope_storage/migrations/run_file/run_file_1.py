"""The first run file: steps and their rollups, spans, block events, tokens and requests."""

from alembic import op
from sqlalchemy import JSON, Boolean, Float, Integer, LargeBinary, Text

from stepscope_storage.migrations.first_format import RUN_COLUMNS, create_table

revision = "run_file_1"
down_revision = None

STEP_COLUMNS = {
    "step": Integer,
    "time_s": Float,
    "step_ms": Float,
    "device_ms": Float,
    "host_cpu_ms": Float,
    "prefill_tokens": Integer,
    "decode_tokens": Integer,
    "recomputed_tokens": Integer,
    "drafted_tokens": Integer,
    "accepted_tokens": Integer,
    "running": Integer,
    "waiting": Integer,
    "paused": Integer,
    "kv_capacity_tokens": Integer,
    "kv_allocated_tokens": Integer,
    "kv_filled_tokens": Integer,
    "kv_cached_tokens": Integer,
    "state_slots_used": Integer,
    "memory_bytes": Integer,
    "memory_free_bytes": Integer,
    "output_tokens": Integer,
    "kv_active_tokens": Integer,
    "kv_read_tokens": Integer,
    "wait_reason": Text,
    "gc_ms": Float,
    "recorder_wait_ms": Float,
    "compiled": Boolean,
    "profiled": Boolean,
}
TOKEN_COLUMNS = {
    "request": Integer,
    "position": Integer,
    "step": Integer,
    "token_id": Integer,
    "logprob": Float,
    "gap": Float,
    "text": Text,
}
REQUEST_COLUMNS = {
    "request": Integer,
    "prompt_tokens": Integer,
    "settings": JSON,
    "prompt": Text,
    "messages": JSON,
    "prompt_token_ids": LargeBinary,
}
END_COLUMNS = {
    "request": Integer,
    "finish_reason": Text,
    "error": Text,
    "text": Text,
    "output_tokens": Integer,
    "arrival_s": Float,
    "first_token_s": Float,
    "last_token_s": Float,
    "prompt_logprobs": JSON,
}
EVENT_COLUMNS = {
    "event": Integer,
    "request": Integer,
    "kind": Text,
    "step": Integer,
    "time_s": Float,
    "tokens": Integer,
    "because_of": Integer,
}


def upgrade() -> None:
    measures = [name for name in STEP_COLUMNS if name not in ("step", "wait_reason")]
    measures += ["prefill_step_ms", "decode_step_ms"]
    aggregates = {f"{name}_{how}": Float for name in measures for how in ("min", "max", "sum")}

    create_table("run", RUN_COLUMNS)
    create_table("steps", STEP_COLUMNS)
    create_table(
        "rollups", {"first_step": Integer, "steps": Integer, "slowest_step": Integer, **aggregates}
    )
    create_table("spans", {"step": Integer, "data": LargeBinary})
    create_table("block_events", {"last_step": Integer, "first_step": Integer, "data": LargeBinary})
    create_table("tokens", TOKEN_COLUMNS, keys=2, sqlite_with_rowid=False)
    create_table(
        "alternatives", {"request": Integer, "position": Integer, "top_logprobs": JSON}, keys=2
    )
    create_table("requests", REQUEST_COLUMNS)
    create_table("request_ends", END_COLUMNS)
    create_table("request_events", EVENT_COLUMNS)
    op.create_index("request_events_by_step", "request_events", ["step"])
