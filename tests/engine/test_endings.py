"""How a request ends, and what the step rows say on the way."""

import json
import shutil
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from edited_models import edit_tensors
from engine_runs import Facts, random_prompts, run_engine
from stepscope.errors import InputError
from stepscope.workloads.arrivals import Arrivals
from tiny_models import BOS, byte_tokenizer


@pytest.fixture(scope="module")
def free_run(tiny_model):
    return run_engine(tiny_model, ["hello"], max_tokens=40, ignore_eos=True)


@pytest.fixture
def early_eos(tiny_model, free_run, tmp_path):
    """The model, with its third token for "hello" declared an EOS, and settings to be ignored."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    generation = {"eos_token_id": [999, free_run.outputs[0][2]], "do_sample": True, "top_k": 2}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.mark.parametrize("run_ahead", [False, True])
def test_eos_ends_the_output_and_a_token_computed_past_it_is_dropped(
    early_eos, free_run, run_ahead
):
    facts = run_engine(early_eos, ["hello"], run_ahead=run_ahead)
    assert facts.outputs == [free_run.outputs[0][:3]]
    assert facts.ends[0].finish_reason == "eos"
    assert facts.ends[0].text == byte_tokenizer().decode(facts.outputs[0][:2])
    assert sum(step.output_tokens for step in facts.steps) == facts.ends[0].output_tokens == 3


def test_ignore_eos_goes_on(early_eos, free_run):
    facts = run_engine(early_eos, ["hello"], max_tokens=40, ignore_eos=True)
    assert (facts.outputs, facts.ends[0].finish_reason) == (free_run.outputs, "length")


def test_the_streamed_text_is_the_decoded_output(free_run):
    text = byte_tokenizer().decode(free_run.outputs[0], skip_special_tokens=True)
    assert "".join(token.text for token in free_run.tokens(0)) == free_run.ends[0].text == text


@pytest.mark.parametrize("run_ahead", [False, True])
def test_a_stop_string_ends_the_output_before_it(tiny_model, free_run, run_ahead):
    text = free_run.ends[0].text
    stop = next(letter for letter in text[5:] if letter.isascii())
    facts = run_engine(tiny_model, ["hello"], stop=stop, ignore_eos=True, run_ahead=run_ahead)
    assert (facts.ends[0].text, facts.ends[0].finish_reason) == (text.partition(stop)[0], "stop")


def test_the_template_and_the_tokenizer_give_one_bos(free_run):
    assert free_run.requests[0].prompt_token_ids.count(BOS) == 1


def test_a_request_that_can_never_fit_is_rejected_and_the_rest_go_on(tiny_model):
    facts = run_engine(tiny_model, random_prompts(65, 5), kv_tokens=64, ignore_eos=True)
    rejected, served = facts.ends[0], facts.ends[1]
    assert rejected.finish_reason == "rejected"
    assert "65" in rejected.error and "64" in rejected.error
    assert (served.finish_reason, served.output_tokens) == ("length", 59)


def test_a_run_of_which_nothing_fits_is_bad_input(tiny_model):
    facts = Facts()
    with pytest.raises(InputError, match="the model's limit is 8,192 tokens"):
        run_engine(tiny_model, random_prompts(9000), facts=facts)
    assert facts.ends[0].finish_reason == "rejected"


@pytest.mark.parametrize(
    "settings",
    [{"max_batch": 1}, {"run_ahead": True, "temperature": 0.1, "top_k": 3}, {"speculate": "ngram"}],
    ids=str,
)
def test_a_request_whose_logits_are_not_numbers_fails_alone(
    tiny_model, tmp_path, monkeypatch, settings
):
    """Its first block is that of the next prompt, which must not take it from the prefix cache."""
    folder, name = shutil.copytree(tiny_model, tmp_path / "model"), "model.embed_tokens.weight"
    table = load_file(folder / "model.safetensors")[name]
    edit_tensors(folder, {name: table.index_fill(0, torch.tensor(BOS), torch.nan)})
    opening, other = random_prompts(20, 7)
    prompts = [[*opening, BOS], other, [*opening, 1]]
    settings = settings | {"max_tokens": 4, "prefix_cache": True, "concurrency": 2}
    with pytest.raises(InputError, match="not numbers in step 0"):
        run_engine(folder, prompts, **settings)

    monkeypatch.setattr(Arrivals, "continues_after_failure", True)
    facts = run_engine(folder, prompts, **settings)
    assert facts.ends[0].finish_reason == "failed" and "not numbers" in facts.ends[0].error
    assert facts.outputs == [[], *run_engine(folder, [other, *prompts[1:]], **settings).outputs[1:]]


@pytest.mark.parametrize(
    ("settings", "allocated"), [({}, 64), ({"cache": "static", "max_length": 64}, 128)]
)
def test_a_row_tells_allocated_from_filled(tiny_model, settings, allocated):
    facts = run_engine(tiny_model, random_prompts(17, 17), kv_tokens=128, max_tokens=2, **settings)
    first, last = facts.steps
    assert (first.kv_capacity_tokens, first.kv_allocated_tokens) == (128, allocated)
    assert (first.kv_filled_tokens, first.prefill_tokens, first.decode_tokens) == (34, 34, 0)
    assert (last.kv_filled_tokens, last.kv_read_tokens, last.running) == (36, 36, 2)


def test_no_cache_recomputes_everything_for_each_token(tiny_model):
    facts = run_engine(tiny_model, random_prompts(10), cache="none", max_tokens=3, ignore_eos=True)
    counts = [(s.prefill_tokens, s.recomputed_tokens, s.decode_tokens) for s in facts.steps]
    assert counts == [(10, 0, 0), (0, 10, 1), (0, 11, 1)]


def test_step_times_add_up_and_leave_out_the_wait_for_arrivals(tiny_model, monkeypatch):
    waits, wait = [], Arrivals.wait
    monkeypatch.setattr(Arrivals, "wait", lambda self, now: waits.append(now) or wait(self, now))
    requests = [{"prompt": "now"}, {"prompt": "later", "arrival_s": 0.3}]
    settings = {"max_tokens": 3, "ignore_eos": True, "concurrency": 1}
    steps = run_engine(tiny_model, requests=requests, **settings).steps
    for before, step in pairwise(steps[:3]):
        assert step.step_ms == pytest.approx((step.time_s - before.time_s) * 1e3)
    began_s = steps[3].time_s - steps[3].step_ms / 1e3
    assert not any(began_s < waited_s < steps[3].time_s for waited_s in waits)
    assert all(step.device_ms <= step.step_ms for step in steps)
