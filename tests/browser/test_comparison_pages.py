"""History, comparison, experiments and reports in a real browser."""

import csv
import re
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from browser import choose_model, press, settled, visiting
from late_refreshes import refresh_before_tidying_up
from recorded_runs import record_run
from stepscope.cli import main
from stepscope.store import open_store

pytestmark = pytest.mark.browser

MARKUP = '=1+1 **b** ![i](/planted.png) <img src="/planted.png"></script> $x$ :red[r] `c`'


def downloaded(page, name):
    settled(page)
    with page.expect_download() as download:
        press(page, name)
    return download.value.path()


def marked_up_runs():
    settings = {"prompts": [MARKUP], "prompt_lengths": [5], "system": MARKUP, "tag": MARKUP}
    return [
        record_run(**settings, name=MARKUP, outputs=[[0, 1, 2]]),
        record_run(**settings | {"system": "Be brief."}, name="plain", outputs=[[0, 3, 2]]),
    ]


@pytest.fixture
def markup_answers(monkeypatch):
    monkeypatch.setattr("recorded_runs.WORDS", [MARKUP, "<b>cache</b>", "tail", "<i>keys</i>"])


def assert_only_text(page):
    assert page.locator("img[src*=planted], .katex").count() == 0
    assert page.get_by_text("b", exact=True).count() == 0


def test_one_button_compares_static_and_dynamic(page, tiny_model):
    page.goto("/")
    choose_model(page, tiny_model)
    expect(page.locator(".st-key-fit")).to_contain_text("KiB")
    press(page, "Compare static and dynamic")
    verdict = page.locator(".st-key-verdict")
    expect(verdict).to_contain_text("5 repeats each", timeout=240_000)
    expect(verdict).to_contain_text("KV allocated:")
    expect(verdict).to_contain_text("Outputs identical.")
    expect(page.locator("[class*=st-key-map-] .live-chart .main-svg").last).to_be_attached()
    runs = open_store().runs(experiment_id=page.url.rpartition("=")[2])
    assert [run.config["cache"] for run in reversed(runs)] == ["static", "dynamic"] * 6
    assert len({run.summary["kv_capacity_bytes"] for run in runs}) == 1
    assert {run.config["model"] for run in runs} == {str(tiny_model)}


def test_an_unknown_verdict_offers_more_repeats(page, tiny_model):
    settings = {"model": tiny_model, "prompt_lengths": [5], "tokens": 2}
    refresh_before_tidying_up(page)
    page.goto(f"/compare?sides={record_run(**settings)},{record_run(**settings, cache='none')}")
    verdict = page.locator(".st-key-verdict")
    expect(verdict).to_contain_text("The verdict is unknown")
    press(page, "Run 5 more repeats of each")
    expect(verdict).to_contain_text("6 repeats each", timeout=240_000)


def test_markup_stays_text_on_the_comparison_page(page, markup_answers):
    page.goto(f"/compare?sides={','.join(marked_up_runs())}")
    expect(page.locator(".st-key-verdict")).to_contain_text(f"the speed of {MARKUP}.")
    expect(page.locator(".answer mark")).to_have_text(["<b>cache</b>", "<i>keys</i>"])
    expect(page.locator(".answer").first).to_contain_text(MARKUP)
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    expect(page.locator(".legendtext").first).to_contain_text("</script>")
    assert_only_text(page)


def test_markup_stays_text_in_an_experiment_and_its_csv(page):
    store = open_store()
    experiment = store.experiments.create(MARKUP, {"prompts": ["hi"]}, {"system": [MARKUP]}, 1).id
    record_run(placement={"experiment_id": experiment, "combination": 0, "repeat": 0})
    page.goto(f"/experiments?id={experiment}")
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.locator(".xtick").first).to_have_text(MARKUP)
    assert_only_text(page)
    (row,) = csv.DictReader(downloaded(page, "CSV").read_text().splitlines())
    assert row["system"] == f"'{MARKUP}"


@pytest.mark.parametrize("sides", [1, 2])
def test_a_report_opens_offline_and_keeps_markup_as_text(chromium, tmp_path, markup_answers, sides):
    report = tmp_path / "report.html"
    assert main(["report", *marked_up_runs()[:sides], "--output", str(report)]) == 0
    with visiting(chromium, tmp_path.as_uri(), offline=True) as page:
        page.goto(report.as_uri())
        expect(page.get_by_role("heading", level=1)).to_contain_text(MARKUP)
        expect(page.locator("pre").last).to_contain_text(MARKUP)
        expect(page.locator(".chart .plot-container")).to_have_count(page.locator(".chart").count())
        assert page.locator(".chart").count() >= 5
        assert page.locator("mark").count() == (2 if sides == 2 else 0)
        assert_only_text(page)


def test_a_run_is_found_renamed_saved_deleted_and_opened_again(page):
    store, word = open_store(), uuid4().hex
    run_id = record_run(name=f"{MARKUP} {word}")
    page.goto(f"/history?search={word}")
    expect(page.get_by_text(re.compile("^1 of "))).to_be_visible()
    expect(page.locator('button[aria-label^="Download as CSV"]')).to_have_css("display", "none")
    (row,) = csv.DictReader(downloaded(page, "CSV").read_text().splitlines())
    assert row["run"].startswith("'=1+1")

    page.goto(f"/run?id={run_id}")
    press(page, "Edit")
    page.get_by_role("textbox", name="Name").fill("renamed")
    press(page, "Save")
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")
    press(page, "Export")
    saved = downloaded(page, "Run file")
    press(page, "Close")

    press(page, "Delete")
    assert store.run_path(run_id).exists()
    press(page, "Delete for good")
    expect(page.get_by_role("heading", level=1)).to_have_text("History")
    assert not store.run_path(run_id).exists()

    press(page, "Open a saved run")
    settled(page)
    page.locator("input[type=file]").set_input_files(saved)
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")
