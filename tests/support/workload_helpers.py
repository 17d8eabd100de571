"""Workloads as the engine would get them, with no model."""

from stepscope.config import RunConfig
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.workloads.encoding import ByteTokenizer
from stepscope.workloads.sources.loading import load_dataset
from stepscope.workloads.workload import Workload, stand_in_tokenizer

BYTES = ByteTokenizer()


def arrivals_of(capacity=4096, tokenizer=BYTES, vocab_size=258, **settings):
    """`capacity` is the cache's size in tokens, and the longest request that it takes."""
    plan = CachePlan(1, capacity, capacity, 256, 512, 4, f"the cache holds {capacity} tokens")
    config = RunConfig.parse(settings)
    tokenizer = tokenizer or stand_in_tokenizer(config)
    return Workload(config, load_dataset(config), tokenizer, vocab_size, None, capacity).arrivals(
        plan
    )


def requests_of(**settings):
    return arrivals_of(**settings).due(1e9)


def shared_length(one, other):
    pairs = list(zip(one.prompt_token_ids, other.prompt_token_ids, strict=False))
    return next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))
