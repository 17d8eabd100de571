"""Why a prompt did not all come from the prefix cache."""

from dataclasses import dataclass

from stepscope.formatting import format_count
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.run_file.rows import PrefixMatch

_LOSSES = {
    "eviction": ("evicted", "had been evicted"),
    "reset": ("reset", "had been dropped by a reset of the cache"),
    "scoring": ("scored", "were computed again, since scoring a prompt needs all its logits"),
}


@dataclass(frozen=True)
class PrefixMiss:
    match: PrefixMatch
    prompt_tokens: int
    lost_tokens: int
    """Shared, in whole blocks, and yet not found in the cache."""
    differs_in_answer: bool
    has_windows: bool

    @property
    def reason(self) -> str:
        """In a word or two."""
        match = self.match
        reasons = [_LOSSES[match.lost_to][0]] if match.lost_to in _LOSSES else []
        if match.earlier is None:
            reasons.append("nothing shared")
        elif match.shared_tokens < self.prompt_tokens:
            reasons.append("differed" if match.differs else "new tokens")
        return ", then ".join(reasons) or "repeated"

    @property
    def explanation(self) -> str:
        cached, prompt = self.match.cached_tokens, format_count(self.prompt_tokens, "token")
        return " ".join([f"{cached:,} of its {prompt} came from the cache.", *self._causes()])

    def _causes(self) -> list[str]:
        match, earlier = self.match, f"request {self.match.earlier or 0:,}"
        if match.cached_tokens > match.shared_tokens:
            return ["An earlier run left them there, or a request too old to be remembered."]
        if match.earlier is None:
            return ["No earlier request that it could share with began with the same token."]
        is_whole = match.shared_tokens == self.prompt_tokens
        shared = "all of them" if is_whole else f"the first {match.shared_tokens:,}"
        causes = [f"It shared {shared} with {earlier}."]
        if match.lost_to in _LOSSES:
            loss = _LOSSES[match.lost_to][1]
            if match.lost_to == "eviction" and self.has_windows:
                loss += ", or freed behind a sliding window"
            causes.append(f"{self.lost_tokens:,} of those {loss}.")
        if match.differs:
            part = "answer" if self.differs_in_answer else "prompt"
            causes.append(f"Token {match.shared_tokens + 1:,} differs from {earlier}'s {part}.")
        elif not is_whole:
            causes.append(f"The rest is new: {earlier} had got no further.")
        return causes


def prefix_misses(reader: RunReader, first: int = 0, end: int | None = None) -> list[PrefixMiss]:
    """One for each request that has been admitted, in a run with a prefix cache."""
    matches, setup = reader.prefix_matches(first, end), reader.setup()
    if not (matches and setup):
        return []
    lengths, size, misses = reader.prompt_lengths(), setup.block_size, []
    for match in matches:
        prompt_tokens = lengths.get(match.request, 0)
        reusable = min(match.shared_tokens, prompt_tokens - 1) // size * size
        lost_tokens = max(reusable - match.cached_tokens, 0)
        in_answer = match.shared_tokens >= lengths.get(match.earlier or 0, 0)
        misses.append(PrefixMiss(match, prompt_tokens, lost_tokens, in_answer, setup.has_windows))
    return misses
