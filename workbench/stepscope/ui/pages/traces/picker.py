"""Picking traces from the URL, a list or an upload, and waiting for their summaries."""

from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import streamlit as st

from stepscope.analysis.naming import run_title, window_text
from stepscope.analysis.traces import library
from stepscope.analysis.traces.background import Parse
from stepscope.analysis.traces.cache import read_summary, summary_path
from stepscope.analysis.traces.reading import LIMIT_TEXT, MAX_TRACE_BYTES
from stepscope.analysis.traces.records import TraceSummary
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.ui.widgets.address import chosen, open_page, redirect
from stepscope.ui.widgets.bindings import bind
from stepscope.ui.widgets.refresh import renew_page
from stepscope.ui.widgets.text import literal, show_error
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.errors import StoreError

# Prefixes of the URL's parameters: `run` or `file`, and `other_run` or `other_file`.
FIRST, SECOND = "", "other_"
POLL_S = 0.4

_parses: dict[Path, Parse] = {}
"""Shared by all sessions, so that a reload or a second tab joins the parse under way."""


def choose_traces() -> tuple[Path | None, Path | None]:
    first_column, second_column, upload_column = st.columns(3)
    with upload_column:
        _upload()
    traces = library.all_traces()
    if traces and not {"file", "run"} & set(st.query_params):
        redirect(file=next(iter(traces)))  # the newest would change under the page's buttons
    first, second = _trace_in_url(FIRST), _trace_in_url(SECOND)
    labels = {key: trace_label(path) for key, path in traces.items()}
    with first_column:
        _select("Trace", FIRST, first, labels, placeholder="None yet")
    with second_column:
        _select("Compare with", SECOND, second, labels, placeholder="Another trace")
    if refusal := st.session_state.pop("trace_refusal", None):
        show_error(refusal)
    return first, second


def trace_label(path: Path) -> str:
    if (run_id := library.run_of(path)) and library.window_of(path):
        with suppress(StoreError):
            run = open_store().run(run_id)
            return f"{run_id} · {coverage_text(path, run)} · {run_title(run)}"
    if run_id:
        return f"{run_id} · {library.stem_of(path.name)}"
    return library.upload_label(path)


def coverage_text(path: Path, run: RunInfo) -> str:
    """The steps in a run's trace, and the rank if the run has several."""
    rank = f", rank {library.rank_of(path)}" if run.setup and run.setup.rank_devices else ""
    return window_text(library.window_of(path)) + rank


def summary_when_ready(path: Path) -> TraceSummary | None:
    """None, with a progress bar, while the trace is being parsed. The page reruns when it is."""
    cache_path = summary_path(path)
    if (parse := _parses.get(cache_path)) is None:
        if trace := read_summary(cache_path):
            return trace
        parse = _parses[cache_path] = Parse(path)
    if not parse.ended:
        _progress(parse, path.name)
        return None
    _parses.pop(cache_path, None)
    if parse.error and library.run_of(path) is None:
        st.session_state["trace_refusal"] = parse.error
        library.remove_upload(path)
        names = (f"{side}file" for side in (FIRST, SECOND))
        redirect(
            **{name: None for name in names if st.query_params.get(name) == library.key_of(path)}
        )
    if parse.error:
        raise InputError(parse.error)
    return read_summary(cache_path)


@st.fragment(run_every=POLL_S)
def _progress(parse: Parse, name: str) -> None:
    if parse.ended:
        renew_page()
    st.progress(parse.done, text=literal(f"Reading {name}"))


def _trace_in_url(side: str) -> Path | None:
    try:
        if key := st.query_params.get(f"{side}file"):
            return library.find_trace(key)
        if run_id := st.query_params.get(f"{side}run"):
            return library.run_trace(open_store(), run_id, chosen("step"))
    except (InputError, StoreError) as error:
        st.session_state["trace_refusal"] = str(error)
    return None


def _open(side: str, key: str | None) -> NoReturn:
    changes = {f"{side}run": None, f"{side}file": key, "step": None}
    open_page("trace", **st.query_params.to_dict() | changes)


def _select(
    label: str, side: str, path: Path | None, labels: dict[str, str], placeholder: str
) -> None:
    shown = library.key_of(path) if path else None
    st.selectbox(
        label,
        list(labels),
        index=list(labels).index(shown) if shown in labels else None,
        format_func=labels.__getitem__,
        placeholder=placeholder,
        **bind(f"{side}trace", shown, lambda key: _open(side, key)).options,
    )


def _upload() -> None:
    # A new key empties the widget, and lets Streamlit drop the file from memory.
    uploads = st.session_state.setdefault("trace_uploads", 0)
    file = st.file_uploader(
        "Upload a torch.profiler trace",
        help=f"Plain or gzipped, up to {LIMIT_TEXT} unpacked.",
        key=f"trace_upload_{uploads}",
        max_upload_size=MAX_TRACE_BYTES // 2**20,
    )
    if file:
        st.session_state["trace_uploads"] += 1
        _open(FIRST, library.key_of(library.keep_upload(file.name, file.getbuffer())))
