"""Stop conditions in the middle of an accepted path, and drafters that do not fit."""

import json
import shutil

import pytest

from engine_runs import run_engine
from stepscope.errors import InputError
from tiny_models import save_tiny_model


def with_itself_as_drafter(model, **settings):
    """Every draft is right, so steps give 7 tokens."""
    drafter = {"speculate": "draft", "draft_model": model, "draft_tokens": 6}
    return [run_engine(model, ["hello"], **each, **settings) for each in ({}, drafter)]


def assert_same_ending(plain, drafted, reason):
    assert drafted.outputs == plain.outputs
    assert drafted.ends[0][:5] == plain.ends[0][:5]
    assert drafted.ends[0].finish_reason == reason
    assert len(drafted.steps) + sum(s.accepted_tokens for s in drafted.steps) == len(plain.steps)


def drafts_of(facts):
    """(drafted, accepted) for each step that had drafts."""
    return [(s.drafted_tokens, s.accepted_tokens) for s in facts.steps if s.drafted_tokens]


@pytest.mark.parametrize(
    ("max_tokens", "chains"), [(1, []), (2, []), (3, [1]), (8, [6]), (12, [6, 3])]
)
def test_the_length_limit_shortens_the_last_chain(tiny_model, max_tokens, chains):
    plain, drafted = with_itself_as_drafter(tiny_model, max_tokens=max_tokens, logprobs=3)
    assert_same_ending(plain, drafted, "length")
    assert drafts_of(drafted) == [(length, length) for length in chains]
    for ours, theirs in zip(drafted.tokens(0), plain.tokens(0), strict=True):
        assert [id for id, _ in ours.top_logprobs] == [id for id, _ in theirs.top_logprobs]


def test_a_stop_string_cuts_an_accepted_path(tiny_model):
    text = run_engine(tiny_model, ["hello"], max_tokens=30).ends[0].text
    stop = next(letter for letter in text[2:] if letter.isascii() and letter not in text[:2])
    plain, drafted = with_itself_as_drafter(tiny_model, stop=stop)
    assert_same_ending(plain, drafted, "stop")
    assert 0 < drafted.steps[-1].accepted_tokens < drafted.steps[-1].drafted_tokens


def test_eos_cuts_an_accepted_path(tiny_model, tmp_path):
    third = run_engine(tiny_model, ["hello"], max_tokens=3).outputs[0][2]
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": third}))
    plain, drafted = with_itself_as_drafter(folder)
    assert_same_ending(plain, drafted, "eos")
    assert drafts_of(drafted) == [(6, 1)]


def test_each_request_has_its_own_lookahead(tiny_model):
    requests = [
        {"prompt": "hello", "output": {"lookahead": size}} for size in ("2,3,0", [20, 3, 0])
    ]
    facts = run_engine(tiny_model, requests=requests, speculate="lookahead", max_tokens=4)
    assert facts.records[1].spans[2::3] == [4, 40]


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    draft = save_tiny_model(tmp_path / "draft", tokenizer=False, vocab_size=300)
    with pytest.raises(InputError, match="vocab_size is 300, not 258"):
        run_engine(tiny_model, ["hello"], speculate="draft", draft_model=draft)


def test_a_repeating_prompt_has_the_same_output_with_drafts_and_without(tiny_model):
    settings = {"prompts": ["red blue red blue red"], "max_tokens": 64, "ignore_eos": True}
    plain = run_engine(tiny_model, **settings)
    drafted = run_engine(tiny_model, speculate="ngram", **settings)
    assert drafts_of(drafted)
    assert_same_ending(plain, drafted, "length")


def test_a_draft_model_may_pad_the_same_vocabulary(tiny_model, tmp_path):
    padded = save_tiny_model(tmp_path / "padded", vocab_size=400)
    for target, draft in ((tiny_model, padded), (padded, tiny_model)):
        plain = run_engine(target, ["hello"], max_tokens=12)
        drafted = run_engine(target, ["hello"], max_tokens=12, speculate="draft", draft_model=draft)
        assert drafts_of(drafted)
        assert drafted.outputs == plain.outputs


def test_a_draft_model_reads_a_warm_prefix_for_itself(tiny_model):
    settings = {"prefix_cache": True, "max_tokens": 12, "speculate": "draft"}
    for warm in (False, True):
        facts = run_engine(
            tiny_model, ["hello " * 9], draft_model=tiny_model, warm_prefix=warm, **settings
        )
        assert bool(facts.setup.warm_blocks) == warm
        assert drafts_of(facts) == [(4, 4), (4, 4)]
