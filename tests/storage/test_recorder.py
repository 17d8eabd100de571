import math
import random
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from recorded_runs import record, step_row
from stepscope.store import open_store
from stepscope_storage.catalog.records import NewRun
from stepscope_storage.database import Database
from stepscope_storage.errors import StoreError
from stepscope_storage.run_file import recorder
from stepscope_storage.run_file.rows import (
    RequestEnd,
    RequestEvent,
    RequestRow,
    StepRecord,
    TokenRow,
)
from waiting import eventually

pytestmark = pytest.mark.slow

AWKWARD = "ż🦊語 '; DROP TABLE steps; --\x00\r\n"


def bare(step, **values):
    return StepRecord(step_row(step, **values), [], [], [])


@pytest.fixture
def live():
    """The recorder and the reader of a running run."""
    store = open_store()
    (run_id,) = store.queue.submit([NewRun({})])
    with store.owners.hold() as owner:
        yield store.recorder(store.queue.claim(owner)), store.reader(run_id), store.run_path(run_id)


def test_every_fact_reads_back_as_it_was_given(live):
    sink, reader, _ = live
    chat = [{"role": "user", "content": AWKWARD}]
    request = RequestRow(0, chat, AWKWARD, [0, 2**31 - 1], {"stop": [AWKWARD]})
    event = RequestEvent(0, "evicted", 1, 0.25, 17, because_of=0)
    end = RequestEnd(0, "stop", None, AWKWARD, 2, 0.0, 0.1, 0.2, [-1.5])
    tokens = [
        TokenRow(0, 0, 0, 5, -0.25, math.inf, AWKWARD, [(5, -0.25), (9, -2.0)]),
        TokenRow(0, 1, 0, 6, -0.5, 1.0, "123", None),
    ]
    row = step_row(0, step_ms=0.1, memory_bytes=2**40, wait_reason="no_blocks", profiled=True)
    sink.add_request(request)
    sink.add_event(event)
    sink.add_step(StepRecord(row, [0, 0, 2], [3, -1, 0, 131_072], tokens))
    sink.end_request(end)
    sink.close()

    assert reader.requests() == [request]
    assert reader.request_events() == [event]
    assert reader.request_ends() == {0: end}
    assert reader.tokens(0) == tokens
    assert reader.step(0) == row
    assert reader.spans().tolist() == [[0, 0, 0, 2]]
    assert reader.block_events().tolist() == [[0, 3, -1, 0, 131_072]]


def test_numpy_numbers_are_stored_as_numbers(live):
    sink, reader, _ = live
    sink.add_step(bare(0, running=np.int64(3), step_ms=np.float32(0.5), compiled=np.True_))
    sink.close()
    assert reader.step(0) == step_row(0, running=3, step_ms=0.5, compiled=True)


def test_a_live_run_can_be_read_as_it_grows(live):
    sink, reader, _ = live
    for step, text in enumerate(["Hel", "lo"]):
        token = TokenRow(0, step, step, 1, 0.0, 0.0, text, None)
        sink.add_step(StepRecord(step_row(step), [], [], [token]))
        eventually(lambda: reader.step(step))  # noqa: B023
    assert reader.text(0) == "Hello"
    assert reader.rollups()["steps"].tolist() == [2]
    sink.close()


def test_rollups_and_ranges_agree_with_the_steps_across_flushes(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BUFFERED_STEPS", 50)
    rng = random.Random(0)
    times = [500.0 if step == 777 else rng.random() for step in range(1000)]

    def write(sink):
        for step, step_ms in enumerate(times):
            row = step_row(step, step_ms=step_ms, prefill_tokens=int(step % 7 == 0))
            sink.add_step(StepRecord(row, [step, 0, 1] * (step % 3), [0, step, 0, 1], []))

    reader = open_store().reader(record(write))
    steps = pd.Series(times)
    buckets, rollups = steps.groupby(steps.index // 128), reader.rollups()
    for how in ("min", "max", "sum"):
        assert rollups[f"step_ms_{how}"].tolist() == pytest.approx(buckets.agg(how).tolist())
    assert rollups["slowest_step"].tolist() == buckets.idxmax().tolist()
    assert rollups["prefill_step_ms_sum"].sum() == pytest.approx(sum(times[::7]))
    assert reader.slowest_steps(5)["step"].tolist() == steps.nlargest(5).index.tolist()
    assert reader.rollups(130, 257)["first_step"].tolist() == [128, 256]
    assert reader.steps(75, 180)["step_ms"].tolist() == times[75:180]
    assert reader.steps_at(range(0, 50_000, 333))["step"].tolist() == [0, 333, 666, 999]
    assert reader.block_events(75, 180)[:, 2].tolist() == list(range(75, 180))
    assert reader.spans(3, 6)[:, 0].tolist() == [4, 5, 5]


def test_a_batch_may_exceed_what_one_statement_takes():
    tokens = [TokenRow(request, 0, 0, request, 0.0, 0.0, "", None) for request in range(10_000)]
    run_id = record(lambda sink: sink.add_step(StepRecord(step_row(), [], [], tokens)))
    stored = open_store().reader(run_id).token_table(["token_id"])
    assert stored["token_id"].tolist() == list(range(10_000))


def test_the_loop_waits_for_a_stalled_writer_and_nothing_is_dropped(live, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BUFFERED_STEPS", 10)
    sink, reader, path = live
    with ThreadPoolExecutor() as loop, closing(sqlite3.connect(path)) as blocker:
        blocker.execute("BEGIN IMMEDIATE")
        waits = [sink.add_step(bare(step)) for step in range(9)]
        tenth = loop.submit(sink.add_step, bare(9))
        eventually(lambda: sink._flushed._waiters)
        assert not tenth.done()
        blocker.rollback()
        assert tenth.result() > 0
    sink.close()
    assert waits == [0.0] * 9
    assert reader.steps()["step"].tolist() == list(range(10))


def test_a_full_disk_stops_the_loop_and_keeps_the_steps_so_far(monkeypatch):
    connect = Database._connect

    def connect_to_small_disk(database):
        connection = connect(database)
        connection.execute("PRAGMA max_page_count = 40")
        return connection

    def write_for_ever(sink):
        for step in range(10**6):
            sink.add_step(bare(step))

    monkeypatch.setattr(Database, "_connect", connect_to_small_disk)
    monkeypatch.setattr(recorder, "MAX_BUFFERED_STEPS", 100)
    with pytest.raises(StoreError, match=r"could not be recorded.*disk is full.*Free some"):
        record(write_for_ever)
    (run,) = open_store().runs()
    assert run.status == "failed"
    assert run.summary["steps"] >= 100
