"""Plausible runs, written through the real recorder with no model and no torch."""

import random
from dataclasses import replace

from stepscope.config import RunConfig
from stepscope.config.stored import config_of, new_run, stored_config
from stepscope.store import open_store
from stepscope_storage.run_file.rows import (
    BlockChange,
    RequestEnd,
    RequestEvent,
    RequestRow,
    RunSetup,
    StepRecord,
    StepRow,
    TokenRow,
)

SETUP = RunSetup(
    device="cpu",
    dtype="float32",
    attention="sdpa",
    graphs=False,
    overlap=False,
    block_size=16,
    blocks=64,
    reserve_blocks=0,
    warm_blocks=0,
    max_length=256,
    max_batch=256,
    step_tokens=512,
    kv_bytes_per_token=46_080,
    weight_bytes=538_000_000,
    step_weight_bytes=538_000_000,
    bandwidth_bytes_per_s=2e11,
    load_s=1.5,
    warmup_s=0.5,
)
ENVIRONMENT = {"device_name": "Test CPU", "torch": "2.13.0"}
WORDS = ["the", "cache", "holds", "keys", "and", "values", "for", "each", "token", "in", "blocks"]


def step_row(step=0, **values):
    """A StepRow that is zero but for `values`."""
    zero = {name: kind() for name, kind in StepRow.__annotations__.items() if name != "wait_reason"}
    return StepRow(**zero | {"step": step, "wait_reason": None} | values)


def record(
    write,
    *,
    status="finished",
    error=None,
    setup=SETUP,
    placement=None,
    environment=None,
    **settings,
):
    """Record a run whose facts `write(sink)` gives, and return its id.

    `settings` are RunConfig's; `placement` holds NewRun's fields, such as experiment_id.
    """
    if not {"requests", "workload"} & set(settings):
        settings.setdefault("prompts", ["Hello"])
    config = RunConfig(**{"device": setup.device, "dtype": setup.dtype} | settings)
    store = open_store()
    with store.owners.hold() as owner:
        (run_id,) = store.queue.submit([replace(new_run(config), **placement or {})], owner)
        recorder = store.recorder(store.queue.claim(owner, run_id=run_id))
        store.queue.resolve(run_id, stored_config(config), config.device)
        store.queue.begin(run_id, setup, ENVIRONMENT | (environment or {}))
        recorder.describe(store.run(run_id))
        write(recorder)
        recorder.close()
        store.finish(run_id, status, error)
    return run_id


def record_run(
    prompt_lengths=(17, 40, 9), tokens=12, *, step_ms=10.0, noise=0.0, outputs=None, **options
):
    """Request i joins at step i, and makes `tokens` tokens, or the ids in `outputs[i]`.

    A decode step takes `step_ms`, give or take the fraction `noise` (seeded by the seed setting),
    and a prefill step three times that. `options` are those of `record`.
    """
    outputs = outputs or [[100 + i + n for n in range(tokens)] for i in range(len(prompt_lengths))]
    longest = max(map(len, outputs))
    max_length = max(prompt_lengths) + longest
    block_size = max_length if options.get("cache") == "static" else 16
    blocks = len(outputs) * -(-max_length // block_size) + 1
    setup = replace(SETUP, block_size=block_size, blocks=blocks, max_length=max_length)
    prompts = options.setdefault("prompts", [f"Question {i}" for i in range(len(outputs))])
    jitter = random.Random(options.get("seed", 0))

    def write(sink):
        for request, length in enumerate(prompt_lengths):
            prompt, settings = prompts[request], {"max_tokens": len(outputs[request])}
            chat = [{"role": "user", "content": prompt}]
            sink.add_request(RequestRow(request, chat, prompt, list(range(length)), settings))
        engine = _FakeEngine(sink, setup, prompt_lengths, outputs)
        for step in range(max(i + len(ids) for i, ids in enumerate(outputs))):
            engine.step(step, step_ms * jitter.gauss(1, noise) * (3 if step < len(outputs) else 1))

    return record(write, setup=setup, **{"max_tokens": longest} | options)


def execute_queued(count=None):
    """Finish queued runs as a worker would, but with no steps."""
    store = open_store()
    with store.owners.hold() as owner:
        for _ in store.queue.waiting()[:count]:
            run = store.queue.claim(owner)
            store.recorder(run).close()
            store.queue.resolve(run.id, stored_config(config_of(run)), "cpu")
            store.queue.begin(run.id, SETUP, ENVIRONMENT)
            store.finish(run.id, "finished")


def _word(token_id):
    return " " + WORDS[token_id % len(WORDS)]


class _FakeEngine:
    def __init__(self, sink, setup, prompt_lengths, outputs):
        self.sink, self.setup, self.lengths, self.outputs = sink, setup, prompt_lengths, outputs
        self.free = list(reversed(range(setup.blocks)))
        self.tables, self.times, self.events, self.now = {}, {}, [], 0.0

    def step(self, step, step_ms):
        if step < len(self.outputs):
            self.tables[step], self.times[step] = [], (self.now, self.now + step_ms / 1000)
            for kind in ("arrived", "admitted"):
                self.sink.add_event(RequestEvent(step, kind, step, self.now))
        self.now += step_ms / 1000
        spans, tokens = [], []
        for request, table in self.tables.items():
            position = step - request
            known = self.lengths[request] + position
            spans += [request, known - 1, 1] if position else [request, 0, known]
            while len(table) * self.setup.block_size < known:
                self.events += [BlockChange.TAKE, request, len(table), self.free[-1]]
                table.append(self.free.pop())
            token = self.outputs[request][position]
            tokens.append(TokenRow(request, position, step, token, -0.5, 2.0, _word(token), None))
        self.sink.add_step(StepRecord(self.row(step, step_ms, spans), spans, self.events, tokens))
        self.events = []
        for token in tokens:
            if token.position + 1 == len(self.outputs[token.request]):
                self.finish(token.request, step)

    def row(self, step, step_ms, spans):
        allocated = sum(map(len, self.tables.values())) * self.setup.block_size
        capacity = self.setup.blocks * self.setup.block_size
        filled = sum(spans[1::3]) + sum(spans[2::3])
        joined = step < len(self.outputs)
        return step_row(
            step,
            time_s=self.now,
            step_ms=step_ms,
            device_ms=0.9 * step_ms,
            host_cpu_ms=0.95 * step_ms,
            prefill_tokens=self.lengths[step] if joined else 0,
            decode_tokens=len(self.tables) - joined,
            output_tokens=len(self.tables),
            running=len(self.tables),
            kv_capacity_tokens=capacity,
            kv_allocated_tokens=allocated,
            kv_active_tokens=allocated,
            kv_filled_tokens=filled,
            kv_read_tokens=filled,
            memory_bytes=self.setup.weight_bytes + capacity * self.setup.kv_bytes_per_token + 2**28,
            memory_free_bytes=2**32,
        )

    def finish(self, request, step):
        for index, block in enumerate(self.tables.pop(request)):
            self.events += [BlockChange.FREE, request, index, block]
            self.free.append(block)
        ids = self.outputs[request]
        text, times = "".join(map(_word, ids)), (*self.times[request], self.now)
        self.sink.add_event(RequestEvent(request, "finished", step, self.now))
        self.sink.end_request(RequestEnd(request, "length", None, text, len(ids), *times, None))


def held_tokens(blocks):
    """A block map's allocated and filled tokens, which a step's row records too."""
    fills = blocks.fill[blocks.holders > 0]
    return len(fills) * blocks.block_size, fills.sum()
