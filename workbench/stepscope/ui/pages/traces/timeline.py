"""A trace's timeline: the Perfetto UI in a frame."""

import json
from pathlib import Path
from urllib.parse import quote

import streamlit as st

from stepscope.analysis.traces.library import key_of
from stepscope.analysis.traces.records import Step, TraceSummary
from stepscope.ui.widgets.static_files import component

HEIGHT = 760
STARTUP_COMMANDS = [{"id": "dev.perfetto.ExpandTracksByRegex", "args": [".*"]}]
_mount = component("timeline", "timeline")


def timeline(path: Path, trace: TraceSummary, step: Step | None) -> None:
    """Show Perfetto. It stays loaded while the script reruns, and zooms when `step` changes."""
    first, last = (step, step) if step else (trace.steps[0], trace.steps[-1])
    commands = quote(json.dumps(STARTUP_COMMANDS))
    _mount(
        key="timeline",
        data={
            "frame": f"/perfetto/frame#!/viewer?mode=embedded&startupCommands={commands}",
            "trace": f"/perfetto/trace/{quote(key_of(path))}",
            "title": path.name,
            "seconds": [first.start_us / 1e6, last.end_us / 1e6],
            "height": HEIGHT,
        },
    )
    st.caption("Click the timeline, then zoom with W and S and pan with A and D.")
