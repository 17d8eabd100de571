"""Runs the real engine with its facts kept in memory, and asks transformers what to expect."""

from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoConfig

from stepscope.config import RunConfig
from stepscope.engine.runner.execution_path import choose_path
from stepscope.worker.executor import Executor
from tiny_models import auto_class


@dataclass
class Facts:
    """The executor's hooks and sink for one run, which keep all that it records in memory."""

    trace_folder: Path | None = None
    cancel_after: int | None = None
    requests: dict = field(default_factory=dict)
    ends: dict = field(default_factory=dict)
    events: list = field(default_factory=list)
    records: list = field(default_factory=list)
    stages: list = field(default_factory=list)
    logits: dict = field(default_factory=dict)

    @property
    def sink(self):
        return self

    def cancelled(self):
        return self.cancel_after is not None and len(self.records) >= self.cancel_after

    def take_profile_request(self):
        return 0

    def report(self, stage, fraction=None):
        self.stages.append((stage, fraction))

    def begin(self, setup, environment):
        self.setup, self.environment = setup, environment

    def add_request(self, request):
        self.requests[request.request] = request

    def add_event(self, event):
        self.events.append(event)

    def end_request(self, end):
        assert end.request not in self.ends
        self.ends[end.request] = end

    def add_step(self, record):
        self.records.append(record)
        return 0.0

    @property
    def steps(self):
        return [record.row for record in self.records]

    def tokens(self, request):
        return [t for record in self.records for t in record.tokens if t.request == request]

    @property
    def outputs(self):
        return [[token.token_id for token in self.tokens(index)] for index in sorted(self.ends)]

    def count(self, kind):
        return sum(event.kind == kind for event in self.events)


EXECUTOR = Executor()


def run_engine(model, prompts=(), *, facts=None, run_ahead=False, **settings):
    """Prompts are text or token ids. `run_ahead` overlaps steps on a CPU, as a GPU does."""
    if prompts:
        key = "prompt" if isinstance(prompts[0], str) else "prompt_token_ids"
        settings["requests"] = [{key: prompt} for prompt in prompts]
    config = RunConfig.parse({"model": model, "device": "cpu", **settings})
    facts = facts or Facts()

    def path(config, device):
        chosen = choose_path(config, device)
        return replace(chosen, overlap=True) if run_ahead else chosen

    with mock.patch("stepscope.worker.executor.choose_path", path):
        facts.logits = EXECUTOR.execute(config, facts, keep_logits=True)
    return facts


def random_prompts(*lengths, vocab_size=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]


@cache
def transformers_model(model, device="cpu", dtype=torch.float32):
    config = AutoConfig.from_pretrained(model)
    # transformers' SDPA drops a soft cap without a word.
    eager = {"attn_implementation": "eager"} if hasattr(config, "attn_logit_softcapping") else {}
    if dtype != torch.float32:  # its grouped matmul takes no rows as short as these models' experts
        eager["experts_implementation"] = "eager"
    return auto_class(config).from_pretrained(model, dtype=dtype, **eager).to(device).eval()


def expected_logits(model, tokens, device="cpu", dtype=torch.float32):
    """transformers' uncached forward pass: [tokens, vocabulary]. Not to be changed in place."""
    return _logits(model, tuple(tokens), device, dtype)


@lru_cache(maxsize=16)
@torch.no_grad()
def _logits(model, tokens, device, dtype):
    ids = torch.tensor([tokens], device=device)
    return transformers_model(model, device, dtype)(ids, use_cache=False).logits[0].float().cpu()


def stepwise_logits(model, tokens):
    """Each row from a pass that ends with its token, as LongRoPE's generation has it."""
    ends = range(1, len(tokens) + 1)
    return torch.stack([expected_logits(model, tokens[:end])[-1] for end in ends])


def assert_follows_transformers(model, facts, logits_of=expected_logits, within=1e-3):
    """Every generated token's top logprobs are transformers' likeliest, and scored alike."""
    for index, request in facts.requests.items():
        tokens, prompt = facts.tokens(index), request.prompt_token_ids
        logits = logits_of(model, prompt + [token.token_id for token in tokens])
        assert tokens
        for token, row in zip(tokens, logits[len(prompt) - 1 :], strict=False):
            logprobs, (best, runner_up) = row.log_softmax(0), row.topk(2).values.tolist()
            ids, scores = zip(*token.top_logprobs, strict=True)
            assert row[token.token_id] > best - within
            assert abs(token.gap - (best - runner_up)) < within
            assert abs(token.logprob - logprobs[token.token_id]) < within
            assert (torch.tensor(scores) - logprobs[list(ids)]).abs().max() < within


def assert_scores_like_transformers(model, facts, logits_of=expected_logits):
    """For a prefill-only run: all logits of every prompt, within 1e-3."""
    assert facts.requests
    for index, request in facts.requests.items():
        expected = logits_of(model, request.prompt_token_ids)
        assert (facts.logits[index] - expected).abs().max() < 1e-3


GENERATING = {"max_tokens": 12, "ignore_eos": True, "logprobs": 5}
# The ways of being served that must not change an output.
CIRCUMSTANCES = {
    "alone, in a reused slot": {"max_batch": 1, "max_tokens": 4},
    "batched": {},
    "overlapped": {"run_ahead": True, "step_tokens": 16, "max_tokens": 4},
    "in chunks shorter than a convolution": {"step_tokens": 2, "max_tokens": 2},
    "evicted": {"kv_tokens": 72, "block_size": 4},
    "paused": {"kv_tokens": 120, "block_size": 4, "pressure": "reserve"},
    "static": {"cache": "static", "max_batch": 2, "max_tokens": 4},
    "uncached": {"cache": "none", "max_tokens": 3},
}


def assert_circumstance_arose(name, facts):
    assert name not in ("evicted", "paused") or facts.count(name)
