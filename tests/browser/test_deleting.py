"""An action belongs to the thing shown, and whatever destroys asks first."""

import os

import pytest
from playwright.sync_api import expect

from browser import expect_heading, press, settled, tick, unique
from made_traces import eager_trace
from recorded_runs import record_run
from stepscope.analysis.traces.library import keep_upload, key_of
from stepscope.experiments import control
from stepscope.store import open_store

pytestmark = pytest.mark.browser


def upload(spaces):
    """The spaces make it another file."""
    return keep_upload("same.json", eager_trace().json() + b" " * spaces)


def test_the_upload_that_is_shown_is_deleted_and_not_the_newest(page):
    older, shown = upload(1), upload(2)
    os.utime(older, (0, 0))
    page.goto("/trace")
    expect(page.get_by_text("GPU busy").first).to_be_visible()
    assert key_of(shown).partition("/")[0] in page.url
    newest = upload(3)
    settled(page)
    page.get_by_role("button", name="Delete this upload").dblclick(delay=150)
    expect(page.get_by_role("dialog")).to_contain_text("same, uploaded")
    assert shown.exists()
    page.get_by_role("button", name="Delete for good").dblclick()
    page.wait_for_url(f"**{newest.parent.name}*")
    settled(page)
    assert [path.exists() for path in (older, shown, newest)] == [True, False, True]
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_what_another_tab_deleted_first_is_no_error(page):
    store = open_store()
    experiment = store.experiments.create("Doomed", {"prompts": ["hi"]}, {"seed": ["1"]}, 1).id
    record_run(placement={"experiment_id": experiment, "combination": 0, "repeat": 0})
    page.goto(f"/experiments?id={experiment}")
    press(page, "Delete")
    expect(page.get_by_role("dialog")).to_contain_text(f"Doomed ({experiment})")
    control.delete(store, experiment)
    press(page, "Delete for good")
    expect_heading(page, "Experiments")

    kept, gone, other = (record_run([5], 2, seed=seed) for seed in (0, 0, 1))
    store.delete(gone)
    page.goto(f"/compare?sides={kept}%2B{gone},{other}")
    expect(page.locator(".st-key-verdict")).to_be_visible()
    expect(page.get_by_role("alert").first).to_contain_text(gone)


def test_history_deletes_only_what_its_filter_names_and_only_when_confirmed(page):
    store, word = open_store(), unique()
    _, untagged = (record_run([5], 2, name=word, tag=tag) for tag in (["none"], []))
    page.goto(f"/history?search={word}&filters=tag%3Dnone")
    expect(page.get_by_text("1 of")).to_be_visible()
    tick(page, -1)  # the header's box ticks all
    page.get_by_test_id("stDataFrame").hover()
    expect(page.get_by_test_id("stElementToolbar")).to_have_css("display", "none")
    press(page, "Delete")
    press(page, "Keep")
    expect(page.get_by_role("dialog")).to_have_count(0)
    press(page, "Delete")
    press(page, "Delete for good")
    expect(page.get_by_text("0 of")).to_be_visible()
    assert [run.id for run in store.runs() if run.name == word] == [untagged]
