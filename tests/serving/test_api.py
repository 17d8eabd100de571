"""The API through the official client, against transformers and against the record."""

import json

import openai
import pytest
import torch
from transformers import AutoTokenizer

from api_servers import MODEL, OLD_ENDPOINT, api_server
from engine_runs import expected_logits
from tiny_models import EOS

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]
MAX_LENGTH = 64
THROUGH_EOS = {"extra_body": {"ignore_eos": True}}
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def api(tiny_model, tmp_path_factory):
    flags = ("--max-length", MAX_LENGTH, "--prefix-cache", "--temperature", 0)
    with api_server(tmp_path_factory.mktemp("api"), tiny_model, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model)


def greedy(model, prompt, count):
    """transformers' tokens, and the log-probabilities at each."""
    ids = list(prompt)
    for _ in range(count):
        logits = expected_logits(model, ids)
        ids.append(int(logits[-1].argmax()))
    return ids[len(prompt) :], logits[-count:].log_softmax(-1)


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


def test_it_lists_its_model_and_is_healthy(api):
    (model,) = api.client.models.list()
    assert (model.id, model.max_model_len) == (MODEL, MAX_LENGTH)
    assert api.client.models.retrieve(MODEL) == model
    assert api.http.get("/health").status_code == 200


def test_a_completion_is_transformers_own(api, tokenizer, tiny_model):
    prompt = tokenizer.encode("Hello")
    tokens, logprobs = greedy(tiny_model, prompt, 16)
    for given in ("Hello", prompt):
        reply = api.complete(given, logprobs=2, **THROUGH_EOS)
        (choice,) = reply.choices
        assert choice.text == tokenizer.decode(tokens, skip_special_tokens=True)
        assert choice.finish_reason == "length"
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 16)
        assert reply.usage.total_tokens == len(prompt) + 16
        best = logprobs.topk(2).values
        assert choice.logprobs.token_logprobs == pytest.approx(best[:, 0].tolist(), abs=1e-3)
        others = [list(top.values()) for top in choice.logprobs.top_logprobs]
        assert torch.allclose(torch.tensor(others), best, atol=1e-3)
        assert api.recorded_end(reply).text == choice.text


def test_a_chat_is_transformers_own_and_its_bytes_decode_to_it(api, tokenizer, tiny_model):
    tokens, logprobs = greedy(tiny_model, chat_ids(tokenizer), 24)
    parts = [{"type": "text", "text": "Hello"}]
    reply = api.chat(parts, max_completion_tokens=24, logprobs=True, top_logprobs=3, **THROUGH_EOS)
    (choice,) = reply.choices
    assert (reply.object, choice.message.role) == ("chat.completion", "assistant")
    assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
    assert reply.usage.prompt_tokens == len(chat_ids(tokenizer))
    scored = choice.logprobs.content
    others = [[other.logprob for other in token.top_logprobs] for token in scored]
    assert torch.allclose(torch.tensor(others), logprobs.topk(3).values, atol=1e-3)
    joined = bytes(byte for token in scored for byte in token.bytes)
    assert joined.decode(errors="replace") == tokenizer.decode(tokens)


def test_streams_add_up_to_the_whole_reply(api):
    asked = {"max_tokens": 30, "n": 2, "temperature": 1, "seed": 5, **THROUGH_EOS}
    streamed = {"stream": True, "stream_options": {"include_usage": True}}

    whole = api.chat(logprobs=True, **asked)
    *chunks, last = api.chat(logprobs=True, **asked, **streamed)
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]
        scored = [token.bytes for each in own if each.logprobs for token in each.logprobs.content]
        assert scored == [token.bytes for token in choice.logprobs.content]

    whole = api.complete(logprobs=0, **asked)
    *chunks, last = api.complete(logprobs=0, **asked, **streamed)
    assert last.usage == whole.usage
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        offsets = [at for each in own if each.logprobs for at in each.logprobs.text_offset]
        assert offsets == choice.logprobs.text_offset


def test_a_stream_ends_with_done_and_has_usage_only_if_asked(api):
    response = api.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    *events, done, rest = response.text.split("\n\n")
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, rest) == ("data: [DONE]", "")
    assert events and not any("usage" in json.loads(e.removeprefix("data: ")) for e in events)


def test_choice_i_has_seed_plus_i_and_no_seed_samples_anew(api):
    def texts(prompt="Hello", **options):
        reply = api.complete(prompt, temperature=1, top_p=0.95, **options, **THROUGH_EOS)
        assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
        return [choice.text for choice in reply.choices]

    alone = [texts(prompt, seed=seed)[0] for prompt in ("Hello", "Bye") for seed in (-1, 0)]
    assert texts(["Hello", "Bye"], seed=-1, n=2) == alone
    assert len({*alone, *texts(n=2), *texts()}) == 7


def test_a_stop_string_ends_the_output_and_never_leaks(api):
    asked = {"max_tokens": 50, "temperature": 1, "seed": 1, **THROUGH_EOS}
    text = api.complete(**asked).choices[0].text
    stop = next(text[at : at + 2] for at in range(10, len(text) - 1) if text[at : at + 2].isascii())
    (choice,) = api.complete(stop=stop, **asked).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    chunks = api.complete(stop=["never said", stop], stream=True, **asked)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_a_chat_goes_on_until_eos_or_the_limit(api):
    reply = api.chat(temperature=100, seed=0, n=8)
    first = api.recorded_end(reply).request
    ended = next(choice.index for choice in reply.choices if choice.finish_reason == "stop")
    api.recorded_end(api.complete(max_tokens=1))
    assert api.reader.tokens(first + ended)[-1].token_id == EOS
    assert api.chat(temperature=100, seed=ended, **THROUGH_EOS).usage.total_tokens == MAX_LENGTH


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("frequency_penalty", 2.5),
        ("logit_bias", {"one": 5}),
        ("logit_bias", {"1": 101}),
        ("tools", [{"type": "web_search"}]),
        ("tools", [{"type": "function", "function": {"name": "a b"}}]),
        ("tools", "tools.json"),
        ("tool_choice", {"type": "allowed_tools"}),
        ("response_format", {"type": "yaml"}),
        ("response_format", {"type": "json_schema"}),
        ("chat_template_kwargs", {"messages": []}),
        ("stop_token_ids", [-1]),
        ("functions", [{"name": "f"}]),
        ("echo", True),
        ("temprature", 1),
        ("temperature", -1),
        ("top_p", "high"),
        ("max_tokens", 0),
        ("max_tokens", 10**30),
        ("n", 129),
        ("stop", [""]),
        ("stop", ["x"] * 17),
        ("top_logprobs", 2),
        ("stream_options", {"include_everything": True}),
        ("stream_options", {"include_obfuscation": True}),
        ("messages", []),
        ("messages", [{"role": "wizard", "content": "Hi"}]),
        ("messages", [{"role": "assistant", "content": "Hi", "tool_calls": [{"id": "1"}]}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, name, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        api.chat(stream=True, extra_body={name: value})
    assert (refusal.value.param, refusal.value.type) == (name, "invalid_request_error")


def test_values_that_ask_for_nothing_are_accepted(api):
    neutral = {"frequency_penalty": 0.0, "tools": [], "stop": None, "user": "a", "top_k": -1}
    neutral["function_call"] = "none"
    neutral["stream_options"] = {"include_usage": None, "include_obfuscation": False}
    assert api.chat(max_tokens=1, extra_body=neutral).usage.completion_tokens == 1


def test_a_prompt_that_is_too_long_is_refused_with_both_numbers_and_recorded(api):
    with pytest.raises(openai.BadRequestError, match=r"301 tokens.* 64 tokens") as refusal:
        api.complete(["short", "x" * 300])
    assert refusal.value.code == "context_length_exceeded"
    assert refusal.value.body["message"].endswith("Shorten the prompt.")
    after = api.recorded_end(api.complete()).request
    assert api.reader.request_ends()[after - 1].finish_reason == "rejected"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b"[" * 100_000, 400),
        (b"{}", 400),
        (b'{"prompt": ""}', 400),
        (b'{"prompt": [[]]}', 400),
        (b'{"prompt": [1, "a"]}', 400),
        (b'{"prompt": [258]}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "\\udc00"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "model": "another"}', 404),
        (b" " * (4 * 2**20 + 1), 413),
        ([b" " * 2**20] * 5, 413),  # in chunks, with no length stated
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_body_gets_an_error_in_openais_shape_and_the_engine_goes_on(api, body, status):
    response = api.http.post("/v1/completions", content=iter(body) if type(body) is list else body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert api.complete(max_tokens=1).usage.completion_tokens == 1


def test_other_paths_and_other_sites_are_refused(api):
    responses = [
        api.http.post("/v1/embeddings"),
        api.http.get("/v1/completions"),
        api.http.get("/v1/models", headers={"Host": "site.example"}),
        api.http.post("/v1/completions", json={"prompt": "a"}, headers={"Origin": "null"}),
    ]
    assert [response.status_code for response in responses] == [404, 405, 403, 403]
    assert all(response.json()["error"]["message"] for response in responses)
