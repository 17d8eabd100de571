import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from stepscope.remote.metrics import read_sample


def page(*series):
    """Written by Prometheus' own client, from (kind, name, labels, value)."""
    registry, families = CollectorRegistry(), {}
    Histogram("vllm:num_requests_running_seconds", "Noise", registry=registry).observe(1)
    for kind, name, labels, value in series:
        if name not in families:
            families[name] = kind(name, "Help", labels, registry=registry)
        (families[name].labels(**labels) if labels else families[name]).inc(value)
    return generate_latest(registry)


def test_vllm_with_two_engines():
    sample = read_sample(
        page(
            *((Gauge, "vllm:num_requests_running", {"engine": n}, 3 + n) for n in (0, 1)),
            *((Gauge, "vllm:kv_cache_usage_perc", {"engine": n}, 0.25 + n / 2) for n in (0, 1)),
            (Gauge, "vllm:gpu_cache_usage_perc", {}, 0.99),
            (Gauge, "vllm:num_requests_waiting", {"model_name": 'a "b" {c}'}, 5),
            (Gauge, "vllm:num_requests_waiting_by_reason", {"reason": "capacity"}, 5),
            (Counter, "vllm:num_preemptions", {}, 2),
            (Counter, "vllm:prefix_cache_hits", {}, 64),
        ),
        1.5,
    )
    assert sample == (1.5, 7, 5, 0.75, 2, 64)


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
def test_sglang_counts_a_batch_once_however_many_ranks_report_it(prefix):
    ranks = [{"tp_rank": tp, "dp_rank": tp // 2} for tp in range(4)]
    sample = read_sample(
        page(
            *((Gauge, f"{prefix}num_running_reqs", rank, 10) for rank in ranks),
            (Gauge, f"{prefix}num_queue_reqs", {}, 1),
            (Gauge, f"{prefix}token_usage", {}, 0.5),
            (Counter, f"{prefix}num_retracted_requests_total", {}, 3),
            *((Counter, f"{prefix}cached_tokens_total", {"cache_source": s}, 8) for s in "ab"),
        ),
        0,
    )
    assert sample == (0, 20, 1, 0.5, 3, 16)


def test_what_llama_cpp_lacks_stays_unknown():
    series = (
        (Gauge, "llamacpp:requests_processing", {}, 4),
        (Gauge, "llamacpp:requests_deferred", {}, 0),
    )
    assert read_sample(page(*series), 0) == (0, 4, 0, None, None, None)


@pytest.mark.parametrize(
    "text",
    [b"", b"<html>\xff</html>", b"up 1\n", b"sglang:token_usage NaN\n", b"sglang:token_usage{ x\n"],
)
def test_a_page_with_nothing_known_gives_no_sample(text):
    assert read_sample(text, 0) is None
