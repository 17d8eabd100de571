"""Reading a server's /metrics, under the names of vLLM, SGLang and llama.cpp."""

import math
import re
from collections import defaultdict

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from stepscope_storage.run_file.http_rows import ServerSample

NAMES = {
    "running": (
        "vllm:num_requests_running",
        "sglang:num_running_reqs",
        "llamacpp:requests_processing",
    ),
    "waiting": (
        "vllm:num_requests_waiting",
        "sglang:num_queue_reqs",
        "llamacpp:requests_deferred",
    ),
    "kv_usage": (
        "vllm:kv_cache_usage_perc",
        "vllm:gpu_cache_usage_perc",
        "sglang:token_usage",
        "llamacpp:kv_cache_usage_ratio",
    ),
    "preemptions": ("vllm:num_preemptions_total", "sglang:num_retracted_requests_total"),
    "prefix_hit_tokens": ("vllm:prefix_cache_hits_total", "sglang:cached_tokens_total"),
}
"""For each field of a sample, its names. Of two that a server has, the first counts."""
# Some releases of SGLang put an underscore for the colon.
_KNOWN = "|".join(name.replace(":", "[:_]") for names in NAMES.values() for name in names)
_LINE = re.compile(rf"\n((?:{_KNOWN})[{{ ].*)")
# SGLang's ranks each report the batch that they share. Its data-parallel groups are added up.
_SHARD_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")


def read_sample(page: bytes, time_s: float) -> ServerSample | None:
    """None if the page has no known name. Several engines are summed, or for KV use the fullest."""
    # The parser would take tens of ms over vLLM's histograms, while no stream is read.
    lines = _LINE.findall("\n" + page.decode(errors="replace"))
    try:
        families = list(text_string_to_metric_families("\n".join(lines)))
    except ValueError:
        return None
    by_name = defaultdict(list)
    for sample in (each for family in families for each in family.samples):
        if math.isfinite(sample.value):
            by_name[sample.name.replace(":", "_")].append(sample)
    values = {}
    for field, names in NAMES.items():
        if samples := next(filter(None, (by_name[name.replace(":", "_")] for name in names)), None):
            values[field] = (max if field == "kv_usage" else sum)(_by_engine(samples))
    return ServerSample(time_s, **values) if values else None


def _by_engine(samples: list[Sample]) -> list[float]:
    engines: defaultdict[frozenset[tuple[str, str]], float] = defaultdict(float)
    for sample in samples:
        labels = sample.labels.items()
        own = frozenset(pair for pair in labels if pair[0] not in _SHARD_LABELS)
        engines[own] = max(engines[own], sample.value)
    return list(engines.values())
