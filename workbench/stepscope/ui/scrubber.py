"""Choosing the step that the panels show."""

from collections.abc import Callable

import streamlit as st

from stepscope.ui.links import select_step, selected_step
from stepscope.ui.run_view import RunView
from stepscope_storage.rows import StepRow


def scrubber(view: RunView, name: str, landmark: str, find_landmark: Callable[[], int]) -> StepRow:
    """The chosen step. With no choice, a live run shows its newest and others their landmark."""
    following = selected_step() is None
    step = find_landmark() if following and not view.live else view.step
    last = view.steps - 1
    # A slider whose range changes is a new widget, and would drop the user's drag.
    end = 1 << max(last.bit_length(), 6) if view.live else max(last, 1)
    slider, typed = f"{name}-scrubber", f"{name}-step"
    st.session_state[slider] = st.session_state[typed] = step

    def choose(key: str) -> None:
        show_step(min(st.session_state[key], last))

    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        st.slider(
            "Scrub through the run",
            0,
            end,
            key=slider,
            on_change=choose,
            args=[slider],
            format="step %d",
            label_visibility="collapsed",
        )
        st.number_input(
            "Step",
            0,
            key=typed,
            on_change=choose,
            args=[typed],
            width=150,
            label_visibility="collapsed",
        )
        st.button(
            "Follow the newest" if view.live else landmark,
            icon=":material/fast_forward:" if view.live else ":material/my_location:",
            key=f"{name}-landmark",
            disabled=following,
            on_click=show_step,
            args=[None],
        )
    row = view.reader.step(step)
    assert row is not None, "steps are recorded without gaps"
    return row


def show_step(step: int | None) -> None:
    """A widget's callback. The panel is redrawn first, then the step's mark in the charts."""
    if step is None:
        st.query_params.pop("step", None)
    else:
        select_step(step)
    st.rerun(["panels", "overview"])
