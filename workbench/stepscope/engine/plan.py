"""One step, as the scheduler hands it to the runner and the recorder."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stepscope.engine.sequence import Sequence
from stepscope_storage.rows import RequestEvent, RequestEventKind, WaitReason


class Occupancy(NamedTuple):
    """The queues and the cache as the step's forward pass leaves them."""

    running: int
    waiting: int
    paused: int
    kv_capacity_tokens: int
    kv_allocated_tokens: int
    kv_filled_tokens: int
    kv_cached_tokens: int
    kv_active_tokens: int


@dataclass(slots=True)
class Plan:
    """Spans are flat lists of integers: an object for each would double a large batch's cost."""

    step: int
    time_s: float
    tokens: int = 0
    prefill_tokens: int = 0
    recomputed_tokens: int = 0

    sequences: list[Sequence] = field(default_factory=list)
    spans: list[int] = field(default_factory=list)
    """(row, start, count, offset in the batch) for each of `sequences`."""
    drawing: list[int] = field(default_factory=list)
    """The places in `sequences` of those whose span reaches their last known token."""
    admitted: list[Sequence] = field(default_factory=list)
    grants: list[int] = field(default_factory=list)
    """(row, index, block) for each new entry of the block table."""

    recorded_spans: list[int] = field(default_factory=list)
    block_events: list[int] = field(default_factory=list)
    request_events: list[RequestEvent] = field(default_factory=list)
    wait_reason: WaitReason | None = None
    occupancy: Occupancy = field(init=False)

    @property
    def decode_tokens(self) -> int:
        return self.tokens - self.prefill_tokens - self.recomputed_tokens

    def note(
        self,
        sequence: Sequence,
        kind: RequestEventKind,
        tokens: int = 0,
        because_of: int | None = None,
    ) -> None:
        event = RequestEvent(sequence.index, kind, self.step, self.time_s, tokens, because_of)
        self.request_events.append(event)

    def extend(self, sequence: Sequence, count: int) -> None:
        """Compute the sequence's next `count` tokens; with 0, it sits the step out."""
        start = sequence.computed
        self.recorded_spans += (sequence.index, start, count)
        if not count:
            return
        sequence.computed = end = start + count
        if start < sequence.decodes_from:
            fresh = min(max(start, sequence.discarded), end)
            self.recomputed_tokens += fresh - start
            self.prefill_tokens += max(0, min(end, sequence.prompt_length) - fresh)
        if end == sequence.known:
            sequence.known += 1
            self.drawing.append(len(self.sequences))
        self.sequences.append(sequence)
        self.spans += (sequence.row, start, count, self.tokens)
        self.tokens += count
