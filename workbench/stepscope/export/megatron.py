"""Steps under the names that Megatron's dynamic inference engine logs to Weights & Biases.

Both the mirror and `stepscope export --table megatron` use it.
"""

from collections.abc import Mapping

import pandas as pd

from stepscope_storage.run_file.reader import Int32s
from stepscope_storage.run_file.rows import RunSetup


def megatron_table(
    steps: pd.DataFrame, setup: RunSetup, spans: Int32s, prompt_lengths: Mapping[int, int]
) -> pd.DataFrame:
    """The 17 `inference/` keys for rows of steps, at the moment that those rows describe.

    `spans` are rows of (step, request, start, count) for at least those steps that had prefill.
    """
    total = max(setup.blocks, 1)  # a model without attention has none
    allocated = _blocks(setup, steps["kv_allocated_tokens"])
    active = _blocks(setup, steps["kv_active_tokens"])
    available = setup.blocks - allocated  # a cached block can be taken, so it counts as free
    held = steps["running"] + steps["paused"]
    staged = ["prefill_tokens", "decode_tokens", "recomputed_tokens", "drafted_tokens"]
    partial = _partly_prefilled(spans, prompt_lengths).reindex(steps["step"], fill_value=0)
    keys = {
        "inference_step": steps["step"],
        "step_time_s": steps["device_ms"] / 1000,
        "total_blocks": setup.blocks,
        "block_count_avail": available,
        "allocated_blocks": allocated,
        "active_unique_blocks": active,
        "allocated_utilization": 100 * allocated / total,
        "active_utilization": 100 * active / total,
        "active_request_count": steps["running"],
        "paused_request_count": steps["paused"],
        "total_request_count": held,
        "gtd_block_count": setup.reserve_blocks,
        "num_non_gtd_blocks": (available - setup.reserve_blocks).clip(lower=0),
        "active_token_count": steps[staged].sum(axis="columns"),
        "max_requests": setup.max_batch,
        "waiting_queue_len": steps["waiting"] + partial.to_numpy(),
        "total_requests_dict_size": held + steps["waiting"],
    }
    return pd.DataFrame(keys).add_prefix("inference/")


def _blocks(setup: RunSetup, tokens: "pd.Series[int]") -> "pd.Series[int]":
    """The inverse of `RunSetup.tokens_of`, which rounds down."""
    if setup.block_bytes:
        return -(-tokens * setup.kv_bytes_per_token // setup.block_bytes)
    return tokens // setup.block_size


def _partly_prefilled(spans: Int32s, prompt_lengths: Mapping[int, int]) -> "pd.Series[int]":
    """Requests midway through a chunked prefill, by step. Megatron counts them as waiting too."""
    step, request, start, count = spans.T
    prompt_length = pd.Series(request).map(prompt_lengths).to_numpy()
    return pd.Series(step[(count > 0) & (start + count < prompt_length)]).value_counts()
