"""A trace as Perfetto should see it: its GPUs named, and counters added as tracks."""

import json
import subprocess
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from stepscope.analysis.traces import lanes
from stepscope.analysis.traces.reading import BARE_LIST, CHUNK_BYTES, NAMED_LIST, unpacked_chunks
from stepscope.analysis.traces.records import TraceSummary
from stepscope_storage.run_file.reader import RunReader

# Just past Linux's largest process id.
COUNTERS_PROCESS = 2**22 + 1
KV_TRACKS = {
    "kv_allocated_tokens": "KV allocated",
    "kv_filled_tokens": "KV filled",
    "kv_cached_tokens": "KV cached",
}


def timeline_chunks(path: Path, trace: TraceSummary, reader: RunReader | None) -> Iterator[bytes]:
    """The file's JSON, with our events put at the head of its list."""
    added = [*_names(trace), *_memory_counters(trace)]
    if reader:
        added += _cache_counters(trace, reader)
    overlap = any(row.exclusive_us < row.device_time_us for row in trace.kernels)
    chunks = _chunks_in_lanes(path) if overlap else unpacked_chunks(path)
    if not (head := next(chunks, b"")):  # there was no memory for lanes
        chunks = unpacked_chunks(path)
        head = next(chunks)
    opening = BARE_LIST.match(head) or NAMED_LIST.search(head)
    assert opening, "the trace has been read"
    inside = opening.end()
    yield head[:inside].removeprefix(BOM_UTF8).lstrip()
    yield "".join(f"{json.dumps(event)}," for event in added).encode()
    yield head[inside:]
    yield from chunks


def _chunks_in_lanes(path: Path) -> Iterator[bytes]:
    """Runs `lanes` in a subprocess, since parsing a whole trace takes many times its size."""
    command = [sys.executable, "-P", "-m", lanes.__name__, str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield from iter(partial(process.stdout.read, CHUNK_BYTES), b"")
        finally:
            process.kill()  # the browser may have left


def _names(trace: TraceSummary) -> Iterator[dict[str, Any]]:
    """Names for the GPUs, which the profiler calls "python". Perfetto keeps the latest name."""
    metadata = {"ph": "M", "tid": 0, "ts": trace.steps[-1].end_us}
    names = {int(index): f"GPU: {name}" for index, name in trace.gpus.items() if index.isdecimal()}
    for process, name in (names | {COUNTERS_PROCESS: "Counters"}).items():
        yield metadata | {"name": "process_name", "pid": process, "args": {"name": name}}


def _memory_counters(trace: TraceSummary) -> Iterator[dict[str, Any]]:
    for curve in trace.memory:
        for time_us, allocated in zip(curve.time_us, curve.allocated_bytes, strict=True):
            yield _counter(f"{curve.device} memory", time_us, bytes=allocated)


def _cache_counters(trace: TraceSummary, reader: RunReader) -> Iterator[dict[str, Any]]:
    setup = reader.setup()
    kv_tracks = {} if setup and not setup.kv_bytes_per_token else KV_TRACKS
    for step in trace.steps:
        if row := reader.step(step.number):
            for column, track in kv_tracks.items():
                yield _counter(track, step.start_us, tokens=getattr(row, column))
            if row.state_slots_used:
                yield _counter("State held", step.start_us, slots=row.state_slots_used)


def _counter(name: str, time_us: float, **values: int) -> dict[str, Any]:
    return {"ph": "C", "name": name, "pid": COUNTERS_PROCESS, "ts": time_us, "args": values}
