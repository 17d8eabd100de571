"""The run page in Chromium: how soon a million steps show, and what watching a live run costs.

python benchmarks/page.py
"""

import os
import shutil
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import sync_playwright

from stepscope.store import open_store
from stepscope_storage.run_file.rows import RequestRow, StepRecord

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from browser import serving, visiting
from recorded_runs import record, step_row

STEPS, SLOW_STEP, SLOW_MS = 1_000_000, 654_321, 80.0
LIVE_STEPS_PER_S, WATCHED_S = 100, 10
GAUGES = {"kv_capacity_tokens": 1024, "kv_allocated_tokens": 1024, "memory_bytes": 2**30}
CHART = "[class*=st-key-steps] .live-chart"
SHOWS_SPIKE = f"""() => document.querySelector("{CHART}")?.data?.some(
    trace => trace.x[trace.y.indexOf({SLOW_MS})] === {SLOW_STEP})"""


def record_steps(numbers):
    def write(sink):
        sink.add_request(RequestRow(0, None, "Hello", [1], {}))
        for step in numbers:
            step_ms = SLOW_MS if step == SLOW_STEP else 1 + step % 7 / 10
            row = step_row(step, time_s=step / 1000, step_ms=step_ms, kv_filled_tokens=step % 1000)
            sink.add_step(StepRecord(row._replace(**GAUGES), [], [], []))

    return record(write)


def opening_s(page, run_id):
    """From a click in the list of recent runs until the chart holds the one slow step."""
    page.goto("/")
    link = page.locator(f"a[href*='{run_id}']")
    link.wait_for()
    began = time.perf_counter()
    link.click()
    page.wait_for_function(SHOWS_SPIKE)
    return time.perf_counter() - began


def watch_live(page, server):
    """Redraws a second, and the fraction of a core that the server spends on them."""
    stop = threading.Event()

    def paced():
        step = 0
        while not stop.wait(1 / LIVE_STEPS_PER_S):
            yield step
            step += 1

    writer = threading.Thread(target=record_steps, args=[paced()])
    writer.start()
    try:
        while not (running := open_store().runs(status="running")):
            time.sleep(0.05)
        page.goto(f"/run?id={running[0].id}")
        page.locator(f"{CHART} .trace").first.wait_for(state="attached")
        page.wait_for_timeout(3000)
        page.locator(CHART).evaluate("c => { c.draws = 0; c.on('plotly_react', () => c.draws++) }")
        process = psutil.Process(server.pid)
        process.cpu_percent()
        began = time.perf_counter()
        page.wait_for_timeout(WATCHED_S * 1000)
        draws = page.locator(CHART).evaluate("chart => chart.draws")
        return draws / (time.perf_counter() - began), process.cpu_percent() / 100
    finally:
        stop.set()
        writer.join()


def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as chromium,
        visiting(chromium, server.url) as page,
    ):
        os.environ["STEPSCOPE_HOME"] = str(server.home)
        run_id = record_steps(range(STEPS))
        first, *later = (opening_s(page, run_id) for _ in range(4))
        print(f"{STEPS:,} steps open in {first:.2f} s, then {median(later):.2f} s (median of 3)")
        rate, cpu = watch_live(page, server)
        print(f"Live: {rate:.1f} redraws a second, for {cpu:.0%} of a core in the server")


if __name__ == "__main__":
    main()
