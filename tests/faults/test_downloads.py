"""Downloads that go wrong. The hub's client reads its address once, so each has a process."""

import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from mock_hub import COMMIT, MODEL, mock_hub
from stepscope import RunConfig, run

WEIGHTS = "model.safetensors"
# As in a run, Ctrl-C interrupts the main thread and makes the next report of progress raise.
FETCH = f"""
import signal, sys, time
from huggingface_hub import constants
from stepscope.errors import InputError
from stepscope.models import hub

constants.DOWNLOAD_CHUNK_SIZE = 1024
time.sleep = lambda _: None  # between the client's own tries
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
except InputError as error:
    print(error)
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
    with subprocess.Popen(words, env=hub.environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def fetch(hub):
    """What was said against it."""
    with fetching(hub) as process:
        said, _ = process.communicate()
    assert process.returncode == 0
    return said


def snapshot(cache):
    return next(cache.glob(f"*/snapshots/{COMMIT}"))


def assert_the_next_try_makes_it_whole(hub, cache):
    hub.send = lambda name, data, stream: stream.write(data)
    assert fetch(hub) == ""
    assert {file.name: file.read_bytes() for file in snapshot(cache).iterdir()} == hub.files
    assert not list(cache.rglob("*.incomplete"))


def test_a_download_that_the_hub_breaks_off_is_one_message(hub, cache):
    hub.send = lambda name, data, stream: stream.write(b"" if name == WEIGHTS else data)
    said = fetch(hub)
    assert said.count("\n") == 1 and "Check the network" in said
    assert_the_next_try_makes_it_whole(hub, cache)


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
    assert fetch(hub) == ""
    (snapshot(cache) / "tokenizer.json").unlink()
    assert_the_next_try_makes_it_whole(hub, cache)

    calls = []

    def unreachable(*arguments, **_):
        calls.append(arguments)
        raise OSError("Network is unreachable")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(socket.socket, "connect", unreachable)
    report = run(RunConfig(model=MODEL, device="cpu", prompts="Hi", max_tokens=3, ignore_eos=True))
    assert (report.status, report.summary.output_tokens, calls) == ("finished", 3, [])
