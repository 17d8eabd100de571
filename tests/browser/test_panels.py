"""The run page's panels, in Chromium."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from recorded_runs import SETUP, record, record_run, step_row
from scheduled_runs import WINDOWED, record_schedule, traffic
from stepscope.store import open_store
from stepscope_storage.run_file.rows import BlockChange, RequestRow, StepRecord
from waiting import eventually

pytestmark = pytest.mark.browser

NARROWED = """async chart => {
    chart.style.width = "600px";
    await new Promise(resolve => setTimeout(resolve, 500));
    return chart._fullLayout.width;
}"""


def plot(page, name):
    chart = page.locator(f"[class*=st-key-{name}-] .live-chart")
    chart.locator(".main-svg").first.wait_for()
    return chart


def expect_labels(page, *labels):
    texts = plot(page, "block-map").locator(".textpoint")
    expect(texts).to_have_count(len(labels))
    for label in set(labels):
        expect(texts.filter(has_text=label)).to_have_count(labels.count(label))


def press_on(page, mark):
    """Plotly covers its marks with a layer that takes the pointer's events."""

    def hovered():  # the mark moves while the page above it is still being laid out
        mark.hover(force=True)
        return page.locator(".hoverlayer text").count()

    eventually(hovered)
    page.mouse.down()


def click_on(page, mark):
    press_on(page, mark)
    page.mouse.up()


def test_scrubbing_redraws_the_map(page):
    page.goto(f"/run?id={record_run(prompt_lengths=(17, 17), tokens=4)}")
    expect(page.get_by_text("Blocks at step 3")).to_be_visible()
    full = ["request 0: 16/16", "request 1: 16/16"]
    expect_labels(page, *full, "request 0: 4/16", "request 1: 3/16")

    slider = page.get_by_role("slider")
    slider.press("ArrowLeft")
    expect_labels(page, *full, "request 0: 3/16", "request 1: 2/16")
    expect(page.locator(".st-key-cache-usage")).to_contain_text("27 slots")

    slider.press("End")
    expect_labels(page, "request 1: 16/16", "request 1: 4/16")
    assert "step=4" in page.url

    page.get_by_role("button", name="Fullest step").click()
    expect(page.get_by_text("Blocks at step 3")).to_be_visible()


def test_the_memory_tab_tells_groups_of_layers_apart(page):
    run_id = record_schedule(traffic(1, prompt=20, output=181), groups=WINDOWED, kv_tokens=256)
    page.goto(f"/run?id={run_id}&step=180")
    window = page.get_by_role("row").filter(has_text="Sliding window of 32")
    expect(window.get_by_role("cell")).to_contain_text(["6", "36 KiB", "156 KiB"])
    key = page.locator(".colour-key").filter(has_text="Free")
    expect(key).to_contain_text("Sliding window of 32, 5 layers")

    page.get_by_text("Colour by request").click()
    expect(key).to_contain_text("a colour for each request")
    page.reload()
    expect(key).to_contain_text("a colour for each request")
    page.go_back()
    expect(key).to_contain_text("Sliding window of 32, 5 layers")


def test_a_large_map_names_the_block_under_the_pointer(page):
    def write(sink):
        sink.add_request(RequestRow(0, None, "Hello", [1], {"max_tokens": 9}))
        cache = {"kv_capacity_tokens": 32_768, "kv_allocated_tokens": 16, "kv_filled_tokens": 3}
        row = step_row(0, step_ms=1.0, time_s=1.0, memory_bytes=2**30, **cache)
        sink.add_step(StepRecord(row, [0, 0, 3], [BlockChange.TAKE, 0, 0, 1050], []))

    page.goto(f"/run?id={record(write, setup=replace(SETUP, blocks=2048))}")
    chart = plot(page, "block-map")
    cells = chart.locator(".nsewdrag")
    cells.scroll_into_view_if_needed()
    box, columns, rows = cells.bounding_box(), 64, 32
    for block, words in (1050, "request 0, 3/16 filled"), (1051, "free"):
        row, column = divmod(block, columns)
        x, y = (column + 0.5) / columns * box["width"], (row + 0.5) / rows * box["height"]
        page.mouse.move(box["x"] + x, box["y"] + y, steps=3)
        expect(chart.locator(".hoverlayer")).to_have_text(f"Block {block:,}: {words}")


def test_clicking_a_step_gives_its_cause(page):
    page.goto(f"/run?id={record_run()}&axis=steps")
    expect(page.get_by_text("Blocks at step")).to_be_visible()
    prefills = plot(page, "steps").locator(".subplot.xy .trace").nth(1).locator(".point")
    click_on(page, prefills.nth(1))
    expect(page.locator(".step-bar")).to_contain_text("Step 1 took 30 ms")
    page.get_by_role("link", name="Details").click()
    inspector = page.locator(".st-key-inspector")
    expect(inspector).to_contain_text("Step 1 took 30 ms")
    expect(inspector).to_contain_text("Shared with request 1's 40-token prefill.")
    expect(inspector).to_contain_text("prefill of prompt tokens 1 to 40 of 40")

    page.locator(".st-key-slowest-steps").get_by_role("button", name="Step 2 ").click()
    expect(inspector).to_contain_text("Shared with request 2's 9-token prefill.")


def test_a_chart_follows_its_width_but_not_under_a_click(page):
    page.goto(f"/run?id={record_run()}&tab=Settings")
    chart = plot(page, "time")
    press_on(page, chart.locator(".point").first)
    width = chart.evaluate(NARROWED)
    assert width > 600
    page.mouse.up()
    expect(page.locator(".step-bar")).to_contain_text("took")
    expect(chart.locator(".main-svg").first).to_have_attribute("width", "600")


def test_a_request_shows_its_phases_and_limits_set_the_goodput(page):
    page.goto(f"/run?id={record_run()}&tab=Timeline")
    click_on(page, plot(page, "timeline").locator(".point").last)
    phases = page.locator(".st-key-request-phases")
    expect(phases).to_contain_text("Request 2")
    expect(phases).to_contain_text("11 steps")

    page.get_by_role("tab", name="Latency").click()
    goodput = page.locator(".st-key-goodput")
    expect(goodput).to_contain_text("3 of 3")
    # The requests take 180, 160 and 140 ms, and the run 200 ms.
    page.get_by_label("E2E limit, ms").fill("160")
    page.get_by_label("E2E limit, ms").press("Enter")
    expect(goodput).to_contain_text("2 of 3")
    expect(goodput).to_contain_text("10 requests/s")


def test_a_live_map_follows_the_newest_step_until_it_is_scrubbed(page):
    def add_step(sink, step):
        cache = {
            "kv_capacity_tokens": 1024,
            "kv_allocated_tokens": 16,
            "kv_filled_tokens": step + 1,
        }
        row = step_row(step, step_ms=1.0, time_s=step + 1.0, memory_bytes=2**30, **cache)
        events = [] if step else [BlockChange.TAKE, 0, 0, 0]
        sink.add_step(StepRecord(row, [0, step, 1], events, []))

    def watch(sink):
        sink.add_request(RequestRow(0, None, "Hello", [1], {"max_tokens": 9}))
        add_step(sink, 0)
        page.goto(f"/run?id={open_store().runs(limit=1)[0].id}")
        expect(page.get_by_text("Blocks at step 0")).to_be_visible()
        for step in 1, 2:
            add_step(sink, step)
        expect(page.get_by_text("Blocks at step 2")).to_be_visible()

        assert "step=" not in page.url
        expect(page.get_by_test_id("stSliderThumbValue")).to_have_css("visibility", "hidden")

        page.get_by_role("slider").press("Home")
        expect(page.get_by_text("Blocks at step 0")).to_be_visible()
        expect(page.get_by_text("step 0", exact=True).first).to_be_visible()
        add_step(sink, 3)
        page.wait_for_timeout(1500)
        expect(page.get_by_text("Blocks at step 0")).to_be_visible()
        page.get_by_role("button", name="Follow the newest").click()
        expect(page.get_by_text("Blocks at step 3")).to_be_visible()

    record(watch)
