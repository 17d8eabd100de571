"""Gumbel-max sampling in one pass over the logits, with the reference's noise.

A row is split over several programs. Each keeps its best two scores and its part of the softmax's
denominator, and the one that finishes last combines them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import arrival_counters, arrives_last, ceil_div, gpu_of
from stepscope_kernels.fused.sampling.cutoff import find_cutoffs, rank_of
from stepscope_kernels.fused.spans import COUNT, OFFSET, ROW, SPAN_WIDTH, START
from stepscope_kernels.inputs import SamplingTable

COLUMNS = tl.constexpr(1024)
MAX_PARTS = tl.constexpr(256)
PARTIAL_FIELDS = tl.constexpr(5)
MIN_LOGIT = tl.constexpr(-3e38)


def sample(
    logits: Tensor,
    spans: Tensor,
    table: SamplingTable,
    tokens: Tensor | None,
    out: Tensor,
    filtered: bool,
    raw: Tensor | None = None,
) -> None:
    rows, vocab_size = logits.shape
    programs = 16 * gpu_of(logits.device).multiprocessors
    parts = max(min(programs // rows, ceil_div(vocab_size, COLUMNS.value), MAX_PARTS.value), 1)
    sample_token[(parts, rows)](
        logits,
        raw,
        spans,
        table.temperature,
        table.seed,
        find_cutoffs(logits, spans, table) if filtered else None,
        tokens,
        out,
        logits.new_empty(rows * parts * PARTIAL_FIELDS.value, dtype=torch.float32),
        arrival_counters(logits.device),
        0 if tokens is None else tokens.stride(0),
        vocab_size,
        out.stride(0),
    )


@triton.jit(
    do_not_specialize=["max_length"],
    do_not_specialize_on_alignment=["temperatures", "seeds", "out"],
)
def sample_token(
    logits: tl.tensor,
    raw: tl.tensor,
    spans: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    cutoffs: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    max_length: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:
    part, parts, index = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    span = spans + index * SPAN_WIDTH
    row, position = tl.load(span + ROW), tl.load(span + START) + tl.load(span + COUNT)
    logits += index.to(tl.int64) * VOCAB_SIZE
    cutoff = None if cutoffs is None else tl.load(cutoffs + index)
    key = _noise_key(tl.load(seeds + row), position)
    own_raw = None if raw is None else raw + tl.load(span + OFFSET).to(tl.int64) * VOCAB_SIZE
    partial = _scan(logits, own_raw, tl.load(temperatures + row), key, cutoff, VOCAB_SIZE)

    if parts > 1:
        partials += index * parts * PARTIAL_FIELDS
        for field in tl.static_range(PARTIAL_FIELDS):
            tl.store(partials + field * parts + part, partial[field])
        if not arrives_last(counters + index, parts):
            return
        partial = _combine_parts(partials, parts)

    best, runner_up, winner, top, total = partial
    token = tl.minimum(winner, VOCAB_SIZE - 1).to(tl.int32)  # NaN logits have no winner
    logprob = (
        tl.load((logits if raw is None else own_raw) + token).to(tl.float32) - top - tl.log(total)
    )
    out += index * OUT_STRIDE
    tl.store(out, token.to(tl.float32))
    tl.store(out + 1, logprob)
    tl.store(out + 2, best - runner_up)
    if tokens is not None:
        target = tokens + row.to(tl.int64) * max_length + position
        if raw is None:
            tl.store(target, token, tl.load(target, position < max_length, 0) < 0)
        else:
            tl.store(target, token, position > 0)


@triton.jit
def _scan(
    logits: tl.tensor,
    raw_logits: tl.tensor,
    temperature: tl.tensor,
    key: tl.tensor,
    cutoff: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The partial result of this program's part of the row."""
    best = tl.full((COLUMNS,), -float("inf"), tl.float32)
    runner_up, winner = best, tl.arange(0, COLUMNS)
    top, total = tl.full((COLUMNS,), MIN_LOGIT, tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(VOCAB_SIZE, COLUMNS), tl.num_programs(0)):
        tokens = tile * COLUMNS + tl.arange(0, COLUMNS)
        raw = tl.load(logits + tokens, tokens < VOCAB_SIZE, -float("inf")).to(tl.float32)
        scores = raw
        if temperature > 0:
            scores = raw + temperature * _gumbel_noise(key, tokens)
            if cutoff is not None:
                scores = tl.where(rank_of(raw) >= cutoff, scores, -float("inf"))
        if raw_logits is not None:  # for the logprob
            raw = tl.load(raw_logits + tokens, tokens < VOCAB_SIZE, -float("inf")).to(tl.float32)
        winner = tl.where(scores > best, tokens, winner)
        best, runner_up = tl.maximum(best, scores), tl.maximum(runner_up, tl.minimum(best, scores))
        smaller = tl.exp(-tl.abs(raw - top))  # of the old top and the new logit, against the other
        total = tl.where(raw > top, total * smaller + 1, total + smaller)
        top = tl.maximum(top, raw)
    return _combine(best, runner_up, winner.to(tl.float32), top, total)


@triton.jit
def _combine_parts(partials: tl.tensor, parts: tl.tensor) -> tuple[tl.tensor, ...]:
    lanes = tl.arange(0, MAX_PARTS)
    fields, exists = partials + lanes, lanes < parts
    return _combine(
        tl.load(fields, exists, -float("inf"), cache_modifier=".cg"),
        tl.load(fields + parts, exists, -float("inf"), cache_modifier=".cg"),
        tl.load(fields + 2 * parts, exists, float("inf"), cache_modifier=".cg"),
        tl.load(fields + 3 * parts, exists, MIN_LOGIT, cache_modifier=".cg"),
        tl.load(fields + 4 * parts, exists, 0.0, cache_modifier=".cg"),
    )


@triton.jit
def _combine(
    best: tl.tensor, runner_up: tl.tensor, winner: tl.tensor, top: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Reduce many partial results to one. A tie goes to the lowest token.

    Each is the best two scores, the best one's token, the top logit, and the sum of
    exp(logit - top).
    """
    all_best, all_top = tl.max(best), tl.max(top)
    all_winner = tl.min(tl.where(best == all_best, winner, float("inf")))
    all_runner_up = tl.max(tl.where(winner == all_winner, runner_up, best))
    return all_best, all_runner_up, all_winner, all_top, tl.sum(total * tl.exp(top - all_top))


@triton.jit
def _noise_key(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    low, high = (seed + 0x9E3779B9).to(tl.uint32), (seed >> 32).to(tl.uint32)
    return _mix(_mix(_mix(low) ^ high) + position.to(tl.uint32))


@triton.jit
def _gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(tokens.to(tl.uint32) + key) ^ key)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) * (1 / 2**23)
    return -tl.log(-tl.log(uniform))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
