"""The page's ways to repeat a run take its input from the record."""

import pytest

from browser import settled
from stepscope import RunConfig, run
from stepscope.analysis.report import run_report
from stepscope.store import open_store
from waiting import eventually

pytestmark = pytest.mark.browser


def repeat_after(page, button, known):
    store = open_store()
    page.get_by_role("button", name=button).click()
    (repeat,) = eventually(
        lambda: [r for r in store.runs(limit=1) if r.ended and r.id not in known]
    )
    known.append(repeat.id)
    return run_report(store, repeat.id)


def test_a_run_whose_file_is_gone_is_run_again_and_profiled(page, tiny_model, tmp_path):
    (workload := tmp_path / "gone.txt").write_text("One\nTwo\n")
    first = run(RunConfig(model=tiny_model, workload=workload, max_tokens=3, device="cpu"))
    workload.unlink()
    known = [first.id]

    page.goto(f"/again?id={first.id}")
    page.get_by_text(f"the record of run {first.id}").wait_for()
    settled(page)
    again = repeat_after(page, "Generate", known)
    page.goto(f"/run?id={first.id}&tab=Profile&step=1")
    profiled = repeat_after(page, "Run again and profile step 1", known)
    for repeat in (again, profiled):
        assert [each.token_ids for each in repeat.requests] == [
            each.token_ids for each in first.requests
        ]
