"""Penalties, biases and grammars, against transformers' processors and in every circumstance."""

import json
import weakref
from collections import Counter

import jsonschema
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from engine_runs import (
    CIRCUMSTANCES,
    assert_circumstance_arose,
    expected_logits,
    random_prompts,
    run_engine,
)
from schemas import SCHEMAS
from stepscope.engine.devices import Device
from stepscope.engine.runner.resampler import Resampler
from stepscope.errors import InputError
from stepscope_storage.gc_pause import gc_paused
from tiny_models import EOS

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PROMPTS = random_prompts(30, 9, 21, 14, 25, 17)
OUTPUTS = [
    {"repetition_penalty": 1.8},
    {"presence_penalty": -1.5, "frequency_penalty": 0.4},
    {},
    {"frequency_penalty": 2, "logit_bias": {7: 9, 8: 8.5}},
    {"logit_bias": {EOS: 100, 5: 50}, "stop_token_ids": [5], "min_tokens": 2},
    {"repetition_penalty": 0.6, "presence_penalty": 1, "logit_bias": {PROMPTS[5][0]: 2}},
]
REQUESTS = [{"prompt_token_ids": p, "output": o} for p, o in zip(PROMPTS, OUTPUTS, strict=True)]
UNDER_SCHEMAS = [{"prompt": name, "output": {"json_schema": s}} for name, s in SCHEMAS.items()]


def processed(logits, prompt, output, settings):
    """By OpenAI's formula, and transformers' repetition penalty."""
    scores = logits.clone()
    for token, bias in settings.get("logit_bias", {}).items():
        scores[token] += bias
    repeats = RepetitionPenaltyLogitsProcessor(float(settings.get("repetition_penalty", 1)))
    scores = repeats(torch.tensor([prompt + output]), scores[None])[0]
    for token, count in Counter(output).items():
        scores[token] -= settings.get("presence_penalty", 0)
        scores[token] -= count * settings.get("frequency_penalty", 0)
    if len(output) < settings.get("min_tokens", 0):
        scores[[EOS, *settings.get("stop_token_ids", ())]] = -torch.inf
    return scores


def assert_processed(model, facts):
    for index, (prompt, settings) in enumerate(zip(PROMPTS, OUTPUTS, strict=True)):
        output = facts.outputs[index]
        rows = expected_logits(model, prompt + output)[len(prompt) - 1 :]
        assert output
        for token, logits in zip(facts.tokens(index), rows, strict=False):
            best = processed(logits, prompt, output[: token.position], settings).topk(2)
            assert token.token_id == best.indices[0]
            assert token.gap == pytest.approx(float(-best.values.diff()), abs=1e-3)
            raw = logits.log_softmax(0)[token.token_id]
            assert token.logprob == pytest.approx(float(raw), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("circumstance", CIRCUMSTANCES)
def test_penalties_match_an_independent_calculation(tiny_model, circumstance, device):
    settings = {"max_tokens": 16, "device": device, "dtype": "float32"}
    facts = run_engine(tiny_model, requests=REQUESTS, **settings | CIRCUMSTANCES[circumstance])
    assert_processed(tiny_model, facts)
    assert_circumstance_arose(circumstance, facts)
    assert not any(step.compiled for step in facts.steps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("drafter", ["ngram", "lookahead", "draft"])
def test_speculation_changes_no_token_and_still_serves_the_others(tiny_model, drafter, device):
    plain = {"prompt_token_ids": list(range(256)) * 2}
    settings = {"requests": [*REQUESTS, *UNDER_SCHEMAS, plain], "max_tokens": 24, "top_k": 30}
    drafting = {"speculate": drafter, "draft_model": tiny_model, "run_ahead": True}
    for temperature in (0, 0.8):
        settings["temperature"] = temperature
        facts = run_engine(tiny_model, **settings, **drafting, device=device, dtype="float32")
        assert facts.outputs == run_engine(tiny_model, **settings).outputs
        drafted = {request for each in facts.records for request in each.drafts.nodes[::4]}
        assert len(facts.ends) - 1 in drafted and drafted <= {2, len(facts.ends) - 1}


@pytest.mark.parametrize("device", DEVICES)
def test_a_grammar_gives_the_same_answers_under_preemption_and_overlap(tiny_model, device):
    settings = {"requests": UNDER_SCHEMAS * 2, "temperature": 1, "top_p": 0.9, "max_tokens": 200}
    pressed = {"kv_tokens": 240, "block_size": 4, "step_tokens": 16, "run_ahead": True}
    facts = run_engine(tiny_model, **settings, **pressed, device=device, dtype="float32")
    assert facts.count("evicted") and facts.outputs == run_engine(tiny_model, **settings).outputs
    for index, end in facts.ends.items():
        jsonschema.validate(json.loads(end.text), facts.requests[index].settings["json_schema"])
    masks = [record.masks for record in facts.records if record.tokens]
    assert all(0 <= each.waited_ms <= each.mask_ms and each.requests for each in masks)
    assert not any(step.compiled for step in facts.steps)


@pytest.mark.gpu
@pytest.mark.parametrize("without", ["graphs", "overlap"])
def test_processors_give_a_cpus_answers_on_a_gpus_slower_paths(tiny_model, without):
    settings = {"requests": REQUESTS + UNDER_SCHEMAS, "temperature": 1, "max_tokens": 40}
    facts = run_engine(tiny_model, **settings, **{without: False}, device="cuda", dtype="float32")
    assert facts.outputs == run_engine(tiny_model, **settings).outputs


def test_a_gpus_warm_up_leaves_the_answers_alone_and_nothing_for_the_collector(
    tiny_model, monkeypatch
):
    warm_up, warmed = Resampler.warm_up, []

    def as_on_a_gpu(resampler):
        with monkeypatch.context() as patch:
            patch.setattr(resampler._forward.device, "is_gpu", True)
            patch.setattr(resampler._inputs, "_device", Device("cpu"))  # which pins no memory
            warm_up(resampler)
        warmed.append(weakref.ref(resampler))

    monkeypatch.setattr(Resampler, "warm_up", as_on_a_gpu)
    with gc_paused():
        assert_processed(tiny_model, run_engine(tiny_model, requests=REQUESTS, max_tokens=4))
        assert [each() for each in warmed] == [None]


def test_plain_requests_are_sampled_once(tiny_model, monkeypatch):
    monkeypatch.setattr(Resampler, "__init__", None)
    facts = run_engine(tiny_model, PROMPTS, max_tokens=4, stop_token_ids=[3], top_p=0.5)
    assert all(record.masks is None for record in facts.records)


def test_a_stop_token_ends_the_answer_and_is_not_in_its_text(tiny_model):
    a = {"logit_bias": {64: 100}, "max_tokens": 9}
    facts = run_engine(tiny_model, ["Hi"], **a, stop_token_ids=[64], ignore_eos=True)
    assert (facts.ends[0].finish_reason, facts.ends[0].text, facts.outputs) == ("stop", "", [[64]])


def test_min_tokens_holds_off_stop_strings_and_raises_the_default_length(tiny_model):
    a = {"logit_bias": {64: 100}}
    (end,) = run_engine(tiny_model, ["Hi"], **a, stop="aa", min_tokens=5).ends.values()
    assert (end.finish_reason, end.text, end.output_tokens) == ("stop", "aaaa", 6)
    assert run_engine(tiny_model, ["Hi"], min_tokens=140).ends[0].output_tokens == 140
    own = [{"prompt": "Hi", "output": {"min_tokens": 9}}]
    assert run_engine(tiny_model, requests=own, max_tokens=5).ends[0].output_tokens == 9


def test_a_finished_grammar_outweighs_min_tokens_and_ignore_eos(tiny_model):
    settings = {"json_schema": {"const": 1}, "max_tokens": 12, "temperature": 1, "top_p": 0.5}
    for longer, reason in (({"min_tokens": 10}, "eos"), ({"ignore_eos": True}, "length")):
        (end,) = run_engine(tiny_model, ["Hi"], **settings, **longer).ends.values()
        assert (end.text.strip(), end.finish_reason) == ("1", reason)


def test_a_faulty_schema_rejects_only_its_own_request(tiny_model):
    faulty = {"prompt": "a", "output": {"json_schema": {"type": "text"}}}
    facts = run_engine(tiny_model, requests=[faulty, *UNDER_SCHEMAS[1:2]])
    assert facts.ends[0].error == "json_schema cannot be enforced: Invalid type: text."
    assert [facts.ends[index].finish_reason for index in (0, 1)] == ["rejected", "eos"]
    with pytest.raises(InputError, match="Invalid type"):
        run_engine(tiny_model, requests=[faulty])


def test_a_grammar_that_runs_into_a_dead_end_fails_only_its_own_request(tiny_model):
    endless = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a"}}
    endless["$defs"] = {"a": {"$ref": "#/$defs/a"}}
    requests = [{"prompt": "a", "output": {"json_schema": endless}}, *UNDER_SCHEMAS[1:2]]
    facts = run_engine(tiny_model, requests=requests, run_ahead=True)
    assert [facts.ends[index].finish_reason for index in (0, 1)] == ["failed", "eos"]


@pytest.mark.parametrize("name", ["logit_bias", "stop_token_ids"])
def test_a_token_outside_the_vocabulary_is_refused(tiny_model, name):
    with pytest.raises(InputError, match=f"{name} has the token id 258"):
        run_engine(tiny_model, ["Hi"], **{name: {258: 1} if name == "logit_bias" else [258]})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("circumstance", CIRCUMSTANCES)
def test_a_prompt_is_scored_once_beside_its_answer(tiny_model, circumstance, device):
    settings = {"max_tokens": 12, "ignore_eos": True, "device": device, "dtype": "float32"}
    prompts = [*PROMPTS, [9]]
    facts = run_engine(
        tiny_model, prompts, prompt_logprobs=3, **settings | CIRCUMSTANCES[circumstance]
    )
    scored = sorted(each for record in facts.records for each in record.scored_prompts)
    for (request, logprobs, ranks, top), prompt in zip(scored, prompts, strict=True):
        rows = expected_logits(tiny_model, prompt)[:-1].log_softmax(1)
        own = rows[range(len(rows)), prompt[1:]]
        assert (
            logprobs == facts.ends[request].prompt_logprobs == pytest.approx(own.tolist(), abs=1e-3)
        )
        assert ranks == (1 + (rows > own[:, None]).sum(1)).tolist()
        assert [[token for token, _ in each] for each in top] == rows.topk(3).indices.tolist()
