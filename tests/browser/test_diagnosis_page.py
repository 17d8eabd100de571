"""A run opens on its findings, on a laptop's screen."""

import re

import pytest
from playwright.sync_api import expect

from browser import LAPTOP, expect_heading, press, query_of, settled
from scheduled_runs import record_schedule, traffic
from stepscope import RunConfig, run
from stepscope.store import open_store

pytestmark = pytest.mark.browser

CHART = ".live-chart:has(.legend4)"
# The legends that leave the chart, or reach into the row above.
MISPLACED_LEGENDS = """chart => {
    const box = (part) => chart.querySelector(part)?.getBoundingClientRect();
    const whole = chart.getBoundingClientRect();
    return ["", 2, 3, 4].filter((row, i) => {
        const [legend, above] = [box(`.legend${row}`), box(`.draglayer .xy${i + 2} .nsewdrag`)];
        return legend.right > whole.right || legend.top < (above?.bottom ?? whole.top) - 1;
    });
}"""


def test_a_tight_run_leads_with_its_findings_and_a_click_shows_in_the_window(page):
    run_id = record_schedule(traffic(16, prompt=100, output=100), kv_tokens=512)
    page.set_viewport_size(LAPTOP)
    page.goto(f"/run?id={run_id}")
    expect(page.locator(".finding b")).to_have_text(
        ["The cache was full.", "Requests were preempted."]
    )
    expect(page.locator(".st-key-run-status")).to_contain_text("Made-up GPU")
    expect(page.get_by_text("median / p99")).to_have_count(3)
    expect(page.locator(".st-key-conversation")).to_have_count(0)
    chart = page.locator(CHART)
    expect(chart.get_by_text("preemption")).to_be_in_viewport()
    settled(page)

    top_row = chart.locator(".draglayer .xy4 .nsewdrag").bounding_box()
    assert top_row["width"] > 1000
    middle = top_row["x"] + top_row["width"] / 2, top_row["y"] + 20
    page.mouse.move(*middle)
    page.mouse.click(*middle)
    bar = page.locator(".step-bar")
    expect(bar).to_be_in_viewport(ratio=1)
    reader = open_store().reader(run_id)
    row = reader.step(int(query_of(page)["step"]))
    assert row.time_s == pytest.approx(reader.last_step().time_s / 2, rel=0.02)
    expect(bar).to_contain_text(f"{row.running} running, {row.waiting} waiting")
    assert page.get_by_test_id("stMain").evaluate("main => main.scrollTop") == 0

    page.get_by_role("radio", name="By steps").click()
    expect(chart.locator(".xtitle")).to_have_text("Step")
    request = page.get_by_role("link", name=re.compile("^Request")).first
    name = request.inner_text()
    request.click()
    expect(page.locator(".st-key-request-phases").get_by_text(name)).to_be_in_viewport()
    assert query_of(page).keys() == {"id", "step", "axis", "request", "tab"}

    if not any(worker.gpus for worker in open_store().workers.alive()):
        page.get_by_role("button", name="Try a cache").first.click()
        expect(page.get_by_role("alert")).to_contain_text("used cuda:0, and no worker here")

    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function(
        f"""() => {{
            const chart = document.querySelector("{CHART}");
            return chart._fullLayout.width < 390 && !({MISPLACED_LEGENDS})(chart).length;
        }}"""
    )


def test_a_cure_is_tried_and_compared_in_one_click(page, tiny_model):
    workload = "synthetic:requests=4,input=16,output=24"
    tight = run(RunConfig(model=tiny_model, device="cpu", workload=workload, kv_tokens=96))
    page.goto(f"/run?id={tight.id}")
    page.locator("[class*=st-key-try-preemption]").get_by_role("button").first.click()
    expect_heading(page, "Trying a cache 2× as large")
    verdict = page.locator(".st-key-verdict")
    expect(verdict).to_contain_text(re.compile("^Longest inter-token latency.*Outputs identical"))
    runs = open_store().runs(experiment_id=query_of(page)["id"])
    preempted = {(each.config["kv_tokens"], each.summary["evictions"] > 0) for each in runs}
    assert preempted == {(96, True), (192, False)}

    page.go_back()
    press(page, "Run again")
    expect_heading(page, "Run again with changes")
