"""The scheduler over a device of plain lists, which checks every block that a plan touches."""

from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from recorded_runs import held_tokens
from stepscope.analysis.memory.block_map import BlockMap
from stepscope.config import RunConfig
from stepscope.config.requests.output import OutputSettings
from stepscope.models.layers.specs.attention import RopeScaling, Window
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sequence import NO_BLOCK, Sequence
from stepscope_storage.run_file.rows import CacheGroup

EOS = 0


def next_token(context):
    return hash(tuple(context)) % 13


def groups_of(*windows):
    """For each window, or None: a group with one more table than the one before."""
    return tuple(
        CacheGroup(
            kind="full" if not window else "chunked" if window.chunked else "sliding",
            window=window and window.size,
            tables=tables,
            layers=tables,
            sharing_layers=0,
            bytes_per_token=tables,
        )
        for tables, window in enumerate(windows, 1)
    )


class Simulation:
    """A slot holds its table, its RoPE and the tokens that its key depends on, so any wrong reuse
    shows. A block that nobody holds or caches is wiped."""

    def __init__(
        self,
        blocks,
        block_size,
        max_length,
        max_batch=8,
        step_tokens=64,
        windows=(None,),
        rope_scaling=None,
        **config,
    ):
        groups, sizes = (
            groups_of(*windows),
            (block_size, blocks, max_length, max_batch, step_tokens),
        )
        token_bytes = sum(group.bytes_per_token for group in groups)
        self.cache = CachePlan(
            *sizes,
            token_bytes,
            "",
            groups=groups,
            block_bytes=block_size,
            rope_scaling=rope_scaling,
        )
        self.config = RunConfig(prompts="unused", **config)
        self.scheduler = Scheduler(self.config, self.cache)
        self.sequences, self.ended, self.plans = [], set(), []
        self._slots, self._rows, self._table, self._events = {}, {}, {}, []

    def run(self, requests, overlap=False, stop_at_eos=False):
        """Each request is (arrival step, prompt, max_tokens), and perhaps a priority."""
        arriving, in_flight = sorted(requests, key=lambda request: request[0]), None
        for tick in range(100_000):
            while arriving and arriving[0][0] <= tick:
                _, prompt, max_tokens, *priority = arriving.pop(0)
                output = OutputSettings(max_tokens=max_tokens, priority=sum(priority))
                self.sequences.append(Sequence(len(self.sequences), list(prompt), output))
                self.scheduler.add(self.sequences[-1])
            launched = self._launch() if self.scheduler.has_work() else None
            if launched is None and in_flight is None and not arriving:
                return self
            if not overlap:
                in_flight, launched = launched, None
            for sequence, token in in_flight or ():
                self._deliver(sequence, token, stop_at_eos)
            in_flight = launched
        raise AssertionError("the workload never ended")

    def under(self, policy):
        """A copy that has not run, with another policy."""
        other = Simulation(1, 1, 1)
        other.cache, other.config = self.cache, self.config.changed(policy=policy)
        other.scheduler = Scheduler(other.config, other.cache)
        return other

    def assert_all_ended_with_their_own_output(self, requests):
        assert len(self.ended) == len(requests)
        assert self.scheduler.pool.held == 0
        for sequence in self.sequences:
            tokens = sequence.tokens
            for position in range(sequence.prompt_length, len(tokens)):
                assert tokens[position] == next_token(tokens[:position])

    def events(self, kind):
        return [e for plan in self.plans for e in plan.request_events if e.kind == kind]

    def _deliver(self, sequence, token, stop_at_eos):
        if sequence.index not in self.ended:
            sequence.tokens.append(token)
            if len(sequence.tokens) == sequence.final_length or (stop_at_eos and token == EOS):
                self.ended.add(sequence.index)
                self.scheduler.remove(sequence)

    def _launch(self):
        plan = self.scheduler.schedule(0.0)
        self.plans.append(plan)
        assert 0 < plan.tokens <= self.cache.step_tokens
        assert plan.occupancy.running + plan.occupancy.paused <= self.cache.max_batch
        assert bool(plan.wait_reason) == bool(plan.occupancy.waiting)
        self._check_blocks(plan)

        self._rows |= {sequence.row: list(sequence.tokens) for sequence in plan.admitted}
        self._table |= {(row, index): block for row, index, block in groups(plan.table_updates, 3)}
        for block in self.scheduler.pool._free:
            self._slots.pop(block, None)
        spans = groups(plan.spans, 4)
        for table in range(self.cache.tables):
            for sequence, (_, start, count, _) in zip(plan.sequences, spans, strict=True):
                for position in range(start, start + count):
                    block, offset, entry = self._entry(sequence, table, position)
                    self._slots.setdefault(block, {})[offset] = entry
        for table, window in enumerate(self.cache.windows):
            for sequence, (_, start, count, _) in zip(plan.sequences, spans, strict=True):
                for position in range(window.oldest(start) if window else 0, start + count):
                    block, offset, entry = self._entry(sequence, table, position)
                    assert self._slots[block][offset] == entry
        for index in plan.sampling:
            tokens = self._rows[spans[index][0]]
            tokens.append(next_token(tokens))
        return [(plan.sequences[index], self._rows[spans[index][0]][-1]) for index in plan.sampling]

    def _entry(self, sequence, table, position):
        """A token's block and offset, and what must be there."""
        tokens, scaling, rope = self._rows[sequence.row], self.cache.rope_scaling, None
        if scaling and scaling.recomputes:
            rope = len(tokens) > scaling.original
            assert rope == bool(sequence.rope_length)
        elif scaling:
            rope = max(sequence.prompt_length, position + 1, scaling.original)
        index, offset = divmod(position, self.cache.block_size)
        block = self._table[sequence.row, index * self.cache.tables + table]
        return block, offset, (table, rope, tokens[: position + 1])

    def _check_blocks(self, plan):
        pool, running, cache = self.scheduler.pool, self.scheduler.running, self.cache
        size, tables = cache.block_size, cache.tables
        holders = Counter(block for sequence in running for block in held(sequence))
        cached = set(pool.cached_blocks().values())
        assert sorted([*holders, *cached, *pool._free]) == list(range(cache.blocks))
        assert all(len(held(each)) <= cache.peak_blocks(each.computed) for each in running)

        filled = {
            (block, position % size)
            for each in running
            for position in range(each.computed)
            for block in each.blocks[position // size * tables :][:tables]
            if block != NO_BLOCK
        }
        unpaused = set(running) - self.scheduler._paused
        active = {block for each in unpaused for block in held(each)}
        assert abs(plan.occupancy.kv_filled_tokens - len(filled) / tables) < 1
        assert plan.occupancy.kv_allocated_tokens == len(holders) * size // tables
        assert plan.occupancy.kv_active_tokens == len(active) * size // tables

        self._events += [(plan.step, *event) for event in groups(plan.block_events, 4)]
        sizes = {"blocks": cache.blocks, "block_size": size, "tables": tables}
        rebuilt = BlockMap.replay(self._events, plan.recorded_spans, plan.step, **sizes)
        assert [rebuilt.table(each.index) for each in running] == [held(each) for each in running]
        assert rebuilt.holders.tolist() == [holders[block] for block in range(cache.blocks)]
        assert set(rebuilt.cached.nonzero()[0]) == cached
        assert held_tokens(rebuilt) == (len(holders) * size, len(filled))


def held(sequence):
    return [block for block in sequence.blocks if block != NO_BLOCK]


def groups(flat, size):
    return [flat[start : start + size] for start in range(0, len(flat), size)]


@st.composite
def simulations(draw):
    max_length, cache = (
        draw(st.integers(2, 40)),
        draw(st.sampled_from(["dynamic"] * 4 + ["static", "none"])),
    )
    block_size = max_length if cache == "static" else draw(st.integers(1, 8))
    dynamic = {
        "prefix_cache": draw(st.booleans()),
        "pressure": draw(st.sampled_from(["evict", "reserve"])),
        "reserve_fraction": draw(st.sampled_from([0.1, 0.7])),
    }
    window = st.builds(Window, st.integers(1, 12), st.booleans())
    windows = draw(st.just([None]) | st.lists(st.none() | window, min_size=1, max_size=2))
    windows, step_tokens = [None] if cache == "static" else windows, draw(st.integers(1, 48))
    scaling = st.builds(RopeScaling, st.integers(1, max_length - 1), st.booleans())
    alone = Simulation(1, block_size, max_length, 1, step_tokens, windows)
    longest = alone.cache.peak_blocks(max_length)
    simulation = Simulation(
        blocks=draw(st.integers(longest, 3 * longest)),
        block_size=block_size,
        max_length=max_length,
        max_batch=draw(st.integers(1, 8)),
        step_tokens=step_tokens,
        windows=windows,
        rope_scaling=draw(st.none() | scaling),
        cache=cache,
        batching=draw(st.sampled_from(["continuous", "continuous", "static"])),
        **(dynamic if cache == "dynamic" else {}),
    )
    requests = []
    for _ in range(draw(st.integers(1, 10))):
        length = draw(st.integers(1, max_length - 1))
        shared = draw(st.integers(0, length))
        prompt = [1] * shared + [draw(st.integers(2, 4))] * (length - shared)
        arrival, max_tokens = draw(st.integers(0, 12)), draw(st.integers(1, max_length - length))
        requests.append((arrival, prompt, max_tokens, draw(st.integers(-2, 2))))
    return simulation, requests


SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)


def crowd(count=4):
    return [(0, [index + 1] * 4, 12) for index in range(count)]
