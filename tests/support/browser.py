"""Fixtures that drive the real page in Chromium: a server with its worker, and a tab on it."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import pytest

from stepscope.store import open_store
from waiting import eventually

PATIENCE_S = 60
VIEWPORT = {"width": 1400, "height": 1000}
LAPTOP = {"width": 1366, "height": 768}
# Without a cache, this takes the tiny model far longer than any test.
ENDLESS = {"cache": "none", "max_tokens": 8000, "ignore_eos": True}
STEPSCOPE = [sys.executable, "-m", "stepscope", "--port", "0"]
# These nearly halve the cost of opening a tab: it joins a process that has the scripts compiled,
# and code that runs for seconds is not worth optimising.
CHROMIUM_FLAGS = ["--process-per-site", "--js-flags=--max-lazy --no-maglev --no-turbofan"]

_words = count()


@dataclass(frozen=True)
class Server:
    url: str
    home: Path
    pid: int
    log: Path


@contextmanager
def serving(folder, command=STEPSCOPE):
    """Run a command that serves the page, with its data and its log in `folder`."""
    home, log = folder / "home", folder / "server.log"
    environment = {**os.environ, "STEPSCOPE_HOME": str(home), "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        yield Server(_printed_address(log, lambda: process.poll() is None), home, process.pid, log)
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE_S)
        finally:
            process.kill()


@contextmanager
def serving_at_once(folder, *flags):
    """Like `serving`, but forked from a process that has done its imports."""
    from warm_processes import start_stepscope

    home, log = folder / "home", folder / "server.log"
    log.touch()
    with mock.patch.dict(os.environ, STEPSCOPE_HOME=str(home)):
        process = start_stepscope(log, "--port", 0, *flags)
    try:
        yield Server(_printed_address(log, process.is_alive), home, process.pid, log)
    finally:
        process.terminate()
        process.join(PATIENCE_S)
        process.kill()


def _printed_address(log, alive):
    def printed():
        assert alive(), log.read_text()
        return re.search(r"http://[\d.]+:\d+(?=\D)", log.read_text())

    return eventually(printed).group()


@contextmanager
def visiting(chromium, url, viewport=VIEWPORT, **options):
    """A watched tab in a window of its own, with nothing cached."""
    with (
        chromium.new_context(base_url=url, viewport=viewport, **options) as context,
        _watched_tab(context, url) as page,
    ):
        yield page


@contextmanager
def _watched_tab(context, url):
    """A tab that must ask for nothing outside `url` and must end with no exception showing."""
    requested = []

    def note(request):
        requested.append(request.url)

    context.set_default_timeout(PATIENCE_S * 1000)
    context.on("request", note)
    with context.new_page() as page:
        page.on("websocket", lambda socket: requested.append(socket.url.replace("ws", "http", 1)))
        yield page
        assert page.get_by_test_id("stException").all_inner_texts() == []
    context.remove_listener("request", note)
    assert [link for link in requested if not link.startswith((f"{url}/", "data:", "blob:"))] == []


@pytest.fixture(scope="session")
def window(server, tmp_path_factory):
    """One profile for all tests: with the page's scripts cached, a tab opens seconds sooner."""
    # Imported here, so that the other tests run where Playwright is not installed.
    from playwright.sync_api import Error, expect, sync_playwright

    expect.set_options(timeout=PATIENCE_S * 1000)
    installed = shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        try:
            context = playwright.chromium.launch_persistent_context(
                tmp_path_factory.mktemp("profile"),
                executable_path=installed,
                args=CHROMIUM_FLAGS,
                reduced_motion="reduce",
                base_url=server.url,
                viewport=VIEWPORT,
            )
        except Error as error:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            reason = error.message.splitlines()[0]
            give_up(f"No Chromium; `playwright install chromium` gets one. {reason}")
        with context:
            context.pages[0].goto("/_stcore/health")  # keeps that process alive
            yield context


@pytest.fixture(scope="session")
def chromium(window):
    return window.browser


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with serving_at_once(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def page(window, server, monkeypatch):
    """A blank tab and an idle worker. Runs that the test records go into the server's store."""
    monkeypatch.setenv("STEPSCOPE_HOME", str(server.home))
    store = open_store()
    with _watched_tab(window, server.url) as tab:
        eventually(store.workers.alive)
        yield tab
        store.queue.cancel(*(run.id for run in store.runs() if not run.ended))


def settled(page):
    """Wait until the script has run, and nothing is left of what the page showed before."""
    page.locator("[data-test-script-state=notRunning] .stElementContainer").first.wait_for(
        state="attached"
    )
    page.locator("[data-stale=true]").first.wait_for(state="detached")


def choose_model(page, model):
    """Typed, and left without Enter."""
    field = page.get_by_role("textbox", name=re.compile("^Model"))
    field.fill(str(model))
    field.blur()


def press(page, name):
    page.get_by_role("button", name=name).click()


def tick(page, row):
    """A table is drawn on a canvas. Its header is row -1."""
    settled(page)
    page.get_by_test_id("stDataFrame").click(position={"x": 15, "y": 35 * row + 52})


def unique():
    """A word that no other test's runs hold: they all share one server."""
    return f"word{next(_words)}x"


def query_of(page):
    return dict(parse_qsl(urlsplit(page.url).query))


def shown_run(page):
    page.wait_for_url(re.compile(r"/run\?.*id="))
    return open_store().run(query_of(page)["id"])


def expect_heading(page, text):
    page.get_by_role("heading", level=1).filter(has_text=text).wait_for()
