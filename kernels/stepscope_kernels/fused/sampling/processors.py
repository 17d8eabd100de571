"""Masks, biases and penalties in one pass over the logits, after one that counts each text."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepscope_kernels.fused.gpu import ceil_div
from stepscope_kernels.fused.spans import OFFSET, ROW, SPAN_WIDTH, START
from stepscope_kernels.inputs import PENALTY_FIELDS, Processors

REPETITION, PRESENCE, FREQUENCY, PROMPT_LENGTH = map(tl.constexpr, PENALTY_FIELDS)
PENALTY_WIDTH = tl.constexpr(len(PENALTY_FIELDS))
COLUMNS, POSITIONS = tl.constexpr(2048), tl.constexpr(512)
COUNTING_PARTS = 8
IN_PROMPT, IN_OUTPUT = tl.constexpr(1), tl.constexpr(2)
"""A token's count has a bit for the prompt, and above it the times that the output has it."""


def process_logits(logits: Tensor, spans: Tensor, tokens: Tensor, processors: Processors) -> Tensor:
    rows, vocab_size, counts = len(spans), logits.shape[1], None
    masks, biases, penalties = processors
    if penalties is not None:
        counts = spans.new_zeros(rows, vocab_size)
        sample_counts[(COUNTING_PARTS, rows)](
            spans, tokens, penalties, counts, tokens.stride(0), vocab_size
        )
    scores = logits.new_empty((rows, vocab_size), dtype=torch.float32)
    words = 0 if masks is None else masks.shape[1]
    sample_scores[(ceil_div(vocab_size, COLUMNS.value), rows)](
        logits, spans, masks, biases, penalties, counts, scores, words, vocab_size
    )
    return scores


@triton.jit(do_not_specialize=["max_length"])
def sample_counts(
    spans: tl.tensor,
    tokens: tl.tensor,
    penalties: tl.tensor,
    counts: tl.tensor,
    max_length: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(1)
    span = spans + index * SPAN_WIDTH
    tokens += tl.load(span + ROW).to(tl.int64) * max_length
    counts += index.to(tl.int64) * VOCAB_SIZE
    length = tl.load(span + START)
    prompt_length = tl.load(penalties + index * PENALTY_WIDTH + PROMPT_LENGTH).to(tl.int32)
    for first in range(tl.program_id(0) * POSITIONS, length, tl.num_programs(0) * POSITIONS):
        positions = first + tl.arange(0, POSITIONS)
        exists, is_prompt = positions < length, positions < prompt_length
        targets = counts + tl.load(tokens + positions, exists, 0)
        tl.atomic_or(targets, IN_PROMPT, is_prompt, sem="relaxed")
        tl.atomic_add(targets, IN_OUTPUT, exists & ~is_prompt, sem="relaxed")


@triton.jit
def sample_scores(
    logits: tl.tensor,
    spans: tl.tensor,
    masks: tl.tensor,
    biases: tl.tensor,
    penalties: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    WORDS: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(1)
    tokens = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    exists, own = tokens < VOCAB_SIZE, index.to(tl.int64) * VOCAB_SIZE + tokens
    logits += tl.load(spans + index * SPAN_WIDTH + OFFSET).to(tl.int64) * VOCAB_SIZE
    score = tl.load(logits + tokens, exists, 0.0).to(tl.float32)
    if masks is not None:
        words = tl.load(masks + index * WORDS + tokens // 32, exists, 0)
        score = tl.where((words >> (tokens % 32)) & 1 == 0, -float("inf"), score)
    if biases is not None:
        score += tl.load(biases + own, exists, 0.0)
    if penalties is not None:
        penalty, count = penalties + index * PENALTY_WIDTH, tl.load(counts + own, exists, 0)
        repetition = tl.where(count > 0, tl.load(penalty + REPETITION), 1.0)
        score = tl.where(score > 0, score / repetition, score * repetition)
        taken = tl.load(penalty + FREQUENCY) * (count // IN_OUTPUT) + tl.load(penalty + PRESENCE)
        score -= tl.where(count >= IN_OUTPUT, taken, 0.0)
    tl.store(scores + own, score, exists)
