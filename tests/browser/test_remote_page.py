import asyncio
import threading

import pytest
from aiohttp import web
from playwright.sync_api import expect

import stepscope
from browser import expect_heading, press, settled, shown_run
from stand_in_servers import MODEL, plain_answer, standing_in
from stepscope import RunConfig, cli
from stepscope.store import open_store
from waiting import eventually

pytestmark = pytest.mark.browser
MARKUP = "**not** <b>bold</b>"


def test_a_url_typed_without_enter_starts_a_run_that_is_watched_live(page):
    may_end = threading.Event()

    async def answer(stream):
        await stream.text(MARKUP)
        while not may_end.is_set():
            await asyncio.sleep(0.02)
        await stream.finish(2, "stop")

    def metrics(_):
        return web.Response(text="vllm:num_requests_running 1\nvllm:kv_cache_usage_perc 0.25\n")

    with standing_in(answer, routes={"/metrics": metrics}) as server:
        page.goto("/")
        settled(page)
        page.get_by_role("textbox", name="Server URL").fill(server.url)
        assert server.seen == []
        press(page, "Generate")
        assert shown_run(page).kind == "remote"
        expect(page.locator(".turn").get_by_text(MARKUP)).to_be_visible()
        chart = page.locator(".live-chart").first
        expect(chart).to_contain_text("at the server")
        expect(page.locator(".readouts").first).to_contain_text("25%")
        expect(page.get_by_role("tab")).to_have_text(["Timeline", "Latency", "Outputs", "Settings"])
        may_end.set()
        expect(page.get_by_text("/metrics lacks waiting requests, preemptions")).to_be_visible()
    assert server.bodies[0]["model"] == MODEL
    expect(page.get_by_text("so it has no steps")).to_be_visible()


def test_failures_are_shown_on_every_tab_and_in_a_comparison(page, tiny_model):
    async def answer(stream):
        if stream.number == 2:
            return web.json_response({"error": {"message": MARKUP}}, status=429)
        return await plain_answer(stream, 0.002)

    config = RunConfig(model=tiny_model, prompts=list("abcde"), max_tokens=3)
    local = stepscope.run(config)
    with standing_in(answer) as server:
        remote = stepscope.run(config.changed(url=server.url, model=MODEL))
    page.goto(f"/run?id={remote.id}")
    expect(page.locator(".alarming")).to_contain_text(f"answered 429: {MARKUP}")
    expect(page.locator(".readouts").first).to_contain_text("unbounded")
    expect(page.get_by_text("until it failed")).to_be_visible()
    page.get_by_role("tab", name="Latency").click()
    expect(page.get_by_role("alert")).to_contain_text("leave out 1 failed request")
    page.get_by_role("tab", name="Outputs").click()
    expect(page.locator(".turn").get_by_text("w0 w1 w2")).to_be_visible()
    page.get_by_role("tab", name="Settings").click()
    expect(page.get_by_text("Client and server")).to_be_visible()
    expect(page.get_by_text("block_size")).to_have_count(0)

    page.goto(f"/compare?sides={local.id},{remote.id}")
    expect(page.get_by_role("alert").first).to_contain_text("was timed over HTTP, and")
    expect(page.locator(".st-key-verdict")).to_contain_text("gets no verdict")
    expect(page.get_by_role("heading", name="Latencies")).to_be_visible()
    expect(page.locator("mark").first).to_be_visible()


def test_a_saved_runs_url_waits_for_a_tick(page, tmp_path):
    saved = str(tmp_path / "theirs.stepscope")
    with standing_in() as server:
        theirs = stepscope.run(RunConfig(url=server.url, prompts=["Theirs"], max_tokens=2))
        cli.main(["save", theirs.id, "--output", saved])
        open_store().delete(theirs.id)
        cli.main(["open", saved])
        server.seen.clear()
        page.goto(f"/run?id={theirs.id}")
        page.get_by_placeholder("Ask a follow-up").fill("More")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("came in a saved run")
        press(page, "Run again")
        expect_heading(page, "Run again")
        press(page, "Generate")
        expect(page.get_by_role("alert")).to_contain_text("came in a saved run")
        assert server.seen == []
        page.get_by_text("This URL came in a saved run").click()
        press(page, "Generate")
        again = shown_run(page)
        assert eventually(lambda: open_store().run(again.id).status == "finished")
