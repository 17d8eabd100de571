"""The state of each device, and the latest runs."""

import streamlit as st

from stepscope.analysis.naming import model_label, run_title, technique_labels
from stepscope.formatting import format_bytes, format_number, format_time
from stepscope.store import open_store
from stepscope.ui.run.status import busy_device_link, status_badge
from stepscope.ui.widgets.address import page_link
from stepscope.ui.widgets.text import literal
from stepscope.worker.routing import devices_of
from stepscope_storage.catalog.records import RunInfo

RECENT_RUNS = 6


def show_devices() -> None:
    store = open_store()
    workers, running = store.workers.alive(), store.device_holders()
    st.subheader("Devices" if len(workers) > 1 else "Device", anchor=False)
    if not workers:
        st.caption("The worker is starting. A run can be queued already.")
    for worker in workers:
        if not worker.memory_total_bytes:  # a GPU that torch cannot use, and why
            st.warning(literal(worker.description), icon=":material/warning:")
            continue
        busy = any(worker.device in devices_of(run) for run in running)
        state = ":blue-badge[Busy]" if busy else ":green-badge[Idle]"
        st.markdown(f"{state} **{worker.device}** · {literal(worker.description)}")
        loaded = f" {worker.model} is loaded." if worker.model else ""
        free, total = map(format_bytes, (worker.memory_free_bytes, worker.memory_total_bytes))
        st.caption(literal(f"A new run can use {free} of {total}.{loaded}"))
    for run in running:
        busy_device_link(run)
    if waiting := store.queue.waiting():
        st.caption(f"{len(waiting):,} in the queue. A run started here goes ahead of experiments.")


def show_recent_runs() -> None:
    st.subheader("Recent runs", anchor=False)
    runs = open_store().runs(limit=RECENT_RUNS)
    if not runs:
        st.caption("None yet. Press Generate, and every step of the run is recorded.")
    for run in runs:
        link, facts, status = st.columns([5, 5, 1.2], vertical_alignment="center")
        with link:
            page_link("run", literal(run_title(run)), id=run.id)
        facts.caption(literal(" · ".join(_facts(run))))
        with status:
            status_badge(run)


def _facts(run: RunInfo) -> list[str]:
    rate = (run.summary or {}).get("output_tokens_per_s")
    engine = run.kind if run.over_http else f"cache: {run.config['cache']}"
    facts = [format_time(run.created_at), model_label(run.config), engine]
    facts += technique_labels(run.config)
    return [*facts, f"{format_number(rate)} tokens/s"] if rate else facts
