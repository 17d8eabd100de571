"""A run's status: what ran it, its progress before the first step, and how it ended."""

from typing import Literal

import streamlit as st

from stepscope.analysis.http.notes import what_it_lacks
from stepscope.analysis.naming import (
    model_label,
    path_label,
    path_note,
    run_title,
    technique_labels,
)
from stepscope.formatting import format_count
from stepscope.store import open_store
from stepscope.ui.widgets.address import page_link
from stepscope.ui.widgets.buttons import confirm_button
from stepscope.ui.widgets.text import literal, show_error
from stepscope.worker.routing import devices_of
from stepscope_storage.catalog.records import RunInfo, Status
from stepscope_storage.errors import StoreError

Colour = Literal["gray", "blue", "green", "orange", "red"]
STATUS_COLOURS: dict[Status, Colour] = {
    "queued": "gray",
    "running": "blue",
    "finished": "green",
    "cancelled": "orange",
    "failed": "red",
}


def run_in_address() -> RunInfo | None:
    """None, with a way on, if the address names no run that there is."""
    try:
        return open_store().run(st.query_params.get("id", ""))
    except StoreError as error:
        show_error(error if "id" in st.query_params else "This address names no run.")
        page_link("history", "See all runs", icon=":material/history:")
        return None


def status_badge(run: RunInfo) -> None:
    st.badge(run.status.capitalize(), color=STATUS_COLOURS[run.status])


def cancel_button(run: RunInfo) -> None:
    if run.config.get("served") and not run.cancel_requested:
        confirm_button(
            "Stop the server",
            ":material/stop_circle:",
            target=run.id,
            answer="Stop it",
            consequence="Requests in flight are cut off, and the page cannot start it again.",
            act=lambda: open_store().queue.cancel(run.id),
        )
        return
    st.button(
        "Cancel",
        f"cancel-{run.id}",
        icon=":material/stop_circle:",
        disabled=run.cancel_requested,
        on_click=open_store().queue.cancel,
        args=[run.id],
    )


def run_facts(run: RunInfo) -> None:
    facts = [model_label(run.config), _cache_label(run), *technique_labels(run.config)]
    if run.setup:
        facts += [run.setup.dtype, path_label(run.setup)]
    hardware = run.environment.get("device_name")
    lead = f"**{literal(str(hardware))}** · " if hardware else ""
    with st.container(horizontal=True, vertical_alignment="center", key="run-status"):
        status_badge(run)
        st.caption(lead + literal(" · ".join([*facts, f"run {run.id}"])))


def _cache_label(run: RunInfo) -> str:
    if run.over_http:
        return run.kind
    cache = run.config["cache"]
    if cache == "none":
        return "no cache"
    if run.setup and not run.setup.kv_bytes_per_token:
        return "state only"
    return "dynamic (paged) cache" if cache == "dynamic" else f"{cache} cache"


def run_path_note(run: RunInfo) -> None:
    if note := path_note(run.setup, run.environment) if run.setup else what_it_lacks(run):
        st.caption(f":material/info: {literal(note)}")


def run_progress(run: RunInfo) -> None:
    """Show the run's position in the queue or its loading stage, before its first step."""
    with st.container(border=True):
        if run.status == "queued":
            _queue_position(run)
            return
        ready = "waiting for a request" if run.config.get("served") else "computing the first step"
        stage = ready if run.setup else run.stage or "starting"
        stage = "cancelling" if run.cancel_requested else stage
        label = literal(stage[0].upper() + stage[1:])
        if run.fraction is None:
            st.markdown(f":shimmer[{label}…]")
        else:
            st.progress(min(run.fraction, 1.0), f"{label}: {run.fraction:.0%}")
        if url := run.environment.get("api_url"):
            st.caption("Give an OpenAI client this base URL:")
            st.code(url, language=None)


def _queue_position(run: RunInfo) -> None:
    store = open_store()
    waiting = store.queue.waiting()
    position = waiting.index(run.id) + 1 if run.id in waiting else 1
    st.markdown(f":shimmer[{'Next' if position == 1 else f'Number {position:,}'} in the queue…]")
    if not store.workers.alive():
        st.caption("The worker is starting.")
    for job in store.device_holders():
        busy_device_link(job)


def busy_device_link(run: RunInfo) -> None:
    devices = devices_of(run)
    busy = f"{', '.join(devices)} {'are' if devices[1:] else 'is'} busy"
    label = literal(f"{busy} with: {run_title(run)}")
    page_link(page_of(run), label, icon=":material/hourglass_top:", id=run.id)


def page_of(job: RunInfo) -> str:
    """The path of the page that shows this job, which may be a training or a scoring."""
    if open_store().scorings.find(job.id):
        return "compare"
    return "medusa" if open_store().trainings.find(job.id) else "run"


def rejections(run: RunInfo) -> None:
    """Before the first step, when there is no Outputs tab to list them."""
    ends = open_store().reader(run.id).request_ends() if run.setup else {}
    if errors := [end.error for end in ends.values() if end.error]:
        show_error(f"Rejected {format_count(len(errors), 'request')}. The latest: {errors[-1]}")


def run_outcome(run: RunInfo) -> None:
    if run.error:
        show_error(run.error)
    elif run.config.get("served") and run.setup and not (run.summary or {}).get("steps"):
        st.info("This server answered no request.")
    elif run.status == "cancelled" and run.over_http and not run.began:
        st.info("This run was cancelled before its first request.")
    elif run.status == "cancelled" and not (run.over_http or (run.summary or {}).get("steps")):
        st.info("This run was cancelled before its first step.")
