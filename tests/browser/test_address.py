"""The address holds the state, so reload, Back and the top bar always work."""

import pytest
from playwright.sync_api import expect

from browser import expect_heading, press, query_of, settled, tick, unique
from made_traces import engine_trace
from recorded_runs import record_run
from stepscope.store import open_store

pytestmark = pytest.mark.browser


def expect_bare_history(page):
    """The address first: any field is empty in the frame in which it is first drawn."""
    expect(page).to_have_url("/history")
    expect(page.get_by_text("cache!=none", exact=True)).to_have_count(0)
    default_filter = page.get_by_text("warmup=off", exact=True)
    expect(default_filter).to_have_count(1)  # the old field can linger while the page is redrawn
    expect(default_filter).to_be_visible()
    expect(page.get_by_role("textbox", name="Search")).to_have_value("")
    assert query_of(page) == {}


def test_historys_filters_outlive_a_button_back_and_a_reload(page):
    word = unique()
    ids = [record_run([5], 2, name=word, cache=cache) for cache in ("static", "dynamic", "none")]
    page.goto("/history")
    page.get_by_role("textbox", name="Search").fill(word)
    page.get_by_role("combobox", name="Filters").click()
    page.keyboard.type("cache!=none")
    page.get_by_role("option", name="cache!=none").click()
    page.keyboard.press("Escape")
    listed = page.get_by_text(f"2 of {len(open_store().runs())} runs")
    expect(listed).to_be_visible()
    address = page.url
    tick(page, -1)
    press(page, "Compare")
    expect(page.locator(".st-key-verdict")).to_be_visible()
    assert query_of(page) == {"sides": f"{ids[0]},{ids[1]}"}

    page.go_back()
    expect(listed).to_be_visible()
    assert page.url == address
    expect(listed).to_contain_text("2 ticked")
    page.reload()
    expect(listed).to_be_visible()
    page.get_by_role("link", name="History").click()
    expect_bare_history(page)


def test_the_top_bar_drops_the_query_even_if_clicked_as_it_appears(page):
    record_run([5], 2)
    held = []
    page.route("**/BidiComponent.*.js", lambda route: held.append(route))
    page.goto("/history?search=early")
    page.get_by_role("link", name="History").click()
    expect(page.get_by_role("textbox", name="Search")).to_have_value("early")
    (components,) = held
    components.continue_()
    expect_bare_history(page)


def test_back_retraces_every_move_between_a_run_and_its_traces(page):
    ids = [record_run(tokens=20, name=f"Traced {index}") for index in range(2)]
    for run_id in ids:
        engine_trace().save(open_store().trace_folder(run_id) / "steps-10-13.1.pt.trace.json.gz")
    page.goto(f"/run?id={ids[0]}&step=11&tab=Profile")
    press(page, "Show the operators of step 11")
    expect(page.get_by_role("heading", level=2)).to_contain_text("in step 11")
    press(page, "Open the run")
    expect(page.locator(".step-bar")).to_contain_text("Step 11 took")
    page.go_back()
    expect(page.get_by_role("heading", level=2)).to_contain_text("in step 11")
    assert query_of(page) == {"run": ids[0], "step": "11"}
    page.go_back()
    expect_heading(page, "Traced 0")
    expect(page.get_by_role("tab", name="Profile")).to_have_attribute("aria-selected", "true")

    page.goto(f"/trace?run={ids[0]}&other_run={ids[1]}")
    alone = page.get_by_role("link", name="Open it alone")
    expect(alone).to_have_count(2)
    settled(page)
    page.get_by_role("link", name="Traces").click()
    expect(page.get_by_role("button", name="Open the run")).to_be_visible()
    assert query_of(page).keys() == {"file"}
    page.go_back()
    expect(alone).to_have_count(2)
