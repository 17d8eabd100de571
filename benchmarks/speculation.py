"""What speculation gains and costs.

python benchmarks/speculation.py gain QUESTIONS DRAFTER...   one stream of real SmolLM2
python benchmarks/speculation.py cost                        steps of 16 and 64 nodes, 8B, GPU

QUESTIONS is MT-Bench's question.jsonl. A DRAFTER is ngram, lookahead, draft (SmolLM2-135M for
360M) or a folder of Medusa heads.
"""

import itertools
import json
import operator
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import harness
import torch

import stepscope
from stepscope import RunConfig, RunReport
from stepscope.config.groups import FIRST_RUN_MODEL

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from medusa_heads import head_tensors, save_heads

TIMED_TOKENS = 128
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def every_fifth_question(questions: str) -> list[str]:
    lines = Path(questions).read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["turns"][0] for line in lines[::5]]


def configs(drafter: str, **settings: Any) -> tuple[RunConfig, RunConfig]:
    """Plain, and with the drafter."""
    plain = RunConfig(**settings, model=LARGER_MODEL if drafter == "draft" else FIRST_RUN_MODEL)
    if Path(drafter).is_dir():
        return plain, plain.changed(speculate="medusa", medusa_heads=drafter)
    return plain, plain.changed(speculate=drafter, draft_model=FIRST_RUN_MODEL)


def outputs(report: RunReport) -> list[list[int]]:
    return [request.token_ids for request in report.requests]


def decode_rate(report: RunReport) -> float:
    """Tokens a second after each request's first."""
    tokens = sum(len(request.token_ids) - 1 for request in report.requests)
    return 1000 * tokens / sum(request.e2e_ms - request.ttft_ms for request in report.requests)


def gain(questions: str, *drafters: str) -> None:
    """In bfloat16 a wider step rounds otherwise, and an answer may part at a near tie."""
    settings = {"prompts": every_fifth_question(questions), "max_tokens": 160, "concurrency": 1}
    repeats = 3 if torch.cuda.is_available() else 1
    for drafter in drafters:
        pairs = [[*map(stepscope.run, configs(drafter, **settings))] for _ in range(repeats)]
        plain_rate, rate = (median(map(decode_rate, side)) for side in zip(*pairs, strict=True))
        plain, drafted = pairs[0]
        same = sum(map(operator.eq, outputs(drafted), outputs(plain)))
        assert same == len(plain.requests) or plain.config.dtype != "float32"
        print(
            f"{drafted.config.speculate}: {rate / plain_rate:.2f} times as fast as plain "
            f"({rate:,.1f} against {plain_rate:,.1f} tokens/s), at "
            f"{drafted.summary.tokens_per_step:.2f} tokens a step; "
            f"{same} of {len(plain.requests)} answers are the same",
            flush=True,
        )


def cost() -> None:
    """Only the steps with a full tree count. Acceptance on random weights would mean nothing."""
    heads = Path(tempfile.mkdtemp(prefix="stepscope-heads-"))
    save_heads(heads, "medusa_lm_head.safetensors", head_tensors(size=4096))
    for prompt_tokens, sizes in ((TIMED_TOKENS, (16, 64)), (2048, (16,))):
        config = always_matching(prompt_tokens)
        plain_ms = harness.steps_of(config)["step_ms"].median()
        for nodes, kind in itertools.product(sizes, ("ngram", "lookahead", "medusa")):
            trees = {"draft_tokens": nodes - 1, "lookahead": f"{nodes // 2},3,0"}
            steps = harness.steps_of(config.changed(speculate=kind, medusa_heads=heads, **trees))
            full = steps[steps["drafted_tokens"] == nodes - 1]
            step_ms, device_ms = full[["step_ms", "device_ms"]].median()
            print(
                f"{kind}, {nodes} nodes after {prompt_tokens} tokens: {step_ms / plain_ms:.3f} "
                f"plain steps ({step_ms:.2f} against {plain_ms:.2f} ms, over {len(full)} steps; "
                f"{device_ms:.2f} ms of it to verify)",
                flush=True,
            )


def always_matching(prompt_tokens: int) -> RunConfig:
    """A prompt that holds each token of its output, so that n-gram lookup drafts in every step.

    At this temperature the noise alone picks tokens, so the output does not depend on the prompt.
    """
    settings = {"temperature": 1e6, "ignore_eos": True}
    config = harness.config_for("llama-3.1-8b", [(prompt_tokens, TIMED_TOKENS)], **settings)
    first = harness.checked_run(config).requests[0]
    prompt = (first.prompt_token_ids + first.token_ids[::-1])[-prompt_tokens:]
    return config.changed(requests=[{"prompt_token_ids": prompt, "output_length": TIMED_TOKENS}])


if __name__ == "__main__":
    harness.use_scratch_home()
    {"gain": gain, "cost": cost}[sys.argv[1]](*sys.argv[2:])
