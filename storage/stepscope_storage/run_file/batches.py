"""Writes a batch of the engine's facts as rows.

The driver releases the GIL for every statement, and a busy loop takes 5 ms to hand it back. So
each table gets one INSERT of many rows, not one for each row.
"""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from struct import pack
from typing import Any

import numpy as np
from sqlalchemy import Connection, Table, insert

from stepscope_storage import schema
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.http_rows import (
    Chunk,
    ClientLag,
    HttpFact,
    Response,
    ServerSample,
)
from stepscope_storage.run_file.rows import (
    RequestEnd,
    RequestEvent,
    RequestRow,
    StepRecord,
    TokenRow,
)
from stepscope_storage.schema import AGGREGATES, MEASURES, ROLLUP_STEPS

Fact = RequestRow | RequestEvent | RequestEnd | StepRecord | HttpFact
MAX_PARAMETERS = 32766  # SQLite's default limit for a statement

# Left alone, the driver stores NumPy's numbers as blobs.
for _scalar in (np.int32, np.int64, np.float32, np.bool_):
    sqlite3.register_adapter(_scalar, lambda number: np.asarray(number).item())

_ROLL_UP = f"""
    INSERT OR REPLACE INTO rollups
    SELECT :first, count(*),
        (SELECT step FROM steps WHERE step BETWEEN :first AND :last ORDER BY step_ms DESC LIMIT 1),
        {", ".join(f"{how}({what})" for what in MEASURES.values() for how in AGGREGATES)}
    FROM steps WHERE step BETWEEN :first AND :last
"""


def write_batch(connection: Connection, facts: Iterable[Fact]) -> int:
    """Returns the number of steps written."""
    by_kind: dict[type, list[Any]] = defaultdict(list)
    for fact in facts:
        by_kind[type(fact)].append(fact)
    _insert(connection, schema.requests, map(_request_row, by_kind[RequestRow]))
    _insert(connection, schema.request_events, ((None, *event) for event in by_kind[RequestEvent]))
    ends = ((*end[:-1], _json(end.prompt_logprobs)) for end in by_kind[RequestEnd])
    _insert(connection, schema.request_ends, ends)
    _insert(connection, schema.chunks, by_kind[Chunk])
    _insert(connection, schema.responses, by_kind[Response])
    _insert(connection, schema.server_samples, ((None, *row) for row in by_kind[ServerSample]))
    _insert(connection, schema.client_lags, ((None, *row) for row in by_kind[ClientLag]))
    if records := by_kind[StepRecord]:
        _write_steps(connection, records)
        _write_block_events(connection, records)
        _write_drafts(connection, records)
        _write_model_facts(connection, records)
        _write_request_facts(connection, records)
        _write_tokens(connection, list(chain.from_iterable(record.tokens for record in records)))
    return len(records)


def describe(connection: Connection, run: RunInfo) -> None:
    """Write the copy of the catalog's entry by which a run's file describes itself."""
    connection.execute(insert(schema.description).prefix_with("OR REPLACE"), run._asdict())


def _request_row(row: RequestRow) -> tuple[Any, ...]:
    ids = row.prompt_token_ids
    return row.request, len(ids), _json(row.settings), row.prompt, _json(row.messages), _int32(ids)


def _write_steps(connection: Connection, records: list[StepRecord]) -> None:
    _insert(connection, schema.steps, (record.row for record in records))
    _insert(connection, schema.spans, ((r.row.step, _int32(r.spans)) for r in records))
    if records[0].replica is not None:
        firsts = {record.replica: record.row.step for record in reversed(records)}
        rows = [{"replica": replica, "first_step": step} for replica, step in firsts.items()]
        connection.execute(insert(schema.replicas).prefix_with("OR IGNORE"), rows)
    first, last = records[0].row.step, records[-1].row.step
    for start in range(first - first % ROLLUP_STEPS, last + 1, ROLLUP_STEPS):
        connection.exec_driver_sql(_ROLL_UP, {"first": start, "last": start + ROLLUP_STEPS - 1})


def _write_block_events(connection: Connection, records: list[StepRecord]) -> None:
    if not (changed := [record for record in records if record.block_events]):
        return
    steps = [record.row.step for record in changed]
    flat = b"".join(_int32(record.block_events) for record in changed)
    events = np.frombuffer(flat, "<i4").reshape(-1, 4)
    step_of_event = np.repeat(steps, [len(record.block_events) // 4 for record in changed])
    data = np.column_stack([step_of_event, events]).astype("<i4").tobytes()
    _insert(connection, schema.block_events, [(steps[-1], steps[0], data)])


def _write_drafts(connection: Connection, records: list[StepRecord]) -> None:
    drafted = {record.row.step: record.drafts for record in records if record.drafts}
    rows = ((step, each.draft_ms, _int32(each.nodes)) for step, each in drafted.items())
    _insert(connection, schema.drafts, rows)
    token_texts = (pair for each in drafted.values() for pair in each.token_texts.items())
    _insert(connection, schema.token_texts, token_texts)


def _write_model_facts(connection: Connection, records: list[StepRecord]) -> None:
    """Facts that only some models have: recurrent state, images, ranks and MoE routing."""
    slots = ((r.row.step, *slot) for r in records for slot in r.state_slots)
    _insert(connection, schema.state_slots, slots)
    _insert(connection, schema.images, (image for r in records for image in r.images))
    _insert(connection, schema.rank_steps, ((r.row.step, *x) for r in records for x in r.ranks))
    if (totals := records[-1].expert_tokens) is not None:
        row = {"experts": totals.shape[1], "totals": totals.astype("<i8").tobytes()}
        connection.execute(insert(schema.expert_tokens).prefix_with("OR REPLACE"), row)


def _write_request_facts(connection: Connection, records: list[StepRecord]) -> None:
    """Facts that only some requests have: grammars, scored prompts and prefix matches."""
    _insert(connection, schema.masks, ((r.row.step, *r.masks) for r in records if r.masks))
    tops = ((x.request, _json(x.top_logprobs)) for r in records for x in r.scored_prompts)
    _insert(connection, schema.prompt_top_logprobs, tops)
    _insert(connection, schema.prefix_matches, (x for r in records for x in r.prefix_matches))


def _write_tokens(connection: Connection, tokens: list[TokenRow]) -> None:
    values = list(chain.from_iterable(tokens))
    last_field = slice(len(TokenRow._fields) - 1, None, len(TokenRow._fields))
    if any(values[last_field]):
        rows = ((t.request, t.position, _json(t.top_logprobs)) for t in tokens if t.top_logprobs)
        _insert(connection, schema.top_logprobs, rows)
    del values[last_field]
    _insert_flat(connection, schema.tokens, values)


def _insert(connection: Connection, table: Table, rows: Iterable[Sequence[Any]]) -> None:
    _insert_flat(connection, table, list(chain.from_iterable(rows)))


def _insert_flat(connection: Connection, table: Table, values: list[Any]) -> None:
    width = len(table.columns)
    row = f"({','.join('?' * width)})"
    chunk_size = MAX_PARAMETERS // width * width
    for start in range(0, len(values), chunk_size):
        chunk = tuple(values[start : start + chunk_size])
        rows = ",".join([row] * (len(chunk) // width))
        connection.exec_driver_sql(f"INSERT INTO {table.name} VALUES {rows}", chunk)


def _int32(values: Sequence[int]) -> bytes:
    return pack(f"<{len(values)}i", *values)


def _json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, default=np.generic.item)
