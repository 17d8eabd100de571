"""The built-in experiment on when speculative decoding pays: its button and its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import streamlit as st

from stepscope.analysis.comparison.comparison import Comparison
from stepscope.analysis.comparison.sides import Side
from stepscope.analysis.comparison.wording import outputs_sentence
from stepscope.analysis.results import SPEED, TOKENS_PER_STEP
from stepscope.charts.experiments import speed_up_figure
from stepscope.experiments.break_even import (
    SPEED_UP_WITHHELD,
    WORKLOAD,
    WORKLOAD_BIAS,
    Curve,
    speculation_against_plain,
    speed_up_table,
)
from stepscope.ui.pages.comparison.verdict import offer_repeats, show_warnings
from stepscope.ui.pages.experiments.form import open_experiment, runs_on_gpu
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.tables import meanings, show_table
from stepscope.ui.widgets.text import input_errors_shown, literal


def break_even_button(values: Mapping[str, Any]) -> None:
    """The experiment takes its model, device and drafter from the settings in `values`."""
    random_weights = bool(values.get("random_weights"))
    if st.button(
        "When does speculation pay?",
        icon=":material/trending_down:",
        disabled=random_weights,
        help=SPEED_UP_WITHHELD
        if random_weights
        else f"Runs the built-in workload {WORKLOAD} on this model with and without the drafter "
        "(n-gram if none is chosen), at four levels of concurrency, five times over. "
        f"{WORKLOAD_BIAS} It takes a few minutes.",
    ):
        with input_errors_shown():
            open_experiment(speculation_against_plain(values, runs_on_gpu(values.get("device"))))


def show_break_even(
    curves: Sequence[Curve], sides: Sequence[Side], comparison: Comparison | None, key: str
) -> None:
    measured = [curve for curve in curves if curve.levels]
    with st.container(border=True, gap="xsmall", key="break-even"):
        for sentence in dict.fromkeys(curve.sentence for curve in curves):
            st.markdown(f"**{literal(sentence)}**")
        for scope in dict.fromkeys(curve.scope for curve in measured):
            st.markdown(literal(scope))
        if comparison:
            st.markdown(literal(outputs_sentence(comparison)))
        if any(level.verdict == "unknown" for curve in measured for level in curve.levels):
            offer_repeats(sides)
    if comparison:
        show_warnings(comparison)
    if not measured:
        return
    figure_column, tables = st.columns([2, 3], gap="medium")
    with figure_column:
        chart(speed_up_figure(measured), key=f"speed-up-{key}")
    with tables:
        for curve in measured:
            if len(measured) > 1:
                st.markdown(f"**{literal(curve.label)}**")
            show_table(speed_up_table(curve))
        st.caption(
            "Output tokens/s with the drafter over those without, prefill and drafting included.",
            help=meanings([SPEED, TOKENS_PER_STEP]),
        )
