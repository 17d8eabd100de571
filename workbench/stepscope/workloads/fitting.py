"""Whether a request fits the cache plan, and how one that does not is clipped or rejected."""

from typing import NamedTuple, Protocol

from stepscope.config.requests.output import DEFAULT_MAX_TOKENS
from stepscope.scheduler.sizing import RequestSize
from stepscope.workloads.encoding import Prompt
from stepscope_storage.run_file.rows import LengthLimit

# Clipping shortens the answer first, but leaves it this fraction of max_length.
MIN_OUTPUT_FRACTION = 0.25


class Room(Protocol):
    """How long a request may be, and why: a cache plan, or a server's word."""

    @property
    def max_length(self) -> int: ...
    @property
    def limit(self) -> str: ...
    @property
    def limited_by(self) -> LengthLimit: ...


class Fit(NamedTuple):
    prompt_tokens: int
    max_tokens: int
    """0 for a prefill-only request."""


def wanted_output(size: RequestSize) -> int:
    return DEFAULT_MAX_TOKENS if size.max_tokens is None else size.max_tokens


def fits(size: RequestSize, max_length: int) -> bool:
    return size.fewest_tokens <= max_length


def min_output_tokens(max_length: int) -> int:
    """Clipping cuts no prompt while its answer is longer than this."""
    return max(int(max_length * MIN_OUTPUT_FRACTION), 1)


def fit(size: RequestSize, max_length: int, clip: bool) -> Fit | None:
    """The lengths with which the request runs, or None if it cannot."""
    prompt, output = size.prompt_tokens, wanted_output(size)
    if fits(size, max_length):
        return Fit(prompt, min(output, max_length - prompt))
    output = min(output, max(max_length - prompt, min_output_tokens(max_length)))
    return Fit(max_length - output, output) if clip and output < max_length else None


def answer_room(size: RequestSize, prompt_tokens: int, max_length: int) -> int:
    """`max_tokens` beside the prompt as it is sent. Dropped turns can leave more than `fit` did."""
    return min(wanted_output(size), max_length - prompt_tokens)


def rejection(size: RequestSize, plan: Room, prompt: Prompt, *, to_a_client: bool = False) -> str:
    """The error message. A server's client can change its request, but not the run's settings."""
    tokens, shorten = size.prompt_tokens, "Shorten the prompt"
    if tokens > plan.max_length:
        need = f"The prompt has {'over ' * prompt.abridged}{tokens:,} tokens"
    elif size.max_tokens is None:
        need = f"The prompt has {tokens:,} tokens and its answer needs at least one more"
    else:
        need = (
            f"The prompt's {tokens:,} tokens and the answer's {size.max_tokens:,} "
            f"come to {tokens + size.max_tokens:,}"
        )
        shorten = "Lower max_tokens"
    if to_a_client:
        return f"{need}, but {plan.limit}. {shorten}."
    more = "allow more tokens, or turn on clip" if prompt.may_be_clipped else "or allow more tokens"
    return f"{need}, but {plan.limit}. {shorten}, {more}."
