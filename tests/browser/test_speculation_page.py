import pytest
from playwright.sync_api import expect

from drafted_runs import OFF, chain, record_drafts
from stepscope import RunConfig
from stepscope.experiments import control
from stepscope.store import open_store
from stepscope.worker.submit import submit

pytestmark = pytest.mark.browser

WORDS = ("<img src=//x.invalid>", "\n  **b**", " c")
# The accepted path leaves the root by its second child.
TREES = [chain(4, 0), ((-1, 0, 0, 1, 2), [0, 2, 4]), OFF, OFF, chain(4, 1)]


def test_a_token_leads_to_the_tree_that_it_came_from(page):
    run_id = record_drafts(TREES, words=WORDS, auto_speculate=True)
    page.goto(f"/run?id={run_id}")
    answer = page.locator(".answer")
    expect(answer.locator("span")).to_have_count(9)
    assert answer.inner_text() == "".join(WORDS * 3)
    assert answer.locator(".draft").all_text_contents() == [WORDS[2], WORDS[0], WORDS[1]]

    expect(page.get_by_text("Drafts at step 2")).to_be_visible()
    path = page.locator(".tree .node.accepted")
    expect(path).to_have_text(["·c", "↵··**b**"])
    root = page.locator(".tree .root").bounding_box()
    assert {node.bounding_box()["y"] for node in path.all()} == {root["y"]}

    answer.locator("span").nth(5).click()
    expect(page.get_by_text("Speculation was off in this step.")).to_be_visible()
    assert "step=3" in page.url
    charts = page.locator(f".st-key-steps-{run_id} .live-chart")
    expect(charts.get_by_text("speculation on")).to_be_visible()
    bands = charts.evaluate("chart => chart.layout.shapes.filter(shape => shape.name)")
    assert [(band["x0"], band["x1"]) for band in bands] == [(-0.5, 2.5), (4.5, 5.5)]


def test_random_weights_show_drafts_and_no_acceptance(page):
    page.goto(f"/run?id={record_drafts(TREES, random_weights=True)}&step=2")
    expect(page.get_by_text("Acceptance is withheld")).to_be_visible()
    expect(page.locator(".tree .node")).to_have_count(5)
    expect(page.get_by_text("Step time, ms", exact=True).last).to_be_visible()
    expect(page.locator(".tree .accepted, .answer")).to_have_count(0)
    expect(page.get_by_text("Acceptance by depth")).to_have_count(0)


def test_a_live_run_colours_its_text_and_is_compared_with_plain_decoding(page, tiny_model):
    store = open_store()
    settings = {"speculate": "lookahead", "max_tokens": 8000, "ignore_eos": True}
    run_id = submit(RunConfig(model=tiny_model, prompts=["Hello"], device="cpu", **settings))
    try:
        page.goto(f"/run?id={run_id}")
        tokens = page.locator(".answer span")
        expect(page.locator(".tree .root")).to_be_visible()
        expect(tokens.nth(tokens.count())).to_be_attached()
    finally:
        store.queue.cancel(run_id)
    expect(page.get_by_role("button", name="Most accepted")).to_be_visible()

    page.get_by_role("button", name="Compare with plain decoding").click()
    expect(page.get_by_role("heading", name="Trying plain decoding on Hello")).to_be_visible()
    experiment = store.experiments.all()[0]
    control.cancel(store, experiment.id)
    assert experiment.varied["speculate"] == ["lookahead", "none"]
    assert experiment.config["prompts"] == ["Hello"]
