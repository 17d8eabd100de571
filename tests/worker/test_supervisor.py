"""The supervisor's rules. Most use a worker that claims a run and then idles."""

import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

from stepscope.store import open_store
from stepscope.worker import supervisor
from stepscope.worker.supervisor import STOPPED, supervised_workers
from stepscope_storage.catalog.records import NewRun
from waiting import eventually
from warm_processes import ForkedPython, gone, new_forks

pytestmark = pytest.mark.slow

IDLER = """
import os, sys, time
from stepscope.store import open_store
from stepscope_storage.catalog.records import WorkerInfo

device, owner = sys.argv[1:]
store, gpus = open_store(), int(os.environ.get("IDLER_GPUS", 0))
with store.owners.hold(owner):
    store.queue.claim(owner)
    store.workers.beat(WorkerInfo(device, "", 0, 0, None, owner, os.getpid(), time.time(), gpus))
    sys.stdin.read()
"""
PARENT = """
import time
from stepscope.worker.supervisor import supervised_workers
with supervised_workers():
    time.sleep(600)
"""


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(supervisor, "WORKER_COMMAND", [sys.executable, "-c", IDLER])
    monkeypatch.setattr(supervisor, "Popen", ForkedPython)
    monkeypatch.setattr(supervisor, "POLL_S", 0.1)
    return open_store()


def test_each_device_gets_a_worker_and_stopping_fails_the_run_in_progress(store, monkeypatch):
    monkeypatch.setenv("IDLER_GPUS", "2")
    (run_id,) = store.queue.submit([NewRun({})])
    with supervised_workers():
        eventually(lambda: len(store.workers.alive()) == 3)
        workers = store.workers.alive()
    assert [worker.device for worker in workers] == ["cpu", "cuda:0", "cuda:1"]
    assert not any(psutil.pid_exists(worker.pid) for worker in workers)
    assert (store.run(run_id).status, store.run(run_id).error) == ("failed", STOPPED)
    assert store.workers.alive() == []


def test_a_silent_worker_is_replaced(store, monkeypatch):
    monkeypatch.setattr(supervisor, "HUNG_AFTER_S", 0.1)
    first, second = store.queue.submit([NewRun({})] * 2)
    with supervised_workers():
        eventually(lambda: store.run(second).started_at)
    assert "stopped answering" in store.run(first).error


@pytest.mark.parametrize(
    ("code", "cause"),
    [("raise SystemExit(3)", "status 3"), ("import signal; signal.raise_signal(14)", "signal 14")],
)
def test_queued_runs_fail_if_no_worker_can_start(store, monkeypatch, code, cause):
    monkeypatch.setattr(supervisor, "WORKER_COMMAND", [sys.executable, "-c", code])
    (run_id,) = store.queue.submit([NewRun({})])
    with supervised_workers():
        error = eventually(lambda: store.run(run_id).error)
    assert "No worker could start on cpu" in error and cause in error


def test_a_second_copy_shares_the_workers_and_takes_over_when_the_first_ends(store):
    with new_forks() as forks, ExitStack() as first_copy:
        first_copy.enter_context(supervised_workers())
        (first,) = eventually(store.workers.alive)
        with supervised_workers():
            time.sleep(3 * supervisor.POLL_S)
            assert [process.pid for process in forks()] == [first.pid]
            first_copy.close()
            (second,) = eventually(store.workers.alive)
    assert second.owner != first.owner


def test_a_real_worker_does_not_outlive_a_killed_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT]) as parent:
        try:
            (worker,) = eventually(psutil.Process(parent.pid).children)
        finally:
            parent.kill()
    eventually(lambda: gone(worker))
