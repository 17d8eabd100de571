"""Clients can leave at any moment of a request's life, also while a step with it is in flight."""

import pytest

from engine_runs import Facts, random_prompts, run_engine
from stepscope.workloads.arrivals import Arrivals

PROMPTS = random_prompts(*[20, 45, 9, 30] * 4)
SMALL = {"max_tokens": 12, "ignore_eos": True, "kv_tokens": 128, "step_tokens": 32}
# By step: in prefill, twice over, in the queue, in decoding, and long after the end.
LEAVING = {1: [1], 2: [1, 12], 5: [2], 11: [0], 14: [5], 17: [6], 23: [8], 40: [3]}


@pytest.fixture(scope="module")
def undisturbed(tiny_model):
    return run_engine(tiny_model, PROMPTS, **SMALL).outputs


@pytest.mark.parametrize(
    "settings",
    [
        {"block_size": 4, "prefix_cache": True},
        {"block_size": 4, "pressure": "reserve"},
        {"cache": "static", "batching": "static"},
        {"cache": "none"},
        {"speculate": "lookahead", "lookahead": "2,3,2"},
    ],
    ids=str,
)
def test_those_who_stay_get_the_same_tokens(tiny_model, undisturbed, monkeypatch, settings):
    facts = Facts()
    monkeypatch.setattr(Arrivals, "withdrawn", lambda _: LEAVING.get(len(facts.records), ()))
    run_engine(tiny_model, PROMPTS, facts=facts, run_ahead=True, **SMALL, **settings)
    assert any(step.drafted_tokens for step in facts.steps) == ("speculate" in settings)

    left = {index for index, end in facts.ends.items() if end.finish_reason == "cancelled"}
    assert {1, 12} <= left <= {index for group in LEAVING.values() for index in group}
    for index, (tokens, expected) in enumerate(zip(facts.outputs, undisturbed, strict=True)):
        assert tokens == (expected[: len(tokens)] if index in left else expected)
        assert len(tokens) == facts.ends[index].output_tokens
