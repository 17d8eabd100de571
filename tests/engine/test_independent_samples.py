"""Each request of a run samples with noise of its own, and the run still repeats."""

from collections import Counter

import pytest
from scipy.stats import chisquare

from engine_runs import expected_logits, run_engine

PROMPT = [5, 6, 7]
SAMPLING = {"temperature": 1.0, "max_tokens": 8, "ignore_eos": True, "seed": 3}


def test_equal_prompts_are_samples_of_transformers_distribution(tiny_model):
    outputs = run_engine(tiny_model, [PROMPT] * 400, temperature=1, top_k=4, max_tokens=1).outputs
    logits, tokens = expected_logits(tiny_model, PROMPT)[-1].double().topk(4)
    counts = Counter(token for (token,) in outputs)
    observed = [counts[token] for token in tokens.tolist()]
    assert chisquare(observed, 400 * logits.softmax(0).numpy()).pvalue > 0.001


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_batch": 2}, {"cache": "none"}, {"speculate": "ngram"}, {"speculate": "lookahead"}],
)
def test_they_differ_and_repeat_whatever_the_batch_cache_or_drafter(tiny_model, settings):
    prompts = [list(range(256))] * 5  # n-gram lookup finds nearly any token in it
    outputs = run_engine(tiny_model, prompts, **SAMPLING).outputs
    assert len(set(map(tuple, outputs))) == 5
    facts = run_engine(tiny_model, prompts, **SAMPLING, **settings)
    assert facts.outputs == outputs
    assert any(step.drafted_tokens for step in facts.steps) == ("speculate" in settings)


def test_the_first_request_and_those_with_a_seed_keep_theirs(tiny_model):
    plain = {"prompt_token_ids": PROMPT}
    facts = run_engine(
        tiny_model, requests=[plain, plain, plain | {"output": {"seed": 3}}], **SAMPLING
    )
    assert facts.requests[0].settings["seed"] == 3
    assert facts.outputs[0] == facts.outputs[2] != facts.outputs[1]
    alone = SAMPLING | {"seed": facts.requests[1].settings["seed"]}
    assert run_engine(tiny_model, [PROMPT], **alone).outputs == facts.outputs[1:2]


def test_runs_with_neighbouring_seeds_share_no_sample(tiny_model):
    runs = [run_engine(tiny_model, [PROMPT] * 5, **SAMPLING | {"seed": seed}) for seed in (0, 1)]
    assert len({tuple(output) for facts in runs for output in facts.outputs}) == 10
