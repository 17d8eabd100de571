"""How fast a simulation runs, and how well it predicts.

python benchmarks/simulation.py speed TRACE
    The 8B shape on the h200 profile, on one core.
python benchmarks/simulation.py profile FILE [SHAPE...]
    Calibrates the shapes of a shipped profile on this GPU.
python benchmarks/simulation.py held-out PROFILE TRACE [SHAPE...]
    Runs the trace on this GPU at several loads, and simulates the same runs.
python benchmarks/simulation.py error PROFILE RUN...
    Simulates runs that the data folder has.
"""

import os
import sys
import time

import harness
import numpy as np

import stepscope
from stepscope import RunConfig
from stepscope.analysis.report import run_report
from stepscope.cli import main
from stepscope.repeats import repeatable_config
from stepscope.store import open_store

FIGURES = [f"{name}_{rank}_ms" for name in ("ttft", "tpot", "e2e") for rank in ("p50", "p99")]
SHAPES = {
    "dense": {"model": "llama-3.1-8b"},
    "experts": {"model": "qwen3-30b-a3b"},
    "windowed": {"model": "gemma-3-4b"},
    "int4": {"model": "llama-3.1-8b", "quantize": "int4"},
    "fp8": {"model": "llama-3.1-8b", "quantize": "fp8"},
}
UNCALIBRATED = {"uncalibrated": {"model": "llama-3.2-1b"}}
# A load is a fraction of the requests a second that the profile predicts for all at once.
HELD_OUT = (
    ("dense", 0.5, {}),
    ("dense", 0.85, {}),
    ("dense", 0.7, {"kv_tokens": 32_768}),
    ("dense", 0.85, {"kv_tokens": 32_768}),
    ("experts", 0.5, {}),
    ("experts", 0.85, {}),
    ("windowed", 0.7, {}),
    ("int4", 0.7, {}),
    ("uncalibrated", 0.7, {}),
)
TRAFFIC_S, SATURATING_REQUESTS = 20, 1000


def speed(trace: str) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    harness.use_scratch_home()
    config = RunConfig(model="llama-3.1-8b", simulate="h200", workload=trace)
    stepscope.run(config.changed(limit=2))
    fleet = {"replicas": 4, "route": "least-loaded", "time_scale": 1 / 4}
    for settings in ({"limit": 200}, {"limit": 2000}, {"limit": 2000, **fleet}):
        began = time.process_time()
        summary = stepscope.run(config.changed(**settings)).summary
        took = time.process_time() - began
        print(
            f"{settings}, {summary.steps:,} steps: {took:.2f} s, "
            f"{summary.duration_s / took:.0f} times as fast as real time"
        )


def profile(output: str, *shapes: str) -> None:
    for shape in shapes or SHAPES:
        flags = [f"--{name}={value}" for name, value in SHAPES[shape].items()]
        if status := main(["calibrate", "--random-weights", "--output", output, *flags]):
            sys.exit(status)


def held_out(profile: str, trace: str, *shapes: str) -> None:
    calibrated, others = [], []
    for shape, load, settings in HELD_OUT:
        if shapes and shape not in shapes:
            continue
        model = (SHAPES | UNCALIBRATED)[shape]
        config = RunConfig(**model, **settings, random_weights=True, workload=trace)
        at_once = config.changed(simulate=profile, limit=SATURATING_REQUESTS, time_scale=0)
        summary = stepscope.run(at_once).summary
        rate = load * summary.requests / summary.duration_s
        name = f"{shape} at {load:.0%}{', small cache' * bool(settings)}"
        real = stepscope.run(config.changed(rate=rate, limit=round(rate * TRAFFIC_S), name=name))
        print(f"{real.id}: {name}, {rate:.3g} requests/s, {real.summary.evictions} preemptions")
        (calibrated if shape in SHAPES else others).append(real.id)
    for run_ids in filter(None, (calibrated, others)):
        error(profile, *run_ids)


def error(profile: str, *run_ids: str) -> None:
    store, errors = open_store(), []
    print(f"| Run | {' | '.join(FIGURES)} | Basis |")
    for run_id in run_ids:
        real, config = run_report(store, run_id), repeatable_config(store, store.run(run_id))
        ours = stepscope.run(config.changed(simulate=profile, name=None, tag=()))
        errors.append([getattr(ours.summary, n) / getattr(real.summary, n) - 1 for n in FIGURES])
        cells = [real.name or run_id, *(f"{each:+.1%}" for each in errors[-1])]
        print(f"| {' | '.join(cells)} | {ours.environment['simulation']['basis']} |")
    print(f"Mean {np.abs(errors).mean():.1%}, worst {np.abs(errors).max():.1%}")


if __name__ == "__main__":
    commands = {"speed": speed, "profile": profile, "held-out": held_out, "error": error}
    commands[sys.argv[1]](*sys.argv[2:])
