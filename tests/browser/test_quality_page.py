"""Measuring quality from the Compare page, in a real browser."""

import pytest
from playwright.sync_api import expect

from stepscope import RunConfig
from stepscope.store import open_store
from stepscope.worker.submit import submit
from waiting import eventually

pytestmark = pytest.mark.browser


def test_a_double_click_measures_once_and_the_result_is_kept(page, tiny_model):
    store, config = open_store(), RunConfig(model=tiny_model, prompts=["Hi"], max_tokens=6)
    run_ids = [submit(config.changed(ignore_eos=True, dtype=d)) for d in ("float32", "bfloat16")]
    eventually(lambda: store.run(run_ids[1]).ended)
    page.goto(f"/compare?sides={','.join(run_ids)}")
    page.get_by_role("button", name="Measure quality").dblclick()
    section = page.locator(".st-key-quality")
    expect(section).to_contain_text("6 tokens of 1 answer")
    (scoring,) = store.scorings.involving(run_ids)
    page.goto(f"/compare?id={scoring.job.id}")
    expect(section).to_contain_text("Moved most with dtype=bfloat16")
    expect(section.get_by_role("button", name="Measure quality")).to_have_count(0)
