"""What Stepscope is measured against: the GPU's ceilings, and transformers on the same weights."""

import statistics
import time
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, PreTrainedModel

from stepscope import RunConfig, RunReport
from stepscope.analysis.report import RequestReport
from stepscope.models.families import describe
from stepscope.models.loading.checkpoint import open_checkpoint
from stepscope.models.loading.tensors import RandomTensors
from stepscope.models.shapes import SHAPES
from stepscope.models.sharding import Piece
from stepscope.store import open_store

MAX_FLIPPED_MARGIN = 0.5
ATTENTION_FLOPS_PER_S = 560e12  # cuDNN's causal attention on Hopper


class Ceilings(NamedTuple):
    bytes_per_s: float
    flops_per_s: float


def measure_ceilings() -> Ceilings:
    from triton.testing import do_bench  # a CPU may have no Triton

    buffer = torch.randn(2**30, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    read_ms = do_bench(buffer.sum, return_mode="median")
    matmul_ms = do_bench(lambda: matrix @ matrix, return_mode="median")
    return Ceilings(buffer.nbytes / read_ms * 1e3, 2 * 8192**3 / matmul_ms * 1e3)


def step_floors_s(report: RunReport, limits: Ceilings) -> NDArray[np.float64]:
    """A dense model's least time for each step.

    That is the longer of reading the weights and multiplying by them, plus reading the KV cache,
    plus the attention of the prefills.
    """
    setup, shape = report.setup, describe(SHAPES[report.config.model])
    spans = open_store().reader(report.id).spans().astype(np.int64)
    step, _, starts, counts = spans[spans[:, -1] > 0].T
    head = shape.vocab_size * shape.hidden_size
    flops = 2 * (counts * (setup.step_weight_bytes // 2 - head) + head)
    pairs = (counts > 1) * counts * (starts + counts / 2)
    pair_flops = 4 * sum(spec.heads * spec.head_size for spec in shape.attention())
    cache_s = starts * setup.kv_bytes_per_token / limits.bytes_per_s
    attention_s = np.bincount(step, cache_s + pairs * pair_flops / ATTENTION_FLOPS_PER_S)
    matmul_s = np.bincount(step, flops) / limits.flops_per_s
    return np.maximum(matmul_s, setup.step_weight_bytes / limits.bytes_per_s) + attention_s


def transformers_twin(config: RunConfig) -> PreTrainedModel:
    """transformers' model of a built-in shape, holding the random weights that Stepscope makes."""
    on_cpu = config.device == "cpu"
    with torch.device("cpu" if on_cpu else "cuda"):
        dtype = torch.float32 if on_cpu else torch.bfloat16
        twin = AutoModelForCausalLM.from_config(open_checkpoint(config).config, dtype=dtype).eval()
    for name, weight in twin.named_parameters():
        RandomTensors().fill(Piece(name, tuple(weight.shape)), weight.data)
    return twin


@torch.no_grad()
def check_answer(twin: PreTrainedModel, request: RequestReport, greedy: bool = True) -> float:
    """Give the twin our tokens; return the fraction of them that are its likeliest.

    Raises if a log-probability is far from the twin's, or a greedy choice is not even a near tie.
    """
    logprobs = _logits(twin, request).log_softmax(1)
    theirs = logprobs[range(len(logprobs)), request.token_ids]
    assert (theirs - torch.tensor(request.logprobs)).abs().max() <= MAX_FLIPPED_MARGIN
    shortfalls = logprobs.amax(1) - theirs
    assert not greedy or shortfalls.max() <= MAX_FLIPPED_MARGIN
    return (shortfalls == 0).float().mean().item()


@torch.no_grad()
def own_agreement(twin: PreTrainedModel, request: RequestReport) -> float:
    """How often transformers in bfloat16 picks the token that it picks in float32.

    Random weights give nearly level logits, so rounding alone flips many choices. The twin is left
    in float32: at 8B, its own bfloat16 errs more than the engine that it is to judge.
    """
    rounded = _logits(twin, request).argmax(1)
    return (rounded == _logits(twin.float(), request).argmax(1)).float().mean().item()


def _logits(twin: PreTrainedModel, request: RequestReport) -> torch.Tensor:
    """The twin's logits at each of the request's output tokens."""
    tokens = torch.tensor([request.prompt_token_ids + request.token_ids[:-1]], device=twin.device)
    return twin(tokens).logits[0, -len(request.token_ids) :].float().cpu()


def generate_rate(
    model: PreTrainedModel, prompt: list[int], tokens: int, repeats: int, **options: Any
) -> float:
    """Tokens a second after the first, by the times at which `generate` streams them."""
    ids = torch.tensor([prompt], device=model.device)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    rates = []
    for _ in range(repeats):
        clock = _TokenClock()
        model.generate(ids, do_sample=False, pad_token_id=0, streamer=clock, **lengths, **options)
        _, first, *_, last = clock.times  # the prompt is streamed too
        rates.append((tokens - 1) / (last - first))
    return statistics.median(rates)


class _TokenClock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass
