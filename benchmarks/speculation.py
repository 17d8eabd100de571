"""What speculation gains and costs.

python benchmarks/speculation.py accepted QUESTIONS DRAFTER...   tokens a step, real SmolLM2
python benchmarks/speculation.py net QUESTIONS DRAFTER...        net speed-up of one stream
python benchmarks/speculation.py cost                            a step of 16 nodes, 8B, on a GPU

QUESTIONS is MT-Bench's question.jsonl. A DRAFTER is ngram, lookahead, draft (SmolLM2-135M for
360M) or a folder of Medusa heads.
"""

import json
import operator
import sys
from pathlib import Path
from typing import Any

import product

import stepscope
from stepscope import RunConfig
from stepscope.analysis.report import RunReport
from stepscope.config import FIRST_RUN_MODEL
from stepscope.store import open_store

NODES = 16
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


def answers(report: RunReport) -> list[list[int]]:
    return [request.token_ids for request in report.requests]


def accepted(questions: str, *drafters: str) -> None:
    """All questions at once, with a step budget that trims no tree."""
    settings = {"prompts": every_fifth_question(questions), "max_tokens": 160, "step_tokens": 4096}
    expected = {}
    for drafter in drafters:
        plain, drafting = configs(drafter, **settings)
        if plain.model not in expected:
            expected[plain.model] = answers(stepscope.run(plain))
        report = stepscope.run(drafting)
        same = sum(map(operator.eq, answers(report), expected[plain.model]))
        print(
            f"{drafting.speculate}: {report.summary.tokens_per_step:.3f} tokens a step; "
            f"{same} of {len(report.requests)} answers are those of plain decoding",
            flush=True,
        )


def net(questions: str, *drafters: str) -> None:
    """Every twentieth question, 48 tokens, plain and drafted in turn; the time after prefill."""
    for drafter in drafters:
        times = [0.0, 0.0]
        for prompt in every_fifth_question(questions)[::4]:
            reports = [stepscope.run(c) for c in configs(drafter, prompts=[prompt], max_tokens=48)]
            assert answers(reports[0]) == answers(reports[1])
            for side, report in enumerate(reports):
                times[side] += report.requests[0].e2e_ms - report.requests[0].ttft_ms
        print(f"{drafter}: {times[0] / times[1]:.2f} times as fast as plain", flush=True)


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
