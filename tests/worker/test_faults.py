"""Kills, Ctrl-C, damage and a full disk, with real processes and databases."""

import json
import os
import random
import re
import signal
import socket
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from small_machine import fill, mount_small_disk, work_until_a_run_fails
from stepscope import RunConfig
from stepscope.store import open_store
from stepscope.worker.submit import submit
from stepscope.worker.supervisor import STOPPED
from waiting import PATIENCE_S, eventually
from warm_processes import OFFLINE, command, new_forks, other_process, start_stepscope

pytestmark = pytest.mark.slow

ENDLESS = 8000


@pytest.fixture
def forks():
    with new_forks() as living:
        yield living


@pytest.fixture
def log(tmp_path, monkeypatch, forks):
    """Where the test's processes write. None of them may crash."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    log = tmp_path / "log"
    log.touch()
    yield log
    assert "Traceback" not in log.read_text()


@pytest.fixture
def config(tiny_model):
    def with_tokens(count):
        usual = {"model": tiny_model, "device": "cpu", "prompts": "Hi", "ignore_eos": True}
        return RunConfig(**usual, max_tokens=count)

    return with_tokens


@pytest.fixture
def run_words(tiny_model):
    return ["run", "Hi", "--model", tiny_model, "--device", "cpu", "--ignore-eos", "--max-tokens"]


def ended(run_id):
    return eventually(lambda: (run := open_store().run(run_id)).ended and run)


def start_page(log):
    """Its process, once it answers."""
    log.write_text(log.read_text().replace("http://", ""))
    page = start_stepscope(log, "--port", 0)
    address = eventually(lambda: re.search(r"http://\S+(?= )", log.read_text()))[0]
    with urlopen(f"{address}/_stcore/health") as response:
        assert response.status == 200
    return page


def cpu_worker():
    return next((each for each in open_store().workers.alive() if each.device == "cpu"), None)


def assert_sound(store, seen_steps):
    for path in [store.catalog.path, *store.home.glob("runs/*.db")]:
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    for run_id, seen in seen_steps.items():
        run, reader = store.run(run_id), store.reader(run_id)
        steps = reader.steps()["step"].tolist()
        assert steps == list(range(len(steps))) and len(steps) >= seen
        assert len(reader.tokens(0)) == len(steps) == (run.summary or {"steps": 0})["steps"]
        assert run.status != "failed" or "killed" in run.error
        assert run.status != "finished" or len(steps) == run.config["max_tokens"]
    assert not list(store.home.glob("runs/*.spare"))


def test_twenty_kills_at_random_moments_lose_nothing(log, forks, config, run_words):
    """The page's process is the workers' parent. Short runs put starts and ends within reach."""
    store, rng, page = open_store(), random.Random(0), None
    moments = {
        "loading": lambda: store.runs(status="running"),
        "stepping": lambda: any(
            store.reader(run.id).step_count() for run in store.device_holders()
        ),
        "between runs": lambda: len(store.queue.waiting()) < 3,
    }
    for turn in range(20):
        victim, known = ["worker", "page", "worker", "page", "run"][turn % 5], store.runs()
        if victim == "run":
            pid = start_stepscope(log, *run_words, ENDLESS, "--json").pid
            eventually(moments[rng.choice(["loading", "stepping"])])
        else:
            page = page or start_page(log)
            for tokens in (3, 3, 3, ENDLESS):
                submit(config(tokens))
            eventually(moments[rng.choice(list(moments))])
            pid = page.pid if victim == "page" else eventually(cpu_worker).pid
        time.sleep(rng.uniform(0, 0.3))
        runs = [run.id for run in store.runs()[: -len(known) or None]]
        seen_steps = {run_id: store.reader(run_id).step_count() for run_id in runs}
        killed = psutil.Process(pid)
        killed.kill()
        killed.wait(PATIENCE_S)
        store.queue.cancel(*store.queue.waiting())
        if victim == "page":
            eventually(lambda: not forks())
            page = None
        # On a slow machine, a new worker may have begun a run before the queue was emptied.
        successor = cpu_worker()
        store.queue.cancel(
            *(r.id for r in store.runs() if successor and r.owner == successor.owner)
        )
        eventually(lambda: all(run.ended for run in store.runs()))
        assert_sound(store, seen_steps)
    assert sum(run.status == "failed" for run in store.runs()) >= 10
    page = page or start_page(log)
    assert ended(submit(config(3))).status == "finished"


def test_of_two_copies_started_at_once_either_can_be_killed(log, forks, config):
    copies = [start_stepscope(log, "--port", 0) for _ in range(2)]
    first = ended(submit(config(3)))
    eventually(lambda: log.read_text().count("Stepscope is at") == 2)
    assert (first.status, len(forks())) == ("finished", 2 + len(open_store().workers.alive()))
    lock = str(open_store().home / "locks" / "supervisor.lock")
    (supervising,) = eventually(
        lambda: len(found := [copy for copy in copies if holds(copy, lock)]) == 1 and found
    )
    supervising.kill()
    eventually(lambda: (worker := cpu_worker()) and worker.owner != first.owner)
    assert ended(submit(config(3))).status == "finished"


def holds(process, path):
    return path in [file.path for file in psutil.Process(process.pid).open_files()]


def test_ctrl_c_stops_the_page_and_its_worker_and_keeps_the_queue(log, forks, config):
    store, page = open_store(), start_page(log)
    running, waiting = submit(config(ENDLESS)), submit(config(3))
    seen = eventually(store.reader(running).step_count)
    os.kill(page.pid, signal.SIGINT)
    page.join()
    assert (page.exitcode, len(log.read_text().splitlines())) == (0, 1)
    eventually(lambda: not forks())
    assert (store.run(running).error, store.run(waiting).status) == (STOPPED, "queued")
    assert store.run(running).summary["steps"] >= seen


def test_ctrl_c_cancels_a_run_and_keeps_it_whole(log, run_words):
    process = start_stepscope(log, *run_words, ENDLESS, "--json")
    (running,) = eventually(open_store().runs)
    eventually(open_store().reader(running.id).step_count)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    document = json.loads(log.read_text())
    (request,) = document["requests"]
    assert process.exitcode == 130
    assert document["status"] == request["finish_reason"] == "cancelled"
    assert 0 < len(request["token_ids"]) == document["summary"]["steps"] < ENDLESS


def stop(page):
    page.terminate()
    page.join()


def test_after_damage_to_the_catalog_and_to_a_run_the_next_start_has_the_other_runs(log, config):
    store, page = open_store(), start_page(log)
    first, spoiled, last = (ended(submit(config(3))) for _ in range(3))
    stop(page)
    for path in (store.catalog.path, store.run_path(spoiled.id)):
        path.write_bytes(b"garbage" * 1000)
    start_page(log)
    assert "rebuilt from the run files" in log.read_text() and spoiled.id in log.read_text()
    later = ended(submit(config(3)))
    assert later.status == "finished" and store.runs() == [later, last, first]


@pytest.mark.parametrize("words", [[], ["serve"]], ids=["page", "serve"])
def test_a_port_in_use_is_one_message_and_nothing_is_started(log, forks, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = start_stepscope(log, *words, "--port", taken.getsockname()[1])
        process.join()
    (message,) = log.read_text().splitlines()
    assert process.exitcode == 2 and "is in use" in message and "--port" in message
    assert (forks(), open_store().runs()) == (set(), [])


def test_the_page_and_its_worker_listen_on_loopback_and_contact_nothing(
    log, forks, config, monkeypatch
):
    monkeypatch.setenv(OFFLINE, "1")
    page = start_page(log)
    assert ended(submit(config(3))).status == "finished"
    sockets = [each for process in forks() for each in process.net_connections()]
    assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
    stop(page)
    assert "Contact" not in log.read_text()


def test_a_full_disk_fails_the_run_and_still_lets_runs_be_deleted(
    stepscope_home, config, run_words
):
    stepscope_home.mkdir()
    with other_process() as other:

        def stepscope(*words):
            return other.submit(command, *words).result()

        if not other.submit(mount_small_disk, stepscope_home, "16m").result():
            pytest.skip("needs Linux with user namespaces")
        disk = Path(f"/proc/{other.submit(os.getpid).result()}/root{stepscope_home}")
        doomed = other.submit(submit, config(ENDLESS)).result()
        working = other.submit(work_until_a_run_fails)
        written = disk / "runs" / f"{doomed}.db-wal"
        eventually(lambda: working.done() or size(written) > 200_000)
        fill(disk / "another program's")
        working.result()
        run = json.loads(stepscope("show", doomed, "--json")[1])
        assert run["status"] == "failed" and "Free some disk space" in run["error"]
        assert 0 < run["summary"]["steps"] == len(run["requests"][0]["token_ids"])

        fill(disk / "another program's")
        status, _, errors = stepscope(*run_words, 3)
        assert (status, errors.count("\n")) == (2, 1) and "Free some disk space" in errors
        assert doomed in stepscope("runs")[1]
        assert stepscope("delete", doomed, "--yes") == (0, "Deleted 1 run.\n", "")

        (disk / "another program's").unlink()
        assert stepscope(*run_words, 3)[0] == 0


def size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
