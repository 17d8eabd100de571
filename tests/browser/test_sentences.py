"""The page says only what happened, and what exists can be found and read."""

import re

import pytest
from playwright.sync_api import expect

from browser import press, settled, shown_run, unique
from recorded_runs import record_run
from stepscope import RunConfig, run
from stepscope.store import open_store
from waiting import eventually

pytestmark = pytest.mark.browser

# By WCAG's formula, against the page's background.
CONTRAST = """element => {
    const rgb = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map(Number);
    const style = getComputedStyle(element);
    const behind = rgb(getComputedStyle(document.querySelector(".stApp")).backgroundColor);
    const seen = rgb(style.color).map((c, i) => behind[i] + (c - behind[i]) * style.opacity);
    const linear = (c) => (c <= 10 ? c / 3294.6 : ((c / 255 + 0.055) / 1.055) ** 2.4);
    const weights = [0.2126, 0.7152, 0.0722];
    const light = (colour) => colour.reduce((sum, c, i) => sum + weights[i] * linear(c), 0.05);
    return Math.max(light(seen) / light(behind), light(behind) / light(seen));
}"""


def test_repeats_that_fail_are_said_to_have_failed(page, tmp_path):
    settings = {"model": tmp_path, "prompt_lengths": [5], "tokens": 2}  # the folder has no model
    sides = ",".join(record_run(**settings, system=system) for system in ("A b", "A  b"))
    page.goto(f"/compare?sides={sides}")
    expect(page.get_by_role("columnheader", name="system=A␣␣b").first).to_be_visible()
    press(page, "Run 5 more repeats of each")
    expect(page.get_by_role("alert").filter(has_text="config.json").first).to_be_visible()
    expect(page.get_by_role("cell", name="1 of 6 runs: 5 failed")).to_have_count(2)
    expect(page.get_by_test_id("stMultiSelect").first).to_contain_text("5 failed")


def test_a_cut_answer_names_its_limit_and_a_clipped_chat_keeps_its_newest_turn(page, tiny_model):
    settings = {"model": tiny_model, "device": "cpu", "ignore_eos": True, "kv_tokens": 96}
    first = run(RunConfig(prompts="The old question" + "\n" * 30, clip=True, **settings))
    page.goto(f"/run?id={first.id}")
    chat = page.locator(".st-key-conversation")
    expect(chat).to_contain_text("all that the cache holds")
    settled(page)
    page.get_by_placeholder("Ask a follow-up").fill("The new question")
    page.keyboard.press("Enter")
    expect(chat.locator("del").first).to_contain_text("The old question")
    expect(page.locator(".st-key-run-status")).to_contain_text("Finished")
    assert shown_run(page).id != first.id

    page.reload()
    expect(chat.locator("p:not(:has(del))", has_text="The new question")).to_be_in_viewport()


def test_answers_and_old_experiments_are_found_and_captions_are_legible(page, monkeypatch):
    store, word = open_store(), unique()
    monkeypatch.setattr("recorded_runs.WORDS", [word])
    record_run([5], 2)
    page.goto(f"/history?search={word}")
    caption = page.get_by_test_id("stCaptionContainer").filter(has_text=re.compile("^1 of "))
    eventually(lambda: caption.evaluate(CONTRAST) > 4.5)

    for index in range(31):
        store.experiments.create(f"{word} no. {index}.", {"prompts": ["hi"]}, {"seed": ["1"]}, 1)
    page.get_by_role("link", name="Experiments").click()
    listed = page.get_by_role("link", name=word)
    expect(listed).to_have_count(30)
    press(page, "Show more")
    expect(listed).to_have_count(31)
    page.get_by_role("textbox", name="Search").fill(f"{word} no. 30.")
    page.keyboard.press("Enter")
    expect(listed).to_have_count(1)
    for experiment in store.experiments.all()[:31]:
        store.delete_experiment(experiment.id)
