"""In float32 nothing about the cache, the batch or the schedule may change an output."""

import pytest

from engine_runs import Facts, random_prompts, run_engine

SHARED = random_prompts(24, seed=1)[0]
PROMPTS = [SHARED + rest for rest in random_prompts(3, 20, 9, 1, 14)] + random_prompts(5, 33)
SAMPLING = {
    "greedy": {"run_ahead": False},
    "sampled and overlapped": {"run_ahead": True, "temperature": 0.9, "seed": 3}
    | {"top_k": 40, "top_p": 0.95, "min_p": 0.01},
}
TIGHT = {"kv_tokens": 112, "block_size": 4}
# Each with what must have happened for the case to prove anything.
VARIANTS = {
    "static": ({"cache": "static"}, None),
    "two static slots": ({"cache": "static", "kv_tokens": 128, "max_length": 64}, None),
    "none": ({"cache": "none"}, None),
    "none, short of room": ({"cache": "none", "step_tokens": 50, **TIGHT}, None),
    "chunks of 1": ({"step_tokens": 1}, None),
    "chunks of 7": ({"step_tokens": 7, "block_size": 5}, None),
    "static batches": ({"batching": "static", "max_batch": 3}, None),
    "preempt": (TIGHT, "evicted"),
    "preempt in chunks": ({"step_tokens": 9, **TIGHT}, "evicted"),
    "reserve": ({"pressure": "reserve", "kv_tokens": 160, "block_size": 4}, "paused"),
    "prefix": ({"prefix_cache": True, "block_size": 8}, "hit"),
    "prefix, preempt": ({"prefix_cache": True, "step_tokens": 16, **TIGHT}, "evicted"),
    "prefix, reserve": ({"prefix_cache": True, "pressure": "reserve", **TIGHT}, "paused"),
}


@pytest.fixture(scope="module", params=SAMPLING)
def alone(request, tiny_model):
    settings = {"max_tokens": 12, **SAMPLING[request.param]}
    alone = settings | {"max_batch": 1, "run_ahead": False}
    return settings, run_engine(tiny_model, PROMPTS, **alone).outputs


def prefix_hits(facts):
    return sum(event.tokens for event in facts.events if event.kind == "admitted")


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_policy_gives_the_same_tokens(tiny_model, alone, variant):
    (sampling, expected), (settings, proof) = alone, VARIANTS[variant]
    facts = run_engine(tiny_model, PROMPTS, **sampling, **settings)
    assert facts.outputs == expected
    if proof:
        assert prefix_hits(facts) if proof == "hit" else facts.count(proof)


def test_neighbours_do_not_change_a_seeded_output(tiny_model):
    requests = [{"prompt": "x" * seed, "output": {"seed": seed}} for seed in range(5, 13)]
    settings = {"temperature": 1.0, "max_tokens": 12, "ignore_eos": True}
    among = run_engine(tiny_model, requests=requests, **settings).outputs
    assert run_engine(tiny_model, ["x" * 11], seed=11, **settings).outputs == [among[6]]
    assert run_engine(tiny_model, ["x" * 11], seed=12, **settings).outputs != [among[6]]


def test_a_run_starts_cold_unless_asked(tiny_model):
    settings = {"prefix_cache": True, "max_tokens": 12, "ignore_eos": True}
    prompt = random_prompts(40)[0]
    run_engine(tiny_model, [prompt], **settings)
    cold = run_engine(tiny_model, [prompt], **settings)
    assert prefix_hits(cold) == cold.setup.warm_blocks == 0

    next_turn = prompt + cold.outputs[0] + random_prompts(30, seed=5)[0]
    warm = run_engine(tiny_model, [next_turn], warm_prefix=True, **settings)
    assert prefix_hits(warm) == 48
    assert warm.outputs == run_engine(tiny_model, [next_turn], **settings).outputs


def test_scores_survive_preemption(tiny_model):
    scored = {"prompt_token_ids": random_prompts(44)[0], "output": {"prefill_only": True}}
    decoding = {"prompt_token_ids": [1, 2, 3], "output": {"max_tokens": 30, "ignore_eos": True}}
    settings = {"kv_tokens": 48, "block_size": 4, "step_tokens": 6}
    crowded = run_engine(tiny_model, requests=[decoding, scored], **settings)
    alone = run_engine(tiny_model, requests=[scored])
    assert crowded.count("evicted")
    assert crowded.ends[1].prompt_logprobs == pytest.approx(alone.ends[0].prompt_logprobs, abs=1e-4)
    assert (crowded.logits[1] - alone.logits[0]).abs().max() < 1e-4


def test_a_cancelled_run_keeps_its_tokens_and_ends_every_request(tiny_model, alone):
    sampling, expected = alone
    facts = Facts(cancel_after=4)
    run_engine(tiny_model, PROMPTS, facts=facts, concurrency=2, **sampling)
    assert [end.finish_reason for end in facts.ends.values()] == ["cancelled"] * len(PROMPTS)
    assert facts.outputs[0] == expected[0][: 5 if sampling["run_ahead"] else 4]
