"""The page in Chromium, against a real worker."""

import re

import pytest
from playwright.sync_api import expect

from browser import ENDLESS, choose_model, shown_run
from recorded_runs import record, record_run, step_row
from stepscope.config import RunConfig
from stepscope.store import open_store
from stepscope.ui.server.content_policy import CONTENT_POLICY
from stepscope.worker.submit import submit
from stepscope_storage.run_file.rows import RequestRow, StepRecord, TokenRow

pytestmark = pytest.mark.browser

CHART = "[class*=st-key-steps] .live-chart"
MARKUP = "![x](/leak.png) <img src=/leak.png> **b** [l](/leak) :smile: $x$ www.a.invalid a -> b"
# Longer than any rest between refreshes.
SLOW_CLICKS = """addEventListener("click", () => {
    for (const end = performance.now() + 2100; performance.now() < end; );
}, true)"""


def expect_status(page, status):
    expect(page.locator(".st-key-run-status")).to_contain_text(status)


def wait_for_chart(page, condition):
    """Until `condition` holds of `chart`, whose traces are in `trace` by name."""
    script = f"""() => {{
        const chart = document.querySelector("{CHART}");
        const trace = Object.fromEntries((chart?.data ?? []).map(t => [t.name, t]));
        return trace.filled && ({condition});
    }}"""
    return page.wait_for_function(script).json_value()


def point_at(page, step):
    """The place of a step on the screen, halfway up the chart's top row."""
    return page.locator(CHART).evaluate(
        """(chart, step) => {
            const box = chart.getBoundingClientRect(), { xaxis, yaxis3 } = chart._fullLayout;
            const y = yaxis3._offset + yaxis3._length / 2;
            return [box.x + xaxis._offset + xaxis.l2p(step), box.y + y];
        }""",
        step,
    )


def expect_mark_at(page, step):
    place = f"chart._fullLayout.xaxis._offset + chart._fullLayout.xaxis.l2p({step})"
    wait_for_chart(page, f"Math.abs(chart.querySelector('.step-mark')?.offsetLeft - ({place})) < 2")


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def test_generate_then_follow_up(page, tiny_model):
    page.goto("/")
    expect(page.locator(".st-key-fit")).to_contain_text(re.compile("KV cache.*MiB.*Fits"))
    choose_model(page, tiny_model)
    page.get_by_role("textbox", name="Prompt").fill("Tell me about key-value caches.")
    page.get_by_text("More settings").click()
    page.get_by_role("tab", name="Output").click()
    page.get_by_role("textbox", name="max_tokens").fill("9")
    page.get_by_text("ignore_eos").click()
    page.get_by_role("button", name="Generate").click()

    expect_status(page, re.compile("Finished.*torch attention on a CPU|Finished.*Triton"))
    first = shown_run(page)
    reader = open_store().reader(first.id)
    answer, filled = reader.text(0), reader.steps()["kv_filled_tokens"].tolist()
    turns = page.locator(".st-key-conversation").locator(".turn p")
    expect(turns).to_have_text(["Tell me about key-value caches.", answer])
    assert len(filled) == 9 and wait_for_chart(page, "trace.filled.y") == filled
    assert wait_for_chart(page, "[trace.prefill.x, trace.decode.x]") == [[0], [*range(1, 9)]]

    page.get_by_placeholder("Ask a follow-up").fill("And then?")
    page.keyboard.press("Enter")
    expect(page.get_by_text("The prefix cache supplied")).to_be_visible()
    expect(turns.nth(2)).to_have_text("And then?")
    (request,) = open_store().reader(shown_run(page).id).requests()
    assert [message["content"] for message in request.messages][1:] == [answer, "And then?"]

    page.get_by_role("link", name="New run").click()
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value(re.compile("Tell me"))
    page.locator(".st-key-recent").get_by_role("link", name="Tell me about").first.click()
    assert shown_run(page).id == first.id


def test_a_live_run_grows_keeps_its_zoom_survives_a_reload_and_cancels(page, tiny_model):
    run_id = submit(RunConfig(model=tiny_model, prompts="Go on.", **ENDLESS))
    page.goto(f"/run?id={run_id}")
    seen = wait_for_chart(page, "trace.filled.x.at(-1) > 20 && trace.filled.x.at(-1)")
    text = page.locator(".st-key-conversation").inner_text()
    page.locator(CHART).evaluate("chart => { chart.original = true }")
    wait_for_chart(page, f"trace.filled.x.at(-1) > {seen}")
    expect(page.locator(".st-key-conversation")).not_to_have_text(text, use_inner_text=True)

    x, y = point_at(page, 0)
    drag(page, (x + 100, y), (x + 300, y))
    zoom = wait_for_chart(page, "!chart.layout.xaxis.autorange && chart.layout.xaxis.range")
    metrics = page.locator("[data-part=metrics]")
    for _ in range(3):
        expect(metrics).not_to_have_text(metrics.text_content())
    assert wait_for_chart(page, "[chart.original, chart.layout.xaxis.range]") == [True, zoom]

    page.reload()
    expect_status(page, "Running")
    wait_for_chart(page, f"trace.filled.x.at(-1) > {zoom[1]}")
    page.get_by_role("button", name="Cancel").click()
    expect_status(page, "Cancelled")
    assert shown_run(page).status == "cancelled"

    sent = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda frame: sent.append(frame)))
    page.reload()
    wait_for_chart(page, "true")
    sent.clear()
    page.wait_for_timeout(1500)
    assert len(sent) <= 1, "an ended run asks for no refreshes"


def test_text_and_charts_grow_without_the_script(page):
    def add_step(sink, step, text):
        token = TokenRow(0, step, step, 7, -0.5, 2.0, text, None)
        sink.add_step(StepRecord(step_row(step, time_s=step + 1.0), [], [], [token]))

    def watch(sink):
        sink.add_request(RequestRow(0, None, "Hello", [1], {}))
        add_step(sink, 0, "One")
        page.goto(f"/run?id={open_store().runs(limit=1)[0].id}&tab=Settings")
        page.wait_for_function("document.querySelector('[data-part=answer]')?.html")

        page.evaluate("() => { window.send = WebSocket.prototype.send }")
        page.evaluate("() => { WebSocket.prototype.send = () => {} }")
        add_step(sink, 1, "\n" * 50 + MARKUP)
        expect(page.locator(".turn p").last).to_have_text(f"One {MARKUP}▍")
        wait_for_chart(page, "trace.filled.x.at(-1) === 1")
        page.wait_for_function("document.querySelector('.st-key-conversation').scrollTop > 500")
        page.evaluate("() => { WebSocket.prototype.send = window.send }")

    record(watch)
    expect_status(page, "Finished")
    expect(page.locator(".st-key-conversation")).not_to_contain_text("▍")


def test_a_queued_run_names_what_it_waits_for_and_a_failure_names_its_cause(page, tiny_model):
    holder = submit(RunConfig(model=tiny_model, prompts="Go on.", name="The holder", **ENDLESS))
    doomed = submit(RunConfig(model=tiny_model, prompts="x" * 100, kv_tokens=32))
    page.goto(f"/run?id={doomed}")
    expect(page.get_by_text("is busy with: The holder")).to_be_visible()
    expect(page.get_by_text("Next in the queue")).to_be_visible()

    open_store().queue.cancel(holder)
    expect_status(page, "Failed")
    expect(page.get_by_role("alert")).to_contain_text(open_store().run(doomed).error)


def test_zooming_fetches_detail_and_a_click_selects_a_step(page):
    def write(sink):
        for step in range(3000):
            row = step_row(step, step_ms=50.0 if step == 1234 else 5.0, profiled=10 <= step < 14)
            sink.add_step(StepRecord(row, [], [], []))

    page.goto(f"/run?id={record(write)}&tab=Step")
    assert wait_for_chart(page, "trace.decode.x[trace.decode.y.indexOf(50)]") == 1234
    assert wait_for_chart(page, "chart.layout.shapes.map(shape => shape.name)") == ["profiled"]

    drag(page, point_at(page, 1180), point_at(page, 1280))
    steps = wait_for_chart(page, "trace.filled.x.length < 200 && trace.filled.x")
    assert steps == list(range(steps[0], steps[-1] + 1))

    page.mouse.move(*point_at(page, 1234))
    expect(page.locator(f"{CHART} .hoverlayer")).to_contain_text(re.compile("1,234.*: 50 ms"))
    page.mouse.click(*point_at(page, 1234))
    expect(page).to_have_url(re.compile("step=1234"))
    expect_mark_at(page, 1234)
    page.locator(CHART).evaluate("chart => { chart.before = chart.data }")
    page.get_by_role("slider").press("ArrowRight")
    expect_mark_at(page, 1235)
    assert wait_for_chart(page, "[chart.before === chart.data]") == [True]

    page.locator(CHART).scroll_into_view_if_needed()
    page.mouse.dblclick(*point_at(page, 1200))
    wait_for_chart(page, "trace.filled.x.at(-1) > 2990 && chart.layout.xaxis.range[1] > 2990")
    page.wait_for_timeout(600)
    assert "step=1235" in page.url, "a double click chooses no step"


def test_any_of_many_requests_can_be_read(page):
    run_id = record_run()
    page.goto(f"/run?id={run_id}&tab=Outputs")
    turns = page.locator(".st-key-conversation").locator(".turn p")
    expect(turns.first).to_have_text("Question 0")
    expect(page.locator('td:text-is("Question 2")')).to_be_attached()
    page.get_by_test_id("stDataFrame").click(position={"x": 15, "y": 115})
    expect(turns).to_have_text(["Question 2", open_store().reader(run_id).text(2)])


def test_markup_in_prompts_and_errors_stays_text(page):
    run_id = record_run([5], prompts=[MARKUP], system=MARKUP, status="failed", error=MARKUP)
    page.goto(f"/run?id={run_id}&tab=Settings")
    expect(
        page.locator(".facts").first.get_by_role("cell", name=MARKUP, exact=True)
    ).to_be_visible()
    expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP[:60])
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    expect(page.locator(".st-key-conversation")).to_contain_text(MARKUP)
    made_of_markup = page.locator("[src*=leak], [href*=leak], [href*=invalid], .katex")
    expect(made_of_markup).to_have_count(0)

    page.get_by_role("link", name="New run").click()
    expect(page.locator(".st-key-recent")).to_contain_text(MARKUP[:60])
    expect(made_of_markup).to_have_count(0)


def test_an_unknown_link_says_so(page):
    page.goto("/run?id=nothing&step=x")
    expect(page.get_by_role("alert")).to_contain_text("There is no run 'nothing'")


def test_a_click_is_not_lost_to_a_refresh_that_falls_due_with_it(page, tiny_model):
    page.goto(f"/run?id={submit(RunConfig(model=tiny_model, prompts='Go on.', **ENDLESS))}")
    expect(page.get_by_text("Blocks at step")).to_be_visible()
    page.evaluate(SLOW_CLICKS)
    page.get_by_role("button", name="Edit").click()
    expect(page.get_by_role("dialog")).to_contain_text("Name, tags and notes")


def test_a_page_opened_by_its_address_is_ours_and_takes_no_other_sites_messages(page):
    headers = page.goto("/history").headers
    expect(page).to_have_title("History · Stepscope")
    expect(page.locator("link[rel='shortcut icon']")).to_have_attribute("href", re.compile("svg"))
    assert headers["content-security-policy"] == CONTENT_POLICY
    assert headers["cache-control"] == "no-cache"
    assert page.request.get("/_stcore/host-config").json()["allowedOrigins"] == []
