"""The Step tab: one step's times, cause and requests, beside the run's slowest steps."""

from collections.abc import Sequence

import pandas as pd
import streamlit as st

from stepscope.analysis.causes.baseline import Baseline
from stepscope.analysis.causes.explanations import step_causes
from stepscope.analysis.causes.step_details import Participant, changes, participants
from stepscope.analysis.latency.waits import waiters
from stepscope.analysis.memory.account import bandwidth_utilization, bytes_moved
from stepscope.analysis.speculation import ACCEPTANCE_WITHHELD, withholds_acceptance
from stepscope.formatting import format_bytes, format_ms, format_percent
from stepscope.ui.run.scrubber import scrubber, show_step
from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.address import page_link
from stepscope.ui.widgets.readouts import Readout, readout_row
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import RunSetup, StepRow

SLOWEST_LISTED = 8


def step_panel(view: RunView) -> None:
    reader = view.reader
    slowest = view.read(RunReader.slowest_steps, SLOWEST_LISTED)
    row = scrubber(view, "inspector", "Slowest step", lambda: int(slowest["step"].iloc[0]))
    baseline = view.read(Baseline.of)
    steps = pd.concat([reader.steps_at([row.step]), slowest], ignore_index=True)
    cause, *causes = step_causes(reader, steps, baseline)
    ran = participants(reader, row.step)

    inspector, aside = st.columns([7, 3], gap="large")
    with inspector, st.container(key="inspector"):
        st.subheader(f"Step {row.step:,} took {format_ms(row.step_ms)}", anchor=False)
        st.info(f"{cause[0].upper()}{cause[1:]}.")
        if row.profiled:
            page_link("trace", "Open its trace", run=view.run.id, step=row.step)
        _times(view.setup, row, baseline, len(ran))
        if view.config.speculate:
            _drafts(view, row)
        _requests(view, row, ran)
    with aside, st.container(key="slowest-steps", gap="xsmall"):
        st.subheader("Slowest steps", anchor=False)
        for step, ms, why in zip(slowest["step"].tolist(), slowest["step_ms"], causes, strict=True):
            colour = "orange" if step == row.step else "primary"
            label = f":{colour}[**Step {step:,}**] · {format_ms(ms)}"
            with st.container(gap=None):
                st.button(
                    label, key=f"slowest-{step}", type="tertiary", on_click=show_step, args=[step]
                )
                st.caption(why)


def _times(setup: RunSetup, row: StepRow, baseline: Baseline, requests: int) -> None:
    moved = format_bytes(bytes_moved(setup, row.kv_read_tokens, requests))
    what = "weights and cache" if setup.kv_bytes_per_token else "weights"
    what += ", with state read and written" if setup.state_bytes_per_slot else ""
    bandwidth = f"{format_bytes(setup.bandwidth_bytes_per_s)}/s"
    readouts = [
        Readout(
            "Step time",
            format_ms(row.step_ms),
            "Wall time. The baseline is the median of this run's steps that only decoded.",
            f"baseline decode: {format_ms(baseline.step_ms)}",
        ),
        Readout(
            "Device time",
            format_ms(row.device_ms),
            "The forward pass and sampling. A GPU may begin them while the host is still "
            "finishing the step before, and then they can outlast this step's wall time.",
            "began in the step before"
            if row.device_ms > row.step_ms
            else f"{format_percent(row.device_ms / row.step_ms)} of the step",
        ),
        Readout(
            "Host CPU time",
            format_ms(row.host_cpu_ms),
            "CPU time of the engine's thread. On a CPU it includes the forward pass.",
            f"{format_percent(row.host_cpu_ms / row.step_ms)} of the step",
        ),
        Readout(
            "Bandwidth ceiling",
            format_percent(bandwidth_utilization(setup, row, requests)),
            f"The step had to move {moved} of {what}, and the memory was measured "
            f"at {bandwidth}. At 100% it did nothing but wait for memory. Prefill is far lower, "
            "since arithmetic limits it.",
            f"{moved} at {bandwidth}",
        ),
    ]
    readout_row(readouts)


def _drafts(view: RunView, row: StepRow) -> None:
    times = view.reader.draft_times_at([row.step])["draft_ms"]
    if times.empty:
        st.caption("Speculation was off in this step.")
        return
    withheld = withholds_acceptance(view.run)
    readouts = [
        Readout("Drafted tokens", f"{row.drafted_tokens:,}", "Guesses that this step checked."),
        Readout(
            "Accepted tokens",
            "withheld" if withheld else f"{row.accepted_tokens:,}",
            ACCEPTANCE_WITHHELD if withheld else "Drafts that became output.",
        ),
        Readout("Drafting time", format_ms(times[0]), "It is not in the device time."),
    ]
    readout_row(readouts)


def _requests(view: RunView, row: StepRow, ran: list[Participant]) -> None:
    held = "Tokens in the cache" if view.setup.kv_bytes_per_token else "Tokens in its state"
    if view.setup.has_windows:  # which keep only the last of them
        held = "Tokens of context"
    columns = ["Request", "Doing", "Tokens computed", held]
    if row.drafted_tokens:
        columns += ["Drafts"] if withholds_acceptance(view.run) else ["Drafts", "Accepted"]
    running = [each[: len(columns)] for each in ran]
    _table("Who ran", running, columns)
    _table("What changed", changes(view.reader, row.step), ["Request", "Event"])
    waiting = [(*waiter[:-1], format_ms(waiter.waited_ms)) for waiter in waiters(view.reader, row)]
    _table("Who waited", waiting, ["Request", "Why", "State", "For"])


def _table(title: str, rows: Sequence[Sequence[object]], columns: list[str]) -> None:
    st.markdown(f"**{title}** :gray[({f'{len(rows):,}' if rows else 'none'})]")
    if rows:
        st.dataframe(
            pd.DataFrame(rows, columns=columns),
            hide_index=True,
            column_config={
                "Request": st.column_config.NumberColumn(width=80, alignment="left", pinned=True)
            },
            key=title,
        )
