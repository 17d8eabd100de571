"""How long `stepscope trace` takes on a trace that it has not seen, and how much memory.

    python benchmarks/traces.py [FILE ...]

With no file, it makes gzipped traces of 20 and 200 MB unpacked, shaped like an eager model's
on a GPU. The time is the whole command's, Python's start included.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

# Megabytes unpacked: the limits in seconds and in gigabytes of memory.
TARGETS = {20: (5, 3), 200: (60, 3)}
KERNELS_A_STEP = 1600
EPOCH_US = 7_336_792_089_207.629
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
HOST, GPU = {"pid": 993, "tid": 993}, {"pid": 0, "tid": 7}


def events_of_kernel(index: int) -> Iterator[dict[str, Any]]:
    """Three nested operators, two allocations, a launch, its kernel and the arrow between them."""
    start = round(EPOCH_US + 40 * index, 3)

    def event(category: str, name: str, offset: int, **fields: Any) -> dict[str, Any]:
        return {"ph": "X", "cat": category, "name": name, **HOST, "ts": start + offset, **fields}

    if index % KERNELS_A_STEP == 0:
        name = f"ProfilerStep#{index // KERNELS_A_STEP}"
        yield event("user_annotation", name, 0, dur=40 * KERNELS_A_STEP - 1, args={})
    for depth, name in enumerate(["aten::linear", "aten::matmul", "aten::mm"], start=1):
        link = {"External id": 3 * index + depth}
        inputs = {
            "Concrete Inputs": ["", ""],
            "Input type": ["c10::BFloat16"] * 2,
            "Input Strides": [[1024, 1], [1, 1024]],
            "Input Dims": [[1 + index % 50, 1024], [1024, 3072]],
        }
        yield event("cpu_op", name, depth, dur=35.125 - 2 * depth, args=link | inputs)
    for offset in (5, 30):
        memory = {"Total Reserved": 2**31, "Total Allocated": 2**30 + index % 999 * offset}
        memory |= {"Bytes": 1024, "Device Id": 0, "Device Type": 1, "Addr": 2**47 + index}
        yield event("cpu_instant_event", "[memory]", offset, ph="i", s="t", args=memory)
    link["correlation"] = index + 1
    name = f"void at::native::elementwise_kernel<{index % 60}, {'MulFunctor<float>, ' * 15}>(int)"
    launch = {"grid": [8, 1, 1], "block": [128, 1, 1], "registers per thread": 22, "stream": 7}
    yield event("cuda_runtime", "cudaLaunchKernel", 10, dur=5.5, args=link)
    yield event("kernel", name, 20, dur=2.336, **GPU, args=link | launch)
    yield event("ac2g", "ac2g", 10, ph="s", id=index + 1)
    yield event("ac2g", "ac2g", 20, ph="f", id=index + 1, **GPU)


def make_trace(path: Path, megabytes: int) -> None:
    with gzip.open(path, "wt", compresslevel=1) as file:
        written = file.write('{"schemaVersion": 1, "traceEvents": [\n')
        for index in count():
            events = ",\n".join(map(json.dumps, events_of_kernel(index)))
            written += file.write(f",\n{events}" if index else events)
            if written >= megabytes * 10**6:
                break
        file.write("]}")


def measure(path: Path) -> tuple[float, float]:
    """Prints and returns the seconds and the peak gigabytes."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "stepscope", "trace", str(path), "--json"]
        start = time.perf_counter()
        process = subprocess.Popen(
            command, env=os.environ | {"STEPSCOPE_HOME": home}, stdout=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            sys.exit(f"stepscope trace failed on {path}")
        output.seek(0)
        kernels = json.load(output)["kernel_count"]
    gigabytes = usage.ru_maxrss * MAXRSS_UNIT / 10**9
    print(
        f"{path.name}: {kernels:,} kernels in {seconds:.1f} s "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of CPU), {gigabytes:.2f} GB at the peak"
    )
    return seconds, gigabytes


def main() -> int:
    parser = argparse.ArgumentParser(description="Time `stepscope trace`.")
    parser.add_argument("files", nargs="*", type=Path)
    if files := parser.parse_args().files:
        for path in files:
            measure(path)
        return 0
    missed = 0
    for megabytes, (max_seconds, max_gigabytes) in TARGETS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{megabytes}MB.json.gz"
            make_trace(path, megabytes)
            seconds, gigabytes = measure(path)
        met = seconds < max_seconds and gigabytes < max_gigabytes
        print(f"  under {max_seconds} s and {max_gigabytes} GB: {'met' if met else 'MISSED'}")
        missed += not met
    return missed


if __name__ == "__main__":
    sys.exit(main())
