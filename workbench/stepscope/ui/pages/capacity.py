"""The Capacity page: starting a search, and what one has found."""

import threading
import time
from contextlib import suppress
from functools import partial

import streamlit as st

from stepscope.analysis.naming import model_label
from stepscope.charts.capacity import capacity_figure
from stepscope.config import RunConfig
from stepscope.config.simulation import SHIPPED_PROFILES
from stepscope.errors import InputError, RunError
from stepscope.experiments.capacity.result import Capacity, capacity_of, curve_rows, runs_of
from stepscope.experiments.capacity.search import TAG, Search
from stepscope.formatting import format_time
from stepscope.store import open_store
from stepscope.ui.widgets.address import page_link, start_and_open
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.form.draft import open_draft
from stepscope.ui.widgets.form.fields import submit_button
from stepscope.ui.widgets.form.settings import run_form
from stepscope.ui.widgets.refresh import renew_page
from stepscope.ui.widgets.tables import show_table
from stepscope.ui.widgets.text import input_errors_shown, literal, show_error
from stepscope.worker.submit import submit
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError

POLL_S, REFRESH_S, LISTED_SEARCHES = 0.2, 1, 10
EXAMPLE = RunConfig(
    model="llama-3.1-8b",
    random_weights=True,
    simulate=SHIPPED_PROFILES[0],
    workload="synthetic:requests=1000,input=200-2000,output=50-400",
    slo=("ttft_p99<500ms", "tpot_p99<25ms"),
)


def capacity_page() -> None:
    st.title("Capacity", anchor=False)
    if search_id := st.query_params.get("id"):
        _search(search_id)
        return
    st.caption(
        "Find the highest request rate that meets the SLOs. Empty `simulate` to measure this "
        "machine. **Same requests** is an example: 1,000 prompts of 200 to 2,000 tokens, with "
        "answers of 50 to 400."
    )
    with st.container(border=True):
        draft = open_draft("capacity")
        values = run_form(draft, EXAMPLE, unfolded=("slo", "simulate"))
        submit_button(draft, "Search")
        with draft.submission() as submitted:
            if submitted:
                begin = partial(_start, Search(RunConfig.parse(values)))
                start_and_open("capacity", draft.spending(begin))
    _earlier_searches()


def simulation_button() -> None:
    """For the first screen."""
    if st.button(
        f"Watch a simulated {SHIPPED_PROFILES[0].upper()}",
        icon=":material/science:",
        help="Llama-3.1-8B serves 1,000 requests that arrive in bursts, 12 a second. It needs no "
        "GPU and no download: the real scheduler runs on measured step times.",
    ):
        with input_errors_shown():
            start_and_open("run", partial(submit, EXAMPLE.changed(rate=12, burstiness=0.1)))


def _start(search: Search) -> str:
    """A thread queues one run after another, so that the search outlives its tab."""

    def work() -> None:
        with suppress(RunError, InputError, StoreError):  # the page shows how its last run ended
            search.run(_queue_and_wait)

    threading.Thread(target=work, name=TAG + search.id, daemon=True).start()
    return search.id


def _queue_and_wait(config: RunConfig) -> RunInfo:
    store, run_id = open_store(), submit(config)
    while not (run := store.run(run_id)).ended:
        time.sleep(POLL_S)
    return run


def _state(search_id: str) -> tuple[list[RunInfo], bool]:
    """Its runs, newest first, and whether it goes on."""
    in_thread = any(thread.name == TAG + search_id for thread in threading.enumerate())
    runs = runs_of(open_store(), search_id)
    return runs, in_thread or not all(run.ended for run in runs)


def _search(search_id: str) -> None:
    runs, live = _state(search_id)
    if not (runs or live):
        raise InputError(f"There is no capacity search {search_id}. Its runs may be deleted.")
    with st.container(key="capacity-progress"):
        if live:
            _progress(search_id, ended=sum(run.ended for run in runs))
        elif runs[0].status != "finished":
            show_error(runs[0].error or "The search was cancelled.")
    if runs:
        st.caption(literal(_subject(runs[0])))
    with st.container(horizontal=True):
        target = st.number_input("Target rate, requests/s", 0.0, value=None, width=220)
        price = st.number_input("Price of a GPU-hour", 0.0, value=None, width=220)
    capacity = _cached_capacity([(run.id, run.status) for run in runs], runs)
    if not capacity.trials:
        return
    with st.container(border=True, gap="xsmall", key="capacity"):
        answer, *details = capacity.sentences(target, price)
        st.markdown(f"**{'So far: ' * live}{literal(answer)}**")
        for sentence in details:
            st.markdown(literal(sentence))
        for label, trial in (
            ("highest rate that met them", capacity.best),
            ("lowest that missed", capacity.missed),
        ):
            if trial:
                page_link(
                    "run",
                    f"Open the run at the {label}",
                    icon=":material/monitoring:",
                    id=trial.run.id,
                )
    figure_column, table_column = st.columns(2, gap="medium")
    with figure_column:
        chart(capacity_figure(capacity), key=f"capacity-{search_id}")
    with table_column:
        show_table(curve_rows(capacity))


@st.cache_resource(max_entries=8, show_spinner="Reading the latencies…")
def _cached_capacity(identity: object, _runs: list[RunInfo]) -> Capacity:
    return capacity_of(open_store(), _runs)


@st.fragment(run_every=REFRESH_S)
def _progress(search_id: str, ended: int) -> None:
    runs, live = _state(search_id)
    if not live or sum(run.ended for run in runs) != ended:
        renew_page()
    with st.container(horizontal=True, vertical_alignment="center"):
        st.markdown(f":shimmer[Searching, in run {ended + 1} of about 7…]")
        if st.button("Cancel", icon=":material/stop_circle:"):
            open_store().queue.cancel(*(run.id for run in runs))


def _subject(run: RunInfo) -> str:
    slos = ", ".join(run.config.get("slo", ()))
    return f"{model_label(run.config)} · {slos} · {format_time(run.created_at)}"


def _earlier_searches() -> None:
    latest: dict[str, RunInfo] = {}
    for run in open_store().runs():
        for tag in filter(lambda tag: tag.startswith(TAG), run.tags):
            latest.setdefault(tag.removeprefix(TAG), run)
    if latest:
        st.subheader("Earlier searches", anchor=False)
    for search_id, run in list(latest.items())[:LISTED_SEARCHES]:
        page_link("capacity", literal(_subject(run)), id=search_id)
