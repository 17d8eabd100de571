"""The longest earlier match, against a search of every request."""

import random
from itertools import takewhile
from types import SimpleNamespace

import pytest

from engine_runs import run_engine
from stepscope.config.requests.output import OutputSettings
from stepscope.models.text.token_text import TokenTexts
from stepscope.scheduler import prefix_history
from stepscope.scheduler.sequence import Sequence


def new_history():
    return prefix_history.PrefixHistory(SimpleNamespace(resets=0), 4, TokenTexts(None))


def shared_length(one, other):
    return len(list(takewhile(bool, map(int.__eq__, one, other))))


def test_it_names_the_latest_of_those_that_share_the_most():
    rng, history, earlier = random.Random(0), new_history(), []
    for index in range(400):
        # These ids share their first byte, and sort otherwise as bytes than as numbers.
        tokens = rng.choices([1, 257, 65_537, 2], k=rng.randint(1, 9))
        match = history.admit(Sequence(index, tokens, OutputSettings()), 0)
        lengths = [(shared_length(tokens, each), n) for n, each in enumerate(earlier)]
        shared, closest = max(lengths, default=(0, None))
        assert (match.shared_tokens, match.earlier) == (shared, closest if shared else None)
        if shared:
            assert match.differs == (shared < min(len(tokens), len(earlier[closest])))
        earlier.append(tokens)


def test_it_forgets_the_oldest_beyond_its_bound(monkeypatch):
    monkeypatch.setattr(prefix_history, "MAX_TOKENS", 250)
    history = new_history()
    matches = [
        history.admit(Sequence(index, [token] * 100, OutputSettings()), 0)
        for index, token in enumerate([1, 2, 3, 1, 3])
    ]
    assert [match.earlier for match in matches] == [None, None, None, None, 2]


@pytest.mark.slow
def test_an_answer_can_be_matched_as_soon_as_its_blocks_are_cached(tiny_model):
    settings = {"max_tokens": 20, "ignore_eos": True, "max_batch": 1, "block_size": 4}
    prompt = list(range(10))
    (answer,) = run_engine(tiny_model, [prompt], **settings).outputs
    prompts = [prompt, prompt + answer]
    facts = run_engine(tiny_model, prompts, prefix_cache=True, run_ahead=True, **settings)
    _, match = (match for record in facts.records for match in record.prefix_matches)
    assert (match.earlier, match.cached_tokens, match.shared_tokens) == (0, 28, 29)
