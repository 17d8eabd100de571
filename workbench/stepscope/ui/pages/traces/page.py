"""The Traces page: one trace from its summary down to its timeline, or two side by side."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import streamlit as st

from stepscope.analysis.traces.difference import SAME_WITHIN, difference
from stepscope.analysis.traces.headline import (
    STEP_NOTES,
    batch_label,
    busy_label,
    device_label,
    headline,
)
from stepscope.analysis.traces.library import key_of, remove_upload, run_of, upload_label
from stepscope.analysis.traces.records import Step, Tables, TraceSummary
from stepscope.charts.traces import mean_steps_figure, memory_figure, steps_figure
from stepscope.formatting import format_bytes, format_count, format_ms, format_percent
from stepscope.ui.pages.traces import picker
from stepscope.ui.pages.traces.tables import (
    changes_table,
    kernels_table,
    kinds_table,
    operators_table,
)
from stepscope.ui.pages.traces.timeline import timeline
from stepscope.ui.widgets.address import choose, chosen, open_page, page_link
from stepscope.ui.widgets.bindings import address_tabs, bind
from stepscope.ui.widgets.buttons import delete_button, download_button
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.readouts import Readout, readout_row
from stepscope.ui.widgets.text import literal

OVERHEAD_NOTE = "The profiler slows the host, so steps can be longer here than without it."
ABOUT_HOST_TIMES = (
    "In the mean step: planning it, launching its two parts, and waiting for its tokens."
)
ABOUT_MEMORY = "Allocated: bytes in tensors. Reserved: those that the allocator holds for them."


def trace_page() -> None:
    st.title("Traces", anchor=False)
    first, second = picker.choose_traces()
    if first is None:
        st.info(
            "A trace shows the kernels and operators behind each step. Upload one, or open a "
            "run, pick a step and use its **Profile** tab."
        )
        return
    trace = picker.summary_when_ready(first)
    other = picker.summary_when_ready(second) if second and trace else None
    if trace and second and other:
        _side_by_side((first, trace), (second, other))
    elif trace and not second:
        _one_trace(first, trace)


def _one_trace(path: Path, trace: TraceSummary) -> None:
    step = trace.step(chosen("step"))
    shown = trace.only(step) if step else trace
    if step is None and (asked := chosen("step")) is not None:
        st.info(f"Step {asked:,} is not in this trace, so all of its steps are shown.")
    st.header(literal(headline(shown)), anchor=False)
    st.caption(literal(f"{device_label(trace)}. {STEP_NOTES[trace.step_source]} {OVERHEAD_NOTE}"))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        _step_choice(path, trace, step)
        st.space("stretch")
        _actions(path, step)
    _readouts(shown)
    chart_column, table_column = st.columns([3, 2], gap="large")
    with chart_column:
        if click := chart(steps_figure(trace, step), key="trace_steps", clicks=True):
            choose("step", int(click.x))
            st.rerun()
    with table_column:
        kinds_table(shown.kinds_us, trace.on_gpu)
        _batches(shown.steps)
        _host_times(shown.steps)
    _details(path, trace, step)


def _step_choice(path: Path, trace: TraceSummary, step: Step | None) -> None:
    numbers = {"All steps": None} | {_step_label(step): step.number for step in trace.steps}

    def open_step(label: str) -> None:
        if numbers[label] is None and "file" not in st.query_params:
            open_page("trace", file=key_of(path))  # the step chose this one among a run's traces
        choose("step", numbers[label])

    shown = _step_label(step) if step else "All steps"
    labels, options = list(numbers), bind("trace-step", shown, open_step).options
    width = 380 if trace.steps[0].batch else 220
    st.selectbox("Step", labels, labels.index(shown), width=width, **options)


def _step_label(step: Step) -> str:
    return f"Step {step.number}" + (f": {batch_label(step.batch)}" if step.batch else "")


def _actions(path: Path, step: Step | None) -> None:
    if run_id := run_of(path):
        if st.button("Open the run", icon=":material/arrow_back:"):
            open_page("run", id=run_id, step=step.number if step else None)
    else:
        delete_button(
            "Delete this upload",
            target=path.parent.name,
            consequence=f"{upload_label(path)} will be removed from the data folder.",
            act=partial(remove_upload, path),
            then_open="trace",
        )
    download_button("Download", path.name, path.read_bytes)


def _readouts(shown: TraceSummary) -> None:
    several = len(shown.steps) > 1
    scope = " in all" if several else ""
    busy = "a kernel or a copy runs" if shown.on_gpu else f"the CPU is {busy_label(shown)}"
    readouts = [
        Readout(
            "Mean step time" if several else "Step time",
            format_ms(shown.step_us / 1000),
            "From the end of the step before to the end of this one's work, under the profiler.",
        ),
        Readout(
            "GPU busy" if shown.on_gpu else busy_label(shown).capitalize(),
            format_percent(shown.busy),
            f"The fraction of step time in which {busy}.",
        ),
    ]
    if shown.on_gpu:
        readouts += [
            Readout(
                f"Kernels{scope}",
                f"{shown.kernel_count:,}",
                "Kernels that ran. One launch of a CUDA graph starts many.",
            ),
            Readout(
                f"Kernel durations{scope}",
                format_ms(shown.kernel_time_us / 1000),
                "Their sum, which counts twice where two kernels overlap.",
            ),
        ]
    calls = f"{shown.operator_calls:,}", "Calls of PyTorch's operators, nested ones included."
    readout_row([*readouts, Readout(f"Operator calls{scope}", *calls)], key="trace-figures")


def _batches(steps: list[Step]) -> None:
    counts = Counter(batch_label(step.batch) for step in steps if step.batch)
    if counts:
        ((label, count),) = counts.most_common(1)
        scope = f" in {count:,} of {len(steps):,} steps" if len(steps) > 1 else ""
        st.caption(literal(f"Batch{scope}: {label}."))


def _host_times(steps: list[Step]) -> None:
    parts = dict.fromkeys(part for step in steps for part in step.host_parts_us)
    times = {part: fmean(step.host_parts_us.get(part, 0) for step in steps) for part in parts}
    if times:
        listed = ", ".join(f"{part} {format_ms(time / 1000)}" for part, time in times.items())
        st.caption(f"On the host: {listed}.", help=ABOUT_HOST_TIMES)


def _details(path: Path, trace: TraceSummary, step: Step | None) -> None:
    tables: Tables = step or trace
    panels: dict[str, Callable[[], None]] = {
        "Kernels": lambda: kernels_table(tables.kernels),
        "Operators": lambda: _operators(tables, trace.on_gpu),
        "Timeline": lambda: timeline(path, trace, step),
        "Memory": lambda: _memory(trace, step),
    }
    if not trace.on_gpu:
        del panels["Kernels"]
    name, tab = address_tabs(list(panels))
    with tab:
        panels[name]()


def _operators(tables: Tables, on_gpu: bool) -> None:
    by_shape = st.toggle("Split by input shapes")
    operators_table(tables.operators_by_shape if by_shape else tables.operators, on_gpu)
    note = "A time leaves out the operators that this one calls; a total includes them."
    if on_gpu:
        note += " Kernels of CUDA or HIP graphs and direct Triton launches belong to no operator."
    st.caption(note)


def _memory(trace: TraceSummary, step: Step | None) -> None:
    if not trace.memory:
        st.info(
            "The trace has no memory events: its steps allocated nothing, or it was made "
            "without `profile_memory=True`."
        )
    for index, curve in enumerate(trace.memory):
        since = ", counting from the start of profiling" if curve.device == "CPU" else ""
        peak = format_bytes(curve.peak_bytes)
        st.caption(literal(f"{curve.device} tensors peak at {peak}{since}."), help=ABOUT_MEMORY)
        chart(memory_figure(curve, trace.steps, step), key=f"trace_memory_{index}")


def _side_by_side(first: tuple[Path, TraceSummary], second: tuple[Path, TraceSummary]) -> None:
    changes = difference(first[1], second[1])
    st.header(literal(changes.headline), anchor=False)
    for warning in changes.warnings:
        st.warning(literal(warning))
    sides = {"First": first, "Second": second}
    for column, (which, (path, trace)) in zip(st.columns(2), sides.items(), strict=True):
        with column.container(border=True, height="stretch"):
            st.markdown(f"**{which}** · {literal(picker.trace_label(path))}")
            st.markdown(literal(headline(trace)))
            page_link("trace", "Open it alone", file=key_of(path))
            st.caption(literal(f"{format_count(len(trace.steps), 'step')}, {device_label(trace)}"))
    chart(mean_steps_figure(first[1], second[1]), key="trace_means")
    tables = {
        "Kernels": ("Kernel", changes.kernels),
        "Operators on the GPU": ("Operator", changes.operators_on_device),
        "Operators on the host": ("Operator", changes.operators_on_host),
    }
    tables = {title: table for title, table in tables.items() if table[1]}
    for tab, (subject, rows) in zip(st.tabs(list(tables)), tables.values(), strict=True):
        with tab:
            changes_table(rows, subject)
    st.caption(f"Figures are for the mean step. A time within {SAME_WITHIN:.0%} is the same.")
