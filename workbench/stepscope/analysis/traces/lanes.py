"""Spreads kernels that overlap on one stream (PDL) over lanes, or Perfetto would drop them.

It runs as a subprocess of `timeline`, and prints the whole trace.
"""

import json
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any

from stepscope.analysis.traces.reading import read_text

RawEvent = dict[str, Any]

DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset")
# Past Linux's largest thread id.
FIRST_LANE_THREAD = 2**22 + 2
# One ends and the next begins within the rounding of the trace's floats.
CLEARANCE_US = 0.002


def spread_over_lanes(events: list[RawEvent]) -> None:
    """Moves each stream's work, with the arrows that point to it, to threads made for it.
    Times stay as they are, and the stream keeps its labels."""
    streams = defaultdict(list)
    for event in events:
        if event.get("ph") == "X" and event.get("cat") in DEVICE_CATEGORIES:
            streams[event["pid"], event["tid"]].append(event)
    threads = count(FIRST_LANE_THREAD)
    moved = {}
    for (gpu, stream), work in streams.items():
        for number, lane in enumerate(_lanes(work), start=1):
            thread, name = next(threads), f"lane {number} of stream {stream}"
            place = {"pid": gpu, "tid": thread, "ts": lane[0]["ts"]}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
            for event in lane:
                moved[gpu, stream, event["ts"]] = event["tid"] = thread
    for event in events:
        if event.get("ph") == "f":
            start = (event.get("pid"), event.get("tid"), event.get("ts"))
            event["tid"] = moved.get(start, event.get("tid"))


def _lanes(work: list[RawEvent]) -> list[list[RawEvent]]:
    lanes: list[list[RawEvent]] = []
    for event in sorted(work, key=lambda event: event["ts"]):
        for lane in lanes:
            if lane[-1]["ts"] + lane[-1]["dur"] + CLEARANCE_US <= event["ts"]:
                lane.append(event)
                break
        else:
            lanes.append([event])
    return lanes


if __name__ == "__main__":
    listed = json.loads(read_text(Path(sys.argv[1])), strict=False)["traceEvents"]
    spread_over_lanes(listed)
    print(json.dumps({"traceEvents": listed}))
