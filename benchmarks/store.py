"""What recording costs the loop, and how quickly runs list and open. No model is needed.

python benchmarks/store.py [recording] [listing] [opening]
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import update

from stepscope.analysis.summary import summarize
from stepscope.config import RunConfig
from stepscope.config.stored import new_run
from stepscope.store import open_store
from stepscope_storage.run_file.rows import RequestRow, StepRecord, TokenRow
from stepscope_storage.schema import runs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from recorded_runs import ENVIRONMENT, SETUP, record, record_run, step_row

SECONDS = 3
ROW = step_row(step_ms=1.0, output_tokens=1, memory_bytes=2**32)


def step_record(step, batch):
    tokens = [
        TokenRow(request, step, step, 42, -0.5, 1.0, " word", None) for request in range(batch)
    ]
    spans = [value for request in range(batch) for value in (request, step, 1)]
    events = [value for request in range(step % 16, batch, 16) for value in (0, request, step, 7)]
    return StepRecord(ROW._replace(step=step, time_s=step / 1000), spans, events, tokens)


def paced_loop(add_step, steps_per_s, batch):
    """A host that works for half of each step, while a device with one step queued sets the pace.

    Returns the seconds that the loop took, and those inside `add_step`.
    """
    period, inside = 1 / steps_per_s, 0.0
    began = device_free = time.perf_counter()
    for step in range(SECONDS * steps_per_s):
        work_until = time.thread_time() + period / 2
        record = step_record(step, batch)
        while time.thread_time() < work_until:
            sum(range(100))
        last_ends = device_free
        device_free = max(device_free, time.perf_counter()) + period
        time.sleep(max(last_ends - time.perf_counter(), 0))
        before = time.perf_counter()
        add_step(record)
        inside += time.perf_counter() - before
    return device_free - began, inside


def recorded_loop(steps_per_s, batch):
    """The loop's seconds, those inside `add_step`, and the CPU seconds of the writing thread."""
    results = []

    def write(sink):
        others = time.process_time() - time.thread_time()
        results.extend(paced_loop(sink.add_step, steps_per_s, batch))
        results.append(time.process_time() - time.thread_time() - others)

    record(write)
    return results


def recording(repeats=5):
    for steps_per_s, batch in [(1300, 1), (200, 256)]:
        trials = [
            (paced_loop(lambda _: 0.0, steps_per_s, batch)[0], *recorded_loop(steps_per_s, batch))
            for _ in range(repeats)
        ]
        plain, recorded, inside, writer = map(statistics.median, zip(*trials, strict=True))
        print(
            f"{steps_per_s} steps/s of {batch} tokens: loop slower by {recorded / plain - 1:.2%}, "
            f"add_step {inside / (SECONDS * steps_per_s) * 1e6:.1f} µs, "
            f"writer {writer / recorded:.1%} of a core (medians of {repeats})"
        )


@contextmanager
def timed(label):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{label}: {time.perf_counter() - wall:.3f} s, {time.process_time() - cpu:.3f} s of CPU")


def listing(count=10_000):
    store = open_store()
    summary = store.run(record_run()).summary
    store.queue.submit([new_run(RunConfig(prompts=f"Question {i}")) for i in range(count)])
    with store.catalog.write() as connection:
        ended = {"status": "finished", "summary": summary, "setup": SETUP}
        connection.execute(update(runs).values(environment=ENVIRONMENT, **ended))
    with timed(f"List {count:,} runs"):
        store.runs()


def opening(steps=1_000_000):
    def write(sink):
        sink.add_request(RequestRow(0, None, None, [1], {}))
        for step in range(steps):
            sink.add_step(step_record(step, 1))

    store = open_store()
    with timed(f"Make and record {steps:,} steps, flat out"):
        run = store.run(record(write))
    print(f"File: {store.run_path(run.id).stat().st_size / steps:.0f} bytes a step")
    reader = store.reader(run.id)
    with timed("Read every rollup"):
        reader.rollups()
    with timed("Read every block event"):
        reader.block_events()
    with timed("Find the 20 slowest steps"):
        reader.slowest_steps(20)
    with timed("Summarize"):
        summarize(run, reader)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recording, listing, opening)}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as os.environ["STEPSCOPE_HOME"]:
            parts[name]()
