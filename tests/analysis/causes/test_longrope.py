"""LongRoPE's recomputation has no event of its own, and must not pass for a preemption."""

import pytest

from scheduled_runs import record_schedule, traffic
from stepscope.analysis.causes.explanations import step_causes
from stepscope.analysis.causes.spans import span_work
from stepscope.analysis.causes.step_details import participants
from stepscope.store import open_store
from tiny_models import save_longrope_model


@pytest.mark.parametrize("settings", [{}, {"step_tokens": 12}, {"kv_tokens": 192}], ids=str)
def test_the_spans_add_up_to_the_scheduler_s_counts(settings):
    requests = [*traffic(4, prompt=20, output=60), *traffic(1, 32, 9), *traffic(1, 50, 9)]
    reader = open_store().reader(record_schedule(requests, longrope=32, **settings))
    steps = reader.steps()
    work = span_work(reader, steps["step"]).groupby("step").sum()
    assert work["recomputed"].tolist() == steps["recomputed_tokens"].tolist()
    assert work["prefill"].tolist() == steps["prefill_tokens"].tolist()


def test_a_real_run_names_longrope(run_tiny, tmp_path):
    reader, _ = run_tiny((20, 8), model=save_longrope_model(tmp_path / "model"))
    cause = step_causes(reader, reader.steps())[5]
    assert cause.startswith("request 0's 24-token recomputation for LongRoPE")
    assert "LongRoPE" in participants(reader, 5)[0].activity
