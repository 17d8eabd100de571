from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser import choose_model
from stepscope.store import open_store

pytestmark = pytest.mark.browser


def start_training(page, model, **fields):
    page.goto("/medusa")
    choose_model(page, model)
    for name, value in {"limit": "8", "max_tokens": "12", **fields}.items():
        field = page.get_by_role("textbox", name=name, exact=True)
        field.fill(value)
        field.press("Enter")
    page.get_by_role("button", name="Train", exact=False).click()
    page.wait_for_url("**/medusa?id=*")
    return page.url.rpartition("=")[2]


def test_a_training_outlives_the_page_and_its_heads_start_a_run(page, tiny_model):
    job_id = start_training(page, tiny_model)
    page.goto("about:blank")
    page.goto(f"/medusa?id={job_id}")
    expect(page.get_by_text("Top 5")).to_be_visible()
    training = open_store().trainings.get(job_id)
    expect(page.locator(".tree .node")).to_have_count(1 + len(training.result["choices"]))

    page.get_by_role("button", name="Run with these heads").click()
    page.wait_for_url("**/run?id=*")
    expect(page.locator(".st-key-run-status")).to_contain_text("Finished")
    newest = open_store().runs()[0]
    assert newest.config["medusa_heads"] == training.settings["output"]
    assert newest.setup.drafter_bytes > 0
    assert job_id not in [run.id for run in open_store().runs()]

    page.go_back()
    expect(page.get_by_text("Speed was not measured")).to_be_visible()
    page.get_by_role("link", name="Medusa", exact=True).click()
    expect(page.get_by_text(f"in {Path(training.settings['output']).name}")).to_be_visible()


def test_the_loss_curve_grows_until_cancel(page, tiny_model, tmp_path):
    output = tmp_path / "heads"
    job_id = start_training(page, tiny_model, epochs="1000", limit="200", output=str(output))
    points = f"document.querySelector('.st-key-loss-{job_id} .live-chart')?.data?.[0].x.length"
    first = page.wait_for_function(points).json_value()
    page.wait_for_function(f"{points} > {first}")
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("cancelled, and nothing was saved")).to_be_visible()
    assert not output.exists()
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text(job_id)
