"""A request as the scheduler sees it: tokens, and how many of them are in the cache."""

from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from struct import iter_unpack, pack

from stepscope.config.request import OutputSettings
from stepscope.models.vision.images import PlacedImage


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """There are no phases: `computed` catches up with `known`, and then a token is drawn."""

    index: int
    tokens: list[int]
    """Those that the host has read: the prompt, then the output."""
    settings: OutputSettings
    images: tuple[PlacedImage, ...] = ()

    prompt_length: int = field(init=False)
    known: int = field(init=False)
    """Counts a token that a launched step will draw, so it can be one ahead of `tokens`."""
    final_length: int = field(init=False)
    decodes_from: int = field(init=False)
    """The first position that is neither prompt nor computed before."""
    computed: int = 0
    drafter_computed: int = 0
    """The same, for a drafter that keeps a cache of its own in the same blocks."""
    discarded: int = 0
    """The most tokens that were ever computed and then let go."""

    row: int = -1
    """Its row in the device's tables, and its slot of recurrent state, while it is admitted."""
    blocks: list[int] = field(default_factory=list)
    steady_until: int = 0
    """While `computed` is below this, a step adds one token and needs no block and no decision."""
    published: int = 0
    """How many of its blocks the prefix cache has been offered."""
    keys: list[bytes] = field(default_factory=list)
    """For its first blocks. Each stands for all tokens up to the block's end."""
    _hash: blake2b = field(default_factory=partial(blake2b, digest_size=16))

    def __post_init__(self) -> None:
        self.prompt_length = self.known = self.decodes_from = len(self.tokens)
        max_tokens = 0 if self.settings.prefill_only else self.settings.max_tokens or 0
        self.final_length = self.prompt_length + max_tokens

    def extend_keys(self, count: int, block_size: int) -> None:
        """See that at least the first `count` blocks have keys."""
        fresh = self.tokens[len(self.keys) * block_size : count * block_size]
        for (block,) in iter_unpack(f"{4 * block_size}s", pack(f"{len(fresh)}i", *fresh)):
            for start, image in self.images:  # all images have the same tokens
                if start // block_size == len(self.keys):
                    self._hash.update(image.digest)
            self._hash.update(block)
            self.keys.append(self._hash.digest())

    def discard_cache(self) -> None:
        self.discarded = max(self.discarded, self.computed)
        self.decodes_from = max(self.decodes_from, self.computed)
        self.computed = self.drafter_computed = self.steady_until = self.published = 0
