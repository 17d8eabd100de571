"""Opens and scrubs a run of a million steps and 50,000 blocks in Chromium. No model is needed.

    python benchmarks/long_run.py [--steps N] [--keep FOLDER]

The real scheduler plans the steps and the real recorder writes them; only their times are made up.
That takes minutes and about 1 GB. With --keep, the run stays in FOLDER and is used again.
"""

import argparse
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from playwright.sync_api import sync_playwright

from stepscope.config import RunConfig
from stepscope.config.requests.output import OutputSettings
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sequence import Sequence
from stepscope.store import open_store
from stepscope_storage.run_file.rows import (
    RequestEnd,
    RequestEvent,
    RequestRow,
    StepRecord,
    TokenRow,
)

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from browser import serving, visiting
from recorded_runs import SETUP, record, step_row

BLOCKS, BLOCK_SIZE, BATCH, IN_FLIGHT, MAX_LENGTH = 50_000, 16, 16, 20, 8192
SYSTEM_PROMPT = list(range(512))
SPIKE_MS, SPIKES = 500.0, 5
OPENINGS, SCRUBS, SHORT_STEPS = 3, 15, 100
CACHE = CachePlan(BLOCK_SIZE, BLOCKS, MAX_LENGTH, BATCH, 4096, SETUP.kv_bytes_per_token, "")
LONG_SETUP = replace(SETUP, blocks=BLOCKS, max_length=MAX_LENGTH, max_batch=BATCH, step_tokens=4096)
MEMORY_BYTES = SETUP.weight_bytes + CACHE.kv_bytes + 2**28


def spikes(steps):
    """One step in each fifth of the run, with a time that tells it from the others."""
    return {(2 * i + 1) * steps // (2 * SPIKES) + 7: SPIKE_MS + i for i in range(SPIKES)}


class Simulation:
    """Schedules and records chats that share a system prompt, a few more than the batch holds."""

    def __init__(self, sink):
        self.sink, self.now, self.random = sink, 0.0, random.Random(0)
        self.scheduler = Scheduler(RunConfig(prompts=["x"], prefix_cache=True), CACHE)
        self.sent, self.times = 0, {}

    def send(self):
        request, self.sent = self.sent, self.sent + 1
        prompt = SYSTEM_PROMPT + [request] * self.random.randint(200, 3000)
        max_tokens = self.random.randint(200, 1800)
        self.sink.add_request(RequestRow(request, None, None, prompt, {"max_tokens": max_tokens}))
        self.sink.add_event(RequestEvent(request, "arrived", self.scheduler.step, self.now))
        self.scheduler.add(Sequence(request, list(prompt), OutputSettings(max_tokens=max_tokens)))
        self.times[request] = [self.now]

    def step(self, step_ms=None):
        while len(self.times) < IN_FLIGHT:
            self.send()
        self.scheduler.has_work()
        plan = self.scheduler.schedule(self.now)
        step_ms = step_ms or self.random.gauss(5, 0.1) + plan.prefill_tokens / 100
        self.now += step_ms / 1000
        sampled = [plan.sequences[index] for index in plan.sampling]
        tokens = [self.sample(sequence, plan.step) for sequence in sampled]
        row = ROW._replace(
            step=plan.step,
            time_s=self.now,
            step_ms=step_ms,
            device_ms=step_ms - 0.1,
            prefill_tokens=plan.prefill_tokens,
            decode_tokens=plan.decode_tokens,
            output_tokens=len(tokens),
            kv_read_tokens=plan.occupancy.kv_filled_tokens,
            wait_reason=plan.wait_reason,
            **plan.occupancy._asdict(),
        )
        for event in plan.request_events:
            self.sink.add_event(event)
        self.sink.add_step(StepRecord(row, plan.recorded_spans, plan.block_events, tokens))
        for sequence in sampled:
            if sequence.known == sequence.final_length:
                self.finish(sequence, plan.step)

    def sample(self, sequence, step):
        position = len(sequence.tokens) - sequence.prompt_length
        sequence.tokens.append(7)
        if position == 0:
            self.times[sequence.index].append(self.now)
        return TokenRow(sequence.index, position, step, 7, -0.5, 2.0, " a", None)

    def finish(self, sequence, step):
        request, count = sequence.index, sequence.settings.max_tokens
        times = (*self.times.pop(request), self.now)
        self.sink.add_event(RequestEvent(request, "finished", step, self.now))
        self.sink.end_request(
            RequestEnd(request, "length", None, " a" * count, count, *times, None)
        )


ROW = step_row(host_cpu_ms=0.3, memory_bytes=MEMORY_BYTES, memory_free_bytes=2**32)


def long_run(steps):
    def write(sink):
        simulation, planted = Simulation(sink), spikes(steps)
        for step in range(steps):
            simulation.step(planted.get(step))

    name = f"{steps:,} steps"
    kept = [run.id for run in open_store().runs(status="finished") if run.name == name]
    return kept[0] if kept else record(write, setup=LONG_SETUP, name=name, prefix_cache=True)


def plot(name):
    return f"document.querySelector('[class*=st-key-{name}] .live-chart')"


def seconds_until(page, action, condition):
    began = time.perf_counter()
    action()
    page.wait_for_function(condition, polling=20)
    return time.perf_counter() - began


DRAWN = f"{plot('time')}?.data && {plot('block-map')}?.data"


def open_run(page, run_id):
    """From asking for its address until the step charts and the map are both drawn."""
    return seconds_until(page, lambda: page.goto(f"/run?id={run_id}", wait_until="commit"), DRAWN)


def follow_link(page, steps):
    """The same from a click on the first screen."""
    page.get_by_role("link", name="New run").click()
    link = page.get_by_role("link", name=f"{steps:,} steps", exact=True)
    link.wait_for()
    page.wait_for_function(f"!{plot('time')} && !{plot('block-map')}")
    link.hover()
    return seconds_until(page, link.click, DRAWN)


def scrub(page, step):
    page.evaluate(f"window.before = {plot('block-map')}.data")
    field = page.locator("[class*=st-key-memory-step] input")
    field.fill(str(step))
    redrawn = f"{plot('block-map')}.data !== window.before"
    seconds = seconds_until(page, lambda: field.press("Enter"), redrawn)
    page.get_by_text(f"Blocks at step {step:,}").wait_for()
    page.wait_for_timeout(1000)  # the step charts follow the map
    return seconds


def drawn_spikes(page):
    (times,) = page.evaluate(f"{plot('time')}.data.filter(trace => trace.customdata)")
    steps = zip(times["customdata"], times["y"], strict=True)
    return {step: ms for step, ms in steps if ms >= SPIKE_MS}


def report(what, seconds):
    print(f"{what}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


@contextmanager
def first_screen(folder):
    """A new server and a new browser, which have loaded what they would for any run."""
    with (
        serving(folder) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as chromium,
        visiting(chromium, server.url) as page,
    ):
        page.goto("/")
        page.get_by_role("button", name="Generate").wait_for()
        while not open_store().workers.alive():
            time.sleep(0.2)
        yield page


def measure(folder, steps):
    os.environ["STEPSCOPE_HOME"] = str(folder / "home")
    run_id, short_id = long_run(steps), long_run(SHORT_STEPS)
    firsts = []
    for _ in range(OPENINGS):
        with first_screen(folder) as page:
            firsts.append(follow_link(page, steps))
    report("First opening, by a link", firsts)
    with first_screen(folder) as page:
        report("Opening by its address", [open_run(page, run_id) for _ in range(OPENINGS)])
        found = drawn_spikes(page)
        print(f"Spikes drawn at their step and height: {len(found)} of {SPIKES}")
        assert found == spikes(steps), found
        targets = random.Random(0).sample(range(steps), SCRUBS)
        report("Scrubbing", [scrub(page, step) for step in targets])
        # Where an opening's time goes: what any run costs, and what is left without a reload.
        short = [open_run(page, short_id) for _ in range(OPENINGS)]
        report(f"Opening a run of {SHORT_STEPS} steps", short)
        report("Opening again, by a link", [follow_link(page, steps) for _ in range(OPENINGS)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.keep or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        measure(folder, arguments.steps)
