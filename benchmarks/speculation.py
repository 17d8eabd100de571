"""What speculation gains and costs.

python benchmarks/speculation.py accepted QUESTIONS [HEADS]   tokens a step, real SmolLM2
python benchmarks/speculation.py net QUESTIONS [HEADS]        net speed-up of one stream
python benchmarks/speculation.py cost                         a step of 16 nodes, 8B, on a GPU

QUESTIONS is MT-Bench's question.jsonl; HEADS is a folder from `stepscope train-medusa`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import product

import stepscope
from stepscope import RunConfig
from stepscope.analysis.report import RunReport
from stepscope.store import open_store

NODES = 16


def every_fifth_question(questions: str) -> list[str]:
    lines = Path(questions).read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["turns"][0] for line in lines[::5]]


def drafters(heads: str | None) -> list[dict[str, Any]]:
    medusa = [{"speculate": "medusa", "medusa_heads": heads}] if heads else []
    return [{"speculate": "ngram"}, {"speculate": "lookahead"}, *medusa]


def same_tokens(report: RunReport, plain: RunReport) -> str:
    pairs = list(zip(report.requests, plain.requests, strict=True))
    return f"{sum(ours.token_ids == theirs.token_ids for ours, theirs in pairs)} of {len(pairs)}"


def accepted(questions: str, heads: str | None = None) -> None:
    """All questions at once, with a step budget that trims no tree."""
    config = RunConfig(prompts=every_fifth_question(questions), max_tokens=160, step_tokens=4096)
    plain = stepscope.run(config)
    print("| Drafter | Tokens a step | Speed ÷ plain | Same answers |\n|---|---|---|---|")
    for drafter in drafters(heads):
        report = stepscope.run(config.changed(**drafter))
        ratio = report.summary.output_tokens_per_s / plain.summary.output_tokens_per_s
        figures = (
            f"{report.summary.tokens_per_step:.2f} | {ratio:.2f} | {same_tokens(report, plain)}"
        )
        print(f"| {drafter['speculate']} | {figures} |", flush=True)


def net(questions: str, heads: str | None = None) -> None:
    """Every twentieth question in turn, each by every drafter before the next."""
    variants = [{}, *drafters(heads)]
    runs = [
        [stepscope.run(RunConfig(prompts=[prompt], max_tokens=64, **each)) for each in variants]
        for prompt in every_fifth_question(questions)[::4]
    ]
    seconds = [sum(r.summary.duration_s for r in reports) for reports in zip(*runs, strict=True)]
    for drafter, taken in zip(variants[1:], seconds[1:], strict=True):
        print(f"{drafter['speculate']}: {seconds[0] / taken:.2f} times as fast as plain decoding")


def cost() -> None:
    """Only the steps with a full tree count. Acceptance on random weights would mean nothing."""
    # Random weights seldom repeat a token, so n-gram lookup needs a long prompt to find any match.
    for prompt_tokens, drafter in (
        (2048, {"speculate": "ngram", "draft_tokens": NODES - 1}),
        (product.PROMPT_TOKENS, {"speculate": "lookahead", "lookahead": f"{NODES // 2},3,0"}),
    ):
        config = product.config_for("llama-3.1-8b", [(prompt_tokens, 512)])
        plain, steps = (
            open_store().reader(product.checked_run(each).id).steps()
            for each in (config, config.changed(**drafter))
        )
        plain_ms = plain["step_ms"].median()
        full = steps[steps["drafted_tokens"] == NODES - 1]
        step_ms, device_ms = full["step_ms"].median(), full["device_ms"].median()
        print(
            f"{drafter['speculate']}, prompt of {prompt_tokens}: {step_ms / plain_ms:.3f} plain"
            f" steps ({step_ms:.2f} ms, {device_ms:.2f} on the device, in {len(full)} steps of"
            f" {NODES} nodes; plain {plain_ms:.2f} ms)"
        )


if __name__ == "__main__":
    product.use_scratch_home()
    {"accepted": accepted, "net": net, "cost": cost}[sys.argv[1]](*sys.argv[2:])
