"""The run page's cache of reads, and its selection of a step."""

import pytest

from recorded_runs import record_run
from scripted_pages import scripted
from stepscope.analysis.comparison.settings import changed_settings
from stepscope.store import open_store
from stepscope.ui.run import step_charts
from stepscope.ui.run.view import view_of
from stepscope.ui.widgets.chart import Click
from stepscope_storage.run_file.reader import RunReader


@pytest.mark.parametrize(("status", "read"), [("running", [0, 0, 1]), ("finished", [0, 1])])
def test_only_a_run_that_has_ended_is_read_once(status, read):
    run, asked = open_store().run(record_run())._replace(status=status), []

    def row_at(reader, step):
        asked.append(step)
        return reader.step(step)

    assert [view_of(run).read(row_at, step).step for step in (0, 0, 1)] == [0, 0, 1]
    assert asked == read


def charts_and_inspector(run_id, status):
    from stepscope.store import open_store
    from stepscope.ui.run.panels.step import step_panel
    from stepscope.ui.run.step_charts import step_charts
    from stepscope.ui.run.view import view_of
    from stepscope.ui.widgets.address import keep_choice

    keep_choice()
    view = view_of(open_store().run(run_id)._replace(status=status))
    step_charts(view)
    step_panel(view)


def inspector(monkeypatch, status, *clicks):
    clicks = iter(clicks)
    monkeypatch.setattr(step_charts, "chart", lambda *_, **__: next(clicks, None))
    return scripted(charts_and_inspector, record_run(), status)


def test_a_late_refresh_does_not_lose_a_clicked_step(monkeypatch):
    monkeypatch.setattr("stepscope.ui.widgets.address.LATE_REFRESH_S", 3600)
    app = inspector(monkeypatch, "running", Click(4, 0, 0, 4)).run()
    app.query_params.clear()
    assert app.run().subheader[0].value.startswith("Step 4 took")


def test_scrubbing_an_ended_run_seeks_its_slowest_steps_once(monkeypatch):
    sought, seek = [], RunReader.slowest_steps
    monkeypatch.setattr(RunReader, "slowest_steps", lambda *each: sought.append(1) or seek(*each))
    app = inspector(monkeypatch, "finished").run()
    assert app.slider[0].set_value(5).run().subheader[0].value.startswith("Step 5 took")
    assert len(sought) == 1


def test_a_run_that_is_loading_shows_its_stage_as_a_bar():
    def page(run_id):
        from stepscope.store import open_store
        from stepscope.ui.run.status import run_progress

        loading = {"status": "running", "setup": None, "stage": "loading", "fraction": 0.25}
        run_progress(open_store().run(run_id)._replace(**loading))

    (bar,) = scripted(page, record_run()).run().get("progress")
    assert (bar.proto.value, bar.proto.text) == (25, "Loading: 25%")


def test_a_setting_of_a_later_release_is_listed():
    run = open_store().run(record_run())
    later = run._replace(config=run.config | {"kv_bits": 8})
    assert changed_settings(later) == changed_settings(run) | {"kv_bits": 8}


def test_a_second_click_starts_nothing_while_the_first_one_opens_its_page():
    def page():
        import streamlit as st

        from stepscope.ui.widgets.address import start_and_open

        started = st.session_state.setdefault("started", [])
        if st.button("Start"):
            start_and_open("run", lambda: started.append(1) or "id")

    app = scripted(page).run()
    for _ in range(2):
        app.button[0].click().run()
    assert app.session_state["started"] == [1]
