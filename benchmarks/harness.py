"""The benchmarks' harness: runs through the real loop, recorded in a scratch data folder."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from pandas import DataFrame

import stepscope
from stepscope import RunConfig, RunReport
from stepscope.store import open_store
from stepscope.worker.hooks import NullSink
from stepscope.worker.in_process import _executor

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 256
REPEATS = 5


def use_scratch_home() -> None:
    os.environ["STEPSCOPE_HOME"] = tempfile.mkdtemp(prefix="stepscope-benchmark-")


def config_for(model: str, lengths: list[tuple[int, int]], **settings: Any) -> RunConfig:
    """A request for each (prompt, output) pair, all sent at once."""
    requests = [{"prompt_length": prompt, "output_length": output} for prompt, output in lengths]
    values = {"model": model, "random_weights": "/" not in model, "requests": requests}
    return RunConfig.parse(values | settings)


def one_stream(model: str, **settings: Any) -> RunConfig:
    return config_for(model, [(PROMPT_TOKENS, OUTPUT_TOKENS)], **settings)


def batch_lengths() -> list[tuple[int, int]]:
    randint = random.Random(0).randint
    return [(randint(100, 1024), randint(100, 1024)) for _ in range(256)]


def checked_run(config: RunConfig) -> RunReport:
    """A run that gave every token asked for, with nothing compiled inside a step."""
    report = stepscope.run(config)
    assert report.status == "finished", report.error
    assert [len(r.token_ids) for r in report.requests] == [r.output_length for r in config.requests]
    assert not open_store().reader(report.id).steps()["compiled"].any()
    return report


def steps_of(config: RunConfig) -> DataFrame:
    return open_store().reader(checked_run(config).id).steps()


def decode_rate(report: RunReport) -> float:
    """Tokens a second after the first."""
    return 1000 / report.requests[0].tpot_ms


def recording_cost(config: RunConfig, repeats: int) -> tuple[float, list[RunReport]]:
    """How much longer a run takes with the recorder than with its facts thrown away."""
    reports, unrecorded = [], []
    for _ in range(repeats):
        reports.append(checked_run(config))
        _executor().execute(config, job := _Unrecorded())
        unrecorded.append(job.duration_s)
    recorded = statistics.median(report.summary.duration_s for report in reports)
    return recorded / statistics.median(unrecorded) - 1, reports


class Start(NamedTuple):
    first_token_s: float
    overhead_bytes: int


def measure_start(model: str) -> Start:
    """In a new process, with the largest default batch and step, so with every graph."""
    code = "import harness, sys; harness._print_start(sys.argv[1])"
    process = [sys.executable, "-c", code, model]
    output = subprocess.check_output(process, cwd=Path(__file__).parent)
    return Start(*json.loads(output.splitlines()[-1]))


def _print_start(model: str) -> None:
    report = checked_run(config_for(model, [(PROMPT_TOKENS, 8)] * 256))
    summary = report.summary
    overhead = summary.peak_memory_bytes - report.setup.weight_bytes - summary.kv_capacity_bytes
    print(json.dumps([summary.warmup_s + report.requests[0].ttft_ms / 1000, overhead]))


class _Unrecorded(NullSink):
    """The executor's hooks and its sink, which keep only the time of the last step."""

    trace_folder = Path()

    def __init__(self) -> None:
        self.sink = self
        self.report = self.begin = lambda *_: None
        self.cancelled = self.take_profile_request = lambda: 0

    def add_step(self, record: Any) -> float:
        self.duration_s = record.row.time_s
        return 0.0


def print_agreement(one: str, other: str, rows: list[tuple[str, float, float, bool]]) -> bool:
    """Each row is a figure's name, its two values, and whether they agree. Returns if all do."""
    print(f"| Figure | {one} | {other} | Agree |\n|---|---|---|---|")
    for name, first, second, agrees in rows:
        print(f"| {name} | {first:,} | {second:,} | {'yes' if agrees else 'NO'} |")
    return all(agrees for *_, agrees in rows)
