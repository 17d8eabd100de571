"""Downloads that break off, are cancelled or lose their process."""

import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from mock_hub import MODEL, WEIGHTS, fetch, files_of
from stepscope import RunConfig, run
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.submit import submit
from stepscope.worker.supervisor import supervised_workers
from waiting import PATIENCE_S, eventually
from warm_processes import gone

pytestmark = pytest.mark.slow

CONFIG = RunConfig(model=MODEL, device="cpu", prompts="Hi", max_tokens=3, ignore_eos=True)
FOR_EVER_S = 10 * PATIENCE_S


class Cancelled(BaseException):
    pass


@pytest.fixture(autouse=True)
def no_timeout(hub, monkeypatch):
    """So that nothing but the test can end a download."""
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", str(FOR_EVER_S))
    monkeypatch.setattr("stepscope.models.loading.hub.TIMEOUT_S", FOR_EVER_S)


def downloaders(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [
        each
        for each in children
        if not gone(each) and "stepscope.models.loading.downloader" in each.cmdline()
    ]


@contextmanager
def fetching():
    words = [sys.executable, "-c", "import mock_hub; mock_hub.fetch()"]
    with subprocess.Popen(words, cwd=Path(__file__).parents[2] / "support") as process:
        try:
            yield process
        finally:
            process.kill()


def assert_whole(hub):
    assert files_of(hub.snapshot()) == hub.files
    assert not hub.parts()


def test_a_worker_cancels_a_silent_download_fails_a_refused_one_and_completes_it(hub, monkeypatch):
    def ended(run_id):
        return eventually(lambda: (run := open_store().run(run_id)).ended and run)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with supervised_workers():
        asked, run_id = hub.fall_silent(WEIGHTS), submit(CONFIG)
        assert asked.wait(PATIENCE_S)
        [downloader] = downloaders()
        open_store().queue.cancel(run_id)
        assert ended(run_id).status == "cancelled"
        eventually(lambda: gone(downloader))

        hub.intercept = lambda request: WEIGHTS in request and (403, {})
        refused = ended(submit(CONFIG))
        hub.recover()
        whole = ended(submit(CONFIG))
    assert refused.status == "failed" and "403 Forbidden" in refused.error
    assert (whole.status, whole.owner) == ("finished", refused.owner)
    assert_whole(hub)


def test_a_file_that_is_cut_short_is_fetched_again(hub):
    def send(name, data, stream):
        stream.write(data[: next(lengths, None)] if name == WEIGHTS else data)

    hub.send, lengths = send, iter([1000])
    fetch()
    assert_whole(hub)


@pytest.mark.parametrize("xet", [False, True])
def test_cancel_stops_a_download_and_leaves_no_part(hub, xet):
    def cancel(_):
        if under_way.is_set():
            assert hub.parts()
            raise Cancelled

    hub.xet, under_way = xet, hub.trickle(FOR_EVER_S)
    with pytest.raises(Cancelled):
        fetch(progress=cancel)
    assert not (downloaders() or hub.parts() or (hub.snapshot() / WEIGHTS).exists())


def test_ctrl_c_cancels_a_run_whose_hub_is_silent(hub):
    asked, main = hub.fall_silent(), threading.get_ident()
    press = threading.Thread(
        target=lambda: asked.wait() and signal.pthread_kill(main, signal.SIGINT)
    )
    press.start()
    with pytest.raises(KeyboardInterrupt):
        run(CONFIG)
    assert [each.status for each in open_store().runs()] == ["cancelled"]
    eventually(lambda: not downloaders())


def test_cancel_reaches_a_run_in_the_users_process_whose_hub_is_silent(hub):
    def cancel_and_fall_silent(_):
        store.queue.cancel(store.runs()[0].id)
        hub.closing.wait()

    store, hub.intercept = open_store(), cancel_and_fall_silent
    assert run(CONFIG).status == "cancelled"
    assert not downloaders()


def test_a_download_ends_with_the_process_that_wanted_it(hub):
    hub.xet, under_way = True, hub.trickle(FOR_EVER_S)
    with fetching() as process:
        assert under_way.wait(PATIENCE_S)
        [downloader] = downloaders(process.pid)
    eventually(lambda: gone(downloader))
    assert not hub.parts()


def test_the_part_that_a_killed_download_leaves_goes_with_the_next(hub):
    def kill(_):
        if under_way.is_set():
            for downloader in downloaders():
                downloader.kill()

    under_way = hub.trickle(FOR_EVER_S)
    with pytest.raises(InputError, match="ended with status -9"):
        fetch(progress=kill)
    assert hub.parts()
    hub.recover()
    fetch()
    assert_whole(hub)


def test_a_cached_model_runs_with_no_network(hub, monkeypatch):
    fetch()
    hub.requests.clear()
    calls = []

    def unreachable(*arguments, **_):
        calls.append(arguments)
        raise OSError("Network is unreachable")

    monkeypatch.setattr(socket, "getaddrinfo", unreachable)
    monkeypatch.setattr(socket.socket, "connect", unreachable)
    report = run(CONFIG)
    assert (report.status, report.summary.output_tokens) == ("finished", 3)
    assert calls == hub.requests == []
