"""Results uploaded to History, in a real browser."""

import pytest
from playwright.sync_api import expect

from browser import press, settled
from stepscope.store import open_store

pytestmark = pytest.mark.browser


def upload(page, *paths):
    page.goto("/history")
    press(page, "Open a saved run or result")
    settled(page)
    page.locator("input[type=file]").set_input_files(paths)
    return page.get_by_role("dialog")


def test_aiperfs_two_files_open_as_one_run(page, samples):
    upload(page, *samples.folder.glob("aiperf/failures/profile_export*"))
    expect(page.get_by_role("heading", level=1)).to_have_text("AIPerf: poisson, 2 requests/s")
    [run] = [run for run in open_store().runs() if run.config.get("imported") == "AIPerf"]
    assert len(open_store().reader(run.id).requests()) == run.summary["requests"]


def test_a_sweep_lists_its_runs(page, samples):
    dialog = upload(page, samples.path("guidellm/two.json"))
    expect(dialog.get_by_role("link")).to_have_text([f"GuideLLM: concurrency {n}" for n in (1, 3)])
    dialog.get_by_role("link").last.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("GuideLLM: concurrency 3")


def test_a_foreign_file_is_refused_in_the_dialog(page, written):
    expect(upload(page, written({"prompt": "Hi"}))).to_contain_text("not a result that is known")
