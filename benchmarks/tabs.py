"""How much five tabs that watch a run slow it down. Linux only, on an otherwise idle machine.

python benchmarks/tabs.py [SETTING=VALUE ...]

The worker keeps half of the cores to itself; the page and Chromium share the others.
"""

import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
from playwright.sync_api import sync_playwright

from stepscope import RunConfig
from stepscope.store import open_store, submit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from browser import serving
from waiting import eventually

TABS, ROUNDS, SETTLE_S, WATCHED_S = 5, 3, 3, 8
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
ROUND = "A step takes {:.3f} ms ({:.3f} of CPU) alone, and {:.3f} ms ({:.3f}) when watched"


def pin(pid, cores):
    for thread in psutil.Process(pid).threads():
        os.sched_setaffinity(thread.id, cores)


def step_times_ms(reader):
    """Over the next seconds: the mean step on the clock, and in the loop's own CPU time."""
    time.sleep(SETTLE_S)
    first = reader.step_count()
    time.sleep(WATCHED_S)
    steps = reader.steps(first, columns=["step_ms", "host_cpu_ms"])
    return steps["step_ms"].mean(), steps["host_cpu_ms"].mean()


def watched_step_times_ms(window, address, reader):
    with ExitStack() as tabs:
        for _ in range(TABS):
            tab = tabs.enter_context(window.new_page())
            tab.goto(address, timeout=0)
            tab.locator(".live-chart .trace").first.wait_for(state="attached", timeout=0)
        return step_times_ms(reader)


def main(settings):
    cores = sorted(os.sched_getaffinity(0))
    ours, workers = cores[: len(cores) // 2], cores[len(cores) // 2 :]
    os.sched_setaffinity(0, ours)
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder)) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as chromium,
        chromium.new_context() as window,
    ):
        os.environ["STEPSCOPE_HOME"] = str(server.home)
        Path(folder, "config.json").write_text(json.dumps(SMALL_MODEL))
        usual = {"model": folder, "random_weights": True, **STEADY}
        run_id = submit(RunConfig.parse(usual | settings))
        store, address = open_store(), f"{server.url}/run?id={run_id}"
        reader = store.reader(run_id)
        eventually(lambda: reader.step_count() or store.run(run_id).ended)
        assert not store.run(run_id).ended, store.run(run_id).error
        for worker in store.workers.alive():
            pin(worker.pid, workers)
        costs = []
        for _ in range(ROUNDS):
            alone, watched = step_times_ms(reader), watched_step_times_ms(window, address, reader)
            print(ROUND.format(*alone, *watched), flush=True)
            costs.append([after / before - 1 for before, after in zip(alone, watched, strict=True)])
    clock, cpu = map(median, zip(*costs, strict=True))
    print(f"{TABS} tabs: {clock:+.1%} on the clock, {cpu:+.1%} in CPU time (median of {ROUNDS})")


if __name__ == "__main__":
    main(dict(word.split("=", 1) for word in sys.argv[1:]))
