"""Downloads that go wrong. The hub's client reads its address once, so each has a process."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from mock_hub import COMMIT, MODEL, mock_hub, send_whole
from stepscope import RunConfig, run
from stepscope.store import open_store, submit
from stepscope.worker.supervisor import supervised_workers
from waiting import eventually

WEIGHTS = "model.safetensors"
CONFIG = RunConfig(model=MODEL, device="cpu", prompts="Hi", max_tokens=3, ignore_eos=True)
# As in a run, Ctrl-C interrupts the main thread and makes the next report of progress raise.
FETCH = f"""
import signal, sys
from huggingface_hub import constants
from stepscope.models import hub

constants.DOWNLOAD_CHUNK_SIZE = 1024
interrupted = []

def interrupt(*_):
    interrupted.append(True)
    raise KeyboardInterrupt

def report(share):
    if interrupted:
        raise SystemExit

signal.signal(signal.SIGINT, interrupt)
try:
    hub.fetch_weights({MODEL!r}, hub.fetch_description({MODEL!r}), report)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(tiny_model, cache):
    with mock_hub(tiny_model, cache) as hub:
        yield hub


@contextmanager
def fetching(hub):
    words = [sys.executable, "-c", FETCH]
    with subprocess.Popen(words, env=os.environ | hub.settings) as process:
        try:
            yield process
        finally:
            process.kill()


def fetch(hub):
    with fetching(hub) as process:
        assert process.wait() == 0


def snapshot(cache):
    return next(cache.glob(f"*/snapshots/{COMMIT}"))


def assert_the_next_try_makes_it_whole(hub, cache):
    hub.send = send_whole
    fetch(hub)
    assert_whole(hub, cache)


def assert_whole(hub, cache):
    assert {file.name: file.read_bytes() for file in snapshot(cache).iterdir()} == hub.files
    assert not list(cache.rglob("*.incomplete"))


def test_a_broken_download_fails_its_run_and_the_same_worker_completes_it(hub, cache, monkeypatch):
    def queued_run():
        run_id = submit(CONFIG)
        return eventually(lambda: (run := open_store().run(run_id)).ended and run)

    for name, value in (hub.settings | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(name, value)
    with supervised_workers():
        hub.send = lambda name, data, stream: stream.write(b"" if name == WEIGHTS else data)
        broken = queued_run()
        hub.send = send_whole
        whole = queued_run()
    assert broken.status == "failed" and "Check the network" in broken.error
    assert (whole.status, whole.owner) == ("finished", broken.owner)
    assert_whole(hub, cache)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_download_ends_at_once_with_its_process_and_leaves_nothing_for_good(hub, cache, ending):
    under_way, ended = threading.Event(), threading.Event()

    def trickle(name, data, stream):
        piece = 256 if name == WEIGHTS else len(data)  # the weights would take three minutes
        for start in range(0, len(data), piece):
            stream.write(data[start : start + piece])
            if start > 1024:
                under_way.set()
            ended.wait(0.08)

    hub.send = trickle
    with fetching(hub) as process:
        assert under_way.wait(120)
        process.send_signal(ending)
        assert process.wait(120) in (-signal.SIGKILL, 130)
    ended.set()
    assert not (snapshot(cache) / WEIGHTS).exists()
    assert_the_next_try_makes_it_whole(hub, cache)


def test_a_cached_model_runs_with_no_network_and_a_partial_copy_is_completed(
    hub, cache, monkeypatch
):
    fetch(hub)
    (snapshot(cache) / "tokenizer.json").unlink()
    assert_the_next_try_makes_it_whole(hub, cache)

    calls = []

    def unreachable(*arguments, **_):
        calls.append(arguments)
        raise OSError("Network is unreachable")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(socket.socket, "connect", unreachable)
    report = run(CONFIG)
    assert (report.status, report.summary.output_tokens, calls) == ("finished", 3, [])
