"""The Timeline tab: each request's phases over time, queue lengths and throughput."""

import streamlit as st

from stepscope.analysis.latency.load import queue_lengths, throughput
from stepscope.analysis.latency.timeline import Phase, explain_phase, request_phases
from stepscope.charts.timeline import queues_figure, throughput_figure, timeline_figure
from stepscope.formatting import format_ms
from stepscope.ui.run.view import RunView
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
    st.subheader("Requests", anchor=False)
    first = _first_request(reader.last_request() + 1)
    phases = request_phases(reader, first, first + MAX_ROWS)
    chosen = f"chosen-request-{run_id}"
    if click := chart(timeline_figure(phases), key=f"timeline-{run_id}-{first}", clicks=True):
        st.session_state[chosen] = int(click.y)
    st.caption(
        "Click a request to see why it waited. Drag to zoom; double-click to see all.",
        help=ABOUT_PHASES,
    )
    if selected := [phase for phase in phases if phase.request == st.session_state.get(chosen)]:
        _phase_table(view, selected)

    queues, rates = st.columns(2, gap="large")
    with queues:
        st.subheader("Queue lengths", anchor=False)
        chart(queues_figure(view.read(queue_lengths)), key=f"queues-{run_id}")
        st.caption("Running: in the batch. Paused: short of a block. Waiting: queued or preempted.")
    with rates:
        st.subheader("Throughput", anchor=False)
        chart(throughput_figure(view.read(throughput)), key=f"throughput-{run_id}")
        st.caption("Tokens of each kind, in equal intervals of time. Idle time counts.")


def _first_request(requests: int) -> int:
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
