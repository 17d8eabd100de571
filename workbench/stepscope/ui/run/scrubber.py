"""The scrubber: a slider that selects the step which the panels show."""

import time
from collections.abc import Callable

import streamlit as st

from stepscope.ui.run.view import RunView
from stepscope.ui.widgets.edits import when_edited
from stepscope.ui.widgets.links import select_step, selected_step
from stepscope_storage.run_file.rows import StepRow

LATE_REFRESH_S = 10.0


def scrubber(view: RunView, name: str, landmark: str, find_landmark: Callable[[], int]) -> StepRow:
    """Show the controls, and return the selected step.

    With no selection, that is a live run's newest step, or an ended run's landmark: a notable
    step, such as the slowest, which `find_landmark` finds and `landmark` names.
    """
    if view.live:
        _restore_choice()
    chosen = selected_step() is not None
    step = view.step if chosen or view.live else find_landmark()
    with st.container(horizontal=True, vertical_alignment="bottom", gap="medium"):
        _controls(view, name, step if chosen or not view.live else None)
        st.button(
            "Follow the newest" if view.live else landmark,
            icon=":material/fast_forward:" if view.live else ":material/my_location:",
            key=f"{name}-landmark",
            disabled=not chosen,
            on_click=show_step,
            args=[None],
        )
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
    slider, typed = _key(f"{name}-scrubber", position), _key(f"{name}-step", step)

    def choose(value: int | None) -> None:
        show_step(None if value is None else min(value, last))

    st.slider(
        "Scrub through the run",
        0,
        end,
        position,
        key=slider,
        on_change=when_edited(slider, position, choose),
        format="step %d",
        label_visibility="collapsed",
    )
    st.number_input(
        "Step",
        0,
        value=step,
        placeholder="Newest",
        key=typed,
        on_change=when_edited(typed, step, choose),
        width=150,
        label_visibility="collapsed",
    )


def _key(name: str, value: int | None) -> str:
    """A widget's key, renewed when the widget must move to `value` from elsewhere."""
    generation = st.session_state.get(name, 0)
    if st.session_state.get(f"{name}-{generation}", value) != value:
        st.session_state[name] = generation = generation + 1
    return f"{name}-{generation}"


def show_step(step: int | None) -> None:
    """Select `step` for the user, and remember that, so that a late refresh cannot undo it."""
    st.session_state["step-choice"] = dict(st.query_params), step, time.monotonic()
    _set_step_in_url(step)


def _restore_choice() -> None:
    """A refresh that left the browser just before a choice brings the old URL back."""
    if choice := st.session_state.get("step-choice"):
        old_query, step, made_at = choice
        if dict(st.query_params) == old_query and time.monotonic() < made_at + LATE_REFRESH_S:
            _set_step_in_url(step)


def _set_step_in_url(step: int | None) -> None:
    if step is None:
        st.query_params.pop("step", None)
    else:
        select_step(step)
