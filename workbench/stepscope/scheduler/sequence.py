"""A request as the scheduler sees it: tokens, and how many of them are in the cache."""

import sys
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from struct import iter_unpack, pack

from llguidance import LLMatcher

from stepscope.config.requests.output import OutputSettings
from stepscope.models.layers.specs.attention import RopeScaling
from stepscope.models.vision.images import PlacedImage

NO_BLOCK = -1


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """There are no phases: `computed` catches up with `known`, then a token is sampled."""

    index: int
    tokens: list[int]
    """The tokens that the host has: the prompt, then the output."""
    settings: OutputSettings
    images: tuple[PlacedImage, ...] = ()
    arrival_s: float = 0.0
    cache_salt: bytes = b""
    matcher: LLMatcher | None = None
    """Its place in its grammar. Until its first token, other requests share it."""

    prompt_length: int = field(init=False)
    known: int = field(init=False)
    """Includes the token that a launched step will sample, but none of its drafts."""
    final_length: int = field(init=False)
    decodes_from: int = field(init=False)
    """The first position that is neither prompt nor recomputation."""
    processes_logits: bool = field(init=False)
    computed: int = 0
    drafter_computed: int = 0
    """`computed` for a drafter that keeps its own KV cache under the same block table."""
    discarded: int = 0
    """The most tokens that were computed and then dropped, as by preemption."""

    row: int = -1
    """Its row in the device's tables, and its slot of recurrent state, while it is admitted."""
    blocks: list[int] = field(default_factory=list)
    """Its block tables, interleaved: each table's first block, then each one's second, and so on.
    An entry behind a window is NO_BLOCK."""
    slid_to: int = 0
    """The position for which its windows last let go of blocks."""
    rope_length: int = 0
    """`RopeScaling.length`, on which its keys in the KV cache depend."""
    valid_until: int = sys.maxsize
    """The length past which its RoPE changes, and its cache must be computed anew."""
    decodes_until: int = 0
    """While `computed` is below this, a step decodes one token and needs no new block."""
    published: int = 0
    """How many of its `blocks` the prefix cache has been offered."""
    offered: int = 0
    """The most tokens that it ever offered to the prefix cache."""
    keys: list[bytes] = field(default_factory=list)
    """Prefix cache keys of its first `blocks`. Each hashes all tokens up to the block's end."""
    _hash: blake2b = field(default_factory=partial(blake2b, digest_size=16))

    def __post_init__(self) -> None:
        self.prompt_length = self.known = self.decodes_from = len(self.tokens)
        max_tokens = 0 if self.settings.prefill_only else self.settings.max_tokens or 0
        self.final_length = self.prompt_length + max_tokens
        self.processes_logits = self.matcher is not None or self.settings.adjusts_logits

    @property
    def last_plain_decode(self) -> int:
        """A later step needs the scheduler's attention: to release it in time, or to restart it."""
        return min(self.final_length - 2, self.valid_until)

    @property
    def is_too_short(self) -> bool:
        return len(self.tokens) - self.prompt_length < self.settings.min_tokens

    @property
    def awaits_scores(self) -> bool:
        """Whether it needs the logits of its whole prompt, so that none of it can be a hit."""
        return self.settings.scores_prompt and len(self.tokens) == self.prompt_length

    def scale_rope(self, scaling: RopeScaling | None) -> None:
        """Choose the frequencies with which its cache is about to be computed."""
        if scaling is None:
            return
        length = scaling.length(self.prompt_length, self.known)
        self.valid_until = scaling.original if scaling.recomputes and not length else sys.maxsize
        if length != self.rope_length:
            self.rope_length, self.keys = length, []
            self._hash = blake2b(digest_size=16, salt=pack("q", length))

    def extend_keys(self, count: int, block_size: int, tables: int) -> None:
        """Hash any of each table's first `count` blocks that have no key yet."""
        hashed, suffixes = len(self.keys) // tables, [pack("h", table) for table in range(tables)]
        fresh = self.tokens[hashed * block_size : count * block_size]
        blocks = iter_unpack(f"{4 * block_size}s", pack(f"{len(fresh)}i", *fresh))
        for index, (block,) in enumerate(blocks, hashed):
            if not index:
                self._hash.update(self.cache_salt)
            for start, image in self.images:  # all images have the same tokens
                if start // block_size == index:
                    self._hash.update(image.digest)
            self._hash.update(block)
            self.keys += map(self._hash.digest().__add__, suffixes)

    def discard_cache(self) -> None:
        self.discarded = max(self.discarded, self.computed)
        self.decodes_from = max(self.decodes_from, self.computed)
        self.computed = self.drafter_computed = self.decodes_until = 0
        self.published = self.slid_to = 0
