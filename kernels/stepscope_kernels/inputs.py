"""The operations' arguments: a step's layout, its weights and its sampling settings."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from stepscope_kernels.quantized import Quantized

# The columns of a layout's spans and of its nodes.
SPAN_FIELDS = ROW, START, COUNT, OFFSET = range(4)
NODE_FIELDS = TOKEN, DEPTH, MASK = range(3)
LINK_FIELDS = PARENT, SAMPLE = -2, -1
"""After its mask, a node has its parent's number in the tree, and its row of the logits or -1."""
PENALTY_FIELDS = REPETITION, PRESENCE, FREQUENCY, PROMPT_LENGTH = range(4)
NO_TOKEN = -1
NO_SLOT = -1
FROM_ROOT = -(2**30)
"""As a span's start: wherever its request's newest token is, which the host does not know yet."""
LOOKAHEAD_SIZES = 4
MAX_NGRAM, POOL_SIZE = 4, 1024
RANKS_PER_TOKEN = 512
"""N-grams rank by the text's length when they appeared, then by column; the text's own highest."""

Activation = Literal["silu", "gelu", "clamped_silu", "relu2"]
"""SwiGLU, GeGLU with tanh, gpt-oss's clamped SwiGLU, and the squared ReLU, which has no gate."""
CLAMPED_SILU_ALPHA = 1.702
L2_NORM_EPS = 1e-6
E4M3_MAX = 448.0
MIN_KV_SCALE = 2.0**-24  # the least that float16 holds


class Rotation(NamedTuple):
    """A step's RoPE. Each column of a head's first half turns with its twin in the second."""

    table: Tensor
    """float32 [rows, head_size]: cosines, then sines."""
    rows: Tensor
    """int32 [tokens]: each token's row, which is usually its position."""


class AttentionOptions(NamedTuple):
    scale: float | None = None
    """Multiplies the scores. By default, one over the root of the head size."""
    window: int | None = None
    """A token attends to itself and the `window - 1` tokens before it."""
    chunked: bool = False
    """The window does not slide: it begins at the last multiple of its size."""
    softcap: float | None = None
    """Scores pass through a tanh that keeps them within this."""
    sinks: Tensor | None = None
    """float32 [heads]: a score that takes its part of the softmax, and has no value."""

    def oldest(self, position: int) -> int:
        """The first token to which the one at `position` attends."""
        if self.window is None:
            return 0
        return max(position - (position % self.window if self.chunked else self.window - 1), 0)


class Context(NamedTuple):
    """A span, and the cache slots that it attends to: those of its tokens from `oldest` on."""

    offset: int
    tokens: int
    oldest: int
    slots: slice | Tensor


@dataclass(frozen=True)
class StepLayout:
    """Where a step's tokens sit in the batch and in the paged KV cache.

    For the layers that follow table `t`, a request's token `i` lives in cache slot
    `block_table[row, i // block_size, t] * block_size + i % block_size`.

    CUDA graphs pad a step. Padding spans come last, with a count of 0 and the number of real
    tokens as their offset. Padding tokens come last too, with a slot of -1.
    """

    spans: Tensor
    """int32 [spans, 4]: a request's row, its first token in this step, the count of tokens, and
    their offset in the batch."""
    block_table: Tensor
    """int32 [rows, blocks, tables]. Entries past a request's end, or behind a window, are stale."""
    block_size: int
    positions: Tensor
    """int32 [tokens], filled by `embed`."""
    slots: Tensor
    """int64 [tokens, tables], filled by `embed`."""
    last_tokens: Tensor
    """int64 [spans], filled by `embed`: the batch offset of each span's last token, or 0."""
    single_tokens: bool
    """No span has more than one token, so span `i` is token `i`."""
    nodes: Tensor | None = None
    """int32 [tokens, 2 + words or more], if any span is a draft tree: token, depth, packed mask.

    A tree's root has depth 0; the tokens of plain spans and of padding have -1. Node `i` takes the
    cache slot of the request's token `start + i`, and the position `start + depth`. It attends to
    the tokens before `start`, and to node `j` if bit `j % 32` of its word `j // 32` is set.
    A missing draft has NO_TOKEN.
    """

    @property
    def contiguous(self) -> bool:
        """Each request has a single block, of any size: the static cache."""
        return self.block_table.shape[1] == 1

    @property
    def tables(self) -> int:
        return self.block_table.shape[2]

    # The rest serves the torch references: what every layer needs is worked out once a step.

    def rope_factors(self, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Each token's RoPE factors, [tokens, 1, head_size], for a head and its swapped halves."""
        table, rows = rotation
        if table not in self._rope_factors:
            cos, sin = table[rows, None].chunk(2, dim=-1)
            self._rope_factors[table] = cos.repeat(1, 1, 2), torch.cat([-sin, sin], dim=-1)
        return self._rope_factors[table]

    @cached_property
    def _rope_factors(self) -> dict[Tensor, tuple[Tensor, Tensor]]:
        return {}

    @cached_property
    def real_slots(self) -> tuple[Tensor, ...]:
        """By table."""
        return self.slots[self.slots[:, 0] >= 0].unbind(1)

    @cached_property
    def real_spans(self) -> list[list[int]]:
        """The spans that are not padding. Waits for the device."""
        return [span for span in self.spans.tolist() if span[COUNT]]

    def contexts(self, table: int, options: AttentionOptions) -> list[Context]:
        key = table, options.window, options.chunked
        if key not in self._contexts:
            self._contexts[key] = [
                Context(offset, count, oldest, self._slots(row, table, oldest, start + count))
                for row, start, count, offset in self.real_spans
                for oldest in [options.oldest(start)]
            ]
        return self._contexts[key]

    @cached_property
    def _contexts(self) -> dict[tuple[int, int | None, bool], list[Context]]:
        return {}

    def _slots(self, row: int, table: int, begin: int, end: int) -> slice | Tensor:
        size = self.block_size
        blocks = self.block_table[row, begin // size : -(-end // size), table].long()
        (first, *rest), skipped = blocks.tolist(), begin % size
        if rest == list(range(first + 1, first + 1 + len(rest))):
            return slice(first * size + skipped, first * size + skipped + end - begin)  # no copy
        within = blocks.new_tensor(range(size))
        return (blocks[:, None] * size + within).flatten()[skipped : skipped + end - begin]


class LayerCache(NamedTuple):
    """One layer's keys and values, each [kv_heads, slots, head_size]. Unwritten slots hold junk.

    Both may be columns of a wider tensor. A latent cache (MLA) has one head, and its values are
    its keys without their last columns, the ones that RoPE turns.

    An FP8 cache holds e4m3 as uint8. Each head of each token has a scale that multiplies its key,
    and one for its value: the least power of two with which the vector does not saturate.
    """

    keys: Tensor
    values: Tensor
    table: int = 0
    """The block table that it follows."""
    key_scales: Tensor | None = None
    """float32 [kv_heads, slots], if it is FP8."""
    value_scales: Tensor | None = None
    """With the same strides. A latent cache's are its keys'."""

    @property
    def rope_columns(self) -> int:
        """0 unless it is latent."""
        return self.keys.shape[2] - self.values.shape[2]


class RmsNorm(NamedTuple):
    weight: Tensor
    eps: float


class HeadNorms(NamedTuple):
    """The RMSNorm of each head before RoPE (QK-norm). The gains are in the projection's order."""

    gains: Tensor
    """[2, head_size] for queries and keys, or [3, head_size] for values too."""
    eps: float


class Linear(NamedTuple):
    weight: Tensor | Quantized
    """[outputs, inputs]"""
    bias: Tensor | None = None


class Convolution(NamedTuple):
    weight: Tensor
    """[channels, width], the newest token's factor last."""
    bias: Tensor | None
    silu: bool


class SsmParams(NamedTuple):
    """A selective scan's parameters, in float32. Δ is softplus(dt + dt_bias), within dt_limits."""

    A: Tensor
    """Negative. [heads, state_size] in Mamba 1, and [heads, 1] in Mamba 2."""
    D: Tensor
    """[heads]"""
    dt_bias: Tensor
    """[heads]"""
    dt_limits: tuple[float, float]


class DeltaParams(NamedTuple):
    """The gated delta rule's, in float32 [heads]. The log-decay is A·softplus(a + dt_bias)."""

    A: Tensor
    dt_bias: Tensor


class Router(NamedTuple):
    """How a token's logits choose its experts, and their routing weights."""

    top_k: int
    sigmoid: bool = False
    """Scores are the logits' sigmoids, or else their softmax."""
    bias: Tensor | None = None
    """float32 [experts]: added to the scores for the choice, and not for the weights."""
    groups: int = 1
    top_groups: int = 1
    """Only the best groups' experts can be chosen. A group scores as its best expert does, or
    with `sigmoid`, as its best two together."""
    renormalize: bool = False
    """The chosen scores are scaled to sum to 1."""
    scales: Tensor | None = None
    """float32 [experts]: multiplies the weights, last of all."""
    first_expert: int = 0
    """The first that this rank holds, from which the ids count."""


class Routes(NamedTuple):
    """An id outside the experts adds nothing: another rank has it, or the token is padding."""

    ids: Tensor
    """int64 [tokens, top_k]"""
    weights: Tensor
    """float32 [tokens, top_k]"""


class Experts(NamedTuple):
    """Each weight and bias has a leading axis of experts."""

    up: Linear
    """Twice as wide as the expert if the activation is gated, the gate first."""
    down: Linear
    activation: Activation = "silu"
    limit: float = inf
    """Where `clamped_silu` clamps."""


class SharedExpert(NamedTuple):
    """The result of the expert that every token visits."""

    output: Tensor
    gate: Tensor | None = None
    """float32 [tokens], at any stride. Its sigmoid weighs the output."""


class SamplingTable(NamedTuple):
    """Every row's sampling settings, each of shape [rows]."""

    temperature: Tensor
    """float32; 0 is greedy, whatever the filters say."""
    top_k: Tensor
    """int32; 0 keeps all."""
    top_p: Tensor
    """float32"""
    min_p: Tensor
    """float32"""
    seed: Tensor
    """int64, not negative."""


class Processors(NamedTuple):
    """What changes the logits of some spans, in the order in which it applies."""

    masks: Tensor | None
    """int32 [spans, words]: a bit for each token, set if the grammar allows it."""
    biases: Tensor | None
    """float32 [spans, vocabulary]"""
    penalties: Tensor | None
    """float32 [spans, 4]: the PENALTY_FIELDS."""


class DraftTables(NamedTuple):
    """What speculation keeps on the device for each row. All are int32."""

    tokens: Tensor
    """[rows, max_length + 1]: the request's tokens so far, then NO_TOKEN."""
    drafts: Tensor
    """[rows, any]: what the nodes of its next tree pick from. NO_TOKEN is never accepted."""
    roots: Tensor
    """[rows]: the position of its newest token, after a step with trees."""
    sampled: Tensor
    """[rows, nodes]: the model's token after each node of its last tree."""


class LookaheadPools(NamedTuple):
    """Each row's n-grams from lookahead decoding. All are int32."""

    sizes: Tensor
    """[rows, LOOKAHEAD_SIZES]: the window's width and height, guesses, the last tree's columns."""
    entries: Tensor
    """[rows, POOL_SIZE, 2 + height], a ring: a rank, a token, and the tokens that followed it."""
    counts: Tensor
    """[rows]: the entries ever made."""
