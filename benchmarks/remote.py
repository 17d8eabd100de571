"""How true a remote run's figures are, and what it costs. Exit status 1 if a target is missed.

python benchmarks/remote.py pacing
    256 streams of a stand-in, against the times at which it sent each token.
python benchmarks/remote.py memory
    The peak memory of `stepscope run --url`, and with ten times the requests.
python benchmarks/remote.py agreement [MODEL]
    A run of `stepscope serve`, against that server's own record.
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import harness
import pandas as pd
import psutil
from paced_server import GAP_S
from serving import serving

import stepscope
from stepscope import RunConfig, RunReport
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.store import open_store

STREAMS, WAVES = 256, 4
MAX_ERROR_MS = 2.0
MAX_GROWTH = 0.05
TOLERATED_FRACTION, TOLERATED_MS = 0.05, 5.0
LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")


@contextmanager
def paced_server(*arguments: str) -> Iterator[str]:
    command = [sys.executable, Path(__file__).with_name("paced_server.py"), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.terminate()


def errors_ms(report: RunReport) -> dict[str, pd.Series]:
    """What the client measured, less what the stand-in did."""
    requests, chunks = report.table("requests").set_index("request"), report.table("chunks")
    stamps = chunks["text"].map(lambda text: re.findall(r"\d+\.\d{6}", text))
    chunks = chunks.assign(came=stamps.str[0].astype(float), left=stamps.str[-1].astype(float))
    own = chunks.groupby("request")
    came, first, last = own["came"].first(), own["left"].first(), own["left"].last()
    return {
        "TTFT": requests["ttft_ms"] - 1000 * (first - came),
        "TPOT": requests["tpot_ms"] - 1000 * (last - first) / (requests["output_tokens"] - 1),
        "E2E": requests["e2e_ms"] - 1000 * (last - came),
        "ITL": 1000 * (own["time_s"].diff() - own["left"].diff()).dropna(),
    }


def pacing() -> bool:
    workload, met = f"synthetic:requests={WAVES * STREAMS},input=128,output=100-200", True
    print(f"{STREAMS} streams, a token each {1000 * GAP_S:g} ms. Absolute error: median; p99, ms")
    for beat in ("apart", "together"):
        with paced_server(beat) as url:
            report = stepscope.run(RunConfig(url=url, workload=workload, concurrency=STREAMS))
        assert report.status == "finished" and not report.summary.failed_requests, report.warnings
        errors = {name: each.abs() for name, each in errors_ms(report).items()}
        cells = (f"{name} {e.median():.3f}; {e.quantile(0.99):.2f}" for name, e in errors.items())
        print(f"Streams {beat}:", " | ".join(cells), *report.warnings)
        met &= all(each.median() <= MAX_ERROR_MS for each in errors.values())
    return met


def memory() -> bool:
    peaks = []
    with paced_server() as url:
        for count in (WAVES * STREAMS, 10 * WAVES * STREAMS):
            workload = f"synthetic:requests={count},input=100-1000,output=32-96"
            flags = "--url", url, "--workload", workload, "--concurrency", str(STREAMS)
            command = [sys.executable, "-m", "stepscope", "run", *flags]
            process = psutil.Popen(command, stdout=subprocess.DEVNULL)
            first, last = sending_mib(process, count)
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            peaks.append(usage.ru_maxrss / 1024)
            print(
                f"{count:,} requests, MiB: {first:.0f} once the first {STREAMS} have ended, "
                f"{last:.0f} as the last are sent, {peaks[-1]:.0f} at the peak"
            )
    print(f"The peak grows by {peaks[1] / peaks[0] - 1:.1%}.")
    return peaks[1] <= (1 + MAX_GROWTH) * peaks[0]


def sending_mib(process: psutil.Process, count: int) -> tuple[float, float]:
    store, sizes = open_store(), []
    while not (live := store.runs(status="running")):
        time.sleep(0.2)
    for ended in (STREAMS, count - STREAMS):
        while store.reader(live[0].id).ended_request_count() < ended:
            time.sleep(0.2)
        sizes.append(process.memory_info().rss / 2**20)
    return sizes[0], sizes[1]


def agrees(report: RunReport, theirs: pd.DataFrame) -> bool:
    """Prints a remote run beside the server's record of the same requests."""
    ours, rows = report.table("requests"), []
    for name in ("prompt_tokens", "output_tokens"):
        same = sorted(ours[name]) == sorted(theirs[name])
        rows.append((name, ours[name].sum(), theirs[name].sum(), same))
    for name in LATENCIES:
        our_ms, their_ms = ours[name].median(), theirs[name].median()
        near = abs(our_ms - their_ms) <= max(TOLERATED_FRACTION * their_ms, TOLERATED_MS)
        rows.append((f"median {name}", round(our_ms, 2), round(their_ms, 2), near))
    return harness.print_agreement("The client", "The server's record", rows)


def agreement(model: str = FIRST_RUN_MODEL) -> bool:
    with serving("--model", model, "--max-batch", "4") as server:
        url = f"http://127.0.0.1:{server.port}/v1"
        prompts = [f"Say a few words on the number {number}." for number in range(24)]
        report = stepscope.run(RunConfig(url=url, prompts=prompts, max_tokens=32, concurrency=4))
    return agrees(report, request_latencies(open_store().reader(server.run_id)))


if __name__ == "__main__":
    harness.use_scratch_home()
    command = {"pacing": pacing, "memory": memory, "agreement": agreement}[sys.argv[1]]
    sys.exit(0 if command(*sys.argv[2:]) else 1)
