"""Runs of the real scheduler on a made-up GPU, whose step times follow from the work alone."""

import random
from collections import deque
from dataclasses import replace

from recorded_runs import SETUP, record, step_row
from stepscope.config import RunConfig
from stepscope.config.requests.output import OutputSettings
from stepscope.models.layers.specs.attention import RopeScaling
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sequence import Sequence
from stepscope_storage.run_file.rows import (
    CacheGroup,
    RequestEnd,
    RequestEvent,
    RequestRow,
    StepRecord,
    TokenRow,
)

WEIGHTS_MS, TOKEN_MS = 4.0, 0.025
GPU = replace(
    SETUP,
    device="cuda:0",
    attention="triton",
    graphs=True,
    overlap=True,
    kv_bytes_per_token=1024,
    step_weight_bytes=12 * 10**9,
    bandwidth_bytes_per_s=4e12,
)
# Layers of 128 bytes a token, three to a block. The window's second table is a third padding.
WINDOWED = (CacheGroup("full", None, 1, 3, 0, 384), CacheGroup("sliding", 32, 2, 5, 0, 640))
SLOT_BYTES = 384


def traffic(count, prompt, output, every_s=0.0, shared=0):
    """Requests as (arrival, prompt, output length). The prompts open with `shared` equal tokens."""
    tokens = random.Random(0)
    start = tokens.choices(range(1000), k=shared)
    return [
        (index * every_s, start + tokens.choices(range(1000), k=prompt - shared), output)
        for index in range(count)
    ]


def record_schedule(
    requests, *, idle_ms=0.0, launch_ms=0.0, free_bytes=2**32, groups=(), longrope=None, **settings
):
    """The GPU rests for `idle_ms` between steps. The host needs `launch_ms` to launch one.

    The model has these cache `groups`, and LongRoPE past the length `longrope`.
    """
    settings = {"workload": "made-up", "kv_tokens": 2**15, "step_tokens": 4096} | settings
    config = RunConfig(**settings)
    max_length = config.max_length or max(len(prompt) + output for _, prompt, output in requests)
    block_size = max_length if config.cache == "static" else config.block_size
    sizes = {
        "block_size": block_size,
        "blocks": config.kv_tokens // block_size * (sum(group.tables for group in groups) or 1),
        "block_bytes": SLOT_BYTES * block_size if groups else None,
        "kv_bytes_per_token": GPU.kv_bytes_per_token,
        "max_length": max_length,
        "max_batch": min(config.max_batch, len(requests)),
        "step_tokens": config.step_tokens,
    }
    rope = longrope and RopeScaling(longrope, recomputes=True)
    scheduler = Scheduler(config, CachePlan(**sizes, limit="", groups=groups, rope_scaling=rope))

    def row_of(plan, now_s):
        device_ms = max(WEIGHTS_MS + TOKEN_MS * plan.tokens, launch_ms)
        work = ("prefill_tokens", "decode_tokens", "recomputed_tokens", "wait_reason")
        return step_row(
            plan.step,
            time_s=now_s + (device_ms + idle_ms) / 1000,
            step_ms=device_ms + idle_ms,
            device_ms=device_ms,
            host_cpu_ms=launch_ms + idle_ms + 0.1,
            output_tokens=len(plan.sampling),
            kv_read_tokens=plan.occupancy.kv_filled_tokens,
            memory_bytes=GPU.weight_bytes + config.kv_tokens * GPU.kv_bytes_per_token + 2**28,
            memory_free_bytes=free_bytes,
            **{name: getattr(plan, name) for name in work},
            **plan.occupancy._asdict(),
        )

    setup = replace(GPU, graphs=config.graphs, overlap=config.overlap, **sizes)
    setup = replace(setup, cache_groups=list(groups), longrope_tokens=longrope)
    return record(
        lambda sink: _serve(requests, scheduler, row_of, sink),
        setup=setup,
        environment={"device_name": "Made-up GPU"},
        **settings,
    )


def _serve(requests, scheduler, row_of, sink):
    arriving, first_token_s, now_s = deque(enumerate(requests)), {}, 0.0
    while scheduler.has_work() or arriving:
        if not scheduler.has_work():
            now_s = max(now_s, arriving[0][1][0])
        while arriving and arriving[0][1][0] <= now_s:
            index, (arrival_s, prompt, output) = arriving.popleft()
            sink.add_request(RequestRow(index, None, None, prompt, {"max_tokens": output}))
            sink.add_event(RequestEvent(index, "arrived", scheduler.step, arrival_s))
            scheduler.add(Sequence(index, list(prompt), OutputSettings(max_tokens=output)))
        plan = scheduler.schedule(now_s)
        row, sampled = row_of(plan, now_s), [plan.sequences[index] for index in plan.sampling]
        now_s, tokens = row.time_s, []
        for event in plan.request_events:
            sink.add_event(event)
        for each in sampled:
            position = len(each.tokens) - each.prompt_length
            tokens.append(TokenRow(each.index, position, plan.step, 7, -0.5, 2.0, "", None))
            first_token_s.setdefault(each.index, now_s)
            each.tokens.append(7)
        sink.add_step(StepRecord(row, plan.recorded_spans, plan.block_events, tokens))
        for each in (each for each in sampled if len(each.tokens) == each.final_length):
            arrival_s, _, output = requests[each.index]
            times = arrival_s, first_token_s[each.index], now_s
            sink.add_event(RequestEvent(each.index, "finished", plan.step, now_s))
            sink.end_request(RequestEnd(each.index, "length", None, "", output, *times, None))
