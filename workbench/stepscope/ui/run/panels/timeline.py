"""The Timeline tab: each request's phases over time, and throughput."""

import streamlit as st

from stepscope.analysis.latency.load import throughput
from stepscope.analysis.latency.timeline import Phase, explain_phase, request_phases
from stepscope.charts.run.timeline import throughput_figure, timeline_figure
from stepscope.formatting import format_ms
from stepscope.ui.run.scrubber import request_field
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.address import choose
from stepscope.ui.widgets.chart import chart

MAX_ROWS = 2000
MAX_LISTED_PHASES = 30
ABOUT_PHASES = """\
- **queued**: from its arrival until it is admitted.
- **prefill**: from then until its first token.
- **decode**: from its first token to its last.
- **paused**: it keeps its blocks, and waits for one more.
- **evicted** (preempted): it lost its blocks, and waits to be admitted again.
- **recompute**: from that admission until its next token.
"""


def timeline_panel(view: RunView) -> None:
    reader, run_id = view.reader, view.run.id
    requests, phases_of_one = st.columns([3, 2], gap="large")
    with requests:
        st.subheader("Requests", anchor=False)
        first = first_request(reader.last_request() + 1)
        figure = timeline_figure(request_phases(reader, first, first + MAX_ROWS))
        if click := chart(figure, key=f"timeline-{run_id}-{first}", clicks=True):
            choose("request", int(click.y))
        st.caption(
            "Click a request to see why it waited. Drag to zoom; double-click to see all.",
            help=ABOUT_PHASES,
        )
    with phases_of_one:
        request = request_field("timeline")
        if phases := request_phases(reader, request, request + 1):
            _phase_table(view, phases)
        else:
            st.caption(f"Request {request:,} has not run.")
    st.subheader("Throughput", anchor=False)
    chart(throughput_figure(view.read(throughput)), key=f"throughput-{run_id}")
    st.caption("Tokens of each kind, in equal intervals of time. Idle time counts.")


def first_request(requests: int) -> int:
    if requests <= MAX_ROWS:
        return 0
    return st.selectbox(
        "Requests shown",
        range(0, requests, MAX_ROWS),
        format_func=lambda first: f"{first:,} to {first + MAX_ROWS - 1:,}",
        key="timeline-first",
        width=220,
    )


def _phase_table(view: RunView, phases: list[Phase]) -> None:
    lines = [
        f"| {phase.name} | {format_ms(1000 * phase.start_s)} | {phase.first_step:,} "
        f"| {format_ms(phase.ms)} | {explain_phase(view.reader, phase)} |"
        for phase in phases[:MAX_LISTED_PHASES]
    ]
    header = f"| Request {phases[0].request} | From | Step | Lasted | What happened |"
    with st.container(key="request-phases"):
        st.markdown("\n".join([header, "|-|-:|-:|-:|-|", *lines]))
        if len(phases) > MAX_LISTED_PHASES:
            st.caption(f"The first {MAX_LISTED_PHASES} of its {len(phases):,} phases.")
