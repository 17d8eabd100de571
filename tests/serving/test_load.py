"""Many clients at once: leaving midway, a full queue, and what /metrics makes of it all."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict
from http.client import HTTPConnection

import numpy as np
import openai
import psutil
import pytest

from api_servers import MODEL, OLD_ENDPOINT, api_server
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.analysis.summary import summarize
from stepscope_storage.run_file.rows import BlockChange
from tiny_models import save_tiny_model
from waiting import eventually

pytestmark = [pytest.mark.slow, OLD_ENDPOINT]
STREAMS, MAX_REQUESTS, BLOCK = 200, 208, 16
# Far more than a test waits for, so that a request which is dropped never ends by itself.
ENDLESS = {"max_tokens": 7000, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = save_tiny_model(tmp_path_factory.mktemp("model"), hidden_size=16, **sizes)
    flags = (
        "--max-batch",
        32,
        "--max-queue",
        MAX_REQUESTS - 32,
        "--kv-tokens",
        8192,
        "--prefix-cache",
    )
    with api_server(tmp_path_factory.mktemp("load"), model, *flags) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def settle(api):
    """Wait until the server holds nothing and all is recorded. The last step is of one token."""
    eventually(lambda: api.metric("vllm:num_requests_running", "vllm:num_requests_waiting") == 0)
    return api.recorded_end(api.complete([1], max_tokens=1)).request


async def stream(client, number):
    """Every third leaves after its first chunk. The others return their text and its length."""
    drops = number % 3 == 0
    chunks = await client.completions.create(
        model=MODEL,
        prompt=f"{'All begin with this. ' * 2}{number:03} {'and fill the cache ' * 14}",
        stream=True,
        stream_options={"include_usage": True},
        **ENDLESS | ({} if drops else {"max_tokens": 24}),
    )
    async with chunks:
        received = [await anext(chunks)]
        if drops:
            return received[0], None
        *received, last = received + [chunk async for chunk in chunks]
    assert last.usage.completion_tokens == 24
    return last, "".join(chunk.choices[0].text for chunk in received)


@pytest.fixture(scope="module")
def crowd(api):
    async def gather():
        options = {"base_url": f"{api.url}/v1", "api_key": "any", "max_retries": 0, "timeout": None}
        async with openai.AsyncOpenAI(**options) as client:
            return await asyncio.gather(*(stream(client, number) for number in range(STREAMS)))

    first = settle(api) + 1
    with ThreadPoolExecutor() as elsewhere:  # after a browser test, this thread has a running loop
        results = elsewhere.submit(asyncio.run, gather()).result()
    assert settle(api) == first + STREAMS
    return results


def test_200_streams_with_a_third_dropped_leave_every_block_free_and_all_recorded(api, crowd):
    ends = [api.recorded_end(reply) for reply, _ in crowd]
    assert Counter(end.finish_reason for end in ends) == {"cancelled": 67, "length": 133}
    assert all(end.text == text for end, (_, text) in zip(ends, crowd, strict=True) if text)

    last = settle(api)
    assert api.reader.request_count() == api.reader.ended_request_count() == last + 1
    assert api.reader.last_step().kv_allocated_tokens == BLOCK
    held = Counter()
    for _, change, request, _, block in api.reader.block_events().tolist():
        held[request, block] += 1 if change in (BlockChange.TAKE, BlockChange.SHARE) else -1
    assert [request for (request, _), count in held.items() if count] == [last]
    assert api.reader.steps()["running"].max() > 1
    assert api.metric("vllm:kv_cache_usage_perc") == 0


def inter_token_s(reader):
    outputs = reader.token_table(["request", "step"]).drop_duplicates()
    times = outputs["step"].map(reader.steps().set_index("step")["time_s"])
    return times.groupby(outputs["request"]).diff().dropna()


def test_metrics_agree_with_the_record(api, crowd):
    settle(api)
    summary, latencies = asdict(summarize(api.run, api.reader)), request_latencies(api.reader)
    answered = latencies[latencies["output_tokens"] > 0]
    whole = latencies[latencies["e2e_ms"].notna()]
    counters = {
        "generation_tokens": summary["output_tokens"],
        "prompt_tokens": answered["prompt_tokens"].sum(),
        "num_preemptions": summary["evictions"],
        "prefix_cache_hits": summary["prefix_hit_tokens"],
        "prefix_cache_queries": summary["prompt_tokens"],
    }
    assert summary["prefix_hit_tokens"]
    assert {
        name: api.metric(f"vllm:{name}_total", model_name=MODEL) for name in counters
    } == counters
    aborted = api.metric("vllm:request_success_total", finished_reason="abort")
    assert aborted == len(latencies) - len(whole)
    histograms = {
        "time_to_first_token_seconds": answered["ttft_ms"] / 1000,
        "inter_token_latency_seconds": inter_token_s(api.reader),
        "request_time_per_output_token_seconds": whole["tpot_ms"].fillna(0) / 1000,
        "e2e_request_latency_seconds": whole["e2e_ms"] / 1000,
        "request_queue_time_seconds": whole["queue_ms"] / 1000,
        "request_prefill_time_seconds": (whole["ttft_ms"] - whole["queue_ms"]) / 1000,
        "request_decode_time_seconds": (whole["e2e_ms"] - whole["ttft_ms"]) / 1000,
        "request_prompt_tokens": whole["prompt_tokens"],
        "request_generation_tokens": whole["output_tokens"],
    }
    for name, values in histograms.items():
        assert api.metric(f"vllm:{name}_count") == len(values), name
        assert api.metric(f"vllm:{name}_sum") == pytest.approx(np.sum(values)), name


def test_a_full_queue_answers_429_until_somebody_leaves(api):
    settle(api)
    with (
        api.complete(n=MAX_REQUESTS // 2, stream=True, **ENDLESS),
        api.complete(n=MAX_REQUESTS // 2, stream=True, **ENDLESS),
    ):
        with pytest.raises(openai.RateLimitError) as refusal:
            api.complete()
        assert refusal.value.response.headers["retry-after"] == "1"
        assert eventually(lambda: api.metric("vllm:kv_cache_usage_perc")) <= 1
        assert api.metric("vllm:num_requests_waiting") >= MAX_REQUESTS - 32
    assert api.metric("stepscope:queue_full_total") == 1
    settle(api)
    with pytest.raises(openai.BadRequestError, match="256 choices"):
        api.complete(["a", "b"], n=128)


def test_a_client_that_gives_up_on_a_whole_reply_is_withdrawn_too(api):
    request = settle(api) + 1
    body = json.dumps({"prompt": "a", "max_tokens": 8000, "ignore_eos": True})
    with closing(HTTPConnection(api.url.removeprefix("http://"))) as connection:
        connection.request("POST", "/v1/completions", body)
        eventually(lambda: api.metric("vllm:num_requests_running"))
    ends = eventually(lambda: api.reader.request_ends(request, request + 1))
    assert ends[request].finish_reason == "cancelled"


def test_an_idle_server_records_nothing_and_wakes_only_to_look_for_cancel(api):
    settle(api)
    watched = [psutil.Process(api.process.pid), *api.helpers]

    def wakes():
        threads = [psutil.Process(thread.id) for each in watched for thread in each.threads()]
        return [thread.num_ctx_switches().voluntary for thread in threads]

    def threads_that_woke():
        before = wakes()
        api.process.join(0.5)
        return sum(a != b for a, b in zip(before, wakes(), strict=False))

    steps = api.reader.step_count()
    eventually(lambda: threads_that_woke() == 0)
    assert api.reader.step_count() == steps
