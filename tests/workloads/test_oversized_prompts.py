"""A prompt far too long for the model is refused or clipped in little memory, and barely read."""

import json
from pathlib import Path

import openai
import pytest

from api_servers import OLD_ENDPOINT, api_server
from small_machine import cap_memory
from stepscope.models.text.tokenizer import ModelTokenizer
from stepscope.repeats import repeatable_config
from tiny_models import byte_tokenizer
from waiting import eventually
from warm_processes import command, other_process
from workload_helpers import requests_of

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]
SENTENCE = "Four and 20 words go by. "


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", "32")


def in_little_memory(tmp_path, model, *flags):
    (tmp_path / "vast.txt").write_text(SENTENCE * 320_000)
    words = ("run", "--workload", tmp_path / "vast.txt", "--model", model, "--device", "cpu")
    with other_process(cap_memory, 400 * 2**20) as other:
        status, out, errors = other.submit(command, *words, *flags, "--json").result()
    requests = json.loads(out)["requests"]
    assert requests, errors
    return status, requests[0], errors


def test_eight_million_characters_are_clipped_as_a_few_hundred_are(tiny_model, tmp_path):
    flags = ("--clip", "--max-length", 64, "--max-tokens", 4)
    status, request, _ = in_little_memory(tmp_path, tiny_model, *flags)
    chat = [{"role": "user", "content": SENTENCE * 9 + SENTENCE.strip()}]
    whole = byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ending = len("[assistant]") + 1
    assert (status, request["clipped"]) == (0, True)
    assert request["prompt_token_ids"] == whole[: 60 - ending] + whole[-ending:]


def test_eight_million_characters_are_refused_with_no_false_count(tiny_model, tmp_path):
    status, request, errors = in_little_memory(tmp_path, tiny_model)
    assert (status, request["finish_reason"], request["prompt_token_ids"]) == (2, "rejected", [])
    assert "The prompt has over 66," in errors and "limit is 8,192 tokens" in errors


@pytest.mark.parametrize("capacity", [30_000, 300_000])
def test_a_long_prompt_that_is_kept_has_the_library_s_tokens(tiny_model, capacity):
    text, tokenizer = SENTENCE * 10_000, ModelTokenizer(tiny_model)
    settings = {"raw": True, "clip": True, "max_tokens": 1}
    (request,) = requests_of(capacity=capacity, tokenizer=tokenizer, prompts=text, **settings)
    assert request.prompt_token_ids == tokenizer.backend_tokenizer.encode(text).ids[: capacity - 1]


def test_a_server_neither_reads_nor_records_megabytes_that_it_rejects(tiny_model, tmp_path):
    text = SENTENCE * 160_000
    with api_server(tmp_path, tiny_model) as api:
        for send, prompt in ((api.chat, text), (api.complete, text), (api.complete, [7] * 10**5)):
            with pytest.raises(openai.BadRequestError, match=r"has over \d\d,\d+ tok") as refusal:
                send(prompt)
            assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match="has 90,001 tokens"):
            api.complete("日" * 30_000)
        api.recorded_end(api.complete(max_tokens=2))
        ends = eventually(api.reader.request_ends)
    assert [end.finish_reason for end in ends.values()][:4] == ["rejected"] * 4
    assert api.reader.requests()[0].prompt == text[:1000] + "…"
    assert api.store.run_path(api.run_id).stat().st_size < 200_000
    replay = Path(repeatable_config(api.store, api.run).workload).read_text()
    assert json.loads(replay)["prompt"] == "Hello"
