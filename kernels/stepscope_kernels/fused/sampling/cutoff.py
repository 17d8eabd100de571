"""The lowest logit that top-k, top-p and min-p keep, found without sorting.

A logit's bits are read as an integer of the same order, its rank. The cutoff is the highest rank
that still has enough at or above it: k tokens, or the fraction p of the probability. A round
tallies the row against 16 candidates and so settles four bits.

A row's programs divide each round's work. They claim its parts one by one, and so only ever wait
for programs that are running.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div, gpu_of
from stepscope_kernels.fused.spans import ROW, SPAN_WIDTH
from stepscope_kernels.inputs import SamplingTable

DIGITS = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 8}
"""The hexadecimal digits of a float32 in which values of each dtype can differ."""
CANDIDATES = tl.constexpr(16)
COLUMNS = tl.constexpr(1024)
THREADS = tl.constexpr(128)
MAX_PARTS = tl.constexpr(128)
MIN_RANK = tl.constexpr(-(2**31))


def find_cutoffs(logits: Tensor, spans: Tensor, table: SamplingTable) -> Tensor:
    """The rank of each span's lowest kept logit. Undefined for greedy spans."""
    rows, vocab_size = logits.shape
    digits = DIGITS[logits.dtype]
    programs = 8 * gpu_of(logits.device).multiprocessors
    parts = max(min(programs // rows, ceil_div(vocab_size, COLUMNS.value), MAX_PARTS.value), 1)
    cutoffs = spans.new_empty(rows)
    counters = spans.new_zeros(rows, 2 * digits, 2)
    tallies = spans.new_empty((rows, 2 * digits, parts, CANDIDATES.value + 1), dtype=torch.float32)
    sample_cutoff[(parts, rows)](
        logits, spans, *table[:4], cutoffs, counters, tallies, vocab_size, digits
    )
    return cutoffs


@triton.jit
def rank_of(logits: tl.tensor) -> tl.tensor:
    bits = tl.where(logits == 0, 0, logits.to(tl.int32, bitcast=True))  # -0 ties with 0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(do_not_specialize_on_alignment=["temperatures", "top_ks", "top_ps", "min_ps"])
def sample_cutoff(
    logits: tl.tensor,
    spans: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    cutoffs: tl.tensor,
    counters: tl.tensor,
    tallies: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    DIGITS: tl.constexpr,
) -> None:
    index = tl.program_id(1)
    row = tl.load(spans + index * SPAN_WIDTH + ROW)
    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    if temperature == 0:
        return
    logits += index.to(tl.int64) * VOCAB_SIZE
    uses_top_k = (top_k > 0) & (top_k < VOCAB_SIZE)

    cutoff = tl.full((), MIN_RANK, tl.int32)
    found, enough, top = cutoff, top_k.to(tl.float32), 0.0
    for round_ in range(2 * DIGITS):
        digit, by_mass = round_ % DIGITS, round_ >= DIGITS
        searching = tl.where(by_mass, top_p < 1, uses_top_k)
        if searching | (round_ == 0):  # every filter needs the top logit, which any round yields
            if digit == 0:
                found = tl.full((), MIN_RANK, tl.int32)
            candidates = found + (tl.arange(0, CANDIDATES) << (28 - 4 * digit))
            slot = index * (2 * DIGITS) + round_
            sums, top = _tally_row(
                logits,
                tl.maximum(candidates, tl.where(by_mass, cutoff, MIN_RANK)),
                top,
                tl.where(by_mass, 1.4426950408889634 / temperature, 0.0),
                counters + 2 * slot,
                tallies + slot * tl.num_programs(0) * (CANDIDATES + 1),
                VOCAB_SIZE,
            )
            if round_ == DIGITS:
                enough = top_p * tl.max(sums)
            found = tl.max(tl.where(sums >= enough, candidates, found))
            if searching & (digit == DIGITS - 1):
                cutoff = tl.maximum(cutoff, found)

    if min_p > 0:
        cutoff = tl.maximum(cutoff, rank_of(top + temperature * tl.log(min_p)))
    tl.store(cutoffs + index, tl.minimum(cutoff, rank_of(top)))


@triton.jit
def _tally_row(
    logits: tl.tensor,
    candidates: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    counters: tl.tensor,
    tallies: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The row's weight at or above each candidate, and its top logit."""
    claimed, finished = counters, counters + 1
    parts, lanes = tl.num_programs(0), tl.arange(0, CANDIDATES)
    part = tl.atomic_add(claimed, 1, sem="relaxed")
    while part < parts:
        sums, part_top = _tally_part(logits, part, candidates, top, scale, VOCAB_SIZE)
        tl.store(tallies + part * (CANDIDATES + 1) + lanes, sums)
        tl.store(tallies + part * (CANDIDATES + 1) + CANDIDATES, part_top)
        tl.debug_barrier()
        tl.atomic_add(finished, 1, sem="release")
        part = tl.atomic_add(claimed, 1, sem="relaxed")
    while tl.atomic_add(finished, 0, sem="acquire") < parts:
        pass

    every = tl.arange(0, MAX_PARTS)
    starts, exists = tallies + every * (CANDIDATES + 1), every < parts
    all_sums = tl.load(starts[:, None] + lanes, exists[:, None], 0.0, cache_modifier=".cg")
    tops = tl.load(starts + CANDIDATES, exists, -float("inf"), cache_modifier=".cg")
    return tl.sum(all_sums, 0), tl.max(tops)


@triton.jit
def _tally_part(
    logits: tl.tensor,
    part: tl.tensor,
    candidates: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A token weighs exp2((logit - top) * scale), so a scale of 0 counts tokens."""
    sums = tl.zeros((CANDIDATES, THREADS), tl.float32)
    tops = tl.full((1, THREADS), -float("inf"), tl.float32)
    for tile in range(part, tl.cdiv(VOCAB_SIZE, COLUMNS), tl.num_programs(0)):
        for first in tl.static_range(0, COLUMNS, THREADS):  # wider sums would need more registers
            tokens = tile * COLUMNS + first + tl.arange(0, THREADS)[None, :]
            raw = tl.load(logits + tokens, tokens < VOCAB_SIZE, -float("inf")).to(tl.float32)
            weights = tl.exp2(tl.maximum(raw - top, -1e30) * scale)  # never -inf times 0
            sums = tl.where(rank_of(raw) >= candidates[:, None], sums + weights, sums)
            tops = tl.maximum(tops, raw)
    return tl.sum(sums, 1), tl.max(tops)
