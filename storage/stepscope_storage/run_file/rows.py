"""The facts that the engine hands to the store. Plain tuples: the engine loads no database code.

Times in seconds count from the start of the run's clock, which starts after warm-up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, Protocol

Backend = Literal["native", "transformers"]
CacheKind = Literal["full", "sliding", "chunked", "latent"]
FinishReason = Literal["eos", "stop", "length", "completed", "rejected", "cancelled", "failed"]
"""Completed: in an imported run, whose file does not say for which of the three reasons before."""
LengthLimit = Literal["max_tokens", "output_length", "max_length", "cache", "model"]
PrefixLoss = Literal["eviction", "reset", "scoring"]
WaitReason = Literal["no_blocks", "no_slot", "step_budget", "static_batch", "policy"]
RequestEventKind = Literal[
    "arrived", "blocked", "admitted", "paused", "resumed", "evicted", "finished"
]
"""Blocked: the policy chose it to go next and there was no room, so it now heads the queue.
FIFO records none, since its order follows from the other events."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers whose KV caches are alike. They follow block tables of their own."""

    kind: CacheKind
    window: int | None
    """The size of the sliding window, or of a chunk. Blocks behind it are freed."""
    tables: int
    layers: int
    sharing_layers: int
    """Further layers, which keep no cache and read that of one of these."""
    bytes_per_token: int
    """In all its layers, on all ranks."""


@dataclass(frozen=True)
class RunSetup:
    """The settings as resolved for this model and device."""

    device: str
    dtype: str
    attention: str
    """triton, sdpa, or the MODULE:NAME of a user's function."""
    graphs: bool
    overlap: bool
    block_size: int
    """For the static cache a block is a whole slot of `max_length` tokens."""
    blocks: int
    """0 for a model without attention, unless `kv_tokens` gave it a budget of tokens."""
    reserve_blocks: int
    warm_blocks: int
    """Blocks cached from the previous run when this one began."""
    max_length: int
    max_batch: int
    step_tokens: int
    kv_bytes_per_token: int
    """In all layers. A step's `kv_*_tokens` are its bytes divided by this."""
    weight_bytes: int
    step_weight_bytes: int
    """Weights read in every step: no untied embedding or vision tower, and one token's experts."""
    bandwidth_bytes_per_s: float
    """The device's read bandwidth, measured before the run."""
    load_s: float
    warmup_s: float
    drafter_bytes: int = 0
    """A drafter's weights, and its own cache."""
    state_bytes_per_slot: int = 0
    """Recurrent state. There are `max_batch` slots."""
    family: str | None = None
    backend: Backend = "native"
    """The Transformers backend runs that library's model class, with our attention and KV cache."""
    quantization: str | None = None
    """The weights' format and where it came from, in words."""
    rank_devices: list[str] = field(default_factory=list)
    """Empty unless the model is sharded. The ranks then share the KV cache's bytes evenly."""
    rank_weight_bytes: list[int] = field(default_factory=list)
    revision: str | None = None
    """The commit of a model from the hub."""
    fallback: str | None = None
    """Why the run did not get the GPU or the Triton kernels that its machine seems to offer."""
    plain_step_ms: list[list[float]] = field(default_factory=list)
    """With a drafter: pairs of a batch size and the time of a forward pass with no drafts."""
    cache_groups: list[CacheGroup] = field(default_factory=list)
    """In the order of their tables. Empty without attention, and in runs of release 0.1, in which
    all layers follow one table."""
    block_bytes: int | None = None
    """On all ranks, with the padding of a table that has too few layers to fill a block."""
    longrope_tokens: int | None = None
    """A request that grows past this length has its cache recomputed, with no preemption."""
    is_moe: bool | None = None
    """None in runs of release 0.1."""

    @property
    def tables(self) -> int:
        """A block event's index is that of the block in its table × `tables` + the table's."""
        return sum(group.tables for group in self.cache_groups) or 1

    @property
    def has_windows(self) -> bool:
        return any(group.window for group in self.cache_groups)

    @property
    def kv_tokens(self) -> int:
        """The setting that gives this many blocks."""
        return self.blocks // self.tables * self.block_size

    def tokens_of(self, blocks: int) -> int:
        """So many blocks in the unit of a step's `kv_*_tokens`."""
        return token_equivalents(blocks, self.block_size, self.block_bytes, self.kv_bytes_per_token)


def token_equivalents(blocks: int, size: int, block_bytes: int | None, token_bytes: int) -> int:
    """How many tokens, each held in every layer, take the bytes of these blocks."""
    return blocks * block_bytes // token_bytes if block_bytes else blocks * size


class StepRow(NamedTuple):
    """A step's figures at the end of its forward pass, before finished requests are released."""

    step: int
    time_s: float
    """When the host had the step's tokens."""
    step_ms: float
    """Wall time since the step before, or since this one began if the engine was idle."""
    device_ms: float
    host_cpu_ms: float
    prefill_tokens: int
    decode_tokens: int
    recomputed_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    running: int
    waiting: int
    paused: int
    kv_capacity_tokens: int
    kv_allocated_tokens: int
    kv_filled_tokens: int
    kv_cached_tokens: int
    state_slots_used: int
    memory_bytes: int
    memory_free_bytes: int
    output_tokens: int
    kv_active_tokens: int
    """Allocated to requests that are not paused; a shared block counts once."""
    kv_read_tokens: int
    """The bytes that attention had to read, divided by `kv_bytes_per_token`."""
    wait_reason: WaitReason | None
    """Why the head of the queue was not admitted."""
    gc_ms: float
    recorder_wait_ms: float
    compiled: bool
    """A kernel was compiled inside the step."""
    profiled: bool


class TokenRow(NamedTuple):
    request: int
    position: int
    """Among the request's generated tokens, from 0."""
    step: int
    token_id: int
    logprob: float
    gap: float
    """The logit margin over the runner-up; when sampling, with the noise of both included."""
    text: str
    """Text that is now safe to stream. A split character or a possible stop string comes later."""
    top_logprobs: list[tuple[int, float]] | None


class BlockChange(IntEnum):
    TAKE = 0
    """The request got a free block, or overwrote a cached one."""
    SHARE = 1
    """The request found the block in the prefix cache."""
    FREE = 2
    """The request released the block, and its contents are discarded."""
    KEEP = 3
    """The request released the block, and its contents stay in the prefix cache."""


NO_REQUEST = -1
"""The holder in the KEEP events that open a run with a warm prefix cache, and in the FREE events
of a prefix cache that is reset."""
WITHHELD_TOKEN = -1
"""Stands for every token id in a private record."""


class Drafts(NamedTuple):
    """A step's draft trees, recorded whenever speculative decoding was on, even with no draft."""

    draft_ms: float
    """The time spent drafting. The row's `device_ms` is the verification."""
    nodes: list[int]
    """Flat (request, parent, token, on the accepted path), tree after tree. A tree begins with its
    root, whose parent is -1; other parents count from that root."""
    token_texts: dict[int, str]
    """The text of each token that no earlier tree had."""


class ImageRow(NamedTuple):
    image: int
    """Counts the encodings. An image is encoded again only after many others."""
    step: int
    """The step that encoded it, and whose `device_ms` includes `encoder_ms`."""
    name: str
    tokens: int
    encoder_ms: float


class RankRow(NamedTuple):
    """One rank's times in a step. It was idle for the rest of the step's `device_ms`."""

    rank: int
    compute_ms: float
    communication_ms: float
    """In collectives and sends. A collective includes the wait for its slowest rank."""
    memory_bytes: int
    memory_free_bytes: int


class MaskRow(NamedTuple):
    """The token masks of a step's requests that follow a grammar."""

    requests: int
    mask_ms: float
    """The host's time to build them."""
    waited_ms: float
    """The part of it for which the device stood idle. It is not in the step's `device_ms`."""


class ScoredPrompt(NamedTuple):
    """For `prompt_logprobs`. Each list has an entry for every prompt token but the first."""

    request: int
    logprobs: list[float]
    ranks: list[int]
    """1 for the likeliest token."""
    top_logprobs: list[list[tuple[int, float]]]


class PrefixMatch(NamedTuple):
    """At a request's first admission: the earlier one that shared most of its prompt."""

    request: int
    cached_tokens: int
    earlier: int | None = None
    shared_tokens: int = 0
    """With the earlier one's prompt and, if it had ended, its answer."""
    lost_to: PrefixLoss | None = None
    """Why some of the shared blocks did not come from the cache."""
    differs: bool = False
    """The next token is another. If not, one of the two ends there."""
    text_before: str = ""
    text: str = ""
    earlier_text: str = ""
    """Where they differ: the end of the shared text, and how each goes on."""


class StepRecord(NamedTuple):
    row: StepRow
    spans: list[int]
    """Flat (request, start, count) for every running or paused request. It has `start + count`
    tokens in the cache after the step; `count` is 0 if it sat the step out."""
    block_events: list[int]
    """Flat (change, request, index in the request's block table, block), in order, since the
    forward pass before. Applying them gives the pool as this step's forward pass saw it."""
    tokens: list[TokenRow]
    """Of a request's tokens in one step, all but the last are accepted drafts."""
    drafts: Drafts | None = None
    state_slots: Sequence[tuple[int, int]] = ()
    """(request, slot) for each request admitted to a model with recurrent state."""
    images: Sequence[ImageRow] = ()
    ranks: Sequence[RankRow] = ()
    expert_tokens: Any = None
    """An int64 array [MoE layers, experts]: the tokens routed to each in the run so far."""
    replica: int | None = None
    """Which of several ran it. A replica's steps all come before the next one's."""
    masks: MaskRow | None = None
    scored_prompts: Sequence[ScoredPrompt] = ()
    prefix_matches: Sequence[PrefixMatch] = ()


class RequestRow(NamedTuple):
    request: int
    """Its index in the input, from 0."""
    messages: list[dict[str, Any]] | None
    """The chat, if the chat template was used."""
    prompt: str | None
    """The raw prompt or the chat's last message; None if only token ids were given."""
    prompt_token_ids: list[int]
    settings: dict[str, Any]
    """Its output settings, with `max_tokens` worked out; `length_limit`, the LengthLimit that set
    it; `clipped`, if it was shortened to fit; `cut`, if its prompt was; and `reply_format`,
    if its text has markup for reasoning or tool calls."""


class RequestEvent(NamedTuple):
    request: int
    kind: RequestEventKind
    step: int
    """The first step that it affects; for "finished", the request's last step."""
    time_s: float
    tokens: int = 0
    """Admitted: tokens found in the prefix cache. Evicted (preempted): computed tokens lost."""
    because_of: int | None = None
    """Evicted: the request that needed the block, which may be this one."""


class RequestEnd(NamedTuple):
    request: int
    finish_reason: FinishReason
    error: str | None
    text: str
    output_tokens: int
    arrival_s: float | None
    first_token_s: float | None
    """For a prefill-only request, when its prompt was scored."""
    last_token_s: float | None
    prompt_logprobs: list[float] | None

    @property
    def only_scored(self) -> bool:
        return self.prompt_logprobs is not None and not self.output_tokens


class Sink(Protocol):
    """Where the engine sends its facts. A request is added before anything else names it."""

    def add_request(self, request: RequestRow) -> None: ...

    def add_event(self, event: RequestEvent) -> None: ...

    def end_request(self, end: RequestEnd) -> None: ...

    def add_step(self, record: StepRecord) -> float:
        """Returns the seconds spent waiting for a writer that fell behind, nearly always 0."""
