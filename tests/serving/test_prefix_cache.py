"""The prefix cache as clients see it, and what the record says of each miss."""

import json
from functools import partial

import openai
import pytest

import stepscope
from agent_models import TOOLS
from api_servers import MODEL, OLD_ENDPOINT, api_server
from schemas import SCHEMAS
from stepscope.analysis.memory.block_map import block_map_at
from stepscope.analysis.memory.prefix_misses import prefix_misses
from stepscope.config.stored import config_of
from stepscope.workloads.sources.replay import replay_config
from tiny_vision import image_part, save_picture, save_vision_model, seen_logits
from waiting import eventually

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]
GAUGE = "stepscope:kv_cached_blocks"
FLAGS = ("--prefix-cache", "--block-size", 8, "--temperature", 0)
RULES = "You are a careful agent. The time is {}. Answer briefly, and never guess."


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api"), tiny_model, *FLAGS, "--kv-tokens", 256) as api:
        yield api
        assert "Traceback" not in api.log.read_text()


@pytest.fixture
def api(served):
    assert served.http.post("/reset_prefix_cache").json() == {"success": True}
    return served


def ask(api, prompt, max_tokens=1, n=1, **extra):
    """The cached tokens that the client is told of, and the record's account of them."""
    reply = api.complete(prompt, max_tokens=max_tokens, n=n, extra_body=extra)
    request = api.recorded_end(reply).request
    (miss,) = prefix_misses(api.reader, request, request + 1)
    assert miss.match.cached_tokens == reply.usage.prompt_tokens_details.cached_tokens
    return miss


def test_hits_the_gauge_and_a_reset(api):
    prompt = list(range(100, 135))
    assert api.metric(GAUGE) == 0
    first, second = ask(api, prompt, n=3), ask(api, prompt)
    assert (first.match.cached_tokens, first.reason) == (0, "nothing shared")
    assert (second.match.cached_tokens, second.reason) == (32, "repeated")
    eventually(lambda: api.metric(GAUGE) == 4)
    *_, last = api.complete(prompt, stream=True, stream_options={"include_usage": True})
    assert last.usage.prompt_tokens_details.cached_tokens == 32

    api.http.post("/reset_prefix_cache")
    assert api.metric(GAUGE) == 0
    after = ask(api, prompt)
    assert (after.match.cached_tokens, after.lost_tokens, after.reason) == (0, 32, "reset")
    assert not block_map_at(api.reader, api.run.setup, api.reader.last_step()).cached.any()


def test_a_reset_leaves_a_running_answer_as_it_was(api):
    asked = {"prompt": list(range(50, 90)), "max_tokens": 200, "extra_body": {"ignore_eos": True}}
    chunks = iter(api.complete(stream=True, **asked))
    text = next(chunks).choices[0].text
    api.http.post("/reset_prefix_cache")
    text += "".join(chunk.choices[0].text for chunk in chunks)
    again = api.complete(**asked)
    assert (again.choices[0].text, again.usage.prompt_tokens_details.cached_tokens) == (text, 0)


def test_a_timestamp_is_shown_where_the_prompts_part(api):
    first = ask(api, RULES.format("09:41:07"))
    ask(api, "You are someone else.")
    miss = ask(api, RULES.format("09:42:30"))
    match = miss.match
    assert (match.earlier, match.shared_tokens, match.cached_tokens) == (
        first.match.request,
        42,
        40,
    )
    assert (match.text_before, match.text[:5], match.earlier_text[:5]) == (
        "The time is 09:4",
        "2:30.",
        "1:07.",
    )
    assert miss.explanation.endswith(f"Token 43 differs from request {match.earlier}'s prompt.")


def test_an_eviction_is_told_from_a_difference(api):
    first = ask(api, [7] * 80)
    ask(api, [8] * 230)
    miss = ask(api, [7] * 70 + [9] * 5)
    assert (miss.match.earlier, miss.reason) == (first.match.request, "evicted, then differed")
    assert miss.lost_tokens == 64 - miss.match.cached_tokens > 0


def test_a_next_turn_matches_the_answer_too(api):
    first = ask(api, [3] * 20, max_tokens=21, ignore_eos=True).match.request
    answer = api.reader.token_ids(first)
    changed = ask(api, [3] * 20 + answer[:5] + [(answer[5] + 1) % 256])
    assert changed.explanation.endswith(f"Token 26 differs from request {first}'s answer.")
    turn = ask(api, [3] * 20 + answer + [4] * 9)
    assert (turn.match.earlier, turn.match.cached_tokens, turn.reason) == (first, 40, "new tokens")


def test_another_salt_shares_nothing_and_scoring_takes_no_hit(api):
    ask(api, [5] * 30)
    assert ask(api, [5] * 30, cache_salt="mine").reason == "nothing shared"
    assert ask(api, [5] * 30, prompt_logprobs=0).reason == "scored"


def test_tokenize_and_detokenize_undo_each_other(api):
    tokens = api.http.post("/tokenize", json={"prompt": "Żółw"}).json()["tokens"]
    assert api.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "<s>Żółw"}
    for faulty in ([258], [-1], "text"):
        assert api.http.post("/detokenize", json={"tokens": faulty}).status_code == 400
    assert api.http.post("/tokenize", json={"messages": [], "model": MODEL}).status_code == 400


def test_a_private_record_has_the_position_and_no_word_of_the_request(tiny_model, tmp_path):
    secret = "quokka"
    with api_server(tmp_path, tiny_model, *FLAGS, "--private") as api:
        ask(api, RULES.format("09:41"))
        miss = ask(api, RULES.format(secret), prompt_logprobs=2)
        assert (miss.match.shared_tokens, miss.match.differs, miss.match.text) == (38, True, "")
        named = {"tools": [{"name": secret}], "tool_choice": secret}
        for extra in (
            named,
            {"json_schema": {"const": secret}},
            {"chat_template_kwargs": {"a": secret}},
        ):
            api.recorded_end(api.chat(max_tokens=60, extra_body=extra))
        assert api.reader.prompt_top_logprobs() == {}
    files = [file for file in (tmp_path / "home").rglob("*") if file.is_file()]
    assert files and not any(secret.encode() in file.read_bytes() for file in files)


def test_a_replay_sends_an_agents_requests_as_they_were(tiny_model, tmp_path, monkeypatch):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "Hi", "name": "ann"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain."},
    ]
    with api_server(tmp_path, tiny_model, "--max-length", 1024) as api:
        create = partial(api.client.chat.completions.create, model=MODEL, max_tokens=40)
        for messages, extra in [
            (chat, {"tools": TOOLS, "tool_choice": "required", "frequency_penalty": 1}),
            (chat[:1], {"json_schema": SCHEMAS["flat"], "logit_bias": {"70": 2}}),
            (chat[:2], {"tools": TOOLS, "tool_choice": "weather"}),
            (chat[:1], {"logit_bias": {"70": 100}, "stop_token_ids": [70], "min_tokens": 8}),
            ([chat[0], {"role": "assistant", "content": "So"}], {"continue_final_message": True}),
        ]:
            api.recorded_end(create(messages=messages, extra_body=extra))
    monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "home"))
    replay = stepscope.run(replay_config(api.store, api.run, config_of(api.run)))
    for again, first in zip(replay.requests, stepscope.load(api.run_id).requests, strict=True):
        assert (again.prompt_token_ids, again.token_ids) == (
            first.prompt_token_ids,
            first.token_ids,
        )


def test_images_come_as_data_urls_and_each_has_its_own_prefix(tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen2_5_vl")
    one, two = (save_picture(tmp_path / f"{n}.png", 84, 56, seed=n) for n in range(2))
    text = {"type": "text", "text": "Compare these two pictures:"}
    with api_server(tmp_path, model, *FLAGS, "--max-length", 1024) as api:
        for pictures in ([one, two], [one, one], []):
            reply = api.chat([text, *map(image_part, pictures), text], max_tokens=4, logprobs=True)
            request = api.recorded_end(reply).request
            (row,), output = (
                api.reader.requests(request, request + 1),
                api.reader.token_ids(request),
            )
            rows = seen_logits(pictures, model, row.prompt_token_ids + output)[-5:-1].log_softmax(1)
            scores = [token.logprob for token in reply.choices[0].logprobs.content]
            assert scores == pytest.approx(rows.amax(1).tolist(), abs=1e-3)
            assert "base64" not in json.dumps(row.messages)
        differing = prefix_misses(api.reader)[1].match
        assert differing.text.startswith("[image") and differing.text != differing.earlier_text
        assert len(api.reader.images()) == 2

        wide = image_part(save_picture(tmp_path / "wide.png", 840, 560))
        with pytest.raises(openai.BadRequestError, match="The first 2 of the images take"):
            api.chat([wide] * 16)
        for url, message in [
            (f"{api.url}/health", "fetches nothing"),
            ("data:image/png;base64,AAAA", "image 1 is not an image"),
            ("data:image/png;base64,A", "image 1 cannot be read"),
        ]:
            with pytest.raises(openai.BadRequestError, match=message):
                api.chat([{"type": "image_url", "image_url": {"url": url}}])

    workload = tmp_path / "chats.jsonl"
    content = [text, image_part(one), image_part(two), text]
    workload.write_text(json.dumps({"messages": [{"role": "user", "content": content}]}))
    config = stepscope.RunConfig(model=model, workload=workload, max_tokens=4, device="cpu")
    assert stepscope.run(config).requests[0].token_ids == api.reader.token_ids(0)


def test_a_model_without_a_vision_tower_refuses_an_image(api, tmp_path):
    with pytest.raises(openai.BadRequestError, match="takes no images"):
        api.chat([image_part(save_picture(tmp_path / "a.png", 8, 8))])
