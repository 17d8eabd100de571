"""How much five tabs that watch a run slow it down. Linux only, on an otherwise idle machine.

    python benchmarks/tabs.py [SETTING=VALUE ...]

The worker keeps half of the cores to itself; the page and Chromium share the others. A machine's
speed wanders, so each round gives a second to each of four loads, in a random order, while the
others are suspended:

- nothing;
- the tabs, which refresh only as fast as their cores can draw;
- the tabs' requests for text and charts at the full pace, with no browser to draw them;
- an empty loop, which touches nothing of the run's. If it slows the run too, the cores are not
  free: they share a physical core, a cache or a quota.
"""

import json
import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import sync_playwright
from scipy.stats import ttest_rel

from stepscope import RunConfig
from stepscope.store import open_store
from stepscope.ui.pages.run import OVERVIEW_REFRESH_S
from stepscope.ui.run.feed import FeedQuery
from stepscope.worker.submit import submit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from browser import serving
from waiting import eventually

TABS, ROUNDS, CONFIDENCE = 5, 110, 0.95
# An interval is timed once the server has finished with the last, and the recorder has caught up.
SETTLE_S, TIMED_S = 0.3, 0.7
# Steps of a millisecond or two, like a GPU's, give the recorder and the page the most to do.
SMALL_MODEL = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
STEADY = {"workload": "synthetic:requests=5000,input=16,output=256", "concurrency": 1}
CHART = "[class*=st-key-time-] .live-chart"
REQUESTS = f"""
import sys, time, urllib.request
while True:
    due = time.monotonic() + {OVERVIEW_REFRESH_S}
    assert urllib.request.urlopen(sys.argv[1]).read()
    time.sleep(max(due - time.monotonic(), 0))
"""


def pin(processes, cores):
    for process in processes:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)


def split_cores():
    cores = sorted(os.sched_getaffinity(0))
    ours, workers = cores[: len(cores) // 2], cores[len(cores) // 2 :]
    pin([psutil.Process(), *psutil.Process().children(recursive=True)], ours)
    pin([psutil.Process(worker.pid) for worker in open_store().workers.alive()], workers)
    return ours


def start_run(folder, settings):
    Path(folder, "config.json").write_text(json.dumps(SMALL_MODEL))
    defaults = {"model": folder, "random_weights": True, **STEADY}
    store, run_id = open_store(), submit(RunConfig.parse(defaults | settings))
    eventually(lambda: store.reader(run_id).step_count() or store.run(run_id).ended)
    assert not store.run(run_id).ended, store.run(run_id).error
    return run_id


def open_charts(window, address):
    """A chart in each tab, which counts its redraws."""
    window.set_default_timeout(0)
    tabs = [window.new_page() for _ in range(TABS)]
    for tab in tabs:
        tab.goto(address, wait_until="commit")
    charts = [tab.locator(CHART) for tab in tabs]
    for chart in charts:
        chart.locator(".trace").first.wait_for(state="attached")
    for chart in charts:
        chart.evaluate("c => { c.draws = 0; c.on('plotly_react', () => c.draws++) }")
    return charts


def processes_of(chromium):
    listed = chromium.new_browser_cdp_session().send("SystemInfo.getProcessInfo")["processInfo"]
    return [psutil.Process(each["id"]) for each in listed]


@contextmanager
def running(count, *program):
    copies = [psutil.Popen([sys.executable, "-c", *program]) for _ in range(count)]
    try:
        yield copies
        assert all(copy.poll() is None for copy in copies), "A load ended early."
    finally:
        for copy in copies:
            copy.kill()
            copy.wait()


@contextmanager
def switched(processes, before, after):
    def switch(how):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                how(process)

    switch(before)
    try:
        yield
    finally:
        switch(after)


def step_ms(reader):
    """The mean wall time from step to step, over the next interval."""
    time.sleep(SETTLE_S)
    first = reader.last_step()
    time.sleep(TIMED_S)
    last = eventually(lambda: (row := reader.last_step()).step > first.step and row)
    return 1000 * (last.time_s - first.time_s) / (last.step - first.step)


def alternate(reader, loads):
    """For each load, which is a list of processes, the step time in each round."""
    suspend, resume = psutil.Process.suspend, psutil.Process.resume
    order, times = random.Random(0), {name: [] for name in loads}
    with switched([each for load in loads.values() for each in load], suspend, resume):
        for _ in range(ROUNDS):
            for name in order.sample(list(loads), len(loads)):
                with switched(loads[name], resume, suspend):
                    times[name].append(step_ms(reader))
    return times


def slowdown(times, baseline):
    """The geometric mean of the rounds' ratios, with Student's interval."""
    logs = np.log(times), np.log(baseline)
    low, high = np.expm1(ttest_rel(*logs).confidence_interval(CONFIDENCE))
    mean = np.expm1(np.mean(np.subtract(*logs)))
    return f"{mean:+.1%} ({CONFIDENCE:.0%} interval {low:+.1%} to {high:+.1%})"


def report(times, draws):
    alone, loop = times["nothing"], times["loop"]
    print(f"A step alone: {np.median(alone):.2f} ms ({min(alone):.2f} to {max(alone):.2f})")
    rates = ", ".join(f"{count / ROUNDS / (SETTLE_S + TIMED_S):.1f}" for count in draws)
    print(f"Redraws a second in each tab: {rates}")
    print(f"An empty loop against nothing: {slowdown(loop, alone)}")
    for load in "tabs", "requests":
        print(f"The {load} against nothing: {slowdown(times[load], alone)}")
        print(f"The {load} against the empty loop: {slowdown(times[load], loop)}")


def main(settings):
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as chromium,
        chromium.new_context() as window,
    ):
        os.environ["STEPSCOPE_HOME"] = str(server.home)
        run_id = start_run(folder, settings)
        charts = open_charts(window, f"{server.url}/run?id={run_id}")
        ours, browser = split_cores(), processes_of(chromium)
        with (
            running(len(ours), "while True: pass") as loops,
            running(TABS, REQUESTS, server.url + FeedQuery(id=run_id).url) as requests,
        ):
            loads = {"nothing": [], "tabs": browser, "requests": requests, "loop": loops}
            times = alternate(open_store().reader(run_id), loads)
        report(times, [chart.evaluate("chart => chart.draws") for chart in charts])


if __name__ == "__main__":
    main(dict(word.split("=", 1) for word in sys.argv[1:]))
