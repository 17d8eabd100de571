"""The scheduler's own cost, with no model: each sampled token is simply appended.

python benchmarks/scheduler.py
"""

import random
import statistics
import time

from stepscope.config import RunConfig
from stepscope.config.requests.output import OutputSettings
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.policies import BUILT_IN
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sequence import Sequence

BATCH = 256
REPEATS = 3
SHARED = 64  # tokens with which every prompt begins
CASES = {
    "ample cache": ({}, 40_000),
    "prefix cache": ({"prefix_cache": True}, 40_000),
    "preemption": ({}, 8_000),
    "reserve": ({"pressure": "reserve"}, 8_500),
    **{f"{name}, preemption": ({"policy": name}, 8_000) for name in BUILT_IN},
}


def simulate(requests: int, settings: dict, blocks: int) -> tuple[float, list[float]]:
    """CPU seconds in all, and in each step that had the whole batch running."""
    cache = CachePlan(16, blocks, 1024, BATCH, 4096, 1, "")
    scheduler = Scheduler(RunConfig(prompts="unused", **settings), cache)
    randint = random.Random(0).randint
    for index in range(requests):
        output = OutputSettings(max_tokens=randint(100, 512), priority=index % 4)
        scheduler.add(Sequence(index, [0] * SHARED + [index] * randint(36, 448), output))
    total, full_steps = 0.0, []
    while True:
        began = time.process_time()
        if not scheduler.has_work():
            return total, full_steps
        plan = scheduler.schedule(0.0)
        took = time.process_time() - began
        total += took
        if plan.occupancy.running == BATCH:
            full_steps.append(took)
        for index in plan.sampling:
            plan.sequences[index].tokens.append(0)


def one_round(settings: dict, blocks: int) -> tuple[float, float]:
    """The mean full step in ms, and the growth. Both sizes are timed for equally long, and the
    small one on both sides of the large, so that a slow spell of the machine falls on both."""
    before = [simulate(1000, settings, blocks)[0] for _ in range(5)]
    large, steps = simulate(10_000, settings, blocks)
    after = [simulate(1000, settings, blocks)[0] for _ in range(5)]
    return statistics.mean(steps) * 1e3, large / statistics.mean(before + after)


def main() -> None:
    print(f"| Case | Mean step with {BATCH} running | 10,000 requests ÷ 1,000 |\n|---|---|---|")
    for name, case in CASES.items():
        rounds = [one_round(*case) for _ in range(REPEATS)]
        step_ms, growth = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {name} | {step_ms:.2f} ms | {growth:.1f} |", flush=True)


if __name__ == "__main__":
    main()
