"""Baseline: the run file of release 0.1.0."""

from alembic import op

revision = "run_file_3"
down_revision = None

STEP_COLUMNS = """
    time_s FLOAT, step_ms FLOAT, device_ms FLOAT, host_cpu_ms FLOAT, prefill_tokens INTEGER,
    decode_tokens INTEGER, recomputed_tokens INTEGER, drafted_tokens INTEGER,
    accepted_tokens INTEGER, running INTEGER, waiting INTEGER, paused INTEGER,
    kv_capacity_tokens INTEGER, kv_allocated_tokens INTEGER, kv_filled_tokens INTEGER,
    kv_cached_tokens INTEGER, state_slots_used INTEGER, memory_bytes INTEGER,
    memory_free_bytes INTEGER, output_tokens INTEGER, kv_active_tokens INTEGER,
    kv_read_tokens INTEGER, wait_reason TEXT, gc_ms FLOAT, recorder_wait_ms FLOAT,
    compiled BOOLEAN, profiled BOOLEAN
"""
MEASURES = [column.split()[0] for column in STEP_COLUMNS.split(",") if "TEXT" not in column]
ROLLUP_COLUMNS = ", ".join(
    f"{measure}_{aggregate} FLOAT"
    for measure in (*MEASURES, "prefill_step_ms", "decode_step_ms")
    for aggregate in ("min", "max", "sum")
)
SCHEMA = f"""
    CREATE TABLE run (
        id TEXT NOT NULL PRIMARY KEY, status TEXT, error TEXT, name TEXT, notes TEXT, tags JSON,
        device TEXT, config JSON, environment JSON, setup JSON, summary JSON, created_at FLOAT,
        started_at FLOAT, ended_at FLOAT, experiment_id TEXT, combination INTEGER, repeat INTEGER,
        warmup BOOLEAN, priority INTEGER, owner TEXT, stage TEXT, fraction FLOAT,
        cancel_requested BOOLEAN, profile_steps INTEGER);
    CREATE TABLE steps (step INTEGER NOT NULL PRIMARY KEY, {STEP_COLUMNS});
    CREATE TABLE rollups (
        first_step INTEGER NOT NULL PRIMARY KEY, steps INTEGER, slowest_step INTEGER,
        {ROLLUP_COLUMNS});
    CREATE TABLE spans (step INTEGER NOT NULL PRIMARY KEY, data BLOB);
    CREATE TABLE block_events (
        last_step INTEGER NOT NULL PRIMARY KEY, first_step INTEGER, data BLOB);
    CREATE TABLE drafts (step INTEGER NOT NULL PRIMARY KEY, draft_ms FLOAT, nodes BLOB);
    CREATE TABLE spellings (token_id INTEGER NOT NULL PRIMARY KEY, text TEXT);
    CREATE TABLE state_slots (
        step INTEGER NOT NULL, request INTEGER NOT NULL, slot INTEGER, PRIMARY KEY (step, request));
    CREATE TABLE images (
        image INTEGER NOT NULL PRIMARY KEY, step INTEGER, name TEXT, tokens INTEGER,
        encoder_ms FLOAT);
    CREATE TABLE rank_steps (
        step INTEGER NOT NULL, rank INTEGER NOT NULL, compute_ms FLOAT, communication_ms FLOAT,
        memory_bytes INTEGER, memory_free_bytes INTEGER, PRIMARY KEY (step, rank));
    CREATE TABLE expert_tokens (experts INTEGER NOT NULL PRIMARY KEY, totals BLOB);
    CREATE TABLE tokens (
        request INTEGER NOT NULL, position INTEGER NOT NULL, step INTEGER, token_id INTEGER,
        logprob FLOAT, gap FLOAT, text TEXT, PRIMARY KEY (request, position)) WITHOUT ROWID;
    CREATE TABLE alternatives (
        request INTEGER NOT NULL, position INTEGER NOT NULL, top_logprobs JSON,
        PRIMARY KEY (request, position));
    CREATE TABLE requests (
        request INTEGER NOT NULL PRIMARY KEY, prompt_tokens INTEGER, settings JSON, prompt TEXT,
        messages JSON, prompt_token_ids BLOB);
    CREATE TABLE request_ends (
        request INTEGER NOT NULL PRIMARY KEY, finish_reason TEXT, error TEXT, text TEXT,
        output_tokens INTEGER, arrival_s FLOAT, first_token_s FLOAT, last_token_s FLOAT,
        prompt_logprobs JSON);
    CREATE TABLE request_events (
        event INTEGER NOT NULL PRIMARY KEY, request INTEGER, kind TEXT, step INTEGER, time_s FLOAT,
        tokens INTEGER, because_of INTEGER);
    CREATE INDEX request_events_by_step ON request_events (step)
"""


def upgrade() -> None:
    for statement in SCHEMA.split(";"):
        op.execute(statement.strip())
