"""A real llama.cpp server, on a tiny model that is written here. `make test-llama-cpp` runs it."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress

import gguf
import httpx
import numpy as np
import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

import stepscope
from stepscope import RunConfig
from waiting import eventually

SLOTS, WIDTH, HEADS, LAYERS, KEY = 2, 256, 4, 4, "a-key-for-this-check"
TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{% endfor %}[me]"


def write_model(path):
    """Random weights. Only letters and spaces can win, so that every token has text."""
    symbols, rng = bytes_to_unicode(), np.random.default_rng(0)
    tokens = [*(symbols[byte] for byte in range(256)), "ab", "<|endoftext|>"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(257)
    writer.add_chat_template(TEMPLATE)

    def matrix(rows):
        return rng.normal(0, 0.1, (rows, WIDTH)).astype(np.float32)

    is_letter = np.isin(np.arange(len(tokens)), list(b" abcdefghijklmnopqrstuvwxyz"))
    tensors = {
        "token_embd": matrix(len(tokens)),
        "output": matrix(len(tokens)) * is_letter[:, None],
    }
    tensors["output_norm"] = ones = np.ones(WIDTH, np.float32)
    for layer in range(LAYERS):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = matrix(WIDTH)
        tensors |= {f"blk.{layer}.{name}": ones for name in ("attn_norm", "ffn_norm")}
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    program = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
    assert program, "Install llama.cpp, or set LLAMA_SERVER to its llama-server."
    folder = tmp_path_factory.mktemp("llama-cpp")
    write_model(folder / "tiny.gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --parallel {SLOTS} --threads 1 --api-key {KEY}"
    flags += " --ctx-size 4096 --metrics --offline --log-disable"
    headers = {"Authorization": f"Bearer {KEY}"}
    with (
        subprocess.Popen([program, "--model", folder / "tiny.gguf", *flags.split()]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers) as client,
        pytest.MonkeyPatch.context() as patch,
    ):

        def is_up():
            assert server.poll() is None
            with suppress(httpx.TransportError):
                return client.get("/health").is_success

        try:
            patch.setenv("OPENAI_API_KEY", KEY)
            eventually(is_up)
            yield client
        finally:
            server.terminate()


def run(http, **settings):
    report = stepscope.run(RunConfig(url=str(http.base_url), **settings))
    print(report, *report.warnings, sep="\n")
    return report


def generated(http):
    lines = dict(line.split() for line in http.get("/metrics").text.splitlines() if line[0] != "#")
    return float(lines["llamacpp:tokens_predicted_total"])


def test_a_trace_is_counted_as_the_server_counts_it_and_its_queue_is_plotted(http):
    before = generated(http)
    report = run(http, workload="synthetic:requests=24,input=50-400,output=200-400", concurrency=6)
    summary = report.summary
    assert (report.status, summary.failed_requests, summary.short_answers) == ("finished", 0, 0)
    assert summary.output_tokens == generated(http) - before
    assert all(each.prompt_tokens == len(each.prompt_token_ids) for each in report.requests)
    assert report.environment["device_name"].startswith("llama.cpp b")
    lines = {line.name: line.y for line in report.plot().data}
    assert max(lines["running"]) == SLOTS and 0 < max(lines["waiting"]) <= 6 - SLOTS


def test_a_chat_gets_the_answer_that_the_server_gives_whole(http):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "temperature": 0}
    whole = http.post("/v1/chat/completions", json=body | {"cache_prompt": False}).json()
    (request,) = run(http, prompts=["Hi"], max_tokens=20).requests
    assert request.text == whole["choices"][0]["message"]["content"]
    assert request.prompt_tokens == whole["usage"]["prompt_tokens"]
    assert request.output_tokens == whole["usage"]["completion_tokens"] == 20


def test_a_later_turn_hits_the_prefix_cache_and_a_repeat_does_not(http):
    chat = {"prompt": "A long question. " * 9, "later_turns": ["And?"], "recorded_answer": "ab cd"}
    for _ in range(2):
        table = run(http, requests=[chat], turns=2).table()
        assert table["output_tokens"].tolist() == [4, 4]
        assert table["cached_tokens"][0] == 0 < table["cached_tokens"][1]


def test_its_refusals_are_recorded(http, monkeypatch):
    too_long = run(http, prompts=["x" * 5000, "Hi"], max_tokens=2)
    assert too_long.summary.failed_requests == 1 and "context size" in too_long.warnings[0]
    monkeypatch.setenv("OPENAI_API_KEY", "another-key")
    assert "401" in run(http, prompts=["Hi"]).error
