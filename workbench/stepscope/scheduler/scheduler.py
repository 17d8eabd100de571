"""Decides which requests each step extends, and by how much. Integers only; no torch.

The device runs steps in the order of their launch. A block that a launched step still reads can
therefore go to a later step, and planning never waits for the device.
"""

from collections import deque
from collections.abc import Callable

from stepscope.config import RunConfig
from stepscope.scheduler.block_pool import BlockPool
from stepscope.scheduler.plan import IDLE_START, START, Occupancy, Plan
from stepscope.scheduler.sequence import Sequence
from stepscope.scheduler.sizing import CachePlan
from stepscope_storage.run_file.rows import WaitReason


class Scheduler:
    """Serves requests oldest first. The oldest can always go on, so every request ends.

    Every sequence added must fit the cache alone.
    """

    def __init__(self, config: RunConfig, cache: CachePlan) -> None:
        self.step = 0
        """The number of the next step."""
        self.pool = BlockPool(cache.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first, the paused among them."""
        self._config = config
        self._cache = cache
        self._rows = list(reversed(range(cache.max_batch)))
        self._drawn: list[Sequence] = []
        """Those of the last step that drew a token and may have cache to give up."""
        self._paused: set[Sequence] = set()
        self._batch_places = 0

        # Megatron's reserve: enough blocks for the oldest few to reach the greatest length.
        longest = cache.blocks_for(cache.max_length)
        self._guaranteed = max(1, int(config.reserve_fraction * cache.blocks) // (longest or 1))
        self.reserve_blocks = self._guaranteed * longest if config.pressure == "reserve" else 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """For an end that counting could not foresee. Harmless if the sequence has left."""
        if sequence.row >= 0:
            self._dismiss(sequence)
        elif sequence.known < sequence.final_length:
            self.waiting.remove(sequence)

    def has_work(self) -> bool:
        """Let go of what the last step was the last to need; is anything left to run?"""
        keeps_cache = self._config.cache != "none"
        for sequence in self._drawn:
            if sequence.known >= sequence.final_length and sequence.row >= 0:
                self._dismiss(sequence)
            elif not keeps_cache:
                self.pool.release(sequence)
        self._drawn = []
        return bool(self.running or self.waiting)

    def schedule(self, time_s: float, add_drafts: Callable[[Plan], None] | None = None) -> Plan:
        """Plan the next step. Call it only after `has_work` said yes."""
        plan = Plan(self.step, time_s)
        self.step += 1
        running = len(self.running)
        self._continue_running(plan)
        if len(self.running) < running:
            # The evicted may have a token in flight, and would only be evicted again.
            plan.wait_reason, self._batch_places = "no_blocks", 0
        else:
            self._admit_waiting(plan)
        if add_drafts:
            add_drafts(plan)
        plan.block_events = self.pool.drain_events()
        plan.occupancy = self._occupancy(plan)
        return plan

    def draft_room(self, sequence: Sequence, wanted: int) -> int:
        """How many drafts fit after the sequence's planned tokens. Drafts displace nobody."""
        spare = max(self.pool.available - self._kept_back(sequence), 0)
        room = min((len(sequence.blocks) + spare) * self._cache.block_size, self._cache.max_length)
        return min(wanted, room - sequence.computed)

    def hold_drafts(self, plan: Plan, sequence: Sequence, drafts: int) -> None:
        self._take_blocks(plan, sequence, sequence.computed + drafts, len(sequence.blocks))

    def accept_drafts(self, sequence: Sequence, accepted: int) -> None:
        sequence.computed += accepted
        sequence.known += accepted
        self.pool.truncate(sequence, self._cache.blocks_for(sequence.computed))

    def _continue_running(self, plan: Plan) -> None:
        steady = []
        for sequence in self.running:  # evictions shorten the list's tail
            if sequence.computed < sequence.steady_until or self._stays_steady(plan, sequence):
                steady.append(sequence)
                continue
            budget = self._cache.step_tokens - plan.tokens - len(steady)
            count = min(sequence.known - sequence.computed, budget)
            end = sequence.computed + count
            if end <= self._cache.tokens_in(len(sequence.blocks)) or self._grow(
                plan, sequence, end
            ):
                self._extend(plan, sequence, count)
            elif sequence in self._paused:  # or else it evicted itself
                plan.extend(sequence, 0)
        plan.extend_steady(steady)

    def _stays_steady(self, plan: Plan, sequence: Sequence) -> bool:
        """Give a decoding sequence its next block, if that takes no decision."""
        full, last = sequence.computed, sequence.final_length - 2
        if not 0 < full == sequence.steady_until < last:
            return False
        if sequence in self._paused or self.pool.available <= self.reserve_blocks:
            return False
        index = full // self._cache.block_size
        self.pool.take(sequence, index + 1)
        plan.grants += (sequence.row, index, sequence.blocks[index])
        sequence.steady_until = min(full + self._cache.block_size, last)
        return True

    def _extend(self, plan: Plan, sequence: Sequence, count: int) -> None:
        draws = sequence.computed + count == sequence.known
        plan.extend(sequence, count)
        self._publish(sequence)
        if draws:
            self._drawn.append(sequence)
            # Its last step must come this way too, so that it is dismissed in time.
            room = self._cache.tokens_in(len(sequence.blocks))
            sequence.steady_until = min(room, sequence.final_length - 2)

    def _grow(self, plan: Plan, sequence: Sequence, tokens: int) -> bool:
        """Find blocks for the running sequence's first `tokens`, or else pause or evict it."""
        needed = self._cache.blocks_for(tokens) - len(sequence.blocks)
        if self.reserve_blocks:
            self._set_paused(
                plan, sequence, self.pool.available - needed < self._kept_back(sequence)
            )
            if sequence in self._paused:
                return False
        while self.pool.available < needed:
            if self._evict_newest(plan, sequence) is sequence:
                return False
        self._take_blocks(plan, sequence, tokens, first_new=len(sequence.blocks))
        return True

    def _kept_back(self, sequence: Sequence) -> int:
        return 0 if sequence in self.running[: self._guaranteed] else self.reserve_blocks

    def _set_paused(self, plan: Plan, sequence: Sequence, paused: bool) -> None:
        if paused != (sequence in self._paused):
            self._paused ^= {sequence}
            plan.note(sequence, "paused" if paused else "resumed")

    def _evict_newest(self, plan: Plan, needy: Sequence) -> Sequence:
        victim = self.running[-1]
        plan.note(victim, "evicted", victim.computed, because_of=needy.index)
        self._dismiss(victim)
        self.waiting.appendleft(victim)
        return victim

    def _admit_waiting(self, plan: Plan) -> None:
        if not self.running:
            self._batch_places = len(self.waiting)
        while self.waiting:
            sequence = self.waiting[0]
            plan.wait_reason = self._obstacle(plan)
            hits = [] if plan.wait_reason else self._cached_prefix(sequence)
            if not plan.wait_reason and not self._has_blocks_for(sequence, hits):
                plan.wait_reason = "no_slot" if self._config.cache == "static" else "no_blocks"
            if plan.wait_reason:
                if plan.wait_reason != "step_budget":
                    self._batch_places = 0
                return
            self._admit(plan, self.waiting.popleft(), hits)

    def _obstacle(self, plan: Plan) -> WaitReason | None:
        if self._config.batching == "static" and not self._batch_places:
            return "static_batch"
        if not self._rows:
            return "no_slot"
        if self._paused:
            return "no_blocks"
        return "step_budget" if plan.tokens == self._cache.step_tokens else None

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        # Scoring needs the logits of every token, and generating needs those of the last.
        if not self._config.prefix_cache or sequence.settings.prefill_only:
            return []
        count = (sequence.known - 1) // self._cache.block_size
        sequence.extend_keys(count, self._cache.block_size)
        return self.pool.match(sequence.keys[:count])

    def _has_blocks_for(self, sequence: Sequence, hits: list[int]) -> bool:
        """All of the prompt must fit, though its blocks are taken chunk by chunk."""
        needed = self._cache.blocks_for(sequence.known) - len(hits) + self.pool.unheld(hits)
        # Alone it is the oldest, for whom the reserve is kept.
        return needed + (self.reserve_blocks if self.running else 0) <= self.pool.available

    def _admit(self, plan: Plan, sequence: Sequence, hits: list[int]) -> None:
        self.running.append(sequence)
        self._batch_places -= 1
        sequence.row = self._rows.pop()
        self.pool.share(sequence, hits)
        sequence.computed = len(hits) * self._cache.block_size
        plan.admitted.append(sequence)
        if self._cache.state_bytes_per_slot:
            plan.state_slots.append((sequence.index, sequence.row))
        plan.note(sequence, "admitted", sequence.computed)

        count = min(sequence.known - sequence.computed, self._cache.step_tokens - plan.tokens)
        self._take_blocks(plan, sequence, sequence.computed + count, first_new=0)
        self._extend(plan, sequence, count)

    def _take_blocks(self, plan: Plan, sequence: Sequence, tokens: int, first_new: int) -> None:
        self.pool.take(sequence, self._cache.blocks_for(tokens))
        for index in range(first_new, len(sequence.blocks)):
            plan.grants += (sequence.row, index, sequence.blocks[index])

    def _publish(self, sequence: Sequence) -> None:
        """Offer full blocks for reuse, even in this step: a layer writes before it attends.

        Those of an answer wait for its end, before which hardly a prompt could begin with them.
        """
        if not self._config.prefix_cache:
            return
        full = min(sequence.computed, len(sequence.tokens)) // self._cache.block_size
        if full > sequence.published:
            sequence.extend_keys(full, self._cache.block_size)
            self.pool.publish(sequence, full)

    def _dismiss(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence)
        self.running.remove(sequence)
        self._rows.append(sequence.row)
        self._paused.discard(sequence)
        sequence.row = -1

    def _occupancy(self, plan: Plan) -> Occupancy:
        pool, block_size, paused = self.pool, self._cache.block_size, self._paused
        computed = sum(plan.spans[START]) + plan.tokens + sum(plan.idle[IDLE_START])
        return Occupancy(
            running=len(self.running) - len(paused),
            waiting=len(self.waiting),
            paused=len(paused),
            kv_capacity_tokens=pool.size * block_size,
            kv_allocated_tokens=pool.held * block_size,
            kv_filled_tokens=computed - pool.extra_holds * block_size if pool.size else 0,
            kv_cached_tokens=pool.cached * block_size,
            state_slots_used=len(self.running) if self._cache.state_bytes_per_slot else 0,
            kv_active_tokens=(pool.held - pool.held_only_by(paused)) * block_size,
        )
