"""The controls that choose the step, and the request, which the panels show."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.address import choose, chosen
from stepscope.ui.widgets.bindings import bind
from stepscope_storage.run_file.rows import StepRow


def scrubber(view: RunView, name: str, landmark: str, find_landmark: Callable[[], int]) -> StepRow:
    """Show the controls, and return the selected step.

    With no selection, that is a live run's newest step, or an ended run's landmark: a notable
    step, such as the slowest, which `find_landmark` finds and `landmark` names.
    """
    is_chosen = chosen("step") is not None
    step = view.step if is_chosen or view.live else find_landmark()
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        _controls(view, name, step if is_chosen or not view.live else None)
        st.button(
            "Follow the newest" if view.live else landmark,
            icon=":material/fast_forward:" if view.live else ":material/my_location:",
            key=f"{name}-landmark",
            disabled=not is_chosen,
            on_click=show_step,
            args=[None],
        )
    if (replica := view.replica_at(step)) is not None:
        own = view.replicas[replica]
        st.caption(f"Steps {own.start:,} to {own[-1]:,} are those of replica {replica}.")
    row = view.reader.step(step)
    assert row is not None, "steps are recorded without gaps"
    return row


def _controls(view: RunView, name: str, step: int | None) -> None:
    """The slider and the field. With no step they rest at the end, where they are easy to grab."""
    last = view.steps - 1
    # A slider whose range changes is a new widget and drops the user's drag, so it grows in leaps.
    leap = 1 << max(last.bit_length() - 3, 4)
    end = (last // leap + 1) * leap if view.live else max(last, 1)
    position = end if step is None else step

    def move_to(value: int | None) -> None:
        show_step(None if value is None else min(value, last))

    st.slider(
        "Scrub through the run",
        0,
        end,
        position,
        format="step %d",
        label_visibility="collapsed",
        **bind(f"{name}-scrubber", position, move_to).options,
    )
    st.number_input(
        "Step",
        0,
        value=step,
        placeholder="Newest",
        width=150,
        label_visibility="collapsed",
        **bind(f"{name}-step", step, move_to).options,
    )


def show_step(step: int | None) -> None:
    choose("step", step)


def request_field(name: str, newest: int | None = None) -> int:
    """The request that the address names, in a field. With none, it is `newest` or the first."""
    request = chosen("request")
    if request is None and newest is None:
        request = 0
    options = bind(f"{name}-request", request, partial(choose, "request")).options
    st.number_input("Request", 0, value=request, placeholder="Newest", width=140, **options)
    return (newest or 0) if request is None else request


def request_table(frame: pd.DataFrame, columns: Mapping[str, Any], key: str) -> None:
    """A row for each request. Ticking one puts its `request` in the address."""

    def show_chosen() -> None:
        for row in st.session_state[key].selection.rows:
            choose("request", int(frame["request"].iloc[row]))

    st.dataframe(
        frame,
        column_config=columns,
        hide_index=True,
        placeholder="",
        key=key,
        on_select=show_chosen,
        selection_mode="single-row",
    )
