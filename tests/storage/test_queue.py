import json
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from recorded_runs import SETUP
from stepscope.store import open_store
from stepscope_storage.catalog.records import NewRun, Priority, new_id
from stepscope_storage.store import DIED
from waiting import eventually
from warm_processes import ForkedPython

pytestmark = pytest.mark.slow

RUN = NewRun({})
CLAIM_ALL = """
import json, sys
from stepscope.store import open_store
store = open_store()
print("ready", flush=True)
sys.stdin.read()
print(json.dumps([run.id for run in iter(lambda: store.queue.claim("claimer"), None)]))
"""
RECORD_FOR_EVER = """
import itertools, time
from recorded_runs import record, step_row
from stepscope_storage.run_file.rows import StepRecord

def write(sink):
    for step in itertools.count():
        sink.add_step(StepRecord(step_row(step, time_s=step + 1.0, output_tokens=1), [], [], []))
        time.sleep(0.001)

record(write)
"""


@pytest.fixture
def store():
    return open_store()


def claim_all(claim):
    return [run.id for run in iter(claim, None)]


def test_ids_are_distinct_and_never_numbers():
    ids = {new_id() for _ in range(5000)}
    assert len(ids) == 5000
    assert all(run_id[0].isalpha() and len(run_id) == 10 for run_id in ids)


def test_typed_prompts_go_ahead_of_a_sweep_and_each_keeps_its_order(store):
    sweep = store.queue.submit([replace(RUN, priority=Priority.SWEEP)] * 3)
    typed = store.queue.submit([RUN]) + store.queue.submit([RUN])
    assert store.queue.waiting() == typed + sweep
    assert claim_all(lambda: store.queue.claim("me")) == typed + sweep


def test_processes_that_start_at_once_share_a_catalog_and_claim_no_run_twice():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    claimers = [ForkedPython([sys.executable, "-c", CLAIM_ALL], **pipes) for _ in range(3)]
    assert [claimer.stdout.readline() for claimer in claimers] == ["ready\n"] * 3
    queued = open_store().queue.submit([RUN] * 200)
    for claimer in claimers:
        claimer.stdin.close()
    claimed = []
    for claimer in claimers:
        with claimer:
            claimed += json.load(claimer.stdout)
    assert sorted(claimed) == sorted(queued)


def test_a_reserved_run_is_anybodys_once_its_owner_has_gone(store):
    with store.owners.hold() as owner:
        (run_id,) = store.queue.submit([RUN], owner)
        assert store.run(run_id).status == "queued"
        assert store.queue.claim("another") is None
    assert store.run(run_id).status == "queued"
    assert store.queue.claim("another").id == run_id


def test_cancel_ends_a_queued_run_and_asks_a_running_one(store):
    running, queued = store.queue.submit([RUN, RUN])
    with store.owners.hold() as owner:
        store.queue.claim(owner)
        store.queue.cancel(running, queued)
        assert [store.run(each).status for each in (running, queued)] == ["running", "cancelled"]
        assert store.queue.take_requests(running) == (True, 0)
        assert store.queue.claim(owner) is None
    assert store.run(running).status == "cancelled"


def test_a_profile_request_is_returned_once_and_late_progress_is_dropped(store):
    (run_id,) = store.queue.submit([RUN])
    with store.owners.hold() as owner:
        store.queue.claim(owner)
        store.queue.report(run_id, "Loading", 0.5)
        assert (store.run(run_id).stage, store.run(run_id).fraction) == ("Loading", 0.5)
        store.queue.begin(run_id, SETUP, {})
        store.queue.report(run_id, "Warming up", 1.0)
        assert store.run(run_id).stage is None
        store.queue.request_profile(run_id, 5)
        assert [store.queue.take_requests(run_id) for _ in "ab"] == [(False, 5), (False, 0)]
        assert store.run(run_id).steps_to_profile == 5
        store.queue.request_profile(run_id, 7)
        store.queue.profile_written(run_id)
        assert store.queue.take_requests(run_id) == (False, 7)
        store.queue.profile_written(run_id)
        assert store.run(run_id).steps_to_profile == 0


def test_a_stopped_process_is_alive_and_a_killed_one_leaves_a_failed_run(store):
    with ForkedPython([sys.executable, "-c", RECORD_FOR_EVER]) as process:
        try:
            (run,) = eventually(lambda: store.runs(status="running"))
            seen = eventually(store.reader(run.id).step_count)
            os.kill(process.pid, signal.SIGSTOP)
            assert store.run(run.id).status == "running"
        finally:
            process.kill()
    run, reader = store.run(run.id), store.reader(run.id)
    assert (run.status, run.error) == ("failed", DIED)
    assert reader.steps()["step"].tolist() == list(range(run.summary["steps"]))
    assert run.summary["steps"] >= seen
    assert reader.description() == run


def test_whoever_knows_the_cause_of_a_death_has_the_last_word(store):
    (run_id,) = store.queue.submit([RUN])
    with store.owners.hold() as owner:
        store.recorder(store.queue.claim(owner)).close()
    assert store.run(run_id).error == DIED
    store.abandon(owner, "Out of memory.")
    assert store.run(run_id).error == store.reader(run_id).description().error == "Out of memory."
