"""Schemas, penalties, scoring and the default sampling, through the official client."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from api_servers import MODEL, OLD_ENDPOINT, api_server
from engine_runs import expected_logits, run_engine
from schemas import SCHEMAS
from stepscope.config.stored import config_of
from stepscope.workloads.sources.replay import replay_config
from tiny_models import BOS, EOS
from waiting import eventually

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]
USER = {"role": "user", "content": "Hello"}
THROUGH_EOS = {"ignore_eos": True}


@pytest.fixture(scope="module")
def api(tiny_model, tmp_path_factory):
    flags = ("--max-length", 1024, "--prefix-cache", "--policy", "priority")
    with api_server(tmp_path_factory.mktemp("api"), tiny_model, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def following(schema):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    }


def chain_of_references(length):
    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$defs": links | {f"d{length}": {}}, "$ref": "#/$defs/d0"}


def recorded_settings(api, reply):
    request = api.recorded_end(reply).request
    return api.reader.requests(request, request + 1)[0].settings


def test_200_sampled_answers_under_five_schemas_all_validate(api):
    def answers(schema):
        return api.chat(n=40, seed=0, **following(schema)).choices

    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(answers, SCHEMAS.values()))
    assert sum(map(len, replies)) == 200
    for schema, choices in zip(SCHEMAS.values(), replies, strict=True):
        assert len({choice.message.content for choice in choices}) > 3
        for choice in choices:
            assert choice.finish_reason == "stop"
            answer, formats = json.loads(choice.message.content), jsonschema.FormatChecker()
            jsonschema.validate(answer, schema, format_checker=formats)


def test_the_client_parses_an_answer_into_its_own_class(api):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    asked = {"model": MODEL, "messages": [USER], "response_format": Verdict}
    assert isinstance(api.client.chat.completions.parse(**asked).choices[0].message.parsed, Verdict)
    with api.client.chat.completions.stream(**asked) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Verdict)


def test_pydantics_unions_and_formats_are_followed(api):
    class Cat(pydantic.BaseModel, extra="forbid"):
        kind: Literal["cat"] = "cat"

    class Dog(pydantic.BaseModel, extra="forbid"):
        kind: Literal["dog"] = "dog"

    class Home(pydantic.BaseModel, extra="forbid"):
        format: Cat | Dog = pydantic.Field(discriminator="kind")
        file: Path

    reply = api.chat(n=12, seed=0, logit_bias={"1": 3}, **following(Home.model_json_schema()))
    homes = [Home.model_validate_json(choice.message.content) for choice in reply.choices]
    assert {home.format.kind for home in homes} == {"cat", "dog"}


def test_the_longest_chain_of_references_that_is_taken_compiles(api):
    assert api.chat(max_tokens=2, **following(chain_of_references(399))).choices


def test_too_many_scores_are_refused(api):
    with pytest.raises(openai.BadRequestError, match="over 1,000,000 log-probabilities"):
        api.complete([5] * 500, n=128, extra_body={"prompt_logprobs": 20})


def test_json_mode_gives_an_object(api):
    closing = {"92": 100}
    reply = api.chat(response_format={"type": "json_object"}, logit_bias=closing, seed=0)
    assert json.loads(reply.choices[0].message.content) == {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"$ref": "#/$defs/lost"}, "cannot be enforced"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"enum": [f"word {n}" for n in range(30_000)]}, "over 256 KiB"),
        (chain_of_references(2000), "refers to 2,001 definitions"),
        ({"$ref": "#"}, "no text fits it"),
        ({"properties": {f"p{n}": {"type": "null"} for n in range(3000)}}, "too big"),
    ],
)
def test_a_faulty_schema_fails_only_its_own_request(api, schema, message):
    stream = api.chat(stream=True, max_tokens=100, extra_body=THROUGH_EOS)
    with pytest.raises(openai.BadRequestError, match=message):
        api.chat(**following(schema))
    assert list(stream)[-1].choices[0].finish_reason == "length"


def test_penalties_and_the_others_give_what_a_run_does(api, tiny_model):
    standard = {"presence_penalty": -0.5, "frequency_penalty": 0.3, "logit_bias": {"40": 3}}
    standard |= {"max_tokens": 30, "temperature": 0}
    extra = {"repetition_penalty": 1.3, "min_tokens": 10, "stop_token_ids": [40], "priority": -3}
    reply = api.chat(**standard, extra_body=extra)
    request = api.recorded_end(reply).request
    (expected,) = run_engine(tiny_model, ["Hello"], **standard, **extra).outputs
    assert api.reader.token_ids(request) == expected and 40 not in expected[:10]
    assert recorded_settings(api, reply)["priority"] == -3


def test_priority_reaches_the_policy(tiny_model, tmp_path):
    with api_server(tmp_path, tiny_model, "--max-batch", 1, "--policy", "priority") as api:
        asked = {"stream": True, "extra_body": THROUGH_EOS}
        with api.chat(**asked) as blocking:
            next(iter(blocking))
            waiting = [
                api.chat(stream=True, max_tokens=1, extra_body={"priority": p}) for p in (5, -5, 0)
            ]
            eventually(lambda: api.reader.request_count() == 4)
        assert all(list(stream) for stream in waiting)
        eventually(lambda: api.reader.ended_request_count() == 4)
        admitted = [e.request for e in api.reader.request_events() if e.kind == "admitted"]
        assert admitted == [0, 2, 3, 1]


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_scores_the_prompt_as_transformers_does_even_if_it_is_cached(
    api, tiny_model, max_tokens
):
    text = "Żółw, and enough text to fill two blocks."
    ids = AutoTokenizer.from_pretrained(tiny_model).encode(text)
    rows = expected_logits(tiny_model, ids)[:-1].log_softmax(1)
    asked = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    reply = api.complete([ids, ids[:3]], **asked)
    assert reply.usage.completion_tokens == 2 * max_tokens
    by_ids, shorter = (choice.logprobs for choice in reply.choices)
    assert len(shorter.tokens) == 3 + max_tokens and reply.choices[0].text.startswith(f"<s>{text}")
    (choice,) = api.complete(text, **asked).choices
    assert choice.text.startswith(text)
    for scores in (by_ids, choice.logprobs):
        assert len(scores.tokens) == len(ids) + max_tokens
        first, *own = scores.token_logprobs[: len(ids)]
        assert (first, scores.top_logprobs[0]) == (None, None)
        assert own == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=1e-3)
        best = [max(top.values()) for top in scores.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(rows.amax(1).tolist(), abs=1e-3)
    offsets = choice.logprobs.text_offset
    assert offsets[:9] == [0, 0, 0, 1, 1, 2, 2, 3, 4] and offsets[len(ids) - 1] == len(text) - 1

    chunks = [chunk.choices[0] for chunk in api.complete(text, stream=True, **asked)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [at for c in chunks if c.logprobs for at in c.logprobs.text_offset] == offsets


def test_prompt_logprobs_have_vllms_format(api, tiny_model):
    asked, ids = {"max_tokens": 1, "extra_body": {"prompt_logprobs": 2}}, [BOS, 5, 9, EOS]
    first, *listed = api.complete(ids, **asked).choices[0].prompt_logprobs
    rows = expected_logits(tiny_model, ids)[:-1].log_softmax(1)
    assert first is None
    for token, scores, row in zip(ids[1:], listed, rows, strict=True):
        assert set(map(int, scores)) == {token, *row.topk(2).indices.tolist()}
        for each, score in scores.items():
            assert score["logprob"] == pytest.approx(float(row[int(each)]), abs=1e-3)
            assert score["rank"] == (row >= row[int(each)]).sum()
    assert listed[-1][str(EOS)]["decoded_token"] == "</s>"
    chat = api.chat(**asked)
    assert len(chat.prompt_logprobs) == chat.usage.prompt_tokens
    assert len(next(iter(api.chat(stream=True, **asked))).prompt_logprobs) == len(
        chat.prompt_logprobs
    )


def test_without_a_temperature_choices_differ_and_a_top_p_of_0_is_greedy(api):
    def texts(**asked):
        reply = api.chat(n=4, max_tokens=12, extra_body=THROUGH_EOS, **asked)
        return {choice.message.content for choice in reply.choices}

    assert len(texts()) == 4 and recorded_settings(api, api.chat(max_tokens=1))["temperature"] == 1
    assert texts(top_p=0) == texts(temperature=0) and len(texts(top_p=0)) == 1


RECOMMENDED = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
GREEDY = {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [(("--top-k", 0), RECOMMENDED | {"top_k": 0}), (("--temperature", 0), GREEDY)],
)
def test_the_generation_config_is_the_default_of_last_resort(tiny_model, tmp_path, flags, expected):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(RECOMMENDED | {"do_sample": True}))
    with api_server(tmp_path, model, *flags) as api:
        assert expected.items() <= recorded_settings(api, api.chat(max_tokens=1)).items()
        own = recorded_settings(api, api.chat(max_tokens=1, temperature=0.2))
        assert (own["temperature"], own["top_p"], own["repetition_penalty"]) == (0.2, 1, 1)
    replay = replay_config(api.store, api.run, config_of(api.run))
    assert expected.items() <= dict(replay).items()
    first, second = map(json.loads, Path(replay.workload).read_text().splitlines())
    assert expected.keys().isdisjoint(first) and second["temperature"] == 0.2


def test_the_role_comes_alone_so_that_the_client_lists_each_logprob_once(api):
    asked = {"max_tokens": 6, "logprobs": True, "extra_body": THROUGH_EOS}
    first = next(iter(api.chat(stream=True, **asked))).choices[0]
    assert (first.delta.role, first.delta.content, first.logprobs) == ("assistant", "", None)
    with api.client.chat.completions.stream(model=MODEL, messages=[USER], **asked) as stream:
        (choice,) = stream.until_done().current_completion_snapshot.choices
    assert len(choice.logprobs.content) == 6
