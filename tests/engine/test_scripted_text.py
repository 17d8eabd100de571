"""A run's and a server's text, from a model whose tokens are known beforehand."""

import pytest

from api_servers import OLD_ENDPOINT, api_server
from engine_runs import run_engine
from scripted_model import ID, save_scripted_model

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return save_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="module")
def api(scripted, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api"), scripted) as running:
        yield running


@pytest.mark.parametrize(
    ("prompt", "stop", "text", "reason"),
    [
        ("rain", [], " falls here often.", "eos"),
        ("rain", [" falls"], "", "stop"),
        ("ask", [], " whyguest waits", "eos"),
        ("ask", ["<|turn|>guest"], " why", "stop"),
    ],
)
def test_an_output_continues_its_prompt_up_to_a_stop(scripted, api, prompt, stop, text, reason):
    end = run_engine(scripted, [prompt], raw=True, stop=stop).ends[0]
    assert (end.text, end.finish_reason) == (text, reason)
    assert api.complete(prompt, stop=stop).choices[0].text == text


def test_the_tokenizer_s_eos_ends_an_output_and_so_does_the_config_s(tmp_path):
    tuned = save_scripted_model(tmp_path, eos_token="<|done|>")
    facts = run_engine(tuned, ["say", "often"], raw=True)
    assert facts.outputs == [[ID["▁yes"], ID["<|done|>"]], [ID["."], ID["</s>"]]]
    assert [end.finish_reason for end in facts.ends.values()] == ["eos", "eos"]


@pytest.mark.parametrize(
    ("prompt", "stop", "text", "offsets"),
    [
        ("rain", [" here!"], " falls here often.", [0, 6, 11, 17]),
        ("rain", ["ls here often."], " fal", [0, 4, 4, 4]),
        ("sky", [], "☔ above", [0, 0, 0, 1]),
        ("ask", ["why?"], " whyguest waits", [0, 4, 4, 9]),
    ],
)
def test_offsets_agree_with_the_text_whatever_is_held_back(api, prompt, stop, text, offsets):
    asked = {"max_tokens": 4, "logprobs": 0, "stop": stop}
    (whole,) = api.complete(prompt, **asked).choices
    assert (whole.text, whole.logprobs.text_offset) == (text, offsets)
    chunks = [chunk.choices[0] for chunk in api.complete(prompt, stream=True, **asked)]
    assert [at for each in chunks if each.logprobs for at in each.logprobs.text_offset] == offsets


def test_drafted_token_texts_keep_their_spaces(scripted):
    facts = run_engine(scripted, ["rain falls here rain"], raw=True, speculate="ngram")
    texts = [each.drafts.token_texts for each in facts.records if each.drafts]
    assert {text for each in texts for text in each.values()} >= {" falls", " here"}


def test_a_later_turn_goes_on_from_the_very_tokens_of_the_turn_before(tmp_path):
    """Like Mistral's, this template puts a space before each answer."""
    model = save_scripted_model(tmp_path)
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ ' ' if not loop.first }}{{ m.content }}{% endfor %}"
    )
    chat = {"prompt": "rain", "later_turns": ["ask"]}
    facts = run_engine(model, requests=[chat], turns=2, max_tokens=2)
    pieces = ("▁rain", "▁falls", "▁here", "▁ask")
    assert facts.requests[1].prompt_token_ids == [ID[piece] for piece in pieces]
