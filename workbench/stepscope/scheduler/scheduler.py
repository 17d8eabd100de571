"""Continuous batching: decides which requests each step extends, and by how many tokens.

A step has a budget of tokens, and a prompt that exceeds what is left of it is split (chunked
prefill). When the paged KV cache runs out of blocks, a request is preempted or paused.
The device runs steps in the order of their launch. A block that a launched step still reads can
therefore go to a later step, and planning never waits for the device.
"""

from collections import deque
from collections.abc import Callable
from operator import mul

from stepscope.config import RunConfig
from stepscope.scheduler.block_pool import BlockPool
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.checked_policy import CheckedPolicy
from stepscope.scheduler.plan import IDLE_START, START, Occupancy, Plan
from stepscope.scheduler.sequence import NO_BLOCK, Sequence
from stepscope_storage.run_file.rows import WaitReason


class Scheduler:
    """Admits the oldest request and preempts the newest, unless a policy chooses otherwise.

    Every sequence added must fit the cache alone. Then no policy can preempt for ever: a request is
    admitted only in a step in which all that run sample a token, and one that runs alone goes on.
    """

    def __init__(self, config: RunConfig, cache: CachePlan) -> None:
        self.step = 0
        """The number of the next step."""
        self.pool = BlockPool(cache)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """In the order of their admission, including the paused."""
        self.prefix_block_size = cache.block_size if config.prefix_cache else None
        self.on_release: Callable[[Sequence], None] = lambda _: None
        self._config = config
        self._cache = cache
        self._rows = list(reversed(range(cache.max_batch)))
        self._sampled: list[Sequence] = []
        """Sequences that sampled in the last step and may have blocks to release."""
        self._extended: list[Sequence] = []
        """Sequences whose windows may have left blocks behind in the last step."""
        self._paused: set[Sequence] = set()
        self._static_batch_left = 0
        self._policy: CheckedPolicy | None = None
        if config.policy != "fifo":
            self._policy = CheckedPolicy(
                config.policy, self.waiting, self.running, self.pool, cache
            )
        self._blocked: int | None = None
        """The last request that was recorded as the head of the queue."""

        # Megatron's reserve: enough blocks for the oldest few to reach the greatest length.
        longest = cache.peak_blocks(cache.max_length)
        self._guaranteed = max(1, int(config.reserve_fraction * cache.blocks) // (longest or 1))
        self.reserve_blocks = self._guaranteed * longest if config.pressure == "reserve" else 0

    def add(self, sequence: Sequence) -> None:
        if self._policy:
            self._policy.enqueue(sequence)
        else:
            self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """End a sequence early: EOS, a stop string, a cancellation. Harmless if it has left."""
        if sequence.row >= 0:
            self._release(sequence)
        elif sequence.known < sequence.final_length:
            self.waiting.remove(sequence)
        if self._policy:
            self._policy.forget(sequence)

    def has_work(self) -> bool:
        """Release the sequences that the last step finished, and say whether any are left."""
        keeps_cache = self._config.cache != "none"
        for sequence in self._sampled:
            if sequence.known >= sequence.final_length and sequence.row >= 0:
                self._release(sequence)
            elif not keeps_cache:
                self.pool.release(sequence)
        for sequence in self._extended:
            self.pool.slide(sequence)
        self._sampled, self._extended = [], []
        return bool(self.running or self.waiting)

    def schedule(
        self,
        time_s: float,
        add_drafts: Callable[[Plan], None] | None = None,
        unverified: dict[Sequence, int] | None = None,
    ) -> Plan:
        """Plan the next step. Call it only after `has_work` said yes, and `has_room_beside` too."""
        plan = Plan(self.step, time_s)
        self.step += 1
        for sequence, depth in (unverified or {}).items():
            if sequence.row >= 0:
                plan.unverified[sequence] = depth
                self._take_blocks(plan, sequence, sequence.known + depth, len(sequence.blocks))
        running = len(self.running)
        self._continue_running(plan)
        if len(self.running) < running:
            # A preempted request may have a token in flight, and would only be preempted again.
            self._hold_queue(plan, self._next_in_queue(plan), "no_blocks")
        else:
            self._admit_waiting(plan)
        if add_drafts:
            add_drafts(plan)
        plan.block_events = self.pool.drain_events()
        plan.occupancy = self._occupancy(plan)
        return plan

    def has_room_beside(self, unverified: dict[Sequence, int]) -> bool:
        """Whether a step can be planned without knowing how many of these drafts are accepted.

        It can if, even with all of them, no request is preempted, paused or at its limit.
        """
        cache, needed = self._cache, self.reserve_blocks
        for sequence in self.running:
            end = sequence.known + unverified.get(sequence, 0)
            if sequence in unverified and end > min(cache.max_length, sequence.valid_until):
                return False
            needed += max(cache.entries_for(end) - len(sequence.blocks), 0)
        return needed <= self.pool.available and not self._paused

    def drafts_that_fit(self, plan: Plan, sequence: Sequence, wanted: int) -> int:
        """How many drafts fit after the sequence's planned tokens. Drafts never preempt."""
        spare = max(self.pool.available - self._reserve_withheld_from(sequence), 0)
        capacity = self._cache.tokens_in(len(sequence.blocks) + spare)
        end = min(capacity, self._cache.max_length, sequence.valid_until)
        return min(wanted, end - sequence.computed - plan.unverified.get(sequence, 0))

    def allocate_drafts(self, plan: Plan, sequence: Sequence, drafts: int) -> None:
        end = sequence.computed + plan.unverified.get(sequence, 0) + drafts
        self._take_blocks(plan, sequence, end, len(sequence.blocks))

    def accept_drafts(self, sequence: Sequence, accepted: int, later_drafts: int) -> None:
        """Free the rejected drafts' blocks, but for the `later_drafts` of a step in flight."""
        sequence.computed += accepted
        sequence.known += accepted
        sequence.drafter_computed += max(accepted - 1, 0)  # a draft model skips its last draft
        self.pool.truncate(sequence, self._cache.entries_for(sequence.computed + later_drafts))
        self.pool.slide(sequence)
        capacity = self._cache.tokens_in(len(sequence.blocks))
        sequence.decodes_until = min(sequence.decodes_until, capacity)
        self._sampled.append(sequence)

    def _continue_running(self, plan: Plan) -> None:
        """A policy may preempt a request that was served earlier in this pass, so its spans enter
        the plan only at the end. FIFO's victims all come later."""
        decodes = []
        deferred: list[tuple[Sequence, int]] = []
        deferred_tokens, running = 0, self.running.copy()
        for sequence in running:
            if sequence.computed < sequence.decodes_until or self._allocate_decode_block(
                plan, sequence
            ):
                decodes.append(sequence)
                continue
            if sequence.row < 0:  # preempted in this pass
                continue
            budget = self._cache.step_tokens - plan.tokens - deferred_tokens - len(decodes)
            if sequence.known > sequence.valid_until:
                self._restart(sequence)
            may_have_restarted = sequence.rope_length and self._config.cache != "none"
            if may_have_restarted:  # no other prefill has newer requests, which need a token each
                budget -= len(self.running) - 1 - self.running.index(sequence)
            count = min(sequence.known - sequence.computed, budget)  # chunked prefill
            end = sequence.computed + count
            fits = end <= self._cache.tokens_in(len(sequence.blocks))
            if not (fits or self._grow(plan, sequence, end)):
                if sequence in self._paused:  # or else it preempted itself
                    plan.extend(sequence, 0)
            elif self._policy:
                deferred.append((sequence, count))
                deferred_tokens += count
            else:
                self._extend(plan, sequence, count)
        if len(self.running) < len(running):
            decodes = [sequence for sequence in decodes if sequence.row >= 0]
        for sequence, count in deferred:
            if sequence.row >= 0:
                self._extend(plan, sequence, count)
        plan.extend_decodes(decodes)

    def _allocate_decode_block(self, plan: Plan, sequence: Sequence) -> bool:
        """Give a decoding sequence its next block, unless the cache is under pressure."""
        full, last, cache = sequence.computed, sequence.last_plain_decode, self._cache
        if not 0 < full == sequence.decodes_until < last:
            return False
        self.pool.slide(sequence)
        if sequence in self._paused or self.pool.available < self.reserve_blocks + cache.tables:
            return False
        self._take_blocks(plan, sequence, full + 1, first_new=len(sequence.blocks))
        sequence.decodes_until = min(full + cache.block_size, last)
        return True

    def _extend(self, plan: Plan, sequence: Sequence, count: int) -> None:
        samples = sequence.computed + count == sequence.known
        plan.extend(sequence, count)
        self._publish(sequence)
        self._extended.append(sequence)
        if samples:
            self._sampled.append(sequence)
            capacity = self._cache.tokens_in(len(sequence.blocks))
            sequence.decodes_until = min(capacity, sequence.last_plain_decode)

    def _restart(self, sequence: Sequence) -> None:
        """LongRoPE recomputes a request that outgrows the original context, as in transformers."""
        self.pool.release(sequence)
        sequence.scale_rope(self._cache.rope_scaling)

    def _grow(self, plan: Plan, sequence: Sequence, tokens: int) -> bool:
        """Allocate blocks for a running sequence's first `tokens`, or else pause or preempt it."""
        self.pool.slide(sequence)
        needed = self._cache.entries_for(tokens) - len(sequence.blocks)
        if self.reserve_blocks:
            pause = self.pool.available - needed < self._reserve_withheld_from(sequence)
            if pause != (sequence in self._paused):
                self._paused ^= {sequence}
                plan.add_event(sequence, "paused" if pause else "resumed")
            if pause:
                return False
        while self.pool.available < needed:
            if self._preempt(plan, sequence) is sequence:
                return False
        self._take_blocks(plan, sequence, tokens, first_new=len(sequence.blocks))
        return True

    def _reserve_withheld_from(self, sequence: Sequence) -> int:
        return 0 if sequence in self.running[: self._guaranteed] else self.reserve_blocks

    def _preempt(self, plan: Plan, requester: Sequence) -> Sequence:
        """Preemption by recomputation: the victim loses its blocks, and queues again."""
        victim = self._policy.victim(plan) if self._policy else self.running[-1]
        plan.add_event(victim, "evicted", victim.computed, because_of=requester.index)
        self._release(victim)
        if self._policy:
            self._policy.enqueue(victim)
        else:
            self.waiting.appendleft(victim)
        return victim

    def _admit_waiting(self, plan: Plan) -> None:
        """Continuous batching admits in any step; static batching, only into an empty batch."""
        if not self.running:
            self._static_batch_left = len(self.waiting)
        while self.waiting:
            if (sequence := self._next_in_queue(plan)) is None:
                self._hold_queue(plan, None, "policy")
                return
            sequence.scale_rope(self._cache.rope_scaling)
            reason = self._admission_blocker(plan)
            hits = [] if reason else self._cached_prefix(sequence)
            if not reason and not self._has_blocks_for(sequence, hits):
                reason = "no_slot" if self._config.cache == "static" else "no_blocks"
            if reason:
                self._hold_queue(plan, sequence, reason)
                return
            self.waiting.remove(sequence)
            self._admit(plan, sequence, hits)

    def _next_in_queue(self, plan: Plan) -> Sequence | None:
        return self._policy.next_to_admit(plan) if self._policy else self.waiting[0]

    def _hold_queue(self, plan: Plan, head: Sequence | None, reason: WaitReason) -> None:
        """Admit no more in this step, and record whom the others wait behind."""
        plan.wait_reason = reason if head else "policy"
        if reason != "step_budget":
            self._static_batch_left = 0
        if self._policy and head and head.index != self._blocked:
            self._blocked = head.index
            plan.add_event(head, "blocked")

    def _admission_blocker(self, plan: Plan) -> WaitReason | None:
        if self._config.batching == "static" and not self._static_batch_left:
            return "static_batch"
        if not self._rows:
            return "no_slot"
        if self._paused:
            return "no_blocks"
        return "step_budget" if plan.tokens == self._cache.step_tokens else None

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # Scoring needs the logits of every token, and generating needs those of the last.
        if not self._config.prefix_cache or sequence.awaits_scores:
            return []
        return self.pool.match(sequence, (sequence.known - 1) // self._cache.block_size)

    def _has_blocks_for(self, sequence: Sequence, hits: list[int]) -> bool:
        """The whole prompt must fit, though chunked prefill takes its blocks chunk by chunk."""
        held = len(hits) - hits.count(NO_BLOCK) - self.pool.count_cached(hits)
        needed = self._cache.peak_blocks(sequence.known) - held
        # A request that runs alone is the oldest, and may use the reserve.
        return needed + (self.reserve_blocks if self.running else 0) <= self.pool.available

    def _admit(self, plan: Plan, sequence: Sequence, hits: list[int]) -> None:
        self.running.append(sequence)
        self._static_batch_left -= 1
        sequence.row = self._rows.pop()
        self.pool.share(sequence, hits)
        plan.admitted.append(sequence)
        if self._cache.state_bytes_per_slot:
            plan.state_slots.append((sequence.index, sequence.row))
        plan.add_event(sequence, "admitted", sequence.computed)

        count = min(sequence.known - sequence.computed, self._cache.step_tokens - plan.tokens)
        self._take_blocks(plan, sequence, sequence.computed + count, first_new=0)
        self._extend(plan, sequence, count)

    def _take_blocks(self, plan: Plan, sequence: Sequence, tokens: int, first_new: int) -> None:
        self.pool.take(sequence, self._cache.entries_for(tokens))
        for index, block in enumerate(sequence.blocks[first_new:], first_new):
            if block != NO_BLOCK:
                plan.table_updates += (sequence.row, index, block)

    def _publish(self, sequence: Sequence) -> None:
        """Add full blocks to the prefix cache, even in this step: layers write, then attend.

        Output blocks wait for the request's end, since hardly any prompt could match them sooner.
        """
        if self._config.prefix_cache:
            tokens = min(sequence.computed, len(sequence.tokens))
            sequence.offered = max(sequence.offered, tokens)
            self.pool.publish(sequence, tokens)

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.on_release(sequence)
        self.pool.release(sequence)
        self.running.remove(sequence)
        self._rows.append(sequence.row)
        self._paused.discard(sequence)
        sequence.row = -1

    def _occupancy(self, plan: Plan) -> Occupancy:
        pool, cache, paused = self.pool, self._cache, self._paused
        computed = sum(plan.spans[START]) + plan.tokens + sum(plan.idle[IDLE_START])
        # Only a request's last blocks are not full, and they are as empty in every table.
        empty = pool.entries // cache.tables * cache.block_size - computed
        filled = sum(map(mul, pool.held_by_table, cache.table_fractions)) * cache.block_size - empty
        allocated = cache.tokens_of(pool.held)
        return Occupancy(
            running=len(self.running) - len(paused),
            waiting=len(self.waiting),
            paused=len(paused),
            kv_capacity_tokens=cache.capacity_tokens,
            kv_allocated_tokens=allocated,
            kv_filled_tokens=min(round(filled), allocated),
            kv_cached_tokens=cache.tokens_of(pool.cached),
            state_slots_used=len(self.running) if cache.state_bytes_per_slot else 0,
            kv_active_tokens=cache.tokens_of(pool.held - pool.held_only_by(paused)),
        )
