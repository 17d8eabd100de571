"""Attaching images on the page, in Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from browser import choose_model, settled
from stepscope.store import open_store
from tiny_vision import IMAGE, save_picture, save_vision_model
from waiting import eventually

pytestmark = pytest.mark.browser


def test_an_image_is_checked_at_once_and_stays_through_a_follow_up_and_a_repeat(page, tmp_path):
    picture, broken = save_picture(tmp_path / "noise.png", 40, 30), tmp_path / "broken.png"
    broken.write_bytes(picture.read_bytes()[:200])
    model = save_vision_model(tmp_path / "llava", "llava")
    store = open_store()

    def finished(count, encoded=9):
        def runs():
            own = [run for run in store.runs() if run.config["model"] == str(model)]
            return len(own) == count and own[0].ended and own[0]

        run = eventually(runs)
        assert (run.status, run.summary["image_tokens"]) == ("finished", encoded), run.error
        assert store.reader(run.id).requests()[0].prompt_token_ids.count(IMAGE) == 9
        assert [Path(each).read_bytes() for each in run.config["image"]] == [picture.read_bytes()]
        expect(page.locator(".st-key-run-status")).to_contain_text("Finished")
        expect(page.locator(".st-key-run-status")).to_contain_text(run.id)
        expect(page.locator(".st-key-conversation img")).to_be_visible()
        settled(page)

    page.goto("/")
    choose_model(page, model)
    expect(page.get_by_test_id("stFileUploader")).to_be_visible()
    settled(page)
    page.locator("input[type=file]").set_input_files([broken, picture])
    expect(page.get_by_role("alert").filter(has_text="broken.png cannot be read")).to_be_visible()
    expect(page.get_by_role("button", name="Remove")).to_have_count(1)
    settled(page)
    page.get_by_role("button", name="Generate").click()
    finished(1)
    expect(page.get_by_text("Encoding 1 image into 9 tokens took")).to_be_visible()

    page.get_by_placeholder("Ask a follow-up").fill("And its colour?")
    page.keyboard.press("Enter")
    finished(2, encoded=None)  # it is in the prefix cache

    page.get_by_role("button", name="Run again").click()
    expect(page.get_by_role("button", name="Remove")).to_be_visible()
    settled(page)
    page.get_by_role("button", name="Generate").click()
    finished(3, encoded=None)
