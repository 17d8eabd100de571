"""A comparison's details: settings, results, curves, block maps and outputs."""

from collections.abc import Iterator, Sequence
from functools import partial
from html import escape

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from stepscope.analysis.comparison.comparison import Comparison
from stepscope.analysis.comparison.labels import shortened
from stepscope.analysis.comparison.outputs.answers import (
    MarkedAnswer,
    marked_answers,
    requests_to_show,
    shared_prompt,
)
from stepscope.analysis.comparison.sides import Side, any_over_http, has_outputs
from stepscope.analysis.comparison.wording import (
    results_table,
    settings_table,
    sides_table,
    slo_table,
)
from stepscope.analysis.results import GOODPUT, HEADLINE_RESULTS
from stepscope.charts import comparison as charts
from stepscope.store import open_store
from stepscope.ui.widgets.address import choose, chosen, page_link
from stepscope.ui.widgets.bindings import axis_switch, bind
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.tables import explain, meanings, show_table
from stepscope.ui.widgets.text import literal

MAX_PROMPT_CHARS = 600
MAX_LISTED_REQUESTS = 2000


def show_details(comparison: Comparison) -> None:
    key = "-".join(side.first.id for side in comparison.sides)
    if comparison.slos:
        st.subheader("SLOs", anchor=False)
        show_table(slo_table(comparison))
    st.subheader("What ran", anchor=False)
    show_table(sides_table(comparison))
    st.subheader("Settings that differ", anchor=False)
    if comparison.settings:
        show_table(settings_table(comparison))
    else:
        st.caption("None.")
    _results(comparison, key)
    if any_over_http(comparison.sides):
        _latencies(comparison.sides, key)
    else:
        _curves(comparison.sides, key)
        _block_maps(comparison.sides, key)
    if has_outputs(comparison.sides):
        _outputs(comparison, key)


def two_column_grid() -> Iterator[DeltaGenerator]:
    while True:
        yield from st.columns(2, gap="medium")


@st.fragment
def _results(comparison: Comparison, key: str) -> None:
    st.subheader("Results", anchor=False)
    by_title = {result.title: result for result in comparison.measurements}
    headline = [result.title for result in (*HEADLINE_RESULTS, GOODPUT) if result.title in by_title]
    chosen = st.multiselect("Results to plot", by_title, headline, label_visibility="collapsed")
    for title, cell in zip(chosen, two_column_grid(), strict=False):
        with cell:
            result = by_title[title]
            chart(charts.dots_figure(comparison, result), key=f"dots-{result.key}-{key}")
    st.caption(charts.DOTS_KEY, help=meanings(map(by_title.__getitem__, chosen)) or None)
    with st.expander("All results, with ratios and their intervals"):
        show_table(results_table(comparison))
        explain(comparison.measurements)


def _latencies(sides: Sequence[Side], key: str) -> None:
    if figures := charts.latency_figures(open_store(), sides):
        st.subheader("Latencies", anchor=False)
        for number, (figure, cell) in enumerate(zip(figures, two_column_grid(), strict=False)):
            with cell:
                chart(figure, key=f"latency-{number}-{key}")
        st.caption("Of each side's first repeat. A curve stays below 100% by its failed requests.")


@st.fragment
def _curves(sides: Sequence[Side], key: str) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader("Curves", anchor=False)
        axis: charts.CurveAxis = "time_s" if axis_switch("steps") else "step"
    curves, figures = charts.curves_of(sides), charts.curve_figures(open_store(), sides, axis)
    for curve, figure, cell in zip(curves, figures, two_column_grid(), strict=False):
        with cell:
            chart(figure, key=f"curve-{curve.key}-{axis}-{key}")
    explain(curves)
    if any(len(side.runs) > 1 for side in sides):
        st.caption("Curves and block maps show the first repeat of each side.")


@st.fragment
def _block_maps(sides: Sequence[Side], key: str) -> None:
    last = max((side.first.summary or {}).get("steps", 0) for side in sides) - 1
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader("Block maps", anchor=False)
        fullest = st.toggle("Each at its fullest", True, disabled=last < 1)
    step = None if fullest or last < 1 else st.slider("Step", 0, last, key=f"map-step-{key}")
    for number, (side, cell) in enumerate(zip(sides, two_column_grid(), strict=False)):
        with cell, st.container(gap="xsmall"):
            page_link("run", f"**{literal(side.label)}**", id=side.first.id, step=step)
            if found := charts.block_map_of(open_store(), side.first, step):
                st.caption(found[0])
                chart(found[1], key=f"map-{number}-{key}")
    st.caption(charts.BLOCKS_KEY)


@st.fragment
def _outputs(comparison: Comparison, key: str) -> None:
    store, sides, differences = open_store(), comparison.sides, comparison.differences
    differing = {difference.request for difference in differences}
    if not (requests := requests_to_show(store, sides, differences)[:MAX_LISTED_REQUESTS]):
        return
    request = named if (named := chosen("request")) in requests else requests[0]
    with st.container(horizontal=True, vertical_alignment="center"):
        st.subheader("Outputs", anchor=False)
        st.selectbox(
            "Request",
            requests,
            requests.index(request),
            lambda n: f"Request {n}: {'differs' if n in differing else 'identical'}",
            label_visibility="collapsed",
            width=260,
            **bind(f"request-{key}", request, partial(choose, "request")).options,
        )
    answers = marked_answers(store, sides, differences, request)
    prompts = shortened([answer.prompt for answer in answers], MAX_PROMPT_CHARS)
    if shared := shared_prompt(answers):
        st.text(prompts[0])
    for answer, prompt, cell in zip(answers, prompts, two_column_grid(), strict=False):
        with cell.container(border=True, gap="xsmall"):
            st.markdown(f"**{literal(answer.label)}**")
            if not shared:
                st.text(f"Prompt: {prompt}")
            st.html(_answer_html(answer))
            if answer.note:
                st.caption(literal(answer.note))


def _answer_html(answer: MarkedAnswer) -> str:
    mark = f"<mark>{escape(answer.marked)}</mark>" if answer.marked else ""
    text = escape(answer.before) + mark + escape(answer.after)
    return (
        f'<div class="answer" style="white-space: pre-wrap; overflow-wrap: anywhere">{text}</div>'
    )
