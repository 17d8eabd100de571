"""The trace page and the Profile tab, in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from browser import settled
from made_traces import GPU_NAME, clock_us, eager_trace, engine_trace, server_trace
from recorded_runs import record_run
from stepscope.analysis.traces.library import all_traces, traces_in, window_of
from stepscope.config import RunConfig
from stepscope.store import open_store
from stepscope.worker.submit import submit

pytestmark = pytest.mark.browser

TRACKS = "app.trace.workspace.flatTracks.map(track => [track.name, track.expanded])"
KERNEL_COUNT = """async () => {
    const kernels = await app.trace.engine.query("select id from slice where category = 'kernel'");
    return kernels.numRows();
}"""
VIEW_US = """() => {
    const { start, end } = app.trace.timeline.visibleWindow;
    return [start.toTime(), end.toTime()].map(time => Number(time) / 1000);
}"""


def traced_run(**trace):
    run_id = record_run(tokens=20)
    path = open_store().trace_folder(run_id) / "steps-10-13.1.pt.trace.json.gz"
    return run_id, engine_trace(**trace).save(path)


def table_cell(page, text):
    """A table is drawn on a canvas, and repeats its visible cells for screen readers."""
    return page.locator(f'td:text-is("{text}")')


def upload(page, name, data):
    file = {"name": name, "mimeType": "application/json", "buffer": data}
    settled(page)
    page.locator("input[type=file]").set_input_files(file)


def test_the_timeline_opens_offline_with_its_tracks_and_zooms_to_a_step(page, server):
    requests = []
    page.context.on("request", lambda request: requests.append(request.url))
    run_id, _ = traced_run(early_us=4)
    page.goto(f"/trace?run={run_id}")
    page.get_by_role("tab", name="Timeline").click()
    perfetto = page.get_by_title("Perfetto timeline").element_handle().content_frame()
    for track in [GPU_NAME, "lane 2 of stream 7", "KV allocated", "KV filled"]:
        expect(perfetto.get_by_text(track).first).to_be_visible()
    assert any(GPU_NAME in name and is_open for name, is_open in perfetto.evaluate(TRACKS))
    assert perfetto.evaluate(KERNEL_COUNT) == 9

    page.get_by_role("combobox", name="Step").click()
    page.get_by_role("option", name="Step 12").click()
    perfetto.wait_for_function(f"({VIEW_US})()[0] > {clock_us(600)}")
    start, end = perfetto.evaluate(VIEW_US)
    assert start <= clock_us(761) and clock_us(2183) <= end < clock_us(2400)

    assert any(url.endswith(".wasm") for url in requests)
    assert [url for url in requests if not url.startswith((server.url, "blob:", "data:"))] == []
    policy = page.request.get("/perfetto/frame").headers["content-security-policy"]
    assert policy.startswith("default-src 'self'") and "http" not in policy and "*" not in policy


def test_an_upload_is_refused_or_summarised_and_comes_back_unchanged(page):
    data, before = eager_trace().json(), set(all_traces())
    page.goto("/trace")
    upload(page, "cut.json", data[:-40])
    expect(page.get_by_role("alert").filter(has_text="truncated")).to_be_visible()
    assert set(all_traces()) == before

    upload(page, "mine.json", data)
    expect(page.get_by_text("GPU busy 6%, 2 launches a step")).to_be_visible()
    settled(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download", exact=False).first.click()
    assert download.value.path().read_bytes() == data


def test_a_bare_array_from_sglang_shows_its_batches_and_its_timeline(page):
    made = server_trace("step[EXTEND bs=1 toks=900]", "step[DECODE bs=3]")
    page.goto("/trace")
    upload(page, "sglang.json", json.dumps(made.events).encode()[:-1])
    expect(page.get_by_text("Steps are SGLang's")).to_be_visible()
    settled(page)
    page.get_by_role("combobox", name="Step").click()
    page.get_by_role("option", name="Step 1: decode, 3 requests").click()
    expect(page.get_by_text("Batch: decode, 3 requests.")).to_be_visible()
    page.get_by_role("tab", name="Timeline").click()
    perfetto = page.get_by_title("Perfetto timeline").element_handle().content_frame()
    expect(perfetto.get_by_text("GPU: GPU").first).to_be_visible()
    assert perfetto.evaluate(KERNEL_COUNT) == 4


def test_two_runs_traces_stand_side_by_side(page):
    (first, _), (second, _) = traced_run(), traced_run(attention_us=450)
    page.goto(f"/compare?sides={first},{second}")
    settled(page)
    page.get_by_role("link", name="Traces side by side").click()
    expect(page.get_by_text("“attention”: 150 µs more")).to_be_visible()
    expect(table_cell(page, "grew")).to_have_count(1)


def test_from_a_live_run_to_a_trace_and_from_a_finished_step_to_its_operators(page, tiny_model):
    store = open_store()
    config = RunConfig(model=tiny_model, prompts=["Hi"], max_tokens=8000, ignore_eos=True)
    run_id = submit(config)
    page.goto(f"/run?id={run_id}&tab=Profile")
    page.get_by_role("button", name="Profile the next steps").click()
    expect(page.get_by_role("link", name=re.compile("Trace of steps"))).to_be_visible()
    store.queue.cancel(run_id)
    assert [len(window_of(path)) for path in traces_in(store.trace_folder(run_id))] == [5]

    run_id = submit(config.changed(max_tokens=10))
    page.goto(f"/run?id={run_id}&tab=Profile&step=4")
    page.get_by_role("button", name="Run again and profile step 4").click()
    page.get_by_role("button", name="Show the operators of step 4").click()
    expect(page.get_by_text("CPU in operators")).to_be_visible()
    expect(table_cell(page, "aten::mm")).to_be_attached()
    assert "step=4" in page.url and run_id not in page.url
