"""The built-in experiment on the cost of context length: its button and its results."""

import shlex

import streamlit as st

from stepscope.charts.experiments import context_figure
from stepscope.config.flags import flag
from stepscope.experiments.context_length import (
    MEASURES,
    ContextCurve,
    context_against_models,
    context_table,
)
from stepscope.experiments.plan import Plan
from stepscope.ui.pages.experiments.form import open_experiment, runs_on_gpu
from stepscope.ui.widgets.chart import chart
from stepscope.ui.widgets.tables import show_table
from stepscope.ui.widgets.text import input_errors_shown


def context_button(device: str) -> None:
    plan = context_against_models(runs_on_gpu(device))
    if st.button("What does context cost?", icon=":material/trending_up:"):
        with input_errors_shown():
            open_experiment(plan)
    st.caption(
        "Memory and step time against context length, for shapes with different kinds of cache, "
        f"with random weights: {', '.join(plan.vary['model'])}."
    )
    with st.expander("Its command line", type="compact"):
        st.code(sweep_command(plan), "shell", wrap_lines=True)


def sweep_command(plan: Plan) -> str:
    words = ["stepscope", "sweep"]
    for name, value in plan.base.items():
        words += [flag(name)] if value is True else [flag(name), value]
    for name, values in plan.vary.items():
        quoted = (f'"{value}"' if "," in value else value for value in values)
        words += ["--vary", f"{name}={','.join(quoted)}"]
    return shlex.join(
        [*words, "--repeats", str(plan.repeats), *["--no-warmup"] * (not plan.warmup)]
    )


def show_context_curves(curves: list[ContextCurve], key: str) -> None:
    for column, measure in zip(st.columns(len(MEASURES), gap="medium"), MEASURES, strict=True):
        with column:
            st.subheader(measure.title, anchor=False)
            chart(context_figure(curves, measure), key=f"context-{measure.key}-{key}")
            st.caption(measure.meaning)
    st.caption(
        "A dot is a repeat; the line and the table give their geometric mean. Dots far apart mean "
        "that the machine was busy. Models differ in size, so compare slopes, not heights."
    )
    show_table(context_table(curves))
